"""Quantising weights, sharded or not, to the same bytes either way."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fp8_compile._torch import fsdp
from fp8_compile.distributed import amaxes
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored


def quantize_each(weights: Sequence[tuple[Tensor, Layout, int]]) -> Iterator[Stored]:
    """This rank's part of each, made only when it is asked for. All ranks must call it.

    Each comes with its layout and its `Store.shard_dim`, along which the ranks share scales.
    """
    shared = (_shared_amaxes(*each) for each in weights)
    agreed = amaxes.agree({index: own for index, own in enumerate(shared) if own})
    for index, (weight, layout, dim) in enumerate(weights):
        shard, own = fsdp.local(weight).detach(), agreed.get(index)
        if shard.is_meta:
            yield Stored.zeros(shard.shape, layout, shard.device)
        elif place := _rows_of(weight, dim):
            own = (
                None if own is None else Blocks.of(layout, place.first_row).within(own, len(shard))
            )
            yield Stored.of(shard, layout, place.first_row, own)
        else:
            yield Stored.of(shard, layout, amaxes=own)


def _rows_of(weight: Tensor, dim: int) -> fsdp.RowShard | None:
    return fsdp.row_shard(weight) if weight.dim() == 2 and not dim else None


def _shared_amaxes(weight: Tensor, layout: Layout, dim: int) -> tuple[Any, Tensor] | None:
    """If its blocks span ranks: their process group, and the amaxes that this rank sees."""
    shard, blocks = fsdp.local(weight).detach(), Blocks.of(layout)
    if weight.is_meta:
        return None
    if (place := _rows_of(weight, dim)) and amaxes.spans_ranks(layout, place):
        return place.group, amaxes.own_part(shard, layout, place)
    if dim and blocks.side(dim, weight.dim()) is None and (group := fsdp.group_along(weight, dim)):
        return group, reference.block_amaxes(blocks.split(shard), layout)
    return None
