"""The FP8 product for a GEMM over stacked weights, one for each expert.

    grouped_mm(x[T, K], w[E, K, N], ends)       rows of x, against each expert's matrix
    grouped_mm(x[K, T], dy[T, N], ends)         a matrix for each expert, summed over its rows
    bmm(x[E, M, K], w[E, K, N])                 either, with groups of one size

No scale spans two experts, and no size depends on how the tokens were routed.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.hardware.targets import VENDOR, contraction_multiple, grouped_kernel
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder, Traces
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.quantized import CONTRACTION, ROWS, Groups, Quantized, Request
from fp8_compile.ir.sites import GemmNode
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, join_layouts, round_up


class ExpertsProduct:
    """As `LinearProduct`, with each operand's groups in one matrix and the weight on the right."""

    def __init__(self, gemm: GemmNode, plan: Plan, traces: Traces) -> None:
        node, builder = gemm.node, Builder(gemm.node, traces)
        self.gemm, self.builder, self.roles = gemm, builder, gemm.site.roles
        self.factors, self.is_flipped = gemms.factors(node), self.roles[0] == "weight"
        if self.is_flipped:
            right, left = self.factors
            self.factors = builder.transpose(left), builder.transpose(right)
            self.roles = self.roles[::-1]
        casts: Any = gemm.casts
        self.layouts = a, b = [Layout.of(casts[r], gemm.recipe, plan.flavor) for r in self.roles]
        self.multiple, self.dtype = contraction_multiple(a, b), value(node).dtype
        self.kernel = grouped_kernel(plan.target, a, b, self.dtype, gemms.group_count(node))
        if family(node) is aten.baddbmm and self.kernel != VENDOR:
            self.dtype = torch.float32  # so that the bias is added before rounding
        self.form, self.requests = self._arrange(*self.factors)

    def _arrange(self, left: fx.Node, right: fx.Node) -> tuple[str, list[Request]]:
        builder, is_batch = self.builder, value(left).dim() == value(right).dim() == 3
        ends = None if is_batch else gemms.group_ends(self.gemm.node)
        if ends and value(ends).dtype != torch.int32:
            ends = builder.call(CONVERT.default, ends, torch.int32)
        if self.gemm.site.gemm == "grad_weight":
            sides = enumerate((builder.transpose(left), right))
            return SUMMED, [self._by_contraction(builder, side, x, ends) for side, x in sides]
        ends = ends or builder.inline(_even_ends, left, 1)
        tokens = self._by_rows(0, builder.inline(_stacked, left, 1), ends)
        # The weight is cast as it lies in memory.
        builder = Builder(builder.anchor, builder.traces, pins=nodes.is_backward(builder.anchor))
        if known(value(right).stride(2) == 1):
            return SIDE_BY_SIDE, [tokens, self._by_contraction(builder, 1, right, None)]
        weight, height = builder.transpose(right), max(16, self.layouts[1].scheme.across or 1)
        stacked = builder.inline(_stacked, weight, height)
        return STACKED, [
            tokens,
            self._by_rows(1, stacked, builder.inline(_even_ends, weight, height)),
        ]

    def _by_rows(self, side: int, x: fx.Node, ends: fx.Node) -> Request:
        layout = replace(self.layouts[side], multiples=(1, self.multiple))
        return Request(self.roles[side], x, layout, Groups(ends, ROWS))

    def _by_contraction(self, builder: Builder, side: int, x: fx.Node, ends: Any) -> Request:
        """`x` transposed, with each group padded to whole scale blocks."""
        layout = replace(self.layouts[side], transposed=True, multiples=(16, self.multiple))
        if ends is None:
            ends, x = (builder.inline(each, x, self.multiple) for each in (_even_ends, _stacked))
        else:
            x, ends = builder.unpack(builder.call(ops.align, x, ends, self.multiple))
        return Request(self.roles[side], x, layout, Groups(ends, CONTRACTION))

    def multiply(self, a: Quantized | None, b: Quantized | None) -> tuple[fx.Node, fx.Node]:
        assert a and b and a.groups
        node, builder = self.gemm.node, self.builder
        product = builder.call(
            ops.scaled_grouped_mm, a.data, b.data, a.descales, b.descales, a.groups.ends,
            join_layouts([a.layout, b.layout]), self.form, self.dtype,
            self.gemm.fast_accum, self.kernel,
        )  # fmt: skip
        result = builder.inline(_unpad, product, *self.factors)
        result = builder.transpose(result) if self.is_flipped else result
        # Views further on were traced for a dense result; torch's own may be padded.
        if str(value(result).stride()) != str(value(node).stride()):
            result = builder.call(aten.clone.default, result, memory_format=torch.contiguous_format)
        if family(node) is aten.baddbmm:
            factors = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
            result = builder.inline(gemms.with_addend, result, argument(node), *factors)
            result = builder.call(CONVERT.default, result, value(node).dtype)
        return product, result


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
