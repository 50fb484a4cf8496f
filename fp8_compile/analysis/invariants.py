"""What holds after each stage. Each function raises a `GraphError` if it does not."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.casts import mergeable_casts
from fp8_compile.errors import GraphError
from fp8_compile.hardware.targets import (
    BF16,
    EMULATED,
    VENDOR,
    alignments,
    takes_bias,
    vendor_objection,
)
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.operands import operands
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import all_gemms, selected, selected_linears
from fp8_compile.numerics.layouts import Layout, parse_layouts


def decided(graph: fx.Graph, plan: Plan) -> None:
    """Every GEMM has a recipe or a reason, and a selected linear is a product of two matrices."""
    settled = {gemm.node for gemm in all_gemms(graph) if gemm.is_selected or gemm.decision.reason}
    _refuse((n for n in graph.nodes if gemms.is_gemm(n) and n not in settled), "is undecided")
    linears = (gemm.node for gemm in selected_linears(graph))
    _refuse((node for node in linears if nodes.value(node).dim() != 2), "is still batched")


def dequantized_late(graph: fx.Graph, plan: Plan) -> None:
    """What is rounded to save memory is read by the backward pass alone."""
    found = graph.find_nodes(op="call_function", target=ops.dequantize)
    _refuse((n for n in found if not nodes.is_pinned_backward(n)), "rounds a forward value")


def quantized(graph: fx.Graph, plan: Plan) -> None:
    """Every GEMM that has no reason against it takes FP8 data."""
    _refuse((gemm.node for gemm in selected(graph) if not operands(gemm)), "is not in FP8")


def instrumented(graph: fx.Graph, plan: Plan) -> None:
    """With `debug_sqnr` every FP8 GEMM has a probe, and without it none has."""
    probes = (ops.probe, ops.probe_grouped)
    for gemm in selected(graph):
        if any(user.target in probes for user in gemm.node.users) != plan.debug_sqnr:
            _refuse([gemm.node], "is not probed as the options ask")


def optimized(graph: fx.Graph, plan: Plan) -> None:
    """No two casts read one matrix for nothing, and every product obeys the target's rules."""
    _refuse((casts[0] for casts in mergeable_casts(graph, is_partitioned=False)), "is not merged")
    quantized(graph, plan)
    verify_products(graph, plan)


def lowered(graph: fx.Graph, plan: Plan) -> None:
    """Nothing is left that should have become ATen operators."""
    _refuse((node for node in graph.nodes if ops.expansion(node, plan.target)), "is not lowered")


def _refuse(offenders: Iterable[fx.Node], problem: str) -> None:
    for node in offenders:
        raise GraphError(
            f"The {node.target} for {nodes.user_line(node)} {problem}. This is a bug in "
            f"fp8_compile; until it is fixed, list the layer ({nodes.calling_module(node)!r}) in "
            "the skip option."
        )


def verify_products(graph: fx.Graph, plan: Plan) -> None:
    """Hold each scaled_mm to its target's rules. On a CPU nothing else would check them."""
    for node in graph.find_nodes(op="call_function", target=ops.scaled_mm):
        for problem in _problems(plan, *fx.node.map_arg(node.args, value)):
            _refuse([node], f"cannot run on {plan.target.name}: {problem}")


def _problems(plan: Plan, *arguments: Any) -> Iterator[str]:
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
        if not _descales_fit(data, descales, layout):
            yield f"the {side} operand's scales are not laid out for {layout.granularity} scaling"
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
    if not _has_strides(data, [data.shape[1], 1]):
        yield f"has strides {data.stride()}, and must be dense along the contraction"
    if not all(known(size % m == 0) for size, m in zip(data.shape, multiples, strict=True)):
        yield f"has shape {tuple(data.shape)}, and must have multiples of {multiples}"


def _descales_fit(data: torch.Tensor, descales: torch.Tensor, layout: Layout) -> bool:
    shape: list[Any] = [] if layout.has_one_scale else [data.shape[0], 1]
    if layout.has_block_scales:
        shape = [layout.scale_count(*data.shape)]
    return (
        descales.dtype == layout.descale_dtype
        and descales.dim() == len(shape)
        and all(known(x == y) for x, y in zip(descales.shape, shape, strict=True))
        and _has_strides(descales, [1] * len(shape))
    )


def _has_strides(tensor: torch.Tensor, strides: list[Any]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(known(size == 1) or known(stride == wanted) for size, stride, wanted in dims)
