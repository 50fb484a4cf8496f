"""The twin of a GEMM, dense or over groups, with its epilogue."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import gpus
from fp8_compile.kernels.gemm import Factor, Gemm
from fp8_compile.kernels.program import Program, parse_programs
from fp8_compile.kernels.windows import Launch, as_slice
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import decode
from fp8_compile.numerics.granularities import E4M3
from fp8_compile.numerics.layouts import Layout, parse_layouts
from fp8_compile.numerics.products import Factored, product
from fp8_compile.numerics.slots import scale_slots
from fp8_compile.verify import samples
from fp8_compile.verify.samples import Samples
from fp8_compile.verify.twins.base import Arguments
from fp8_compile.verify.twins.casts import Casts, tolerance_for

_DEPTH, _MOST_ROWS = 2048, 2048  # of an operand, in float32 at a time
_ONE_STEP_SHARE = 0.25  # if the operands are the launch's own, their sums round in another order
_LONGEST_BLOCK = 128


@dataclass(frozen=True)
class Product(Casts):
    """`A @ B.T`, with `programs` as its epilogue."""

    layouts: str = ""
    suffix: str = ""

    def launches(self, arguments: Arguments) -> list[tuple[Program, Launch]]:
        [program], windows = parse_programs(self.programs), _Windows(self, arguments)
        known = arguments, windows.gemm.shape, self.known_sizes(arguments), arguments["A"].device
        tolerance = tolerance_for(program, _ONE_STEP_SHARE)
        return [(program, Launch(program.steps, *known, self.suffix, tolerance, windows))]

    def has_work(self, arguments: Arguments) -> bool:
        return bool(arguments["A"].numel() and arguments["B"].numel())

    def made_up(self, arguments: Arguments, made: Samples, draw: samples.Draw) -> Arguments | None:
        operands, loaded = {side: arguments[side] for side in "AB"}, self.loaded(arguments)
        if samples.pool_bytes(operands) + samples.pool_bytes(loaded) > samples.MOST_BYTES:
            return None
        is_packed = operands["A"].dtype == torch.uint8
        found = made.like(operands, Samples.bytes if is_packed else Samples.coarse) | made.like(
            loaded, draw
        )
        (rows, depth), left = operands["A"].shape, parse_layouts(self.layouts)[0]
        if left.has_groups_along:  # the real ends show what the kernel may assume of them
            ends = arguments["ends"].tolist()
            multiple = math.lcm(math.gcd(_LONGEST_BLOCK, *ends), left.scheme.along or 1)
            found["ends"] = made.aligned_ends(len(ends), depth * left.format.per_byte, multiple)
        elif left.groups:
            found["ends"] = made.ends(len(arguments["ends"]), rows)
        windows = _Windows(self, arguments | found)
        for name, operand in (("a_descales", windows.a), ("b_descales", windows.b)):
            if operand.descales is not None:
                found[name] = samples.zeros_like(operand.descales)
                samples.fill(found[name], windows.made_up_descales(operand, made))
        for name in (name for name in arguments if name.endswith("_outer")):
            found[name] = made.log_uniform(arguments[name], 0.25, 2)
        return found


class _Operand(NamedTuple):
    data: Tensor
    descales: Tensor | None
    layout: Layout
    ends: Tensor | None
    outer: Tensor | None  # its descale of the second level

    @property
    def shape(self) -> tuple[int, int]:
        """In elements."""
        return len(self.data), self.data.shape[1] * self.layout.format.per_byte

    def factored(self, rows: range, depth: range, group: int) -> Factored:
        count = self.layout.format.per_byte
        values = self.data[as_slice(rows), depth.start // count : depth.stop // count]
        if count > 1:
            values = torch.mul(*decode(values, self.layout.format))
        values = values.float().contiguous()
        if self.descales is None:
            return Factored(values, None)
        if self.layout.has_block_scales:
            (height, width), device = self.layout.block, values.device
            lines = torch.arange(rows.start, rows.stop, device=device)[:, None] // height
            blocks = torch.arange(depth.start, depth.stop, width, device=device)[None] // width
            slots = scale_slots(self.layout, self.shape, lines, blocks, self.ends)
            descales = self.descales.as_strided([self.descales.numel()], [1])[slots]
            values.unflatten(1, (-1, width)).mul_(reference.as_float32(descales)[:, :, None])
            return Factored(values, None if self.outer is None else self.outer.view(-1)[group])
        if self.layout.has_groups_along:
            return Factored(values, self.descales[group, as_slice(rows), None])
        return Factored(
            values, self.descales[as_slice(rows)] if self.descales.dim() else self.descales
        )


class _Windows:
    """Gives any window of the product, in the `Gemm`'s shape."""

    def __init__(self, twin: Product, arguments: Arguments) -> None:
        left, right = parse_layouts(twin.layouts)
        self.ends = arguments.get("ends")
        self.a, self.b = (
            _Operand(
                arguments[x.upper()],
                arguments.get(f"{x}_descales"),
                own,
                self.ends,
                arguments.get(f"{x}_outer"),
            )
            for x, own in (("a", left), ("b", right))
        )
        self.gemm = Gemm(Factor(self.a.data.shape, left), Factor(self.b.data.shape, right))

    def __call__(self, rows: range, columns: range) -> Tensor:
        result = self.a.data.new_zeros(len(rows), len(columns), dtype=torch.float32)
        gemm, (height, depth) = self.gemm, self.a.shape
        for group in range(gemm.count):
            top, span = group * height * gemm.is_ragged_k, self._span(group)
            own_rows = _overlap(span if gemm.is_ragged_m else range(top, top + height), rows)
            own_depth = _overlap(range(depth), span) if gemm.is_ragged_k else range(depth)
            for a_rows in _cut(own_rows, _MOST_ROWS):
                part = result[as_slice(_shifted(a_rows, -rows.start))]
                for step in _cut(own_depth, _DEPTH):
                    part += self._product(_shifted(a_rows, -top), columns, step, group)
        return result

    def made_up_descales(self, operand: _Operand, made: Samples) -> Tensor:
        """Powers of two, which bring the product near to one."""
        real, layout = operand.descales, operand.layout
        assert real is not None
        descales = made.log_uniform(real, 0.25, 2) / self.a.data.shape[1] ** 0.25
        if self.ends is not None and layout.has_one_scale:  # each line repeats its group's
            lines = torch.arange(len(real), dtype=self.ends.dtype, device=real.device)
            if operand is self.b and self.gemm.is_stacked:
                lines //= self.gemm.shape[1]
            elif not layout.has_groups_along:
                lines = torch.searchsorted(self.ends, lines, right=True) % len(real)
            descales = descales[lines, :1].expand(real.shape)
        exponents = descales.view(torch.int32) >> 23
        if layout.descale_dtype == E4M3:
            return (exponents - 120 << 3).to(E4M3)
        return exponents.byte() if layout.scheme.is_e8m0 else reference.as_float32(exponents)

    @functools.cached_property
    def _edges(self) -> list[int] | None:
        """None while a CUDA graph is captured, which cannot wait. Groups are then masked."""
        if self.ends is None:
            return [0, 0]
        return None if gpus.is_capturing(self.ends.device) else [0, *self.ends.tolist()]

    def _span(self, group: int) -> range:
        return range(*self._edges[group : group + 2]) if self._edges else range(2**62)

    def _is_in(self, group: int, span: range) -> Tensor:
        assert self.ends is not None
        index = torch.arange(span.start, span.stop, device=self.ends.device)
        return (index >= (self.ends[group - 1] if group else 0)) & (index < self.ends[group])

    def _product(self, rows: range, columns: range, depth: range, group: int) -> Tensor:
        gemm, is_beside = self.gemm, self.gemm.is_ragged_m and not self.gemm.is_stacked
        b_rows = _shifted(columns, group * gemm.shape[1] * gemm.is_stacked)
        b_depth = _shifted(depth, group * self.a.shape[1] * is_beside)
        a, b = self.a.factored(rows, depth, group), self.b.factored(b_rows, b_depth, group)
        if self._edges:
            return product(a, b)
        if gemm.is_ragged_m:
            return product(a, b).where(self._is_in(group, rows)[:, None], 0.0)
        a, b = (Factored(x.where(self._is_in(group, depth), 0.0), own) for x, own in (a, b))
        return product(a, b)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _cut(span: range, length: int) -> Iterator[range]:
    return (span[start : start + length] for start in range(0, len(span), length))
