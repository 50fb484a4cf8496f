"""The definition of `amax`, `cast` and `arrange`, in plain torch.

They run where FP8 is emulated, and Inductor compiles them where our templates are turned off.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics import nvfp4, reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import magnitude_bits, pack, unpack, widen
from fp8_compile.numerics.groups import aligned, aligned_sources, even_ends, group_of
from fp8_compile.numerics.layouts import SCALE_TILE, Groups, Layout, Size, round_up
from fp8_compile.numerics.reference import ToBytes, convert
from fp8_compile.numerics.slots import grid_slots


def amax(
    x: Tensor,
    dim: int | None,
    ends: Tensor | None,
    groups: Groups | None,
    hadamard_dim: int | None = None,
) -> Tensor:
    """The largest magnitudes along `dim`, or along both, in the shape of `amax_shape`.

    They are those after any Hadamard transform.
    """
    if hadamard_dim is not None:
        x, ends = aligned(x, ends, groups) if groups else (x, ends)
        sides = (0, 0) * (1 - hadamard_dim) + (0, -x.shape[hadamard_dim] % nvfp4.BLOCK)
        x = nvfp4.hadamard(F.pad(widen(x), sides), hadamard_dim)
    if groups is None or dim == 1:
        return reference.amax(x, dim)
    if dim is None:
        amaxes, height = reference.amax(x, 1)[:, None], 1
        ends = even_ends(x, groups.number) if ends is None else ends
    else:
        (x, ends), height = aligned(x, ends, groups), groups.multiple
        amaxes = widen(x.unflatten(0, (-1, height)).abs().amax(1))
    bits = magnitude_bits(amaxes)  # integers keep a NaN
    index = group_of(bits.shape[0], ends, height)[:, None].expand_as(bits)
    zeros = bits.new_zeros(groups.number + 1, bits.shape[1])
    return zeros.scatter_reduce(0, index, bits, "amax").view(torch.float32).flatten()


def cast(
    x: Tensor,
    amaxes: Sequence[Tensor],
    layouts: Sequence[Layout],
    ends: Tensor | None = None,
    to_bytes: ToBytes = convert,
    seeds: Tensor | None = None,
) -> Iterator[list[Tensor]]:
    """Each layout's `results`, with the data as uint8. Each that `takes_amax` has one of `amaxes`.

    Stochastic rounding takes the first of `seeds`, or the second if the copy is transposed.
    Nothing is defined after the last group of a transposed copy.
    """
    given, made = iter(amaxes), {}
    x = x if to_bytes is convert or x.itemsize == 1 else widen(x)  # only traced code needs it
    for layout in layouts:
        values, own_ends = x, ends
        if layout.groups and layout.is_stacked:
            stack = (
                (x if layout.levels else x.view(torch.uint8))
                .unflatten(0, (layout.groups.number, -1))
                .mT
            )
            values, layout = _padded(stack, layout.multiples[0]).flatten(0, 1), layout.as_operand()
            own_ends = even_ends(values, len(stack))
        elif layout.groups and layout.transposed:
            values, own_ends = aligned(x, ends, layout.groups)
        elif layout.groups and ends is None:
            own_ends = even_ends(x, layout.groups.number)
        if len(layout.levels) == 2:
            noise = _noise(x, ends, layout, seeds) if layout.stochastic else None
            yield _cast_two_levels(values, next(given), layout, own_ends, noise)
        elif layout.has_block_scales:
            yield _cast_blocks(values, layout, own_ends, to_bytes)
        elif layout.takes_amax:
            own = next(given)
            # A matrix and its transpose may have the same bytes.
            if (key := (id(own), layout.canonical(), layout.has_groups_along)) not in made:
                scales = reference.factors(own, layout)
                made[key] = to_bytes(_scaled(values, scales, layout, own_ends), layout.format)
            descales = line_descales(own, layout, x.shape, own_ends)
            yield [reference.orient(made[key], layout), descales]
        else:
            yield [reference.orient(values.view(torch.uint8), layout)]


def _padded(stack: Tensor, multiple: int) -> Tensor:
    """With each matrix's rows made up to a `multiple`."""
    missing = round_up(stack.shape[1], multiple) - stack.shape[1]
    return F.pad(stack, (0, 0, 0, missing)) if missing else stack


def _cast_blocks(x: Tensor, layout: Layout, ends: Tensor | None, to_bytes: ToBytes) -> list[Tensor]:
    values = reference.row_major(reference.orient(x, layout))
    data, amaxes = reference.block_bytes(values, Blocks(*layout.block), layout, None, to_bytes)
    return [data, _block_descales(reference.descales(amaxes, layout), layout, values.shape, ends)]


def _block_descales(
    grid: Tensor, layout: Layout, shape: Sequence[Size], ends: Tensor | None
) -> Tensor:
    if not layout.has_tiles_by_group:
        return arrange_descales(grid, layout, shape)
    descales = grid.new_zeros(layout.descale_shape(layout.scheme, *shape))
    return descales.index_put([grid_slots(layout, shape, grid, ends)], grid)


def _cast_two_levels(
    x: Tensor, amaxes: Tensor, layout: Layout, ends: Tensor | None, noise: Tensor | None
) -> list[Tensor]:
    values = reference.row_major(reference.orient(x, layout)).float()
    values = nvfp4.hadamard(values, 1) if layout.hadamard else values
    outer = spread = nvfp4.outer_descales(amaxes)
    if ends is not None and layout.transposed:
        spread = outer[group_of(values.shape[1] // nvfp4.BLOCK, ends, nvfp4.BLOCK)]
    elif ends is not None:
        spread = outer[group_of(values.shape[0], ends), None]
    inner = nvfp4.inner_descales(values, spread, layout)
    data = nvfp4.quantize(values, inner, spread, noise)
    return [
        data,
        _block_descales(inner, layout, values.shape, ends),
        (outer if ends is None else outer[:-1]).clone(),
    ]


def _noise(x: Tensor, ends: Tensor | None, layout: Layout, seeds: Tensor | None) -> Tensor:
    """For each element of the result."""
    assert seeds is not None
    lines, along = (torch.arange(n, device=x.device) for n in layout.shape(*x.shape))
    if layout.groups and layout.transposed:
        ends = even_ends(x, layout.groups.number) if ends is None else ends
        along, _ = aligned_sources(x.shape[0], ends, layout.groups)
    if layout.transposed:
        return nvfp4.noise(seeds[1], along[None, :], lines[:, None])
    return nvfp4.noise(seeds[0], lines[:, None], along[None, :])


def _scaled(x: Tensor, scales: Tensor, layout: Layout, ends: Tensor | None) -> Tensor:
    if ends is None or layout.groups is None or layout.amax_dim == 1:
        return x * (scales.reshape(1, -1) if layout.transposed else scales.reshape(-1, 1))
    height = layout.groups.multiple if layout.transposed else 1  # of the runs that a group has
    runs, by_group = x.unflatten(0, (-1, height)), scales.view(layout.groups.number + 1, 1, -1)
    return (runs * by_group[group_of(runs.shape[0], ends, height)]).flatten(0, 1)


def line_descales(
    amaxes: Tensor, layout: Layout, source_shape: Sequence[Size], ends: Tensor | None
) -> Tensor:
    """The descales that `amaxes` give, in the layout's `descale_shape`. Padding has zeros."""
    descales, (rows, columns) = reference.descales(amaxes, layout), source_shape
    height, _ = layout.shape(rows, columns)
    if layout.groups and layout.transposed:
        count = layout.groups.number
        by_group = descales.view(count + 1, -1)[:count].expand(count, columns)
        return F.pad(by_group, (0, height - columns)).contiguous()
    if layout.groups and layout.amax_dim is None:
        assert ends is not None
        descales = descales[group_of(rows, ends)]
    return F.pad(descales, (0, height - descales.shape[0]))[:, None] if descales.dim() else descales


def arrange(data: Tensor, grid: Tensor, layout: Layout) -> list[Tensor]:
    """What `cast` gives for a matrix or a stack, from its FP8 bytes and its grids of descales.

    Each matrix of a stack is one group, and its rows are padded by themselves.
    """
    if layout.groups is None:
        data = reference.orient(data, layout)
        return [data, arrange_descales(grid.t() if layout.transposed else grid, layout, data.shape)]
    if layout.scheme.is_e8m0 and grid.is_floating_point():  # its layout `serves_as_mx`
        exponents = (grid.view(torch.int32) >> 23).to(torch.uint8)
        grid = exponents.expand(Blocks.of(layout).grid_of(data.shape))
    if layout.is_stacked:
        return arrange(data.mT, grid.mT, layout.as_operand())
    count, rows, columns = data.shape
    data = _padded(data, layout.multiples[layout.transposed])
    height = data.shape[1]
    if layout.swizzled:
        return [reference.orient(data.flatten(0, 1), layout), _swizzled_by_group(grid)]
    if layout.has_block_scales:
        down, _ = Blocks.of(layout).grid(height, columns)
        grid = F.pad(grid, (0, 0, 0, down - grid.shape[1]))
        return arrange(data.flatten(0, 1), grid.flatten(0, 1), layout.ungrouped())
    data = reference.orient(data.flatten(0, 1), layout)
    size, padded = (columns, len(data)) if layout.transposed else (rows, height)
    lines = F.pad(grid.flatten(1).expand(count, size), (0, padded - size))
    return [data, lines if layout.transposed else lines.reshape(-1, 1)]


def arrange_packed(data: Tensor, grid: Tensor, columns: int, layout: Layout) -> list[Tensor]:
    """`arrange` for rows of `columns` 4-bit values, with a line of the `grid` for each row.

    Only square blocks can be transposed.
    """
    height, width = layout.ungrouped().shape(data.shape[-2], columns)
    if layout.transposed:
        blocks = torch.arange(columns, device=data.device) // nvfp4.BLOCK
        codes = F.pad(unpack(data)[..., :columns].mT, (0, width - data.shape[-2]))
        data, grid = pack(codes), grid[..., :: nvfp4.BLOCK, :].mT[..., blocks, :]
    data, grid = _grown(data, height, width // 2), _grown(grid, height, width // nvfp4.BLOCK)
    if layout.has_groups_along:
        data, grid = (x.transpose(0, 1).flatten(1) for x in (data, grid))
    elif layout.groups and layout.swizzled:
        return [data.flatten(0, 1), _swizzled_by_group(grid)]
    data, grid = data.flatten(0, -2), grid.flatten(0, -2)
    return [data, arrange_descales(grid, layout.ungrouped(), (len(data), 2 * data.shape[1]))]


def _grown(x: Tensor, rows: Size, columns: Size) -> Tensor:
    sides = 0, columns - x.shape[-1], 0, rows - x.shape[-2]
    return F.pad(x, sides) if any(sides) else x


def _swizzled_by_group(grids: Tensor) -> Tensor:
    tiles = _padded(_padded(grids.mT, SCALE_TILE[1]).mT, SCALE_TILE[0])
    return reference.swizzle(tiles.flatten(0, 1))


def arrange_descales(grid: Tensor, layout: Layout, shape: Sequence[Size]) -> Tensor:
    """A grid of descales as the GEMM takes them, for a result of this padded `shape`."""
    if layout.has_one_scale:
        return grid.reshape([])
    across, along = layout.scale_geometry(*shape)[0] if layout.has_block_scales else (shape[0], 1)
    grid = F.pad(grid, (0, along - grid.shape[1], 0, across - grid.shape[0]))
    if not layout.has_block_scales:
        return grid
    if layout.swizzled:
        return reference.swizzle(grid)
    return (grid.t() if layout.scheme.has_rows_adjacent else grid).flatten()
