"""What a step may know of its tile, and of the kernel around it, when it writes its Triton."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp8_compile.kernels.indices import Index
from fp8_compile.kernels.template import Sizes
from fp8_compile.numerics.layouts import Groups, Layout, Size


class Strided(NamedTuple):
    shape: Sequence[Size]
    strides: Sequence[Size]
    dtype: torch.dtype


class Axis(NamedTuple):
    """One side of a tile. The kernel has a vector of its indices, and the first of them."""

    name: str  # of the vector
    dim: int
    end: int | str  # of the matrix, or of the tile's group
    start: int | str = 0

    @property
    def first(self) -> str:
        return f"first_{self.name}"

    @property
    def side(self) -> str:
        return ("TILE_ROWS", "TILE_COLUMNS")[self.dim]

    @property
    def definition(self) -> str:
        return f"{self.name} = {self.first} + tl.arange(0, {self.side})"

    @property
    def is_inside(self) -> str:
        return f"{self.name} < {self.end}"

    def spread(self, vector: str = "") -> str:
        """A `vector` along this axis, or its own, to be broadcast over the tile."""
        return (vector or self.name) + ("[:, None]", "[None, :]")[self.dim]


class Tile(NamedTuple):
    """A tile's coordinates in a matrix of `shape`."""

    shape: tuple[Size, Size]
    rows: Axis
    columns: Axis
    is_ragged: bool  # whether it can reach beyond the matrix, and so has the mask `inside`
    groups: Groups | None = None  # if it lies within one, the kernel has its number in `group`

    @property
    def mask(self) -> str:
        """The last argument of a load or a store of the whole tile."""
        return ", mask=inside" * self.is_ragged

    @property
    def own_group(self) -> str:
        """Its group's number, as a vector of one. A matrix without groups is the first."""
        return "(group + tl.arange(0, 1))" if self.groups else "tl.arange(0, 1)"

    def positions(self) -> list[str]:
        axes = self.rows, self.columns
        inside = " & ".join(f"({x.spread()} < {x.end})" for x in axes)
        return [x.definition for x in axes] + [f"inside = {inside}"] * self.is_ragged

    def in_group(self, groups: Groups, is_ragged: bool = True) -> "Tile":
        """For a kernel that defines `group`, and that group's `last_row`."""
        return Tile(self.shape, self.rows._replace(end="last_row"), self.columns, is_ragged, groups)

    def whole(self, value: str) -> str:
        """`value` over all of the tile, and zero beyond the matrix."""
        if self.is_ragged:
            return f"tl.where(inside, {value}, 0.0)"
        return f"tl.broadcast_to({value}, (TILE_ROWS, TILE_COLUMNS))"


POSITIONS = Axis("position", 0, "last_position", "group_position")  # in the padded groups


class Style(NamedTuple):
    """How a kernel wants its steps written. None of it changes a result."""

    reloads: bool = False  # compute each `Matrix` from fresh loads, to hold fewer registers
    widens_by_shift: bool = False  # bfloat16 loads: fewer instructions, but more registers
    strip: int = 0  # if tiles are whole rows, how many rows a program takes, tile by tile
    by_tma: tuple[str, ...] = ()  # the outputs for which the kernel has a descriptor


@dataclass(frozen=True)
class Scope:
    """The kernel takes input i as `X{i}`, and each output as its name and the `suffix`."""

    tile: Tile
    inputs: Sequence[Strided]
    sizes: Sizes
    suffix: str = ""
    architecture: int | str = ""  # such as 89 or "gfx942"
    style: Style = field(default_factory=Style)
    recasts: bool = False  # in the second launch, which has the amaxes that the first guessed
    steps: Mapping[str, Any] = field(default_factory=dict)  # by name

    @staticmethod
    def of(
        shape: tuple[Size, Size],
        inputs: Sequence[Strided],
        sizes: Sizes,
        suffix: str,
        is_ragged: bool,
    ) -> "Scope":
        rows, columns = (
            Axis(name, dim, sizes.spell(f"{name}s{suffix}", shape[dim]))
            for dim, name in enumerate(("row", "column"))
        )
        return Scope(Tile(shape, rows, columns, is_ragged), inputs, sizes, suffix)

    def size(self, name: str, size: Size) -> int | str:
        """`size` in the kernel's source: a literal, or if it is symbolic an argument's name."""
        return self.sizes.spell(name + self.suffix, size)

    def symbol(self, size: Size) -> int | str:
        """The same, for a size that has no name but its own text."""
        signs = {"*": "times", "+": "plus", "-": "minus", "/": "over", "(": "open", ")": "close"}
        words = (signs.get(part, part) for part in re.findall(r"\w+|\S", str(size)))
        return self.sizes.spell("_".join(["size", *words]), size)

    def index(self, index: Index, is_spread: bool = True) -> str:
        def axis(name: str) -> str:
            own = self.tile.columns if name == "column" else self.tile.rows
            return own.spread(name) if is_spread else name

        return f"({index.spelled(axis, self.symbol)})"

    def within(self, index: Index, size: Size) -> str:
        at = self.index(index) if index.axes else f"(row[:, None] * 0 + {self.index(index)})"
        return f"({at} >= 0) & ({at} < {self.symbol(size)})"

    def axes_of(self, name: str, layout: Layout) -> tuple[Axis, Axis, int | str]:
        """Those of the rows and of the contraction of an FP8 copy, to its padding; and its width.

        A group's tiles write no further than its own rows.
        """
        height, width = layout.shape(*self.tile.shape)
        height, width = self.size(f"rows_{name}", height), self.size(f"columns_{name}", width)
        rows, columns, has_groups = self.tile.rows, self.tile.columns, bool(self.tile.groups)
        if layout.is_stacked:
            height = self.size(f"lines_{name}", layout.ungrouped().shape(*self.tile.shape)[0])
        if layout.transposed:
            along = POSITIONS if has_groups else rows._replace(end=width)
            return columns._replace(end=height), along, width
        return rows if has_groups else rows._replace(end=height), columns._replace(end=width), width
