"""The twin of a GEMM, dense or over groups, with its epilogue."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import blas, gpus
from fp8_compile.kernels.program import parse_programs
from fp8_compile.numerics import reference
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, parse_layouts
from fp8_compile.verify import samples
from fp8_compile.verify.samples import Samples
from fp8_compile.verify.twins.base import Arguments
from fp8_compile.verify.twins.casts import Casts, tolerance_for
from fp8_compile.verify.twins.outputs import Outputs, as_slice, scale_slots
from fp8_compile.verify.twins.values import Values

_DEPTH, _MOST_ROWS = 2048, 2048  # of an operand, in float32 at a time
_ONE_STEP_SHARE = 0.25  # if the operands are the launch's own, their sums round in another order
_LONGEST_BLOCK = 128


@dataclass(frozen=True)
class Product(Casts):
    """`A @ B.T`, with `programs` as its epilogue. With no `layouts` the operands are bfloat16."""

    layouts: str = ""
    form: str | None = None
    suffix: str = ""

    def outputs(self, arguments: Arguments) -> list[Outputs]:
        [program], product = parse_programs(self.programs), _Windows(self, arguments)
        sizes, device = self.known_sizes(arguments), arguments["A"].device
        values = Values(program, arguments, product.shape, sizes, device, product)
        return [Outputs(values, self.suffix, tolerance_for(program, _ONE_STEP_SHARE))]

    def has_work(self, arguments: Arguments) -> bool:
        return bool(arguments["A"].numel() and arguments["B"].numel())

    def made_up(self, arguments: Arguments, made: Samples, draw: samples.Draw) -> Arguments | None:
        operands, loaded = {side: arguments[side] for side in "AB"}, self.loaded(arguments)
        if samples.pool_bytes(operands) + samples.pool_bytes(loaded) > samples.MOST_BYTES:
            return None
        found = made.like(operands, Samples.coarse) | made.like(loaded, draw)
        rows, depth = operands["A"].shape
        if self.form == SUMMED:  # the real ends show what the kernel may assume of them
            ends = arguments["ends"].tolist()
            found["ends"] = made.aligned_ends(len(ends), depth, math.gcd(_LONGEST_BLOCK, *ends))
        elif self.form:
            found["ends"] = made.ends(len(arguments["ends"]), rows)
        windows = _Windows(self, arguments | found)
        for name, operand in (("a_descales", windows.a), ("b_descales", windows.b)):
            if operand.descales is not None:
                found[name] = samples.zeros_like(operand.descales)
                samples.fill(found[name], windows.made_up_descales(operand, made))
        return found


class _Operand(NamedTuple):
    data: Tensor
    descales: Tensor | None
    layout: Layout | None
    has_groups_along: bool  # its contraction, each with descales of its own

    def factored(self, rows: range, depth: range, group: int) -> reference.Factored:
        values = self.data[as_slice(rows), as_slice(depth)].float().contiguous()
        if self.descales is None or self.layout is None:
            return values, None
        if self.layout.has_block_scales:
            (height, width), device = self.layout.block, values.device
            lines = torch.arange(rows.start, rows.stop, device=device)[:, None] // height
            blocks = torch.arange(depth.start, depth.stop, width, device=device)[None] // width
            slots = scale_slots(self.layout, self.data.shape, lines, blocks)
            descales = reference.as_float32(
                self.descales.as_strided([self.descales.numel()], [1])[slots]
            )
            values.unflatten(1, (-1, width)).mul_(descales[:, :, None])
            return values, None
        if self.has_groups_along:
            return values, self.descales[group, as_slice(rows), None]
        return values, self.descales[as_slice(rows)] if self.descales.dim() else self.descales


class _Windows:
    """Gives any window of the product. The matrices of summed groups lie one below the other."""

    def __init__(self, twin: Product, arguments: Arguments) -> None:
        self.form, self.ends = twin.form, arguments.get("ends")
        a, b = parse_layouts(twin.layouts) if twin.layouts else (None, None)
        is_summed = self.form == SUMMED
        self.a = _Operand(arguments["A"], arguments.get("a_descales"), a, is_summed)
        is_along = is_summed or self.form == SIDE_BY_SIDE
        self.b = _Operand(arguments["B"], arguments.get("b_descales"), b, is_along)
        self.count = 1 if self.ends is None else len(self.ends)
        rows, columns = len(self.a.data), len(self.b.data)
        rows *= self.count if self.form == SUMMED else 1
        self.shape = rows, columns // self.count if self.form == STACKED else columns

    def __call__(self, rows: range, columns: range) -> Tensor:
        result = self.a.data.new_zeros(len(rows), len(columns), dtype=torch.float32)
        height, depth = self.a.data.shape
        for group in range(self.count):
            top = group * height if self.form == SUMMED else 0
            own_rows, own_depth = range(top, top + height), range(depth)
            if self.form == SUMMED:
                own_depth = _overlap(own_depth, self._span(group))
            elif self.form:
                own_rows = _overlap(own_rows, self._span(group))
            own_rows = _overlap(own_rows, rows)
            for a_rows in _cut(own_rows, _MOST_ROWS):
                part = result[as_slice(_shifted(a_rows, -rows.start))]
                for step in _cut(own_depth, _DEPTH):
                    part += self._product(_shifted(a_rows, -top), columns, step, group)
        return result

    def made_up_descales(self, operand: _Operand, made: Samples) -> Tensor:
        """Powers of two, which bring the product near to one."""
        real, layout = operand.descales, operand.layout
        assert real is not None and layout
        descales = made.log_uniform(real, 0.25, 2) / self.a.data.shape[1] ** 0.25
        if self.ends is not None and layout.has_one_scale:  # each line repeats its group's
            lines = torch.arange(len(real), dtype=self.ends.dtype, device=real.device)
            if operand is self.b and self.form == STACKED:
                lines //= self.shape[1]
            elif not operand.has_groups_along:
                lines = torch.searchsorted(self.ends, lines, right=True) % len(real)
            descales = descales[lines, :1].expand(real.shape)
        exponents = descales.view(torch.int32) >> 23
        return exponents.byte() if layout.scheme.is_e8m0 else reference.as_float32(exponents)

    @functools.cached_property
    def _edges(self) -> list[int] | None:
        """None while a CUDA graph is captured, which cannot wait. Groups are then masked."""
        assert self.ends is not None
        return None if gpus.is_capturing(self.ends.device) else [0, *self.ends.tolist()]

    def _span(self, group: int) -> range:
        return range(*self._edges[group : group + 2]) if self._edges else range(2**62)

    def _is_in(self, group: int, span: range) -> Tensor:
        assert self.ends is not None
        index = torch.arange(span.start, span.stop, device=self.ends.device)
        return (index >= (self.ends[group - 1] if group else 0)) & (index < self.ends[group])

    def _product(self, rows: range, columns: range, depth: range, group: int) -> Tensor:
        b_rows = _shifted(columns, group * self.shape[1] * (self.form == STACKED))
        b_depth = _shifted(depth, group * self.a.data.shape[1] * (self.form == SIDE_BY_SIDE))
        a, b = self.a.factored(rows, depth, group), self.b.factored(b_rows, b_depth, group)
        if not self.form or self._edges:
            return reference.product(a, b, blas.linear)
        if self.form != SUMMED:
            product = reference.product(a, b, blas.linear)
            return product.where(self._is_in(group, rows)[:, None], 0.0)
        a, b = ((x.where(self._is_in(group, depth), 0.0), descales) for x, descales in (a, b))
        return reference.product(a, b, blas.linear)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _cut(span: range, length: int) -> Iterator[range]:
    return (span[start : start + length] for start in range(0, len(span), length))
