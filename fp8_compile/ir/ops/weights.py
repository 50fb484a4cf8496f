"""The operators of weights that are FP8 before the graph sees them: stored so, or gathered so."""

from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.casts import as_float8, empty_results
from fp8_compile.ir.ops.registry import INLINED, ON_HOST, define
from fp8_compile.numerics import groups, reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Delayed
from fp8_compile.numerics.stored import Stored


@define(lambda data, descales, layout, dtype: data.new_empty(data.shape, dtype=dtype), INLINED)
def stored_values(data: Tensor, descales: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return Stored(data, descales, Layout.parse(layout)).values().to(dtype).contiguous()


@define(traits=INLINED)
def stored_operand(data: Tensor, descales: Tensor, layout: str) -> list[Tensor]:
    """Stored bytes and descales, transposed, padded and ordered as a GEMM takes them."""
    wanted = Layout.parse(layout)
    data = as_float8(reference.orient(data, wanted), wanted.format.dtype)
    descales = descales.t() if wanted.transposed else descales
    return [data, reference.arrange_descales(descales, wanted, data.shape).clone()]


@define(traits=INLINED)
def stored_stack(data: Tensor, descales: Tensor, layout: str, multiple: int) -> list[Tensor]:
    """The same for experts, as `group_cast` gives them. Each is padded to a `multiple` of rows."""
    wanted = Layout.parse(layout)
    data, descales = groups.arranged(data, descales, wanted, multiple)
    return [
        as_float8(data, wanted.format.dtype),
        descales.clone(memory_format=torch.contiguous_format),
    ]


class WeightSource(Protocol):
    """Has a weight's bytes, or can get them from the other ranks."""

    def values(self) -> Tensor: ...

    def cast(self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None) -> list[Tensor]: ...

    def stack(
        self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None, multiple: int
    ) -> list[Tensor]: ...


# A graph takes a key into this, so that identical blocks can share it.
SOURCES: WeakValueDictionary[int, WeightSource] = WeakValueDictionary()


@define(lambda key, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device), ON_HOST)
def gathered_values(
    key: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return SOURCES[int(key)].values()


def _gathered_cast_like(key: Tensor, shape: list[int], _: Any, device: Any, *rest: Any) -> Any:
    (text, history, *_), like = rest, key.new_empty([], dtype=torch.float32, device=device)
    layout = Layout.parse(text)
    data, *descales = empty_results(like, layout, *shape)
    lines = like.new_empty([] if layout.has_one_scale else [data.shape[0], 1])
    return [data, *(descales or [lines]), *[like] * bool(history)]


@define(_gathered_cast_like, ON_HOST)
def gathered_cast(
    key: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: str,
    history: int,
    margin: int,
    algorithm: str,
) -> list[Tensor]:
    """FP8 data and descales; and under delayed scaling, the current amax.

    A `history` of zero is current scaling.
    """
    delayed = Delayed(history, margin, algorithm) if history else None
    return SOURCES[int(key)].cast(Layout.parse(layout), dtype, delayed)


def _gathered_stack_like(key: Tensor, shape: list[int], _: Any, device: Any, *rest: Any) -> Any:
    layout = Layout.parse(rest[0])
    data = key.new_empty(shape, dtype=torch.uint8, device=device)
    descales = data.new_empty(Blocks.of(layout).grid_of(shape), dtype=layout.descale_dtype)
    current = data.new_empty(shape[0], dtype=torch.float32)
    return [*stored_stack(data, descales, *rest[:2]), *[current] * bool(rest[2])]


@define(_gathered_stack_like, ON_HOST)
def gathered_stack(
    key: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: str,
    multiple: int,
    history: int,
    margin: int,
    algorithm: str,
) -> list[Tensor]:
    """`stored_stack`, for experts that are gathered; and then as for `gathered_cast`."""
    delayed = Delayed(history, margin, algorithm) if history else None
    return SOURCES[int(key)].stack(Layout.parse(layout), dtype, delayed, multiple)
