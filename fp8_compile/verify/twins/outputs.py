"""What a tile program writes, in plain torch. Nothing here waits for the device."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.kernels import program as steps
from fp8_compile.numerics import groups, history, reference
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.formats import magnitude_bits
from fp8_compile.numerics.layouts import Layout
from fp8_compile.verify.compare import Piece, Tolerance, is_close
from fp8_compile.verify.twins.values import Values, Window

_ALL: Any = ...
_AMAX_NOISE = 2.0**-6  # two steps of bfloat16
_SUMS = Tolerance(one_step_share=0.0)


def scale_slots(layout: Layout, shape: torch.Size, lines: Tensor, blocks: Tensor) -> Tensor:
    """Where FP8 data of this `shape` has the descales of these rows and columns of blocks."""
    if not layout.swizzled:
        across, along = layout.scale_geometry(*shape)[1]
        return lines * across + blocks * along
    tile = lines // 128 * (shape[1] // 128) + blocks // 4
    return tile * 512 + lines % 32 * 16 + lines // 32 % 4 * 4 + blocks % 4


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


@dataclass(frozen=True)
class Outputs:
    values: Values
    suffix: str
    tolerance: Tolerance | None  # of its values

    def pieces(self, kind: type[steps.Step] = steps.Step) -> Iterator[Piece]:
        """What the steps of this `kind` write."""
        writers: dict[type, Any] = {
            steps.Amax: self._amax,
            steps.ColumnSums: self._column_sums,
            steps.Pick: self._pick,
            steps.GuessScale: self._guess,
            steps.Quantize: self._quantize,
            steps.Store: self._store,
        }
        for step in self.writers():
            yield from writers[type(step)](step) if isinstance(step, kind) else ()

    def writers(self) -> list[Any]:
        """The steps that write. The two halves of a matrix have one between them."""
        writing = (step for step in self.values.program.steps if step.outputs(*self.values.shape))
        return list({step.name: step for step in writing}.values())

    def buffer(self, name: str) -> Tensor:
        return self.values.arguments[name + self.suffix]

    def parts(self, step: Any) -> list[steps.Matrix]:
        """Of the matrix that `step` takes."""
        program = self.values.program
        names = {twin.matrix for twin in program.all(type(step)) if twin.name == step.name}
        return [matrix for matrix in program.all(steps.Matrix) if matrix.name in names]

    def _whole(self, name: str, values: Tensor, *how: Any, **more: Any) -> Piece:
        buffer = self.buffer(name)
        return Piece(name + self.suffix, buffer, _ALL, values.view(buffer.shape), *how, **more)

    @functools.cached_property
    def _ends(self) -> Tensor:
        [bands] = self.values.program.all(steps.Bands)
        if bands.ends is not None:
            return self.values.input(bands.ends).long()
        return self.values.arange(range(1, bands.count + 1)) * (self.values.shape[0] // bands.count)

    def _groups_of(self, rows: range) -> Tensor:
        return torch.searchsorted(self._ends, self.values.arange(rows), right=True)

    def _padded_groups(self, positions: range, multiple: int) -> tuple[Tensor, Tensor]:
        """For each position in a transposed copy: its group, and its row or -1 for padding."""
        ends, position = self._ends, self.values.arange(positions)
        padded_ends = groups.aligned_ends(ends, multiple).long()
        group = torch.searchsorted(padded_ends, position, right=True)
        row = position + F.pad(ends - padded_ends, (1, 0))[group]
        return group, row.where(row < F.pad(ends, (0, 1))[group], -1)

    def _amax(self, step: steps.Amax) -> Iterator[Piece]:
        values, is_grouped = self.values, self.values.program.grouping is not None
        bits = torch.zeros_like(self.buffer(step.name), dtype=torch.int32)
        for rows, columns in values.windows(*values.shape):
            own = magnitude_bits(values.matrix(self.parts(step), rows, columns))
            if step.dim == 1:
                bits[as_slice(rows)].clamp_(min=own.amax(1))
                continue
            own = own if step.dim == 0 else own.amax(1, keepdim=True)
            table = bits.view(-1, values.shape[1] if step.dim == 0 else 1)
            table = table[:, as_slice(columns)] if step.dim == 0 else table
            if is_grouped:
                table.scatter_reduce_(0, self._groups_of(rows)[:, None].expand_as(own), own, "amax")
            else:
                table.clamp_(min=own.amax(0))
        yield self._whole(step.name, bits.view(torch.float32), self.tolerance)

    def _column_sums(self, step: steps.ColumnSums) -> Iterator[Piece]:
        buffer, height = self.buffer(step.name), step.height
        for rows, columns in self.values.windows(len(buffer) * height, buffer.shape[1]):
            matrix = self.values.matrix(self.parts(step), rows, columns)
            index = slice(rows.start // height, rows.stop // height), as_slice(columns)
            sums = matrix.unflatten(0, (-1, height)).sum(1)
            yield Piece(step.name + self.suffix, buffer, index, sums, self.tolerance or _SUMS)

    def _pick(self, step: steps.Pick) -> Iterator[Piece]:
        picked, counts = (torch.zeros_like(self.buffer(step.name)) for _ in range(2))
        for rows, columns in self.values.windows(*self.values.shape):
            window = Window(self.values, rows, columns)
            is_picked = window.whole(step.where) != 0
            picked[as_slice(rows)] += window.whole(step.value).where(is_picked, 0.0).sum(1)
            counts[as_slice(rows)] += is_picked.sum(1)
        yield self._whole(step.name, picked, self.tolerance, is_defined=counts == 1)

    def _store(self, step: steps.Store) -> Iterator[Piece]:
        height, width = self.values.shape
        buffer = self.buffer(step.name).view(height, 1 if step.by_row else width)
        for rows, columns in self.values.windows(height, width):
            if columns.start < buffer.shape[1]:
                stored = Window(self.values, rows, columns).whole(step.value)
                stored = stored[:, : buffer.shape[1]].to(buffer.dtype)
                index = as_slice(rows), as_slice(columns)
                yield Piece(step.name + self.suffix, buffer, index, stored, self.tolerance)

    def _guess(self, step: steps.GuessScale) -> Iterator[Piece]:
        """The scale that stands in the end. A guess, and its cache, change only the speed."""
        used = current = self.buffer(step.amax)
        is_grouped = self.values.program.grouping is not None
        if step.pasts:
            past = functools.reduce(torch.maximum, map(self.values.input, step.pasts))
            if is_grouped:
                used = history.amax_of_groups(past, current, step.role, step.margin)
            else:
                used = history.past_or_current(past, current, step.role)
        yield self._whole(f"used_{step.name}", used)
        if not is_grouped:
            scale = reference.scale(used, step.layout.format, step.layout.rounding, step.margin)
            yield self._whole(f"scale_{step.name}", scale)
            yield self._whole(f"descale_{step.name}", reference.descale(scale, current))

    def _quantize(self, step: steps.Quantize) -> Iterator[Piece]:
        layout, grouping, values = step.layout, self.values.program.grouping, self.values
        data, name = self.buffer(f"data_{step.name}"), f"data_{step.name}{self.suffix}"
        as_source = data.t() if layout.transposed else data
        scales = None if layout.has_block_scales else self._scales(step)
        if scales is not None:
            yield from self._group_descales(step) if grouping else self._descales(step, scales)
        for rows, columns in values.windows(*as_source.shape):
            group = sources = is_defined = None
            if grouping and layout.transposed:
                group, sources = self._padded_groups(rows, grouping.multiple)
                is_defined = (group < grouping.groups)[:, None]
            elif grouping:
                group = self._groups_of(rows)
            x = values.matrix(self.parts(step), rows, columns, sources)
            if scales is None:
                fp8, descales = self._blocks(step, x, rows, columns, is_defined)
                yield descales
            else:
                own = _scales_of(scales, layout, rows, columns, group)
                fp8 = reference.convert(x.mul_(own), layout.format)
            index, step_size = (
                (as_slice(rows), as_slice(columns)),
                2.0**-layout.format.mantissa_bits,
            )
            fp8 = fp8.view(data.dtype)
            yield Piece(name, as_source, index, fp8, self.tolerance, step_size, is_defined)

    def _amaxes(self, step: steps.Quantize) -> Tensor:
        if step.guessed:
            return self.buffer(f"used_{step.guessed}")
        assert step.amax is not None
        return self.values.input(step.amax)

    def _scales(self, step: steps.Quantize) -> Tensor:
        """Of the tensor or its lines, for each group if it has any."""
        layout = step.layout
        if grouping := self.values.program.grouping:
            scales = reference.factors(self._amaxes(step), layout)
            is_by_row = not (layout.has_one_scale or layout.transposed)
            return scales if is_by_row else scales.view(grouping.groups + 1, -1)
        if step.mirrors:
            return self._scales(next(x for x in self.writers() if x.name == step.mirrors))
        if step.guessed:
            return self.buffer(f"scale_{step.guessed}")
        if step.amax is not None:
            return reference.scale(self._amaxes(step), layout.format, layout.rounding, step.margin)
        if step.scale is not None:
            return self.values.input(step.scale)
        return torch.ones((), dtype=torch.float32, device=self.values.device)

    def _descales(self, step: steps.Quantize, scales: Tensor) -> Iterator[Piece]:
        if step.writes_scale:
            yield self._whole(f"scale_{step.name}", scales)
        if step.writes_descale:
            descales = reference.descale(scales, self._amaxes(step)).flatten()
            yield self._padded(f"descale_{step.name}", descales, filler=1.0)

    def _group_descales(self, step: steps.Quantize) -> Iterator[Piece]:
        layout, name, (rows, columns) = step.layout, f"descale_{step.name}", self.values.shape
        descales = reference.descales(self._amaxes(step), layout)
        if layout.transposed:
            count, height = self.buffer(name).shape
            descales = descales.view(count + 1, -1)[:count].expand(count, columns)
            yield self._whole(name, F.pad(descales, (0, height - columns)).contiguous())
        else:
            own = descales[self._groups_of(range(rows))] if layout.has_one_scale else descales
            yield self._padded(name, own, filler=1.0)

    def _padded(self, name: str, descales: Tensor, filler: float) -> Piece:
        """Those of rows that are only padding multiply zeros, and may be anything."""
        buffer = self.buffer(name).view(-1)
        is_defined = self.values.arange(range(len(buffer))) < len(descales)
        padded = F.pad(descales, (0, len(buffer) - len(descales)), value=filler)
        return Piece(name + self.suffix, buffer, _ALL, padded, is_defined=is_defined)

    def _blocks(
        self,
        step: steps.Quantize,
        x: Tensor,
        rows: range,
        columns: range,
        is_defined: Tensor | None,
    ) -> tuple[Tensor, Piece]:
        """The bytes of the window `x`, and the descales of its blocks."""
        layout, blocks, name = step.layout, Blocks.of(step.layout), f"descale_{step.name}"
        assert blocks.height and blocks.width
        amaxes = largest(blocks.split(x))
        down = self.values.arange(range(amaxes.shape[0]))[:, None] + rows.start // blocks.height
        across = self.values.arange(range(amaxes.shape[1]))[None] + columns.start // blocks.width
        lines, along = (across, down) if layout.transposed else (down, across)
        slots = scale_slots(layout, self.buffer(f"data_{step.name}").shape, lines, along)
        buffer = self.buffer(name)
        if self.tolerance:  # take the kernel's own scale, if an amax that is near enough gives it
            implied = (reference.as_float32(buffer[slots]) * layout.format.max).nan_to_num()
            amaxes = implied.clamp(amaxes * (1 - _AMAX_NOISE), amaxes * (1 + _AMAX_NOISE))
        fp8, amaxes = reference.block_bytes(
            x, blocks, layout, reference.stored_amaxes(amaxes, layout)
        )
        descales = reference.descales(amaxes, layout)
        if self.tolerance:
            descales = buffer[slots].where(is_close(buffer[slots], descales), descales)
        is_defined = None if is_defined is None else is_defined[:: blocks.height]
        return fp8, Piece(name + self.suffix, buffer, slots, descales, is_defined=is_defined)


def _scales_of(
    scales: Tensor, layout: Layout, rows: range, columns: range, group: Tensor | None
) -> Tensor:
    """Those of a window, to be broadcast over it. `group` has that of each of its rows."""
    if not layout.has_one_scale:
        span = columns if layout.transposed else rows
        scales = scales[..., as_slice(span)]
        scales = F.pad(scales, (0, len(span) - scales.shape[-1]), value=1.0)
        if not layout.transposed:
            return scales[:, None]
    return scales if group is None else scales[group]
