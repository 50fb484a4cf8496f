"""The operators that prepare the groups of experts. `numerics/groups.py` has their arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile.ir.ops.casts import amax, as_float8, cast, with_conversion
from fp8_compile.ir.ops.registry import INLINED, ON_HOST, READS_MATRIX, SHARED, define, first_like
from fp8_compile.numerics import groups
from fp8_compile.numerics.groups import Grouping
from fp8_compile.numerics.layouts import parse_layouts


def _product_like(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty([*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]])


@define(_product_like, ON_HOST)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm` in high precision, for any dtype."""
    return groups.product(a, b, ends)


@define(first_like, INLINED | SHARED)
def aligned_ends(ends: Tensor, multiple: int) -> Tensor:
    return groups.aligned_ends(ends, multiple)


def _grouping(ends: Any, count: int, multiple: int) -> Grouping:
    return Grouping(count, multiple, is_even=ends is None)


def _amax_like(x: Tensor, dim: int | None, *how: Any) -> Tensor:
    return x.new_empty(
        [_grouping(*how).amax_count(x.shape[0], x.shape[1], dim)], dtype=torch.float32
    )


@define(_amax_like, INLINED | SHARED | READS_MATRIX)
def group_amax(
    x: Tensor, dim: int | None, ends: Tensor | None, count: int, multiple: int
) -> Tensor:
    """`amax` for each of `count` groups of rows. Without `ends` they have one size."""
    return groups.amax(x, dim, ends, _grouping(ends, count, multiple))


def _cast_like(x: Tensor, amaxes: list[Tensor], layouts: str, *how: Any) -> list[Tensor]:
    return [
        x.new_empty_strided(shape, [*shape[1:], 1], dtype=dtype)
        for layout in parse_layouts(layouts)
        for shape, dtype in _grouping(*how).results(layout, x.shape[0], x.shape[1])
    ]


def _cast(x: Tensor, amaxes: list[Tensor], layouts: str, *how: Any, **conversion: Any) -> Any:
    given, results = iter(amaxes), []
    for layout in parse_layouts(layouts):
        own = None if layout.has_block_scales else next(given)
        data, descales = groups.cast(x, own, layout, how[0], _grouping(*how), **conversion)
        results += [as_float8(data, layout.format.dtype), descales]
    return results


@define(_cast_like, SHARED | READS_MATRIX, with_conversion(_cast))
def group_cast(
    x: Tensor, amaxes: list[Tensor], layouts: str, ends: Tensor | None, count: int, multiple: int
) -> list[Tensor]:
    """Each layout's data and descales. `amaxes` has an entry for each that has no blocks.

    A transposed copy has each group padded to a `multiple`, and nothing defined after the last.
    """
    return _cast(x, amaxes, layouts, ends, count, multiple)


@define(first_like)
def after(x: Tensor, other: Tensor) -> Tensor:
    """`x`. The partitioner keeps `other` in the forward pass only if a result depends on it."""
    return x.clone()


AMAXES, CASTS = (amax, group_amax), (cast, group_cast)
