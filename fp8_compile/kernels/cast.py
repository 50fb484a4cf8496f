"""The cast kernel: one read of a matrix gives every FP8 copy of it that the GEMMs need."""

import math
import struct
from collections.abc import Callable, Sequence

from fp8_compile.kernels.template import Kernel, LaunchConfig, ceil_div, needs_64_bits, render
from fp8_compile.numerics.layouts import Layout, Size
from fp8_compile.numerics.reference import MIN_AMAX

# Enough to keep a GPU's memory busy on the one step that has no history.
FIRST_AMAX_PROGRAMS = 512


def _tiles(*shapes: tuple[int, int, int]) -> tuple[LaunchConfig, ...]:
    return tuple(
        LaunchConfig((("TILE_ROWS", rows), ("TILE_COLUMNS", columns)), warps)
        for rows, columns, warps in shapes
    )


def _configs(layouts: Sequence[Layout]) -> tuple[LaunchConfig, ...]:
    """Each thread holds at least 16 elements, so that FP8 stores are 16 bytes wide."""
    if any(layout.has_block_scales and layout.block[1] == 128 for layout in layouts):
        return _tiles((128, 128, 8), (128, 128, 16))
    return _tiles((64, 128, 4), (64, 64, 4), (128, 64, 4), (128, 128, 8))


def _source_sizes(shape: Sequence[Size], strides: Sequence[Size]) -> dict[str, Size]:
    names = ("rows", "columns", "row_stride", "column_stride")
    return dict(zip(names, (*shape, *strides), strict=True))


def _source_extent(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    return (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1]


def cast_kernel(
    shape: Sequence[Size],
    strides: Sequence[Size],
    layouts: Sequence[Layout],
    simplify: Callable[[Size], Size],
    *,
    with_amax: bool,
    mirrored: bool,
    truncates_to_float16: bool,
) -> Kernel:
    """Takes X, then for layout i `scale_i` (read) or `descale_i` (written), and `data_i`.

    If `mirrored`, the second layout is the first transposed, and has no scale of its own.
    """
    sizes = _source_sizes(shape, strides)
    extents = [_source_extent(shape, strides)]
    covered = [1, 1]  # the multiples that the tiles must reach, to write the padding too
    for index, layout in enumerate(layouts):
        rows, columns = layout.shape(*shape)
        sizes |= {f"rows_{index}": rows, f"columns_{index}": columns}
        extents.append(rows * columns)
        if layout.has_block_scales:
            _, (across, along) = layout.scale_geometry(rows, columns)
            sizes |= {f"across_{index}": across, f"along_{index}": along}
        multiples = layout.multiples[::-1] if layout.transposed else layout.multiples
        covered = [math.lcm(a, b) for a, b in zip(covered, multiples, strict=True)]
    rows, columns = (ceil_div(size, m) * m for size, m in zip(shape, covered, strict=True))
    sizes["covered_columns"] = columns
    return render(
        "fp8_cast",
        {name: simplify(size) for name, size in sizes.items()},
        _configs(layouts),
        lambda tile: ceil_div(rows, tile["TILE_ROWS"]) * ceil_div(columns, tile["TILE_COLUMNS"]),
        layouts=layouts,
        with_amax=with_amax,
        mirrored=mirrored,
        truncates_to_float16=truncates_to_float16,
        wide=needs_64_bits(*map(simplify, extents)),
        min_amax=MIN_AMAX,
        float32=lambda number: struct.unpack("f", struct.pack("f", number))[0],
    )


def first_amax_kernel(shape: Sequence[Size], strides: Sequence[Size]) -> Kernel:
    """Takes X, `past` and `partials`. Reads X only if `past` says that there is no history."""
    return render(
        "fp8_first_amax",
        _source_sizes(shape, strides),
        _tiles((32, 128, 4)),
        lambda tile: FIRST_AMAX_PROGRAMS,
        programs_launched=FIRST_AMAX_PROGRAMS,
        wide=needs_64_bits(_source_extent(shape, strides)),
    )
