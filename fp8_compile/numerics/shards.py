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

from fp8_compile.numerics import casting, reference
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.formats import encode, magnitude_bits, widen
from fp8_compile.numerics.layouts import Layout, Size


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

    def blocks(self, layout: Layout) -> Blocks:
        return Blocks.of(self.orient(layout))

    def spans_ranks(self, layout: Layout, shard: Tensor) -> bool:
        """Whether some scale block has rows on more than one rank."""
        height, (outer, run, _) = self.blocks(layout).height, self.shape(shard)
        if height is None or height == 1:
            return height is None
        is_aligned = isinstance(run, int) and run % height == 0
        return not (is_aligned and (self.dropped == 0 or (isinstance(outer, int) and outer == 1)))

    def amax_shape(self, layout: Layout, shard: Tensor, rows: Size) -> tuple[Size, Size]:
        return self.blocks(layout).grid(rows, self.shape(shard)[2])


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


def shared_amaxes(shard: Tensor, rank: Tensor, sharding: Sharding, layout: Layout) -> Tensor:
    """This rank's part in the amaxes of the whole matrix. The maximum over ranks is theirs."""
    (values, positions), blocks = _values(shard, rank, sharding), sharding.blocks(layout)
    bits = magnitude_bits(largest(Blocks(1, blocks.width).split(values)))  # integers keep a NaN
    if blocks.height is None:
        whole = bits.amax(dim=0) if blocks.width else bits.amax(dim=0)[0]
    else:
        rows = sharding.shape(shard)[0] * sharding.extent(shard)
        whole = bits.new_zeros(sharding.amax_shape(layout, shard, rows))
        index = (positions // blocks.height)[:, None].expand_as(bits)
        whole = whole.scatter_reduce(0, index, bits, "amax")
    return reference.stored_amaxes(whole.contiguous().view(torch.float32), layout)


def pack(
    shard: Tensor,
    rank: Tensor,
    amaxes: Tensor | None,
    sharding: Sharding,
    layout: Layout,
) -> Tensor:
    """What a rank sends: its blocks' amaxes unless the whole matrix's are given, then its bytes."""
    (values, positions), blocks = _values(shard, rank, sharding), sharding.blocks(layout)
    if amaxes is not None and blocks.height:
        amaxes, blocks = amaxes[positions // blocks.height], Blocks(1, blocks.width)
    elif amaxes is not None:
        amaxes = amaxes.reshape(1, -1)
    data, used = reference.block_bytes(values, blocks, layout, amaxes, encode)
    header = [used.flatten().view(torch.uint8)] if amaxes is None else []
    return torch.cat([*header, data.flatten()]) if header else data.flatten()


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
    """The bytes that `layout` asks for; and their descales."""
    outer, _, columns = sharding.shape(shard)
    extent, oriented = sharding.extent(shard), sharding.orient(layout)
    parts = gathered.view(sharding.world, -1)
    header = parts.shape[1] - shard.numel()
    data = reference.orient(_interleave(parts[:, header:], outer, columns, extent), oriented)
    if amaxes is None:
        blocks, width = sharding.amax_shape(layout, shard, extent)
        own = parts[:, :header].clone(memory_format=torch.contiguous_format)
        amaxes = _interleave(own.view(layout.descale_dtype), outer, width, blocks)
    if layout.has_block_scales:
        amaxes = amaxes.t() if oriented.transposed else amaxes
        (across, along), _ = layout.scale_geometry(*data.shape)
        amaxes = F.pad(amaxes, (0, along - amaxes.shape[1], 0, across - amaxes.shape[0]))
    descales = reference.descales(amaxes, layout)
    descales = descales if layout.has_block_scales else descales.reshape(-1, 1)
    return data, casting.arrange_descales(descales, layout, data.shape)
