"""Keep a residual sum in memory where it feeds a norm and then an FP8 GEMM.

    n = norm(x + y)   ->   n = norm(rounded(x + y))

Otherwise the partitioner saves `x` and `y`, and the norm, its cast and their backward kernels all
read both. The sum is rounded as in eager mode, so that every one of them sees the same values.
Around a mixture of experts, the sum after it is kept too.
"""

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import pointwise, uses
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import argument
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import selected
from fp8_compile.ir.walks import depth_first


def run(graph: fx.Graph, plan: Plan) -> None:
    sums: dict[fx.Node, None] = {}
    for gemm in (each for each in selected(graph) if each.site.gemm == "output"):
        for node in filter(_is_kept, depth_first(gemm.factor("input"), _computed_from)):
            sums[node] = None
            if gemm.decision.is_grouped:  # or the backward pass would combine the experts again
                later = (each for each in pointwise.readers(node) if not nodes.is_backward(each))
                sums |= dict.fromkeys(filter(_is_kept, later))
    for node in sums:
        kept = Builder(node.next, like=node).call(ops.rounded, node)
        node.replace_all_uses_with(kept, lambda user: user.target is not ops.rounded)


def _is_kept(node: fx.Node) -> bool:
    return pointwise.is_residual_sum(node) and _is_normalised(node)


def _computed_from(node: fx.Node) -> list[fx.Node]:
    if uses.picks_rows(node):  # the tokens of experts
        return [argument(node)]
    return [] if _is_kept(node) else pointwise.region_inputs(node)


def _is_normalised(node: fx.Node, depth: int = 3) -> bool:
    """Whether a reduction follows within a few steps, such as a conversion and a square."""
    for user in pointwise.readers(node):
        if nodes.is_backward(user) or pointwise.is_residual_sum(user):
            continue
        if pointwise.is_pointwise(user):
            if depth and value(user).is_floating_point() and _is_normalised(user, depth - 1):
                return True
        elif pointwise.is_fusible(user):
            return True
    return False
