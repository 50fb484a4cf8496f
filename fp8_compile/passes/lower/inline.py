"""The widen and inline passes: our operators become ATen's, for Inductor to fuse.

Where FP8 is emulated they are called as they are, which leaves nothing of ours to compile.
"""

import torch
from torch import Tensor, fx

from fp8_compile._torch import blas
from fp8_compile._torch.nodes import named, value
from fp8_compile.hardware.targets import BF16, has_grouped_gemm
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument, aten, strip_transposes
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import reference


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
    for node in [n for n in graph.nodes if n.target in ops.PRODUCTS and plan.target.native]:
        given, builder = named(node), Builder(node, traces)
        if given.kernel != BF16:
            continue
        for data, descales in ((given.a, given.a_descales), (given.b, given.b_descales)):
            if data not in widened:
                widened[data] = builder.inline(reference.mx_as_bfloat16, data, descales)
        a, b, dtype = widened[given.a], widened[given.b], given.out_dtype
        if node.target is ops.scaled_mm:
            replace(node, builder.inline(_gemm, a, b, given.bias, dtype))
        elif has_grouped_gemm(plan.target, dtype, value(given.ends).shape[0]):
            replace(node, builder.inline(_grouped_gemm, a, b, given.ends, given.form))
        else:
            replace(node, builder.call(ops.widened_grouped_mm, a, b, given.ends, given.form, dtype))


def _gemm(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if out_dtype == torch.bfloat16:
        return torch.mm(a, b.t()) if bias is None else torch.addmm(bias, a, b.t())
    product = blas.bfloat16_linear(a, b)
    return (product if bias is None else product + bias).to(out_dtype)


def _grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, form: str) -> Tensor:
    return torch._grouped_mm(a, ops.right_of_groups(b, ends.shape[0], form), ends)
