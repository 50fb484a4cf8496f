"""The steps of a weight's FP8 gather under FSDP2, as functions that `together.run` can compile.

`numerics/shards.py` has their arithmetic. Here its amaxes and casts run on our own kernels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.wrapper import is_traced
from fp8_compile.ir import ops
from fp8_compile.numerics import casting, history
from fp8_compile.numerics.amaxes import HISTORY, AmaxSource
from fp8_compile.numerics.formats import widen
from fp8_compile.numerics.layouts import Groups, Layout
from fp8_compile.numerics.recipes import ROLES, Delayed
from fp8_compile.numerics.shards import Packing
from fp8_compile.runtime.together import Copied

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
    """One rank's rows or experts, of a weight of this `shape`."""

    shape: tuple[int, ...]
    world: int
    rank: int
    padded_rows: int
    compute_dtype: torch.dtype

    def padded(self, own: Tensor) -> Tensor:
        own, missing = own.to(self.compute_dtype), self.padded_rows - len(own)
        return F.pad(own, (0, 0) * (own.dim() - 1) + (0, missing)) if missing else own

    def packing(self, need: Need) -> Packing:
        shape = self.padded_rows, *self.shape[1:]
        dropped = self.world * self.padded_rows - self.shape[0]
        return Packing(need.layout, shape, self.world, -len(shape), 1, dropped, bool(need.delayed))

    def values(self, own: Tensor, need: Need) -> Tensor:
        if is_traced(own) and self.packing(need).cuts_blocks:
            # Inductor's own kernels skip a rounding that is not spelled out.
            return widen(widen(self.padded(own)).to(need.dtype))
        return self.padded(own).to(need.dtype)


def _amax(x: Tensor, dim: int | None, groups: Groups | None) -> Tensor:
    return ops.amax(x, dim, None, str(groups or ""))


def _cast(x: Tensor, amaxes: list[Tensor], layout: Layout) -> list[Tensor]:
    return ops.cast(x, amaxes, str(layout), None)


@dataclass(frozen=True)
class OwnAmaxes:
    shard: Shard
    need: Need

    def __call__(self, own: Tensor) -> Results:
        values = self.shard.values(own, self.need)
        return [self.shard.packing(self.need).own_amaxes(values, self.shard.rank, _amax)]


@dataclass(frozen=True)
class Pasts:
    """Each weight's past amax, or its experts', as the next forward graph will find it."""

    delayed: Delayed

    def __call__(self, *states: Tensor) -> Results:
        rows, pending = (torch.stack([x[_WEIGHT] for x in states[i::2]]) for i in (0, 1))
        return [history.coming_past(rows, pending, history.window(self.delayed), _WEIGHT)]


@dataclass(frozen=True)
class Pack:
    """What is sent. It takes the amaxes to scale by, if they are agreed."""

    shard: Shard
    need: Need

    def __call__(self, own: Tensor, used: Tensor | None = None) -> Results:
        packing, values = self.shard.packing(self.need), self.shard.values(own, self.need)
        parts = packing.pack(values, self.shard.rank, used, _amax, _cast)
        return [x if x.is_contiguous() and not packing.cuts_blocks else Copied(x) for x in parts]


@dataclass(frozen=True)
class Unpack:
    """`ops.gathered`'s results, in the layout `wanted`.

    It takes all ranks' parts; and then, if they are agreed, the used and the current amaxes.
    """

    shard: Shard
    need: Need
    wanted: Layout

    def __call__(self, data: Tensor, *scaling: Tensor) -> Results:
        packing, wanted, shape = self.shard.packing(self.need), self.wanted, self.shard.shape
        used = scaling[-2] if packing.needs_agreement else None
        whole, grid, *outer = packing.unpack([data.view(torch.uint8), *scaling], used)
        if outer:
            return [*ops.arrange(whole, grid, str(wanted), *outer, shape[-1])]
        operand, *descales = casting.arrange(whole, grid, wanted)
        results: Results = [Copied(operand), *map(Copied, descales)]
        # That copy has no tiles, so it would be slow to transpose.
        if wanted.groups:
            results[0] = ops.as_float8(operand, wanted.format.dtype)
        elif not self.need.layout.transposed:
            [results[0]] = _cast(data.view(-1, whole.shape[1])[: shape[0]], [], wanted.unscaled())
        if self.need.delayed:
            results.append(Copied(scaling[-1].flatten()[: math.prod(shape[:-2])].view(shape[:-2])))
        return results
