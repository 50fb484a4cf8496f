"""What one cast produces: an FP8 matrix whose rows run along the contraction, and its scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from fp8_compile._torch.nodes import known
from fp8_compile.numerics.formats import FORMATS, Format, format_for
from fp8_compile.numerics.granularities import SCALE_SCHEMES, ScaleScheme
from fp8_compile.numerics.recipes import Cast, Recipe

Size = Any  # an int, a torch.SymInt or a sympy expression


def round_up(size: Size, multiple: int) -> Size:
    return size if multiple == 1 else (size + multiple - 1) // multiple * multiple


def round_up_from_one(size: Size, multiple: int) -> Size:
    """`round_up`, with a size of zero taken as one."""
    if isinstance(size, sympy.Expr):
        return round_up(sympy.Max(size, 1), multiple)
    return round_up(size if known(size > 0) else torch.sym_max(size, 1), multiple)


@dataclass(frozen=True)
class Layout:
    """An element format, a scale scheme and an arrangement in memory.

    Graphs and checkpoints hold it as text, such as "e4m3fn tensor exact T 1x16".
    """

    format: Format
    granularity: str
    rounding: str  # of the scale: "exact", "pow2", "pow16", or for MX "ceil" or "floor"
    transposed: bool = False
    multiples: tuple[int, int] = (1, 1)  # the result is padded with zeros to these
    swizzled: bool = False  # MX scales in cuBLAS's 128x4 tiles
    is_viewed: bool = False  # the GEMM takes a transposed view of it, in place of a copy

    def __str__(self) -> str:
        rows, columns = self.multiples
        orientation = "T" if self.transposed else "N"
        text = f"{self.format.name} {self.granularity} {self.rounding} {orientation}"
        return f"{text} {rows}x{columns}" + self.flags

    @property
    def flags(self) -> str:
        return " swizzled" * self.swizzled + " viewed" * self.is_viewed

    @staticmethod
    def parse(text: str) -> Layout:
        format, granularity, rounding, orientation, multiples, *flags = text.split()
        rows, columns = map(int, multiples.split("x"))
        transposed = orientation == "T"
        arrangement = transposed, (rows, columns), "swizzled" in flags, "viewed" in flags
        return Layout(FORMATS[format], granularity, rounding, *arrangement)

    @staticmethod
    def of(cast: Cast, recipe: Recipe, flavor: str, transposed: bool = False) -> Layout:
        rounding = "pow2" if cast.power_of_two else "exact"
        if recipe.speculative and cast.format == "e5m2":  # it has the range, and gradients jump
            rounding = "pow16"
        if cast.scheme.is_e8m0:
            rounding = recipe.mx_rounding
        return Layout(format_for(cast.format, flavor), cast.granularity, rounding, transposed)

    @property
    def scheme(self) -> ScaleScheme:
        return SCALE_SCHEMES[self.granularity]

    @property
    def has_one_scale(self) -> bool:
        return self.scheme.across is None

    @property
    def has_block_scales(self) -> bool:
        """Whether the cast finds the scales itself. A tensor's or a row's need an amax first."""
        return self.scheme.along is not None

    @property
    def is_symmetric(self) -> bool:
        """Whether a matrix and its transpose get the same bytes and scales."""
        return self.scheme.across == self.scheme.along

    @property
    def block(self) -> tuple[int, int]:
        assert self.scheme.across and self.scheme.along
        return self.scheme.across, self.scheme.along

    @property
    def descale_dtype(self) -> torch.dtype:
        # E8M0 is held as uint8, which every version of Inductor and Triton can store.
        return torch.uint8 if self.scheme.is_e8m0 else torch.float32

    def shape(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        """The padded shape of the result, for a source of `rows` by `columns`."""
        if self.transposed:
            rows, columns = columns, rows
        return round_up(rows, self.multiples[0]), round_up(columns, self.multiples[1])

    def results(self, rows: Size, columns: Size) -> list[tuple[Sequence[Size], torch.dtype]]:
        """The shape and dtype of what a cast gives: the data, and then any block descales."""
        data = self.shape(rows, columns), self.format.dtype
        if not self.has_block_scales:
            return [data]
        return [data, ([self.scale_count(*data[0])], self.descale_dtype)]

    def canonical(self) -> Layout:
        """The one layout for all that differ only in how the same bytes and scales are arranged."""
        transposed = self.transposed and not self.is_symmetric
        return Layout(self.format, self.granularity, self.rounding, transposed)

    def unviewed(self) -> Layout:
        """The same bytes, for a GEMM that takes them as they lie."""
        return replace(self, is_viewed=False)

    def padded_to_blocks(self) -> Layout:
        return replace(self, multiples=(1, self.scheme.along or 1))

    def without_idle_padding(
        self, source_shape: Sequence[Size], divides: Callable[[Size, int], bool]
    ) -> Layout:
        """The same layout, spelled alike for all the GEMMs whose needs the source already meets."""
        sizes = source_shape[::-1] if self.transposed else source_shape
        rows, columns = (
            1 if divides(size, multiple) else multiple
            for size, multiple in zip(sizes, self.multiples, strict=True)
        )
        return replace(self, multiples=(rows, columns))

    def scale_geometry(self, rows: Size, columns: Size) -> tuple[list[Size], list[Size]]:
        """Shape and strides of the block scales of a result of `rows` by `columns`.

        Graphs hold them flat: a symbolic dimension that could be 1 would cost a recompile.
        """
        across, along = round_up(rows, self.block[0]) // self.block[0], columns // self.block[1]
        return [across, along], [1, across] if self.scheme.has_rows_adjacent else [along, 1]

    def scale_count(self, rows: Size, columns: Size) -> Size:
        (across, along), _ = self.scale_geometry(rows, columns)
        return across * along


def parse_layouts(text: str) -> list[Layout]:
    return [Layout.parse(part) for part in text.split(",")]


def join_layouts(layouts: list[Layout]) -> str:
    return ", ".join(map(str, layouts))
