"""Do each amax, scale and cast once: q, k and v share the cast of their input."""

import operator
from collections.abc import Hashable

from torch import fx

from fp8_compile.ir import ops
from fp8_compile.ir.builder import replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if _is_shared(node):
            original = first.setdefault((node.target, str(node.args)), node)
            if original is not node:
                replace(node, original)
    graph.eliminate_dead_code()


def _is_shared(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return ops.has(argument(node), ops.SHARED)
    if node.target is aten.maximum.default:  # joins the histories of layers that share a value
        return all(user.target is ops.delayed_amax or _is_shared(user) for user in node.users)
    return ops.has(node, ops.SHARED)
