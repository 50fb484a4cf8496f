"""The ATen operators that need more of a stored weight than its values.

Rows and copies of one stay in FP8. Writes go to `writes.py`, and exported GEMMs to `deployment`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8_compile._torch import callers, wrapper
from fp8_compile._torch.wrapper import NOT_HANDLED, aten
from fp8_compile.deployment.gemms import exported, require_exportable
from fp8_compile.ir import gemms
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.storage import sharding, writes

if TYPE_CHECKING:
    from fp8_compile.storage.weight import StoredWeight


def handle(kind: type[StoredWeight], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `op`, or NOT_HANDLED if it is to run on the values."""
    for x in wrapper.tree_leaves(_read_by(op, args)):
        if isinstance(x, kind):
            x.store.was_read = True
    if written := [x for x in wrapper.written_by(op, args, kwargs) if isinstance(x, kind)]:
        return writes.apply(op, args, kwargs, written)
    x = args[0]
    if torch.compiler.is_exporting():
        for weight in (each for each in wrapper.tree_leaves(args) if isinstance(each, kind)):
            require_exportable(weight.store.wanted)
        if (result := exported(op, args, kwargs)) is not NOT_HANDLED:
            return result
        if _is_autocast(op, x, kwargs):
            return x.over(x.store, kwargs["dtype"], x.span, x.views)
    if op is aten.new_empty.default and _is_staging_copy(x, args[1], kwargs):
        zeros = x.store.new_zeros(x.held.shape, kwargs["device"])
        return x.over(zeros, x.matrix_dtype, views=x.views)
    if not isinstance(x, kind) or wrapper.is_traced(x.store.held.data):
        return NOT_HANDLED
    if (shard := sharding.made_by(op, x, args[1:], kwargs)) is not None:
        return x.over(shard, x.dtype)
    if x.views:
        return NOT_HANDLED
    if op is aten.is_pinned.default:
        return x.store.held.data.is_pinned()
    if (span := _rows_taken(op, *args)) is not None:
        return x.over(x.store, x.dtype, (x.span[0] + span[0], x.span[0] + span[1]))
    return _in_new_store(op, x, args, kwargs)


def _in_new_store(op: Any, x: StoredWeight, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A copy of `x`, or an empty weight like it, if `op` makes one."""
    dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
    if dtype not in (*CONVERTIBLE, x.dtype):
        return NOT_HANDLED
    if op is aten.clone.default:
        return x.over(x.store.copied(x.held.copy()), dtype)
    if op in (aten._to_copy.default, aten._pin_memory.default):
        # Any rows after the first ones may be FSDP2's padding, which it goes on to send.
        held, span = (x.held, None) if x.span[0] else (x.store.held, x.span)
        if op is aten._pin_memory.default:
            held = held.map(Tensor.pin_memory)
            return x.over(x.store.copied(held), dtype, span)
        return x.over(x.store.copied(held.copy(device)), dtype, span)
    if op is aten.empty_like.default and kwargs.get("device"):  # `to_empty`, not scratch space
        return x.over(x.store.new_zeros(x.shape, device), dtype)
    return NOT_HANDLED


def _is_autocast(op: Any, x: StoredWeight, kwargs: dict[str, Any]) -> bool:
    if op is not aten._to_copy.default or kwargs.keys() != {"dtype"}:
        return False
    return kwargs["dtype"] in CONVERTIBLE and all(view[1] != "dtype" for view in x.views)


def _is_staging_copy(x: StoredWeight, shape: Sequence[int], kwargs: dict[str, Any]) -> bool:
    """Whether `dcp.async_save` is making the tensor that it gives copies of `x`'s attributes."""
    is_alike = tuple(shape) == x.shape and kwargs.get("dtype") in (None, x.dtype)
    return is_alike and bool(kwargs.get("device")) and callers.running(callers.STAGER) is not None


def _read_by(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments that a weight's next values could follow from, unlike a layer's output."""
    if op.is_view or op.overloadpacket in writes.ONE_BY_ONE or torch.compiler.is_exporting():
        return ()
    if op.overloadpacket in (*gemms.PLAIN, *gemms.WITH_ADDEND):
        left, right = args[-2:]
        is_rotated = left.shape[-2] == left.shape[-1] and not getattr(right, "views", ())
        return args if is_rotated and op.overloadpacket in gemms.PLAIN else args[:-1]
    if op.overloadpacket is aten._grouped_mm:
        return args[:1]
    # `copy_` and its like take their target first, and do not read it.
    return args[1:] if op.overloadpacket in (aten.copy_, aten.fill_, aten.zero_) else args


def _rows_taken(op: Any, x: Tensor, *arguments: Any) -> tuple[int, int] | None:
    if op is aten.as_strided.default:
        shape, strides, *offset = arguments
        is_leading = tuple(shape[1:]) == x.shape[1:] and tuple(strides) == x.stride()
        return (0, shape[0]) if is_leading and not any(offset) else None
    if op is aten.view.default:  # as a DTensor's `to_local` takes one
        return (0, len(x)) if tuple(arguments[0]) == x.shape else None
    if op is not aten.slice.Tensor:
        return None
    dim, wanted = sliced(*arguments)
    taken = range(x.shape[dim])[wanted]
    if dim % x.dim():
        return (0, len(x)) if len(taken) == x.shape[dim] else None
    return (taken.start, taken.start + len(taken)) if taken.step == 1 else None


def sliced(dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> tuple[int, slice]:
    """What `aten.slice` takes, given its arguments after the tensor."""
    return dim, slice(start, stop, step)
