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


def spans_ranks(layout: Layout, place: RowShard) -> bool:
    height = Blocks.of(layout).height
    return place.group.size() > 1 and (height is None or place.padded_rows % height != 0)


def own_part(shard: Tensor, layout: Layout, place: RowShard, *dtypes: torch.dtype) -> Tensor:
    """The amaxes of the whole matrix, as far as this rank's rows show them."""
    blocks = Blocks.of(layout, place.first_row)
    own = reference.block_amaxes(blocks.split(shard), layout, *dtypes)
    whole = own.new_zeros(
        Blocks.of(layout).grid(place.padded_rows * place.group.size(), shard.shape[1])
    )
    blocks.within(whole, len(shard)).copy_(own)
    return whole


def agree(parts: Mapping[Key, tuple[Any, Tensor]]) -> dict[Key, Tensor]:
    """The maximum of each tensor over its process group, in one all-reduce for each group."""
    by_group: dict[Any, dict[Key, Tensor]] = defaultdict(dict)
    for key, (group, amaxes) in parts.items():
        by_group[group][key] = amaxes
    agreed = {}
    for group, members in by_group.items():
        # As integers, because a floating-point maximum over ranks can drop a NaN.
        bits = [x.view(torch.int32) if x.is_floating_point() else x for x in members.values()]
        joined = torch.cat([each.flatten() for each in bits])
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        pieces = joined.split([each.numel() for each in bits])
        for (key, like), as_bits, piece in zip(members.items(), bits, pieces, strict=True):
            agreed[key] = piece.to(as_bits.dtype).view(like.dtype).view(like.shape)
    return agreed
