"""Add the operators that measure GEMMs. A ticket tells them when, and keeps them in the graph."""

from typing import Any

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile.analysis.values import Values
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder, added_inputs, write_input
from fp8_compile.ir.operands import bias_of, operands
from fp8_compile.ir.plan import SURVEYED, Plan
from fp8_compile.ir.sites import REPLACED, GemmNode, selected


def probe(graph: fx.Graph, plan: Plan) -> None:
    """For `debug_sqnr`: follow each FP8 GEMM with a node that compares it with high precision."""
    if not plan.debug_sqnr:
        return
    tickets, values = Tickets(graph, plan), Values()
    replaced = {node.meta[REPLACED]: node for node in graph.nodes if REPLACED in node.meta}
    exact = {gemm.node: replaced[gemm.site.index] for gemm in selected(graph)}
    linears = [node for node in exact if not GemmNode(node).decision.is_grouped]
    sides = {node: values.matrices(exact[node]) for node in linears}
    to_keep = {
        source
        for node in filter(nodes.is_backward, linears)
        for role, (source, _) in zip(GemmNode(node).site.roles, sides[node], strict=True)
        if role == "input" and _needs_a_copy(source)
    }
    kept: dict[fx.Node, fx.Node] = {}
    for node in [each for each in graph.nodes if each in to_keep or each in exact]:
        backward, builder = nodes.is_backward(node), Builder(node.next, like=node)
        if node in to_keep:
            keep = builder.call(ops.keep_for_probe, tickets.last[False], node)
            tickets.last[False], kept[node] = builder.unpack(keep)
            for each in (keep, tickets.last[False], kept[node]):
                nodes.save(each)
        if node in exact:
            gemm, (left, right) = GemmNode(node), gemms.factors(exact[node])
            is_flipped = gemm.decision.is_grouped and gemm.site.roles[0] == "weight"
            factors = (
                [(right, True), (left, False)] if is_flipped else [(left, False), (right, True)]
            )
            sources = [(kept.get(x, x) if backward else x, t) for x, t in sides.get(node, factors)]
            ends = [gemms.group_ends(exact[node]), getattr(nodes.named(node), "ends", None)]
            shown = *_shown(gemm, sources), ends, is_flipped
            tickets.append(builder, ops.probe, gemm.site.index, backward, *shown)
    tickets.write_back()


def _needs_a_copy(x: fx.Node) -> bool:
    """Whether the backward pass lacks `x`. Saving `x` itself would change what is recomputed."""
    return not (x.op == "placeholder" or nodes.is_backward(x) or nodes.is_recomputed(x))


def _shown(gemm: GemmNode, sources: list[tuple[fx.Node, bool]]) -> tuple[Any, ...]:
    """Each of `sources` is an exact operand, or if it says so that operand's transpose."""
    cast = [operand.quantized for operand in operands(gemm)]
    parts = [node for each in cast if each for node in (each.data, *each.descales)]
    layouts = ",".join(str(each.layout) if each else "" for each in cast)
    exact, transposed = [x for x, _ in sources], [int(flag) for _, flag in sources]
    return gemm.node, bias_of(gemm), exact, transposed, parts, layouts


def survey(graph: fx.Graph, plan: Plan) -> None:
    """For `advise`: convert nothing, and show the operands of each selected GEMM to a listener.

    An output GEMM is shown again in the backward pass, with the gradient of its result.
    """
    tickets, without_gradient = Tickets(graph, plan), dict[int, GemmNode]()
    for gemm in selected(graph):
        backward, builder = nodes.is_backward(gemm.node), Builder(gemm.node)
        shown: list[tuple[GemmNode, fx.Node | None]] = [(gemm, None)]
        if gemm.site.output is None:
            without_gradient[gemm.site.index] = gemm
        elif output := without_gradient.pop(gemm.site.output, None):
            shown.append((output, _gradient(builder, gemm)))
        for each, gradient in shown:
            tensors = [*gemms.factors(each.node), gemms.group_ends(each.node), gradient]
            tickets.append(builder, ops.survey, each.site.index, backward, tensors)
        gemm.decide(reason=SURVEYED)
    tickets.write_back()


def _gradient(builder: Builder, gemm: GemmNode) -> fx.Node:
    """A backward GEMM's grad_output, with a row for each token."""
    is_transposed = (gemm.site.gemm == "grad_input") == (gemm.site.roles[1] == "grad_output")
    return builder.inline(_as_rows, gemm.factor("grad_output"), is_transposed)


def _as_rows(gradient: Tensor, is_transposed: bool) -> Tensor:
    return (gradient.mT if is_transposed else gradient).flatten(0, -2)


class Tickets:
    """Chains each direction's probes by a ticket. Writing the last one back keeps them alive."""

    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.first = added_inputs(graph, plan)["ticket"]
        self.last = {False: self.first, True: self.first}  # by whether it is the backward pass's

    def append(self, builder: Builder, op: Any, index: int, backward: bool, *rest: Any) -> None:
        self.last[backward] = builder.call(op, self.last[backward], index, backward, *rest)
        nodes.pin(self.last[backward], backward=backward)

    def write_back(self) -> None:
        for backward, final in self.last.items():
            if final is not self.first:
                write_input(final.graph, self.first, final, backward=backward)
