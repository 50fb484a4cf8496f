"""The widen and inline passes: our operators become ATen's, for Inductor to fuse.

Where FP8 is emulated they are called as they are, which leaves nothing of ours to compile.
"""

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
from fp8_compile.numerics.layouts import Layout, join_layouts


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
    """Run each MX GEMM that the chip has no units for in bfloat16, on the exact FP8 values."""
    traces: Traces = {}
    widened: dict[fx.Node, fx.Node] = {}  # once for all the GEMMs that take an operand
    for node in graph.find_nodes(op="call_function", target=ops.matmul):
        call, builder = ops.Matmul.of(node), Builder(node, traces)
        if call.kernel != BF16 or not plan.target.native:
            continue
        for data, descales, _ in call.sides:
            if data not in widened:
                widened[data] = builder.inline(reference.mx_as_bfloat16, data, *descales)
        a, b, groups = widened[call.a], widened[call.b], call.left.groups
        if groups is None:
            replace(node, builder.inline(_gemm, a, b, call.bias, call.out_dtype))
        elif has_grouped_gemm(plan.target, call.out_dtype, groups.number):
            replace(node, builder.inline(_grouped_gemm, a, b, call.ends, call.left, call.right))
        else:
            layouts = join_layouts([call.left.unscaled(), call.right.unscaled()])
            plain = ops.Matmul(
                a, b, [], [], call.ends, layouts, None, call.out_dtype, False, TRITON
            )
            replace(node, builder.call(ops.matmul, *plain))


def _gemm(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if out_dtype == torch.bfloat16:
        return torch.mm(a, b.t()) if bias is None else torch.addmm(bias, a, b.t())
    product = blas.bfloat16_linear(a, b)
    return (product if bias is None else product + bias).to(out_dtype)


def _grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, left: Layout, right: Layout) -> Tensor:
    return torch._grouped_mm(a, ops.right_of_groups(b, left, right), ends)
