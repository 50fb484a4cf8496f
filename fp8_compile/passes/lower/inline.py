"""The widen and inline passes: our operators become ATen's, for Inductor to fuse.

Where FP8 is emulated they are called as they are, which leaves nothing of ours to compile.
"""

import dataclasses

import torch
from torch import Tensor, fx

from fp8_compile._torch import blas
from fp8_compile._torch.nodes import value
from fp8_compile.hardware.targets import BF16, TRITON, has_grouped_gemm
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument, aten, strip_transposes
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.numerics.products import apply_outer_descales


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.target.native:
        _realize_matrices(graph)
    _keep_transposes_views(graph)
    traces: Traces = {}
    for node in list(graph.nodes):
        if function := ops.expansion(node, plan.target):
            replace(node, Builder(node, traces).inline(function, *node.args))
    graph.eliminate_dead_code()


def _realize_matrices(graph: fx.Graph) -> None:
    """Keep what is cast in memory. Computed again, it could round unlike what its amax saw."""
    realized: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if ops.has(node, ops.READS_MATRIX):
            source = argument(node)
            if source not in realized:
                realized[source] = Builder(node).call(ops.realize, source)
            node.update_arg(0, realized[source])


def _keep_transposes_views(graph: fx.Graph) -> None:
    """Inductor would write one out by rows, and torch's grouped GEMM rejects unaligned strides."""
    for gemm in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        base, is_transposed = strip_transposes(argument(gemm))
        if is_transposed and value(base).dim() == 2:
            builder = Builder(gemm)
            gemm.update_arg(0, builder.transpose(builder.call(ops.realize, base)))


def widen(graph: fx.Graph, plan: Plan) -> None:
    """Run each MX or NVFP4 GEMM that the chip has no units for in bfloat16, on the same values."""
    traces: Traces = {}
    widened: dict[fx.Node, fx.Node] = {}  # once for all the GEMMs that take an operand
    for node in graph.find_nodes(op="call_function", target=ops.matmul):
        call, builder = ops.Matmul.of(node), Builder(node, traces)
        if call.kernel != BF16 or not plan.target.native:
            continue
        for data, descales, layout in call.sides:
            if data not in widened:
                widened[data] = builder.inline(
                    reference.as_bfloat16, data, descales[0], layout, call.ends
                )
        a, b = widened[call.a], widened[call.b]
        if outer := [*call.a_descales[1:], *call.b_descales[1:]]:  # applied before any rounding
            product = _widened_gemm(
                builder, call._replace(bias=None, out_dtype=torch.float32), a, b, plan
            )
            replace(
                node,
                builder.inline(_descaled, product, outer, call.ends, call.bias, call.out_dtype),
            )
        else:
            replace(node, _widened_gemm(builder, call, a, b, plan))


def _widened_gemm(
    builder: Builder, call: ops.Matmul, a: fx.Node, b: fx.Node, plan: Plan
) -> fx.Node:
    if (groups := call.left.groups) is None:
        return builder.inline(_gemm, a, b, call.bias, call.out_dtype)
    if has_grouped_gemm(plan.target, call.out_dtype, groups.number):
        return builder.inline(_grouped_gemm, a, b, call.ends, call.left, call.right)
    sides = (
        dataclasses.replace(x.unscaled(), format=FORMATS["e4m3fn"]) for x in (call.left, call.right)
    )
    layouts = join_layouts(list(sides))  # of one element a place, which is all that it reads there
    plain = ops.Matmul(a, b, [], [], call.ends, layouts, None, call.out_dtype, False, TRITON)
    return builder.call(ops.matmul, *plain)


def _descaled(
    product: Tensor,
    outer: list[Tensor],
    ends: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    product = apply_outer_descales(product, outer[0] * outer[1], ends)
    return (product if bias is None else product + bias).to(dtype)


def _gemm(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if out_dtype == torch.bfloat16:
        return torch.mm(a, b.t()) if bias is None else torch.addmm(bias, a, b.t())
    product = blas.bfloat16_linear(a, b)
    return (product if bias is None else product + bias).to(out_dtype)


def _grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, left: Layout, right: Layout) -> Tensor:
    return torch._grouped_mm(a, ops.right_of_groups(b, left, right), ends)
