"""Refusing the ways into a tensor's memory, for a wrapper subclass, which has none.

torch leaves such a tensor a null pointer, and much of its own code follows that unchecked.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from fp8_compile.errors import NoMemoryError

_MESSAGE = (
    "This needs the memory behind a tensor's values, and a weight that is held in FP8 has none. "
    "Pass weight.dequantize(), or fp8_compile.dequantize_state_dict(model.state_dict())."
)


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NoMemoryError(_MESSAGE)


def seal(wrapper: Tensor) -> None:
    """Have torch raise our message wherever it would take the pointer of `wrapper`.

    That covers its storage, DLPack, and a plain tensor that has been given it as `data`.
    """
    if not wrapper.is_meta:
        storage = torch._C.TensorBase.untyped_storage(wrapper)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _MESSAGE)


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


class CopyPointer(int):
    """The address of a copy of a weight's values, which also equals that of its bytes.

    safetensors compares a tensor's pointer with its storage's.
    """

    key: int

    def __eq__(self, other: object) -> bool:
        if isinstance(other, CopyPointer):
            return (int(self), self.key) == (int(other), other.key)
        return other in (int(self), self.key)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)
