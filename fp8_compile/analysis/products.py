"""Finding the products that can run a tile program before they are stored."""

from torch import fx

from fp8_compile._torch.nodes import known, named, value
from fp8_compile.hardware.targets import FEW_TOKENS, TMA_STEP, TRITON
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import RESHAPES, argument, family
from fp8_compile.ir.plan import Plan


def takes_epilogues(plan: Plan) -> bool:
    """The portable GEMM's tiles are too small, and its registers too few."""
    return plan.templates and plan.target.gemm == TRITON and plan.target.has_tma


def own_product(node: fx.Node) -> fx.Node | None:
    """The GEMM of ours that `node` is the result of, but for its shape, if it has large tiles."""
    while family(node) in RESHAPES:
        node = argument(node)
    if node.target is not ops.matmul or named(node).kernel != TRITON or named(node).ends:
        return None
    steps = {layout.scheme.along or TMA_STEP for layout in ops.layouts_of(node)}
    return node if steps == {TMA_STEP} and not known(value(node).shape[0] <= FEW_TOKENS) else None
