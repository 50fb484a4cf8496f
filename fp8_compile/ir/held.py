"""Recognising an operand as a weight that is already held in FP8."""

from dataclasses import dataclass, replace

from torch import fx

from fp8_compile._torch.nodes import named, value
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.numerics.layouts import Layout

HOLDERS = (ops.stored_values, ops.gathered_values)


@dataclass(frozen=True)
class Held:
    """An operand that is the result of `holder`, one of the `HOLDERS`, or its transpose."""

    holder: fx.Node
    transposed: bool

    @property
    def is_stored(self) -> bool:
        return self.holder.target is ops.stored_values

    def text_of(self, layout: Layout) -> str:
        """The layout of the holder's matrix that gives the operand in `layout`."""
        return str(replace(layout, transposed=layout.transposed != self.transposed))

    def why_not_as_stored(self, layout: Layout) -> str | None:
        stored = Layout.parse(named(self.holder).layout)
        # Rounded up, MX scales would give the same values if it were cast again.
        is_mx = bool(layout.groups) and (layout.granularity, layout.rounding) == ("mx", "ceil")
        granularity = "mx" if is_mx and stored.serves_as_mx else stored.granularity
        if (stored.format, granularity) != (layout.format, layout.granularity):
            return f"it is stored as {stored.format.name} with {stored.granularity} scales"
        if layout.transposed != self.transposed and not stored.is_symmetric:
            return "its stored scales run along the other axis"
        return None


def as_stored(layout: Layout, weight: fx.Node) -> Layout:
    """`layout`, with the kind of block scales that `weight` is stored with, if it is.

    A published checkpoint's need not be powers of two, and then bfloat16 cannot hold its values.
    In NVFP4 its blocks are one row high, which the same GEMMs take.
    """
    if not (layout.has_block_scales and (held := find_held(weight)) and held.is_stored):
        return layout
    own = Layout.parse(named(held.holder).layout)
    if own.format.bits == layout.format.bits == 4:
        return replace(layout, granularity="16x16" if own.is_symmetric else "1x16")
    is_in_tiles = own.granularity == layout.granularity == "128x128"
    return replace(layout, rounding=own.rounding) if is_in_tiles else layout


def find_held(matrix: fx.Node, conversions: int = 1) -> Held | None:
    """The holder whose whole result a matrix or a stack is, perhaps transposed or converted."""
    base = matrix
    while getattr(base.target, "is_view", False):
        base = argument(base)
    if base.target is CONVERT.default and conversions:
        held = find_held(argument(base), conversions - 1)
    else:
        held = Held(base, False) if base.target in HOLDERS else None
    if held is None or value(base).dtype != value(matrix).dtype:
        return None
    ours, theirs = (
        [str(pair) for pair in zip(x.shape, x.stride(), strict=True)]
        for x in map(value, (matrix, base))
    )
    if len(ours) < 2 or theirs not in (ours, [*ours[:-2], *ours[:-3:-1]]):
        return None
    return Held(held.holder, held.transposed != (ours != theirs))


def stack_behind(matrix: fx.Node) -> Held | None:
    """The holder of the stack whose matrices, perhaps padded, are one below the other in this."""
    if family(matrix) is not aten.view or value(stack := argument(matrix)).dim() != 3:
        return None
    return find_held(argument(stack) if family(stack) is aten.constant_pad_nd else stack)
