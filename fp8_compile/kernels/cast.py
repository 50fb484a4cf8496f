"""The cast kernel: it runs several tile programs, each over the tiles of a matrix of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8_compile.kernels import steps, template
from fp8_compile.kernels.program import Program
from fp8_compile.kernels.template import Kernel, LaunchConfig, ceil_div
from fp8_compile.kernels.tile import Scope, Strided, Style
from fp8_compile.numerics.layouts import SCALE_TILE, Size, round_up_from_one

# Enough to keep a GPU's memory busy after a wrong guess, and few enough to exit at once otherwise.
_RECAST_PROGRAMS = 512
_LARGEST_TILE_SIDE = 128
_ROW_TILE_ELEMENTS, _ROWS_FOR_AN_ATOMIC = 4096, 32


class _Job(NamedTuple):
    program: Program
    scope: Scope
    covered: list[Size]  # how far tiles must reach, to write the padding too; in each even group
    is_wide: bool  # whether its offsets need 64 bits

    @property
    def guesses(self) -> list[steps.GuessAmax]:
        return self.program.all(steps.GuessAmax)

    @property
    def outputs(self) -> list[str]:
        found = self.program.outputs(self.scope.tile.shape, self.scope.sizes.simplify)
        return [output.name + self.scope.suffix for output in found]

    def tiles(self, config: LaunchConfig) -> Size:
        height, groups = config["TILE_ROWS"], self.program.groups
        down, across = map(ceil_div, self.covered, (height, config["TILE_COLUMNS"]))
        if groups and not groups.is_even:  # each group has spare bands, for its padding
            return (down + (groups.number + 1) * ceil_div(groups.multiple, height)) * across
        return down * (groups.number if groups else 1) * across

    def count_tiles(self) -> list[str]:
        """`tiles` in Triton."""
        j, groups = self.scope.suffix, self.program.groups
        rows, columns = map(self.scope.size, ("covered_rows", "covered_columns"), self.covered)
        down = f"({rows} + TILE_ROWS - 1) // TILE_ROWS"
        if groups and not groups.is_even:
            spare = f"(({groups.multiple} + TILE_ROWS - 1) // TILE_ROWS)"
            down = f"({down} + {groups.number + 1} * {spare})"
        elif groups:
            down += f" * {groups.number}"
        across = f"across{j} = ({columns} + TILE_COLUMNS - 1) // TILE_COLUMNS"
        return [across, f"tiles{j} = {down} * across{j}"]

    def group_bands(self) -> str:
        """The call that gives how many rows of tiles each group has."""
        j, [step] = self.scope.suffix, self.program.all(steps.GroupTiles)
        count, multiple, is_even = step.groups
        sizes = f"tiles{j} // across{j}, {count}, {2 ** count.bit_length()}"
        if is_even:
            return f"even_bands({sizes})"
        return f"ragged_bands({step.ends}, {sizes}, {multiple}, TILE_ROWS)"

    def one_tile(self) -> list[str]:
        across = f"across{self.scope.suffix}"
        return [
            f"first_row = tile // {across} * TILE_ROWS",
            f"first_column = tile % {across} * TILE_COLUMNS",
            *(() if self.program.groups else self.program.read_caches(self.scope)),
            *self.program.triton(self.scope),
        ]


def cast_kernels(
    programs: Sequence[Program],
    inputs: Sequence[Strided],
    simplify: Callable[[Size], Size],
    architecture: int | str,
) -> list[Kernel]:
    """The kernel that runs `programs`; then, if any guesses an amax, the one that checks them.

    Each takes input i as `X{i}`, and then the outputs of program j, each as `{name}_j{j}`.
    """
    sizes, pointers = template.Sizes(simplify), [f"X{index}" for index in range(len(inputs))]
    casts = any(program.all(steps.Quantize) for program in programs)
    has_large_tiles = any(program.has_large_blocks for program in programs)
    style, jobs = Style(reloads=has_large_tiles, widens_by_shift=casts and not has_large_tiles), []
    for j, program in enumerate(programs):
        job = _job(program, inputs, sizes, f"_j{j}")
        jobs.append(job._replace(scope=replace(job.scope, architecture=architecture, style=style)))
        pointers += job.outputs

    def all_tiles(config: LaunchConfig) -> Size:
        return sum(job.tiles(config) for job in jobs)

    def a_few(config: LaunchConfig) -> Size:
        count = simplify(all_tiles(config))
        return min(count, _RECAST_PROGRAMS) if isinstance(count, int) else _RECAST_PROGRAMS

    name = "fp8_cast" if casts else "fp8_amax"
    if programs[0].all(steps.RowSum):
        kernels = [_row_kernel(name, pointers, *jobs)]
    else:
        body, configs = template.render("fp8_cast", jobs=jobs), _configs(programs, has_large_tiles)
        written = pointers[len(inputs) :]
        kernels = [Kernel(name, pointers, written, sizes.used_in(body), body, configs, all_tiles)]
    if rechecks := [_for_recasting(job) for job in jobs if job.guesses]:
        # One config, as timing it would count casts that never were. Blackwell's assembler spills
        # a long producer's registers, at 32 elements a thread.
        is_blackwell = isinstance(architecture, int) and architecture >= 100
        configs = template.tiles((64, 64, 8 if is_blackwell else 4))
        body = template.render("fp8_recast", jobs=rechecks)
        written = [name for job in rechecks for name in job.outputs]
        written += [str(x.earlier[0]) for job in rechecks for x in job.guesses if x.is_cached]
        kernels.append(
            Kernel("fp8_recast", pointers, written, sizes.used_in(body), body, configs, a_few)
        )
    return kernels


def _job(program: Program, inputs: Sequence[Strided], sizes: template.Sizes, suffix: str) -> _Job:
    simplify = sizes.simplify
    shape = program.shape([each.shape for each in inputs], simplify)
    covered = _covered(program, shape)
    scope = Scope.of(shape, inputs, sizes, suffix, not _is_whole_tiles(shape, covered))
    covered[1] = max(step.shift for step in program.all(steps.Matrix)) or covered[1]
    if groups := program.groups:
        own = simplify(shape[0] // groups.number)
        covered[0] = (
            simplify(round_up_from_one(own, groups.multiple)) if groups.is_even else shape[0]
        )
        is_whole = groups.is_even and _is_whole_tiles([own, covered[1]], covered)
        scope = replace(
            scope, tile=scope.tile.in_group(groups, scope.tile.is_ragged or not is_whole)
        )
    extents = [_extent(inputs[load.input]) for load in program.all(steps.Load)]
    extents += [math.prod(output.shape) for output in program.outputs(shape, simplify)]
    return _Job(program, scope, covered, template.needs_64_bits(*map(simplify, extents)))


def _for_recasting(job: _Job) -> _Job:
    scope = replace(job.scope, style=Style(reloads=True), recasts=True)
    return job._replace(program=job.program.for_recasting(), scope=scope)


def _row_kernel(name: str, pointers: list[str], job: _Job) -> Kernel:
    """The kernel for a program that sums rows. It holds each in registers, and reads it once."""
    program, scope, columns = job.program, job.scope, job.covered[1]
    sums, amaxes = program.all(steps.ColumnSums), [x for x in program.all(steps.Amax) if x.dim == 0]
    width = max(1 << (columns - 1).bit_length(), _LARGEST_TILE_SIDE)
    height = max(_ROW_TILE_ELEMENTS // width, 1)
    strip = sums[0].height if sums else _ROWS_FOR_AN_ATOMIC if amaxes else height
    height = min(height, strip)
    tile = scope.tile._replace(is_ragged=scope.tile.is_ragged or width != columns)
    scope = replace(scope, tile=tile, style=scope.style._replace(strip=strip))
    lanes = 64 if isinstance(scope.architecture, str) else 32  # of a warp: AMD's, or NVIDIA's
    configs = template.tiles((height, width, max(height * width // (16 * lanes), 1)))
    body = template.render("fp8_row_cast", job=job, scope=scope, sums=sums, amaxes=amaxes)
    strips = ceil_div(job.covered[0], strip)
    return Kernel(
        name, pointers, job.outputs, scope.sizes.used_in(body), body, configs, lambda _: strips
    )


def _configs(programs: Sequence[Program], has_large_tiles: bool) -> tuple[LaunchConfig, ...]:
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
    if any(program.has_four_bits for program in programs):
        return template.tiles((64, 64, 4) if has_producer else (64, 128, 8))  # or it would spill
    if any(type(x) is steps.Gather for each in programs for x in each.all(steps.Load)[4:]):
        return template.tiles((64, 64, 8))
    is_amax_of_a_producer = has_producer and not most(steps.Quantize)
    if most(steps.Matrix) > 1 or most(steps.Load) > 2 or is_amax_of_a_producer:
        return template.tiles((64, 64, 4), (64, 128, 8))
    if has_producer:
        return template.tiles((64, 128, 4), (64, 128, 8))
    if any(x.layout.has_tiles_by_group for each in programs for x in each.all(steps.Quantize)):
        return template.tiles((64, 128, 4), (64, 64, 4))  # the largest would spill registers
    return template.tiles((64, 128, 4), (64, 64, 4), (128, 128, 8))


def _covered(program: Program, shape: Sequence[Size]) -> list[Size]:
    """An empty matrix has tiles too, as they write its scales."""
    multiples = [max((2 * step.height for step in program.all(steps.ColumnSums)), default=1), 1]
    for layout in (step.layout for step in program.all(steps.Quantize)):
        wanted = layout.multiples[::-1] if layout.transposed else layout.multiples
        if layout.has_tiles_by_group and not layout.transposed:  # to fill each row's last tile
            wanted = 1, math.lcm(wanted[1], SCALE_TILE[1] * layout.block[1])
        multiples = [math.lcm(a, b) for a, b in zip(multiples, wanted, strict=True)]
    return [round_up_from_one(size, m) for size, m in zip(shape, multiples, strict=True)]


def _is_whole_tiles(shape: Sequence[Size], covered: Sequence[Size]) -> bool:
    """Whether every tile lies inside the matrix, so that none needs a mask."""
    is_static = all(isinstance(size, int) for size in shape)
    return is_static and [*shape] == covered and not any(n % _LARGEST_TILE_SIDE for n in shape)


def _extent(x: Strided) -> Size:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
