"""What one cast produces: an FP8 matrix whose rows run along the contraction, and its scales."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch

from fp8_compile._torch.nodes import known
from fp8_compile.numerics.formats import FORMATS, Format, format_for
from fp8_compile.numerics.granularities import E4M3, LEVELS, ScaleLevel
from fp8_compile.numerics.recipes import SCALE_BASES, Cast, Recipe

Size = Any  # an int, a torch.SymInt or a sympy expression
_UNSCALED = "unscaled"
SCALE_TILE = 128, 4  # rows and blocks, of swizzled descales
# For scales that are powers of a base, what their binary exponents are multiples of.
EXPONENT_STEPS = {f"pow{base}": base.bit_length() - 1 for base in SCALE_BASES}


def round_up(size: Size, multiple: int) -> Size:
    return size if multiple == 1 else (size + multiple - 1) // multiple * multiple


def round_up_from_one(size: Size, multiple: int) -> Size:
    """`round_up`, with a size of zero taken as one."""
    if isinstance(size, sympy.Expr):
        return round_up(sympy.Max(size, 1), multiple)
    return round_up(size if known(size > 0) else torch.sym_max(size, 1), multiple)


class Groups(NamedTuple):
    """Runs of a matrix's rows, one for each expert, which share no scale.

    Unless they are even, a tensor of `ends` says where each stops. Rows after the last belong to
    none, but have amaxes like one more group.
    """

    number: int
    multiple: int  # of rows, to which each is padded where they lie along the contraction
    is_even: bool

    def __str__(self) -> str:
        return f"{'even' if self.is_even else 'ragged'}:{self.number}x{self.multiple}"

    @staticmethod
    def parse(text: str) -> Groups | None:
        """Those that `text` names, if it names any."""
        found = re.search(r"(even|ragged):(\d+)x(\d+)", text)
        return Groups(int(found[2]), int(found[3]), found[1] == "even") if found else None

    def aligned_rows(self, rows: Size) -> Size:
        """Enough for the padded groups, however the rows are routed. An empty one has rows too."""
        if self.is_even:
            return self.number * round_up_from_one(rows // self.number, self.multiple)
        return round_up(rows, self.multiple) + self.number * self.multiple


def amax_shape(rows: Size, columns: Size, dim: int | None, groups: Groups | None) -> list[Size]:
    """Of a matrix's amaxes along `dim`, or along both. Each group's follow the last group's."""
    if dim == 1 or groups is None:
        return [] if dim is None else [(columns, rows)[dim]]
    return [(groups.number + 1) * (1 if dim is None else columns)]


@dataclass(frozen=True)
class Layout:
    """An element format, levels of scales, any groups, and an arrangement in memory.

    Graphs and checkpoints hold it as text, such as "e4m3fn tensor exact T 1x16".
    """

    format: Format
    granularity: str
    rounding: (
        str  # of the scale: "exact", one of `EXPONENT_STEPS`, "e4m3", or MX's "ceil" or "floor"
    )
    transposed: bool = False
    multiples: tuple[int, int] = (1, 1)  # the result is padded with zeros to these
    swizzled: bool = False  # block scales in cuBLAS's 128x4 tiles
    is_viewed: bool = False  # the GEMM takes a transposed view of it, in place of a copy
    groups: Groups | None = None  # of the source's rows; so transposed, of the contraction
    is_stacked: bool = False  # even groups' transposes lie below each other, not side by side
    stochastic: bool = False  # the rounding of its values
    hadamard: bool = False  # whether they are transformed along the contraction first

    def __str__(self) -> str:
        rows, columns = self.multiples
        orientation = "T" if self.transposed else "N"
        words = [self.format.name, self.granularity, self.rounding, orientation]
        words += [f"{rows}x{columns}", *["swizzled"] * self.swizzled, *["viewed"] * self.is_viewed]
        words += ["stacked"] * self.is_stacked
        words += [*["stochastic"] * self.stochastic, *["hadamard"] * self.hadamard]
        return " ".join([*words, str(self.groups)] if self.groups else words)

    @staticmethod
    def parse(text: str) -> Layout:
        format, granularity, rounding, orientation, multiples, *flags = text.split()
        rows, columns = map(int, multiples.split("x"))
        arrangement = orientation == "T", (rows, columns), "swizzled" in flags, "viewed" in flags
        return Layout(
            FORMATS[format], granularity, rounding, *arrangement, Groups.parse(text),
            "stacked" in flags, "stochastic" in flags, "hadamard" in flags,
        )  # fmt: skip

    @staticmethod
    def of(cast: Cast, recipe: Recipe, flavor: str, transposed: bool = False) -> Layout:
        rounding = f"pow{cast.base}" if cast.power_of_two else "exact"
        if recipe.speculative and cast.is_coarse and cast.format == "e5m2":
            rounding = "pow16"  # it has the range, and gradients jump
        if cast.scheme.is_e8m0:
            rounding = recipe.mx_rounding
        return Layout(
            format_for(cast.format, flavor), cast.granularity,
            "e4m3" if cast.scheme.dtype == E4M3 else rounding, transposed,
            stochastic=cast.stochastic, hadamard=cast.hadamard,
        )  # fmt: skip

    @property
    def levels(self) -> tuple[ScaleLevel, ...]:
        return () if self.granularity == _UNSCALED else LEVELS[self.granularity]

    @property
    def scheme(self) -> ScaleLevel:
        """The finest level."""
        return self.levels[0] if self.levels else ScaleLevel(None, None)

    @property
    def has_one_scale(self) -> bool:
        """For the matrix, or for each of its groups."""
        return self.scheme.across is None

    @property
    def has_block_scales(self) -> bool:
        """Whether it has scales that the cast finds by itself, in each tile."""
        return self.scheme.along is not None

    @property
    def takes_amax(self) -> bool:
        """Whether it has scales that span tiles, so that the cast must be given their amaxes."""
        return any(level.along is None for level in self.levels)

    @property
    def amax_dim(self) -> int | None:
        """The source's dimension along which those are taken. None is both."""
        return None if self.levels[-1].across is None else int(not self.transposed)

    @property
    def amax_text(self) -> str:
        """All that its amaxes depend on, besides their `amax_dim`: see `ops.amax`."""
        rotation = [f"hadamard:{int(not self.transposed)}"] * self.hadamard
        return " ".join([*[str(self.groups)] * bool(self.groups), *rotation])

    @property
    def has_groups_along(self) -> bool:
        """Whether groups divide its contraction, as they do for the gradient of experts."""
        return self.groups is not None and self.transposed and not self.is_stacked

    @property
    def has_tiles_by_group(self) -> bool:
        """Whether each group has swizzled tiles of descales to itself; see `numerics/slots.py`."""
        return self.groups is not None and self.swizzled

    @property
    def is_symmetric(self) -> bool:
        """Whether a matrix and its transpose get the same bytes and scales."""
        level = self.scheme
        return (
            level.across and level.across * level.pooled_rows
        ) == level.along and not self.hadamard

    @property
    def serves_as_mx(self) -> bool:
        """Whether its bytes are MX data too, once each block has a copy of its descale."""
        is_power_of_two = self.rounding != "exact" and not self.has_block_scales
        return is_power_of_two and self.format.name == "e4m3fn"

    @property
    def can_be_gathered(self) -> bool:
        """Packed values are sent row by row, so their blocks must serve both orientations."""
        return self.format.per_byte == 1 or self.is_symmetric

    @property
    def block(self) -> tuple[int, int]:
        assert self.scheme.across and self.scheme.along
        return self.scheme.across, self.scheme.along

    @property
    def descale_dtype(self) -> torch.dtype:
        return self.scheme.dtype

    def shape(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        """The padded shape of the result in elements, for a source of `rows` by `columns`."""
        if self.groups and self.is_stacked:
            height, width = self.ungrouped().shape(rows // self.groups.number, columns)
            return self.groups.number * height, width
        if self.transposed:
            rows, columns = columns, self.groups.aligned_rows(rows) if self.groups else rows
        return round_up(rows, self.multiples[0]), round_up(columns, self.multiples[1])

    def results(self, rows: Size, columns: Size) -> list[tuple[Sequence[Size], torch.dtype]]:
        """The shape and dtype of what a cast gives: the data, and then each level's descales."""
        height, width = self.shape(rows, columns)
        descales = [(self.descale_shape(x, height, width), x.dtype) for x in self.levels]
        return [((height, width // self.format.per_byte), self.format.dtype), *descales]

    def descale_shape(self, level: ScaleLevel, rows: Size, columns: Size) -> list[Size]:
        """For a result of `rows` by `columns`. A group's only scale is repeated for each row."""
        if level.along:
            return [math.prod(self.scale_geometry(rows, columns)[0])]
        if self.groups and level != self.scheme:
            return [self.groups.number]
        if self.groups:
            return [self.groups.number, rows] if self.transposed else [rows, 1]
        return [rows, 1] if level.across else []

    def canonical(self) -> Layout:
        """The one layout for all that differ only in how the same bytes and scales are arranged."""
        transposed = self.transposed and not self.is_symmetric
        arrangement = Layout(self.format, self.granularity, self.rounding, transposed)
        return replace(arrangement, stochastic=self.stochastic, hadamard=self.hadamard)

    def unviewed(self) -> Layout:
        """The same bytes, for a GEMM that takes them as they lie."""
        return replace(self, is_viewed=False)

    def ungrouped(self) -> Layout:
        """For one group, or for a source whose groups have been padded."""
        return replace(self, groups=None, is_stacked=False)

    def as_operand(self) -> Layout:
        """As a GEMM sees it. To that, stacked transposes are a stack like any other."""
        return replace(self, transposed=False, is_stacked=False) if self.is_stacked else self

    def unscaled(self) -> Layout:
        """For a source of this FP8 dtype, not uint8: its bytes are only transposed and padded."""
        return replace(self, granularity=_UNSCALED, rounding="exact", swizzled=False)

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
        if self.groups and self.swizzled:
            tiles = self.groups._replace(multiple=SCALE_TILE[0])
            across = (
                round_up(rows, tiles.multiple)
                if self.has_groups_along
                else tiles.aligned_rows(rows)
            )
            along = round_up(along, SCALE_TILE[1])
        return [across, along], [1, across] if self.scheme.has_rows_adjacent else [along, 1]


def hadamard_dim(amax_text: str) -> int | None:
    """The source's dimension along which a `Layout.amax_text` has it transformed, if any."""
    found = re.search(r"hadamard:(\d)", amax_text)
    return int(found[1]) if found else None


def parse_layouts(text: str) -> list[Layout]:
    return [Layout.parse(part) for part in text.split(",")]


def join_layouts(layouts: Sequence[Layout]) -> str:
    return ", ".join(map(str, layouts))
