"""What holds after each stage. Each function raises a `GraphError` if it does not."""

from collections.abc import Iterable

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis.casts import mergeable_casts
from fp8_compile.analysis.product_rules import product_problems
from fp8_compile.errors import GraphError
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.operands import operands
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import all_gemms, selected, selected_linears


def decided(graph: fx.Graph, plan: Plan) -> None:
    """Every GEMM has a recipe or a reason, and a selected linear is a product of two matrices."""
    settled = {gemm.node for gemm in all_gemms(graph) if gemm.is_selected or gemm.decision.reason}
    _refuse((n for n in graph.nodes if gemms.is_gemm(n) and n not in settled), "is undecided")
    linears = (gemm.node for gemm in selected_linears(graph))
    _refuse((node for node in linears if nodes.value(node).dim() != 2), "is still batched")


def dequantized_late(graph: fx.Graph, plan: Plan) -> None:
    """What is rounded to save memory is read by the backward pass alone."""
    found = graph.find_nodes(op="call_function", target=ops.dequantize)
    _refuse((n for n in found if not nodes.is_pinned_backward(n)), "rounds a forward value")


def quantized(graph: fx.Graph, plan: Plan) -> None:
    """Every GEMM that has no reason against it takes FP8 data."""
    _refuse((gemm.node for gemm in selected(graph) if not operands(gemm)), "is not in FP8")


def instrumented(graph: fx.Graph, plan: Plan) -> None:
    """With `debug_sqnr` every FP8 GEMM has a probe, and without it none has."""
    for gemm in selected(graph):
        if any(user.target is ops.probe for user in gemm.node.users) != plan.debug_sqnr:
            _refuse([gemm.node], "is not probed as the options ask")


def optimized(graph: fx.Graph, plan: Plan) -> None:
    """No two casts read one matrix for nothing, and every product obeys the target's rules."""
    _refuse((casts[0] for casts in mergeable_casts(graph, is_partitioned=False)), "is not merged")
    quantized(graph, plan)
    verify_products(graph, plan)


def lowered(graph: fx.Graph, plan: Plan) -> None:
    """Nothing is left that should have become ATen operators."""
    _refuse((node for node in graph.nodes if ops.expansion(node, plan.target)), "is not lowered")
    ours = (node for node in graph.nodes if plan.verify and node.target in ops.OPERATORS)
    _refuse((node for node in ours if not node.meta.get(ops.IS_CHECKED)), "would run unchecked")


def _refuse(offenders: Iterable[fx.Node], problem: str) -> None:
    for node in offenders:
        raise GraphError(
            f"The {node.target} for {nodes.user_line(node)} {problem}. This is a bug in "
            f"fp8_compile; until it is fixed, list the layer ({nodes.calling_module(node)!r}) in "
            "the skip option."
        )


def verify_products(graph: fx.Graph, plan: Plan) -> None:
    """Hold each product to its target's rules. On a CPU nothing else would check them."""
    for node in graph.find_nodes(op="call_function", target=ops.matmul):
        for problem in product_problems(plan, ops.Matmul._make(fx.node.map_arg(node.args, value))):
            _refuse([node], f"cannot run on {plan.target.name}: {problem}")
