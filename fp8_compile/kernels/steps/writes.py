"""The steps that write values, their amaxes and their sums."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.kernels.steps.base import Lines, Output, Step, Value
from fp8_compile.kernels.steps.values import Extent
from fp8_compile.kernels.tile import Scope
from fp8_compile.kernels.windows import Launch, Piece, Tolerance, Window, as_slice
from fp8_compile.numerics import nvfp4
from fp8_compile.numerics.formats import dtype_name, magnitude_bits
from fp8_compile.numerics.layouts import Groups, Size, amax_shape, round_up

SUMMED_ROWS = 64  # for each partial column sum, unless tiles are whole rows


@dataclass(frozen=True)
class Amax(Step):
    matrix: Value
    dim: int | None = None
    hadamard_dim: int | None = None  # along which the matrix is transformed first

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        return [Output(self.name, amax_shape(rows, columns, self.dim, groups), torch.float32, True)]

    def triton(self, scope: Scope) -> Lines:
        tile, dim = scope.tile, self.hadamard_dim
        bits = (
            f"magnitude_bits({self.matrix if dim is None else f'hadamard({self.matrix}, {dim})'})"
        )
        at = f"{self.name}{scope.suffix}.to(tl.pointer_type(tl.int32))"
        if tile.groups and self.dim != 1:
            at += " + group" if self.dim is None else f" + group * {tile.columns.end}"
        if self.dim is None:
            yield f'tl.atomic_max({at}, tl.max({bits}), sem="relaxed")'
        elif self.dim == 0 and scope.style.strip:
            yield f"{self.name}_so_far = tl.maximum({self.name}_so_far, {bits})"
        else:
            line, largest = (tile.columns, tile.rows)[self.dim], f"tl.max({bits}, axis={self.dim})"
            yield f'tl.atomic_max({at} + {line.name}, {largest}, {line.is_inside}, sem="relaxed")'

    def written(self, launch: Launch) -> Iterator[Piece]:
        bits = torch.zeros_like(launch.buffer(self.name), dtype=torch.int32)
        (height, width), dim = launch.shape, self.hadamard_dim
        height = launch.groups.aligned_rows(height) if launch.groups and dim == 0 else height
        shape = [round_up(n, nvfp4.BLOCK if d == dim else 1) for d, n in enumerate((height, width))]
        for rows, columns, x, _, groups in launch.parts(self, shape, pads_groups=dim == 0):
            own = magnitude_bits(x if dim is None else nvfp4.hadamard(x, dim))
            if self.dim == 1:
                bits[as_slice(rows)].clamp_(min=own.amax(1))
                continue
            own = own if self.dim == 0 else own.amax(1, keepdim=True)
            table = bits.view(-1, launch.shape[1] if self.dim == 0 else 1)
            table = table[:, as_slice(columns)] if self.dim == 0 else table
            if groups is None:
                table.clamp_(min=own.amax(0))
            else:
                table.scatter_reduce_(0, groups[:, None].expand_as(own), own, "amax")
        piece = launch.piece(self.name, bits.view(torch.float32), tolerance=launch.tolerance)
        if launch.groups and self.hadamard_dim == 0:  # rows of no group are in no transposed copy
            piece = piece._replace(is_defined=launch.arange(range(len(bits))) < len(bits) - 1)
        yield piece


@dataclass(frozen=True)
class ColumnSums(Step):
    """Partial sums, each of `height` rows, for the gradient of a bias or of a norm's weight."""

    matrix: Value
    height: int = SUMMED_ROWS

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        # In pairs: a symbolic count that could be 1 would cost a recompile.
        count = 2 * (round_up(rows, 2 * self.height) // (2 * self.height))
        return [Output(self.name, [count, columns], torch.float32)]

    def triton(self, scope: Scope) -> Lines:
        if scope.style.strip:
            yield f"{self.name}_so_far += {self.matrix}"
            return
        height, rows, columns = self.height, scope.tile.rows.end, scope.tile.columns.end
        yield f"part = first_row // {height} + tl.arange(0, TILE_ROWS // {height})[:, None]"
        at = f"{self.name}{scope.suffix} + part * {columns} + column[None, :]"
        mask = f"(part // 2 * {2 * height} < {rows}) & (column[None, :] < {columns})"
        yield f"tl.store({at}, tl.sum(in_blocks({self.matrix}, {height}, 0), axis=1), mask={mask})"

    def written(self, launch: Launch) -> Iterator[Piece]:
        (count, width), height = launch.buffer(self.name).shape, self.height
        for rows, columns, x, *_ in launch.parts(self, (count * height, width)):
            sums = x.unflatten(0, (-1, height)).sum(1)
            index = slice(rows.start // height, rows.stop // height), as_slice(columns)
            yield launch.piece(self.name, sums, index, tolerance=launch.tolerance or Tolerance(0.0))


@dataclass(frozen=True)
class Pick(Step):
    """Writes the one element of each row at which `where` holds."""

    value: Value
    where: Value

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        return [Output(self.name, [rows], torch.float32)]

    def triton(self, scope: Scope) -> Lines:
        yield f"is_picked = {scope.tile.whole(self.where)}"
        picked = f"tl.sum(tl.where(is_picked != 0.0, {self.value}, 0.0), axis=1)"
        mask = "tl.max(is_picked, axis=1) != 0.0"
        yield f"tl.store({self.name}{scope.suffix} + row, {picked}, mask={mask})"

    def written(self, launch: Launch) -> Iterator[Piece]:
        picked, counts = (torch.zeros_like(launch.buffer(self.name)) for _ in range(2))
        for rows, columns in launch.windows(*launch.shape):
            window = Window(launch, rows, columns)
            is_picked = window.whole(self.where) != 0
            picked[as_slice(rows)] += window.whole(self.value).where(is_picked, 0.0).sum(1)
            counts[as_slice(rows)] += is_picked.sum(1)
        yield launch.piece(self.name, picked, tolerance=launch.tolerance, is_defined=counts == 1)


@dataclass(frozen=True)
class Store(Step):
    value: Value
    dtype: torch.dtype
    shape: tuple[Extent, ...] = ()  # if not the matrix's
    by_row: bool = False  # one number for each row

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        return [Output(self.name, self.shape or [rows, columns], self.dtype)]

    def triton(self, scope: Scope) -> Lines:
        name, result = self.name + scope.suffix, f"{self.value}.to(tl.{dtype_name(self.dtype)})"
        top, left = "first_row.to(tl.int32)", "first_column.to(tl.int32)"
        if name not in scope.style.by_tma:
            at, mask = _place(self.name, self.by_row, scope)
            yield f"tl.store({at}, {result}{mask})"
        elif scope.tile.groups:  # `fp8_gemm.py.jinja` explains this descriptor
            yield f"kept = tl.minimum({scope.tile.rows.end} - first_row, TILE_ROWS).to(tl.int32)"
            at = f"[{top} + kept, TILE_ROWS - kept, {left}]"
            yield f"{name}_tiles.store({at}, {result}[None, :, :])"
        else:
            yield f"{name}_tiles.store([{top}, {left}], {result})"

    def written(self, launch: Launch) -> Iterator[Piece]:
        height, width = launch.shape
        buffer = launch.buffer(self.name).view(height, 1 if self.by_row else width)
        for rows, columns in launch.windows(height, width):
            if columns.start < buffer.shape[1]:
                stored = Window(launch, rows, columns).whole(self.value)[:, : buffer.shape[1]]
                index = as_slice(rows), as_slice(columns)
                piece = launch.piece(self.name, stored.to(self.dtype), index)
                yield piece._replace(buffer=buffer, tolerance=launch.tolerance)


@dataclass(frozen=True)
class Reload(Step):
    """What a `Store` of the kernel before has written."""

    output: str
    by_row: bool = False

    def triton(self, scope: Scope) -> Lines:
        at, mask = _place(self.output, self.by_row, scope)
        yield f"{self.name} = tl.load({at}{mask}).to(tl.float32)"

    def evaluate(self, window: Window) -> Tensor:
        stored = window.launch.buffer(self.output).view(window.launch.shape[0], -1)
        return stored[window.axes["row"], 0 if self.by_row else window.axes["column"]].float()


def _place(output: str, by_row: bool, scope: Scope) -> tuple[str, str]:
    """The pointers to a tile of it, and their mask."""
    tile, name = scope.tile, output + scope.suffix
    if by_row:
        return f"{name} + row[:, None]", f", mask=row[:, None] < {tile.rows.end}"
    return f"{name} + row[:, None] * {tile.columns.end} + column[None, :]", tile.mask
