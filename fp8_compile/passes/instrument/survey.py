"""For `advise`: convert nothing, and show the operands of each selected GEMM to a listener.

An output GEMM is shown again in the backward pass, with the gradient of its result.
"""

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.plan import SURVEYED, Plan
from fp8_compile.ir.sites import GemmNode, selected
from fp8_compile.passes.instrument.tickets import Tickets


def run(graph: fx.Graph, plan: Plan) -> None:
    tickets, without_gradient = Tickets(graph, plan), dict[int, GemmNode]()
    for gemm in selected(graph):
        backward, builder = nodes.is_backward(gemm.node), Builder(gemm.node)
        shown: list[tuple[GemmNode, fx.Node | None]] = [(gemm, None)]
        if gemm.site.output is None:
            without_gradient[gemm.site.index] = gemm
        elif output := without_gradient.pop(gemm.site.output, None):
            shown.append((output, _gradient(builder, gemm)))
        for each, gradient in shown:
            tensors = *gemms.factors(each.node), gemms.group_ends(each.node), gradient
            tickets.append(builder, ops.survey, each.site.index, backward, *tensors)
        gemm.decide(reason=SURVEYED)
    tickets.write_back()


def _gradient(builder: Builder, gemm: GemmNode) -> fx.Node:
    """A backward GEMM's grad_output, with a row for each token."""
    is_transposed = (gemm.site.gemm == "grad_input") == (gemm.site.roles[1] == "grad_output")
    return builder.inline(_as_rows, gemm.factor("grad_output"), is_transposed)


def _as_rows(gradient: Tensor, is_transposed: bool) -> Tensor:
    return (gradient.mT if is_transposed else gradient).flatten(0, -2)
