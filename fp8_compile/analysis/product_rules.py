"""What is wrong with the arguments of an FP8 product, by the rules of the kernel that runs it."""

from collections.abc import Iterator
from typing import Any

import torch

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known
from fp8_compile.hardware.targets import (
    BF16,
    EMULATED,
    VENDOR,
    alignments,
    contraction_multiple,
    grouped_kernel,
    takes_bias,
    takes_views,
    vendor_objection,
)
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, parse_layouts


def product_problems(plan: Plan, *arguments: Any) -> Iterator[str]:
    a, b, a_descales, b_descales, layouts, bias, out_dtype, _, kernel = arguments
    a_layout, b_layout = parse_layouts(layouts)
    if kernel != BF16 and (kernel == EMULATED) == plan.target.native:
        yield f"its kernel is {kernel}"
    a_rows, b_rows, contraction = alignments(kernel, a_layout, b_layout)
    for side, data, descales, layout, rows in (
        ("left", a, a_descales, a_layout, a_rows),
        ("right", b, b_descales, b_layout, b_rows),
    ):
        for problem in _operand_problems(plan, data, layout, (rows, contraction)):
            yield f"the {side} operand {problem}"
        lines = [] if layout.has_one_scale else [data.shape[0], 1]
        if not _descales_fit(data, descales, layout, lines):
            yield f"the {side} operand's scales are not laid out for {layout.granularity} scaling"
        if layout.is_viewed and not takes_views(plan.target, kernel, a_layout, b_layout):
            yield f"the {side} operand is a transposed view"
        wants_swizzle = kernel == VENDOR and layout.scheme.is_e8m0 and not plan.target.is_amd
        if layout.swizzled != wants_swizzle:
            yield f"the {side} operand's scales are {'' if layout.swizzled else 'not '}swizzled"
    if _differ(a.shape[1], b.shape[1]):
        yield f"the operands contract over {a.shape[1]} and {b.shape[1]} elements"
    if kernel == VENDOR and (why := vendor_objection(plan.target, a_layout, b_layout, out_dtype)):
        yield why
    adds_bias = takes_bias(plan.target, kernel, a_layout, out_dtype)
    if bias is not None and not (adds_bias and bias.dtype == out_dtype):
        yield f"it adds a {bias.dtype} bias to a {out_dtype} result"
    if bias is not None and _differ(bias.shape[0], b.shape[0]):
        yield f"its bias has {bias.shape[0]} elements for {b.shape[0]} columns"


def grouped_product_problems(plan: Plan, *arguments: Any) -> Iterator[str]:
    a, b, a_descales, b_descales, ends, layouts, form, out_dtype, _, kernel = arguments
    (a_layout, b_layout), count = parse_layouts(layouts), ends.shape[0]
    if kernel != BF16 and (kernel == EMULATED) == plan.target.native:
        yield f"its kernel is {kernel}"
    if kernel == VENDOR != grouped_kernel(plan.target, a_layout, b_layout, out_dtype, count):
        yield "torch has no grouped GEMM for these operands"
    if ends.dtype != torch.int32 or ends.dim() != 1:
        yield f"its ends are {ends.dtype} in {ends.dim()} dimensions"
    step = contraction_multiple(a_layout, b_layout)
    each = {STACKED: (count, 1), SIDE_BY_SIDE: (1, count), SUMMED: (1, 1)}[form]
    for side, data, descales, layout, multiples, lies_along in (
        ("left", a, a_descales, a_layout, (1, step), form == SUMMED),
        ("right", b, b_descales, b_layout, (16 * each[0], step * each[1]), form != STACKED),
    ):
        for problem in _operand_problems(plan, data, layout, multiples):
            yield f"the {side} operand {problem}"
        if lies_along and layout.multiples[1] % step:
            yield f"the {side} operand's groups are not padded to {step}"
        lines = [count, data.shape[0]] if lies_along else [data.shape[0], 1]
        if layout.swizzled or not _descales_fit(data, descales, layout, lines):
            yield f"the {side} operand's scales are not laid out for {layout.granularity} scaling"
    if _differ(a.shape[1] * each[1], b.shape[1]):
        yield f"the operands contract over {a.shape[1] * each[1]} and {b.shape[1]} elements"


def _differ(size: Any, other: Any) -> bool:
    """Equal sizes can be spelled differently: after `view(3, -1)`, n rows are 3 * (n // 3)."""
    hints = nodes.size_hint(size), nodes.size_hint(other)
    return known(size != other) or (all(hints) and hints[0] != hints[1])


def _operand_problems(
    plan: Plan, data: torch.Tensor, layout: Layout, multiples: tuple[int, int]
) -> Iterator[str]:
    if data.dim() != 2:
        yield f"has {data.dim()} dimensions"
    if data.dtype != layout.format.dtype or layout.format.flavor != plan.flavor:
        yield f"is {data.dtype}, where the flavour is {plan.flavor} and the layout {layout}"
    if layout.is_viewed:
        multiples = 16, 16
        if not _has_strides(data, [1, data.shape[0]]):
            yield f"has strides {data.stride()}, and must be dense across the contraction"
    elif not _has_strides(data, [data.shape[1], 1]):
        yield f"has strides {data.stride()}, and must be dense along the contraction"
    if not all(known(size % m == 0) for size, m in zip(data.shape, multiples, strict=True)):
        yield f"has shape {tuple(data.shape)}, and must have multiples of {multiples}"


def _descales_fit(data: torch.Tensor, descales: torch.Tensor, layout: Layout, lines: Any) -> bool:
    """`lines` is their shape unless they are those of blocks."""
    shape = [layout.scale_count(*data.shape)] if layout.has_block_scales else lines
    return (
        descales.dtype == layout.descale_dtype
        and descales.dim() == len(shape)
        and all(known(x == y) for x, y in zip(descales.shape, shape, strict=True))
        and _has_strides(descales, [*shape[1:], 1][: len(shape)])
    )


def _has_strides(tensor: torch.Tensor, strides: list[Any]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(known(size == 1) or known(stride == wanted) for size, stride, wanted in dims)
