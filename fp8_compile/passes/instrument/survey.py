"""For `advise`: convert nothing, and show the operands of each selected GEMM to a listener.

An output GEMM is shown again in the backward pass, with the gradient of its result.
"""

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile.ir import gemms, probes
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.matches import Match, matches
from fp8_compile.ir.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    tickets = probes.Tickets(graph, plan)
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
            tensors = *gemms.factors(gemm), ends, gradient
            tickets.append(builder, probes.survey, each.index, backward, *tensors)
    tickets.write_back()


def _gradient(builder: Builder, node: fx.Node, match: Match) -> fx.Node:
    """A backward GEMM's grad_output, with a row for each token."""
    assert match.roles
    side = match.roles.index("grad_output")
    is_transposed = (match.gemm == "grad_input") == bool(side)
    return builder.inline(_as_rows, gemms.factors(node)[side], is_transposed)


def _as_rows(gradient: Tensor, is_transposed: bool) -> Tensor:
    return (gradient.mT if is_transposed else gradient).flatten(0, -2)
