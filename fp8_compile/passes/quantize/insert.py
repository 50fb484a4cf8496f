"""Replace each selected GEMM with casts and a scaled_mm.

    y = mm(x, w.T)   ->   amax_x = amax(x);  scale_x = scale(amax_x);  x8 = cast(x, scale_x)
                          ... the same for w ...
                          y = scaled_mm(x8, w8, descale(scale_x), descale(scale_w))

Every GEMM gets casts of its own here; `simplify` and `fuse` merge them.
"""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.values import Values
from fp8_compile.hardware.targets import EMULATED, route
from fp8_compile.ir import gemms, ops, weight_ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument, aten, family
from fp8_compile.ir.matches import Match, Operand, attach, conversions
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.passes.quantize.casts import Caster
from fp8_compile.passes.quantize.delayed import Histories


def run(graph: fx.Graph, plan: Plan) -> None:
    selected = conversions(graph)
    values = Values()
    users: dict[fx.Node, list[tuple[fx.Node, Match, Operand]]] = defaultdict(list)
    for node, match in selected:
        match.operands = _operands(node, match, values)
        _choose_layouts(node, match, plan)
        for operand in match.operands:
            users[operand.source].append((node, match, operand))

    histories = Histories(graph, plan)
    for uses in users.values():
        sharing = [(match, operand.role) for _, match, operand in uses if operand.layout]
        for node, match, operand in uses:
            if operand.layout:
                Caster(node, match, operand, histories).cast(uses[0][0], sharing)
    for holder in graph.find_nodes(op="call_function", target=weight_ops.stored_values):
        nodes.recompute(holder)  # saving it would keep the weight in high precision after all
    histories.write_back()

    traces: Traces = {}
    for node, match in selected:
        result = _multiply(Builder(node, traces), match)
        for _, _, operand in users.get(node, ()):  # where one GEMM feeds the next directly
            operand.source = result
        replace(node, result)


def _operands(node: fx.Node, match: Match, values: Values) -> list[Operand]:
    assert match.roles
    operands = []
    for side, factor in enumerate(gemms.factors(node)):
        source, transposed = gemms.strip_transposes(factor)
        is_right = side == 1  # `mm` takes its right operand with the contraction first
        operands.append(
            Operand(match.roles[side], values.canonical(source), transposed != is_right)
        )
    return operands


def _choose_layouts(node: fx.Node, match: Match, plan: Plan) -> None:
    assert match.recipe
    casts = match.recipe.casts(match.gemm)
    wanted = [
        Layout.of(cast, match.recipe, plan.flavor, operand.transposed)
        if (cast := casts[operand.role])
        else None
        for operand in match.operands
    ]
    a, b = wanted
    layouts: list[Layout | None]
    if a and b:
        chosen = route(plan.target, a, b, value(node).dtype)
        match.kernel, layouts = chosen.kernel, [chosen.a, chosen.b]
        fuses_bias = chosen.fuses_bias
    else:  # no chip multiplies FP8 by 16 bits, so the FP8 operand is widened again
        match.kernel, fuses_bias = EMULATED, True
        layouts = [layout and layout.padded_to_blocks() for layout in wanted]
    if fuses_bias and family(node) is aten.addmm:
        match.bias = argument(node)
    for operand, layout in zip(match.operands, layouts, strict=True):
        if layout:
            operand.layout = layout.without_idle_padding(
                value(operand.source).shape, lambda size, multiple: known(size % multiple == 0)
            )


def _multiply(builder: Builder, match: Match) -> fx.Node:
    node, (a, b) = builder.anchor, match.operands
    assert match.recipe
    dtype = value(node).dtype
    if a.layout and b.layout:
        if match.bias and not known(value(match.bias).shape[0] == value(b.data).shape[0]):
            match.bias = builder.inline(_padded_bias, match.bias, b.data)
        product = builder.call(
            ops.scaled_mm, a.data, b.data, a.descales, b.descales,
            join_layouts([a.layout, b.layout]), match.bias, dtype,
            getattr(match.recipe, match.gemm).fast_accum, match.kernel,
        )  # fmt: skip
    else:
        left, right = (_widened(builder, operand, dtype) for operand in (a, b))
        gemm = (aten.addmm.default, match.bias) if match.bias else (aten.mm.default,)
        product = builder.call(*gemm, left, builder.call(aten.permute.default, right, [1, 0]))
    attach(product, match)
    result = product
    if not all(known(x == y) for x, y in zip(value(product).shape, value(node).shape, strict=True)):
        result = builder.inline(_unpad, product, *gemms.factors(node))
    if family(node) is aten.addmm and not match.bias:
        result = builder.call(aten.add.Tensor, result, argument(node))
    return result


def _widened(builder: Builder, operand: Operand, dtype: torch.dtype) -> fx.Node:
    exact = operand.source
    if operand.transposed:
        exact = builder.call(aten.permute.default, exact, [1, 0])
    if not operand.layout:
        return builder.call(gemms.CONVERT.default, exact, dtype)
    values = builder.call(ops.dequantize, operand.data, operand.descales, str(operand.layout))
    return builder.call(gemms.CONVERT.default, builder.inline(_unpad, values, exact, exact), dtype)


def _padded_bias(bias: Tensor, weight: Tensor) -> Tensor:
    return F.pad(bias, (0, weight.shape[0] - bias.shape[0]))


def _unpad(padded: Tensor, rows_of: Tensor, columns_of: Tensor) -> Tensor:
    shape = rows_of.shape[0], columns_of.shape[1]
    if known(shape[1] == padded.shape[1]):
        return padded.narrow(0, 0, shape[0])
    # Not `contiguous`, which would specialise on whether a symbolic size needed padding.
    unpadded = padded.narrow(0, 0, shape[0]).narrow(1, 0, shape[1])
    return unpadded.clone(memory_format=torch.contiguous_format)
