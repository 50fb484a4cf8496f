"""For `debug_sqnr`: follow each FP8 GEMM with a node that compares it with high precision.

The probes of each direction hand a ticket from one to the next, and the last is written back to
the ticket input, which keeps them all alive.
"""

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.graph import group_ops, ops
from fp8_compile.graph.builder import Builder, write_input
from fp8_compile.graph.matches import Match, Operand, added_inputs, conversions, matches
from fp8_compile.graph.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.debug_sqnr:
        return
    ticket = added_inputs(graph, plan)["ticket"]
    last = {False: ticket, True: ticket}
    selected = dict(conversions(graph))
    grouped = {match.exact[0]: match for _, match in matches(graph) if match.exact}
    to_keep = {
        operand.source
        for node, match in selected.items()
        for operand in match.operands
        if nodes.is_backward(node) and _needs_a_copy(operand)
    }
    kept: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node not in to_keep and node not in selected and node not in grouped:
            continue
        backward, builder = nodes.is_backward(node), Builder(node.next, like=node)
        if node in to_keep:
            keep = builder.call(ops.keep_for_probe, last[False], node)
            last[False], kept[node] = builder.unpack(keep)
            for each in (keep, last[False], kept[node]):
                nodes.save(each)
        if match := selected.get(node):
            sources = [operand.source for operand in match.operands]
            exact = [kept.get(source, source) for source in sources] if backward else sources
            last[backward] = _probe(builder, node, match, last[backward], exact)
            nodes.pin(last[backward], backward=backward)
        elif node in grouped:
            arguments = last[backward], grouped[node].index, backward, grouped[node].exact
            last[backward] = builder.call(group_ops.probe_grouped, *arguments)
            nodes.pin(last[backward], backward=backward)
    for backward, final in last.items():
        if final is not ticket:
            write_input(graph, ticket, final, backward=backward)


def _needs_a_copy(operand: Operand) -> bool:
    """Saving an input itself would change what else is saved or recomputed, and so the rounding."""
    source = operand.source
    is_at_hand = (
        source.op == "placeholder" or nodes.is_backward(source) or nodes.is_recomputed(source)
    )
    return operand.role == "input" and not is_at_hand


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
