"""The FP8 product for a GEMM with one weight matrix."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.values import Values
from fp8_compile.hardware.targets import EMULATED, for_fp8_weight, route, takes_views
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder, Traces
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.held import as_stored, find_held
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.quantized import Quantized, Request
from fp8_compile.ir.sites import GemmNode
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.numerics.layouts import Layout, join_layouts


class LinearProduct:
    """Chooses the kernel for one GEMM, `requests` its operands, and then multiplies them."""

    def __init__(self, gemm: GemmNode, plan: Plan, traces: Traces, values: Values) -> None:
        self.gemm, self.builder = gemm, Builder(gemm.node, traces)
        self.dtype, self.sides = value(gemm.node).dtype, values.matrices(gemm.node)
        a, b = (
            Layout.of(cast, gemm.recipe, plan.flavor, transposed) if cast else None
            for cast, (_, transposed) in zip(gemm.casts.values(), self.sides, strict=True)
        )
        if a and b:
            a, b = map(as_stored, (a, b), gemms.factors(gemm.node))
            depends_on_data = has_free_unbacked_symbols([value(x).shape for x, _ in self.sides])
            chosen = route(plan.target, a, b, self.dtype, depends_on_data)
            self.kernel, self.fuses_bias = chosen.kernel, chosen.fuses_bias
            a, b = chosen.a, chosen.b
            if "weight" in gemm.site.roles and find_held(gemm.factor("weight")):
                tokens = value(gemm.node).shape[gemm.site.roles[0] == "weight"]
                self.kernel = for_fp8_weight(self.kernel, plan.target, tokens, b.format.bits)
            if takes_views(plan.target, self.kernel, a, b) and _may_view(gemm, plan):
                a, b = (_viewed(own, x) for own, (x, _) in zip((a, b), self.sides, strict=True))
        else:  # no chip multiplies FP8 by 16 bits, so the FP8 operand is widened again
            self.kernel, self.fuses_bias = EMULATED, True
            a, b = (layout and layout.padded_to_blocks() for layout in (a, b))
        self.requests = [
            Request(
                role, x, layout and layout.without_idle_padding(value(x).shape, _divides),
                held=find_held(x) if role == "weight" else None,
            )
            for role, (x, _), layout in zip(gemm.site.roles, self.sides, (a, b), strict=True)
        ]  # fmt: skip

    def multiply(self, a: Quantized | None, b: Quantized | None) -> tuple[fx.Node, fx.Node]:
        """Emit the new GEMM. Returns it, and the node that replaces the old GEMM's result."""
        node, builder = self.gemm.node, self.builder
        has_bias = family(node) is aten.addmm
        bias = argument(node) if has_bias and self.fuses_bias else None
        if a and b:
            a, b = self._as_taken(a, 0), self._as_taken(b, 1)
            if bias and not known(value(bias).shape[0] == value(b.data).shape[0]):
                bias = builder.inline(_padded_bias, bias, b.data)
            result = product = builder.call(
                ops.matmul, a.data, b.data, a.descales, b.descales, None,
                join_layouts([a.layout, b.layout]), bias, self.dtype,
                self.gemm.fast_accum, self.kernel,
            )  # fmt: skip
        else:
            left, right = self._widened(0, a), self._widened(1, b)
            start = (aten.addmm.default, bias) if bias else (aten.mm.default,)
            result = product = builder.call(*start, left, builder.transpose(right))
        sizes = zip(value(product).shape, value(node).shape, strict=True)
        if not all(known(ours == theirs) for ours, theirs in sizes):
            result = builder.inline(_unpad, product, *gemms.factors(node))
        if has_bias and not bias:
            result = builder.call(aten.add.Tensor, result, argument(node))
        return product, result

    def _as_taken(self, operand: Quantized, side: int) -> Quantized:
        layout = self.requests[side].layout
        if not (layout and layout.is_viewed):
            return operand
        return replace(operand, data=self.builder.transpose(operand.data), layout=layout)

    def _widened(self, side: int, quantized: Quantized | None) -> fx.Node:
        builder, (matrix, transposed) = self.builder, self.sides[side]
        matrix = builder.transpose(matrix) if transposed else matrix
        if q := quantized:
            values = builder.call(ops.dequantize, q.data, q.descales, str(q.layout))
            matrix = builder.inline(_unpad, values, matrix, matrix)
        return builder.call(CONVERT.default, matrix, self.dtype)


def _may_view(gemm: GemmNode, plan: Plan) -> bool:
    """Only gradients do, and not under async TP, whose fused operators take no views."""
    has_failed = any(VendorCall.parse(text).has_views for text in plan.failed_vendor_calls)
    return gemm.site.gemm != "output" and not (plan.overlaps or has_failed)


def _viewed(layout: Layout, source: fx.Node) -> Layout:
    """Untransposed, if that copy needs no padding: only then can the other GEMMs share it."""
    is_aligned = all(_divides(size, 16) and known(size > 0) for size in value(source).shape)
    if layout.transposed and is_aligned:
        return replace(layout, transposed=False, multiples=(1, 1), is_viewed=True)
    return layout


def _divides(size: int, multiple: int) -> bool:
    return known(size % multiple == 0)


def _padded_bias(bias: Tensor, weight: Tensor) -> Tensor:
    return F.pad(bias, (0, weight.shape[0] - bias.shape[0]))


def _unpad(padded: Tensor, rows_of: Tensor, columns_of: Tensor) -> Tensor:
    shape = rows_of.shape[0], columns_of.shape[1]
    if known(shape[1] == padded.shape[1]):
        return padded.narrow(0, 0, shape[0])
    # Not `contiguous`, which would specialise on whether a symbolic size needed padding.
    unpadded = padded.narrow(0, 0, shape[0]).narrow(1, 0, shape[1])
    return unpadded.clone(memory_format=torch.contiguous_format)
