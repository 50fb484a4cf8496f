"""The operators of an FP8 all-gather. `numerics/shards.py` has their arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import collectives
from fp8_compile.ir.ops.casts import as_float8, empty_results
from fp8_compile.ir.ops.registry import INLINED, READS_MATRIX, define
from fp8_compile.numerics import shards
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.shards import Sharding


def _parse(sharding: str, layout: str) -> tuple[Sharding, Layout]:
    return Sharding.parse(sharding), Layout.parse(layout)


@define(lambda _, device: _index(0, device))
def rank(group: str, device: torch.device) -> Tensor:
    """A tensor rather than a constant, because ranks share the compile cache."""
    return _index(collectives.rank_in(group), device)


def _index(number: int, device: torch.device) -> Tensor:
    return torch.full([], number, dtype=torch.int64, device=device)


def _shard_amaxes_like(shard: Tensor, rank: Tensor, *texts: str) -> Tensor:
    sharding, layout = _parse(*texts)
    rows = sharding.shape(shard)[0] * sharding.extent(shard)
    shape = sharding.amax_shape(layout, shard, rows)
    blocks = sharding.blocks(layout)
    kept = [n for n, side in zip(shape, (blocks.height, blocks.width), strict=True) if side]
    return shard.new_empty(kept, dtype=layout.descale_dtype)


@define(_shard_amaxes_like, INLINED | READS_MATRIX)
def shard_amaxes(shard: Tensor, rank: Tensor, sharding: str, layout: str) -> Tensor:
    return shards.shared_amaxes(shard, rank, *_parse(sharding, layout))


@define(traits=INLINED)
def join(amaxes: list[Tensor]) -> Tensor:
    """One vector of integers: a floating-point maximum over ranks can drop a NaN."""
    joined = torch.cat([each.flatten() for each in amaxes])
    return joined.view(torch.int32) if joined.is_floating_point() else joined


@define(traits=INLINED)
def separate(joined: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = joined.view(like[0].dtype).split_with_sizes([each.numel() for each in like])
    return [part.reshape(each.shape).clone() for part, each in zip(parts, like, strict=True)]


def _packed_like(shard: Tensor, rank: Any, amaxes: Any, sharding: str, layout: str) -> Any:
    size = shards.packed_size(shard, *_parse(sharding, layout))
    return shard.new_empty([size], dtype=torch.uint8)


@define(_packed_like, INLINED | READS_MATRIX)
def pack(shard: Tensor, rank: Tensor, amaxes: Tensor | None, sharding: str, layout: str) -> Tensor:
    return shards.pack(shard, rank, amaxes, *_parse(sharding, layout))


def _unpacked_like(gathered: Tensor, shard: Tensor, amaxes: Any, *texts: str) -> list[Tensor]:
    sharding, layout = _parse(*texts)
    outer, _, columns = sharding.shape(shard)
    rows = outer * sharding.extent(shard)
    return empty_results(shard, sharding.orient(layout), rows, columns)


@define(_unpacked_like, INLINED)
def unpack(
    gathered: Tensor, shard: Tensor, amaxes: Tensor | None, sharding: str, layout: str
) -> list[Tensor]:
    """What `cast` gives for the whole matrix. `shard` gives only a shape."""
    data, scales = shards.unpack(gathered, shard, amaxes, *_parse(sharding, layout))
    return [as_float8(data, Layout.parse(layout).format.dtype), scales]
