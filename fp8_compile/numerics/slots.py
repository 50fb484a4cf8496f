"""Where each block's descale lies in memory, in plain torch.

Swizzled descales come in tiles of 128 rows by 4 blocks. With groups, each has whole tiles of its
own, after those of the group before, as torch's grouped GEMM reads them. A row's last tile is
filled with finite descales, since that GEMM multiplies zeros by them. Spare rows may hold anything.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics.layouts import SCALE_TILE, Layout, Size, round_up


def scale_slots(
    layout: Layout, shape: Sequence[Size], lines: Tensor, blocks: Tensor, ends: Tensor | None = None
) -> Tensor:
    """Those of these rows and columns of blocks, for FP8 data whose ragged groups have `ends`."""
    (height, count), (across, along) = layout.scale_geometry(*shape)
    if not layout.swizzled:
        return lines * across + blocks * along
    groups, start = layout.groups, 0
    if groups and groups.is_even and layout.has_groups_along:
        count //= groups.number
        start, blocks = blocks // count * count * height, blocks % count
    elif groups and groups.is_even:
        rows = torch.sym_max(shape[0] // groups.number, 1)
        lines = lines // rows * (height // groups.number) + lines % rows
    elif groups and layout.has_groups_along:
        assert ends is not None
        stops = ends.long() // layout.block[1]
        edges = torch.cat([F.pad(stops, (1, 0)), stops.new_full([1], count)])
        group = (blocks[..., None] >= stops).sum(-1)
        first, count = edges[group], edges[group + 1] - edges[group]
        start, blocks = first * height, blocks - first
    elif groups:
        assert ends is not None
        sizes = ends - F.pad(ends, (1, 0))[:-1]
        spare = round_up(sizes, SCALE_TILE[0]) - sizes
        lines = lines + (spare * (lines[..., None] >= ends)).sum(-1)
    tile = lines // 128 * (count // 4) + blocks // 4
    return start + tile * 512 + lines % 32 * 16 + lines // 32 % 4 * 4 + blocks % 4


def grid_slots(layout: Layout, shape: Sequence[Size], like: Tensor, ends: Tensor | None) -> Tensor:
    """`scale_slots` for all the blocks of data with one row to a block, on the device of `like`."""
    lines, blocks = (
        torch.arange(size, device=like.device) for size in (shape[0], shape[1] // layout.block[1])
    )
    return scale_slots(layout, shape, lines[:, None], blocks[None], ends)
