"""The step from a tile to one FP8 copy and its descales."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.kernels.steps.base import Input, Lines, Output, Step, Value
from fp8_compile.kernels.steps.values import GroupTiles
from fp8_compile.kernels.tile import Scope
from fp8_compile.kernels.windows import Launch, Piece, as_slice, is_close
from fp8_compile.numerics import casting, reference
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.groups import aligned_ends
from fp8_compile.numerics.layouts import SCALE_TILE, Groups, Layout, Size, round_up
from fp8_compile.numerics.slots import scale_slots

_AMAX_NOISE = 2.0**-6  # two steps of bfloat16


def scale_of(amax: str, layout: Layout) -> str:
    """The call that gives a float32 scale."""
    if layout.rounding == "exact":
        return f"exact_scale({amax}, {layout.format.max})"
    return (
        f"power_of_two_scale({amax}, {layout.format.max}, {4 if layout.rounding == 'pow16' else 1})"
    )


def _descale_of(scale: str, amax: str, layout: Layout) -> str:
    return f"{'exact' if layout.rounding == 'exact' else 'power_of_two'}_descale({scale}, {amax})"


@dataclass(frozen=True)
class Quantize(Step):
    """It finds the amaxes of blocks itself. Any other it is given, or a `GuessAmax` has."""

    matrix: Value
    layout: Layout
    amax: Input | Value | None = None
    same_bytes_as: Value | None = None  # an earlier copy, of which this is the transpose

    @property
    def shares_descale(self) -> bool:
        """With that earlier copy, so that it writes none."""
        return bool(self.same_bytes_as) and not self.layout.groups

    @property
    def results(self) -> list[str]:
        """The outputs that hold its layout's `results`."""
        owner = self.same_bytes_as if self.shares_descale else self.name
        return [f"data_{self.name}", *(f"descale_{owner}" for _ in self.layout.levels)]

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        is_guessed = isinstance(self.amax, Value)  # one descale is then packed with the guess
        found = zip(self.results, self.layout.results(rows, columns), strict=True)
        return [
            Output(name, shape, dtype, is_guessed and not shape) for name, (shape, dtype) in found
        ]

    def triton(self, scope: Scope) -> Lines:
        q, layout, scaled = self.name, self.layout, str(self.matrix)
        lines, along, width = scope.axes_of(q, layout)
        if layout.has_block_scales:
            yield from self._block_scales(scope)
            blocks = f"{q}_blocks * tl.expand_dims({q}_scale, {along.dim + 1})"
            scaled = f"tl.reshape({blocks}, (TILE_ROWS, TILE_COLUMNS))"
        elif layout.takes_amax and not self.shares_descale:
            yield from self._line_scales(scope)
            scaled = f"{scaled} * {lines.spread(f'{q}_scale')}"
        data = f"data_{q}{scope.suffix}"
        if self.same_bytes_as:
            yield f"{q} = {self.same_bytes_as}"
        elif isinstance(scope.architecture, str):
            yield f"{q} = clamp_to_fp8({scaled}, {data}, {layout.format.max})"
        else:
            yield f"{q} = to_fp8({scaled}, {data})"
        if layout.transposed:
            yield f"{q} = converted_already({q})"
        row, column = f"{lines.name}[:, None]", f"{along.name}[None, :]"
        if layout.is_stacked:
            data, along = f"{data} + group * {lines.end} * {width}", along._replace(end=width)
            column = f"({along.name} - {along.start})[None, :]"
        mask = f", mask=({row} < {lines.end}) & ({column} < {along.end})" * scope.tile.is_ragged
        value = f"tl.trans({q})" if layout.transposed else q
        yield f"tl.store({data} + {row} * {width} + {column}, {value}{mask})"

    def _line_scales(self, scope: Scope) -> Lines:
        q, layout, tile = self.name, self.layout, scope.tile
        (lines, along, _), real = (
            scope.axes_of(q, layout),
            (tile.rows, tile.columns)[layout.transposed],
        )
        if isinstance(self.amax, Value):
            yield f"{q}_amax = {self.amax}"
        elif layout.amax_dim is None:
            yield f"{q}_amax = tl.load({self.amax} + {tile.own_group})"
        else:
            at = f"group * {real.end} + " * layout.has_groups_along + real.name
            yield f"{q}_amax = tl.load({self.amax} + {at}, mask={real.is_inside}, other=1.0)"
        yield f"{q}_scale = {scale_of(f'{q}_amax', layout)}"
        descale = _descale_of(f"{q}_scale", f"{q}_amax", layout)
        if layout.has_one_scale and not tile.groups:
            at, mask = "tl.arange(0, 1)", "first_row + first_column == 0"
        else:
            at, descale = lines.name, f"tl.where({real.is_inside}, {descale}, 0.0)"
            mask = f"({lines.is_inside}) & ({along.first} == {along.start})"
        if tile.groups and layout.transposed:
            at, mask = f"group * {lines.end} + {at}", f"{mask} & (group < {tile.groups.number})"
        yield f"tl.store(descale_{q}{scope.suffix} + {at}, {descale}, mask={mask})"

    def _block_scales(self, scope: Scope) -> Lines:
        q, layout, (height, length) = self.name, self.layout, self.layout.block
        lines, along, width = scope.axes_of(q, layout)
        yield f"{q}_blocks = in_blocks({self.matrix}, {length}, {along.dim})"
        yield f"{q}_amax = block_amaxes({q}_blocks, {along.dim}, {height > 1})"
        if layout.scheme.is_e8m0:
            rounds_up = layout.rounding == "ceil"
            yield f"{q}_descale = e8m0_descale({q}_amax, {layout.format.max}, {rounds_up})"
            yield f"{q}_scale = e8m0_inverse({q}_descale)"
        else:
            yield f"{q}_scale = {scale_of(f'{q}_amax', layout)}"
            yield f"{q}_descale = {_descale_of(f'{q}_scale', f'{q}_amax', layout)}"
        line, block = f"{q}_line", f"{q}_block"
        tall = f"{lines.first} // {height} + {lines.spread('tl.arange(0, 1)')}"
        yield f"{line} = {tall if height > 1 else lines.spread()}"
        blocks = along.spread(f"tl.arange(0, {along.side} // {length})")
        yield f"{block} = {along.first} // {length} + {blocks}"
        end = along.end
        if layout.has_tiles_by_group:
            slot, end = self._slot_in_group(scope, line, block)
        elif layout.swizzled:
            slot = f"swizzled_slot({line}, {block}, {width} // {length})"
        else:
            down, across = layout.scale_geometry(*layout.shape(*scope.tile.shape))[1]
            down, across = scope.size(f"across_{q}", down), scope.size(f"along_{q}", across)
            slot = f"({line} * {down} + {block} * {across})"
        mask = f"({line} * {height} < {lines.end}) & ({block} * {length} < {end})"
        yield f"tl.store(descale_{q}{scope.suffix} + {slot}, {q}_descale, mask={mask})"

    def _slot_in_group(self, scope: Scope, line: str, block: str) -> tuple[str, int | str]:
        """`scale_slots` in Triton, and how far along the contraction there are slots to fill."""
        q, layout, length = self.name, self.layout, self.layout.block[1]
        along, (rows, columns) = scope.axes_of(q, layout)[1], scope.tile.shape
        assert layout.groups
        count = layout.groups.number
        if layout.transposed:
            height = scope.size(f"scale_rows_{q}", round_up(columns, SCALE_TILE[0]))
            first, blocks = (
                f"{along.start} // {length}",
                f"({along.end} - {along.start}) // {length}",
            )
            slot = f"swizzled_slot({line}, {block} - {first}, {blocks})"
            return f"({first}).to({line}.dtype) * {height} + {slot}", along.end
        if layout.groups.is_even:
            own = round_up(rows // count, SCALE_TILE[0]) - rows // count
            spare = f"group * {scope.size(f'spare_rows_{q}', own)}"
        else:
            [ends] = (step.ends for step in scope.steps.values() if isinstance(step, GroupTiles))
            spare = f"spare_scale_rows({ends}, group, {count}, {2 ** count.bit_length()})"
        width = round_up(layout.shape(rows, columns)[1], SCALE_TILE[1] * length)
        end = scope.size(f"scaled_columns_{q}", width)
        return f"swizzled_slot({line} + {spare}, {block}, {end} // {length})", end

    def written(self, launch: Launch) -> Iterator[Piece]:
        layout, data = self.layout, launch.buffer(f"data_{self.name}")
        if layout.takes_amax and not self.shares_descale:
            descales = casting.line_descales(
                self._amaxes(launch), layout, launch.shape, launch.ends
            )
            yield launch.piece(f"descale_{self.name}", descales)
        for rows, columns in launch.windows(*self._extent(launch)):
            group, sources, is_defined = launch.groups_of(rows), None, None
            if layout.groups and layout.transposed:
                group, sources = _padded_groups(launch, rows, layout.groups.multiple)
                is_defined = (group < layout.groups.number)[:, None]
            x = launch.matrix(self, rows, columns, sources)
            if layout.has_block_scales:
                fp8, piece = self._blocks(launch, x, rows, columns, is_defined)
                yield piece
            else:
                x = x.mul_(self._scales(launch, rows, columns, group)) if layout.levels else x
                fp8 = reference.convert(x, layout.format)
            name, step = f"data_{self.name}{launch.suffix}", 2.0**-layout.format.mantissa_bits
            for matrix, top in self._as_source(launch, data):
                first, last = max(rows.start, top), min(rows.stop, top + len(matrix))
                if first < last and columns.start < matrix.shape[1]:
                    own = slice(first - rows.start, last - rows.start)
                    values = fp8.view(data.dtype)[own, : matrix.shape[1] - columns.start]
                    index = slice(first - top, last - top), as_slice(columns)
                    defined = None if is_defined is None else is_defined[own]
                    yield Piece(name, matrix, index, values, launch.tolerance, step, defined)

    @property
    def _side_by_side(self) -> Layout:
        """Its layout, had it not stacked its transposes. That has the same descales."""
        return replace(self.layout, is_stacked=False)

    def _extent(self, launch: Launch) -> tuple[int, int]:
        """How far it writes data or descales: down the source's padded rows, and across them."""
        layout = self._side_by_side
        height, width = layout.shape(*launch.shape)
        if layout.has_tiles_by_group and not layout.transposed:
            return launch.shape[0], round_up(width, SCALE_TILE[1] * layout.block[1])
        return (width, height) if layout.transposed else (height, width)

    def _as_source(self, launch: Launch, data: Tensor) -> list[tuple[Tensor, int]]:
        """The matrices in `data` as the source has them, each with the row at which it starts."""
        if not (self.layout.groups and self.layout.is_stacked):
            return [(data.t() if self.layout.transposed else data, 0)]
        stack = data.unflatten(0, (self.layout.groups.number, -1)).mT
        return [(x, n * self._extent(launch)[0] // len(stack)) for n, x in enumerate(stack)]

    def _amaxes(self, launch: Launch) -> Tensor:
        if isinstance(self.amax, Input):
            return launch.input(self.amax)
        return launch.buffer(f"used_{self.amax}")

    def _scales(self, launch: Launch, rows: range, columns: range, group: Tensor | None) -> Tensor:
        """Those of a window, to be broadcast over it. `group` has that of each of its rows."""
        scales, dim = reference.factors(self._amaxes(launch), self.layout), self.layout.amax_dim
        scales = scales.view(launch.groups.number + 1 if launch.groups and dim != 1 else 1, -1)
        if dim is not None:
            span = rows if dim else columns
            scales = scales[:, as_slice(span)]
            scales = F.pad(scales, (0, len(span) - scales.shape[1]), value=1.0)
        return scales.t() if dim == 1 else scales if group is None else scales[group]

    def _blocks(
        self, launch: Launch, x: Tensor, rows: range, columns: range, is_defined: Tensor | None
    ) -> tuple[Tensor, Piece]:
        """The bytes of the window `x`, and the descales of its blocks."""
        layout, blocks, name = self._side_by_side, Blocks.of(self.layout), f"descale_{self.name}"
        assert blocks.height and blocks.width
        amaxes = largest(blocks.split(x))
        down = launch.arange(range(amaxes.shape[0]))[:, None] + rows.start // blocks.height
        across = launch.arange(range(amaxes.shape[1]))[None] + columns.start // blocks.width
        lines, along = (across, down) if layout.transposed else (down, across)
        ends = launch.ends
        if layout.groups and layout.transposed and ends is not None:
            ends = aligned_ends(ends, layout.groups.multiple)
        slots = scale_slots(layout, layout.shape(*launch.shape), lines, along, ends)
        kernels = launch.buffer(name)[slots]
        if launch.tolerance:  # take the kernel's own scale, if an amax that is near enough gives it
            implied = (reference.as_float32(kernels) * layout.format.max).nan_to_num()
            amaxes = implied.clamp(amaxes * (1 - _AMAX_NOISE), amaxes * (1 + _AMAX_NOISE))
        fp8, amaxes = reference.block_bytes(
            x, blocks, layout, reference.stored_amaxes(amaxes, layout)
        )
        descales = reference.descales(amaxes, layout)
        if launch.tolerance:
            descales = kernels.where(is_close(kernels, descales), descales)
        is_defined = None if is_defined is None else is_defined[:: blocks.height]
        return fp8, launch.piece(name, descales, slots, is_defined=is_defined)


def _padded_groups(launch: Launch, positions: range, multiple: int) -> tuple[Tensor, Tensor]:
    """For each position in a transposed copy: its group, and its row or -1 for padding."""
    assert launch.ends is not None
    ends, position = launch.ends.long(), launch.arange(positions)
    padded_ends = aligned_ends(ends, multiple).long()
    group = torch.searchsorted(padded_ends, position, right=True)
    row = position + F.pad(ends - padded_ends, (1, 0))[group]
    return group, row.where(row < F.pad(ends, (0, 1))[group], -1)
