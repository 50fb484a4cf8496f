"""Block-by-block arithmetic on some rows of a matrix, in as few eager operators as it takes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics import reference
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import SCALE_BLOCKS


@dataclass(frozen=True)
class Tiling:
    """How the scale blocks of `layout` fall on rows that start at `first_row` of the matrix."""

    layout: Layout
    first_row: int = 0

    @property
    def block(self) -> tuple[int | None, int | None]:
        across, along = SCALE_BLOCKS[self.layout.granularity]
        return (along, across) if self.layout.transposed else (across, along)

    @property
    def first_block(self) -> int:
        return self.first_row // self.block[0] if self.block[0] else 0

    @property
    def rows_above(self) -> int:
        """Rows of the first block that come before these."""
        return self.first_row % self.block[0] if self.block[0] else 0

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many blocks these rows touch, down and across."""
        height, width = self.block
        down = math.ceil((self.rows_above + rows) / height) if height else 1
        return down, math.ceil(columns / width) if width else 1

    def _tiles(self, x: Tensor) -> Tensor:
        (rows, columns), (down, across) = x.shape, self.grid(*x.shape)
        height, width = self.block[0] or rows, self.block[1] or columns
        above = self.rows_above
        padding = (0, across * width - columns, above, down * height - rows - above)
        return (F.pad(x, padding) if any(padding) else x).reshape(down, height, across, width)

    def amaxes(self, x: Tensor, *dtypes: torch.dtype) -> Tensor:
        """Each block's `stored_amaxes`, of `x` as rounded to `dtypes` in turn."""
        if x.numel():
            largest = torch.linalg.vector_norm(self._tiles(x), math.inf, dim=(1, 3))
        else:
            largest = x.new_zeros(self.grid(*x.shape))
        for dtype in (*dtypes, torch.float32):
            largest = largest.to(dtype)
        return reference.stored_amaxes(largest.abs(), self.layout)  # `abs` for the sign of a NaN

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """`x` times the float32 factor of each block."""
        product = (self._tiles(x) * factors[:, None, :, None]).flatten(2).flatten(0, 1)
        return product.narrow(0, self.rows_above, x.shape[0]).narrow(1, 0, x.shape[1])

    def cast(self, x: Tensor, amaxes: Tensor, margin: int = 0) -> Tensor:
        scaled = self.multiply(x, reference.factors(amaxes, self.layout, margin))
        return reference.convert(scaled, self.layout.format).contiguous()

    def within(self, whole: Tensor, rows: int) -> Tensor:
        """The part of the whole matrix's grid that these rows touch."""
        return whole[self.first_block : self.first_block + self.grid(rows, 1)[0]]

    def spread(self, grid: Tensor, rows: int) -> Tensor:
        """A line of `grid` for each row."""
        if self.block[0] is None:
            return grid.expand(rows, -1)
        return grid.repeat_interleave(self.block[0], 0).narrow(0, self.rows_above, rows)
