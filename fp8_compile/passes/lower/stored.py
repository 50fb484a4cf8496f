"""Have the cast kernel read the bytes of stored weights: to transpose them, or to cast them again.

    data, descales = arrange(w8, grid, "T")    ->    [data] = cast(w8, [], "unscaled T")
                                                     _, descales = arrange(w8, grid, "T")

    cast(stored_values(w8, grid))            ->    cast(w8.float() * grid)

It stores whole lines of bytes, writes no weight in high precision, and shares a launch with the
casts nearby.
"""

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import known, named, value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.casts import READERS
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import CONVERT, family
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout


def run(graph: fx.Graph, plan: Plan) -> None:
    if not (plan.target.native and plan.templates):
        return
    traces: Traces = {}
    for target, rewrite in ((ops.arrange, _transpose), (ops.stored_values, _dequantize)):
        for node in graph.find_nodes(op="call_function", target=target):
            layout = Layout.parse(named(node).layout)
            if layout.format.bits == 8:
                rewrite(node, layout, Builder(node, traces))


def _transpose(node: fx.Node, layout: Layout, builder: Builder) -> None:
    data = named(node).data
    # Inductor pads between a stack's matrices in the same pass, which the kernel cannot.
    has_gaps = layout.groups and not known(value(data).shape[1] % layout.multiples[1] == 0)
    if (has_gaps and not layout.is_stacked) or not layout.transposed:
        return
    matrix = builder.inline(_as_matrix, data) if layout.groups else data
    matrix = builder.call(ops.as_float8, matrix, layout.format.dtype)
    wanted = (layout if layout.is_stacked else layout.ungrouped()).unscaled()
    [transposed] = builder.unpack(builder.call(ops.cast, matrix, [], str(wanted), None))
    for old in [user for user in node.users if user.args[1] == 0]:
        replace(old, transposed)


def _dequantize(node: fx.Node, layout: Layout, builder: Builder) -> None:
    """Spell it with operators that a tile program has, if only casts take its result."""
    if _is_only_cast(node):
        given = named(node)
        replace(node, builder.inline(_values, given.data, given.descales, layout, given.dtype))


def _is_only_cast(node: fx.Node) -> bool:
    readers = pointwise.readers(node)
    return all(x.target in READERS or (family(x) is CONVERT and _is_only_cast(x)) for x in readers)


def _values(data: Tensor, descales: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    matrix = ops.as_float8(data.flatten(0, -2), layout.format.dtype)
    values = matrix.view(data.shape).float()
    return Blocks.of(layout).multiply(values, reference.as_float32(descales)).to(dtype)


def _as_matrix(stack: Tensor) -> Tensor:
    return stack.flatten(0, 1)
