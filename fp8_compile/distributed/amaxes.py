"""Agreeing on the amaxes of scale blocks that span ranks."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fp8_compile._torch.fsdp import RowShard
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout

Key = TypeVar("Key", bound=Hashable)


def spans_ranks(blocks: Blocks, place: RowShard) -> bool:
    return place.group.size() > 1 and blocks.is_cut_every(place.padded_rows)


def own_part(shard: Tensor, blocks: Blocks, layout: Layout, place: RowShard) -> Tensor:
    """The amaxes of the whole matrix, as far as this rank's rows show them."""
    rows = place.padded_rows * place.group.size()
    return reference.amaxes_within(shard, blocks, layout, rows)


def agree(parts: Mapping[Key, tuple[Any, Tensor]]) -> dict[Key, Tensor]:
    """The maximum of each tensor over its process group, in one all-reduce for each group."""
    by_group: dict[Any, dict[Key, Tensor]] = defaultdict(dict)
    for key, (group, amaxes) in parts.items():
        by_group[group][key] = amaxes
    agreed = {}
    for group, members in by_group.items():
        # As integers, because a floating-point maximum over ranks can drop a NaN.
        bits = [x.view(torch.int32) if x.is_floating_point() else x for x in members.values()]
        # Each starts at a multiple of 16 bytes, which the kernels that read it would like.
        spaced = [y for x in bits for y in (x.flatten(), x.new_empty(-x.numel() % 4))]
        joined = torch.cat(spaced)
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        pieces = joined.split([each.numel() for each in spaced])[::2]
        for (key, like), as_bits, piece in zip(members.items(), bits, pieces, strict=True):
            agreed[key] = piece.to(as_bits.dtype).view(like.dtype).view(like.shape)
    return agreed
