"""Have the cast kernel transpose the bytes of stored weights.

    data, descales = arrange(w8, grid, "T")    ->    [data] = cast(w8, [], "unscaled T")
                                                     _, descales = arrange(w8, grid, "T")

It stores whole lines of bytes, and shares a launch with the casts nearby.
"""

from torch import Tensor, fx

from fp8_compile._torch.nodes import known, named, value
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout


def run(graph: fx.Graph, plan: Plan) -> None:
    if not (plan.target.native and plan.templates):
        return
    traces: Traces = {}
    for node in graph.find_nodes(op="call_function", target=ops.arrange):
        data, layout = named(node).data, Layout.parse(named(node).layout)
        # Inductor pads between a stack's matrices in the same pass, which the kernel cannot.
        has_gaps = layout.groups and not known(value(data).shape[1] % layout.multiples[1] == 0)
        if (has_gaps and not layout.is_stacked) or not layout.transposed or layout.format.bits < 8:
            continue
        builder = Builder(node, traces)
        matrix = builder.inline(_as_matrix, data) if layout.groups else data
        matrix = builder.call(ops.as_float8, matrix, layout.format.dtype)
        wanted = (layout if layout.is_stacked else layout.ungrouped()).unscaled()
        cast = builder.call(ops.cast, matrix, [], str(wanted), None)
        [transposed] = builder.unpack(cast)
        for old in [user for user in node.users if user.args[1] == 0]:
            replace(old, transposed)


def _as_matrix(stack: Tensor) -> Tensor:
    return stack.flatten(0, 1)
