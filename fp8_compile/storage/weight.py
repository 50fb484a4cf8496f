"""A parameter that is stored as FP8 bytes, and reads as a float32 or 16-bit matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp, wrapper
from fp8_compile._torch.wrapper import NOT_HANDLED, LazyMatrix, View, aten
from fp8_compile.errors import Fp8Error, StateError
from fp8_compile.graph import weight_ops
from fp8_compile.graph.plan import CONVERTIBLE
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.numerics.tiles import Tiling
from fp8_compile.storage.store import Store

FORMAT_VERSION = 1
# These do not depend on the old values. An update that did would mostly be rounded away.
_OVERWRITING = (aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_)


class StoredWeight(LazyMatrix):
    """Some rows of a `Store`. Shards and checkpoint pieces are cut by rows, and stay FP8."""

    store: Store
    span: tuple[int, int]

    @staticmethod
    def over(
        store: Store,
        dtype: torch.dtype,
        span: tuple[int, int] | None = None,
        views: tuple[View, ...] = (),
    ) -> StoredWeight:
        data = store.held.data
        start, stop = span or (0, len(data))
        weight: StoredWeight
        weight = StoredWeight.wrap((stop - start, data.shape[1]), dtype, data.device, views)
        weight.store, weight.span = store, (start, stop)
        return weight

    @property
    def held(self) -> Stored:
        if self.span == (0, len(self.store.held.data)):
            return self.store.held
        with wrapper.untraced():  # the compiler asks for the parts of a real weight
            return self.store.held.rows(*self.span)

    @property
    def fp8_bytes(self) -> Tensor:
        return self.held.data

    @property
    def descales(self) -> Tensor:
        return self.held.descales

    def matrix(self) -> Tensor:
        held = self.held
        return weight_ops.stored_values(held.data, held.descales, str(held.layout), self.dtype)

    def with_views(self, views: tuple[View, ...]) -> StoredWeight:
        return self.over(self.store, self.dtype, self.span, views)

    @classmethod
    def handle(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        written = [x for x in wrapper.written_by(op, args, kwargs) if isinstance(x, cls)]
        if written:
            return _write(op, args, kwargs, written)
        x = args[0]
        if not isinstance(x, cls) or x.views or wrapper.is_traced(x.store.held.data):
            return NOT_HANDLED
        if (span := _rows_taken(op, *args)) is not None:
            return cls.over(x.store, x.dtype, (x.span[0] + span[0], x.span[0] + span[1]))
        dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
        if dtype not in CONVERTIBLE:
            return NOT_HANDLED
        wanted = x.store.wanted
        if op is aten.clone.default:
            return cls.over(Store(x.held.copy(), wanted), dtype)
        if op in (aten._to_copy.default, aten._pin_memory.default):
            # Any rows after the first ones may be FSDP2's padding, which it goes on to send.
            held, span = (x.held, None) if x.span[0] else (x.store.held, x.span)
            if op is aten._pin_memory.default:
                held = Stored(held.data.pin_memory(), held.descales.pin_memory(), held.layout)
                return cls.over(Store(held, wanted), dtype, span)
            return cls.over(Store(held.copy(device), wanted), dtype, span)
        # `to_empty` makes the first, and FSDP2 pads with the second.
        shape = x.shape if op is aten.empty_like.default else None
        if op is aten.new_zeros.default and tuple(args[1][1:]) == x.shape[1:]:
            shape = args[1]
        if shape is not None:
            return cls.over(Store(Stored.zeros(shape[0], shape[1], wanted, device), wanted), dtype)
        return NOT_HANDLED

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        layouts = str(self.held.layout), str(self.store.wanted)
        return ["fp8_bytes", "descales"], (*layouts, self.dtype, self.views)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *outer: Any) -> StoredWeight:
        layout, wanted, dtype, views = context
        held = Stored(inner["fp8_bytes"], inner["descales"], Layout.parse(layout))
        return StoredWeight.over(Store(held, Layout.parse(wanted)), dtype, views=views)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.views:
            return self.dequantize().__reduce_ex__(protocol)
        # torch.save writes all the memory that a tensor is a view of.
        held = self.held if self.held is self.store.held else self.held.copy()
        fields = {
            "data": held.data,
            "descales": held.descales,
            "layout": str(held.layout),
            "wanted": str(self.store.wanted),
            "dtype": self.dtype,
            "requires_grad": self.requires_grad,
            "is_parameter": isinstance(self, nn.Parameter),
        }
        return rebuild, (FORMAT_VERSION, fields)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
        data, descales = self.store.send()
        # On one rank FSDP2 passes on only the first tensor.
        sent = (data, descales) if mesh.size() > 1 else (data,)
        return sent, (mesh.get_local_rank() * len(data), descales)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], described: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        first_row, own_descales = described
        data, descales = (*outputs, own_descales)[:2]
        with torch.no_grad():
            whole = self.store.receive(data.detach(), descales, first_row, not self.numel())
        if out is None:
            held = Stored(whole.data, whole.descales.clone(), whole.layout)
            return self.over(Store(held, whole.layout), dtype), (held.descales,)
        # Through `data`, as a graph that awaits its backward pass has saved this tensor.
        fsdp.local(out).store.held.descales.data.copy_(whole.descales)
        return None


def rebuild(version: int, fields: dict[str, Any]) -> Tensor:
    """Checkpoints name this function, so it must stay in this module."""
    if version != FORMAT_VERSION:
        raise StateError(
            f"This FP8 weight has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade fp8_compile."
        )
    held = Stored(fields["data"], fields["descales"], Layout.parse(fields["layout"]))
    if held.descales.shape != Tiling(held.layout).grid(*held.data.shape):
        raise StateError(
            f"This FP8 weight is damaged: it has {tuple(held.descales.shape)} scales for "
            f"{tuple(held.data.shape)} values. Restore the checkpoint from another copy."
        )
    weight = StoredWeight.over(Store(held, Layout.parse(fields["wanted"])), fields["dtype"])
    if fields["is_parameter"]:
        return nn.Parameter(weight, fields["requires_grad"])
    return weight.requires_grad_(fields["requires_grad"])


torch.serialization.add_safe_globals([rebuild])


def _rows_taken(op: Any, x: Tensor, *arguments: Any) -> tuple[int, int] | None:
    rows, columns = x.shape
    if op is aten.as_strided.default:
        shape, strides, *offset = arguments
        is_leading = tuple(shape[1:]) == (columns,) and tuple(strides) == (columns, 1)
        return (0, shape[0]) if is_leading and not any(offset) else None
    if op is not aten.slice.Tensor:
        return None
    defaults: list[Any] = [0, None, None, 1]
    dim, start, stop, step = [*arguments, *defaults[len(arguments) :]]
    taken = range(x.shape[dim])[start:stop:step]
    if dim % 2:
        return (0, rows) if len(taken) == columns else None
    return (taken.start, taken.start + len(taken)) if step == 1 else None


def _write(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[StoredWeight]
) -> Any:
    is_collective = op.namespace == "c10d"
    if not (is_collective or op.overloadpacket in _OVERWRITING):
        raise Fp8Error(
            f"{op} would update a weight that is stored in FP8, where a small change is rounded "
            "away. To train it, use fp8_compile.with_master_weights(optimizer). To edit it, change "
            "weight.dequantize() and copy_ the result in."
        )
    first = written[0]
    source = args[1] if op is aten.copy_.default else None
    is_whole = isinstance(source, StoredWeight) and source.shape == first.shape and not source.views
    if is_whole and not first.views:
        first.store.write(*first.span, args[1].held)
        return first
    matrices = {id(x): x.matrix() for x in written}

    def values(x: LazyMatrix) -> Tensor:
        return wrapper.replay(matrices[id(x)], x.views) if id(x) in matrices else x.dequantize()

    result = wrapper.call_on_values(op, args, kwargs, values)
    wrapper.finish_collective(result)
    for x in written:
        # DDP copies each weight onto itself, and rounding twice could move a scale's last bit.
        if not x.is_meta and not torch.equal(matrices[id(x)], x.matrix()):
            x.store.write(*x.span, matrices[id(x)])
    return result if is_collective else first
