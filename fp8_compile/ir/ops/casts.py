"""The operators between high precision and FP8. `numerics/reference.py` has their arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile._torch.nodes import named
from fp8_compile.hardware.targets import Target
from fp8_compile.ir.ops.registry import (
    INLINED,
    OPERATORS,
    READS_MATRIX,
    SHARED,
    Function,
    define,
    first_like,
)
from fp8_compile.kernels.program import Quantize
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS, encode, widen
from fp8_compile.numerics.layouts import Layout, parse_layouts, round_up


def layouts_of(node: fx.Node) -> list[Layout]:
    """Those that a cast makes, or that a product takes."""
    return parse_layouts(named(node).layouts)


def with_conversion(function: Function, target: Target) -> Function | None:
    """On a chip with FP8, `function` with that chip's `to_bytes` as its last argument."""
    # On sm89 Triton's own conversion goes through a truncated float16.
    to_bytes = encode if target.arch == "sm89" else reference.saturate
    return _with_last(function, to_bytes) if target.native else None


@functools.cache  # traces are kept by function
def _with_last(function: Function, last: Any) -> Function:
    return lambda *arguments: function(*arguments, last)


def _amax_like(x: Tensor, dim: int | None) -> Tensor:
    return x.new_empty([] if dim is None else [x.shape[1 - dim]], dtype=torch.float32)


@define("(Tensor x, int? dim) -> Tensor", _amax_like, INLINED | SHARED | READS_MATRIX)
def amax(x: Tensor, dim: int | None) -> Tensor:
    return reference.amax(x, dim)


@define(
    "(Tensor amax, str format, str rounding, int margin) -> Tensor", first_like, INLINED | SHARED
)
def scale(amax: Tensor, format: str, rounding: str, margin: int) -> Tensor:
    return reference.scale(amax, FORMATS[format], rounding, margin)


def _descale_like(scale: Tensor, amax: Tensor, multiple: int) -> Tensor:
    return scale.new_empty([round_up(scale.shape[0], multiple), 1] if scale.dim() else [])


@define("(Tensor scale, Tensor amax, int multiple) -> Tensor", _descale_like, INLINED | SHARED)
def descale(scale: Tensor, amax: Tensor, multiple: int) -> Tensor:
    """One number, or a column padded to a `multiple` of rows."""
    inverse = reference.descale(scale, amax)
    if not inverse.dim():
        return inverse
    rows = inverse.shape[0]
    return F.pad(inverse, (0, round_up(rows, multiple) - rows), value=1.0)[:, None]


def _cast_like(x: Tensor, scales: list[Tensor], layouts: str) -> list[Tensor]:
    results = []
    for layout in parse_layouts(layouts):
        rows, columns = layout.shape(*x.shape)
        results.append(
            x.new_empty_strided((rows, columns), (columns, 1), dtype=layout.format.dtype)
        )
        if layout.has_block_scales:
            count = layout.scale_count(rows, columns)
            results.append(x.new_empty([count], dtype=layout.descale_dtype))
    return results


def _traced_cast(
    x: Tensor, scales: list[Tensor], layouts: str, to_bytes: reference.ToBytes
) -> list[Tensor]:
    return [
        each
        for layout, data, *descales in reference.cast_all(
            x, scales, parse_layouts(layouts), to_bytes
        )
        for each in (as_float8(data, layout.format.dtype), *descales)
    ]


def _lower_cast(x: Buffer, scales: Sequence[Buffer], layouts: str) -> list[Buffer]:
    steps = (Quantize("", "", layout) for layout in parse_layouts(layouts))
    outputs = (output for step in steps for output in step.outputs(*lowering.sizes(x)))
    results = [lowering.empty(x, output.dtype, output.shape) for output in outputs]
    lowering.call_eagerly(cast_into, x, scales, layouts, results)
    return results


@define(
    "(Tensor x, Tensor[] scales, str layouts) -> Tensor[]",
    _cast_like,
    SHARED | READS_MATRIX,
    expand=lambda node, target: with_conversion(_traced_cast, target),
    lower=_lower_cast,
)
def cast(x: Tensor, scales: list[Tensor], layouts: str) -> list[Tensor]:
    """For each layout its FP8 data, then its descales if it has blocks.

    `scales` has an entry for each layout that has no blocks.
    """
    return [
        each
        for layout, data, *descales in reference.cast_all(x, scales, parse_layouts(layouts))
        for each in (reference.row_major(data).view(layout.format.dtype), *descales)
    ]


@define(
    "(Tensor x, Tensor[] scales, str layouts, Tensor(a!)[] results) -> ()", lambda *arguments: None
)
def cast_into(x: Tensor, scales: list[Tensor], layouts: str, results: list[Tensor]) -> None:
    """`cast`, into buffers that the output code shows."""
    for result, computed in zip(
        results, OPERATORS[cast].reference(x, scales, layouts), strict=True
    ):
        result.view(torch.uint8).copy_(computed.view(torch.uint8))


def _round_and_realize(x: Tensor) -> Tensor:
    return realize(widen(x).to(x.dtype))


@define("(Tensor x) -> Tensor", first_like, expand=lambda node, target: _round_and_realize)
def rounded(x: Tensor) -> Tensor:
    """`x`, which is neither recomputed for the backward pass nor seen in more than its own bits."""
    return x.clone()


@define("(Tensor x) -> Tensor", first_like, lower=lowering.realize)
def realize(x: Tensor) -> Tensor:
    """`x`, which Inductor must write to memory rather than recompute for each reader."""
    return x.clone()


@define(
    "(Tensor data, ScalarType dtype) -> Tensor",
    lambda data, dtype: data.new_empty(data.shape, dtype=dtype),
    lower=lambda data, dtype: lowering.view_as_dtype(lowering.row_major(data), dtype),
)
def as_float8(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a row-major FP8 matrix."""
    return data[None].clone(memory_format=torch.contiguous_format)[0].view(dtype)


@define("(Tensor x, ScalarType dtype) -> Tensor", lambda x, dtype: torch.empty_like(x, dtype=dtype))
def copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, without any generated kernel seeing either."""
    return x.view(torch.uint8).clone().view(dtype)


@define(
    "(Tensor data, Tensor descales, str layout) -> Tensor",
    lambda data, *rest: torch.empty_like(data, dtype=torch.float32),
)
def dequantize(data: Tensor, descales: Tensor, layout: str) -> Tensor:
    return reference.dequantize(data, descales, Layout.parse(layout))
