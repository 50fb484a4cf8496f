"""Refusing the ways into a tensor's memory, for a wrapper subclass, which has none.

torch leaves such a tensor a null pointer, and much of its own code follows that unchecked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import dlpack

from fp8_compile.errors import NoMemoryError

_MESSAGE = (
    "This needs the memory behind a tensor's values, and a weight that is held in FP8 has none. "
    "Pass weight.dequantize(), or fp8_compile.dequantize_state_dict(model.state_dict())."
)
_STORAGE_METHODS = (
    "data_ptr", "byteswap", "clone", "copy_", "fill_", "pin_memory", "resize_", "share_memory_",
    "tolist",
)  # fmt: skip


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NoMemoryError(_MESSAGE)


def seal(wrapper: Tensor) -> None:
    """Have C++ code raise, with our message, where it would take the pointer of `wrapper`."""
    if not wrapper.is_meta:
        storage = torch._C.TensorBase.untyped_storage(wrapper)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _MESSAGE)


def refusing(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """`storage`, changed so that its methods refuse to touch its contents."""
    if storage.device.type != "meta":
        vars(storage).update(dict.fromkeys(_STORAGE_METHODS, refuse))
    return storage


def refuse_in_to_dlpack(kind: type[Tensor]) -> None:
    """Wrap `to_dlpack`, which unlike `__dlpack__` asks nothing of a subclass."""
    theirs: Callable[..., Any] = dlpack.to_dlpack

    @functools.wraps(theirs)
    def to_dlpack(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, kind) for each in (*args, *kwargs.values())):
            refuse()
        return theirs(*args, **kwargs)

    for module in (torch, dlpack):
        vars(module)["to_dlpack"] = to_dlpack


@functools.total_ordering
class NullPointer:
    """What `data_ptr` gives: zero to compare and to compute with, but no `int` to follow.

    Libraries take weights with equal pointers to be tied, so a `key` tells them apart.
    """

    def __init__(self, key: int = 0, offset: int = 0) -> None:
        self.key, self.offset = key, offset

    def __eq__(self, other: object) -> bool:
        if isinstance(other, NullPointer):
            return (self.key, self.offset) == (other.key, other.offset)
        return other in (self.offset, self.key + self.offset)

    def __hash__(self) -> int:
        return hash(self.key + self.offset)

    def __lt__(self, other: NullPointer | int) -> bool:
        return self.offset < (other.offset if isinstance(other, NullPointer) else other)

    def __add__(self, offset: int) -> NullPointer:
        return NullPointer(self.key, self.offset + offset)

    def __mod__(self, alignment: int) -> int:
        return self.offset % alignment

    def __bool__(self) -> bool:
        return bool(self.offset)

    def __repr__(self) -> str:
        return "<no address: the weight is held in FP8>"

    __radd__ = __add__
    __index__ = refuse
    _as_parameter_ = property(refuse)  # what ctypes asks for
