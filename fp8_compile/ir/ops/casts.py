"""The operators between high precision and FP8. `numerics/casting.py` has their arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile._torch import inline_ptx, lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile._torch.nodes import named
from fp8_compile.ir.ops.registry import INLINED, READS_MATRIX, SHARED, define, first_like, no_result
from fp8_compile.kernels import formulas
from fp8_compile.numerics import casting, reference
from fp8_compile.numerics.amaxes import GUESS, AmaxSource
from fp8_compile.numerics.formats import FORMATS, widen
from fp8_compile.numerics.groups import aligned_ends as padded_ends
from fp8_compile.numerics.layouts import (
    Groups,
    Layout,
    Size,
    amax_shape,
    hadamard_dim,
    parse_layouts,
)
from fp8_compile.numerics.recipes import ROLES


def layouts_of(node: fx.Node) -> list[Layout]:
    """The layouts that a cast makes, or that a product takes."""
    return parse_layouts(named(node).layouts)


def _lower_to_bytes(values: Buffer, format: str) -> Buffer:
    if not lowering.has_triton(values):
        return lowering.call_eagerly(to_bytes, values, format)
    # One at a time, as a block of Inductor's may hold fewer than four.
    return inline_ptx.low_bytes(values, formulas.conversion_ptx(FORMATS[format], count=1))


@define(lambda values, _: torch.empty_like(values, dtype=torch.uint8), lower=_lower_to_bytes)
def to_bytes(values: Tensor, format: str) -> Tensor:
    """The FP8 bytes of float32 `values`, which Inductor's kernels get from our inline PTX."""
    return reference.saturate(values, FORMATS[format])


def with_conversion(function: Any) -> Any:
    """An `expand` that traces `function` with the `to_bytes` that suits the chip."""
    on_amd = functools.partial(function, to_bytes=reference.saturate)
    on_nvidia = functools.partial(function, to_bytes=lambda x, format: to_bytes(x, format.name))
    return lambda node, target: target.native and (on_amd if target.is_amd else on_nvidia)


def groups_of(node: fx.Node) -> tuple[fx.Node | None, Groups | None]:
    """The ends and the groups of an amax or a cast."""
    given = named(node)
    return given.ends, Groups.parse(given.text if node.target is amax else given.layouts)


def _amax_like(x: Tensor, dim: int | None, ends: Tensor | None, text: str) -> Tensor:
    shape = amax_shape(x.shape[0], x.shape[1], dim, Groups.parse(text))
    return x.new_empty(shape, dtype=torch.float32)


@define(_amax_like, INLINED | SHARED | READS_MATRIX)
def amax(x: Tensor, dim: int | None, ends: Tensor | None, text: str) -> Tensor:
    """The largest magnitudes along `dim`, or along both, for layouts of this `amax_text`."""
    return casting.amax(x, dim, ends, Groups.parse(text), hadamard_dim(text))


@define(lambda count, device: torch.empty(count, 4, dtype=torch.int32, device=device))
def draw_seeds(count: int, device: torch.device) -> Tensor:
    """From torch's generator: a row of 16 bytes for each matrix that is rounded stochastically."""
    return torch.randint(-(2**31), 2**31, (count, 4), dtype=torch.int32, device=device)


def _chosen(current: Tensor, earlier: Tensor, source: str, layout: str) -> Tensor:
    return AmaxSource.parse(source).choose(current, earlier)


@define(first_like, SHARED, expand=lambda node, target: _chosen if target.native else None)
def choose_amax(current: Tensor, earlier: Tensor, source: str, layout: str) -> Tensor:
    """The amax to scale by, as its `AmaxSource` says. The cast kernel starts from `earlier`.

    For a guess, `earlier` is only a cache. A role has its last amaxes' bits, and counts of casts
    and of misses, which are those that gave `layout` another scale.
    """
    if (given := AmaxSource.parse(source)).kind == GUESS:
        rows = earlier.data[ROLES.index(given.role)].view(3, -1)
        own = current.view(-1)[: rows.shape[1]]
        amaxes = torch.stack([rows[0].view(torch.float32), own])
        guessed, right = reference.factors(amaxes, Layout.parse(layout))
        rows.copy_(torch.stack([own.view(torch.int32), rows[1] + 1, rows[2] + (guessed != right)]))
    return given.choose(current, earlier)


def empty_results(like: Tensor, layout: Layout, rows: Size, columns: Size) -> list[Tensor]:
    """Row-major stand-ins for `layout.results`."""
    return [
        like.new_empty_strided(shape, [*shape[1:], 1][: len(shape)], dtype=dtype)
        for shape, dtype in layout.results(rows, columns)
    ]


def _cast_like(x: Tensor, amaxes: list[Tensor], layouts: str, *rest: Any) -> list[Tensor]:
    return [y for layout in parse_layouts(layouts) for y in empty_results(x, layout, *x.shape)]


def _cast(
    x: Tensor,
    amaxes: list[Tensor],
    layouts: str,
    ends: Tensor | None,
    seeds: Tensor | None = None,
    to_bytes: reference.ToBytes = reference.convert,
) -> list[Tensor]:
    wanted = parse_layouts(layouts)
    made = zip(wanted, casting.cast(x, amaxes, wanted, ends, to_bytes, seeds), strict=True)
    return [y for own, (data, *rest) in made for y in (as_float8(data, own.format.dtype), *rest)]


def _lower_cast(
    x: Buffer, amaxes: Sequence[Buffer], layouts: str, ends: Buffer, seeds: Buffer = None
) -> list[Buffer]:
    wanted = (y for layout in parse_layouts(layouts) for y in layout.results(*lowering.sizes(x)))
    results = [lowering.empty(x, dtype, shape) for shape, dtype in wanted]
    lowering.call_eagerly(cast_into, x, amaxes, layouts, ends, seeds, results)
    return results


@define(_cast_like, SHARED | READS_MATRIX, with_conversion(_cast), _lower_cast)
def cast(
    x: Tensor, amaxes: list[Tensor], layouts: str, ends: Tensor | None, seeds: Tensor | None = None
) -> list[Tensor]:
    """Each layout's data and descales. `amaxes` has an entry for each that takes one."""
    return _cast(x, amaxes, layouts, ends, seeds)


@define(no_result, writes=("results",))
def cast_into(
    x: Tensor,
    amaxes: list[Tensor],
    layouts: str,
    ends: Tensor | None,
    seeds: Tensor | None,
    results: list[Tensor],
) -> None:
    """`cast`, into buffers that the output code shows."""
    for result, computed in zip(results, _cast(x, amaxes, layouts, ends, seeds), strict=True):
        as_bytes = torch.uint8 if result.itemsize == 1 else result.dtype
        result.view(as_bytes).copy_(computed.view(as_bytes))


@define(traits=INLINED)
def arrange(
    data: Tensor,
    descales: Tensor,
    layout: str,
    outer: Tensor | None = None,
    columns: int | None = None,
) -> list[Tensor]:
    """What `cast` would give, for the fields of a `Stored` matrix or stack."""
    wanted = Layout.parse(layout)
    if outer is None or columns is None:
        data, *levels = casting.arrange(data, descales, wanted)
    else:
        data, *levels = casting.arrange_packed(data, descales, columns, wanted)
        levels.append(outer.reshape(outer.shape[:-2]))
    levels = [each.clone(memory_format=torch.contiguous_format) for each in levels]
    return [as_float8(data, wanted.format.dtype), *levels]


@define(first_like, INLINED | SHARED)
def aligned_ends(ends: Tensor, multiple: int) -> Tensor:
    """The ends of groups that are each padded to a `multiple`."""
    return padded_ends(ends, multiple)


@define(first_like)
def depend_on(x: Tensor, other: Tensor) -> Tensor:
    """`x`. The partitioner keeps `other` in the forward pass only if a result depends on it."""
    return x.clone()


@define(first_like, INLINED)
def bounded(x: Tensor, limit: Tensor) -> Tensor:
    """`x`, marked so that its cast scales by `limit`, unless its amax is higher or far lower."""
    return x.clone()


@define(traits=INLINED)
def pick(x: Tensor, is_picked: Tensor) -> Tensor:
    """In float32, the one element of each row that `is_picked` marks."""
    return torch.where(is_picked, x, 0.0).float().sum(1)


def _round_and_realize(x: Tensor) -> Tensor:
    return realize(widen(x).to(x.dtype))


@define(first_like, expand=lambda node, target: _round_and_realize)
def rounded(x: Tensor) -> Tensor:
    """`x`, which is neither recomputed for the backward pass nor seen in more than its own bits."""
    return x.clone()


@define(first_like, lower=lowering.realize)
def realize(x: Tensor) -> Tensor:
    """`x`, which Inductor must write to memory rather than recompute for each reader."""
    return x.clone()


@define(
    lambda data, dtype: data.new_empty(data.shape, dtype=dtype),
    lower=lambda data, dtype: lowering.view_as_dtype(lowering.row_major(data), dtype),
)
def as_float8(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a row-major FP8 matrix."""
    return data[None].clone(memory_format=torch.contiguous_format)[0].view(dtype)


@define(lambda x, dtype: torch.empty_like(x, dtype=dtype))
def copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, without any generated kernel seeing either."""
    return x.view(torch.uint8).clone().view(dtype)


def _dequantized_like(data: Tensor, descales: list[Tensor], layout: str) -> Tensor:
    width = data.shape[1] * Layout.parse(layout).format.per_byte
    return data.new_empty(data.shape[0], width, dtype=torch.float32)


@define(_dequantized_like)
def dequantize(data: Tensor, descales: list[Tensor], layout: str) -> Tensor:
    values = reference.dequantize(data, descales[0], Layout.parse(layout))
    return functools.reduce(Tensor.mul_, descales[1:], values)
