"""The step from a tile to one FP8 copy and its descales."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from fp8_compile.kernels.steps.base import Input, Lines, Output, Step, Value
from fp8_compile.kernels.steps.values import GroupTiles
from fp8_compile.kernels.tile import Axis, Scope
from fp8_compile.kernels.windows import Launch, Part, Piece, as_slice, is_close
from fp8_compile.numerics import casting, reference
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.groups import aligned_ends
from fp8_compile.numerics.layouts import EXPONENT_STEPS, SCALE_TILE, Groups, Layout, Size, round_up
from fp8_compile.numerics.slots import scale_slots

AMAX_NOISE = 2.0**-6  # two steps of bfloat16


def scale_of(amax: str, layout: Layout) -> str:
    """The call that gives a float32 scale."""
    if layout.rounding == "exact":
        return f"exact_scale({amax}, {layout.format.max})"
    return f"power_of_two_scale({amax}, {layout.format.max}, {EXPONENT_STEPS[layout.rounding]})"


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
        return [
            f"data_{self.name}",
            *[f"descale_{owner}", f"outer_{owner}"][: len(self.layout.levels)],
        ]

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
            yield from self.scale_blocks(scope, along)
            yield from self._store_block_descales(scope)
            blocks = f"{q}_blocks * tl.expand_dims({q}_scale, {along.dim + 1})"
            scaled = f"tl.reshape({blocks}, (TILE_ROWS, TILE_COLUMNS))"
        elif layout.takes_amax and not self.shares_descale:
            yield from self._line_scales(scope)
            scaled = f"{scaled} * {lines.spread(f'{q}_scale')}"
        if self.same_bytes_as:
            same = self.same_bytes_as
            yield f"{q} = {f'converted_already({same})' if layout.transposed else same}"
        else:
            yield from self.convert(scope, scaled, along)
        if (count := layout.format.per_byte) > 1:
            yield f"{q}_byte = {along.first} // {count} + tl.arange(0, {along.side} // {count})"
            along = Axis(
                f"{q}_byte", along.dim, f"{along.end} // {count}", f"{along.start} // {count}"
            )
            width = f"({width} // {count})"
        data = f"data_{q}{scope.suffix}"
        row, column = f"{lines.name}[:, None]", f"{along.name}[None, :]"
        if layout.is_stacked:
            data, along = f"{data} + group * {lines.end} * {width}", along._replace(end=width)
            column = f"({along.name} - {along.start})[None, :]"
        mask = f", mask=({row} < {lines.end}) & ({column} < {along.end})" * scope.tile.is_ragged
        value = f"tl.trans({q})" if layout.transposed else q
        yield f"tl.store({data} + {row} * {width} + {column}, {value}{mask})"

    def convert(self, scope: Scope, scaled: str, along: Axis) -> Lines:
        """Defines its name: the tile's bytes, not yet transposed."""
        q, data = self.name, f"data_{self.name}{scope.suffix}"
        if isinstance(scope.architecture, str):
            yield f"{q} = clamp_to_fp8({scaled}, {data}, {self.layout.format.max})"
        else:
            yield f"{q} = to_fp8({scaled}, {data})"
        if self.layout.transposed:
            yield f"{q} = converted_already({q})"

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

    def scale_blocks(self, scope: Scope, along: Axis) -> Lines:
        """Defines its name with `_blocks`, and their `_scale` and `_descale`."""
        q, layout, (height, length) = self.name, self.layout, self.layout.block
        yield f"{q}_blocks = in_blocks({self.matrix}, {length}, {along.dim})"
        yield f"{q}_amax = block_amaxes({q}_blocks, {along.dim}, {height > 1})"
        if layout.scheme.is_e8m0:
            rounds_up = layout.rounding == "ceil"
            yield f"{q}_descale = e8m0_descale({q}_amax, {layout.format.max}, {rounds_up})"
            yield f"{q}_scale = e8m0_inverse({q}_descale)"
        else:
            yield f"{q}_scale = {scale_of(f'{q}_amax', layout)}"
            yield f"{q}_descale = {_descale_of(f'{q}_scale', f'{q}_amax', layout)}"

    def _store_block_descales(self, scope: Scope) -> Lines:
        q, layout, (height, length) = self.name, self.layout, self.layout.block
        lines, along, width = scope.axes_of(q, layout)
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
        layout = self.layout
        yield from self.written_whole(launch)
        for part in launch.parts(self, self._extent(launch), pads_groups=layout.transposed):
            is_defined = None
            if layout.groups and layout.transposed and part.groups is not None:
                is_defined = (part.groups < layout.groups.number)[:, None]
            if layout.has_block_scales:
                slots = self._slots(launch, part)
                kernels = launch.buffer(self.results[1])[slots] if launch.tolerance else None
                values, descales = self.cast_blocks(launch, part, kernels)
                own = None if is_defined is None else is_defined[:: layout.block[1]]
                yield launch.piece(self.results[1], descales, slots, is_defined=own)
            else:
                x = part.values.mul_(self._scales(launch, part)) if layout.levels else part.values
                values = reference.convert(x, layout.format)
            yield from self._data(launch, part, values, is_defined)

    def _data(
        self, launch: Launch, part: Part, values: Tensor, is_defined: Tensor | None
    ) -> Iterator[Piece]:
        """The pieces that hold `values`, the bytes of a `part`."""
        format, data = self.layout.format, launch.buffer(self.results[0])
        down, across = (format.per_byte, 1) if self.layout.transposed else (1, format.per_byte)
        start, left = part.rows.start // down, part.columns.start // across
        for matrix, top in self._as_source(launch, data):
            first, last = (
                max(start, top // down),
                min(start + len(values), top // down + len(matrix)),
            )
            if first < last and left < matrix.shape[1]:
                own = slice(first - start, last - start)
                found = values.view(data.dtype)[own, : matrix.shape[1] - left]
                index = (
                    slice(first - top // down, last - top // down),
                    slice(left, left + found.shape[1]),
                )
                yield Piece(
                    self.results[0] + launch.suffix, matrix, index, found, launch.tolerance,
                    step=2.0**-format.mantissa_bits, is_packed=format.per_byte > 1,
                    is_defined=None if is_defined is None else is_defined[::down][own],
                )  # fmt: skip

    @property
    def _side_by_side(self) -> Layout:
        """Its layout, had it not stacked its transposes. That has the same descales."""
        return replace(self.layout, is_stacked=False)

    def _extent(self, launch: Launch) -> tuple[int, int]:
        """How far it writes data or descales: down the source's padded rows, and across them."""
        layout = self._side_by_side
        height, width = layout.shape(*launch.shape)
        if layout.groups and not layout.transposed:  # rows of padding belong to no group
            multiple = SCALE_TILE[1] * layout.block[1] if layout.swizzled else 1
            return launch.shape[0], round_up(width, multiple)
        return (width, height) if layout.transposed else (height, width)

    def _as_source(self, launch: Launch, data: Tensor) -> list[tuple[Tensor, int]]:
        """The matrices in `data` as the source has them, each with the row at which it starts."""
        if not (self.layout.groups and self.layout.is_stacked):
            return [(data.t() if self.layout.transposed else data, 0)]
        stack = data.unflatten(0, (self.layout.groups.number, -1)).mT
        return [(x, n * self._extent(launch)[0] // len(stack)) for n, x in enumerate(stack)]

    def written_whole(self, launch: Launch) -> Iterator[Piece]:
        """The descales that follow from the amaxes that it is given."""
        if self.layout.takes_amax and not self.shares_descale:
            found = casting.line_descales(
                self.amaxes(launch), self.layout, launch.shape, launch.ends
            )
            yield launch.piece(self.results[1], found)

    def amaxes(self, launch: Launch) -> Tensor:
        if isinstance(self.amax, Input):
            return launch.input(self.amax)
        return launch.buffer(f"used_{self.amax}")

    def _scales(self, launch: Launch, part: Part) -> Tensor:
        """To be broadcast over the `part`."""
        scales, dim = reference.factors(self.amaxes(launch), self.layout), self.layout.amax_dim
        scales = scales.view(launch.groups.number + 1 if launch.groups and dim != 1 else 1, -1)
        if dim is not None:
            span = part.rows if dim else part.columns
            scales = scales[:, as_slice(span)]
            scales = F.pad(scales, (0, len(span) - scales.shape[1]), value=1.0)
        return scales.t() if dim == 1 else scales if part.groups is None else scales[part.groups]

    def _slots(self, launch: Launch, part: Part) -> Tensor:
        """Where the descales of its blocks lie."""
        blocks = Blocks.of(self.layout)
        down, across = (
            launch.arange(range(span.start // side, round_up(span.stop, side) // side))
            for span, side in ((part.rows, blocks.height or 1), (part.columns, blocks.width or 1))
        )
        places = (
            (across[None], down[:, None])
            if self.layout.transposed
            else (down[:, None], across[None])
        )
        layout, ends = self._side_by_side, launch.ends
        if layout.groups and layout.transposed and ends is not None:
            ends = aligned_ends(ends, layout.groups.multiple)
        return scale_slots(layout, layout.shape(*launch.shape), *places, ends)

    def cast_blocks(self, launch: Launch, part: Part, kernels: Tensor | None) -> list[Tensor]:
        """Its bytes and descales. It takes the `kernels` descales where those are near enough."""
        layout, blocks, x = self.layout, Blocks.of(self.layout), part.values
        amaxes = largest(blocks.split(x))
        if kernels is not None:
            implied = (reference.as_float32(kernels) * layout.format.max).nan_to_num()
            amaxes = implied.clamp(amaxes * (1 - AMAX_NOISE), amaxes * (1 + AMAX_NOISE))
        data, amaxes = reference.block_bytes(
            x, blocks, layout, reference.stored_amaxes(amaxes, layout)
        )
        descales = reference.descales(amaxes, layout)
        return [
            data,
            descales if kernels is None else kernels.where(is_close(kernels, descales), descales),
        ]
