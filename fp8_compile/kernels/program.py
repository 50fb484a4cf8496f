"""The tile program: what a kernel does with each tile of a matrix, as a list of typed steps.

The cast kernel runs a program on the tiles that it loads. A GEMM runs one, its epilogue, on each
tile of its `PRODUCT`. A string names an earlier step, and an integer is the position of one of the
kernel's inputs. Values are float32. A symbolic size is text, such as "2*s0". Graphs and the
output code hold a program as text:

    x0 = Load(input=0)
    v0 = Pointwise(operator='sigmoid', operands=('x0',))
    m0 = Matrix(value='v0', dtype='bfloat16')
    amax_0_0 = Amax(matrix='m0')
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch

from fp8_compile.numerics.groups import Grouping
from fp8_compile.numerics.layouts import Layout, Size, round_up

PRODUCT = "product"
SUMMED_ROWS = 64  # for each partial column sum, unless tiles are whole rows
Shapes = Sequence[Sequence[Size]]
ParseSize = Callable[[str], Size]


class Output(NamedTuple):
    """A row-major tensor that a step writes."""

    name: str
    shape: Sequence[Size]
    dtype: torch.dtype
    starts_at_zero: bool = False  # as a maximum that is taken with atomics must

    @property
    def strides(self) -> list[Size]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]


@dataclass(frozen=True)
class Step:
    """One statement of a program. Each kind has a macro of its name in `steps.py.jinja`."""

    name: str
    kinds: ClassVar[dict[str, type["Step"]]] = {}

    def __init_subclass__(cls) -> None:
        Step.kinds[cls.__name__] = cls

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        """What it writes, for a matrix of this shape."""
        return []

    def grouped_outputs(self, rows: Size, columns: Size, grouping: Grouping) -> list[Output]:
        """The same in a program that has `Bands`."""
        return self.outputs(rows, columns)

    @property
    def reads(self) -> list[Any]:
        """The steps that it takes, and any numbers among its operands."""
        named = (getattr(self, field, None) for field in ("value", "matrix"))
        return [*filter(None, named), *getattr(self, "operands", ())]

    def __str__(self) -> str:
        given = ((field, getattr(self, field.name)) for field in fields(self)[1:])
        arguments = (
            f"{field.name}={str(value) if isinstance(value, Layout) else value!r}"
            for field, value in given
            if value != field.default
        )
        return f"{self.name} = {type(self).__name__}({', '.join(arguments)})"


@dataclass(frozen=True)
class Bands(Step):
    """Keeps each tile within one of `count` groups of rows, which have scales of their own.

    It comes first. A transposed copy then has each group padded to a `multiple` of rows.
    """

    count: int
    multiple: int
    ends: int | None = None  # without it the groups have one size

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.count, self.multiple, self.ends is None)


@dataclass(frozen=True)
class Load(Step):
    """A matrix, or a row, column or number that is broadcast. The first gives the shape."""

    input: int
    # Or a tensor of any shape, at indices such as "column // 128", with symbolic sizes in braces.
    at: tuple[str, ...] | None = None
    guards: tuple[tuple[str, str], ...] = ()  # it loads only where each is `Within`
    shape: tuple[int | str, ...] = ()  # of the matrix, if the input does not show it
    lookup: int | None = None  # a vector with an index for each row, which `at` calls "lookup"
    lookup_size: int | str = 0  # of the dimension that it indexes


@dataclass(frozen=True)
class Reload(Step):
    """What a `Store` of the kernel before has written."""

    output: str
    by_row: bool = False


@dataclass(frozen=True)
class Within(Step):
    """Whether `0 <= at < size`, which picks a piece of a concatenation."""

    at: str
    size: str


@dataclass(frozen=True)
class Constant(Step):
    number: str  # as text, which can spell a NaN


@dataclass(frozen=True)
class Pointwise(Step):
    operator: str  # one of `formulas.OPERATORS`
    operands: tuple[str | float, ...]


@dataclass(frozen=True)
class Round(Step):
    value: str
    dtype: str


@dataclass(frozen=True)
class RowSum(Step):
    """The sum of each row, as a norm needs. It makes a tile whole rows, as no epilogue's is."""

    value: str


@dataclass(frozen=True)
class Matrix(Step):
    """`value` as a tensor of `dtype` would hold it, and zero beyond its edges."""

    value: str
    dtype: str
    shift: int = 0  # the tiles cover only so many columns, and this lies that far to their right


@dataclass(frozen=True)
class Amax(Step):
    matrix: str
    dim: int | None = None

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        shape = [] if self.dim is None else [(columns, rows)[self.dim]]
        return [Output(self.name, shape, torch.float32, starts_at_zero=True)]

    def grouped_outputs(self, rows: Size, columns: Size, grouping: Grouping) -> list[Output]:
        return [
            Output(self.name, [grouping.amax_count(rows, columns, self.dim)], torch.float32, True)
        ]


@dataclass(frozen=True)
class ColumnSums(Step):
    """Partial sums, each of `height` rows, for the gradient of a bias or of a norm's weight."""

    matrix: str
    height: int = SUMMED_ROWS

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        # In pairs: a symbolic count that could be 1 would cost a recompile.
        count = 2 * (round_up(rows, 2 * self.height) // (2 * self.height))
        return [Output(self.name, [count, columns], torch.float32)]


@dataclass(frozen=True)
class Pick(Step):
    """Writes the one element of each row at which `where` holds."""

    value: str
    where: str

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        return [Output(self.name, [rows], torch.float32)]


@dataclass(frozen=True)
class GuessScale(Step):
    """A tensor's scale from earlier calls, so that its cast need not wait for its amax.

    A second launch works out the right scale and writes it. It casts again only if that differs.
    """

    amax: str
    layout: Layout
    role: int
    pasts: tuple[int, ...] = ()  # delayed scaling's amaxes, which stand unless they are far off
    cache: int | None = None  # or the speculative recipe's guesses, which never stand
    margin: int = 0

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        kinds = "guess", "used", "scale", "descale"  # scratch for a cached guess; then an amax
        return [Output(f"{kind}_{self.name}", [], torch.float32, True) for kind in kinds]

    def grouped_outputs(self, rows: Size, columns: Size, grouping: Grouping) -> list[Output]:
        shape = [grouping.amax_count(rows, columns, None)]
        return [output._replace(shape=shape) for output in self.outputs(rows, columns)[:2]]


@dataclass(frozen=True)
class Quantize(Step):
    """One FP8 copy. It finds block scales itself. Any other it is given, or else it is 1."""

    matrix: str
    layout: Layout
    scale: int | None = None
    guessed: str | None = None  # a `GuessScale`
    amax: int | None = None
    margin: int = 0
    writes_scale: bool = False
    writes_descale: bool = False
    mirrors: str | None = None  # an earlier copy that has the same bytes, transposed

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        layout, shape = self.layout, self.layout.shape(rows, columns)
        results = zip(("data", "descale"), layout.results(rows, columns), strict=False)
        found = [Output(f"{kind}_{self.name}", *result) for kind, result in results]
        if self.writes_scale:
            size = [] if layout.has_one_scale else [columns if layout.transposed else rows]
            found.append(Output(f"scale_{self.name}", size, torch.float32))
        if self.writes_descale:
            size = [] if layout.has_one_scale else [shape[0], 1]
            found.append(Output(f"descale_{self.name}", size, torch.float32))
        return found

    def grouped_outputs(self, rows: Size, columns: Size, grouping: Grouping) -> list[Output]:
        results = zip(
            ("data", "descale"), grouping.results(self.layout, rows, columns), strict=True
        )
        return [Output(f"{kind}_{self.name}", *result) for kind, result in results]


@dataclass(frozen=True)
class Store(Step):
    value: str
    dtype: str
    shape: tuple[int | str, ...] = ()  # if not the matrix's
    by_row: bool = False  # one number for each row

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        return [Output(self.name, self.shape or [rows, columns], getattr(torch, self.dtype))]


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps))  # on one line, as Inductor quotes it in a comment

    @property
    def grouping(self) -> Grouping | None:
        return next((bands.grouping for bands in self.all(Bands)), None)

    @property
    def has_large_blocks(self) -> bool:
        """Whether one of its scale blocks needs a tile of 128 by 128."""
        layouts = (step.layout for step in self.all(Quantize))
        return any(x.has_block_scales and max(x.block) > 64 for x in layouts)

    @property
    def inputs(self) -> set[int]:
        """The positions of those that it reads."""
        named = ("input", "lookup", "ends", "cache", "scale", "amax")
        given = [getattr(step, field, None) for step in self.steps for field in named]
        pasts = (past for step in self.all(GuessScale) for past in step.pasts)
        return {*pasts, *(position for position in given if isinstance(position, int))}

    def all(self, *kinds: type[Step]) -> list[Any]:
        return [step for step in self.steps if isinstance(step, kinds)]

    def for_recasting(self) -> "Program":
        """The steps that a wrong guess repeats. What has been stored is not computed again."""
        stored = {x.value: Reload(x.value, x.name, x.by_row) for x in self.all(Store)}
        needed = {step.name for step in self.all(Quantize) if step.guessed}
        kept = []
        for step in (stored.get(each.name, each) for each in reversed(self.steps)):
            if step.name in needed or isinstance(step, GuessScale | Bands):
                kept.append(step)
                needed.update(step.reads)
        return Program(tuple(kept[::-1]))

    def shape(self, inputs: Shapes, parse: ParseSize = int) -> tuple[Size, Size]:
        """Of the matrix, given the shapes of the `inputs`."""
        first = self.all(Load)[0]
        rows, columns = _parsed(first.shape, parse) or inputs[first.input]
        return rows, columns

    def outputs(self, inputs: Shapes, parse: ParseSize = int) -> list[Output]:
        shape = self.shape(inputs, parse)
        if grouping := self.grouping:
            found = [x for step in self.steps for x in step.grouped_outputs(*shape, grouping)]
        else:
            found = [x for step in self.steps for x in step.outputs(*shape)]
        return [
            x._replace(shape=_parsed(x.shape, parse)) for x in {x.name: x for x in found}.values()
        ]


def _parsed(shape: Sequence[Size], parse: ParseSize) -> list[Size]:
    return [parse(size) if isinstance(size, str) else size for size in shape]


@functools.cache
def parse_programs(text: str) -> list[Program]:
    """The programs in `text`, which has " | " between them."""
    return [Program(tuple(map(_parse_step, ast.parse(part).body))) for part in text.split(" | ")]


def _parse_step(line: Any) -> Step:
    given = {each.arg: ast.literal_eval(each.value) for each in line.value.keywords}
    given |= {"layout": Layout.parse(given["layout"])} if "layout" in given else {}
    return Step.kinds[line.value.func.id](line.targets[0].id, **given)
