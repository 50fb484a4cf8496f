"""The definition of `matmul`, in plain torch: `a @ b.T` on FP8 values, summed in float32.

With groups it is one product for each. They divide the rows of `a`, and `b` has a matrix for each,
stacked or side by side; or they divide the contraction of both, which gives a stack of products.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import decode
from fp8_compile.numerics.groups import even_ends, group_of, spans
from fp8_compile.numerics.layouts import Layout, Size
from fp8_compile.numerics.slots import grid_slots

Multiply = Callable[[Tensor, Tensor], Tensor]


class Factored(NamedTuple):
    """An operand's float32 values, and the tensor or row descales that are yet to be applied."""

    values: Tensor
    descales: Tensor | None

    @staticmethod
    def of(
        data: Tensor, descales: Sequence[Tensor], layout: Layout, ends: Tensor | None
    ) -> "Factored":
        """`ends` are those of the product."""
        if layout.has_tiles_by_group:
            shape = len(data), data.shape[1] * layout.format.per_byte
            grid = descales[0][grid_slots(layout, shape, data, ends)]
            descales, layout = [grid.flatten(), *descales[1:]], replace(layout, swizzled=False)
        if layout.has_block_scales:
            return Factored(reference.dequantize(data, descales[0], layout), (*descales, None)[1])
        values, factor = decode(data, layout.format)
        return Factored(values, descales[0] * factor)

    def groups(self, layout: Layout, ends: Tensor | None) -> Iterator["Factored"]:
        """Its part for each group, with any padding. `ends` are those of the product."""
        values, descales = self
        if ends is None or layout.groups is None:
            yield self
            return
        if layout.groups.is_even:  # on the host, which reads them
            ends = even_ends(values, layout.groups.number, layout.transposed, device="cpu")
        for group, span in spans(ends):
            part = values[:, span].contiguous() if layout.transposed else values[span]
            if descales is None or descales.dim() == 1:  # one for each group
                yield Factored(part, None if descales is None else descales[group])
            else:
                yield Factored(
                    part, descales[group, :, None] if layout.transposed else descales[span]
                )


def product_shape(a: Sequence[Size], b: Sequence[Size], layouts: Sequence[Layout]) -> list[Size]:
    """For operands of the shapes `a` and `b`."""
    left, right = layouts
    if left.groups and left.transposed:
        return [left.groups.number, a[0], b[0]]
    return [a[0], b[0] // right.groups.number if right.groups and not right.transposed else b[0]]


def product(a: Factored, b: Factored, multiply: Multiply = blas.linear) -> Tensor:
    """`a @ b.T` as float32, for one group."""
    out = multiply(a.values, b.values)
    sides = a.descales, None if b.descales is None else b.descales.t()
    descales = [side for side in sides if side is not None]
    if len(descales) == 2 and not descales[0].dim():
        descales = [descales[0] * descales[1]]
    return functools.reduce(Tensor.mul_, descales, out)


def matmul(
    a: Factored,
    b: Factored,
    layouts: Sequence[Layout],
    ends: Tensor | None,
    multiply: Multiply = blas.linear,
) -> Tensor:
    """As float32. Rows of no group are zero."""
    if ends is None:
        return product(a, b, multiply)
    out = a.values.new_zeros(product_shape(a.values.shape, b.values.shape, layouts))
    parts = zip(spans(ends), a.groups(layouts[0], ends), b.groups(layouts[1], ends), strict=True)
    for (group, span), left, right in parts:
        out[group if layouts[0].transposed else span] = product(left, right, multiply)
    return out


def apply_outer_descales(out: Tensor, outer: Tensor, ends: Tensor | None) -> Tensor:
    """A float32 product times the `outer` descales of both operands, each group's by its own."""
    if ends is None:
        return out * outer
    if out.dim() == 3:
        return out * outer[:, None, None]
    return out * outer[group_of(out.shape[0], ends).clamp(max=ends.shape[0] - 1), None]


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm(a, b, ends)`, for any dtype and with zeros after the last end."""
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for _, span in spans(ends)])
    out = a.new_zeros(a.shape[0], b.shape[2])
    for group, span in spans(ends):
        out[span] = a[span] @ b[group]
    return out
