"""The passes that serve the checks of `fp8_compile/verify`."""

from torch import fx

from fp8_compile._torch.nodes import set_argument
from fp8_compile.hardware.targets import BF16, TRITON
from fp8_compile.ir import ops
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.vendor_calls import VendorCall


def avoid_failed_calls(graph: fx.Graph, plan: Plan) -> None:
    """Give another GEMM the work that the vendor's has got wrong. The operands stay as they are."""
    for node in graph.nodes if plan.failed_vendor_calls else ():
        if VendorCall.text_of(node) in plan.failed_vendor_calls:
            set_argument(
                node, "kernel", TRITON if ops.Matmul.of(node).left.format.bits == 8 else BF16
            )


def mark_kernels(graph: fx.Graph, plan: Plan) -> None:
    """Have the output code check each of our kernels at its first launch."""
    for node in graph.nodes:
        if plan.verify and node.target in ops.OPERATORS:
            node.meta[ops.IS_CHECKED] = True
