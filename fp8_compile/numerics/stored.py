"""A matrix kept as FP8 bytes and descales, in plain torch.

Or a stack of them, one for each expert. Its "rows" are then those matrices, which share no scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.granularities import GRANULARITIES
from fp8_compile.numerics.layouts import Layout

_MOST_AT_ONCE = 2**26  # elements of a stack, each of which takes a float32 while it is cast
Box = tuple[slice, ...]  # a start and a stop along each dimension but the first


def row_by_row(layout: Layout) -> Layout:
    """`layout` with blocks one row high. Each takes a copy of its descale, which loses nothing."""
    wanted = 1, layout.scheme.along, layout.scheme.dtype
    names = (
        name for name, (x, *_) in GRANULARITIES.items() if (x.across, x.along, x.dtype) == wanted
    )
    return replace(layout, granularity=next(names))


@dataclass(frozen=True, eq=False)
class Stored:
    data: Tensor  # uint8
    descales: Tensor  # one for each block, as a matrix; zero where nothing has been written
    layout: Layout

    @staticmethod
    def of(
        values: Tensor, layout: Layout, first_row: int = 0, amaxes: Tensor | None = None
    ) -> Stored:
        """`values` cast to `layout`. `amaxes` are given if other ranks hold parts of its blocks."""
        if values.dim() == 3 and len(values) > 1 and values.numel() > _MOST_AT_ONCE:
            halves = zip(
                values.chunk(2), (None, None) if amaxes is None else amaxes.chunk(2), strict=True
            )
            parts = [Stored.of(half, layout, amaxes=own) for half, own in halves]
            data, descales = map(
                torch.cat, zip(*((x.data, x.descales) for x in parts), strict=True)
            )
            return Stored(data, descales, layout)
        blocks = Blocks.of(layout, first_row if values.dim() == 2 else 0)
        data, amaxes = reference.block_bytes(values, blocks, layout, amaxes)
        data, descales = data.contiguous(), reference.descales(amaxes, layout)
        if blocks.rows_above:
            return Stored(data, blocks.spread(descales, len(data)).clone(), row_by_row(layout))
        return Stored(data, descales, layout)

    @staticmethod
    def zeros(shape: Sequence[int], layout: Layout, device: torch.device) -> Stored:
        return Stored(
            torch.zeros(tuple(shape), dtype=torch.uint8, device=device),
            torch.zeros(
                Blocks.of(layout).grid_of(shape), dtype=layout.descale_dtype, device=device
            ),
            layout,
        )

    @property
    def is_stack(self) -> bool:
        return self.data.dim() == 3

    def multiplied(self, factors: Tensor) -> Tensor:
        values = self.data.view(self.layout.format.dtype).float()
        return Blocks.of(self.layout).multiply(values, factors)

    def values(self) -> Tensor:
        return self.multiplied(reference.as_float32(self.descales))

    def copy(self, device: torch.device | None = None) -> Stored:
        parts = (each.to(device, copy=True).contiguous() for each in (self.data, self.descales))
        return Stored(next(parts), next(parts), self.layout)

    def split(self) -> Stored:
        """The same values, with descales for each row."""
        if self.is_stack or row_by_row(self.layout) == self.layout:
            return self
        descales = Blocks.of(self.layout).spread(self.descales, len(self.data)).contiguous().clone()
        return Stored(self.data, descales, row_by_row(self.layout))

    def rows(self, start: int, stop: int) -> Stored:
        if (start, stop) == (0, len(self.data)):
            return self
        blocks = Blocks(1, None, start) if self.is_stack else Blocks.of(self.layout, start)
        if blocks.rows_above:
            return self.split().rows(start, stop)
        descales = blocks.within(self.descales, stop - start)
        return Stored(self.data[start:stop].detach(), descales.detach(), self.layout)

    def within(self, box: Box) -> Stored | None:
        """The same bytes and scales for that part of each row, unless it starts inside a block."""
        if (blocks := _blocks_in(box, self.layout)) is None:
            return None
        rows = slice(None)
        return Stored(self.data[(rows, *box)], self.descales[(rows, *blocks)], self.layout)

    @staticmethod
    def joined(parts: Sequence[tuple[Box, Stored]], shape: Sequence[int]) -> Stored:
        """The inverse of `within`, for `parts` that fill `shape`.

        Where several share a block, it has their largest descale, and the others round again.
        """
        whole = Stored.zeros(shape, parts[0][1].layout, parts[0][1].data.device)
        places = [(whole.within(box), part) for box, part in parts]
        for place, part in places:
            assert place
            place.descales.copy_(torch.maximum(place.descales, part.descales))
        for place, part in places:
            assert place
            place.data.copy_(part.rescaled(place.descales).data)
        return whole

    def rescaled(self, descales: Tensor) -> Stored:
        """Under `descales` that are no smaller. Values round again where those differ."""
        ratios = reference.as_float32(self.descales) / reference.as_float32(descales)
        values = self.multiplied(torch.where(self.descales == descales, 1.0, ratios))
        return Stored(reference.convert(values, self.layout.format), descales, self.layout)

    def holding(self, values: Tensor) -> Stored | None:
        """`values` under the present scales, if those lose nothing of them."""
        scaled = Blocks.of(self.layout).multiply(values, 1 / reference.as_float32(self.descales))
        new = replace(self, data=reference.convert(scaled, self.layout.format))
        return new if torch.equal(new.values().to(values.dtype), values) else None

    def padded(self, rows: int) -> Stored:
        if rows == len(self.data):
            return self
        down = Blocks.of(self.layout).grid_of((rows, *self.data.shape[1:]))[0]
        sides = (0, 0) * (self.data.dim() - 1)
        data = F.pad(self.data, (*sides, 0, rows - len(self.data)))
        return Stored(
            data, F.pad(self.descales, (*sides, 0, down - len(self.descales))), self.layout
        )

    def merged_descales(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """From a split matrix, the largest descale in each block of `layout`, and whether all the
        rows have theirs already."""
        (rows, across), blocks = self.descales.shape, Blocks.of(layout)
        down, height = blocks.grid(rows, 1)[0], blocks.height or max(rows, 1)
        padded = F.pad(self.descales, (0, 0, 0, down * height - rows))
        largest = padded.view(down, height, across).amax(dim=1)
        agrees = (self.descales == blocks.spread(largest, rows)) | (self.descales == 0)
        return largest, agrees.all()

    def merged(self, layout: Layout) -> Stored:
        """A split matrix back in `layout`. Rows below their block's descale round again."""
        largest, _ = self.merged_descales(layout)
        by_row = self.rescaled(Blocks.of(layout).spread(largest, len(self.data)))
        return Stored(by_row.data, largest, layout)

    def rounds_from(self, exact: Tensor) -> Tensor:
        """Where the stored value is what `exact` rounds to."""
        format = self.layout.format
        scaled = Blocks.of(self.layout).multiply(exact, 1 / reference.as_float32(self.descales))
        # That is the scale only to its last bit, which can decide a tie.
        low, high = (
            reference.convert(scaled * (1 + nudge), format) for nudge in (-(2.0**-20), 2.0**-20)
        )
        in_range = scaled.abs() <= 2.0 ** (format.max_exponent + 1)
        return in_range & ((low == self.data) | (high == self.data))


def _blocks_in(box: Box, layout: Layout) -> Box | None:
    """The blocks that `box` touches, unless it starts inside one that is not the whole extent."""
    blocks = []
    for dim, span in enumerate(box, 1):
        side = Blocks.of(layout).side(dim, len(box) + 1)
        if side and span.start % side:
            return None
        blocks.append(slice(span.start // side, -(-span.stop // side)) if side else slice(None))
    return tuple(blocks)
