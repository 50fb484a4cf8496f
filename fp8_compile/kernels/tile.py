"""Rendering a tile program as Triton, for the kernel that holds the tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8_compile.kernels.program import Load, Matrix, Program, RowSum, Step
from fp8_compile.kernels.template import Sizes, template
from fp8_compile.numerics.layouts import Size


class Strided(NamedTuple):
    shape: Sequence[Size]
    strides: Sequence[Size]
    dtype: torch.dtype


@dataclass(frozen=True)
class Tile:
    """What a program's steps may know of the kernel around them.

    That kernel takes input i as `X{i}` and each output as its name and the `suffix`. It defines
    `TILE_ROWS`, `TILE_COLUMNS`, and the tile's `first_row` and `first_column`.
    """

    shape: tuple[Size, Size]  # of the matrix
    inputs: Sequence[Strided]
    sizes: Sizes
    suffix: str = ""
    is_ragged: bool = True  # whether a tile can reach beyond the matrix
    reloads: bool = False  # compute each `Matrix` from fresh loads, to hold fewer registers
    architecture: int | str = ""  # such as 89 or "gfx942"; unless it is NVIDIA's, casts clamp
    widens_by_shift: bool = False  # bfloat16 loads: fewer instructions, but more registers
    recasts: bool = False  # in the second launch, which has worked out each guessed scale
    last_row: str | None = None  # a variable, if the rows end at run time

    def size(self, name: str, size: Size) -> int | str:
        """`size` in the kernel's source: a literal, or if it is symbolic an argument's name."""
        return self.sizes.spell(name + self.suffix, size)

    def count(self, axis: str) -> int | str:
        """How many of "row" or "column" the matrix has."""
        if axis == "row" and self.last_row:
            return self.last_row
        return self.size(f"{axis}s", self.shape[axis == "column"])

    def strides(self, input: int) -> list[int | str]:
        """Between its rows and between its columns; zero where it is broadcast."""
        dims = zip(("row", "column"), *self.inputs[input][:2], strict=True)
        return [0 if n == 1 else self.sizes.spell(f"{a}_stride_{input}", s) for a, n, s in dims]

    def render(self, program: Program) -> str:
        """The Triton statements that run `program` on one tile, after its steps as comments."""
        macros, values = template("steps").module, list[str]()
        listing, row_sums, body = [f"# {step}" for step in program.steps], [], list[str]()
        loads = {step.name: step for step in program.all(Load)}

        def code(macro: str, step: Step | None, *more: object) -> str:
            return str(getattr(macros, macro)(step, self, *more)).strip()

        for step in program.steps:
            if isinstance(step, RowSum):  # a loop of its own, which computes its terms again
                row_sums.append(code("RowSum", step, "\n".join(values)))
            elif isinstance(step, Matrix):
                body += values if self.reloads and step is not program.all(Matrix)[0] else []
                body.append(code("Matrix", step, loads.get(step.value)))
            else:
                body.append(code(type(step).__name__, step))
                values += [] if step.outputs(*self.shape) else body[-1:]
        lines = [*listing, code("rows", None), *row_sums, code("columns", None), *body]
        return "\n".join(filter(None, lines))
