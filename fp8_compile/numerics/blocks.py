"""Where the scale blocks of a matrix lie, and arithmetic block by block. Sizes may be symbolic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile._torch.wrapper import is_traced
from fp8_compile.numerics.layouts import Layout, Size, round_up


@dataclass(frozen=True)
class Blocks:
    """Blocks of `height` by `width`, on rows that start at `first_row` of the whole matrix.

    None is the whole extent. A grid is a matrix with one entry for each block. A stack of matrices
    has a stack of grids.
    """

    height: int | None
    width: int | None
    first_row: int = 0

    @staticmethod
    def of(layout: Layout, first_row: int = 0) -> "Blocks":
        """The blocks of `layout`, as they lie in the matrix that is cast."""
        sides = layout.scheme.across, layout.scheme.along
        return Blocks(sides[layout.transposed], sides[not layout.transposed], first_row)

    @staticmethod
    def of_levels(layout: Layout, first_row: int = 0) -> list["Blocks"]:
        """For each level of `layout`, the blocks that each keep a descale."""
        sides = [(level.across, level.along) for level in layout.levels]
        return [Blocks(x[layout.transposed], x[not layout.transposed], first_row) for x in sides]

    @staticmethod
    def sharing(layout: Layout, first_row: int = 0) -> list["Blocks"]:
        """The same for the blocks that share an amax, which are taller where rows are pooled."""
        sides = [(x.across and x.across * x.pooled_rows, x.along) for x in layout.levels]
        return [Blocks(x[layout.transposed], x[not layout.transposed], first_row) for x in sides]

    @property
    def rows_above(self) -> int:
        """How many rows of the first block come before these."""
        return self.first_row % self.height if self.height else 0

    def is_cut_every(self, rows: int) -> bool:
        """Whether dealing the matrix out in runs of `rows` divides a block."""
        return self.height is None or rows % self.height != 0

    def side(self, dim: int, ndim: int) -> int | None:
        """A block's extent along that dimension of a matrix or a stack."""
        return (1, self.height, self.width)[dim - ndim]

    def grid(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        """How many blocks these rows touch, down and across."""
        return blocks_in(self.rows_above + rows, self.height), blocks_in(columns, self.width)

    def grid_of(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """The same for a matrix or a stack of this `shape`."""
        return *shape[:-2], *self.grid(*shape[-2:])

    def split(self, x: Tensor) -> Tensor:
        """`x` padded with zeros to whole blocks, as [down, height, across, width]."""
        (*stack, rows, columns), (down, across) = x.shape, self.grid(*x.shape[-2:])
        height, width, above = self.height or rows, self.width or columns, self.rows_above
        padding = (0, across * width - columns, above, down * height - rows - above)
        is_whole = all(known(size == 0) for size in padding)
        return (x if is_whole else F.pad(x, padding)).reshape(*stack, down, height, across, width)

    def join(self, split: Tensor, like: Tensor) -> Tensor:
        """The inverse of `split(like)`."""
        matrix = split.flatten(-2).flatten(-3, -2)
        return matrix.narrow(-2, self.rows_above, like.shape[-2]).narrow(-1, 0, like.shape[-1])

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """`x` times a grid of float32 `factors`."""
        return self.join(self.split(x) * factors[..., None, :, None], x)

    def within(self, whole: Tensor, rows: int) -> Tensor:
        """The part of the whole matrix's grid that these rows touch."""
        first = self.first_row // self.height if self.height else 0
        return whole[first : first + self.grid(rows, 1)[0]]

    def spread(self, grid: Tensor, rows: int) -> Tensor:
        """A line of `grid` for each row."""
        if self.height is None:
            return grid.expand(*grid.shape[:-2], rows, -1)
        lines = grid if self.height == 1 else grid.repeat_interleave(self.height, -2)
        return lines.narrow(-2, self.rows_above, rows)


def largest(split: Tensor) -> Tensor:
    """The grid of each block's largest magnitude."""
    if is_traced(split):
        return split.abs().amax(dim=(-3, -1))
    if not split.numel():
        return split.new_zeros(*split.shape[:-3], split.shape[-2])
    # The norm spares a copy, but is slow on a CPU. Either can give a NaN a sign.
    if split.is_cpu:
        return split.abs().amax(dim=(-3, -1)).abs()
    return torch.linalg.vector_norm(split, math.inf, dim=(-3, -1)).abs()


def blocks_in(size: Size, side: int | None) -> Size:
    return 1 if side is None else round_up(size, side) // side
