"""Replace each selected GEMM over stacked weights with casts and a scaled_grouped_mm.

    grouped_mm(x[T, K], w[E, K, N], ends)       rows of x, against each expert's matrix
    grouped_mm(x[K, T], dy[T, N], ends)         a matrix for each expert, summed over its rows
    bmm(x[E, M, K], w[E, K, N])                 either, with groups of one size

No scale spans two experts, and no size depends on how the tokens were routed.
"""

from dataclasses import replace as changed
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.hardware.targets import VENDOR, contraction_multiple, grouped_kernel
from fp8_compile.ir import gemms, group_ops, ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument, aten, family
from fp8_compile.ir.matches import Match, attach, matches
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, join_layouts, round_up


def run(graph: fx.Graph, plan: Plan) -> None:
    traces: Traces = {}
    results: dict[fx.Node, fx.Node] = {}
    for node, match in matches(graph):
        if match.is_grouped and not match.reason:
            builder = Builder(node, traces)
            result = _Rewrite(builder, match, plan).result()
            if family(node) is aten.baddbmm:
                factors = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
                result = builder.inline(gemms.with_addend, result, argument(node), *factors)
                result = builder.call(gemms.CONVERT.default, result, value(node).dtype)
            replace(node, result)
            results[node] = result
    for _, match in matches(graph):
        for operand in match.operands:  # where a linear layer takes the experts' result directly
            operand.source = results.get(operand.source, operand.source)


class _Rewrite:
    def __init__(self, builder: Builder, match: Match, plan: Plan) -> None:
        assert match.recipe and match.roles
        self.builder, self.call, self.match, self.node = (
            builder,
            builder.call,
            match,
            builder.anchor,
        )
        self.factors, roles = list(gemms.factors(self.node)), match.roles
        self.is_flipped = roles[0] == "weight"
        if self.is_flipped:
            self.factors, roles = [self._transposed(f) for f in self.factors[::-1]], roles[::-1]
        casts: Any = match.recipe.casts(match.gemm)
        self.layouts = [Layout.of(casts[role], match.recipe, plan.flavor) for role in roles]
        self.multiple = contraction_multiple(*self.layouts)
        a, b = self.layouts
        self.dtype = value(self.node).dtype
        match.kernel = grouped_kernel(plan.target, a, b, self.dtype, gemms.group_count(self.node))
        if family(self.node) is aten.baddbmm and match.kernel != VENDOR:
            self.dtype = torch.float32  # so that the bias is added before rounding

    def result(self) -> fx.Node:
        left, right = self.factors
        is_batch = value(left).dim() == value(right).dim() == 3
        ends = None if is_batch else gemms.group_ends(self.node)
        if ends and value(ends).dtype != torch.int32:
            ends = self.call(gemms.CONVERT.default, ends, torch.int32)
        if self.match.gemm == "grad_weight":
            x, y = self._transposed(left), right
            (a, ends_of_a), (b, _) = (self._columns(*each, ends) for each in ((x, 0), (y, 1)))
            form, new_ends = SUMMED, ends_of_a
        else:
            x, y = left, right
            new_ends = ends or self.builder.inline(_even_ends, left, 1)
            a = self._rows(self.builder.inline(_stacked, left, 1), 0, new_ends)
            form, b = self._weight(right)
        product = self.call(
            group_ops.scaled_grouped_mm, a[0], b[0], a[1], b[1], new_ends,
            join_layouts([a[2], b[2]]), form, self.dtype,
            getattr(self.match.recipe, self.match.gemm).fast_accum, self.match.kernel,
        )  # fmt: skip
        attach(product, self.match)
        result = self.builder.inline(_unpad, product, left, right)
        self.match.exact = [result, left, right, *([ends] if ends else [])]
        result = self._transposed(result) if self.is_flipped else result
        return _with_strides_of(self.builder, result, self.node)

    def _transposed(self, x: fx.Node) -> fx.Node:
        return self.call(aten.permute.default, x, [1, 0] if value(x).dim() == 2 else [0, 2, 1])

    def _weight(self, weight: fx.Node) -> tuple[str, Any]:
        """It is cast as it lies in memory. The backward pass casts it again: experts are large."""
        before = self.node.prev
        if known(value(weight).stride(2) == 1):
            form, (operand, _) = SIDE_BY_SIDE, self._columns(weight, 1, None)
        else:
            height = max(16, self.layouts[1].block[0] if self.layouts[1].has_block_scales else 1)
            weight = self._transposed(weight)
            stacked = self.builder.inline(_stacked, weight, height)
            ends = self.builder.inline(_even_ends, weight, height)
            form, operand = STACKED, self._rows(stacked, 1, ends)
        if nodes.is_backward(self.node):
            while (before := before.next) is not self.node:
                nodes.pin(before, backward=True)
        return form, operand

    def _rows(self, x: fx.Node, side: int, ends: fx.Node) -> tuple[fx.Node, fx.Node, Layout]:
        layout = changed(self.layouts[side], multiples=(1, self.multiple))
        if layout.has_block_scales:
            return self._blocks(x, layout)
        amax = self.call(ops.amax, x, 1)
        if layout.granularity == "tensor":
            amax, layout = (
                self.call(group_ops.group_amax, amax, ends),
                changed(layout, granularity="row"),
            )
        scale = self.call(ops.scale, amax, layout.format.name, layout.rounding, 0)
        [data] = self.builder.unpack(self.call(ops.cast, x, [scale], str(layout)))
        return data, self.call(ops.descale, scale, amax, 1), layout

    def _columns(self, x: fx.Node, side: int, ends: fx.Node | None) -> tuple[Any, fx.Node]:
        layout = changed(self.layouts[side], transposed=True, multiples=(16, self.multiple))
        if ends is None:
            ends = self.builder.inline(_even_ends, x, self.multiple)
            x = self.builder.inline(_stacked, x, self.multiple)
        else:
            x, ends = self.builder.unpack(self.call(group_ops.align, x, ends, self.multiple))
        if layout.has_block_scales:
            return self._blocks(x, layout), ends
        cast = self.call(group_ops.group_cast, x, ends, str(layout))
        return (*self.builder.unpack(cast), layout), ends

    def _blocks(self, x: fx.Node, layout: Layout) -> tuple[fx.Node, fx.Node, Layout]:
        data, descales = self.builder.unpack(self.call(ops.cast, x, [], str(layout)))
        return data, descales, layout


def _stacked(x: Tensor, multiple: int) -> Tensor:
    if x.dim() == 2:
        return x
    if not known(x.shape[1] % multiple == 0):
        x = F.pad(x, (0, 0, 0, round_up(x.shape[1], multiple) - x.shape[1]))
    return x.flatten(0, 1)


def _even_ends(x: Tensor, multiple: int) -> Tensor:
    numbers = torch.arange(1, x.shape[0] + 1, dtype=torch.int32, device=x.device)
    return numbers * round_up(x.shape[1], multiple)


def _unpad(product: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if product.dim() == 2 and left.dim() == 3:
        product = product.unflatten(0, left.shape[:2])
    return product.narrow(-2, 0, left.shape[-2]).narrow(-1, 0, right.shape[-1])


def _with_strides_of(builder: Builder, result: fx.Node, old: fx.Node) -> fx.Node:
    """Views further on were traced for a dense result; torch's own may be padded."""
    if str(value(result).stride()) == str(value(old).stride()):
        return result
    return builder.call(aten.clone.default, result, memory_format=torch.contiguous_format)
