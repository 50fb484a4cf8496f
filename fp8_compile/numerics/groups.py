"""Where the groups of a matrix's rows lie, one group for each expert, in plain torch.

`ends` holds the row at which each group ends; rows after the last belong to none. Only `spans`
reads them on the host.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile.numerics.layouts import Groups, Size, round_up, round_up_from_one


def even_ends(x: Tensor, count: int, dim: int = 0, device: str | None = None) -> Tensor:
    groups = torch.arange(1, count + 1, dtype=torch.int32, device=device or x.device)
    return groups * (x.shape[dim] // count)


def group_of(count: Size, ends: Tensor, step: int = 1) -> Tensor:
    """For each of `count` rows that lie `step` apart."""
    return (torch.arange(count, device=ends.device)[:, None] * step >= ends[None, :]).sum(1)


def aligned_ends(ends: Tensor, multiple: int) -> Tensor:
    """An empty group gets rows too: a vendor's GEMM need not write the product over none."""
    sizes = round_up((ends - F.pad(ends, (1, 0))[:-1]).clamp(min=1), multiple)
    order = torch.arange(ends.shape[0], device=ends.device)
    return (sizes[None, :] * (order[None, :] <= order[:, None])).sum(1).to(torch.int32)


def aligned_sources(rows: Size, ends: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """For each row of `aligned`: its row in the source, counted on through padding; its group."""
    new_ends, total = aligned_ends(ends, groups.multiple), groups.aligned_rows(rows)
    own = group_of(total, new_ends).clamp(max=groups.number - 1)
    return torch.arange(total, device=ends.device) + F.pad(ends - new_ends, (1, 0))[own], own


def aligned(x: Tensor, ends: Tensor | None, groups: Groups) -> tuple[Tensor, Tensor]:
    """`x` with each group padded with zeros, and the new ends."""
    count, rows = groups.number, x.shape[0]
    if ends is None:
        size = round_up_from_one(rows // count, groups.multiple)
        padded = F.pad(x.unflatten(0, (count, rows // count)), (0, 0, 0, size - rows // count))
        return padded.flatten(0, 1), even_ends(padded.flatten(0, 1), count)
    source, own = aligned_sources(rows, ends, groups)
    is_real, new_ends = source < ends[own], aligned_ends(ends, groups.multiple)
    x = x if known(rows > 0) else F.pad(x, (0, 0, 0, 1))
    return torch.where(is_real[:, None], x[torch.where(is_real, source, 0)], 0), new_ends


def spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    edges = [0, *ends.tolist()]
    return ((group, slice(*edges[group : group + 2])) for group in range(len(ends)))
