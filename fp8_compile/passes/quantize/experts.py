"""The FP8 product for a GEMM over stacked weights, one for each expert.

    grouped_mm(x[T, K], w[E, K, N], ends)       rows of x, against each expert's matrix
    grouped_mm(x[K, T], dy[T, N], ends)         a matrix for each expert, summed over its rows
    bmm(x[E, M, K], w[E, K, N])                 either, with groups of one size

No scale spans two experts, and no size depends on how the tokens were routed.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.values import Values
from fp8_compile.hardware.targets import VENDOR, group_multiple, route
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder, Traces
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.held import as_stored, find_held
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.quantized import Quantized, Request
from fp8_compile.ir.sites import GemmNode
from fp8_compile.numerics.groups import even_ends
from fp8_compile.numerics.layouts import Groups, Layout, join_layouts, round_up


class Stacks:
    """The matrices that hold all experts' rows. GEMMs that take one value get the same node."""

    def __init__(self, values: Values) -> None:
        self.values, self.made = values, dict[Hashable, fx.Node]()

    def matrix(self, builder: Builder, x: fx.Node, transposed: bool, height: int = 1) -> fx.Node:
        """`x` or its transpose, with each matrix of a stack padded to a multiple of `height`."""
        base, is_swapped = gemms.strip_transposes(x)
        base, is_swapped = self.values.canonical(base), is_swapped != transposed
        is_padded = not known(value(base).shape[-1 if is_swapped else -2] % height == 0)
        key = base, is_swapped, height if is_padded else 1
        if key not in self.made:
            self.made[key] = builder.inline(_stacked, *key)
        return self.made[key]

    def ends(self, builder: Builder, ends: fx.Node | None) -> fx.Node | None:
        if ends is None or value(ends).dtype == torch.int32:
            return ends
        if ends not in self.made:
            self.made[ends] = builder.call(CONVERT.default, ends, torch.int32)
        return self.made[ends]


class ExpertsProduct:
    """As `LinearProduct`, with each operand's groups in one matrix and the weight on the right."""

    def __init__(self, gemm: GemmNode, plan: Plan, traces: Traces, stacks: Stacks) -> None:
        node, builder = gemm.node, Builder(gemm.node, traces)
        self.gemm, self.builder, self.roles = gemm, builder, gemm.site.roles
        self.factors, self.is_flipped = gemms.factors(node), self.roles[0] == "weight"
        if self.is_flipped:
            right, left = self.factors
            self.factors = builder.transpose(left), builder.transpose(right)
            self.roles = self.roles[::-1]
        self.dtype, count = value(node).dtype, gemms.group_count(node)
        is_batch = all(value(factor).dim() == 3 for factor in self.factors)
        self.ends = stacks.ends(builder, None if is_batch else gemms.group_ends(node))
        multiple = group_multiple(plan.target, gemm.recipe, gemm.site.gemm, self.dtype, count)
        # The weight is cast as it lies in memory.
        is_summed, (left, right) = gemm.site.gemm == "grad_weight", self.factors
        is_across = is_summed or known(value(right).stride(2) == 1)

        def layout(side: int, transposed: bool) -> Layout:
            cast, role = gemm.casts[self.roles[side]], self.roles[side]
            assert cast
            own = as_stored(
                Layout.of(cast, gemm.recipe, plan.flavor, transposed), self.factors[side]
            )
            return replace(own, groups=Groups(count, multiple, is_batch or role == "weight"))

        chosen = route(plan.target, layout(0, is_summed), layout(1, is_across), self.dtype)
        self.kernel = chosen.kernel
        if family(node) is aten.baddbmm and self.kernel != VENDOR:
            self.dtype = torch.float32  # so that the bias is added before rounding
        tokens = Request(
            self.roles[0], stacks.matrix(builder, left, is_summed), chosen.a, self.ends
        )
        if (
            chosen.a.swizzled
            and self.ends
            and not (is_summed or known(value(left).shape[0] >= count))
        ):
            # Given fewer rows than groups, the vendor's MX kernel returns without writing any.
            padded = replace(chosen.a, multiples=(count, chosen.a.multiples[1]))
            tokens = tokens._replace(layout=padded)
        if is_summed:
            other = Request(
                self.roles[1], stacks.matrix(builder, right, False), chosen.b, self.ends
            )
        else:
            other = self._weight(stacks, right, chosen.b)
        self.requests = [tokens, other]

    def _weight(self, stacks: Stacks, stack: fx.Node, layout: Layout) -> Request:
        anchor, held = self.builder.anchor, find_held(stack)
        builder = Builder(anchor, self.builder.traces, pins=nodes.is_backward(anchor))
        height = 1 if layout.transposed else max(layout.multiples[0], layout.scheme.across or 1)
        layout = replace(layout, multiples=(max(layout.multiples[0], height), layout.multiples[1]))
        matrix = stacks.matrix(builder, stack, not layout.transposed, height)
        if held and held.transposed != layout.transposed:
            return Request("weight", matrix, layout, held=replace(held, transposed=False))
        return Request("weight", matrix, layout)

    def _ends(self, a: Quantized) -> fx.Node:
        """Of the groups in the FP8 data."""
        groups, is_along = a.layout.groups, a.layout.transposed
        assert groups
        if self.ends is None:
            return self.builder.inline(_even_ends, a.data, a.layout)
        if is_along:
            return self.builder.call(ops.aligned_ends, self.ends, groups.multiple)
        return self.ends

    def multiply(self, a: Quantized | None, b: Quantized | None) -> tuple[fx.Node, fx.Node]:
        assert a and b
        node, builder = self.gemm.node, self.builder
        product = builder.call(
            ops.matmul, a.data, b.data, a.descales, b.descales, self._ends(a),
            join_layouts([a.layout, b.layout.as_operand()]), None, self.dtype,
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


def _stacked(x: Tensor, transposed: bool, multiple: int) -> Tensor:
    x = x.mT if transposed else x
    if multiple > 1:
        x = F.pad(x, (0, 0, 0, round_up(x.shape[1], multiple) - x.shape[1]))
    return x.flatten(0, -2)


def _even_ends(data: Tensor, layout: Layout) -> Tensor:
    assert layout.groups
    ends = even_ends(data, layout.groups.number, int(layout.transposed))
    return ends * layout.format.per_byte if layout.transposed else ends


def _unpad(product: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if product.dim() == 2 and left.dim() == 3:
        product = product.unflatten(0, left.shape[:2])
    return product.narrow(-2, 0, left.shape[-2]).narrow(-1, 0, right.shape[-1])
