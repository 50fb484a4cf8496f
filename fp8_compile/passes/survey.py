"""For `advise`: convert nothing, and show the operands of each selected GEMM to a listener.

An output GEMM is shown again in the backward pass, with the gradient of its result.
"""

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile.graph import gemms, ops
from fp8_compile.graph.builder import Builder, write_input
from fp8_compile.graph.matches import Match, added_inputs, matches
from fp8_compile.graph.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    ticket = added_inputs(graph, plan)["ticket"]
    last = {False: ticket, True: ticket}
    without_gradient: dict[Match | None, fx.Node] = {}
    for node, match in matches(graph):
        if match.reason:
            continue
        backward, builder = nodes.is_backward(node), Builder(node)
        shown: list[tuple[Match, fx.Node, fx.Node | None]] = [(match, node, None)]
        if not match.forward:
            without_gradient[match] = node
        elif output := without_gradient.pop(match.forward, None):
            shown.append((match.forward, output, _gradient(builder, node, match)))
        for each, gemm, gradient in shown:
            ends = gemms.group_ends(gemm) if gemms.family(gemm) in gemms.GROUPED else None
            arguments = each.index, backward, *gemms.factors(gemm), ends, gradient
            last[backward] = builder.call(ops.survey, last[backward], *arguments)
            nodes.pin(last[backward], backward=backward)
    for backward, final in last.items():
        if final is not ticket:
            write_input(graph, ticket, final, backward=backward)


def _gradient(builder: Builder, node: fx.Node, match: Match) -> fx.Node:
    """A backward GEMM's grad_output, with a row for each token."""
    assert match.roles
    side = match.roles.index("grad_output")
    is_transposed = (match.gemm == "grad_input") == bool(side)
    return builder.inline(_as_rows, gemms.factors(node)[side], is_transposed)


def _as_rows(gradient: Tensor, is_transposed: bool) -> Tensor:
    return (gradient.mT if is_transposed else gradient).flatten(0, -2)
