"""The cast kernel: it computes a matrix tile by tile, and writes its amaxes or its FP8 copies."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8_compile.kernels.jobs import SUMMED_ROWS, Job
from fp8_compile.kernels.template import (
    Kernel,
    LaunchConfig,
    ceil_div,
    needs_64_bits,
    render,
    tiles,
)
from fp8_compile.numerics.layouts import Size
from fp8_compile.numerics.reference import MIN_AMAX

# Enough to keep a GPU's memory busy on the one step that has no history.
_FIRST_AMAX_PROGRAMS = 512
_LARGEST_TILE_SIDE = 128


class Strided(NamedTuple):
    shape: Sequence[Size]
    strides: Sequence[Size]
    dtype: torch.dtype


_tiles = functools.partial(tiles, ("TILE_ROWS", "TILE_COLUMNS"))


def _has_large_tiles(jobs: Sequence[Job]) -> bool:
    layouts = [copy.layout for job in jobs for value in job.values for copy in value.copies]
    return any(layout.has_block_scales and layout.block[1] == 128 for layout in layouts)


def _configs(jobs: Sequence[Job]) -> tuple[LaunchConfig, ...]:
    """Each thread holds at least 16 elements, so that FP8 stores are 16 bytes wide.

    A producer of several values, or from many, leaves registers for no more than 32.
    """
    has_producer = any(len(job.leaves) > 1 or job.steps for job in jobs)
    if _has_large_tiles(jobs):
        return _tiles((128, 128, 16)) if has_producer else _tiles((128, 128, 8), (128, 128, 16))
    if any(job.unless for job in jobs):
        return _tiles((32, 128, 4))
    if any(len(job.values) > 1 or len(job.leaves) > 2 for job in jobs):
        return _tiles((64, 64, 4), (64, 128, 8))
    if has_producer:
        return _tiles((64, 128, 4), (64, 128, 8))
    return _tiles((64, 128, 4), (64, 64, 4), (128, 128, 8))


def _covered(job: Job, shape: Sequence[Size]) -> list[Size]:
    """How far the tiles must reach, to write the padding too."""
    multiples = [2 * SUMMED_ROWS if any(value.sums_rows for value in job.values) else 1, 1]
    for layout in (copy.layout for value in job.values for copy in value.copies):
        wanted = layout.multiples[::-1] if layout.transposed else layout.multiples
        multiples = [math.lcm(a, b) for a, b in zip(multiples, wanted, strict=True)]
    return [ceil_div(size, m) * m for size, m in zip(shape, multiples, strict=True)]


def _is_whole_tiles(shape: Sequence[Size], covered: Sequence[Size]) -> bool:
    """Whether every tile lies inside the matrix, so that none needs a mask."""
    is_static = all(isinstance(size, int) for size in shape)
    return is_static and [*shape] == covered and not any(n % _LARGEST_TILE_SIDE for n in shape)


def cast_kernel(
    jobs: Sequence[Job],
    inputs: Sequence[Strided],
    simplify: Callable[[Size], Size],
    architecture: int | str,
) -> Kernel:
    """Takes input i as `X{i}`, and then the outputs of job j, each as `{name}_j{j}`."""
    sizes: dict[str, Size] = {}
    wide, ragged, covered, outputs = [], [], [], []
    for j, job in enumerate(jobs):
        shape, extents = inputs[job.leaves[0]].shape, []
        covered.append(_covered(job, shape))
        names = ("rows", "columns", "covered_rows", "covered_columns")
        sizes |= {f"{n}_j{j}": size for n, size in zip(names, (*shape, *covered[j]), strict=True)}
        for leaf in job.leaves:
            dims = zip(inputs[leaf].shape, inputs[leaf].strides, strict=True)
            strides = [0 if size == 1 else stride for size, stride in dims]
            sizes[f"row_stride_{leaf}"], sizes[f"column_stride_{leaf}"] = strides
            extents.append(sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))
        for v, value in enumerate(job.values):
            for c, layout in enumerate(copy.layout for copy in value.copies):
                rows, columns = layout.shape(*shape)
                own = {"rows": rows, "columns": columns}
                if layout.has_block_scales:
                    own["across"], own["along"] = layout.scale_geometry(rows, columns)[1]
                sizes |= {f"{name}_{v}_{c}_j{j}": size for name, size in own.items()}
                extents.append(rows * columns)
        wide.append(needs_64_bits(*map(simplify, extents)))
        ragged.append(not _is_whole_tiles(shape, covered[j]))
        outputs += [f"{output.name}_j{j}" for output in job.outputs(*shape)]

    def programs(tile: LaunchConfig) -> Size:
        if jobs[0].unless:
            return _FIRST_AMAX_PROGRAMS
        height, width = tile["TILE_ROWS"], tile["TILE_COLUMNS"]
        return sum(ceil_div(rows, height) * ceil_div(columns, width) for rows, columns in covered)

    writes_data = any(value.copies for job in jobs for value in job.values)
    return render(
        "fp8_cast" if writes_data else "fp8_first_amax" if jobs[0].unless else "fp8_amax",
        {name: simplify(size) for name, size in sizes.items()},
        _configs(jobs),
        programs,
        template="fp8_cast",
        jobs=jobs,
        pointers=[*(f"X{index}" for index in range(len(inputs))), *outputs],
        dtypes=[str(each.dtype).removeprefix("torch.") for each in inputs],
        saturates=isinstance(architecture, int),  # NVIDIA's conversion to FP8 does
        truncates_to_float16=architecture == 89,
        ragged=ragged,
        has_large_tiles=_has_large_tiles(jobs),
        wide=wide,
        programs_launched=_FIRST_AMAX_PROGRAMS,
        summed_rows=SUMMED_ROWS,
        min_amax=MIN_AMAX,
        float32=lambda number: struct.unpack("f", struct.pack("f", number))[0],
    )
