"""A matrix in FP8 as a graph holds it, and the one function that emits its nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from fp8_compile._torch.nodes import named, value
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.held import Held
from fp8_compile.numerics.amaxes import AmaxSource
from fp8_compile.numerics.layouts import Layout


class Request(NamedTuple):
    """One side of `a @ b.T` as a GEMM wants it: `source` in `layout`, or in high precision."""

    role: str
    source: fx.Node
    layout: Layout | None
    ends: fx.Node | None = None  # of the layout's groups, unless they are even
    held: Held | None = None  # if `source` is a weight that is in FP8 already
    seeds: fx.Node | None = None  # for stochastic rounding


@dataclass(frozen=True)
class Quantized:
    """The nodes of an FP8 matrix and of its descales, and how both are laid out."""

    data: fx.Node
    descales: Sequence[fx.Node]
    layout: Layout
    amaxes: Sequence[fx.Node] = ()  # the current one, and then any that was chosen in its place


def quantize(
    builder: Builder,
    request: Request,
    source: AmaxSource | None = None,
    earlier: fx.Node | None = None,
    late: Builder | None = None,
) -> Quantized:
    """Emit the nodes that meet `request`.

    Its amax is the current one, unless `source` has it chosen with the help of an `earlier` one.
    With a `late` builder the cast is left to the backward pass, and only the amax is saved for it.
    """
    _, x, layout, ends, held, seeds = request
    assert layout
    casting, amaxes = late or builder, []
    if held and held.is_stored:
        stored = named(held.holder)
        packed = (stored.outer, stored.columns) if stored.outer else ()
        node = casting.call(
            ops.arrange, stored.data, stored.descales, held.text_of(layout), *packed
        )
    elif held:
        given = named(held.holder)
        weight = given.key, given.shape, value(x).dtype, given.device
        node = casting.call(
            ops.gathered, *weight, held.text_of(layout), str(source or AmaxSource())
        )
    else:
        if layout.takes_amax:
            amaxes.append(builder.call(ops.amax, x, layout.amax_dim, ends, layout.amax_text))
        if amaxes and earlier:
            texts = str(source), str(layout.canonical())
            amaxes.append(builder.call(ops.choose_amax, amaxes[0], earlier, *texts))
        node = casting.call(ops.cast, x, amaxes[-1:], str(layout), ends, seeds)
    (data, *rest), count = casting.unpack(node), len(layout.levels)
    return Quantized(data, rest[:count], layout, amaxes + rest[count:])
