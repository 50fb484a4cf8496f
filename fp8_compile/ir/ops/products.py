"""The FP8 GEMM, and the kernel that it becomes. `numerics/products.py` has its arithmetic."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from fp8_compile._torch import blas, lowering
from fp8_compile._torch.lowering import Buffer, aten
from fp8_compile.hardware.targets import (
    BF16,
    EMULATED,
    TRITON,
    VENDOR,
    Target,
)
from fp8_compile.ir.ops.calls import Matmul
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.registry import ON_HOST, OPERATORS, define
from fp8_compile.ir.ops.vendor_gemms import nvfp4_arguments, vendor_gemm
from fp8_compile.kernels.gemm import Factor, Gemm, Processors, gemm_kernel, plain_epilogue
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics import products
from fp8_compile.numerics.layouts import Layout, parse_layouts
from fp8_compile.numerics.products import Factored


def _product_like(*arguments: Any) -> Tensor:
    call = Matmul(*arguments)
    shape = products.product_shape(call.a.shape, call.b.shape, (call.left, call.right))
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return call.a.new_empty_strided(shape, strides, dtype=call.out_dtype)


def _expand(node: fx.Node, target: Target) -> Any:
    """A vendor GEMM with groups, tensor scales or row scales becomes torch's operator.

    One that takes a view cannot: torch's meta function refuses its strides.
    """
    call = Matmul.of(node)
    if call.ends and not target.native:
        return matmul_on_host
    is_plain = not any(x.has_block_scales or x.is_viewed for x in (call.left, call.right))
    return vendor_gemm if call.kernel == VENDOR and (is_plain or call.ends) else None


def _descales(data: Buffer, descales: Buffer, layout: Layout) -> Buffer:
    if not layout.has_block_scales:
        return lowering.realize(descales)
    return lowering.reinterpret(descales, *layout.scale_geometry(*lowering.sizes(data)))


def our_gemm(call: Matmul) -> tuple[Gemm, dict[str, Buffer]]:
    """The call as our kernel takes it, and its operands' buffers by their names there."""
    buffers, factors = {}, []
    for side, (data, descales, layout) in zip("ab", call.sides, strict=True):
        buffers[side.upper()] = data = lowering.row_major(data)
        factors.append(Factor(lowering.sizes(data), layout))
        if descales:
            buffers[f"{side}_descales"] = own = _descales(data, descales[0], layout)
            factors[-1] = factors[-1]._replace(descale_strides=lowering.strides(own))
    if call.ends is not None:
        buffers["ends"] = lowering.with_strides(call.ends, [1])
    return Gemm(factors[0], factors[1], call.fast_accum), buffers


def bias_input(bias: Buffer | None, position: int) -> tuple[dict[str, Buffer], list[Strided]]:
    """As the input of an epilogue, if there is one: by its name, and how it lies."""
    if bias is None:
        return {}, []
    bias = lowering.with_strides(bias, [1])
    return {f"X{position}": bias}, [Strided([1, *lowering.sizes(bias)], [0, 1], bias.get_dtype())]


def processors(x: Buffer) -> Processors:
    return Processors(lowering.architecture(x), lowering.processor_count(x), lowering.simplify)


def _transposed(x: Buffer) -> Buffer:
    return lowering.call(aten.permute.default, x, [1, 0])


def _lower_for_the_vendor(call: Matmul) -> Buffer:
    """With block scales, or with transposed views under tensor scales."""
    if call.left.format.bits == 4:
        call = call._replace(a=lowering.row_major(call.a), b=lowering.row_major(call.b))
        call = call._replace(bias=next(iter(bias_input(call.bias, 0)[0].values()), None))
        view = functools.partial(lowering.call, aten.view.dtype)
        return lowering.call_eagerly(
            aten._scaled_mm_v2.default, *nvfp4_arguments(call, view, _transposed)
        )
    operands, scales = [], list[Buffer]()
    for data, [descales], layout in call.sides:
        if layout.is_viewed:
            operands.append(_transposed(lowering.row_major(_transposed(data))))
        else:
            operands.append(lowering.row_major(data))
        descales = _descales(data, descales, layout)
        if layout.scheme.is_e8m0:
            descales = lowering.call(aten.view.dtype, descales, torch.float8_e8m0fnu)
        elif layout.has_one_scale:
            descales = lowering.call(aten.view.default, descales, [1, 1])
        elif scales:
            descales = _transposed(descales)
        scales.append(descales)
    given = [operands[0], _transposed(operands[1]), *scales, *bias_input(call.bias, 0)[0].values()]
    return lowering.vendor_scaled_mm(given, call.out_dtype, call.fast_accum)


def _lower(*arguments: Any) -> Buffer:
    call = Matmul(*arguments)
    if call.kernel in (EMULATED, BF16):  # on a chip with FP8, the widen pass has taken the latter
        return lowering.call_eagerly(matmul, *arguments)
    if call.kernel == VENDOR:
        return _lower_for_the_vendor(call)
    assert call.kernel == TRITON
    (gemm, buffers), (biases, row) = our_gemm(call), bias_input(call.bias, 0)
    epilogue = plain_epilogue(call.out_dtype, 0 if biases else None)
    shape = products.product_shape(gemm.a.shape, gemm.b.shape, (call.left, call.right))
    out = lowering.empty(call.a, call.out_dtype, shape)
    launch = gemm_kernel(gemm, epilogue, row, processors(out)), buffers | biases | {"OUT": out}
    add_kernels([launch], "product", programs=str(epilogue), layouts=call.layouts)
    return out


@define(_product_like, expand=_expand, lower=_lower)
def matmul(
    a: Tensor,
    b: Tensor,
    a_descales: list[Tensor],
    b_descales: list[Tensor],
    ends: Tensor | None,
    layouts: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    kernel: str,
) -> Tensor:
    """`a @ b.T + bias`; for each group, if the layouts have any. `ends` are those in `a`."""
    left, right = parse_layouts(layouts)
    sides = Factored.of(a, a_descales, left, ends), Factored.of(b, b_descales, right, ends)
    multiply = blas.bfloat16_linear if kernel == BF16 else blas.linear
    out = products.matmul(*sides, (left, right), ends, multiply)
    return (out if bias is None else out.add_(bias)).to(out_dtype)


@define(_product_like, ON_HOST)
@functools.wraps(OPERATORS[matmul].reference, assigned=())  # for its signature
def matmul_on_host(*arguments: Any) -> Tensor:
    """The emulation of groups reads their `ends`, and so stays out of CUDA graphs."""
    return OPERATORS[matmul].reference(*arguments)


def _grouped_like(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty([*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]])


@define(_grouped_like, ON_HOST)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm` in high precision, for any dtype."""
    return products.grouped_mm(a, b, ends)


@register_flop_formula(matmul.overloadpacket)
def _flops(a_shape: Sequence[int], *rest: Any, out_shape: Sequence[int], **options: Any) -> int:
    """By which the partitioner chooses what to recompute under a memory budget."""
    return 2 * math.prod(a_shape) * out_shape[-1]
