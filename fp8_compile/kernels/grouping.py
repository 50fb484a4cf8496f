"""The Triton functions that find a tile's group. Only generated source imports this.

A band is a row of tiles. A position is a row's place once the groups are padded. Those of the cast
kernel give the group, the tile's first row, the group's last row, and the positions at which the
tile starts, and the group starts and ends.
"""

import triton
import triton.language as tl


@triton.jit
def even_group(
    band: tl.tensor, rows: tl.tensor, padded_rows: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    bands = (padded_rows + TILE_ROWS - 1) // TILE_ROWS
    group, skipped = band // bands, band % bands * TILE_ROWS
    start = group * padded_rows
    first_row, last_row = group * rows + skipped, (group + 1) * rows
    return group, first_row, last_row, start + skipped, start, start + padded_rows


@triton.jit
def ragged_group(
    ends: tl.tensor,
    band: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    MULTIPLE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    # Each group has spare bands, for its padding. The rows after the last group count as one more.
    SPARE: tl.constexpr = (MULTIPLE + TILE_ROWS - 1) // TILE_ROWS
    each = tl.arange(0, LANES)
    stops = tl.load(ends + each, mask=each < COUNT, other=0)
    is_before = (stops // TILE_ROWS + (each + 1) * SPARE <= band) & (each < COUNT)
    group = tl.sum(is_before.to(tl.int32))
    top = tl.load(ends + group - 1, mask=group > 0, other=0)
    last_row = tl.minimum(tl.load(ends + group, mask=group < COUNT, other=rows), rows)
    skipped = (band - top // TILE_ROWS - group * SPARE) * TILE_ROWS
    heights = stops - tl.load(ends + each - 1, mask=(each > 0) & (each < COUNT), other=0)
    padded = (tl.maximum(heights, 1) + MULTIPLE - 1) // MULTIPLE
    start = tl.sum(tl.where(each < group, padded, 0)) * MULTIPLE
    own = (tl.maximum(last_row - top, 1) + MULTIPLE - 1) // MULTIPLE
    end = start + (group < COUNT).to(tl.int32) * own * MULTIPLE
    return group, (top + skipped).to(band.dtype), last_row, start + skipped, start, end


@triton.jit
def spare_scale_rows(
    ends: tl.tensor, group: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    # Those before this group's, where each group has whole tiles of 128 rows of swizzled scales.
    each = tl.arange(0, LANES)
    stops = tl.load(ends + each, mask=each < COUNT, other=0)
    heights = stops - tl.load(ends + each - 1, mask=(each > 0) & (each < COUNT), other=0)
    return tl.sum(tl.where(each < group, -heights & 127, 0))


@triton.jit
def even_bands(bands: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    # How many of all the `bands` `even_group` gives to each group.
    return tl.where(tl.arange(0, LANES) < COUNT, bands // COUNT, 0).to(tl.int32)


@triton.jit
def ragged_bands(
    ends: tl.tensor,
    bands: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    MULTIPLE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tensor:
    # The same for `ragged_group`.
    SPARE: tl.constexpr = (MULTIPLE + TILE_ROWS - 1) // TILE_ROWS
    each = tl.arange(0, LANES)
    tops = tl.load(ends + each - 1, mask=(each > 0) & (each <= COUNT), other=0)
    stops = tl.load(ends + each, mask=each < COUNT, other=0)
    end = tl.where(each < COUNT, tl.minimum(stops // TILE_ROWS + (each + 1) * SPARE, bands), bands)
    own = end - (tops // TILE_ROWS + each * SPARE)
    return tl.where((each <= COUNT) & (own > 0), own, 0).to(tl.int32)


@triton.jit
def uniform_sum(x: tl.tensor) -> tl.tensor:
    # NVIDIA's sum of 32 integers is one instruction, whose result the compiler knows to be uniform.
    # Otherwise the GEMM's main loop is a fifth longer.
    return tl.sum(tl.sum(tl.reshape(x, (x.shape[0] // 32, 32)), 0))
