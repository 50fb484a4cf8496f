"""A matrix in FP8 as a graph holds it, and the one function that emits its nodes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from fp8_compile._torch.nodes import named, value
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.held import Held
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Delayed


class Groups(NamedTuple):
    """Runs of a matrix's rows, one for each expert. No scale spans two of them."""

    ends: fx.Node | None  # None if they have one size
    number: int
    multiple: int  # to which each is padded, where they lie along the contraction

    @staticmethod
    def of(node: fx.Node) -> "Groups | None":
        """Those of an amax or a cast."""
        given: Any = node.args[-3:]
        return Groups(*given) if node.target in (ops.group_amax, ops.group_cast) else None


class Request(NamedTuple):
    """One side of `a @ b.T` as a GEMM wants it: `source` in `layout`, or in high precision."""

    role: str
    source: fx.Node
    layout: Layout | None
    groups: Groups | None = None
    stack: Held | None = None  # if `source` is the rows of a stack that is in FP8 already


@dataclass(frozen=True)
class Quantized:
    """The nodes of an FP8 matrix and of its descales, and how both are laid out."""

    data: fx.Node
    descales: fx.Node
    layout: Layout
    observed: fx.Node | None = None  # the current amax for a history, if no `scaling` shows it

    @property
    def scaling(self) -> tuple[fx.Node, ...]:
        """The current amax, the one that is used, and the scale; empty if those are not nodes."""
        if self.descales.target is not ops.descale:
            return (self.observed,) if self.observed else ()
        descale = named(self.descales)
        return descale.amax, named(descale.scale).amax, descale.scale


def quantize(
    builder: Builder,
    x: fx.Node,
    layout: Layout,
    *,
    groups: Groups | None = None,
    held: Held | None = None,
    delayed: Delayed | None = None,
    choose_amax: Callable[[fx.Node], fx.Node] = lambda current: current,
    late: Builder | None = None,
) -> Quantized:
    """Emit the nodes that give the matrix `x` in `layout`.

    The bytes come from `held`, if `x` is a weight that is in FP8 already. `choose_amax` gives the
    amax to scale by, from the current one. With a `late` builder the cast is left to the backward
    pass, and only the amax is saved for it.
    """
    casting, dim = late or builder, None if layout.has_one_scale else int(not layout.transposed)
    history = (delayed.history, delayed.margin, delayed.algorithm) if delayed else (0, 0, "")
    observed: list[fx.Node] = []
    if held and groups:
        node = _held_stack(casting, x, layout, groups, held, history)
    elif held and held.is_stored:
        stored = named(held.holder)
        node = casting.call(ops.stored_operand, stored.data, stored.descales, held.text_of(layout))
    elif held:
        weight = named(held.holder)
        node = casting.call(
            ops.gathered_cast, weight.key, weight.shape, value(x).dtype, weight.device,
            held.text_of(layout), *history,
        )  # fmt: skip
    elif groups:
        amaxes = [] if layout.has_block_scales else [builder.call(ops.group_amax, x, dim, *groups)]
        observed, amaxes = amaxes * bool(delayed), list(map(choose_amax, amaxes))
        node = casting.call(ops.group_cast, x, amaxes, str(layout), *groups)
    elif layout.has_block_scales:
        node = casting.call(ops.cast, x, [], str(layout))
    else:
        used = choose_amax(current := builder.call(ops.amax, x, dim))
        scale, descales = _scale(
            builder if dim is None else casting, used, current, layout, delayed
        )
        [data] = casting.unpack(casting.call(ops.cast, x, [scale], str(layout)))
        return Quantized(data, descales, layout)
    if groups and layout.has_one_scale and not layout.transposed:
        layout = replace(layout, granularity="row")  # each row has its group's descale
    data, descales, *sent = casting.unpack(node)
    return Quantized(data, descales, layout, *observed, *sent)


def _held_stack(
    builder: Builder, x: fx.Node, layout: Layout, groups: Groups, held: Held, history: Any
) -> fx.Node:
    weight = named(held.holder)
    multiple = groups.multiple if layout.transposed else value(x).shape[0] // groups.number
    if held.is_stored:
        return builder.call(ops.stored_stack, weight.data, weight.descales, str(layout), multiple)
    return builder.call(
        ops.gathered_stack,
        weight.key,
        weight.shape,
        value(x).dtype,
        weight.device,
        str(layout),
        multiple,
        *history,
    )


def _scale(
    builder: Builder, used: fx.Node, current: fx.Node, layout: Layout, delayed: Delayed | None
) -> tuple[fx.Node, fx.Node]:
    """The scale that the amax `used` gives, and its inverse, which is NaN if `current` is."""
    margin = delayed.margin if delayed else 0
    scale = builder.call(ops.scale, used, layout.format.name, layout.rounding, margin)
    multiple = 1 if layout.has_one_scale else layout.multiples[0]
    return scale, builder.call(ops.descale, scale, current, multiple)
