"""Open up the custom operators that are known to be grouped GEMMs.

Outside bfloat16, transformers runs its experts through one operator for each direction.
"""

from typing import Any

from torch import fx

from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, replace
from fp8_compile.ir.plan import Plan

_FORWARD = "transformers.grouped_mm_fallback.default"
_BACKWARD = "transformers.grouped_mm_fallback_backward.default"


def run(graph: fx.Graph, plan: Plan) -> None:
    for node in list(graph.nodes):
        if str(node.target) == _FORWARD and len(node.args) == 3:
            replace(node, Builder(node).call(ops.grouped_mm, *node.args))
        elif str(node.target) == _BACKWARD and len(node.args) == 4:
            builder, given = Builder(node), list[Any](node.args)
            x, weight, ends, grad = given
            weight, x = builder.transpose(weight), builder.transpose(x)
            pairs = (grad, weight), (x, grad)
            replace(node, [builder.call(ops.grouped_mm, *pair, ends) for pair in pairs])
    for node in graph.find_nodes(op="call_function", target=ops.grouped_mm):
        if not node.users:  # the gradient of frozen experts
            graph.erase_node(node)
