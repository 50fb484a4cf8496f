"""A parameter that is stored as FP8 bytes, and reads as a float32 or 16-bit matrix or stack."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import conversions, exporting, fsdp, no_memory, wrapper
from fp8_compile._torch.wrapper import NOT_HANDLED, LazyMatrix, View, aten
from fp8_compile.deployment import gemms as deploy
from fp8_compile.errors import Fp8Error, StateError
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage import updates
from fp8_compile.storage.store import Rows, Store

FORMAT_VERSION = 1
_OWN_ATTRIBUTES = ("store", "span", "rows", "views", "matrix_dtype")
_ONE_BY_ONE = {aten._foreach_copy_: aten.copy_.default, aten._foreach_zero_: aten.zero_.default}


class _Pointer(int):
    """The address of a copy of a weight's values, which also equals that of its bytes.

    safetensors compares a tensor's pointer with its storage's.
    """

    key: int

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Pointer):
            return (int(self), self.key) == (int(other), other.key)
        return other in (int(self), self.key)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)


class StoredWeight(LazyMatrix):
    """Some rows of a `Store`. Shards and checkpoint pieces are cut by rows, and stay FP8."""

    store: Store
    span: tuple[int, int]
    rows: Store | Rows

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
        weight = StoredWeight.wrap((stop - start, *data.shape[1:]), dtype, data.device, views)
        weight.store, weight.span = store, (start, stop)
        weight.rows = (
            store if stop - start == len(data) and not views else Rows(store, weight.span, views)
        )
        return weight

    @property
    def held(self) -> Stored:
        return self.rows.held

    @property
    def fp8_bytes(self) -> Tensor:
        return self.held.data

    @property
    def descales(self) -> Tensor:
        return self.held.descales

    @property
    def as_float8(self) -> Tensor:
        return self.held.data.view(self.held.layout.format.dtype)

    @property
    def float_descales(self) -> Tensor:
        return self.descales if self.descales.is_floating_point() else self.descales.half()

    def matrix_from(self, *parts: Any) -> Tensor:
        if torch.compiler.is_exporting():  # as ATen operators, which need nothing of ours
            values = Stored(parts[0], parts[1], self.held.layout).values()
            return values.to(self.matrix_dtype).contiguous()
        return ops.stored_values(*parts, str(self.held.layout), self.matrix_dtype)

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
            new = self._holding(new)
        conversions.assign_data(self, new)
        vars(self).update({name: vars(new)[name] for name in _OWN_ATTRIBUTES})

    @torch.no_grad()
    def _holding(self, values: Any) -> StoredWeight:
        is_local = isinstance(values, Tensor) and not fsdp.is_distributed(values)
        is_float = is_local and values.dtype in (*CONVERTIBLE, torch.float64)
        if not (is_float and (values.dim() in (2, 3) or not values.numel())):
            raise Fp8Error(
                "The data of a weight that is stored in FP8 must be a matrix of 16 or more bits, "
                "or a stack of them, and not a DTensor. For anything else, give the module a new "
                "nn.Parameter."
            )
        values, wanted = values.detach(), self.store.wanted
        if values.dim() not in (2, 3):  # an offloader's placeholder
            empty = Store(Stored.zeros((0, 1), wanted, values.device), wanted)
            return self.over(empty, values.dtype, views=(("view", "default", (values.shape,)),))
        if self.views or self.is_meta or values.is_meta or values.shape != self.shape:
            zeros = Stored.zeros(values.shape, wanted, values.device)
            store = Store(zeros, wanted)
        else:
            was_read, store = self.store.was_read, self.store.copied(self.held.copy(values.device))
            store.was_read, store.is_trained = was_read, self.store.is_trained
        new = self.over(store, values.dtype)
        try:
            new.copy_(values)
        finally:
            self.store.lost_updates = store.lost_updates
        return new

    def storage(self) -> Any:
        """That of its bytes, by which Hugging Face's libraries tell tied weights."""
        return self.store.held.data.untyped_storage()

    def data_ptr(self) -> Any:
        """Null, but for safetensors, which is shown the values for as long as it is writing."""
        if self.is_meta:
            return 0
        if (variables := conversions.running_safetensors()) is None:
            return no_memory.NullPointer(self.storage().data_ptr())
        copies = variables.setdefault("fp8_compile_copies", {})
        if (key := (self.store, self.span, self.matrix_dtype)) not in copies:
            copies[key], self.store.was_read = self.matrix(), True
        pointer = _Pointer(wrapper.replay(copies[key], self.views).data_ptr())
        pointer.key = self.storage().data_ptr()
        return pointer

    def share_memory_(self) -> StoredWeight:
        self.store.held.data.share_memory_()
        self.store.held.descales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.store.held.data.is_shared()

    @classmethod
    def handle(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        written = [x for x in wrapper.written_by(op, args, kwargs) if isinstance(x, cls)]
        if written and op.overloadpacket in _ONE_BY_ONE:
            for arguments in zip(*args[:2], strict=True):
                _ONE_BY_ONE[op.overloadpacket](*arguments)
            return None
        for x in wrapper.tree_leaves(_read_by(op, args)):
            if isinstance(x, cls):
                x.store.was_read = True
        if written:
            return _write(op, args, kwargs, written)
        is_exported = torch.compiler.is_exporting()
        if is_exported and (result := deploy.exported(op, args, kwargs)) is not NOT_HANDLED:
            return result
        x = args[0]
        is_autocast = op is aten._to_copy.default and kwargs.keys() == {"dtype"}
        is_autocast = is_autocast and all(overload != "dtype" for _, overload, _ in x.views)
        if is_exported and is_autocast and kwargs["dtype"] in CONVERTIBLE:
            return cls.over(x.store, kwargs["dtype"], x.span, x.views)
        # `dcp.async_save` makes one so, and gives it copies of the attributes.
        if op is aten.new_empty.default and _is_twin(x, args[1], kwargs):
            zeros = Stored.zeros(x.fp8_bytes.shape, x.store.wanted, kwargs["device"])
            return cls.over(Store(zeros, x.store.wanted), x.matrix_dtype, views=x.views)
        if not isinstance(x, cls) or x.views or wrapper.is_traced(x.store.held.data):
            return NOT_HANDLED
        if op is aten.is_pinned.default:
            return x.store.held.data.is_pinned()
        if (span := _rows_taken(op, *args)) is not None:
            return cls.over(x.store, x.dtype, (x.span[0] + span[0], x.span[0] + span[1]))
        dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
        if dtype not in (*CONVERTIBLE, x.dtype):
            return NOT_HANDLED
        wanted = x.store.wanted
        if op is aten.clone.default:
            return cls.over(x.store.copied(x.held.copy()), dtype)
        if op in (aten._to_copy.default, aten._pin_memory.default):
            # Any rows after the first ones may be FSDP2's padding, which it goes on to send.
            held, span = (x.held, None) if x.span[0] else (x.store.held, x.span)
            if op is aten._pin_memory.default:
                held = Stored(held.data.pin_memory(), held.descales.pin_memory(), held.layout)
                return cls.over(x.store.copied(held), dtype, span)
            return cls.over(x.store.copied(held.copy(device)), dtype, span)
        # `to_empty` makes the first, and FSDP2 pads with the second. Scratch space names no device.
        shape = x.shape if op is aten.empty_like.default and kwargs.get("device") else None
        if op is aten.new_zeros.default and tuple(args[1][1:]) == x.shape[1:]:
            shape = args[1]
        if shape is not None:
            return cls.over(Store(Stored.zeros(shape, wanted, device), wanted), dtype)
        return NOT_HANDLED

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        layouts = str(self.held.layout), str(self.store.wanted)
        # Parts that become parameters must be able to require a gradient, and so be floats.
        parts = ["as_float8", "float_descales"] if exporting.is_unwrapping() else None
        return parts or ["fp8_bytes", "descales"], (*layouts, self.matrix_dtype, self.views)

    @conversions.HiddenFromModuleApply
    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *outer: Any) -> StoredWeight:
        layout, wanted, dtype, views = context
        own = Layout.parse(layout)
        if "as_float8" in inner:
            data, descales = inner["as_float8"].detach(), inner["float_descales"].detach()
            descales = descales.to(torch.uint8) if own.scheme.is_e8m0 else descales
            inner = {"fp8_bytes": data.view(torch.uint8), "descales": descales}
        held = Stored(inner["fp8_bytes"], inner["descales"], own)
        return StoredWeight.over(Store(held, Layout.parse(wanted)), dtype, views=views)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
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
    if held.descales.shape != Blocks.of(held.layout).grid_of(held.data.shape):
        raise StateError(
            f"This FP8 weight is damaged: it has {tuple(held.descales.shape)} scales for "
            f"{tuple(held.data.shape)} values. Restore the checkpoint from another copy."
        )
    weight = StoredWeight.over(Store(held, Layout.parse(fields["wanted"])), fields["dtype"])
    if fields["is_parameter"]:
        return nn.Parameter(weight, fields["requires_grad"])
    return weight.requires_grad_(fields["requires_grad"])


torch.serialization.add_safe_globals([rebuild])


def _read_by(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments that a weight's next values could follow from, unlike a layer's output."""
    if op.is_view or torch.compiler.is_exporting():
        return ()
    if op.overloadpacket in (*gemms.PLAIN, *gemms.WITH_ADDEND):
        left, right = args[-2:]
        is_rotated = left.shape[-2] == left.shape[-1] and not getattr(right, "views", ())
        return args if is_rotated and op.overloadpacket in gemms.PLAIN else args[:-1]
    if op.overloadpacket is aten._grouped_mm:
        return args[:1]
    # `copy_` and its like take their target first, and do not read it.
    return args[1:] if op.overloadpacket in (aten.copy_, aten.fill_, aten.zero_) else args


def _is_twin(x: StoredWeight, shape: Sequence[int], kwargs: dict[str, Any]) -> bool:
    is_alike = tuple(shape) == x.shape and kwargs.get("dtype") in (None, x.dtype)
    return is_alike and bool(kwargs.get("device")) and conversions.is_staging_checkpoint()


def _rows_taken(op: Any, x: Tensor, *arguments: Any) -> tuple[int, int] | None:
    if op is aten.as_strided.default:
        shape, strides, *offset = arguments
        is_leading = tuple(shape[1:]) == x.shape[1:] and tuple(strides) == x.stride()
        return (0, shape[0]) if is_leading and not any(offset) else None
    if op is aten.view.default:  # as a DTensor's `to_local` takes one
        return (0, len(x)) if tuple(arguments[0]) == x.shape else None
    if op is not aten.slice.Tensor:
        return None
    defaults: list[Any] = [0, None, None, 1]
    dim, start, stop, step = [*arguments, *defaults[len(arguments) :]]
    taken = range(x.shape[dim])[start:stop:step]
    if dim % x.dim():
        return (0, len(x)) if len(taken) == x.shape[dim] else None
    return (taken.start, taken.start + len(taken)) if step == 1 else None


def _write(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[StoredWeight]
) -> Any:
    first = written[0]
    if wrapper.is_traced(first.store.held.data):
        raise conversions.graph_break(op)
    is_initializing = conversions.running_initializer() is not None
    updates.require_supported(op, is_initializing)
    source = args[1] if op is aten.copy_.default else None
    is_whole = isinstance(source, StoredWeight) and source.shape == first.shape and not source.views
    if is_whole and not first.views:
        first.store.write(*first.span, args[1].held)
        first.store.lost_updates = args[1].store.lost_updates
        return first
    if wrapper.writes_to_out(op) and len({x.store for x in written}) < len(written):
        raise Fp8Error(
            f"{op} would write to two parts of a weight that is stored in FP8 at once. Write to "
            "plain tensors, and copy_ each one in."
        )
    matrices = {id(x): x.matrix() for x in written}

    def values(x: LazyMatrix) -> Tensor:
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
        if is_initializing:
            x.store.write(*x.span, new)
            x.store.lost_updates = 0
            x.store.keep_draft(x.span, new)
            continue
        updates.require_intact(op, old)
        updates.require_large_enough(op, *(wrapper.replay(each, x.views) for each in (old, new)))
        rounded = x.store.rounded(x.held, old, new, x.span[0])
        x.store.lost_updates = x.store.lost_updates_after(x.held, new, rounded)
        x.store.write(*x.span, rounded)
    return first if isinstance(result, Tensor) else result
