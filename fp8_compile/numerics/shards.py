"""Casting a matrix or a stack shard by shard, to the same bytes as casting it whole.

A scale that lies within one shard is found there and travels with the data. One that spans ranks
needs its amax agreed first, and then every rank works out its descale.

    amaxes = all_reduce(own_amaxes(shard))
    data, *descales = unpack(all_gather(pack(shard, amaxes)), amaxes)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile.numerics import nvfp4, reference
from fp8_compile.numerics.blocks import Blocks, blocks_in, largest
from fp8_compile.numerics.formats import encode, magnitude_bits
from fp8_compile.numerics.granularities import E4M3, ScaleLevel
from fp8_compile.numerics.layouts import Groups, Layout, Size, round_up
from fp8_compile.numerics.stored import Stored

# `amax` and `cast`: the operators, to get our kernels, or their definitions, to get Inductor's.
Amax = Callable[[Tensor, int | None, Groups | None], Tensor]
Cast = Callable[[Tensor, list[Tensor], Layout], Sequence[Tensor]]
_GROUP_MULTIPLE = 16  # the least that a GEMM asks of the cast kernel


class Part(NamedTuple):
    """One tensor that a rank sends: an entry for each of the shard's `blocks`."""

    blocks: Blocks
    dtype: torch.dtype
    by_columns: bool  # in memory, as the cast left it


@dataclass(frozen=True)
class Packing:
    """How shards of `shape` travel as FP8. Their padding must hold zeros.

    Along `axis`, which counts from the end, a shard has `outer` runs. The whole has, for each of
    those, every rank's run in turn, less the last `dropped` entries.
    """

    layout: Layout  # a canonical one
    shape: tuple[Size, ...]
    world: int
    axis: int
    outer: Size = 1
    dropped: int = 0
    has_history: bool = False  # or a guess. Every rank keeps that for all the experts.

    @property
    def run(self) -> Size:
        return self.shape[self.axis] // self.outer

    @property
    def extent(self) -> Size:
        return self.world * self.run - self.dropped

    @property
    def whole(self) -> list[Size]:
        shape = list(self.shape)
        shape[self.axis] = self.outer * self.extent
        return shape

    @property
    def cuts_blocks(self) -> bool:
        """Whether a block whose amax the cast would find by itself lies on several ranks."""
        return self.layout.has_block_scales and self._spans_ranks(self.layout.scheme)

    @property
    def needs_agreement(self) -> bool:
        return self.has_history or any(map(self._spans_ranks, self.layout.levels))

    @property
    def parts(self) -> list[Part]:
        """The data; then for each level that is not agreed, its blocks' descales or its amaxes."""
        layout = self.layout
        parts = [Part(self._blocks(1, layout.format.per_byte), torch.uint8, layout.transposed)]
        for level in filter(self._is_sent, layout.levels):
            by_columns = bool(level.along) and layout.transposed != level.has_rows_adjacent
            parts.append(Part(self._blocks(level.across, level.along), level.dtype, by_columns))
        return parts

    @property
    def sent_bytes(self) -> list[Size]:
        return [math.prod(self._in_memory(part)) * part.dtype.itemsize for part in self.parts]

    def positions(self, rank: Tensor | int, device: torch.device) -> Tensor:
        """Where a shard's entries along the axis lie in the whole. Padding lies just after it."""
        within = rank * self.run + torch.arange(self.run, device=device)
        starts = torch.arange(self.outer, device=device)[:, None] * self.extent
        return torch.where(within < self.extent, starts + within, self.whole[self.axis]).flatten()

    def own_amaxes(self, shard: Tensor, rank: Tensor | int, amax: Amax) -> Tensor:
        """This rank's part in the amaxes of the finest level that is agreed, which is their maximum
        over ranks. They are a grid if it `cuts_blocks`, or else what `amax` gives for the whole."""
        layout = self.layout
        if not self.cuts_blocks:
            matrix, groups = self._as_matrix(shard)
            own = amax(matrix, layout.amax_dim, groups)
            if self.axis != -3:
                return own
            experts = torch.arange(self.whole[0] + 1, device=shard.device)[:, None]
            return torch.where(experts == self.positions(rank, shard.device), own[:-1], 0).amax(1)
        if isinstance(rank, int):  # which spares the scatter
            blocks = Blocks.sharing(layout, rank * self.run)[0]
            whole = reference.amaxes_within(shard, blocks, layout, self.world * self.run)
            return whole[: blocks_in(self.extent, blocks.height)]
        slices, index = self._slices(rank, shard.device)
        bits = magnitude_bits(largest(slices.split(shard)))  # integers keep a NaN
        index = index.view(-1, *[1] * (-1 - self.axis)).expand_as(bits)
        whole = bits.new_zeros(Blocks.sharing(layout)[0].grid_of(self.whole))
        whole = whole.scatter_reduce(self.axis, index, bits, "amax")
        return reference.stored_amaxes(whole.view(torch.float32), layout)

    def pack(
        self, shard: Tensor, rank: Tensor | int, agreed: Tensor | None, amax: Amax, cast: Cast
    ) -> list[Tensor]:
        """The `parts`, scaled by the `agreed` amaxes if it `needs_agreement`."""
        layout = self.layout
        if agreed is not None and self.cuts_blocks:
            slices, index = self._slices(rank, shard.device)
            own = agreed.index_select(self.axis, index)
            if len(layout.levels) == 2:
                assert layout.is_symmetric and self.axis == -2, "only whole rows are packed"
                by_row, outer = replace(layout, granularity="1x16"), self._outer(agreed)
                data = Stored.of(shard, by_row, 0, own, outer).data
                return [_first(data, -1, self._in_memory(self.parts[0])[-1])]
            data, _ = reference.block_bytes(shard, slices, layout, own, encode)
            return [data.movedim(-1, 0) if layout.transposed else data]
        matrix, groups = self._as_matrix(shard)
        if agreed is not None and self.axis == -3:
            agreed = agreed[F.pad(self.positions(rank, shard.device), (0, 1))]
        amaxes = [] if agreed is None else [agreed]
        if layout.takes_amax and not amaxes:
            amaxes = [amax(matrix, layout.amax_dim, groups)]
        data, *descales = cast(matrix, amaxes, replace(layout.padded_to_blocks(), groups=groups))
        sent = [data.unflatten(int(layout.transposed), (*self.shape[:-2], -1))]
        for dim, size in enumerate(self._in_memory(self.parts[0])):
            sent[0] = _first(sent[0], dim, size)
        for level, own in zip(layout.levels, descales, strict=True):
            if level.pooled_rows > 1 and shard.dim() == 3:  # without the rows that were added
                own = _first(
                    own.view(len(shard), -1, blocks_in(shard.shape[2], level.along)),
                    1,
                    shard.shape[1],
                )
            if self._is_sent(level):
                sent.append(own if level.along else self._grid(amaxes[0], level, self.shape))
        return sent

    def unpack(self, gathered: Sequence[Tensor], agreed: Tensor | None) -> list[Tensor]:
        """What `arrange` takes, from all ranks' `parts`: the bytes, and each level's descales."""
        joined = map(self._join, gathered, self.parts)
        results = [next(joined)]
        if agreed is not None and self.cuts_blocks and len(self.layout.levels) == 2:
            lines = Blocks.sharing(self.layout)[0].spread(agreed, self.whole[-2])
            return [*results, nvfp4.block_descales(lines, self._outer(agreed)), self._outer(agreed)]
        for level in self.layout.levels:
            if agreed is not None and not self._is_sent(level):
                grid = self._descales(self._grid(agreed, level, self.whole))
            else:
                grid = next(joined) if level.along else self._descales(next(joined))
            results.append(grid)
        return results

    def _descales(self, amaxes: Tensor) -> Tensor:
        if self.layout.descale_dtype == E4M3:
            return nvfp4.outer_descales(amaxes)
        return reference.descales(amaxes, self.layout)

    def _outer(self, agreed: Tensor) -> Tensor:
        """The outer descale of a matrix whose blocks have the `agreed` amaxes."""
        return self._descales(agreed.amax((0, 1), keepdim=True))

    def _blocks(self, across: int | None, along: int | None) -> Blocks:
        return Blocks(along, across) if self.layout.transposed else Blocks(across, along)

    def _side(self, blocks: Blocks) -> int | None:
        return (1, blocks.height, blocks.width)[self.axis]

    def _spans_ranks(self, level: ScaleLevel) -> bool:
        across = level.across and level.across * level.pooled_rows
        side = self._side(self._blocks(across, level.along))
        if side is None or side == 1:
            return side is None
        is_aligned = isinstance(self.run, int) and self.run % side == 0
        return not (is_aligned and (self.dropped == 0 or known(self.outer == 1)))

    def _is_sent(self, level: ScaleLevel) -> bool:
        return not (self.cuts_blocks if level.along else self.needs_agreement)

    def _in_memory(self, part: Part) -> tuple[Size, ...]:
        *others, columns = part.blocks.grid_of(self.shape)
        return (columns, *others) if part.by_columns else (*others, columns)

    def _grid(self, amaxes: Tensor, level: ScaleLevel, shape: Sequence[Size]) -> Tensor:
        """Without the amaxes of the rows after the last group."""
        grid = self._blocks(level.across, level.along).grid_of(shape)
        return _first(amaxes.flatten(), 0, math.prod(grid)).view(grid)

    def _as_matrix(self, shard: Tensor) -> tuple[Tensor, Groups | None]:
        """A stack's matrices one below the other, padded so that they share no scale."""
        if shard.dim() == 2:
            return shard, None
        count, rows, _ = shard.shape
        missing = round_up(rows, Blocks.sharing(self.layout)[0].height or 1) - rows
        shard = shard if known(missing == 0) else F.pad(shard, (0, 0, 0, missing))
        has_groups = self.layout.takes_amax and self.layout.amax_dim != 1
        return shard.flatten(0, 1), Groups(count, _GROUP_MULTIPLE, True) if has_groups else None

    def _slices(self, rank: Tensor | int, device: torch.device) -> tuple[Blocks, Tensor]:
        """The blocks in slices of one along the axis, and the whole's block that each is in."""
        blocks = Blocks.sharing(self.layout)[0]
        positions = self.positions(rank, device).clamp(max=self.whole[self.axis] - 1)
        slices = Blocks(1, blocks.width) if self.axis == -2 else Blocks(blocks.height, 1)
        return slices, positions // (self._side(blocks) or 1)

    def _join(self, gathered: Tensor, part: Part) -> Tensor:
        axis, side = self.axis, self._side(part.blocks)
        x = gathered.view(self.world, *self._in_memory(part))
        x = x.movedim(1, -1) if part.by_columns else x
        x = x.unflatten(axis, (self.outer, blocks_in(self.run, side))).movedim(0, axis - 1)
        x = _first(x.flatten(axis - 1, axis), axis, blocks_in(self.extent, side))
        return x.flatten(axis - 1, axis)


def _first(x: Tensor, dim: int, size: Size) -> Tensor:
    return x if known(x.shape[dim] == size) else x.narrow(dim, 0, size)
