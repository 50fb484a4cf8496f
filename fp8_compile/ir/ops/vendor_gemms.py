"""A `matmul` as the call of torch's that reaches the vendor's GEMM."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.lowering import aten
from fp8_compile.hardware.targets import (
    is_grouped_in_cublas,
)
from fp8_compile.ir.ops.calls import Matmul
from fp8_compile.ir.ops.casts import realize
from fp8_compile.ir.ops.registry import Function
from fp8_compile.numerics.groups import even_ends
from fp8_compile.numerics.layouts import Layout


def vendor_gemm(*arguments: Any) -> Tensor:
    """`matmul` as a call of torch's own."""
    call = Matmul(*arguments)
    if call.left.format.bits == 4 and call.left.groups:
        return _grouped_nvfp4_gemm(call)
    if call.left.format.bits == 4:
        return aten._scaled_mm_v2(*nvfp4_arguments(call, Tensor.view, Tensor.t))
    (a, [a_descales], left), (b, [b_descales], right) = call.sides
    if left.groups:
        return _vendor_grouped_gemm(call)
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
    bias = None if call.bias is None else call.bias.contiguous()
    return torch._scaled_mm(
        a, b.t(), a_descales, b_descales, bias,
        out_dtype=call.out_dtype, use_fast_accum=call.fast_accum,
    )  # fmt: skip


def _vendor_grouped_gemm(call: Matmul) -> Tensor:
    (a, [a_descales], left), (b, [b_descales], right) = call.sides
    matrices, count = (a, right_of_groups(b, left, right)), len(call.ends)
    if left.has_block_scales:  # flat in memory, or Inductor might pick other strides for the views
        a_descales, b_descales = realize(a_descales), realize(b_descales)
    if is_grouped_in_cublas(left, right):
        kind = F.ScalingType.BlockWise1x128 if left.has_block_scales else F.ScalingType.TensorWise
        if left.has_one_scale:  # ours are repeated for each row, and it takes one for each group
            a_descales = _one_for_each_group(a_descales, left, call.ends)
            b_descales = _one_for_each_group(b_descales, right, call.ends)
        fast_accum = call.fast_accum and left.has_one_scale  # it refuses that with blocks
        return torch._scaled_grouped_mm_v2(
            *matrices, [a_descales], [kind.value], [], [b_descales], [kind.value], [], call.ends,
            out_dtype=call.out_dtype, use_fast_accum=fast_accum,
        )  # fmt: skip
    a_shape: Sequence[int] = [-1]
    b_shape: Sequence[int] = [-1] if left.transposed else [count, -1]
    if left.scheme.is_e8m0:
        a_descales, b_descales = (x.view(torch.float8_e8m0fnu) for x in (a_descales, b_descales))
        a_shape = left.scale_geometry(*a.shape)[0]
        b_shape = right.scale_geometry(*b.shape)[0] if left.transposed else b_shape
    return torch._scaled_grouped_mm(
        *matrices, a_descales.reshape(a_shape), b_descales.view(b_shape), call.ends,
        out_dtype=call.out_dtype, use_fast_accum=call.fast_accum,
    )  # fmt: skip


def _one_for_each_group(descales: Tensor, layout: Layout, ends: Tensor) -> Tensor:
    """The descale of each group's first row, which the others repeat. An empty group gets any."""
    assert layout.groups
    if layout.transposed or layout.groups.is_even:
        ends = even_ends(descales.flatten(), len(ends))
    return F.pad(descales.flatten(), (0, 1))[F.pad(ends, (1, 0))[:-1]]


def nvfp4_arguments(call: Matmul, view: Function, transposed: Function) -> list[Any]:
    """For `_scaled_mm_v2`, the only form that takes two levels of scales."""
    a, b = (view(data, torch.float4_e2m1fn_x2) for data in (call.a, call.b))
    levels = [F.ScalingType.BlockWise1x16.value, F.ScalingType.TensorWise.value]
    swizzles = [F.SwizzleType.SWIZZLE_32_4_4.value, F.SwizzleType.NO_SWIZZLE.value]
    scales: list[Any] = []
    for inner, outer in (call.a_descales, call.b_descales):
        scales += [[view(inner, torch.float8_e4m3fn), outer], levels, swizzles]
    return [a, transposed(b), *scales, call.bias, call.out_dtype]


def _grouped_nvfp4_gemm(call: Matmul) -> Tensor:
    """Its scales are matrices: the weight's has a row for each group."""
    shaped = []
    for data, (inner, outer), layout in call.sides:
        shape = layout.scale_geometry(data.shape[0], 2 * data.shape[1])[0]
        is_stack = data is call.b and not layout.transposed
        shaped.append([realize(inner).view([len(outer), -1] if is_stack else shape), outer])
    call = call._replace(a_descales=shaped[0], b_descales=shaped[1])
    arranged = functools.partial(right_of_groups, left=call.left, right=call.right)
    *operands, bias, out_dtype = nvfp4_arguments(call, Tensor.view, arranged)
    return aten._scaled_grouped_mm_v2(*operands, call.ends, bias, out_dtype)


def right_of_groups(b: Tensor, left: Layout, right: Layout) -> Tensor:
    """Our right operand as torch's grouped GEMMs take it."""
    assert right.groups
    if left.transposed:
        return b.t()
    if right.transposed:
        return b.unflatten(1, (right.groups.number, -1)).permute(1, 2, 0)
    return b.unflatten(0, (right.groups.number, -1)).mT
