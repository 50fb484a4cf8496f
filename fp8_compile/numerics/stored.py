"""A matrix kept as FP8 or 4-bit values with their descales, in plain torch.

Or a stack of them, one for each expert. Its "rows" are then those matrices, which share no scale.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.wrapper import is_traced
from fp8_compile.numerics import nvfp4, reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import FORMATS, decode, encode_numbers, pack, unpack
from fp8_compile.numerics.granularities import GRANULARITIES, OUTER_BY_ROW
from fp8_compile.numerics.layouts import Layout, round_up

_MOST_AT_ONCE = 2**26  # elements of a stack, each of which takes a float32 while it is cast
Box = tuple[slice, ...]  # a start and a stop along each dimension but the first


def row_by_row(layout: Layout) -> Layout:
    """`layout` with blocks one row high. Each takes a copy of its descale, which loses nothing."""
    if len(layout.levels) == 2:
        return replace(layout, granularity=OUTER_BY_ROW)
    wanted = 1, layout.scheme.along, layout.scheme.dtype
    names = (
        name for name, (x, *_) in GRANULARITIES.items() if (x.across, x.along, x.dtype) == wanted
    )
    return replace(layout, granularity=next(names))


def part_shapes(shape: Sequence[int], layout: Layout) -> list[tuple[int, ...]]:
    """Those of `Stored.parts`, for a matrix or a stack of this `shape`."""
    *rest, columns = shape
    if layout.format.per_byte > 1:
        columns = round_up(columns, layout.block[1]) // layout.format.per_byte
    return [(*rest, columns), *(blocks.grid_of(shape) for blocks in Blocks.of_levels(layout))]


@dataclass(frozen=True, eq=False)
class Stored:
    data: Tensor  # uint8. Narrower values are packed, and each row padded to whole blocks
    descales: Tensor  # one for each block, as a matrix; zero where nothing has been written
    layout: Layout
    outer: Tensor | None = None  # the same for any second level of scales
    columns: int | None = None  # of packed values, without the padding

    @staticmethod
    def of(
        values: Tensor,
        layout: Layout,
        first_row: int = 0,
        amaxes: Tensor | None = None,
        outer: Tensor | None = None,
    ) -> Stored:
        """`values` cast to `layout`.

        The blocks' `amaxes` and the `outer` descales are given if other rows share them.
        """
        is_large = values.numel() > _MOST_AT_ONCE and not is_traced(values)
        if values.dim() == 3 and len(values) > 1 and is_large:
            given = ((None, None) if x is None else x.chunk(2) for x in (amaxes, outer))
            halves = zip(values.chunk(2), *given, strict=True)
            first, second = (Stored.of(half, layout, 0, *own) for half, *own in halves)
            return first.with_parts(*map(torch.cat, zip(first.parts, second.parts, strict=True)))
        blocks = Blocks.sharing(layout, first_row if values.dim() == 2 else 0)[0]
        if len(layout.levels) == 2:
            return _of_two_levels(values, layout, blocks, amaxes, outer)
        data, amaxes = reference.block_bytes(values, blocks, layout, amaxes)
        data, descales = data.contiguous(), reference.descales(amaxes, layout)
        if blocks.rows_above:
            return Stored(data, blocks.spread(descales, len(data)).clone(), row_by_row(layout))
        return Stored(data, descales, layout)

    @staticmethod
    def zeros(shape: Sequence[int], layout: Layout, device: torch.device) -> Stored:
        dtypes = torch.uint8, *(level.dtype for level in layout.levels)
        parts = zip(part_shapes(shape, layout), dtypes, strict=True)
        data, descales, *outer = (torch.zeros(x, dtype=dtype, device=device) for x, dtype in parts)
        if outer:
            return Stored(data, descales, layout, outer[0], shape[-1])
        return Stored(data, descales, layout)

    @property
    def is_stack(self) -> bool:
        return self.data.dim() == 3

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return *self.data.shape[:-1], self.data.shape[-1] if self.columns is None else self.columns

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The data, and then each level's descales."""
        both = self.data, self.descales
        return both if self.outer is None else (*both, self.outer)

    def with_parts(self, *parts: Tensor, layout: Layout | None = None) -> Stored:
        """One as wide, from other `parts`."""
        data, descales, outer, *_ = *parts, None
        assert data is not None and descales is not None
        return Stored(data, descales, layout or self.layout, outer, self.columns)

    def map(self, function: Callable[[Tensor], Tensor]) -> Stored:
        return self.with_parts(*map(function, self.parts))

    def multiplied(self, factors: Tensor) -> Tensor:
        format = self.layout.format
        if format.per_byte == 1:
            return Blocks.of(self.layout).multiply(self.data.view(format.dtype).float(), factors)
        values, unit = decode(self.data, format)
        return Blocks.of(self.layout).multiply(values * unit, factors)[..., : self.columns]

    def _factors(self) -> Tensor:
        """Each block's descale, over all levels."""
        factors = reference.as_float32(self.descales)
        return factors if self.outer is None else factors * self.outer

    def values(self) -> Tensor:
        return self.multiplied(self._factors())

    def scaled(self, exact: Tensor) -> Tensor:
        """`exact` under these scales, as it would be before rounding."""
        return Blocks.of(self.layout).multiply(exact, 1 / self._factors())

    def copy(self, device: torch.device | None = None) -> Stored:
        return self.map(lambda part: part.to(device, copy=True).contiguous())

    def split(self) -> Stored:
        """The same values, with descales for each row."""
        if self.is_stack or row_by_row(self.layout) == self.layout:
            return self
        lines = (each.contiguous().clone() for each in self.lines())
        return self.with_parts(self.data, *lines, layout=row_by_row(self.layout))

    def lines(self) -> list[Tensor]:
        """Each level's descales, with a line for each row of each matrix."""
        levels = zip(Blocks.of_levels(self.layout), self.parts[1:], strict=True)
        return [blocks.spread(grid, self.data.shape[-2]) for blocks, grid in levels]

    def rows(self, start: int, stop: int) -> Stored:
        if (start, stop) == (0, len(self.data)):
            return self
        if self.is_stack:
            return self.map(lambda part: part[start:stop].detach())
        if Blocks.sharing(self.layout, start)[0].rows_above:
            return self.split().rows(start, stop)
        levels = zip(Blocks.of_levels(self.layout, start), self.parts[1:], strict=True)
        grids = (blocks.within(grid, stop - start).detach() for blocks, grid in levels)
        return self.with_parts(self.data[start:stop].detach(), *grids)

    def within(self, box: Box) -> Stored | None:
        """The same bytes and scales for that part of each row, unless it starts inside a block.

        Packed values must also end with a block.
        """
        if any(_blocks_in(box, blocks) is None for blocks in Blocks.sharing(self.layout)):
            return None
        rows, columns = slice(None), self.columns
        grids = [
            grid[(rows, *(_blocks_in(box, blocks) or ()))]
            for blocks, grid in zip(Blocks.of_levels(self.layout), self.parts[1:], strict=True)
        ]
        if columns is not None:
            if box[-1].stop % nvfp4.BLOCK and box[-1].stop != columns:
                return None
            columns = box[-1].stop - box[-1].start
        data = self.data[(rows, *self.bytes_in(box))]
        return replace(self.with_parts(data, *grids), columns=columns)

    def bytes_in(self, box: Box) -> Box:
        """Where the data has that part of each row, with any padding of its last block."""
        if (count := self.layout.format.per_byte) == 1:
            return box
        stop = round_up(box[-1].stop, nvfp4.BLOCK)
        return *box[:-1], slice(box[-1].start // count, stop // count)

    @staticmethod
    def joined(parts: Sequence[tuple[Box, Stored]], shape: Sequence[int]) -> Stored:
        """The inverse of `within`, for `parts` that fill `shape`.

        Where several share a block, it has their largest descale, and the others round again.
        """
        whole = Stored.zeros(shape, parts[0][1].layout, parts[0][1].data.device)
        places = [(whole.within(box), part) for box, part in parts]
        for place, part in places:
            assert place
            place.parts[-1].copy_(torch.maximum(place.parts[-1], part.parts[-1]))
        for place, part in places:
            assert place
            for own, new in zip(place.parts, part.rescaled(place.parts[-1]).parts, strict=True):
                own.copy_(new)
        return whole

    def rescaled(self, descales: Tensor) -> Stored:
        """Under no smaller `descales` at its last level. Values round again where those differ."""
        if self.outer is not None:
            return self.under(descales, self.layout)
        ratios = reference.as_float32(self.descales) / reference.as_float32(descales)
        values = self.multiplied(torch.where(self.descales == descales, 1.0, ratios))
        return Stored(reference.convert(values, self.layout.format), descales, self.layout)

    def holding(self, values: Tensor) -> Stored | None:
        """`values` under the present scales, if those lose nothing of them."""
        data = reference.convert(self.scaled(values), self.layout.format)
        if self.columns is not None:
            data = pack(F.pad(data, (0, -self.columns % nvfp4.BLOCK)))
        new = replace(self, data=data)
        return new if torch.equal(new.values().to(values.dtype), values) else None

    def padded(self, rows: int) -> Stored:
        if rows == len(self.data):
            return self
        shapes = part_shapes((rows, *self.shape[1:]), self.layout)
        sides, parts = (0, 0) * (self.data.dim() - 1), zip(self.parts, shapes, strict=True)
        return self.with_parts(*(F.pad(x, (*sides, 0, shape[0] - len(x))) for x, shape in parts))

    def unsplit(self, layout: Layout) -> tuple[Stored, Tensor]:
        """A split matrix's bytes under the largest descale in each block of `layout`, and whether
        all the rows have theirs already, so that those are the same values."""
        grids, agreeing = [], []
        levels = Blocks.sharing(layout), Blocks.of_levels(layout), self.parts[1:]
        for sharing, kept, lines in zip(*levels, strict=True):
            largest = _largest_within(lines, sharing)
            spread = sharing.spread(largest, len(lines))
            agreeing.append(((lines == spread) | (lines == 0)).all())
            grids.append(largest if kept == sharing else spread.contiguous())
        return self.with_parts(self.data, *grids, layout=layout), torch.stack(agreeing).all()

    def merged(self, layout: Layout) -> Stored:
        """A split matrix back in `layout`. Rows below their block's descale round again."""
        joined, _ = self.unsplit(layout)
        if joined.outer is not None:
            return self.under(joined.outer, layout)
        by_row = self.rescaled(Blocks.of(layout).spread(joined.descales, len(self.data)))
        return replace(joined, data=by_row.data)

    def under(self, outer: Tensor, layout: Layout) -> Stored:
        """In a `layout` of two levels, with `outer` descales that are no smaller than its own.

        Blocks whose scale is the same keep their bytes, and the others round again.
        """
        assert self.outer is not None
        rows, sharing = self.data.shape[-2], Blocks.sharing(layout)[0]
        ratios = torch.where(self.outer == outer, 1.0, self.outer / outer)
        inner = reference.as_float32(self.descales) * ratios
        shared = sharing.spread(_largest_within(inner, sharing), rows)
        descales = encode_numbers(shared, FORMATS["e4m3fn"]).view(torch.int8).contiguous()
        values, unit = decode(self.data, layout.format)
        values = Blocks.of(layout).multiply(values * unit, inner)
        data = nvfp4.quantize(values, descales, torch.ones_like(outer))
        is_kept = (inner == reference.as_float32(descales)) | (descales == 0)
        is_kept = is_kept.repeat_interleave(nvfp4.BLOCK // layout.format.per_byte, -1)
        return Stored(torch.where(is_kept, self.data, data), descales, layout, outer, self.columns)

    def rounds_from(self, exact: Tensor) -> Tensor:
        """Where the stored value is what `exact` rounds to."""
        format, scaled = self.layout.format, self.scaled(exact)
        codes = self.data if format.per_byte == 1 else unpack(self.data)[..., : self.columns]
        # That is the scale only to its last bit, which can decide a tie.
        low, high = (
            reference.convert(scaled * (1 + nudge), format) for nudge in (-(2.0**-20), 2.0**-20)
        )
        in_range = scaled.abs() <= 2.0 ** (format.max_exponent + 1)
        return in_range & ((low == codes) | (high == codes))


def own_outer(values: Tensor, layout: Layout) -> Tensor:
    """The outer descales that `values` get when they share them with nothing."""
    split = Blocks.of_levels(layout)[1].split(values)
    return nvfp4.outer_descales(reference.block_amaxes(split, layout))


def _of_two_levels(
    values: Tensor, layout: Layout, blocks: Blocks, amaxes: Tensor | None, outer: Tensor | None
) -> Stored:
    *_, rows, columns = values.shape
    outer = own_outer(values, layout) if outer is None else outer
    amaxes = reference.block_amaxes(blocks.split(values), layout) if amaxes is None else amaxes
    inner = nvfp4.block_descales(blocks.spread(amaxes, rows), outer).contiguous()
    data = nvfp4.quantize(F.pad(values.float(), (0, -columns % nvfp4.BLOCK)), inner, outer)
    held = Stored(data.contiguous(), inner, layout, outer, columns)
    return held.split() if blocks.rows_above else held


def _blocks_in(box: Box, blocks: Blocks) -> Box | None:
    """The `blocks` that `box` touches, unless it starts inside one that is not the whole extent."""
    found = []
    for dim, span in enumerate(box, 1):
        side = blocks.side(dim, len(box) + 1)
        if side and span.start % side:
            return None
        found.append(slice(span.start // side, -(-span.stop // side)) if side else slice(None))
    return tuple(found)


def _largest_within(lines: Tensor, blocks: Blocks) -> Tensor:
    """The grid of `blocks`, from a line of descales for each row."""
    rows = lines.shape[-2]
    down, height = blocks.grid(rows, 1)[0], blocks.height or max(rows, 1)
    return F.pad(lines, (0, 0, 0, down * height - rows)).unflatten(-2, (down, height)).amax(-2)
