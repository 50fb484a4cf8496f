"""Casting a matrix shard by shard, to the same bytes as casting it whole.

Here the matrix is always sharded along its rows; one that is sharded along its columns is handled
transposed. A scale block that lies within one rank's rows is found there and travels with the
data. One that spans ranks needs its amax reduced first.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import astuple, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import encode, magnitude_bits, widen
from fp8_compile.numerics.layouts import Layout, Size, round_up
from fp8_compile.numerics.tiles import Tiling


@dataclass(frozen=True)
class Sharding:
    """A shard's dimensions fall into three groups: outer, sharded and inner.

    The whole has, for each outer index, every rank's run of rows in turn, less the last `dropped`.
    """

    world: int
    first_sharded: int  # dimension
    first_inner: int
    dropped: int  # the padding of uneven shards
    by_columns: bool

    def __str__(self) -> str:
        world, first, inner, dropped, by_columns = astuple(self)
        axis = "columns" if by_columns else "rows"
        return f"{axis} over {world} dims {first}:{inner} less {dropped}"

    @staticmethod
    def parse(text: str) -> Sharding:
        axis, _, world, _, dims, _, dropped = text.split()
        first, inner = map(int, dims.split(":"))
        return Sharding(int(world), first, inner, int(dropped), axis == "columns")

    def shape(self, shard: Tensor) -> tuple[Size, Size, Size]:
        """Outer size, rows on each rank, and columns."""
        edges = (0, self.first_sharded, self.first_inner, shard.dim())
        outer, run, inner = (math.prod(shard.shape[a:b]) for a, b in itertools.pairwise(edges))
        return (1, run, outer) if self.by_columns else (outer, run, inner)

    def extent(self, shard: Tensor) -> Size:
        return self.world * self.shape(shard)[1] - self.dropped

    def orient(self, layout: Layout) -> Layout:
        return replace(layout, transposed=layout.transposed != self.by_columns)

    def block(self, layout: Layout) -> tuple[int | None, int | None]:
        """Rows and columns that share a scale; None is all."""
        return Tiling(self.orient(layout)).block

    def spans_ranks(self, layout: Layout, shard: Tensor) -> bool:
        height, (outer, run, _) = self.block(layout)[0], self.shape(shard)
        if height is None or height == 1:
            return height is None
        is_aligned = isinstance(run, int) and run % height == 0
        return not (is_aligned and (self.dropped == 0 or (isinstance(outer, int) and outer == 1)))

    def amax_shape(self, layout: Layout, shard: Tensor, rows: Size) -> tuple[Size, Size]:
        height, width = self.block(layout)
        return _count(rows, height), _count(self.shape(shard)[2], width)


def _count(size: Size, block: int | None) -> Size:
    return 1 if block is None else round_up(size, block) // block


def _values(shard: Tensor, rank: Tensor, sharding: Sharding) -> tuple[Tensor, Tensor]:
    """This rank's rows as float32, with padding zeroed, and the position of each in the whole."""
    outer, run, columns = sharding.shape(shard)
    values = widen(shard)
    values = values.reshape(columns, run).t()[None] if sharding.by_columns else values
    values = values.reshape(outer, run, columns)
    extent = sharding.extent(shard)
    within = rank * run + torch.arange(run, device=shard.device)
    if sharding.dropped:
        values = torch.where(within[:, None] < extent, values, 0.0)
    starts = torch.arange(outer, device=shard.device)[:, None] * extent
    return values.flatten(0, 1), (starts + within.clamp(max=extent - 1)).flatten()


def _column_amaxes(values: Tensor, width: int | None) -> Tensor:
    bits = magnitude_bits(values)
    if width is None:
        return bits.amax(dim=1, keepdim=True)
    padded = F.pad(bits, (0, round_up(bits.shape[1], width) - bits.shape[1]))
    return padded.unflatten(1, (-1, width)).amax(dim=2)


def _as_amaxes(bits: Tensor, layout: Layout) -> Tensor:
    amaxes = bits.contiguous().view(torch.float32)
    return reference.stored_amaxes(amaxes, layout)


def shared_amaxes(shard: Tensor, rank: Tensor, sharding: Sharding, layout: Layout) -> Tensor:
    """This rank's part in the amaxes of the whole matrix. The maximum over ranks is theirs."""
    values, positions = _values(shard, rank, sharding)
    height, width = sharding.block(layout)
    bits = _column_amaxes(values, width)
    if height is None:
        whole = bits.amax(dim=0)
        return _as_amaxes(whole if width else whole[0], layout)
    rows = sharding.shape(shard)[0] * sharding.extent(shard)
    blocks = (positions // height)[:, None].expand_as(bits)
    whole = bits.new_zeros(sharding.amax_shape(layout, shard, rows))
    return _as_amaxes(whole.scatter_reduce(0, blocks, bits, "amax"), layout)


def pack(
    shard: Tensor,
    rank: Tensor,
    amaxes: Tensor | None,
    sharding: Sharding,
    layout: Layout,
    margin: int,
) -> Tensor:
    """What this rank sends: the amaxes of its blocks unless they are given, then its FP8 bytes."""
    values, positions = _values(shard, rank, sharding)
    height, width = sharding.block(layout)
    header = []
    if amaxes is None:
        bits = _column_amaxes(values, width).unflatten(0, (-1, height)).amax(dim=1)
        amaxes, positions = (
            _as_amaxes(bits, layout),
            torch.arange(values.shape[0], device=rank.device),
        )
        header = [amaxes.flatten().view(torch.uint8)]
    factors = reference.factors(amaxes, layout, margin)
    if height is not None:
        factors = factors[positions // height]
    if width is not None and width > 1:
        factors = factors[:, torch.arange(values.shape[1], device=rank.device) // width]
    return torch.cat([*header, encode(values * factors, layout.format).flatten()])


def packed_size(shard: Tensor, sharding: Sharding, layout: Layout) -> Size:
    if sharding.spans_ranks(layout, shard):
        return shard.numel()
    outer, run, _ = sharding.shape(shard)
    count = math.prod(sharding.amax_shape(layout, shard, outer * run))
    return shard.numel() + count * layout.descale_dtype.itemsize


def _interleave(parts: Tensor, outer: Size, columns: Size, extent: Size) -> Tensor:
    """Rank after rank's [outer, run, columns], as the rows of the whole."""
    by_outer = parts.reshape(parts.shape[0], outer, -1, columns).transpose(0, 1).flatten(1, 2)
    return by_outer[:, :extent].flatten(0, 1)


def unpack(
    gathered: Tensor, shard: Tensor, amaxes: Tensor | None, sharding: Sharding, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The bytes that `layout` asks for; and their descales if it has blocks, else their amaxes."""
    outer, _, columns = sharding.shape(shard)
    extent, oriented = sharding.extent(shard), sharding.orient(layout)
    parts = gathered.view(sharding.world, -1)
    header = parts.shape[1] - shard.numel()
    data = reference.orient(_interleave(parts[:, header:], outer, columns, extent), oriented)
    if amaxes is None:
        blocks, width = sharding.amax_shape(layout, shard, extent)
        own = parts[:, :header].clone(memory_format=torch.contiguous_format)
        amaxes = _interleave(own.view(layout.descale_dtype), outer, width, blocks)
    if not layout.has_block_scales:
        return data, amaxes.flatten().clone()
    amaxes = amaxes.t() if oriented.transposed else amaxes
    (across, along), _ = layout.scale_geometry(*data.shape)
    amaxes = F.pad(amaxes, (0, along - amaxes.shape[1], 0, across - amaxes.shape[0]))
    return data, reference.arrange_descales(reference.descales(amaxes, layout), layout, data.shape)
