"""Open up the custom operators that are known to be grouped GEMMs.

Outside bfloat16, transformers runs its experts through one operator for each direction.
"""

from torch import fx

from fp8_compile.ir import group_ops
from fp8_compile.ir.builder import Builder, replace
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan

_FORWARD = "transformers.grouped_mm_fallback.default"
_BACKWARD = "transformers.grouped_mm_fallback_backward.default"


def run(graph: fx.Graph, plan: Plan) -> None:
    for node in list(graph.nodes):
        if str(node.target) == _FORWARD and len(node.args) == 3:
            replace(node, Builder(node).call(group_ops.grouped_mm, *node.args))
        elif str(node.target) == _BACKWARD and len(node.args) == 4:
            (x, weight, ends, grad), call = node.args, Builder(node).call
            weight, x = (
                call(aten.permute.default, weight, [0, 2, 1]),
                call(aten.permute.default, x, [1, 0]),
            )
            replace(
                node,
                [call(group_ops.grouped_mm, *pair, ends) for pair in ((grad, weight), (x, grad))],
            )
    for node in graph.find_nodes(op="call_function", target=group_ops.grouped_mm):
        if not node.users:  # the gradient of frozen experts
            graph.erase_node(node)
