"""The operators of weights that are FP8 before the graph sees them: stored so, or gathered so."""

from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.casts import arrange
from fp8_compile.ir.ops.registry import INLINED, ON_HOST, define
from fp8_compile.numerics.amaxes import AmaxSource
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Delayed
from fp8_compile.numerics.stored import Stored


def _values_like(data: Tensor, descales: Tensor, layout: str, dtype: Any, *packed: Any) -> Tensor:
    return data.new_empty(Stored(data, descales, Layout.parse(layout), *packed).shape, dtype=dtype)


@define(_values_like, INLINED)
def stored_values(
    data: Tensor,
    descales: Tensor,
    layout: str,
    dtype: torch.dtype,
    outer: Tensor | None = None,
    columns: int | None = None,
) -> Tensor:
    held = Stored(data, descales, Layout.parse(layout), outer, columns)
    return held.values().to(dtype).contiguous()


class WeightSource(Protocol):
    """Has a weight's bytes, or can get them from the other ranks."""

    def values(self) -> Tensor: ...

    def operand(
        self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None
    ) -> list[Tensor]: ...


# A graph takes a key into this, so that identical blocks can share it.
SOURCES: WeakValueDictionary[int, WeightSource] = WeakValueDictionary()


@define(lambda key, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device), ON_HOST)
def gathered_values(
    key: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return SOURCES[int(key)].values()


def _gathered_like(
    key: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: str,
    source: str,
) -> list[Tensor]:
    held = Stored.zeros(shape, Layout.parse(layout).canonical(), device)
    results = arrange(held.data, held.descales, layout, held.outer, held.columns)
    current = held.data.new_empty(shape[:-2], dtype=torch.float32)
    return [*results, *[current] * bool(AmaxSource.parse(source).delayed)]


@define(_gathered_like, ON_HOST)
def gathered(
    key: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: str,
    source: str,
) -> list[Tensor]:
    """`cast`, of a weight that FSDP2 gathers; and then, if it has a history, its current amax."""
    delayed = AmaxSource.parse(source).delayed
    return SOURCES[int(key)].operand(Layout.parse(layout), dtype, delayed)
