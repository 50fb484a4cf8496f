"""Quantising weights, sharded or not, to the same bytes either way."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from fp8_compile._torch import fsdp
from fp8_compile.distributed import amaxes
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored


def quantize_each(weights: Sequence[tuple[Tensor, Layout]]) -> Iterator[Stored]:
    """This rank's part of each, made only when it is asked for. All ranks must call it."""
    places = [fsdp.row_shard(weight) if weight.dim() == 2 else None for weight, _ in weights]
    agreed = amaxes.agree(
        {
            index: (place.group, amaxes.own_part(fsdp.local(weight).detach(), layout, place))
            for index, ((weight, layout), place) in enumerate(zip(weights, places, strict=True))
            if place and not weight.is_meta and amaxes.spans_ranks(layout, place)
        }
    )
    for index, ((weight, layout), place) in enumerate(zip(weights, places, strict=True)):
        shard = fsdp.local(weight).detach()
        if shard.is_meta:
            yield Stored.zeros(shard.shape, layout, shard.device)
            continue
        first_row = place.first_row if place else 0
        blocks = Blocks.of(layout, first_row)
        own = blocks.within(agreed[index], len(shard)) if index in agreed else None
        yield Stored.of(shard, layout, first_row, own)
