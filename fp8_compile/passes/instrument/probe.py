"""For `debug_sqnr`: follow each FP8 GEMM with a node that compares it with high precision."""

from typing import Any

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.ir import probes
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.matches import Match, Operand, conversions, matches
from fp8_compile.ir.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.debug_sqnr:
        return
    tickets = probes.Tickets(graph, plan)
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
            keep = builder.call(probes.keep_for_probe, tickets.last[False], node)
            tickets.last[False], kept[node] = builder.unpack(keep)
            for each in (keep, tickets.last[False], kept[node]):
                nodes.save(each)
        if match := selected.get(node):
            sources = [operand.source for operand in match.operands]
            exact = [kept.get(source, source) for source in sources] if backward else sources
            tickets.append(
                builder, probes.probe, match.index, backward, *_shown(node, match, exact)
            )
        elif match := grouped.get(node):
            tickets.append(builder, probes.probe_grouped, match.index, backward, match.exact)
    tickets.write_back()


def _needs_a_copy(operand: Operand) -> bool:
    """Saving an input itself would change what else is saved or recomputed, and so the rounding."""
    source = operand.source
    is_at_hand = (
        source.op == "placeholder" or nodes.is_backward(source) or nodes.is_recomputed(source)
    )
    return operand.role == "input" and not is_at_hand


def _shown(result: fx.Node, match: Match, exact: list[fx.Node]) -> tuple[Any, ...]:
    cast = [operand for operand in match.operands if operand.layout]
    return (
        result, match.bias, exact,
        [int(operand.transposed) for operand in match.operands],
        [node for operand in cast for node in (operand.data, operand.descales)],
        [str(operand.layout or "") for operand in match.operands],
    )  # fmt: skip
