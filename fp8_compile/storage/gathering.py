"""FSDP2's hooks, through which it gathers a stored weight's bytes and not its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8_compile._torch import fsdp
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage.store import Store

if TYPE_CHECKING:
    from fp8_compile.storage.weight import StoredWeight


def send(shard: StoredWeight, mesh: Any) -> tuple[tuple[Tensor, ...], tuple[int, Stored]]:
    """This rank's bytes with descales for each row, and a note for `receive`."""
    if shard.store.shard_dim:
        # FSDP2 then puts together only tensors of the shard's shape, so the scales go ahead.
        descales = _gather_descales(shard.store, mesh.get_group())
        data = shard.store.held.data
        return (data,), (0, Stored(data, descales, shard.store.wanted))
    split = shard.store.held.split()
    # On one rank FSDP2 passes on only the first tensor.
    sent = split.parts if mesh.size() > 1 else (split.data,)
    return sent, (mesh.get_local_rank() * len(split.data), split)


def receive(
    shard: StoredWeight,
    outputs: tuple[Tensor, ...],
    note: tuple[int, Stored],
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[StoredWeight, tuple[Tensor, ...]] | None:
    """The whole weight, over the bytes that FSDP2 manages. Later gathers refresh it, as `out`."""
    (first_row, own), wanted = note, shard.store.wanted
    data, levels = outputs[0].detach(), outputs[1:] or own.parts[1:]
    if dim := shard.store.shard_dim:
        data = data.view(*shard.shape[:dim], -1, *shard.shape[dim + 1 :])
        if own.descales.is_cuda:  # `send` made them on another stream
            own.descales.record_stream(torch.cuda.current_stream())
    elif own.layout != wanted:
        levels = _merge_scales(shard, own.with_parts(data, *levels), first_row)
    if out is None:
        held = own.with_parts(data, *(each.clone() for each in levels), layout=wanted)
        return shard.over(Store(held, wanted), dtype), held.parts[1:]
    # Through `data`, as a graph that awaits its backward pass has saved this tensor.
    for kept, descales in zip(fsdp.local(out).store.held.parts[1:], levels, strict=True):
        kept.data.copy_(descales)
    return None


def whole_rows(store: Store, group: Any) -> Stored:
    """What FSDP2 would gather, for a `shard_dim` after the first. All the `group` must call it."""
    descales = _gather_descales(store, group)
    data = torch.cat(_from_each_rank(store.held.data, group), store.shard_dim)
    return Stored(data, descales, store.wanted)


def _from_each_rank(own: Tensor, group: Any) -> list[Tensor]:
    parts = [own.new_empty(own.shape) for _ in range(group.size())]
    dist.all_gather(parts, own.contiguous(), group)
    return parts


@torch.no_grad()
def _gather_descales(store: Store, group: Any) -> Tensor:
    """The whole weight's, for a `shard_dim` after the first.

    Where the ranks share a block, one that had a smaller descale rounds its shard again.
    """
    held, dim = store.held, store.shard_dim
    held = held if held.layout == store.wanted else held.merged(store.wanted)
    parts = _from_each_rank(held.descales, group)
    is_shared = Blocks.of(store.wanted).side(dim, held.data.dim()) is None
    descales = torch.stack(parts).amax(0) if is_shared else torch.cat(parts, dim)
    if is_shared and store.is_agreed:
        # Only a write on some ranks and not on others could break this.
        return torch.where(descales == held.descales, descales, torch.nan)
    if not store.is_agreed:
        store.replace(held.rescaled(descales) if is_shared else held, is_agreed=True)
    return descales


@torch.no_grad()
def _merge_scales(shard: StoredWeight, whole: Stored, first_row: int) -> tuple[Tensor, ...]:
    """Each level's descales. Rows that had smaller ones round again, in the shard too."""
    store = shard.store
    if store.is_agreed and shard.numel():  # nothing writes to a rank with no rows
        joined, agrees = whole.unsplit(store.wanted)
        # Only a write on some ranks and not on others could break this.
        return *joined.parts[1:-1], torch.where(agrees, joined.parts[-1], torch.nan)
    merged = whole.merged(store.wanted)
    whole.data.data.copy_(merged.data)
    store.replace(merged.rows(first_row, first_row + len(store.held.data)), is_agreed=True)
    return merged.parts[1:]
