"""The steps that load and compute values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.kernels import formulas
from fp8_compile.kernels.indices import Index, Symbolic
from fp8_compile.kernels.steps.base import Input, Lines, Step, Value
from fp8_compile.kernels.tile import POSITIONS, Scope
from fp8_compile.kernels.windows import Window
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Groups, round_up_from_one

Extent = int | Symbolic


@dataclass(frozen=True)
class GroupTiles(Step):
    """Keeps each tile within one of the `groups` of rows. It comes first."""

    groups: Groups
    ends: Input | None = None  # unless they are even

    def triton(self, scope: Scope) -> Lines:
        (count, multiple, is_even), rows = self.groups, scope.tile.shape[0]
        if is_even:
            own = scope.size("group_rows", rows // count)
            padded = scope.size("padded_rows", round_up_from_one(rows // count, multiple))
            call = f"even_group(first_row // TILE_ROWS, {own}, {padded}, TILE_ROWS)"
        else:
            sizes = (
                f"{scope.size('all_rows', rows)}, {count}, {2 ** count.bit_length()}, {multiple}"
            )
            call = f"ragged_group({self.ends}, first_row // TILE_ROWS, {sizes}, TILE_ROWS)"
        yield f"group, first_row, last_row, first_position, group_position, last_position = {call}"
        yield POSITIONS.definition


@dataclass(frozen=True)
class Load(Step):
    """A matrix, or a row, column or number that is broadcast. The first gives the shape."""

    input: Input
    shape: tuple[Extent, ...] = ()  # of the matrix, if the input does not show it

    def strides(self, scope: Scope) -> list[int | str]:
        """Between its rows and between its columns; zero where it is broadcast."""
        dims = zip(("row", "column"), *scope.inputs[self.input][:2], strict=True)
        return [0 if n == 1 else scope.sizes.spell(f"{self.input}_{a}", s) for a, n, s in dims]

    def triton(self, scope: Scope) -> Lines:
        tile, x = scope.tile, self.name
        axes = zip((tile.rows, tile.columns), self.strides(scope), strict=True)
        match [(axis, stride) for axis, stride in axes if stride != 0]:
            case []:
                at = f"{self.input} + tl.zeros((1, 1), tl.int32), mask=first_row < {tile.rows.end}"
                yield f"{x} = tl.load({at}, other=0.0).to(tl.float32)"
            case [(axis, stride)]:
                at = f"{self.input} + {axis.name} * {stride}, mask={axis.is_inside}"
                yield f"{x} = " + axis.spread(f"tl.load({at}, other=0.0).to(tl.float32)")
            case both:
                at = " + ".join(f"{axis.spread()} * {stride}" for axis, stride in both)
                yield f"{x} = tl.load({self.input} + {at}{tile.mask and tile.mask + ', other=0.0'})"
                if scope.style.widens_by_shift and scope.inputs[self.input].dtype == torch.bfloat16:
                    # One instruction an element, where the conversion takes three for two.
                    bits = f"{x}.to(tl.uint16, bitcast=True).to(tl.uint32)"
                    yield f"{x} = ({bits} << 16).to(tl.float32, bitcast=True)"
                else:
                    yield f"{x} = {x}.to(tl.float32)"

    def evaluate(self, window: Window) -> Tensor:
        x = torch.atleast_2d(window.launch.input(self.input))
        axes = zip(window.axes.values(), x.shape, strict=True)
        return _gather(x, [index if n > 1 else index[:1, :1] * 0 for index, n in axes])


@dataclass(frozen=True)
class Gather(Load):
    """A tensor of any shape, with an index for each of its dimensions."""

    at: tuple[Index, ...] = ()
    guards: tuple[tuple[Index, Extent], ...] = ()  # it is zero unless each is `Within`
    lookup: Input | None = None  # a vector with an index for each row
    lookup_size: Extent = 0  # of the dimension that it indexes

    def triton(self, scope: Scope) -> Lines:
        tile = scope.tile
        if self.lookup is not None:
            size, mask = scope.symbol(self.lookup_size), tile.rows.is_inside
            yield f"lookup = tl.load({self.lookup} + row, mask={mask}, other=0).to(row.dtype)"
            yield f"lookup = tl.where(lookup < 0, lookup + {size}, lookup)"
            is_valid = f"(lookup >= 0) & (lookup < {size}) | (row >= {tile.rows.end})"
            yield f'tl.device_assert({is_valid}, "index out of bounds")'
        # As a column, each thread would load its value once for every element that it holds.
        is_tile = bool(self.guards) or any("column" in index.axes for index in self.at)
        terms = [
            f"{scope.index(at, is_tile)} * {scope.sizes.spell(f'{self.input}_{dim}', stride)}"
            for dim, (at, stride) in enumerate(
                zip(self.at, scope.inputs[self.input].strides, strict=True)
            )
            if at != Index()
        ]
        if is_tile:
            terms.append("tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)")
            masks = ["inside"] * tile.is_ragged + [scope.within(*guard) for guard in self.guards]
        else:
            terms, masks = [*terms, "row * 0"], [tile.rows.is_inside]
        mask = f", mask={' & '.join(masks)}, other=0.0" if masks else ""
        loaded = f"tl.load({self.input} + ({' + '.join(terms)}){mask})"
        yield f"{self.name} = {loaded if is_tile else tile.rows.spread(loaded)}.to(tl.float32)"

    def evaluate(self, window: Window) -> Tensor:
        launch, axes = window.launch, dict(window.axes)
        x = launch.input(self.input)
        if self.lookup is not None:
            found = launch.input(self.lookup)[axes["row"]].long()
            axes["lookup"] = torch.where(found < 0, found + launch.size(self.lookup_size), found)
        indices = [at.evaluate(axes, launch.size) for at in self.at]
        if not self.guards:
            return _gather(x, indices)
        if not x.numel():
            return window.number(0.0)
        guards = (_is_within(*guard, axes, window) for guard in self.guards)
        is_loaded = functools.reduce(torch.logical_and, guards)
        return _gather(x, [index * is_loaded for index in indices]).where(is_loaded, 0.0)


@dataclass(frozen=True)
class Within(Step):
    """Whether `0 <= at < size`, which picks a piece of a concatenation."""

    at: Index
    size: Extent

    def triton(self, scope: Scope) -> Lines:
        yield f"{self.name} = ({scope.within(self.at, self.size)}).to(tl.float32)"

    def evaluate(self, window: Window) -> Tensor:
        return _is_within(self.at, self.size, window.axes, window).float()


@dataclass(frozen=True)
class Constant(Step):
    number: str  # as text, which can spell a NaN

    def triton(self, scope: Scope) -> Lines:
        yield f"{self.name} = {formulas.constant(self.number)}"

    def evaluate(self, window: Window) -> Tensor:
        return window.number(float(self.number))


@dataclass(frozen=True)
class Pointwise(Step):
    operator: str  # one of `formulas.OPERATORS`
    arguments: tuple[Value | float, ...]

    def triton(self, scope: Scope) -> Lines:
        yield f"{self.name} = {formulas.expression(self.operator, self.arguments)}"

    def evaluate(self, window: Window) -> Tensor:
        operator, arguments = formulas.as_on_a_gpu(self.operator, self.arguments)
        tensors = [window[x] if isinstance(x, str) else window.number(x) for x in arguments]
        if operator == "pow":
            return tensors[0] ** float(arguments[1])
        if operator == "where":
            tensors[0] = tensors[0] != 0
        return getattr(torch, operator)(*tensors).float()


@dataclass(frozen=True)
class Round(Step):
    value: Value
    dtype: torch.dtype

    def triton(self, scope: Scope) -> Lines:
        yield f"{self.name} = {self.value}.to(tl.{dtype_name(self.dtype)}).to(tl.float32)"

    def evaluate(self, window: Window) -> Tensor:
        return window[self.value].to(self.dtype).float()


@dataclass(frozen=True)
class Matrix(Step):
    """`value` as a tensor of `dtype` would hold it, and zero beyond its edges."""

    value: Value
    dtype: torch.dtype
    shift: int = 0  # the tiles cover only so many columns, and this lies that far to their right

    def triton(self, scope: Scope) -> Lines:
        load = scope.steps.get(self.value)  # if that is all, it is rounded and masked already
        is_loaded = type(load) is Load and scope.inputs[load.input].dtype == self.dtype
        rounding = "" if is_loaded else f".to(tl.{dtype_name(self.dtype)}).to(tl.float32)"
        yield f"{self.name} = {self.value}{rounding}"
        if not (is_loaded and load and all(load.strides(scope))):
            yield f"{self.name} = {scope.tile.whole(self.name)}"
        if self.shift:
            yield from (f"first_column += {self.shift}", f"column += {self.shift}")

    def evaluate(self, window: Window) -> Tensor:
        return window[self.value].to(self.dtype).float()


@dataclass(frozen=True)
class RowSum(Step):
    """The sum of each row, as a norm needs. It makes a tile whole rows, as no epilogue's is."""

    value: Value
    needs_whole_rows = True

    def triton(self, scope: Scope) -> Lines:
        yield f"{self.name} = tl.sum({scope.tile.whole(self.value)}, axis=1)[:, None]"

    def evaluate(self, window: Window) -> Tensor:
        return window.whole(self.value).sum(1, keepdim=True)


def _is_within(at: Index, size: Extent, axes: Mapping[str, Tensor], window: Window) -> Tensor:
    index = at.evaluate(axes, window.launch.size)
    return (index >= 0) & (index < window.launch.size(size))


def _gather(x: Tensor, indices: list[Tensor]) -> Tensor:
    """`x[indices]` as float32, also for the dtypes that torch cannot index."""
    held = x.view(torch.uint8) if x.itemsize == 1 else x
    return held[tuple(indices)].view(x.dtype).float()
