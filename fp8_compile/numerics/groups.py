"""GEMMs over groups of rows, one group for each expert, in plain torch.

`ends` holds the row at which each group ends; rows after the last belong to none. An operand has
its groups along its rows, or along the contraction, where each is padded to whole scale blocks.
Only the products read `ends` on the host, and a GPU does not run those.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import magnitude_bits, widen
from fp8_compile.numerics.layouts import Layout, Size, round_up, round_up_from_one

# How the groups of `a @ b.T` lie: both along the rows; a's along the rows and b's along the
# contraction; or both along the contraction, which gives a matrix for each group.
STACKED, SIDE_BY_SIDE, SUMMED = "stacked", "side by side", "summed"


class Grouping(NamedTuple):
    """How the rows of a matrix are cut up, as far as that is known before it runs."""

    groups: int
    multiple: int  # of rows, to which each is padded when it is transposed
    is_even: bool  # all have one size, and so no `ends` is needed

    def aligned_rows(self, rows: Size) -> Size:
        """Enough for the padded groups, however the rows are routed. An empty one has rows too."""
        if self.is_even:
            return self.groups * round_up_from_one(rows // self.groups, self.multiple)
        return round_up(rows, self.multiple) + self.groups * self.multiple

    def amax_count(self, rows: Size, columns: Size, dim: int | None) -> Size:
        """The rows after the last group count as one more."""
        return rows if dim == 1 else (self.groups + 1) * (1 if dim is None else columns)

    def results(
        self, layout: Layout, rows: Size, columns: Size
    ) -> list[tuple[Sequence[Size], torch.dtype]]:
        """As `Layout.results`. Other descales are one for each row, of each group if transposed."""
        found = layout.results(self.aligned_rows(rows) if layout.transposed else rows, columns)
        if layout.has_block_scales:
            return found
        height = found[0][0][0]
        return [
            *found,
            ([self.groups, height] if layout.transposed else [height, 1], torch.float32),
        ]


def even_ends(x: Tensor, count: int, size: Size) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.int32, device=x.device) * size


def _group_of(count: Size, ends: Tensor, step: int = 1) -> Tensor:
    """For each of `count` rows that lie `step` apart."""
    return (torch.arange(count, device=ends.device)[:, None] * step >= ends[None, :]).sum(1)


def aligned_ends(ends: Tensor, multiple: int) -> Tensor:
    """An empty group gets rows too: a vendor's GEMM need not write the product over none."""
    sizes = round_up((ends - F.pad(ends, (1, 0))[:-1]).clamp(min=1), multiple)
    order = torch.arange(ends.shape[0], device=ends.device)
    return (sizes[None, :] * (order[None, :] <= order[:, None])).sum(1).to(torch.int32)


def _align(x: Tensor, ends: Tensor | None, grouping: Grouping) -> tuple[Tensor, Tensor]:
    """`x` with each group padded with zeros, and the new ends."""
    count, rows = grouping.groups, x.shape[0]
    if ends is None:
        size = round_up_from_one(rows // count, grouping.multiple)
        padded = F.pad(x.unflatten(0, (count, rows // count)), (0, 0, 0, size - rows // count))
        return padded.flatten(0, 1), even_ends(x, count, size)
    new_ends, total = aligned_ends(ends, grouping.multiple), grouping.aligned_rows(rows)
    groups = _group_of(total, new_ends).clamp(max=count - 1)
    source = torch.arange(total, device=ends.device) + F.pad(ends - new_ends, (1, 0))[groups]
    is_real = source < ends[groups]
    x = x if known(rows > 0) else F.pad(x, (0, 0, 0, 1))
    return torch.where(is_real[:, None], x[torch.where(is_real, source, 0)], 0), new_ends


def amax(x: Tensor, dim: int | None, ends: Tensor | None, grouping: Grouping) -> Tensor:
    """Of each group, of each column of each group, or with `dim` 1 of each row; as a vector."""
    if dim == 1:
        return reference.amax(x, 1)
    if dim is None:
        amaxes, height = reference.amax(x, 1)[:, None], 1
        ends = (
            even_ends(x, grouping.groups, x.shape[0] // grouping.groups) if ends is None else ends
        )
    else:
        (x, ends), height = _align(x, ends, grouping), grouping.multiple
        amaxes = widen(x.unflatten(0, (-1, height)).abs().amax(1))
    bits = magnitude_bits(amaxes)  # integers keep a NaN
    index = _group_of(bits.shape[0], ends, height)[:, None].expand_as(bits)
    zeros = bits.new_zeros(grouping.groups + 1, bits.shape[1])
    return zeros.scatter_reduce(0, index, bits, "amax").view(torch.float32).flatten()


def cast(
    x: Tensor,
    amaxes: Tensor | None,
    layout: Layout,
    ends: Tensor | None,
    grouping: Grouping,
    to_bytes: reference.ToBytes = reference.convert,
) -> tuple[Tensor, Tensor]:
    """The bytes and descales of `Grouping.results`. Block scales take no `amaxes`."""
    count, (rows, columns) = grouping.groups, x.shape
    if layout.transposed:
        x, ends = _align(x, ends, grouping)
    if amaxes is None:
        return reference.cast_blocks(x, layout, to_bytes)
    ends = even_ends(x, count, rows // count) if ends is None else ends
    if not layout.transposed:
        amaxes = (amaxes[_group_of(rows, ends)] if layout.has_one_scale else amaxes)[:, None]
        data = to_bytes(widen(x) * reference.factors(amaxes, layout), layout.format)
        return reference.orient(data, layout), reference.descales(amaxes, layout)
    amaxes, values = amaxes.view(count + 1, -1), widen(x).unflatten(0, (-1, grouping.multiple))
    factors = reference.factors(amaxes, layout)[_group_of(values.shape[0], ends, grouping.multiple)]
    data = reference.orient(
        to_bytes(values * factors[:, None], layout.format).flatten(0, 1), layout
    )
    descales = reference.descales(amaxes[:count], layout).expand(count, columns)
    return data, F.pad(descales, (0, data.shape[0] - columns)).contiguous()


def arranged(
    data: Tensor, descales: Tensor, layout: Layout, multiple: int
) -> tuple[Tensor, Tensor]:
    """What `cast` gives for a stack with each matrix padded to a `multiple` of rows.

    It takes the stack's FP8 bytes, and a grid of descales for each matrix.
    """
    count, rows, columns = data.shape
    height = round_up(rows, multiple)
    data = data if height == rows else F.pad(data, (0, 0, 0, height - rows))
    data = reference.orient(data.flatten(0, 1), layout)
    if layout.has_block_scales:
        down, _ = Blocks.of(layout).grid(height, columns)
        grid = F.pad(descales, (0, 0, 0, down - descales.shape[1])).flatten(0, 1)
        grid = grid.t() if layout.transposed else grid
        return data, reference.arrange_descales(grid, layout, data.shape)
    size, padded = (columns, len(data)) if layout.transposed else (rows, height)
    lines = F.pad(descales.flatten(1).expand(count, size), (0, padded - size))
    return data, lines if layout.transposed else lines.reshape(-1, 1)


def spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    edges = [0, *ends.tolist()]
    return ((group, slice(*edges[group : group + 2])) for group in range(len(ends)))


def product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm(a, b, ends)`, for any dtype and with zeros after the last end."""
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for _, span in spans(ends)])
    out = a.new_zeros(a.shape[0], b.shape[2])
    for group, span in spans(ends):
        out[span] = a[span] @ b[group]
    return out


def scaled_product(
    operands: list[tuple[Tensor, Tensor, Layout]],
    ends: Tensor,
    form: str,
    dtype: torch.dtype,
    multiply: reference.Multiply,
) -> Tensor:
    count, (a, b) = len(ends), (reference.factored(*operand) for operand in operands)
    rows, height = len(a[0]), len(b[0])
    width = height // count if form == STACKED else height
    out = a[0].new_zeros((count, rows, width) if form == SUMMED else (rows, width))
    for (group, span), pair in zip(spans(ends), pairs(a, b, ends, form), strict=True):
        out[group if form == SUMMED else span] = reference.product(*pair, multiply)
    return out.to(dtype)


def pairs(
    a: reference.Factored, b: reference.Factored, ends: Tensor, form: str
) -> Iterator[tuple[reference.Factored, reference.Factored]]:
    """Each group's part of the two operands, with any padding."""
    height, depth = (size // len(ends) for size in b[0].shape)
    for group, span in spans(ends):
        if form == SUMMED:
            yield _columns(a, group, span), _columns(b, group, span)
        elif form == STACKED:
            yield _rows(a, span), _rows(b, slice(group * height, (group + 1) * height))
        else:
            yield _rows(a, span), _columns(b, group, slice(group * depth, (group + 1) * depth))


def _rows(operand: reference.Factored, span: slice) -> reference.Factored:
    values, descales = operand
    return values[span], None if descales is None else descales[span]


def _columns(operand: reference.Factored, group: int, span: slice) -> reference.Factored:
    """One group of an operand whose groups lie along the contraction."""
    values, descales = operand
    return values[:, span].contiguous(), None if descales is None else descales[group, :, None]
