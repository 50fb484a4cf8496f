"""The operators of an FP8 all-gather inside a graph. `numerics/shards.py` has their arithmetic."""

from __future__ import annotations

import ast
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import collectives
from fp8_compile.ir.ops.casts import as_float8, empty_results
from fp8_compile.ir.ops.registry import INLINED, READS_MATRIX, define
from fp8_compile.numerics import casting
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import encode, magnitude_bits, widen
from fp8_compile.numerics.layouts import Groups, Layout, amax_shape, round_up
from fp8_compile.numerics.shards import Packing


class Sharding(NamedTuple):
    """How a shard's dimensions lie in the gathered matrix or stack. Sizes may be symbolic."""

    world: int
    edges: tuple[int, ...]  # the dimensions between two of these make up one axis of the whole
    gathered: int  # the dimension from which on each rank has one run
    dropped: int = 0  # the padding of uneven shards
    transposed: bool = False  # after it is gathered

    def __str__(self) -> str:
        given = {k: x for k, x in self._asdict().items() if x != self._field_defaults.get(k)}
        return " ".join(f"{name}={x}".replace(" ", "") for name, x in given.items())

    @staticmethod
    def parse(text: str) -> Sharding:
        pairs = (word.split("=") for word in text.split())
        return Sharding(**{name: ast.literal_eval(x) for name, x in pairs})

    def packing(self, shard: Tensor, layout: Layout, has_history: bool = False) -> Packing:
        shape = [math.prod(shard.shape[a:b]) for a, b in itertools.pairwise(self.edges)]
        axis = -sum(edge > self.gathered for edge in self.edges)
        outer = math.prod(shard.shape[self.edges[axis - 1] : self.gathered])
        if self.transposed:
            shape[-2:], axis = shape[:-3:-1], {-1: -2, -2: -1}.get(axis, axis)
        sizes = tuple(shape), self.world, axis, outer, self.dropped
        return Packing(layout.canonical(), *sizes, has_history)


def _packing(shard: Tensor, amaxes: Tensor | None, sharding: str, layout: str) -> Packing:
    return Sharding.parse(sharding).packing(shard, Layout.parse(layout), amaxes is not None)


def _values(shard: Tensor, rank: Tensor, sharding: str, packing: Packing) -> Tensor:
    """The shard in its `packing`'s shape, as float32, with zeros whatever its padding held."""
    *stack, rows, columns = packing.shape
    if Sharding.parse(sharding).transposed:
        values = widen(shard).reshape(*stack, columns, rows).mT
    else:
        values = widen(shard).reshape(packing.shape)
    if not packing.dropped:
        return values
    is_real = packing.positions(rank, shard.device) < packing.whole[packing.axis]
    return torch.where(is_real.view(-1, *[1] * (-1 - packing.axis)), values, 0.0)


def _amax(x: Tensor, dim: int | None, groups: Groups | None) -> Tensor:
    return casting.amax(x, dim, None, groups)


def _cast(x: Tensor, amaxes: list[Tensor], layout: Layout) -> list[Tensor]:
    return next(casting.cast(x, amaxes, [layout], None, encode))


@define(lambda _, device: _index(0, device))
def rank(group: str, device: torch.device) -> Tensor:
    """A tensor rather than a constant, because ranks share the compile cache."""
    return _index(collectives.rank_in(group), device)


def _index(number: int, device: torch.device) -> Tensor:
    return torch.full([], number, dtype=torch.int64, device=device)


def _shard_amaxes_like(shard: Tensor, rank: Tensor, sharding: str, layout: str) -> Tensor:
    packing, wanted = _packing(shard, None, sharding, layout), Layout.parse(layout)
    if packing.cuts_blocks:
        grid = Blocks.of(wanted).grid_of(packing.whole)
        return shard.new_empty(grid, dtype=wanted.descale_dtype)
    *others, columns = packing.whole
    shape = amax_shape(math.prod(others), columns, wanted.amax_dim, wanted.groups)
    return shard.new_empty(shape, dtype=torch.float32)


@define(_shard_amaxes_like, INLINED | READS_MATRIX)
def shard_amaxes(shard: Tensor, rank: Tensor, sharding: str, layout: str) -> Tensor:
    packing = _packing(shard, None, sharding, layout)
    return packing.own_amaxes(_values(shard, rank, sharding, packing), rank, _amax).contiguous()


@define(traits=INLINED)
def join(amaxes: list[Tensor]) -> Tensor:
    """One vector of integers: a floating-point maximum over ranks can drop a NaN."""
    joined = torch.cat([each.flatten() for each in amaxes])
    return magnitude_bits(joined) if joined.is_floating_point() else joined


@define(traits=INLINED)
def separate(joined: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = joined.view(like[0].dtype).split_with_sizes([each.numel() for each in like])
    return [part.reshape(each.shape).clone() for part, each in zip(parts, like, strict=True)]


def _packed_like(
    shard: Tensor, rank: Tensor, amaxes: Tensor | None, sharding: str, layout: str
) -> Tensor:
    size = sum(_packing(shard, amaxes, sharding, layout).sent_bytes)
    return shard.new_empty([size], dtype=torch.uint8)


@define(_packed_like, INLINED | READS_MATRIX)
def pack(shard: Tensor, rank: Tensor, amaxes: Tensor | None, sharding: str, layout: str) -> Tensor:
    """What a rank sends. The data comes last, which leaves the scales aligned."""
    packing = _packing(shard, amaxes, sharding, layout)
    parts = packing.pack(_values(shard, rank, sharding, packing), rank, amaxes, _amax, _cast)
    sent = [part.flatten().contiguous().view(torch.uint8) for part in reversed(parts)]
    return torch.cat(sent) if len(sent) > 1 else sent[0]


def _unpacked_like(
    gathered: Tensor, shard: Tensor, amaxes: Tensor | None, sharding: str, layout: str
) -> list[Tensor]:
    *stack, rows, columns = _packing(shard, amaxes, sharding, layout).whole
    wanted = Layout.parse(layout)
    rows = rows if wanted.transposed else round_up(rows, wanted.multiples[0])
    return empty_results(shard, wanted, math.prod(stack) * rows, columns)


@define(_unpacked_like, INLINED)
def unpack(
    gathered: Tensor, shard: Tensor, amaxes: Tensor | None, sharding: str, layout: str
) -> list[Tensor]:
    """What `cast` gives for the whole matrix or stack. `shard` gives only a shape."""
    packing, wanted = _packing(shard, amaxes, sharding, layout), Layout.parse(layout)
    sizes = packing.sent_bytes[::-1]
    data, *scales = gathered.view(packing.world, sum(sizes)).split_with_sizes(sizes, 1)[::-1]
    scales = [
        x.clone(memory_format=torch.contiguous_format).flatten().view(part.dtype)
        for x, part in zip(scales, packing.parts[1:], strict=True)
    ]
    data, grid = packing.unpack([data, *scales], amaxes)
    data, *descales = casting.arrange(data, grid, wanted)
    return [as_float8(data, wanted.format.dtype), *(x.contiguous() for x in descales)]
