"""The `fp8` operators. Each runs its plain-torch reference unless it is lowered to a kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.hardware.targets import BF16
from fp8_compile.numerics import history, reference
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import Layout, parse_layouts, round_up
from fp8_compile.numerics.recipes import Delayed

_library = torch.library.Library("fp8", "DEF")

# The plain-torch body of each operator, which `lower` inlines where Inductor can do the work.
BODIES: dict[Any, Callable[..., Any]] = {}
BY_INDUCTOR = "fp8_by_inductor"  # marks a node whose own kernel was timed, and lost to Inductor's
ON_HOST = (torch.Tag.cudagraph_unsafe,)


def define(
    schema: str, fake: Callable[..., Any] | None = None, tags: Any = ()
) -> Callable[[Any], Any]:
    def register(body: Callable[..., Any]) -> Any:
        name = body.__name__
        _library.define(name + schema, tags=tags)
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fp8::{name}", fake or body, lib=_library)
        op = getattr(torch.ops.fp8, name).default
        BODIES[op] = body
        return op

    return register


def _amax_like(x: Tensor, dim: int | None) -> Tensor:
    return x.new_empty([] if dim is None else [x.shape[1 - dim]], dtype=torch.float32)


def first_like(first: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(first)


@define("(Tensor x, int? dim) -> Tensor", _amax_like)
def amax(x: Tensor, dim: int | None) -> Tensor:
    return reference.amax(x, dim)


@define("(Tensor amax, str format, str rounding, int margin) -> Tensor", first_like)
def scale(amax: Tensor, format: str, rounding: str, margin: int) -> Tensor:
    return reference.scale(amax, FORMATS[format], rounding, margin)


def _descale_like(scale: Tensor, amax: Tensor, multiple: int) -> Tensor:
    return scale.new_empty([round_up(scale.shape[0], multiple), 1] if scale.dim() else [])


@define("(Tensor scale, Tensor amax, int multiple) -> Tensor", _descale_like)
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


@define("(Tensor x, Tensor[] scales, str layouts) -> Tensor[]", _cast_like)
def cast(x: Tensor, scales: list[Tensor], layouts: str) -> list[Tensor]:
    """For each layout its FP8 data, then its descales if it has blocks.

    `scales` has an entry for each layout that has no blocks.
    """
    return [
        each
        for layout, data, *descales in reference.cast_all(x, scales, parse_layouts(layouts))
        for each in (reference.row_major(data).view(layout.format.dtype), *descales)
    ]


@define("(Tensor x) -> Tensor", first_like)
def rounded(x: Tensor) -> Tensor:
    """`x`, which is neither recomputed for the backward pass nor seen in more than its own bits."""
    return x.clone()


@define("(Tensor x) -> Tensor", first_like)
def stored(x: Tensor) -> Tensor:
    """`x`, which Inductor must write to memory rather than recompute for each reader."""
    return x.clone()


@define(
    "(Tensor data, ScalarType dtype) -> Tensor",
    lambda data, dtype: data.new_empty(data.shape, dtype=dtype),
)
def as_float8(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a row-major FP8 matrix."""
    return data[None].clone(memory_format=torch.contiguous_format)[0].view(dtype)


@define("(Tensor x, ScalarType dtype) -> Tensor", lambda x, dtype: torch.empty_like(x, dtype=dtype))
def copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, without any generated kernel seeing either."""
    return x.view(torch.uint8).clone().view(dtype)


def multiplier(kernel: str) -> reference.Multiply:
    return blas.bfloat16_linear if kernel == BF16 else blas.linear


def _product_like(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    rows, columns, out_dtype = a.shape[0], b.shape[0], rest[4]
    return a.new_empty_strided((rows, columns), (columns, 1), dtype=out_dtype)


@define(
    "(Tensor a, Tensor b, Tensor a_descales, Tensor b_descales, str layouts, Tensor? bias,"
    " ScalarType out_dtype, bool fast_accum, str kernel) -> Tensor",
    _product_like,
)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_descales: Tensor,
    b_descales: Tensor,
    layouts: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    kernel: str,
) -> Tensor:
    """`a @ b.T + bias`."""
    a_layout, b_layout = parse_layouts(layouts)
    return reference.scaled_mm(
        a, b, a_descales, b_descales, a_layout, b_layout, bias, out_dtype, multiplier(kernel)
    )


@define(
    "(Tensor data, Tensor descales, str layout) -> Tensor",
    lambda data, *rest: torch.empty_like(data, dtype=torch.float32),
)
def dequantize(data: Tensor, descales: Tensor, layout: str) -> Tensor:
    return reference.dequantize(data, descales, Layout.parse(layout))


@define("(Tensor history, Tensor pending, Tensor new_step) -> (Tensor, Tensor)")
def advance(past: Tensor, pending: Tensor, new_step: Tensor) -> tuple[Tensor, Tensor]:
    return history.advance(past, pending, new_step)


@define("(Tensor history, int length, str algorithm) -> Tensor")
def past_amaxes(past: Tensor, length: int, algorithm: str) -> Tensor:
    return history.past_amaxes(past, Delayed(length, algorithm=algorithm))


@define("(Tensor x, Tensor past) -> Tensor", lambda x, past: _amax_like(x, None))
def delayed_amax(x: Tensor, past: Tensor) -> Tensor:
    """`past`, or the amax of `x` if there is no history yet."""
    return history.past_or_current(past, reference.amax(x, None))


@define("(Tensor past, Tensor current) -> Tensor", first_like)
def past_or_current(past: Tensor, current: Tensor) -> Tensor:
    return history.past_or_current(past, current)


@define("(Tensor pending, Tensor[] amaxes, int[] rows) -> Tensor", first_like)
def record(pending: Tensor, amaxes: list[Tensor], rows: list[int]) -> Tensor:
    slots = torch.arange(pending.shape[0], device=pending.device)
    for observed, row in zip(amaxes, rows, strict=True):
        pending = history.record(pending, torch.where(slots == row, observed, 0.0))
    return pending
