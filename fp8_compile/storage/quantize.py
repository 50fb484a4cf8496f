"""Quantising weights, sharded or not, to the same bytes either way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8_compile._torch import fsdp
from fp8_compile.distributed import amaxes
from fp8_compile.hardware.targets import detect
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import nvfp4, reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored, row_by_row
from fp8_compile.runtime import together


def quantize_each(
    weights: Sequence[tuple[Tensor, Layout, int]], compiles: bool = False
) -> Iterator[Stored]:
    """This rank's part of each, made only when it is asked for. All ranks must call it.

    Each comes with its layout and its `Store.shard_dim`, along which the ranks share scales.
    If it `compiles`, a chip with FP8 gets the same bytes from fused kernels, made for each shape.
    """
    shared = {
        (index, level): _shared_amaxes(weight, layout, dim, level)
        for index, (weight, layout, dim) in enumerate(weights)
        for level in range(len(layout.levels))
    }
    agreed = amaxes.agree({key: own for key, own in shared.items() if own})
    for index, (weight, layout, dim) in enumerate(weights):
        shard, place = fsdp.local(weight).detach(), _rows_of(weight, dim)
        if shard.is_meta:
            yield Stored.zeros(shard.shape, layout, shard.device)
            continue
        first_row, levels = place.first_row if place else 0, []
        for level, blocks in enumerate(Blocks.sharing(layout, first_row)):
            own = agreed.get((index, level))
            levels.append(blocks.within(own, len(shard)) if place and own is not None else own)
        outer = [nvfp4.outer_descales(each) for each in levels[1:] if each is not None]
        cast = _Cast(layout, first_row, levels[0] is not None)
        given = [shard, *(each for each in (levels[0], *outer) if each is not None)]
        plan = Plan.for_operators(detect(shard.device)) if compiles and shard.numel() else None
        [parts] = together.run([together.Call(cast, given)], plan)
        yield cast.stored(parts, shard.shape[-1])


@dataclass(frozen=True)
class _Cast:
    """`Stored.of`, from tensors to tensors."""

    layout: Layout
    first_row: int
    takes_amaxes: bool

    def __call__(self, values: Tensor, *shared: Tensor) -> Sequence[Tensor]:
        given = shared if self.takes_amaxes else (None, *shared)
        return Stored.of(values, self.layout, self.first_row, *given).parts

    def stored(self, parts: Sequence[Tensor], columns: int) -> Stored:
        starts_in_a_block = Blocks.sharing(self.layout, self.first_row)[0].rows_above
        layout = row_by_row(self.layout) if starts_in_a_block else self.layout
        data, descales, *outer = parts
        if outer:
            return Stored(data, descales, layout, outer[0], columns)
        return Stored(data, descales, layout)


def _rows_of(weight: Tensor, dim: int) -> fsdp.RowShard | None:
    return fsdp.row_shard(weight) if weight.dim() == 2 and not dim else None


def _shared_amaxes(
    weight: Tensor, layout: Layout, dim: int, level: int
) -> tuple[Any, Tensor] | None:
    """If that level's blocks span ranks: their process group, and the amaxes that this rank has."""
    if weight.is_meta:
        return None
    shard, place = fsdp.local(weight).detach(), _rows_of(weight, dim)
    blocks = Blocks.sharing(layout, place.first_row if place else 0)[level]
    if place and amaxes.spans_ranks(blocks, place):
        return place.group, amaxes.own_part(shard, blocks, layout, place)
    if dim and blocks.side(dim, weight.dim()) is None and (group := fsdp.group_along(weight, dim)):
        return group, reference.block_amaxes(blocks.split(shard), layout)
    return None
