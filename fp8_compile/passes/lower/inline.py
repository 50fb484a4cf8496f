"""Expand our operators into ATen's, for Inductor to fuse into their neighbours.

Where FP8 is emulated they are called as they are, which leaves nothing of ours to compile.
"""

from torch import fx

from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument
from fp8_compile.ir.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.target.native:
        _realize_matrices(graph)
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
