"""The simplify and fuse passes: one read of a matrix serves all its casts.

    a = cast(x, [m], "N");  b = cast(x, [m], "T")   ->   a, b = cast(x, [m, m], "N, T")

Merging runs on the joint graph, where it makes the forward pass write the transposed copy that the
backward pass needs. It runs again after partitioning, for the casts that checkpointing
recomputes: merged earlier, those would write a transposed copy in the forward pass for nothing.
"""

import operator
from collections.abc import Hashable, Iterable

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named
from fp8_compile.analysis.casts import mergeable_casts
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import join_layouts


def run(graph: fx.Graph, plan: Plan) -> None:
    _merge(graph, mergeable_casts(graph, is_partitioned=False))
    _take_late_amaxes_early(graph)


def run_partitioned(graph: fx.Graph, plan: Plan) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.depend_on):
        replace(node, argument(node))
    _merge(graph, mergeable_casts(graph, is_partitioned=True))


def _take_late_amaxes_early(graph: fx.Graph) -> None:
    """The forward pass's read of a stack also gives the amaxes for the backward pass's cast."""
    order = Order(graph)
    for late in filter(nodes.is_pinned_backward, _group_casts(graph.nodes)):
        casts = [x for x in _group_casts(argument(late).users) if named(x).ends is named(late).ends]
        early = [x for x in casts if not (nodes.is_backward(x) or nodes.is_recomputed(x))]
        for cast in (x for x in early[:1] if named(x).amaxes):
            for amax in (x for x in named(late).amaxes if x not in named(cast).amaxes):
                order.hoist(amax, before=cast)
                own, *rest = named(cast).amaxes
                cast.update_arg(1, [Builder(cast).call(ops.depend_on, own, amax), *rest])
                nodes.save(amax)


def _group_casts(found: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in found if node.target is ops.cast and ops.groups_of(node)[1]]


def _merge(graph: fx.Graph, groups: list[list[fx.Node]]) -> None:
    order = Order(graph)
    for group in groups:
        first, amaxes = named(group[0]), [x for cast in group for x in named(cast).amaxes]
        for amax in amaxes:
            order.hoist(amax, before=group[0])
        builder, layouts = Builder(group[0]), join_layouts([ops.layouts_of(c)[0] for c in group])
        results = builder.unpack(
            builder.call(ops.cast, first.x, amaxes, layouts, first.ends, first.seeds)
        )
        for cast in group:
            count = len(nodes.value(cast))
            replace(cast, results[:count])
            del results[:count]


def simplify(graph: fx.Graph, plan: Plan) -> None:
    """Do each amax and cast once: q, k and v share the cast of their input."""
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
        return all(map(_is_shared, node.users))
    return ops.has(node, ops.SHARED)
