"""The operators between high precision and FP8. `numerics/reference.py` has their arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import inline_ptx, lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile._torch.nodes import named
from fp8_compile.ir.ops.registry import INLINED, READS_MATRIX, SHARED, define, first_like, no_result
from fp8_compile.kernels import formulas
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS, widen
from fp8_compile.numerics.layouts import Layout, parse_layouts, round_up


def layouts_of(node: fx.Node) -> list[Layout]:
    """The layouts that a cast makes, or that a product takes."""
    return parse_layouts(named(node).layouts)


def _lower_to_bytes(values: Buffer, format: str) -> Buffer:
    if not lowering.has_triton(values):
        return lowering.call_eagerly(to_bytes, values, format)
    # One at a time, as a block of Inductor's may hold fewer than four.
    return inline_ptx.low_bytes(values, formulas.conversion_ptx(FORMATS[format], count=1))


@define(lambda values, _: torch.empty_like(values, dtype=torch.uint8), lower=_lower_to_bytes)
def to_bytes(values: Tensor, format: str) -> Tensor:
    """The FP8 bytes of float32 `values`, which Inductor's kernels get from our inline PTX."""
    return reference.saturate(values, FORMATS[format])


def with_conversion(function: Any) -> Any:
    """An `expand` that traces `function` with the `to_bytes` that suits the chip."""
    on_amd = functools.partial(function, to_bytes=reference.saturate)
    on_nvidia = functools.partial(function, to_bytes=lambda x, format: to_bytes(x, format.name))
    return lambda node, target: target.native and (on_amd if target.is_amd else on_nvidia)


def _amax_like(x: Tensor, dim: int | None) -> Tensor:
    return x.new_empty([] if dim is None else [x.shape[1 - dim]], dtype=torch.float32)


@define(_amax_like, INLINED | SHARED | READS_MATRIX)
def amax(x: Tensor, dim: int | None) -> Tensor:
    return reference.amax(x, dim)


@define(first_like, INLINED | SHARED)
def scale(amax: Tensor, format: str, rounding: str, margin: int) -> Tensor:
    return reference.scale(amax, FORMATS[format], rounding, margin)


def _descale_like(scale: Tensor, amax: Tensor, multiple: int) -> Tensor:
    return scale.new_empty([round_up(scale.shape[0], multiple), 1] if scale.dim() else [])


@define(_descale_like, INLINED | SHARED)
def descale(scale: Tensor, amax: Tensor, multiple: int) -> Tensor:
    """One number, or a column padded to a `multiple` of rows."""
    inverse = reference.descale(scale, amax)
    if not inverse.dim():
        return inverse
    rows = inverse.shape[0]
    return F.pad(inverse, (0, round_up(rows, multiple) - rows), value=1.0)[:, None]


def empty_results(like: Tensor, layout: Layout, rows: Any, columns: Any) -> list[Tensor]:
    """Row-major stand-ins for `layout.results`."""
    return [
        like.new_empty_strided(shape, [*shape[1:], 1], dtype=dtype)
        for shape, dtype in layout.results(rows, columns)
    ]


def _cast_like(x: Tensor, scales: list[Tensor], layouts: str) -> list[Tensor]:
    return [y for layout in parse_layouts(layouts) for y in empty_results(x, layout, *x.shape)]


def _cast(x: Tensor, scales: list[Tensor], layouts: str, **conversion: Any) -> list[Tensor]:
    cast = reference.cast_all(x, scales, parse_layouts(layouts), **conversion)
    return [
        y for layout, data, *rest in cast for y in (as_float8(data, layout.format.dtype), *rest)
    ]


def _lower_cast(x: Buffer, scales: Sequence[Buffer], layouts: str) -> list[Buffer]:
    wanted = (y for layout in parse_layouts(layouts) for y in layout.results(*lowering.sizes(x)))
    results = [lowering.empty(x, dtype, shape) for shape, dtype in wanted]
    lowering.call_eagerly(cast_into, x, scales, layouts, results)
    return results


@define(_cast_like, SHARED | READS_MATRIX, with_conversion(_cast), _lower_cast)
def cast(x: Tensor, scales: list[Tensor], layouts: str) -> list[Tensor]:
    """Each layout's `results`. `scales` has an entry for each layout that has no blocks."""
    return _cast(x, scales, layouts)


@define(no_result, writes=("results",))
def cast_into(x: Tensor, scales: list[Tensor], layouts: str, results: list[Tensor]) -> None:
    """`cast`, into buffers that the output code shows."""
    for result, computed in zip(results, _cast(x, scales, layouts), strict=True):
        result.view(torch.uint8).copy_(computed.view(torch.uint8))


@define(first_like, INLINED)
def bounded(x: Tensor, limit: Tensor) -> Tensor:
    """`x`, marked so that its cast scales by `limit`, unless its amax is higher or far lower."""
    return x.clone()


@define(traits=INLINED)
def pick(x: Tensor, is_picked: Tensor) -> Tensor:
    """In float32, the one element of each row that `is_picked` marks."""
    return torch.where(is_picked, x, 0.0).float().sum(1)


def _round_and_realize(x: Tensor) -> Tensor:
    return realize(widen(x).to(x.dtype))


@define(first_like, expand=lambda node, target: _round_and_realize)
def rounded(x: Tensor) -> Tensor:
    """`x`, which is neither recomputed for the backward pass nor seen in more than its own bits."""
    return x.clone()


@define(first_like, lower=lowering.realize)
def realize(x: Tensor) -> Tensor:
    """`x`, which Inductor must write to memory rather than recompute for each reader."""
    return x.clone()


@define(
    lambda data, dtype: data.new_empty(data.shape, dtype=dtype),
    lower=lambda data, dtype: lowering.view_as_dtype(lowering.row_major(data), dtype),
)
def as_float8(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a row-major FP8 matrix."""
    return data[None].clone(memory_format=torch.contiguous_format)[0].view(dtype)


@define(lambda x, dtype: torch.empty_like(x, dtype=dtype))
def copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, without any generated kernel seeing either."""
    return x.view(torch.uint8).clone().view(dtype)


@define(lambda data, *rest: torch.empty_like(data, dtype=torch.float32))
def dequantize(data: Tensor, descales: Tensor, layout: str) -> Tensor:
    return reference.dequantize(data, descales, Layout.parse(layout))
