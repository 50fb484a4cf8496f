"""Merge the casts of one matrix, so that one read serves them.

    a = cast(x, [s], "N");  b = cast(x, [s], "T")   ->   a, b = cast(x, [s, s], "N, T")

This runs on the joint graph, where it makes the forward pass write the transposed copy that the
backward pass needs. It runs again after partitioning, for the casts that checkpointing
recomputes: merged earlier, those would write a transposed copy in the forward pass for nothing.
"""

from collections import defaultdict
from typing import Any

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, replace
from fp8_compile.ir.gemms import argument
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout, join_layouts, parse_layouts

# More copies than this in one kernel would spill registers.
_MOST_LAYOUTS = 2


def run(graph: fx.Graph, plan: Plan) -> None:
    _merge_casts(graph, [cast for cast in _casts(graph) if not nodes.is_recomputed(cast)])


def run_partitioned(graph: fx.Graph, plan: Plan) -> None:
    _merge_casts(graph, _casts(graph))


def _casts(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is ops.cast]


def _merge_casts(graph: fx.Graph, casts: list[fx.Node]) -> None:
    order = Order(graph)
    groups = defaultdict(list)
    for cast in casts:
        if len(parse_layouts(str(cast.args[2]))) == 1:
            groups[argument(cast), nodes.is_pinned_backward(cast)].append(cast)
    for (source, _), siblings in groups.items():
        for start in range(0, len(siblings) - 1, _MOST_LAYOUTS):
            group: list[Any] = siblings[start : start + _MOST_LAYOUTS]
            scales = [scale for cast in group for scale in cast.args[1]]
            for scale in scales:
                order.hoist(scale, before=group[0])
            builder = Builder(group[0])
            layouts = join_layouts([Layout.parse(cast.args[2]) for cast in group])
            results = builder.unpack(builder.call(ops.cast, source, scales, layouts))
            for cast in group:
                count = len(nodes.value(cast))
                replace(cast, results[:count])
                del results[:count]
