"""The operators of GEMMs over experts. `numerics/groups.py` has their arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile.ir.ops import BODIES, ON_HOST, as_float8, define, first_like, multiplier
from fp8_compile.numerics import groups
from fp8_compile.numerics.layouts import Layout, parse_layouts


def _product_like(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty([*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]])


@define("(Tensor a, Tensor b, Tensor ends) -> Tensor", _product_like, ON_HOST)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """In high precision."""
    return groups.product(a, b, ends)


@define("(Tensor row_amaxes, Tensor ends) -> Tensor", first_like)
def group_amax(row_amaxes: Tensor, ends: Tensor) -> Tensor:
    return groups.shared_amaxes(row_amaxes, ends)


def _aligned_like(x: Tensor, ends: Tensor, multiple: int) -> list[Tensor]:
    rows = groups.aligned_rows(x.shape[0], ends.shape[0], multiple)
    return [x.new_empty([rows, x.shape[1]]), torch.empty_like(ends)]


@define("(Tensor x, Tensor ends, int multiple) -> Tensor[]", _aligned_like)
def align(x: Tensor, ends: Tensor, multiple: int) -> list[Tensor]:
    aligned, new_ends = groups.align(x, ends, multiple)
    return [aligned.contiguous(), new_ends]


def _cast_like(x: Tensor, ends: Tensor, text: str) -> list[Tensor]:
    layout = Layout.parse(text)
    rows, columns = layout.shape(*x.shape)
    data = x.new_empty_strided((rows, columns), (columns, 1), dtype=layout.format.dtype)
    return [data, x.new_empty([ends.shape[0], rows], dtype=torch.float32)]


@define("(Tensor x, Tensor ends, str layout) -> Tensor[]", _cast_like)
def group_cast(x: Tensor, ends: Tensor, text: str, *to_bytes: Any) -> list[Tensor]:
    layout = Layout.parse(text)
    data, descales = groups.cast_columns(x, ends, layout, *to_bytes)
    return [as_float8(data, layout.format.dtype), descales]


def result_shape(a: Any, b: Any, count: int, form: str) -> list[Any]:
    if form == groups.SUMMED:
        return [count, a[0], b[0]]
    return [a[0], b[0] // count if form == groups.STACKED else b[0]]


def _scaled_like(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    ends, _, form, dtype = rest[2:6]
    return _widened_like(a, b, ends, form, dtype)


_SCALED = (
    "(Tensor a, Tensor b, Tensor a_descales, Tensor b_descales, Tensor ends, str layouts, str form,"
    " ScalarType out_dtype, bool fast_accum, str kernel) -> Tensor"
)


@define(_SCALED, _scaled_like)
def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    a_descales: Tensor,
    b_descales: Tensor,
    ends: Tensor,
    layouts: str,
    form: str,
    out_dtype: torch.dtype,
    fast_accum: bool,
    kernel: str,
) -> Tensor:
    a_layout, b_layout = parse_layouts(layouts)
    operands = [(a, a_descales, a_layout), (b, b_descales, b_layout)]
    return groups.scaled_product(operands, ends, form, out_dtype, multiplier(kernel))


@define(_SCALED, _scaled_like, ON_HOST)
def emulated_grouped_mm(*arguments: Any) -> Tensor:
    """`scaled_grouped_mm` in plain torch. It reads `ends`, and so stays out of CUDA graphs."""
    return BODIES[scaled_grouped_mm](*arguments)


def _widened_like(a: Tensor, b: Tensor, ends: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return a.new_empty(result_shape(a.shape, b.shape, ends.shape[0], form), dtype=dtype)


@define(
    "(Tensor a, Tensor b, Tensor ends, str form, ScalarType out_dtype) -> Tensor", _widened_like
)
def widened_grouped_mm(*arguments: Any) -> Tensor:
    """`scaled_grouped_mm` on operands that have been dequantised to bfloat16."""
    raise NotImplementedError("This exists only as a kernel; its twin is scaled_grouped_mm.")
