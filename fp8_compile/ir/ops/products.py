"""The FP8 GEMMs, plain and over groups, and which kernel each becomes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from fp8_compile._torch import blas, lowering
from fp8_compile._torch.lowering import Buffer, aten
from fp8_compile._torch.nodes import named
from fp8_compile.hardware.targets import BF16, EMULATED, TRITON, VENDOR, Target
from fp8_compile.ir.ops.casts import layouts_of
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.registry import ON_HOST, OPERATORS, define
from fp8_compile.kernels.gemm import Factor, Gemm, Processors, gemm_kernel, plain_epilogue
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics import groups, reference
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Layout, parse_layouts


def _multiplier(kernel: str) -> reference.Multiply:
    return blas.bfloat16_linear if kernel == BF16 else blas.linear


def _product_like(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    rows, columns, out_dtype = a.shape[0], b.shape[0], rest[4]
    return a.new_empty_strided((rows, columns), (columns, 1), dtype=out_dtype)


def vendor_gemm(a: Tensor, b: Tensor, a_descales: Tensor, b_descales: Tensor, *how: Any) -> Tensor:
    """`scaled_mm` as a call of torch's own."""
    layouts, bias, out_dtype, fast_accum, _ = how
    left, right = parse_layouts(layouts)
    if left.has_block_scales:
        a_descales = a_descales.as_strided(*left.scale_geometry(*a.shape))
        b_descales = b_descales.as_strided(*right.scale_geometry(*b.shape))
        if left.scheme.is_e8m0:
            a_descales, b_descales = (
                x.view(torch.float8_e8m0fnu) for x in (a_descales, b_descales)
            )
        else:
            b_descales = b_descales.t()
    elif a_descales.dim() or b_descales.dim():  # row scales are needed on both sides or neither
        a_descales = a_descales.expand(a.shape[0], 1).contiguous()
        b_descales = b_descales.expand(b.shape[0], 1).contiguous().view(1, b.shape[0])
    else:  # given scalars, torch 2.11 reshapes their whole storage
        a_descales, b_descales = a_descales.view(1, 1), b_descales.view(1, 1)
    bias = None if bias is None else bias.contiguous()
    return torch._scaled_mm(
        a, b.t(), a_descales, b_descales, bias, out_dtype=out_dtype, use_fast_accum=fast_accum
    )


def _expand(node: fx.Node, target: Target) -> Any:
    """A vendor GEMM with tensor or row scales becomes `_scaled_mm`, which Inductor can tune.

    One that takes a view cannot: torch's meta function refuses its strides.
    """
    is_plain = not any(each.has_block_scales or each.is_viewed for each in layouts_of(node))
    return vendor_gemm if named(node).kernel == VENDOR and is_plain else None


def _descales(data: Buffer, descales: Buffer, layout: Layout) -> Buffer:
    if not layout.has_block_scales:
        return lowering.realize(descales)
    return lowering.reinterpret(descales, *layout.scale_geometry(*lowering.sizes(data)))


def factors(
    data: Sequence[Buffer], descales: Sequence[Buffer], layouts: str
) -> tuple[dict[str, Buffer], list[Factor]]:
    """Both operands as our GEMMs take them: the buffers by name, and their descriptions."""
    buffers, described = {}, []
    for side, x in enumerate(map(lowering.row_major, data)):
        buffers["AB"[side]], factor = x, Factor(lowering.sizes(x))
        if descales:
            layout = parse_layouts(layouts)[side]
            buffers[f"{'ab'[side]}_descales"] = own = _descales(x, descales[side], layout)
            factor = Factor(factor.shape, layout, lowering.strides(own))
        described.append(factor)
    return buffers, described


def bias_input(bias: Buffer | None, position: int) -> tuple[dict[str, Buffer], list[Strided]]:
    """As the input of an epilogue, if there is one: by its name, and how it lies."""
    if bias is None:
        return {}, []
    bias = lowering.with_strides(bias, [1])
    return {f"X{position}": bias}, [Strided([1, *lowering.sizes(bias)], [0, 1], bias.get_dtype())]


def processors(x: Buffer) -> Processors:
    return Processors(lowering.architecture(x), lowering.processor_count(x), lowering.simplify)


def _lower_with_views(
    data: Sequence[Buffer],
    descales: Sequence[Buffer],
    layouts: str,
    bias: Buffer | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Buffer:
    """The vendor's GEMM under tensor scales."""
    a, b = (
        _transposed(lowering.row_major(_transposed(x))) if own.is_viewed else lowering.row_major(x)
        for x, own in zip(data, parse_layouts(layouts), strict=True)
    )
    scalars = [lowering.call(aten.view.default, lowering.realize(x), [1, 1]) for x in descales]
    operands = [a, _transposed(b), *scalars, *bias_input(bias, 0)[0].values()]
    return lowering.vendor_scaled_mm(operands, out_dtype, fast_accum)


def _transposed(x: Buffer) -> Buffer:
    return lowering.call(aten.permute.default, x, [1, 0])


def _lower(*arguments: Any) -> Buffer:
    layouts, bias, out_dtype, fast_accum, kernel = arguments[4:]
    if kernel in (EMULATED, BF16):  # on a chip with FP8, the widen pass has replaced the latter
        return lowering.call_eagerly(scaled_mm, *arguments)
    if kernel == VENDOR and any(each.is_viewed for each in parse_layouts(layouts)):
        return _lower_with_views(arguments[:2], arguments[2:4], *arguments[4:8])
    buffers, (left, right) = factors(arguments[:2], arguments[2:4], layouts)
    a, a_descales, b, b_descales = buffers.values()
    biases, row = bias_input(bias, 0)
    if kernel == TRITON:
        gemm = Gemm(left, right, fast_accum)
        epilogue = plain_epilogue(dtype_name(out_dtype), 0 if biases else None)
        out = lowering.empty(a, out_dtype, gemm.shape)
        kernel = gemm_kernel(gemm, epilogue, row, processors(a))
        launches = [(kernel, buffers | biases | {"OUT": out})]
        add_kernels(launches, "product", programs=str(epilogue), layouts=layouts)
        return out
    if a_descales.get_dtype() == torch.uint8:
        a_descales, b_descales = (
            lowering.call(aten.view.dtype, descales, torch.float8_e8m0fnu)
            for descales in (a_descales, b_descales)
        )
    else:
        b_descales = _transposed(b_descales)
    operands = [a, _transposed(b), a_descales, b_descales, *biases.values()]
    return lowering.vendor_scaled_mm(operands, out_dtype, fast_accum)


@define(_product_like, expand=_expand, lower=_lower)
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
        a, b, a_descales, b_descales, a_layout, b_layout, bias, out_dtype, _multiplier(kernel)
    )


def _grouped_shape(a: Any, b: Any, count: int, form: str) -> list[Any]:
    if form == groups.SUMMED:
        return [count, a[0], b[0]]
    return [a[0], b[0] // count if form == groups.STACKED else b[0]]


def _scaled_like(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    ends, _, form, dtype = rest[2:6]
    return _widened_like(a, b, ends, form, dtype)


def vendor_grouped_gemm(
    a: Tensor, b: Tensor, a_descales: Tensor, b_descales: Tensor, ends: Tensor, *how: Any
) -> Tensor:
    _, form, out_dtype, fast_accum, _ = how
    count = ends.shape[0]
    right = right_of_groups(b, count, form)
    b_descales = b_descales.flatten() if form == groups.SUMMED else b_descales.view(count, -1)
    return torch._scaled_grouped_mm(
        a, right, a_descales.flatten(), b_descales, ends, None, None, out_dtype, fast_accum
    )


def right_of_groups(b: Tensor, count: int, form: str) -> Tensor:
    """Our right operand as torch's grouped GEMMs take it."""
    if form == groups.SUMMED:
        return b.t()
    if form == groups.STACKED:
        return b.unflatten(0, (count, -1)).mT
    return b.unflatten(1, (count, -1)).permute(1, 2, 0)


def _expand_grouped(node: fx.Node, target: Target) -> Any:
    if not target.native:
        return emulated_grouped_mm
    return vendor_grouped_gemm if named(node).kernel == VENDOR else None


def _lower_grouped(
    tensors: Sequence[Buffer],
    ends: Buffer,
    layouts: str,
    form: str,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Buffer:
    buffers, (a, b) = factors(tensors[:2], tensors[2:], layouts)
    [count], epilogue = lowering.sizes(ends), plain_epilogue(dtype_name(out_dtype))
    shape = _grouped_shape(a.shape, b.shape, count, form)
    out = lowering.empty(tensors[0], out_dtype, shape)
    buffers |= {"ends": lowering.with_strides(ends, [1]), "OUT": out}
    gemm = Gemm(a, b, fast_accum, form, count)
    launches = [(gemm_kernel(gemm, epilogue, (), processors(out)), buffers)]
    add_kernels(launches, "product", programs=str(epilogue), layouts=layouts, form=form)
    return out


@define(_scaled_like, expand=_expand_grouped, lower=lambda *x: _lower_grouped(x[:4], *x[4:9]))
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
    """`a @ b.T` for each group. `form` says how the groups lie; see `numerics/groups.py`."""
    a_layout, b_layout = parse_layouts(layouts)
    operands = [(a, a_descales, a_layout), (b, b_descales, b_layout)]
    return groups.scaled_product(operands, ends, form, out_dtype, _multiplier(kernel))


@define(_scaled_like, ON_HOST)
@functools.wraps(OPERATORS[scaled_grouped_mm].reference, assigned=())  # for its signature
def emulated_grouped_mm(*arguments: Any) -> Tensor:
    """`scaled_grouped_mm` in plain torch. It reads `ends`, and so stays out of CUDA graphs."""
    return OPERATORS[scaled_grouped_mm].reference(*arguments)


def _widened_like(a: Tensor, b: Tensor, ends: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return a.new_empty(_grouped_shape(a.shape, b.shape, ends.shape[0], form), dtype=dtype)


@define(_widened_like, lower=lambda a, b, ends, *how: _lower_grouped((a, b), ends, "", *how))
def widened_grouped_mm(a: Tensor, b: Tensor, ends: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """`scaled_grouped_mm` on operands that have been dequantised to bfloat16."""
    raise NotImplementedError("This exists only as a kernel; its twin is scaled_grouped_mm.")


PRODUCTS = (scaled_mm, scaled_grouped_mm)


@register_flop_formula([op.overloadpacket for op in PRODUCTS])
def _flops(a_shape: Sequence[int], *rest: Any, out_shape: Sequence[int], **options: Any) -> int:
    """By which the partitioner chooses what to recompute under a memory budget."""
    return 2 * math.prod(a_shape) * out_shape[-1]
