"""Convert the head's gradient GEMMs inside the chunks that Inductor's chunker makes of them."""

import dataclasses
import operator
from collections.abc import Callable

from torch import fx

from fp8_compile._torch import chunker, nodes
from fp8_compile.analysis import pointwise
from fp8_compile.ir import ops
from fp8_compile.ir.builder import replace
from fp8_compile.ir.plan import EXACT_LOGITS, Plan
from fp8_compile.ir.sites import all_gemms, selected


def run(graph: fx.Graph, plan: Plan, convert: Callable[[Plan, fx.Graph], None]) -> None:
    """`convert` runs on each chunk's graph, which has no inputs for state or for probes."""
    if not any(gemm.decision.reason == EXACT_LOGITS for gemm in all_gemms(graph)):
        return
    chunker.chunk(graph)
    for body, calls in chunker.bodies(graph).items():
        for gemm in selected(body.graph):
            gemm.decide(recipe=dataclasses.replace(gemm.recipe, delayed=None))
        convert(dataclasses.replace(plan, weights=(), debug_sqnr=False), body.graph)
        _cast_the_weight_once(body.graph, calls)
        body.recompile()


def _cast_the_weight_once(body: fx.Graph, calls: list[fx.Node]) -> None:
    """Move the casts of what every call is given ahead of the first, and pass their results."""
    inputs, first = body.find_nodes(op="placeholder"), calls[0]
    given = zip(inputs, *(call.args[2:] for call in calls), strict=True)
    outside = {node: arguments[0] for node, *arguments in given if len(set(arguments)) == 1}
    for node in body.nodes:
        is_ours = node.target in (ops.amax, ops.cast, operator.getitem)
        if (is_ours or pointwise.is_view(node)) and outside.keys() >= {*node.all_input_nodes}:
            with first.graph.inserting_before(first):
                outside[node] = first.graph.node_copy(node, outside.__getitem__)
            nodes.pin(outside[node], backward=False)
    for node in reversed([each for each in outside if each.op != "placeholder"]):
        if not node.users:
            body.erase_node(node)
            continue
        with body.inserting_before(nodes.first_computation(body)):
            placeholder = body.placeholder(f"fp8_{node.name}")
        placeholder.meta["val"] = nodes.value(node)
        replace(node, placeholder)
        for call in calls:
            call.args = (*call.args, outside[node])
