"""Keeping a stored weight in FP8 while torch cuts it into shards, or loads it from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fp8_compile._torch import callers, fsdp
from fp8_compile._torch.wrapper import aten
from fp8_compile.errors import ConfigError
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Box, Stored
from fp8_compile.storage.store import Store

if TYPE_CHECKING:
    from fp8_compile.storage.weight import StoredWeight

_MAKING = aten.new_zeros, aten.empty_like, aten.clone, aten.constant_pad_nd
_PACKED = "NVFP4 is gathered only along its first dimension"


def objection(managed: fsdp.Managed, layout: Layout) -> str | None:
    """Why FSDP2 could not gather this parameter, were it stored in `layout`."""
    if managed.moves_to_a_smaller_mesh:
        return "it is resharded to a smaller mesh"
    dim, whole = managed.shard_dim, managed.sharded.shape
    if dim and layout.format.per_byte > 1:
        return _PACKED
    share = [*whole[:dim], fsdp.first_share(managed.sharded, dim), *whole[dim + 1 :]]
    return cut_blocks(whole, share, layout)


def cut_blocks(whole: Sequence[int], share: Sequence[int], layout: Layout) -> str | None:
    """The reason, if shards of this shape would divide blocks. Along the first axis they may."""
    for dim in range(1, len(whole)):
        side = Blocks.sharing(layout)[0].side(dim, len(whole))
        if side and share[dim] < whole[dim] and share[dim] % side:
            return f"shards of {share[dim]} along dimension {dim} cut its scale blocks of {side}"
    return None


def made_by(op: Any, x: StoredWeight, args: Sequence[Any], kwargs: dict[str, Any]) -> Store | None:
    """The store for the result of `op`, if torch is making that to become a shard of `x`."""
    if op.overloadpacket not in _MAKING or kwargs.get("dtype") not in (None, x.dtype):
        return None
    if op is aten.new_zeros.default and callers.running(callers.FSDP) is not None:
        return _for_fsdp(x, args[0])
    if x.dim() not in (2, 3) or not callers.is_distributing():
        return None
    if op is aten.new_zeros.default:
        return x.store.new_zeros(args[0], x.device)
    is_padded = op is aten.constant_pad_nd.default and any(args[0])
    # Even for `empty_like`, so that it has the scales of the values that it is about to be sent.
    if not is_padded and (own := x.own_bytes):
        return x.store.copied(own.copy())
    values = op(x.dequantize(), *args) if is_padded else x.dequantize()
    return x.store.copied(Stored.of(values, x.store.wanted))


def _for_fsdp(x: StoredWeight, shape: Sequence[int]) -> Store:
    dim = next((dim for dim in range(1, x.dim()) if shape[dim] != x.shape[dim]), 0)
    is_packed = dim and x.store.wanted.format.per_byte > 1
    if reason := _PACKED if is_packed else cut_blocks(x.shape, shape, x.store.wanted):
        raise ConfigError(
            f"FSDP2 cannot shard this FP8 weight of shape {tuple(x.shape)}: {reason}. Shard it "
            "along its first dimension, or store it with the default recipe."
        )
    store = x.store.new_zeros(shape, x.device)
    store.shard_dim = dim
    return store


def note_loaded(target: StoredWeight, given: Stored) -> None:
    """After the values of `given` were written to `target`, which is a part of some rows.

    No scale can be settled from one part. So once `dcp.load` has brought all of them, the rows
    get their very bytes.
    """
    if not (box := target.box) or (variables := callers.running(callers.DCP)) is None:
        return
    rows = target.held
    place = Stored.zeros(rows.shape, given.layout, torch.device("meta")).within(box)
    if place is None:
        return
    waiting, key = variables.setdefault("fp8_compile_parts", {}), (target.store, target.span)
    parts = [(box, given)] + [
        (other, part)
        for other, part in waiting.pop(key, ())
        if part.layout == given.layout and _are_apart(box, other)
    ]
    if sum(part.data.numel() for _, part in parts) < rows.data.numel():
        waiting[key] = parts
    else:
        target.store.write(*target.span, Stored.joined(parts, rows.shape))


def _are_apart(one: Box, other: Box) -> bool:
    return any(a.stop <= b.start or b.stop <= a.start for a, b in zip(one, other, strict=True))
