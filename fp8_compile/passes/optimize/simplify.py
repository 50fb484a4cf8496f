"""Do each amax, scale and cast once: q, k and v share the cast of their input."""

import operator
from collections.abc import Hashable

from torch import fx

from fp8_compile.ir import group_ops, ops
from fp8_compile.ir.builder import replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan

_WITH_RESULTS = (ops.cast, group_ops.align, group_ops.group_cast)
_SHARED = (ops.amax, ops.delayed_amax, ops.scale, ops.descale, group_ops.group_amax, *_WITH_RESULTS)


def run(graph: fx.Graph, plan: Plan) -> None:
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if _is_ours(node):
            original = first.setdefault((node.target, str(node.args)), node)
            if original is not node:
                replace(node, original)
    graph.eliminate_dead_code()


def _is_ours(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return argument(node).target in _WITH_RESULTS
    if node.target is aten.maximum.default:  # joins the histories of layers that share a value
        return all(user.target is ops.delayed_amax or _is_ours(user) for user in node.users)
    return node.target in _SHARED
