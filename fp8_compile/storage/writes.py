"""Writing to a stored weight: what a plain one would become, rounded once; or a refusal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8_compile._torch import callers, fsdp, wrapper
from fp8_compile._torch.wrapper import aten
from fp8_compile.errors import Fp8Error
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.storage import sharding
from fp8_compile.storage.updates import REMEDY, norm

if TYPE_CHECKING:
    from fp8_compile.storage.weight import StoredWeight

# Each element either gets a new value or keeps its old one.
_REPLACING = (
    aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_, aten.bernoulli_, aten.random_,
    aten.exponential_, aten.cauchy_, aten.log_normal_, aten.geometric_, aten.masked_fill_,
    aten.masked_scatter_, aten.index_fill_, aten.index_copy_, aten.index_put_,
    aten._index_put_impl_, aten.scatter_, aten.tril_, aten.triu_, aten.clamp_, aten.clamp_min_,
    aten.clamp_max_, aten.nan_to_num_, aten.neg_, aten.abs_,
)  # fmt: skip
_MENDING = (aten.nan_to_num_, aten.masked_fill_, aten.index_put_, aten._index_put_impl_)
_RESCALING = (aten.mul_, aten.div_)
_LEAST_RESCALING = 0.01  # less is an optimizer's weight decay, which its update is about to follow
ONE_BY_ONE = {aten._foreach_copy_: aten.copy_.default, aten._foreach_zero_: aten.zero_.default}


def apply(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[StoredWeight]) -> Any:
    """Run an operator that changes the weights `written`."""
    first = written[0]
    if op.overloadpacket in ONE_BY_ONE:
        for arguments in zip(*args[:2], strict=True):
            ONE_BY_ONE[op.overloadpacket](*arguments)
        return None
    if wrapper.is_traced(first.store.held.data):
        raise wrapper.graph_break(op)
    initializer = callers.running_initializer()
    _require_supported(op, written, is_initializing=initializer is not None)
    source = args[1] if op is aten.copy_.default else None
    is_stored_alike = isinstance(source, type(first)) and source.shape == first.shape
    given = args[1].own_bytes if is_stored_alike else None
    if given and not first.views:  # its bytes need no rounding
        first.store.write(*first.span, given)
        first.store.lost_updates = args[1].store.lost_updates
        return first
    matrices = {id(x): x.matrix() for x in written}

    def values(x: wrapper.LazyMatrix) -> Tensor:
        return wrapper.replay(matrices[id(x)], x.views) if id(x) in matrices else x.dequantize()

    result = wrapper.call_on_values(op, args, kwargs, values)
    wrapper.finish_collective(result)
    for x in written:
        old, new = x.matrix(), matrices[id(x)]
        if new.shape != old.shape:
            raise Fp8Error(f"{op} would resize a weight that is stored in FP8. Assign to its data.")
        # DDP copies each weight onto itself, and rounding twice could move a scale's last bit.
        if x.is_meta or torch.equal(new, old):
            continue
        if initializer is not None:
            initializer["fp8_compile_draft"] = x.store.initialize(x.span, new)
        elif op.namespace == "c10d" and (received := x.held.holding(new)):
            x.store.write(*x.span, received)  # another rank's bytes, which are not rounded twice
        else:
            _require_no_loss(op, x.views, old, new)
            x.store.update(x.span, old, new)
    if given:
        sharding.note_loaded(first, given)
    return first if isinstance(result, Tensor) else result


@torch.no_grad()
def assigned(weight: StoredWeight, values: Any) -> StoredWeight:
    """A weight that holds `values` in a new store, for `weight.data = values`."""
    is_local = isinstance(values, Tensor) and not fsdp.is_distributed(values)
    is_float = is_local and values.dtype in (*CONVERTIBLE, torch.float64)
    if not (is_float and (values.dim() in (2, 3) or not values.numel())):
        raise Fp8Error(
            "The data of a weight that is stored in FP8 must be a matrix of 16 or more bits, "
            "or a stack of them, and not a DTensor. For anything else, give the module a new "
            "nn.Parameter."
        )
    values, old = values.detach(), weight.store
    if values.dim() not in (2, 3):  # an offloader's placeholder
        empty = old.new_zeros((0, 1), values.device)
        return weight.over(empty, values.dtype, views=(("view", "default", (values.shape,)),))
    if weight.views or weight.is_meta or values.is_meta or values.shape != weight.shape:
        store = old.new_zeros(values.shape, values.device)
    else:
        was_read, store = old.was_read, old.copied(weight.held.copy(values.device))
        store.was_read, store.is_trained = was_read, old.is_trained
    new = weight.over(store, values.dtype)
    try:
        new.copy_(values)
    finally:
        old.lost_updates = store.lost_updates
    return new


def _require_supported(op: Any, written: list[StoredWeight], is_initializing: bool) -> None:
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_:
        raise Fp8Error(
            f"{op} would change the shape or the memory of a weight that is stored in FP8. "
            "Assign the new matrix to weight.data instead."
        )
    is_listed = op.overloadpacket in (*_REPLACING, *_RESCALING)
    if not (is_listed or is_initializing or op.namespace == "c10d" or wrapper.writes_to_out(op)):
        raise _too_small(op)
    if wrapper.writes_to_out(op) and len({x.store for x in written}) < len(written):
        raise Fp8Error(
            f"{op} would write to two parts of a weight that is stored in FP8 at once. Write to "
            "plain tensors, and copy_ each one in."
        )


def _require_no_loss(op: Any, views: Sequence[wrapper.View], old: Tensor, new: Tensor) -> None:
    """Refuse to replace NaNs, and with them the values that they took; and a tiny rescaling."""
    if op.overloadpacket in _MENDING and not old.isfinite().all():
        raise Fp8Error(
            "A NaN or an infinity in this FP8 weight has destroyed the values that share its "
            "scale. Remove those from a plain matrix first, and copy_ that in."
        )
    if op.overloadpacket in _RESCALING:
        old, new = wrapper.replay(old, views), wrapper.replay(new, views)
        # Only values that change count, so a mask may be applied again.
        if 0 < norm(new - old) < _LEAST_RESCALING * norm(old[new != old]):
            raise _too_small(op)


def _too_small(op: Any) -> Fp8Error:
    return Fp8Error(
        f"{op} would update a weight that is stored in FP8, where a small change is rounded "
        f"away. {REMEDY}"
    )
