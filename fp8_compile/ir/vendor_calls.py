"""A kind of call to the vendor's GEMM: all that it is told, but for the sizes."""

from typing import NamedTuple

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import named
from fp8_compile.hardware.targets import VENDOR
from fp8_compile.ir import ops
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, join_layouts

_BIAS, _FAST = "a bias", "fast accumulation"


class VendorCall(NamedTuple):
    """As text: "e4m3fn row, e4m3fn row, bfloat16, fast accumulation, stacked"."""

    a: Layout
    b: Layout
    out_dtype: torch.dtype
    has_bias: bool
    fast_accum: bool
    form: str | None  # of its groups, if it has any

    @staticmethod
    def text_of(node: fx.Node) -> str | None:
        """That of the call which `node` makes, if it makes one."""
        if node.target not in ops.PRODUCTS or (given := named(node)).kernel != VENDOR:
            return None
        parts = [f"{x.format.name} {x.granularity}" + x.flags for x in ops.layouts_of(node)]
        parts += [dtype_name(given.out_dtype), *[_FAST] * given.fast_accum]
        is_dense = node.target is ops.scaled_mm
        return ", ".join(parts + ([_BIAS] * (given.bias is not None) if is_dense else [given.form]))

    @staticmethod
    def parse(text: str) -> "VendorCall":
        a, b, dtype, *rest = text.split(", ")
        form = next((each for each in rest if each in (STACKED, SIDE_BY_SIDE, SUMMED)), None)
        dtype_and_flags = getattr(torch, dtype), _BIAS in rest, _FAST in rest
        return VendorCall(_layout(a), _layout(b), *dtype_and_flags, form)

    @property
    def has_views(self) -> bool:
        return self.a.is_viewed or self.b.is_viewed

    def run(
        self,
        a: Tensor,
        b: Tensor,
        a_descales: Tensor,
        b_descales: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
    ) -> Tensor:
        """Make the call at once, as compiled code does."""
        operands, layouts = (a, b, a_descales, b_descales), join_layouts([self.a, self.b])
        how = self.out_dtype, self.fast_accum, VENDOR
        if ends is None:
            return ops.vendor_gemm(*operands, layouts, bias, *how)
        return ops.vendor_grouped_gemm(*operands, ends, layouts, self.form, *how)


def _layout(text: str) -> Layout:
    format, granularity, *flags = text.split()
    return Layout.parse(" ".join([format, granularity, "pow2 N 1x1", *flags]))
