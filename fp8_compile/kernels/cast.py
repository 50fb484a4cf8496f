"""The cast kernel: it runs several tile programs, each over the tiles of a matrix of its own."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8_compile.kernels import program as steps
from fp8_compile.kernels import template
from fp8_compile.kernels.program import Program
from fp8_compile.kernels.tile import Strided, Tile
from fp8_compile.numerics.layouts import Size, round_up_from_one

# Enough to keep a GPU's memory busy after a wrong guess, and few enough to exit at once otherwise.
_RECAST_PROGRAMS = 512
_LARGEST_TILE_SIDE = 128
_ROW_TILE_ELEMENTS, _ROWS_FOR_AN_ATOMIC = 4096, 32


class _Job(NamedTuple):
    program: Program
    tile: Tile
    covered: list[Size]  # how far the tiles must reach, to write the padding too
    is_wide: bool  # whether its offsets need 64 bits
    guesses: Sequence[steps.GuessScale]
    repeats: int = 1  # of the covered rows, for groups of one size
    spares: int = 0  # how often tiles must cover a group's padding, for groups that end anywhere

    def tiles(self, config: template.LaunchConfig) -> Size:
        sides = config["TILE_ROWS"], config["TILE_COLUMNS"]
        down, across = map(template.ceil_div, self.covered, sides)
        padding = (
            template.ceil_div(self.tile.grouping.multiple, sides[0]) if self.tile.grouping else 0
        )
        return (down * self.repeats + self.spares * padding) * across


def cast_kernels(
    programs: Sequence[Program],
    inputs: Sequence[Strided],
    simplify: Callable[[Size], Size],
    architecture: int | str,
) -> list[template.Kernel]:
    """The kernel that runs `programs`; then, if any guesses a scale, the one that checks them.

    Each takes input i as `X{i}`, and then the outputs of program j, each as `{name}_j{j}`.
    """
    sizes, shapes = template.Sizes(simplify), [each.shape for each in inputs]
    layouts = [step.layout for program in programs for step in program.all(steps.Quantize)]
    has_large_tiles = any(program.has_large_blocks for program in programs)
    jobs, rechecks, pointers = [], [], [f"X{index}" for index in range(len(inputs))]
    for j, program in enumerate(programs):
        shape, outputs = program.shape(shapes, simplify), program.outputs(shapes, simplify)
        covered = _covered(program, shape)
        is_ragged = not _is_whole_tiles(shape, covered)
        covered[1] = max(step.shift for step in program.all(steps.Matrix)) or covered[1]
        tile = Tile(shape, inputs, sizes, f"_j{j}", is_ragged, architecture=architecture)
        extents = [_extent(inputs[load.input]) for load in program.all(steps.Load)]
        extents += [math.prod(output.shape) for output in outputs]
        is_wide = template.needs_64_bits(*map(simplify, extents))
        guesses, shifts = program.all(steps.GuessScale), bool(layouts) and not has_large_tiles
        first = replace(tile, reloads=has_large_tiles, widens_by_shift=shifts)
        jobs.append(_by_groups(_Job(program, first, covered, is_wide, guesses), simplify))
        if guesses:
            second = replace(tile, reloads=True, recasts=True)
            again = _Job(program.for_recasting(), second, covered, is_wide, guesses)
            rechecks.append(_by_groups(again, simplify))
        pointers += [output.name + tile.suffix for output in outputs]

    def all_tiles(config: template.LaunchConfig) -> Size:
        return sum(job.tiles(config) for job in jobs)

    def a_few(config: template.LaunchConfig) -> Size:
        count = simplify(all_tiles(config))
        return min(count, _RECAST_PROGRAMS) if isinstance(count, int) else _RECAST_PROGRAMS

    render = functools.partial(template.render, template_name="fp8_cast", pointers=pointers)
    name, configs = "fp8_cast" if layouts else "fp8_amax", _configs(programs, has_large_tiles)
    if programs[0].all(steps.RowSum):
        kernels = [_row_kernel(name, sizes, pointers, *jobs)]
    else:
        kernels = [render(name, sizes, configs, all_tiles, jobs=jobs)]
    if rechecks:  # one config, as timing it would count casts that never were
        # Blackwell's assembler spills a long producer's registers, at 32 elements a thread.
        is_blackwell = isinstance(architecture, int) and architecture >= 100
        config = template.tiles((64, 64, 8 if is_blackwell else 4))
        kernels.append(render("fp8_recast", sizes, config, a_few, jobs=rechecks))
    return kernels


def _by_groups(job: _Job, simplify: Callable[[Size], Size]) -> _Job:
    """With tiles of their own for each group of rows, if it has any."""
    if (grouping := job.program.grouping) is None:
        return job
    rows, width = job.tile.shape[0], job.covered[1]
    tile = replace(job.tile, grouping=grouping, last_row="last_row", is_ragged=True)
    if not grouping.is_even:
        return job._replace(tile=tile, covered=[rows, width], spares=grouping.groups + 1)
    own = [simplify(rows // grouping.groups), width]
    covered = [simplify(round_up_from_one(own[0], grouping.multiple)), width]
    tile = replace(tile, is_ragged=job.tile.is_ragged or not _is_whole_tiles(own, covered))
    return job._replace(tile=tile, covered=covered, repeats=grouping.groups)


def _row_kernel(
    name: str, sizes: template.Sizes, pointers: list[str], job: _Job
) -> template.Kernel:
    """The kernel for a program that sums rows. It holds each in registers, and reads it once."""
    program, columns = job.program, job.covered[1]
    sums, amaxes = program.all(steps.ColumnSums), [x for x in program.all(steps.Amax) if x.dim == 0]
    width = max(1 << (columns - 1).bit_length(), _LARGEST_TILE_SIDE)
    height = max(_ROW_TILE_ELEMENTS // width, 1)
    strip = sums[0].height if sums else _ROWS_FOR_AN_ATOMIC if amaxes else height
    height = min(height, strip)
    is_ragged = job.tile.is_ragged or width != columns
    job = job._replace(tile=replace(job.tile, is_ragged=is_ragged, strip=strip))
    lanes = 64 if isinstance(job.tile.architecture, str) else 32  # of a warp: AMD's, or NVIDIA's
    config = template.tiles((height, width, max(height * width // (16 * lanes), 1)))
    return template.render(
        name, sizes, config, lambda _: template.ceil_div(job.covered[0], strip), "fp8_row_cast",
        job=job, pointers=pointers, sums=sums, amaxes=amaxes,
    )  # fmt: skip


def _configs(
    programs: Sequence[Program], has_large_tiles: bool
) -> tuple[template.LaunchConfig, ...]:
    """The tile shapes to try. A thread holds at least 16 elements, for 16-byte FP8 stores.

    A producer of several values, or from many, leaves registers for no more than 32. Many loads by
    index leave them for 16.
    """

    def most(*kinds: type[steps.Step]) -> int:
        return max(len(program.all(*kinds)) for program in programs)

    has_producer = most(steps.Load, steps.Constant, steps.Pointwise, steps.Round) > 1
    if has_large_tiles and has_producer:
        return template.tiles((128, 128, 16))
    if has_large_tiles:
        return template.tiles((128, 128, 8), (128, 128, 16))
    if any(load.at for program in programs for load in program.all(steps.Load)[4:]):
        return template.tiles((64, 64, 8))
    is_amax_of_a_producer = has_producer and not most(steps.Quantize)
    if most(steps.Matrix) > 1 or most(steps.Load) > 2 or is_amax_of_a_producer:
        return template.tiles((64, 64, 4), (64, 128, 8))
    if has_producer:
        return template.tiles((64, 128, 4), (64, 128, 8))
    return template.tiles((64, 128, 4), (64, 64, 4), (128, 128, 8))


def _covered(program: Program, shape: Sequence[Size]) -> list[Size]:
    """An empty matrix has tiles too, as they write its scales."""
    multiples = [max((2 * step.height for step in program.all(steps.ColumnSums)), default=1), 1]
    for layout in (step.layout for step in program.all(steps.Quantize)):
        wanted = layout.multiples[::-1] if layout.transposed else layout.multiples
        multiples = [math.lcm(a, b) for a, b in zip(multiples, wanted, strict=True)]
    return [round_up_from_one(size, m) for size, m in zip(shape, multiples, strict=True)]


def _is_whole_tiles(shape: Sequence[Size], covered: Sequence[Size]) -> bool:
    """Whether every tile lies inside the matrix, so that none needs a mask."""
    is_static = all(isinstance(size, int) for size in shape)
    return is_static and [*shape] == covered and not any(n % _LARGEST_TILE_SIDE for n in shape)


def _extent(x: Strided) -> Size:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
