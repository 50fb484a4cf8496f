"""A parameter that is stored in FP8 or NVFP4, and reads as a float32 or 16-bit matrix or stack."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import callers, no_memory, wrapper
from fp8_compile._torch.wrapper import LazyMatrix, View
from fp8_compile.deployment.gemms import require_exportable
from fp8_compile.errors import StateError
from fp8_compile.ir import ops
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Box, Stored, part_shapes
from fp8_compile.storage import gathering, operators, writes
from fp8_compile.storage.store import Rows, Store

FORMAT_VERSION = 2  # which adds packed values. Others are written as 1, for older releases
_PARTS = ["fp8_bytes", "descales", "outer_descales"]
_OWN_ATTRIBUTES = ("store", "span", "rows", "views", "matrix_dtype")


class StoredWeight(LazyMatrix):
    """Some rows of a `Store`. Shards and checkpoint pieces are cut by rows, and stay FP8."""

    store: Store
    span: tuple[int, int]
    rows: Store | Rows

    handle = classmethod(operators.handle)
    fsdp_pre_all_gather, fsdp_post_all_gather = gathering.send, gathering.receive

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """A parameter. Accelerate moves one with `type(old)(new, requires_grad=...)`."""
        return nn.Parameter(data, requires_grad)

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
        weight = StoredWeight.wrap((stop - start, *store.held.shape[1:]), dtype, data.device, views)
        weight.store, weight.span = store, (start, stop)
        weight.rows = (
            store if stop - start == len(data) and not views else Rows(store, weight.span, views)
        )
        return weight

    @property
    def held(self) -> Stored:
        return self.rows.held

    @property
    def box(self) -> Box | None:
        """The part of its rows that it is, if its views do no more than narrow those."""
        spans = [range(size) for size in self.store.held.shape]
        for name, _, arguments in self.views:
            dim, taken = operators.sliced(*arguments) if name == "slice" else (0, slice(None))
            if dim % len(spans) == 0 or taken.step != 1:
                return None
            spans[dim] = spans[dim][taken]
        return tuple(slice(span.start, span.start + len(span)) for span in spans[1:])

    @property
    def own_bytes(self) -> Stored | None:
        """Those that hold just its elements, unless its views rearrange them or cut a block."""
        return self.held.within(box) if (box := self.box) else None

    @property
    def fp8_bytes(self) -> Tensor:
        return self.held.data

    @property
    def descales(self) -> Tensor:
        return self.held.descales

    @property
    def outer_descales(self) -> Tensor | None:
        return self.held.outer

    @property
    def as_float8(self) -> Tensor:
        return self.held.data.view(self.held.layout.format.dtype)

    @property
    def float_descales(self) -> Tensor:
        return self.descales if self.descales.is_floating_point() else self.descales.half()

    def matrix_from(self, *parts: Any) -> Tensor:
        held, (data, descales, *outer) = self.held, parts
        if torch.compiler.is_exporting():  # as ATen operators, which need nothing of ours
            require_exportable(held.layout)
            return held.with_parts(*parts).values().to(self.matrix_dtype).contiguous()
        packed = (*outer, held.columns) if outer else ()
        return ops.stored_values(data, descales, str(held.layout), self.matrix_dtype, *packed)

    def matrix(self) -> Tensor:
        draft = self.store.draft()
        if draft and draft.span == self.span:
            return draft.values.to(self.matrix_dtype, copy=True)
        return super().matrix()

    @wrapper.eager
    def dequantize(self) -> Tensor:
        self.store.was_read = True
        return super().dequantize()

    def with_views(self, views: tuple[View, ...]) -> StoredWeight:
        return self.over(self.store, self.matrix_dtype, self.span, views)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    @wrapper.eager
    def data(self, new: Tensor) -> None:
        """Takes the place of the store, so that what `data` gave before keeps its values."""
        if not isinstance(new, StoredWeight) or new.views:
            new = writes.assigned(self, new)
        wrapper.assign_data(self, new)
        vars(self).update({name: vars(new)[name] for name in _OWN_ATTRIBUTES})

    def storage(self) -> Any:
        """That of its bytes, by which Hugging Face's libraries tell tied weights."""
        return self.store.held.data.untyped_storage()

    def data_ptr(self) -> Any:
        """Null, but for safetensors, which is shown the values for as long as it is writing."""
        if self.is_meta:
            return 0
        if (variables := callers.running(callers.SAFETENSORS)) is None:
            return no_memory.NullPointer(self.storage().data_ptr())
        copies = variables.setdefault("fp8_compile_copies", {})
        if (key := (self.store, self.span, self.matrix_dtype)) not in copies:
            copies[key], self.store.was_read = self.matrix(), True
        pointer = no_memory.CopyPointer(wrapper.replay(copies[key], self.views).data_ptr())
        pointer.key = self.storage().data_ptr()
        return pointer

    def share_memory_(self) -> StoredWeight:
        self.store.held.map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.store.held.data.is_shared()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        held = self.held
        layouts, names = (str(held.layout), str(self.store.wanted)), _PARTS[: len(held.parts)]
        # Parts that become parameters must be able to require a gradient, and so be floats.
        if callers.is_export_unwrapping():
            require_exportable(held.layout)
            names = ["as_float8", "float_descales"]
        return names, (*layouts, self.matrix_dtype, self.views, held.columns)

    @callers.HiddenFromModuleApply
    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *outer: Any) -> StoredWeight:
        layout, wanted, dtype, views, columns = context
        own = Layout.parse(layout)
        if "as_float8" in inner:
            data, descales = inner["as_float8"].detach(), inner["float_descales"].detach()
            descales = descales.to(torch.uint8) if own.scheme.is_e8m0 else descales
            inner = {"fp8_bytes": data.view(torch.uint8), "descales": descales}
        held = Stored(inner["fp8_bytes"], inner["descales"], own, inner.get(_PARTS[2]), columns)
        return StoredWeight.over(Store(held, Layout.parse(wanted)), dtype, views=views)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if callers.running(callers.PEFT_COPIES) is not None:  # for an ordinary optimizer to train
            return nn.Parameter(self.dequantize(), self.requires_grad)
        if id(self.store) not in memo:  # tensors that share memory have copies that do
            memo[id(self.store)] = self.store.copied(self.store.held.copy())
        new = self.over(memo[id(self.store)], self.matrix_dtype, self.span, self.views)
        added = {name: x for name, x in vars(self).items() if name not in _OWN_ATTRIBUTES}
        vars(new).update(copy.deepcopy(added, memo))
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.views:
            plain = self.dequantize().requires_grad_(self.requires_grad)
            if isinstance(self, nn.Parameter):
                plain = nn.Parameter(plain, self.requires_grad)
            return plain.__reduce_ex__(protocol)
        self.store.was_read = True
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
        if held.outer is None:
            return rebuild, (1, fields)
        return rebuild, (FORMAT_VERSION, fields | {"outer": held.outer, "columns": held.columns})


def rebuild(version: int, fields: dict[str, Any]) -> Tensor:
    """Checkpoints name this function, so it must stay in this module."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise StateError(
            f"This FP8 weight has format version {version}, and this release reads versions "
            f"up to {FORMAT_VERSION}. Upgrade fp8_compile."
        )
    packed = fields.get("outer"), fields.get("columns")
    held = Stored(fields["data"], fields["descales"], Layout.parse(fields["layout"]), *packed)
    if [part.shape for part in held.parts] != part_shapes(held.shape, held.layout):
        raise StateError(
            f"This FP8 weight is damaged: it has {tuple(held.descales.shape)} scales for "
            f"{held.shape} values. Restore the checkpoint from another copy."
        )
    weight = StoredWeight.over(Store(held, Layout.parse(fields["wanted"])), fields["dtype"])
    if fields["is_parameter"]:
        return nn.Parameter(weight, fields["requires_grad"])
    return weight.requires_grad_(fields["requires_grad"])


torch.serialization.add_safe_globals([rebuild])
