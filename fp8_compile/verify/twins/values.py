"""The values of a tile program in plain torch, on any window of its matrix."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.kernels import program as steps
from fp8_compile.kernels.program import PRODUCT, Program
from fp8_compile.verify.twins.base import Arguments

_WORKING_BYTES = 128 * 2**20
_TEMPORARIES = 32  # of a window's size, beside the program's own values
_BLOCK, _WIDEST = 128, 2048
_FEWEST_WHOLE_ROWS = 32  # the most that one of their column sums covers


@dataclass(frozen=True)
class Values:
    """A program and all that its steps read."""

    program: Program
    arguments: Arguments
    shape: tuple[int, int]
    sizes: Mapping[str, int]  # the symbolic ones, by their text
    device: torch.device
    product: Callable[[range, range], Tensor] | None = None  # a window of it, in an epilogue

    def input(self, position: int) -> Tensor:
        return self.arguments[f"X{position}"]

    def arange(self, span: range) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.device)

    def windows(self, rows: int, columns: int) -> Iterator[tuple[range, range]]:
        """Parts of a matrix that take little memory, and cut no block of scales or of sums."""
        elements = _WORKING_BYTES // (4 * (len(self.program.steps) + _TEMPORARIES))
        has_whole_rows = bool(self.program.all(steps.RowSum))
        width = max(columns if has_whole_rows else min(columns, _WIDEST), 1)
        unit = _FEWEST_WHOLE_ROWS if has_whole_rows else _BLOCK
        height = max(elements // width // unit, 1) * unit
        for top in range(0, rows, height):
            for left in range(0, columns, width):
                yield range(rows)[top : top + height], range(columns)[left : left + width]

    def matrix(
        self, parts: list[steps.Matrix], rows: range, columns: range, sources: Tensor | None = None
    ) -> Tensor:
        """A window of the matrix whose `parts` lie side by side, with zeros beyond its edges.

        `sources` has the row to take for each of `rows`, or -1 for zeros.
        """
        result = torch.zeros(len(rows), len(columns), dtype=torch.float32, device=self.device)
        height, width = self.shape[0], parts[-1].shift or self.shape[1]
        if sources is None:
            rows = range(rows.start, min(rows.stop, height))
        for part in parts:
            first, last = max(columns.start, part.shift), min(columns.stop, part.shift + width)
            if first < last and rows and height:
                own = range(first - part.shift, last - part.shift)
                values = _rounded(Window(self, rows, own, sources)[part.value], part.dtype)
                result[: len(rows), first - columns.start : last - columns.start] = values
        return result if sources is None else result.masked_fill_(sources[:, None] < 0, 0.0)


class Window:
    """Gives each step's float32 value by its name. It may be a row, a column or one number."""

    def __init__(
        self, values: Values, rows: range, columns: range, sources: Tensor | None = None
    ) -> None:
        self.values, self.rows, self.columns = values, rows, columns
        self.row = (values.arange(rows) if sources is None else sources.clamp(min=0))[:, None]
        self.column = values.arange(columns)[None, :]
        self._steps = {step.name: step for step in values.program.steps}
        self._known: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._known:
            self._known[name] = self._compute(name)
        return self._known[name]

    def whole(self, name: str) -> Tensor:
        return self[name].expand(len(self.rows), len(self.columns))

    def _compute(self, name: str) -> Tensor:
        if name == PRODUCT and self.values.product:
            return self.values.product(self.rows, self.columns)
        match step := self._steps[name]:
            case steps.Load():
                return self._load(step)
            case steps.Within():
                return self._within(step.at, step.size).float()
            case steps.Constant():
                return self._number(float(step.number))
            case steps.Pointwise():
                return self._pointwise(step.operator, list(step.operands)).float()
            case steps.Round():
                return _rounded(self[step.value], step.dtype)
            case steps.RowSum():
                return self.whole(step.value).sum(1, keepdim=True)
        raise NotImplementedError(f"{step} has no twin.")

    def _number(self, number: float) -> Tensor:
        return torch.full((1, 1), number, dtype=torch.float64, device=self.values.device).float()

    def _pointwise(self, operator: str, operands: list[str | float]) -> Tensor:
        last = operands[-1]
        if operator == "pow":
            return self[str(operands[0])] ** float(last)
        if operator == "div" and not isinstance(last, str) and last:  # as ATen does on a GPU
            operator, operands = "mul", [operands[0], 1 / last]
        tensors = [self[x] if isinstance(x, str) else self._number(x) for x in operands]
        if operator == "where":
            tensors[0] = tensors[0] != 0
        return getattr(torch, operator)(*tensors)

    def _index(self, text: str, lookup: Tensor | None = None) -> Tensor:
        python = re.sub(r"[{](.*?)[}]", lambda size: str(self.values.sizes[size[1]]), text)
        index = eval(python, {"row": self.row, "column": self.column, "lookup": lookup})
        return index + torch.zeros_like(self.row[:1])

    def _within(self, at: str, size: str, lookup: Tensor | None = None) -> Tensor:
        index = self._index(at, lookup)
        return (index >= 0) & (index < self._index(size))

    def _load(self, load: steps.Load) -> Tensor:
        x = self.values.input(load.input)
        if load.at is None:
            x = torch.atleast_2d(x)
            axes = zip((self.row, self.column), x.shape, strict=True)
            return gather(x, [index if n > 1 else index[:1, :1] * 0 for index, n in axes])
        lookup = None
        if load.lookup is not None:
            lookup, size = self.values.input(load.lookup)[self.row].long(), load.lookup_size
            count = self.values.sizes[size] if isinstance(size, str) else size
            lookup = torch.where(lookup < 0, lookup + count, lookup)
        indices = [self._index(at, lookup) for at in load.at]
        if not load.guards:
            return gather(x, indices)
        if not x.numel():
            return self._number(0.0)
        guards = (self._within(at, size, lookup) for at, size in load.guards)
        is_loaded = functools.reduce(torch.logical_and, guards)
        return gather(x, [index * is_loaded for index in indices]).where(is_loaded, 0.0)


def gather(x: Tensor, indices: list[Tensor]) -> Tensor:
    """`x[indices]` as float32, also for the dtypes that torch cannot index."""
    held = x.view(torch.uint8) if x.itemsize == 1 else x
    return held[tuple(indices)].view(x.dtype).float()


def _rounded(x: Tensor, dtype: str) -> Tensor:
    return x.to(getattr(torch, dtype)).float()
