"""For `debug_sqnr`: follow each FP8 GEMM with a node that compares it with high precision.

The probes of each direction hand a ticket from one to the next, and the last is written back to
the ticket input, which keeps them all alive.
"""

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.graph import ops
from fp8_compile.graph.builder import Builder, write_input
from fp8_compile.graph.matches import Match, Operand, added_inputs, conversions
from fp8_compile.graph.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.debug_sqnr:
        return
    ticket = added_inputs(graph, plan)["ticket"]
    last = {False: ticket, True: ticket}
    kept: dict[fx.Node, fx.Node] = {}
    for node, match in conversions(graph):
        backward = nodes.is_backward(node)
        builder = Builder(node.next, like=node)
        exact = [operand.source for operand in match.operands]
        if backward:
            exact = [_for_backward(operand, ticket, kept) for operand in match.operands]
        last[backward] = _probe(builder, node, match, last[backward], exact)
        nodes.pin(last[backward], backward=backward)
    for backward, final in last.items():
        if final is not ticket:
            write_input(graph, ticket, final, backward=backward)


def _for_backward(operand: Operand, ticket: fx.Node, kept: dict[fx.Node, fx.Node]) -> fx.Node:
    """Saving the input itself would change what else is saved or recomputed, and so the rounding."""
    source = operand.source
    if operand.role != "input" or nodes.is_backward(source) or nodes.is_recomputed(source):
        return source
    if source.op == "placeholder":
        return source
    if source not in kept:
        kept[source] = Builder(source.next, like=source).call(ops.keep_for_probe, source, ticket)
        nodes.pin(kept[source], backward=False)
        nodes.save(kept[source])
    return kept[source]


def _probe(
    builder: Builder, result: fx.Node, match: Match, ticket: fx.Node, exact: list[fx.Node]
) -> fx.Node:
    cast = [operand for operand in match.operands if operand.layout]
    return builder.call(
        ops.probe, ticket, match.index, nodes.is_backward(result), result, match.bias, exact,
        [int(operand.transposed) for operand in match.operands],
        [node for operand in cast for node in (operand.data, operand.descales)],
        [str(operand.layout or "") for operand in match.operands],
    )  # fmt: skip
