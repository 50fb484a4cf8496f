"""What a rank sends for one set of a weight's FP8 bytes, and how a GEMM's operand is made of it.

A rank sends its rows' bytes as the layout orients them, and then their descales. Where a scale
spans ranks, its amaxes are agreed first, and so every rank can work out the descales itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.wrapper import is_traced
from fp8_compile.distributed.together import Copied
from fp8_compile.ir import ops
from fp8_compile.numerics import casting, history, reference
from fp8_compile.numerics.amaxes import HISTORY, AmaxSource
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import encode, widen
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import ROLES, Delayed
from fp8_compile.numerics.stored import Stored

_WEIGHT = ROLES.index("weight")
Results = list[Tensor | Copied]


class Need(NamedTuple):
    """One set of bytes and scales."""

    layout: Layout  # a canonical one
    dtype: torch.dtype  # that the weight is rounded to first
    delayed: Delayed | None

    def choose_amax(self, current: Tensor, past: Tensor) -> Results:
        return [Copied(AmaxSource(HISTORY, "weight", self.delayed).choose(current, past))]


class Shard(NamedTuple):
    """One rank's part of a weight of this `shape`."""

    shape: tuple[int, ...]
    world: int
    first_row: int
    padded_rows: int
    compute_dtype: torch.dtype

    def padded(self, own: Tensor) -> Tensor:
        own, missing = own.to(self.compute_dtype), self.padded_rows - len(own)
        return F.pad(own, (0, 0) * (own.dim() - 1) + (0, missing)) if missing else own

    def spans_ranks(self, layout: Layout) -> bool:
        """Never for a stack of experts, of which each rank has whole ones."""
        return len(self.shape) == 2 and Blocks.of(layout).is_cut_every(self.padded_rows)

    def sent_bytes(self, layout: Layout) -> int:
        like = torch.empty(self.padded_rows, *self.shape[1:], device="meta")
        scales = torch.Size(Blocks.of(layout).grid_of(like.shape)).numel()
        return like.numel() + scales * layout.descale_dtype.itemsize * (
            not self.spans_ranks(layout)
        )


@dataclass(frozen=True)
class _Step:
    shard: Shard
    need: Need

    @property
    def blocks(self) -> Blocks:
        return Blocks.of(self.need.layout, self.shard.first_row)

    def values(self, own: Tensor) -> Tensor:
        return self.shard.padded(own).to(self.need.dtype)

    def wide_values(self, own: Tensor) -> Tensor:
        """For Inductor's own kernels, which skip a rounding that is not spelled out."""
        if not is_traced(own):
            return self.values(own)
        return widen(widen(self.shard.padded(own)).to(self.need.dtype))

    def amax(self, x: Tensor) -> Tensor:
        return ops.amax(x, self.need.layout.amax_dim, None, "")


class OwnAmaxes(_Step):
    """This rank's part in the amaxes that span ranks."""

    def __call__(self, own: Tensor) -> Results:
        if not self.need.layout.has_block_scales:
            return [self.amax(self.values(own))]
        rows = self.shard.world * self.shard.padded_rows
        return [reference.amaxes_within(self.wide_values(own), self.blocks, self.need.layout, rows)]


@dataclass(frozen=True)
class Pasts:
    """Each weight's or expert's past amax as the next forward graph will find it."""

    delayed: Delayed

    def __call__(self, *states: Tensor) -> Results:
        rows, pending = (torch.stack([x[_WEIGHT] for x in states[i::2]]) for i in (0, 1))
        return [history.coming_past(rows, pending, history.window(self.delayed), _WEIGHT).flatten()]


class Pack(_Step):
    """What is sent. It takes the amaxes to scale by, if they span ranks."""

    def __call__(self, own: Tensor, used: Tensor | None = None) -> Results:
        layout, x = self.need.layout, self.values(own)
        if not layout.has_block_scales:
            data, descales = ops.cast(
                x, [self.amax(x) if used is None else used], str(layout), None
            )
            return [data, descales] if used is None else [data]
        if used is not None:
            wide, used = self.wide_values(own), self.blocks.within(used, len(x))
            data, _ = reference.block_bytes(wide, self.blocks, layout, used, to_bytes=encode)
            return [Copied(reference.orient(data, layout))]
        data, descales = ops.cast(x, [], str(layout.padded_to_blocks()), None)
        _, width = layout.shape(*x.shape)
        return [data if data.shape[1] == width else Copied(data[:, :width]), descales]


class PackStack(_Step):
    """`Pack` for experts. Under delayed scaling it takes their pasts, and sends their amaxes."""

    def __call__(self, own: Tensor, past: Tensor | None = None) -> Results:
        layout, x, blocks = self.need.layout, self.wide_values(own), Blocks.of(self.need.layout)
        used = current = reference.block_amaxes(blocks.split(x), layout)
        if past is not None:
            past = past[self.shard.first_row :][: len(x)]
            source = AmaxSource(HISTORY, "weight", self.need.delayed)
            used = source.choose(current.flatten(), past).view_as(current)
        if is_traced(own):
            data, _ = reference.block_bytes(x, blocks, layout, used, to_bytes=encode)
        else:  # one by one, as each element takes a float32 on the way
            data = torch.stack(
                [Stored.of(w, layout, 0, a).data for w, a in zip(x, used, strict=True)]
            )
        sent = data, reference.descales(used, layout), *[current] * (past is not None)
        return list(map(Copied, sent))


@dataclass(frozen=True)
class Unpack(_Step):
    """`ops.gathered`'s results, in the layout `wanted`.

    It takes all ranks' data; then their descales, or the used and the current amaxes.
    """

    wanted: Layout

    def __call__(self, data: Tensor, *scaling: Tensor) -> Results:
        current = [Copied(scaling[-1])] if self.need.delayed else []
        return [self._data(data), Copied(self._descales(*scaling)), *current]

    def _data(self, data: Tensor) -> Tensor | Copied:
        rows = self.shard.shape[0]
        if self.need.layout.transposed:
            whole = data.view(torch.uint8).unflatten(0, (self.shard.world, -1)).mT.flatten(0, 1)
            return Copied(reference.orient(whole[:rows], self.wanted))
        return ops.cast(data[:rows], [], str(self.wanted.unscaled()), None)[0]

    def _descales(self, first: Tensor, current: Tensor | None = None) -> Tensor:
        layout, wanted = self.need.layout, self.wanted
        if current is None:
            grid = self._joined(first)
        elif layout.has_block_scales:
            grid = reference.descales(first, layout)
        else:
            grid = reference.descales(first, layout).reshape(1, -1)
        grid = grid[: Blocks.of(layout).grid(*self.shard.shape)[0]]
        shape = wanted.shape(*self.shard.shape)
        return casting.arrange_descales(grid.t() if wanted.transposed else grid, wanted, shape)

    def _joined(self, descales: Tensor) -> Tensor:
        """The grid of the whole matrix, from each rank's as its cast arranged them."""
        layout, world = self.need.layout, self.shard.world
        down, across = Blocks.of(layout).grid(self.shard.padded_rows, self.shard.shape[1])
        if layout.transposed == bool(layout.has_block_scales and layout.scheme.has_rows_adjacent):
            return descales.view(world * down, across)
        return descales.view(world, across, down).mT.flatten(0, 1)


@dataclass(frozen=True)
class UnpackStack(_Step):
    """`ops.gathered`'s results, from all ranks' data and descales."""

    wanted: Layout

    def __call__(self, data: Tensor, descales: Tensor, *current: Tensor) -> Results:
        count = self.shard.shape[0]
        results = ops.arrange(data[:count], descales[:count], str(self.wanted))
        return [*results, *(Copied(each[:count].flatten()) for each in current)]
