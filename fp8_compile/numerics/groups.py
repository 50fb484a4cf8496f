"""GEMMs over groups of rows, one group for each expert, in plain torch.

`ends` holds the row at which each group ends; rows after the last belong to none. An operand has
its groups along its rows, or along the contraction, where each is padded to whole scale blocks.
Only the products read `ends` on the host, and a GPU does not run those.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import magnitude_bits, widen
from fp8_compile.numerics.layouts import Layout, Size, round_up

# How the groups of `a @ b.T` lie: both along the rows; a's along the rows and b's along the
# contraction; or both along the contraction, which gives a matrix for each group.
STACKED, SIDE_BY_SIDE, SUMMED = "stacked", "side by side", "summed"


def group_of(positions: Tensor, ends: Tensor) -> Tensor:
    return (positions[:, None] >= ends[None, :]).sum(1)


def _maxima(amaxes: Tensor, groups: Tensor, count: int) -> Tensor:
    """The maximum over each group's rows of `amaxes`, taken as integers to keep a NaN."""
    bits = magnitude_bits(amaxes)
    index = groups[:, None].expand_as(bits)
    maxima = bits.new_zeros(count, bits.shape[1]).scatter_reduce(0, index, bits, "amax")
    return maxima.view(torch.float32)


def shared_amaxes(row_amaxes: Tensor, ends: Tensor) -> Tensor:
    """For each row, the amax of its whole group."""
    groups = group_of(torch.arange(row_amaxes.shape[0], device=ends.device), ends)
    return _maxima(row_amaxes[:, None], groups, ends.shape[0] + 1)[groups, 0]


def aligned_rows(rows: Size, groups: int, multiple: int) -> Size:
    return round_up(rows, multiple) + groups * multiple


def align(x: Tensor, ends: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """`x` with each group padded with zeros to a `multiple` of rows, and the new ends.

    An empty group gets rows too: a vendor's GEMM need not write the product over none.
    """
    count, rows = ends.shape[0], x.shape[0]
    starts = F.pad(ends, (1, 0))[:-1]
    sizes = round_up((ends - starts).clamp(min=1), multiple)
    order = torch.arange(count, device=ends.device)
    new_ends = (sizes[None, :] * (order[None, :] <= order[:, None])).sum(1).to(torch.int32)
    positions = torch.arange(aligned_rows(rows, count, multiple), device=ends.device)
    groups = group_of(positions, new_ends).clamp(max=count - 1)
    source = positions + (starts - new_ends + sizes)[groups]
    is_real = source < ends[groups]
    x = x if known(rows > 0) else F.pad(x, (0, 0, 0, 1))
    return torch.where(is_real[:, None], x[torch.where(is_real, source, 0)], 0), new_ends


def cast_columns(
    x: Tensor, ends: Tensor, layout: Layout, to_bytes: reference.ToBytes = reference.convert
) -> tuple[Tensor, Tensor]:
    """Aligned groups transposed, with a scale for each group or for each column of each group."""
    count, height = ends.shape[0], layout.multiples[1]
    values = widen(x).unflatten(0, (-1, height))
    groups = group_of(torch.arange(values.shape[0], device=x.device) * height, ends)
    amaxes = values.abs().amax(1)
    amaxes = amaxes.amax(1, keepdim=True) if layout.has_one_scale else amaxes
    amaxes = _maxima(amaxes, groups, count + 1)
    data = to_bytes(values * reference.factors(amaxes, layout)[groups][:, None], layout.format)
    data = reference.orient(data.flatten(0, 1), layout)
    descales = reference.descales(amaxes[:count], layout).expand(count, x.shape[1])
    return data, F.pad(descales, (0, data.shape[0] - x.shape[1])).contiguous()


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    edges = [0, *ends.tolist()]
    return ((group, slice(*edges[group : group + 2])) for group in range(len(ends)))


def product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `_grouped_mm(a, b, ends)`, for any dtype and with zeros after the last end."""
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for _, span in _spans(ends)])
    out = a.new_zeros(a.shape[0], b.shape[2])
    for group, span in _spans(ends):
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
    rows, (height, depth) = len(a[0]), b[0].shape
    width = height // count if form == STACKED else height
    out = a[0].new_zeros((count, rows, width) if form == SUMMED else (rows, width))
    for group, span in _spans(ends):
        if form == SUMMED:
            out[group] = reference.product(
                _columns(a, group, span), _columns(b, group, span), multiply
            )
        elif form == STACKED:
            weight = _rows(b, slice(group * width, (group + 1) * width))
            out[span] = reference.product(_rows(a, span), weight, multiply)
        else:
            own = slice(group * depth // count, (group + 1) * depth // count)
            out[span] = reference.product(_rows(a, span), _columns(b, group, own), multiply)
    return out.to(dtype)


def _rows(operand: reference.Factored, span: slice) -> reference.Factored:
    values, descales = operand
    return values[span], None if descales is None else descales[span]


def _columns(operand: reference.Factored, group: int, span: slice) -> reference.Factored:
    """One group of an operand whose groups lie along the contraction."""
    values, descales = operand
    return values[:, span].contiguous(), None if descales is None else descales[group, :, None]
