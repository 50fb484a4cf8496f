"""The operators of weights that are FP8 before the graph sees them: stored so, or gathered so."""

from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.casts import as_float8
from fp8_compile.ir.ops.registry import INLINED, ON_HOST, define
from fp8_compile.numerics import reference
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Delayed
from fp8_compile.numerics.stored import Stored


@define(
    "(Tensor data, Tensor descales, str layout, ScalarType dtype) -> Tensor",
    lambda data, descales, layout, dtype: data.new_empty(data.shape, dtype=dtype),
    INLINED,
)
def stored_values(data: Tensor, descales: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return Stored(data, descales, Layout.parse(layout)).values().to(dtype).contiguous()


@define("(Tensor data, Tensor descales, str layout) -> Tensor[]", traits=INLINED)
def stored_operand(data: Tensor, descales: Tensor, layout: str) -> list[Tensor]:
    """Stored bytes and descales, transposed, padded and ordered as a GEMM takes them."""
    wanted = Layout.parse(layout)
    data = as_float8(reference.orient(data, wanted), wanted.format.dtype)
    descales = descales.t() if wanted.transposed else descales
    return [data, reference.arrange_descales(descales, wanted, data.shape).clone()]


class WeightSource(Protocol):
    """Has a weight's bytes, or can get them from the other ranks."""

    def values(self) -> Tensor: ...

    def cast(self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None) -> list[Tensor]: ...


# A graph takes a key into this, so that identical blocks can share it.
SOURCES: WeakValueDictionary[int, WeightSource] = WeakValueDictionary()


@define(
    "(Tensor key, int[] shape, ScalarType dtype, Device device) -> Tensor",
    lambda key, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
    ON_HOST,
)
def gathered_values(key: Tensor, *described: Any) -> Tensor:
    return SOURCES[int(key)].values()


def _gathered_cast_like(
    key: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device, text: str, *rest: Any
) -> list[Tensor]:
    layout = Layout.parse(text)
    rows, columns = layout.shape(*shape)
    data = torch.empty(rows, columns, dtype=layout.format.dtype, device=device)
    if layout.has_block_scales:
        return [
            data,
            data.new_empty([layout.scale_count(rows, columns)], dtype=layout.descale_dtype),
        ]
    unpadded = replace(layout, multiples=(1, 1)).shape(*shape)[0]
    size = [] if layout.has_one_scale else [unpadded]
    return [data, *(data.new_empty(size, dtype=torch.float32) for _ in range(2))]


@define(
    "(Tensor key, int[] shape, ScalarType dtype, Device device, str layout, int history,"
    " int margin, str algorithm) -> Tensor[]",
    _gathered_cast_like,
    ON_HOST,
)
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
    """FP8 data; then block descales, or the amaxes that its scales came from and the current ones.

    A `history` of zero is current scaling.
    """
    delayed = Delayed(history, margin, algorithm) if history else None
    return SOURCES[int(key)].cast(Layout.parse(layout), dtype, delayed)
