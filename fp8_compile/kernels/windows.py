"""What a step may know when it evaluates itself in plain torch, on a window of its matrix.

Nothing here waits for the device.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics.granularities import E4M3, E8M0
from fp8_compile.numerics.groups import aligned_ends, even_ends
from fp8_compile.numerics.layouts import Groups, Size
from fp8_compile.numerics.reference import as_float32

PRODUCT = "product"  # the value that a GEMM gives its epilogue
_WORKING_BYTES = 128 * 2**20
_TEMPORARIES = 32  # of a window's size, beside the program's own values
_BLOCK, _WIDEST = 128, 2048
_FEWEST_WHOLE_ROWS = 32  # the most that one of their column sums covers


class Tolerance(NamedTuple):
    """What a fused producer's last bit, or the order of a sum, may change."""

    one_step_share: float  # of FP8 values, which may round to a neighbour
    outlier_share: float = 0.0  # of all values, which may fall on the other side of a comparison


class Piece(NamedTuple):
    """Part of one output: `buffer[index]` should hold `values`."""

    name: str
    buffer: Tensor
    index: Any
    values: Tensor
    tolerance: Tolerance | None = None  # without one they must be equal
    step: float = 0.0  # if the values are coarse: how far a neighbour lies, as a share of one
    is_defined: Tensor | None = None  # elsewhere the buffer may hold anything
    is_packed: bool = False  # whether its bytes are pairs of e2m1 values

    def write(self) -> None:
        self.buffer.data[self.index] = self.values  # a graph may have saved a history


class Part(NamedTuple):
    """A window of a matrix."""

    rows: range
    columns: range
    values: Tensor
    source_rows: Tensor  # counted on through a group's padding
    groups: Tensor | None  # of each row


@dataclass(frozen=True)
class Launch:
    """A program's steps, with all that they read and write."""

    steps: Sequence[Any]
    arguments: Mapping[str, Any]  # by their names in the kernel
    shape: tuple[int, int]
    sizes: Mapping[str, int]  # the symbolic ones, by their text
    device: torch.device
    suffix: str = ""
    tolerance: Tolerance | None = None  # of its values, if a kernel has written the buffers
    product: Callable[[range, range], Tensor] | None = None  # a window of it, in an epilogue

    def input(self, position: int) -> Tensor:
        return self.arguments[f"X{int(position)}"]

    def buffer(self, name: str) -> Tensor:
        return self.arguments[name + self.suffix]

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else self.sizes[size]

    def arange(self, span: range) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.device)

    def piece(self, name: str, values: Tensor, index: Any = ..., **how: Any) -> Piece:
        """Of the output `name`: at `index`, or all of it."""
        buffer = self.buffer(name)
        values = values.view(buffer.shape) if index is ... else values
        return Piece(name + self.suffix, buffer, index, values, **how)

    @property
    def groups(self) -> Groups | None:
        return getattr(self.steps[0], "groups", None)

    @functools.cached_property
    def ends(self) -> Tensor | None:
        if self.groups and self.groups.is_even:
            return even_ends(self.arange(range(self.shape[0])), self.groups.number)
        return self.input(self.steps[0].ends) if self.groups else None

    def parts(self, writer: Any, shape: Sequence[int], pads_groups: bool = False) -> Iterator[Part]:
        """The matrix that `writer` takes, padded to `shape`; and so its groups, if it says so."""
        for rows, columns in self.windows(*shape):
            own, groups, sources = self.arange(rows), None, None
            if self.groups and self.ends is not None and pads_groups:
                ends = self.ends.long()
                padded_ends = aligned_ends(ends, self.groups.multiple).long()
                groups = torch.searchsorted(padded_ends, own, right=True)
                own = own + F.pad(ends - padded_ends, (1, 0))[groups]
                sources = own.where(own < F.pad(ends, (0, 1))[groups], -1)
            elif self.ends is not None:
                groups = torch.searchsorted(self.ends, own, right=True)
            yield Part(rows, columns, self._matrix(writer, rows, columns, sources), own, groups)

    def windows(self, rows: int, columns: int) -> Iterator[tuple[range, range]]:
        """Parts of a matrix that take little memory, and cut no block of scales or of sums."""
        elements = _WORKING_BYTES // (4 * (len(self.steps) + _TEMPORARIES))
        has_whole_rows = any(step.needs_whole_rows for step in self.steps)
        width = max(columns if has_whole_rows else min(columns, _WIDEST), 1)
        unit = _FEWEST_WHOLE_ROWS if has_whole_rows else _BLOCK
        height = max(elements // width // unit, 1) * unit
        for top in range(0, rows, height):
            for left in range(0, columns, width):
                yield range(rows)[top : top + height], range(columns)[left : left + width]

    def _matrix(self, writer: Any, rows: range, columns: range, sources: Tensor | None) -> Tensor:
        """A window of the matrix that `writer` takes, with zeros beyond its edges.

        Steps of one name take its halves. `sources` has the row to take for each of `rows`, or -1
        for zeros.
        """
        names = {step.matrix for step in self.steps if step.name == writer.name}
        parts = [step for step in self.steps if step.name in names]
        result = torch.zeros(len(rows), len(columns), dtype=torch.float32, device=self.device)
        height, width = self.shape[0], parts[-1].shift or self.shape[1]
        if sources is None:
            rows = range(rows.start, min(rows.stop, height))
        for part in parts:
            first, last = max(columns.start, part.shift), min(columns.stop, part.shift + width)
            if first < last and rows and height:
                window = Window(self, rows, range(first - part.shift, last - part.shift), sources)
                result[: len(rows), first - columns.start : last - columns.start] = window[
                    part.name
                ]
        return result if sources is None else result.masked_fill_(sources[:, None] < 0, 0.0)


class Window:
    """Gives each step's float32 value by its name. It may be a row, a column or one number."""

    def __init__(
        self, launch: Launch, rows: range, columns: range, sources: Tensor | None = None
    ) -> None:
        self.launch, self.rows, self.columns = launch, rows, columns
        self.axes = {
            "row": (launch.arange(rows) if sources is None else sources.clamp(min=0))[:, None],
            "column": launch.arange(columns)[None, :],
        }
        self._steps = {step.name: step for step in launch.steps}
        self._known: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._known and name == PRODUCT and self.launch.product:
            self._known[name] = self.launch.product(self.rows, self.columns)
        elif name not in self._known:
            self._known[name] = self._steps[name].evaluate(self)
        return self._known[name]

    def whole(self, name: str) -> Tensor:
        return self[name].expand(len(self.rows), len(self.columns))

    def number(self, number: float) -> Tensor:
        return torch.full((1, 1), number, dtype=torch.float64, device=self.launch.device).float()


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def as_numbers(x: Tensor) -> Tensor:
    """As float32. Plain bytes are scales."""
    return as_float32(x) if x.dtype in (E8M0, E4M3) else x.float()


def is_close(written: Tensor, expected: Tensor) -> Tensor:
    """Whether they are equal but for the last bits of a float32."""
    return torch.isclose(as_numbers(written), as_numbers(expected), 2.0**-18, 0, equal_nan=True)
