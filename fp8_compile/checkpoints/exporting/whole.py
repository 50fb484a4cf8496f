"""One of a model's tensors in one piece, however it is sharded, with little memory besides."""

import torch
from torch import Tensor

from fp8_compile._torch import fsdp
from fp8_compile.checkpoints.rearranging import regrouped
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout, round_up
from fp8_compile.numerics.stored import Stored, own_outer
from fp8_compile.storage.gathering import whole_rows
from fp8_compile.storage.quantize import quantize_each
from fp8_compile.storage.weight import StoredWeight

_SLICES = 8  # a cast takes float32 copies, so it goes slice by slice


def outer_descales(tensor: Tensor, layout: Layout) -> Tensor:
    """The least that each of its matrices can have in a `layout` of two levels.

    All its ranks must call it.
    """
    shard = fsdp.local(tensor)
    if isinstance(shard, StoredWeight) and (outer := _stored(tensor, shard).outer) is not None:
        return outer.amax(-2, keepdim=True)
    return own_outer(in_high_precision(tensor, tensor.dtype), layout)


def in_fp8(tensor: Tensor, layout: Layout, outer: Tensor | None = None) -> Stored:
    """A stored weight's own bytes, or a plain one cast to `layout`. All its ranks must call it.

    A plain one takes the `outer` descales, which a layout of two levels needs.
    """
    shard = fsdp.local(tensor)
    if isinstance(shard, StoredWeight):
        return _stored(tensor, shard)
    if fsdp.inner_splits(tensor) or (fsdp.is_distributed(tensor) and outer is not None):
        return in_fp8(in_high_precision(tensor, tensor.dtype), layout, outer)
    if fsdp.is_distributed(tensor):
        return _gathered(tensor, next(quantize_each([(tensor, layout, 0)])), layout)
    values, amaxes = shard.detach(), None
    height = 1 if values.dim() == 3 else layout.scheme.across or 1
    spans = slices(len(values), height)
    if layout.has_one_scale and values.dim() == 2:
        parts = (Blocks.of(layout).split(values[rows]) for rows in spans)
        amaxes = torch.stack([reference.block_amaxes(each, layout) for each in parts]).amax(0)
    held = Stored.zeros(values.shape, layout, values.device)
    for rows in spans:
        own = outer[rows] if outer is not None and held.is_stack else outer
        part = Stored.of(values[rows], layout, 0, amaxes, own)
        for place, made in zip(held.rows(rows.start, rows.stop).parts, part.parts, strict=True):
            place.copy_(made)
    return held


def in_high_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Its values. They may be the tensor's own memory. All its ranks must call it."""
    shard = fsdp.local(tensor)
    if not isinstance(shard, StoredWeight):
        return (tensor.full_tensor() if fsdp.is_distributed(tensor) else tensor).detach().to(dtype)  # type: ignore[attr-defined]
    held = _stored(tensor, shard)
    values = held.data.new_empty(held.shape, dtype=dtype)
    for rows in slices(len(values), 1):
        values[rows] = held.rows(rows.start, rows.stop).values()
    return values


def slices(rows: int, height: int) -> list[slice]:
    """A few runs of whole blocks, each small enough to take float32 copies of."""
    step = round_up(max(1, -(-rows // _SLICES)), height)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _stored(tensor: Tensor, shard: StoredWeight) -> Stored:
    wanted = shard.store.wanted
    if shard.views:
        return Stored.of(shard.dequantize().contiguous(), wanted)
    if fsdp.is_distributed(tensor) and (dim := shard.store.shard_dim):
        return _gathered(tensor, whole_rows(shard.store, fsdp.group_along(tensor, dim)), wanted)
    return _gathered(tensor, shard.held, wanted) if fsdp.is_distributed(tensor) else shard.held


def _gathered(like: Tensor, own: Stored, layout: Layout) -> Stored:
    split = own.split().map(lambda part: fsdp.gather_rows(like, part))
    if own.is_stack:
        return split
    held = regrouped(split, layout)
    return held if held.layout == layout else held.merged(layout)  # as a gather in training does
