"""Rendering a tile program as Triton, for the kernel that holds the tile."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8_compile.kernels.program import Bands, GuessScale, Load, Matrix, Program, Step
from fp8_compile.kernels.template import Sizes, template
from fp8_compile.numerics.groups import Grouping
from fp8_compile.numerics.layouts import Layout, Size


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
    strip: int = 0  # if tiles are whole rows, how many rows a program takes, tile by tile
    last_row: str | None = None  # a variable, if the rows end at run time
    grouping: Grouping | None = None  # if the program has `Bands`
    by_tma: tuple[str, ...] = ()  # the outputs for which the kernel has a descriptor

    def size(self, name: str, size: Size) -> int | str:
        """`size` in the kernel's source: a literal, or if it is symbolic an argument's name."""
        return self.sizes.spell(name + self.suffix, size)

    def count(self, axis: str) -> int | str:
        """How many of "row" or "column" the matrix has."""
        if axis == "row" and self.last_row:
            return self.last_row
        return self.size(f"{axis}s", self.shape[axis == "column"])

    def shape_in(self, layout: Layout) -> tuple[Size, Size]:
        """Of the matrix's FP8 copy."""
        rows, columns = self.shape
        if self.grouping and layout.transposed:
            rows = self.grouping.aligned_rows(rows)
        return layout.shape(rows, columns)

    def strides(self, input: int) -> list[int | str]:
        """Between its rows and between its columns; zero where it is broadcast."""
        dims = zip(("row", "column"), *self.inputs[input][:2], strict=True)
        return [0 if n == 1 else self.sizes.spell(f"{a}_stride_{input}", s) for a, n, s in dims]

    def index(self, text: str) -> str:
        """An index of a `Load` or a `Within`, as Triton."""

        def spelled(size: re.Match[str]) -> str:
            return str(self.sizes.spell("size_" + "_".join(_words(size[1])), size[1]))

        text = re.sub(
            r"\b(row|lookup)\b", r"\1[:, None]", re.sub(r"\bcolumn\b", "column[None, :]", text)
        )
        return f"({re.sub(r'[{](.*?)[}]', spelled, text)})"

    def within(self, at: str, size: str) -> str:
        index = self.index(at if "row" in at or "column" in at else f"row * 0 + {at}")
        return f"({index} >= 0) & ({index} < {self.index(size)})"

    def load_by_index(self, load: Load) -> str:
        assert load.at is not None
        dims = enumerate(zip(load.at, self.inputs[load.input].strides, strict=True))
        terms = [
            f"{self.index(at)} * {self.sizes.spell(f'stride_{load.input}_{dim}', stride)}"
            for dim, (at, stride) in dims
            if at != "0"
        ]
        if not load.guards and not any("column" in at for at in load.at):
            # As a column, each thread would load its value once for every element that it holds.
            offsets = " + ".join([*terms, "row * 0"]).replace("[:, None]", "")
            mask = f"row < {self.count('row')}"
            return f"tl.load(X{load.input} + ({offsets}), mask={mask}, other=0.0)[:, None]"
        masks = ["inside"] * self.is_ragged + [self.within(*guard) for guard in load.guards]
        offsets = " + ".join([*terms, "tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)"])
        mask = f", mask={' & '.join(masks)}, other=0.0" if masks else ""
        return f"tl.load(X{load.input} + ({offsets}){mask})"

    def read_caches(self, program: Program) -> str:
        """The statements that settle `program`'s cached guesses, to come before its first tile.

        With `Bands` each group has its own, and `render` includes them.
        """
        macros: Any = template("steps").module
        cached = [x for x in program.all(GuessScale) if x.cache is not None and not self.recasts]
        return "".join(macros.read_cache(step, self).strip() + "\n" for step in cached)

    def render(self, program: Program) -> str:
        """The Triton statements that run `program` on one tile, after its steps as comments."""
        macros, values = template("steps").module, list[str]()
        listing, body = [f"# {step}" for step in program.steps], list[str]()
        loads = {step.name: step for step in program.all(Load) if step.at is None}

        def code(macro: str, step: Step | None, *more: object) -> str:
            return str(getattr(macros, macro)(step, self, *more)).strip()

        start = [code("bands", bands) for bands in program.all(Bands)]
        for step in program.steps[len(start) :]:
            if isinstance(step, Matrix):
                body += values if self.reloads and step is not program.all(Matrix)[0] else []
                body.append(code("Matrix", step, loads.get(step.value)))
            else:
                body.append(code(type(step).__name__, step))
                values += [] if step.outputs(*self.shape) else body[-1:]
        work = "\n".join(filter(None, [code("positions", None), *body]))
        if self.grouping and not self.recasts:
            work = self.read_caches(program) + work
        elif self.grouping:
            start += ["misses = 0", *(code("check", step) for step in program.all(GuessScale))]
            work = "if misses > 0:\n" + textwrap.indent(work, "    ")
        return "\n".join([*listing, *start, work])


def _words(size: str) -> list[str]:
    """A symbolic size, in what a name can hold."""
    signs = {"*": "times", "+": "plus", "-": "minus", "/": "over", "(": "open", ")": "close"}
    return [signs.get(part, part) for part in re.findall(r"\w+|\S", size)]
