"""A kind of call to the vendor's GEMM: all that it is told, but for the sizes."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from fp8_compile.hardware.targets import VENDOR
from fp8_compile.ir import ops
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Groups, Layout

_BIAS, _FAST = "a bias", "fast accumulation"
_BY_ROWS, _ALONG = "in groups of rows", "in groups along the contraction"


class VendorCall(NamedTuple):
    """As text: "e4m3fn row, e4m3fn row, bfloat16, fast accumulation"."""

    a: Layout
    b: Layout
    out_dtype: torch.dtype
    has_bias: bool
    fast_accum: bool

    @staticmethod
    def text_of(node: fx.Node) -> str | None:
        """That of the call which `node` makes, if it makes one."""
        if node.target is not ops.matmul or (call := ops.Matmul.of(node)).kernel != VENDOR:
            return None
        parts = [_text(call.left), _text(call.right), dtype_name(call.out_dtype)]
        return ", ".join(parts + [_FAST] * call.fast_accum + [_BIAS] * (call.bias is not None))

    @staticmethod
    def parse(text: str) -> "VendorCall":
        a, b, dtype, *rest = text.split(", ")
        dtype_and_flags = getattr(torch, dtype), _BIAS in rest, _FAST in rest
        left, right = _layout(a), _layout(b)
        if right.groups and not left.transposed:  # a stack of weights
            right = replace(right, groups=right.groups._replace(is_even=True))
        return VendorCall(left, right, *dtype_and_flags)

    @property
    def has_views(self) -> bool:
        return self.a.is_viewed or self.b.is_viewed


def _text(layout: Layout) -> str:
    flags = ["swizzled"] * layout.swizzled + ["viewed"] * layout.is_viewed
    flags += [_ALONG if layout.transposed else _BY_ROWS] * bool(layout.groups)
    return " ".join([layout.format.name, layout.granularity, *flags])


def _layout(text: str) -> Layout:
    """If it has groups, it has three."""
    format, granularity, *flags = text.split()
    layout = Layout.parse(" ".join([format, granularity, "pow2 N 1x1", *flags]))
    multiple = 128 if layout.has_block_scales else 16
    groups = Groups(3, multiple, is_even=False) if text.endswith((_BY_ROWS, _ALONG)) else None
    return replace(layout, transposed=text.endswith(_ALONG), groups=groups)
