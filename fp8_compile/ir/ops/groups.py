"""The operators that prepare the groups of experts. `numerics/groups.py` has their arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile.ir.ops.casts import as_float8, empty_results, with_conversion
from fp8_compile.ir.ops.registry import INLINED, ON_HOST, READS_MATRIX, SHARED, define, first_like
from fp8_compile.numerics import groups
from fp8_compile.numerics.layouts import Layout


def _product_like(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty([*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]])


@define(_product_like, ON_HOST)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm` in high precision, for any dtype."""
    return groups.product(a, b, ends)


@define(first_like, INLINED | SHARED)
def group_amax(row_amaxes: Tensor, ends: Tensor) -> Tensor:
    return groups.shared_amaxes(row_amaxes, ends)


def _aligned_like(x: Tensor, ends: Tensor, multiple: int) -> list[Tensor]:
    rows = groups.aligned_rows(x.shape[0], ends.shape[0], multiple)
    return [x.new_empty([rows, x.shape[1]]), torch.empty_like(ends)]


@define(_aligned_like, INLINED | SHARED | READS_MATRIX)
def align(x: Tensor, ends: Tensor, multiple: int) -> list[Tensor]:
    aligned, new_ends = groups.align(x, ends, multiple)
    return [aligned.contiguous(), new_ends]


def _cast_like(x: Tensor, ends: Tensor, layout: str) -> list[Tensor]:
    [data] = empty_results(x, Layout.parse(layout), *x.shape)
    return [data, x.new_empty([ends.shape[0], data.shape[0]], dtype=torch.float32)]


def _cast(x: Tensor, ends: Tensor, text: str, **conversion: Any) -> list[Tensor]:
    data, descales = groups.cast_columns(x, ends, layout := Layout.parse(text), **conversion)
    return [as_float8(data, layout.format.dtype), descales]


@define(_cast_like, SHARED | READS_MATRIX, with_conversion(_cast))
def group_cast(x: Tensor, ends: Tensor, layout: str) -> list[Tensor]:
    """Aligned groups along the contraction, and a descale for each row of each group."""
    return _cast(x, ends, layout)
