"""Turn the operators that are left into what the target runs.

On a GPU they become ATen operators, for Inductor to fuse into their neighbours. Where FP8 is
emulated they are called as they are, which leaves nothing of ours to compile.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile._torch import blas
from fp8_compile._torch.nodes import value
from fp8_compile.hardware.targets import BF16, VENDOR, has_grouped_gemm
from fp8_compile.ir import gather_ops, group_ops, ops, weight_ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import groups, reference
from fp8_compile.numerics.formats import encode, widen
from fp8_compile.numerics.layouts import parse_layouts

_TRACEABLE = (
    ops.amax, ops.delayed_amax, ops.scale, ops.descale, ops.past_or_current,
    ops.advance, ops.past_amaxes, ops.record,
    gather_ops.join, gather_ops.separate, gather_ops.shard_amaxes,
    gather_ops.pack, gather_ops.unpack, weight_ops.stored_values, weight_ops.stored_operand,
    group_ops.group_amax, group_ops.align,
)  # fmt: skip
_GEMMS = (ops.scaled_mm, group_ops.scaled_grouped_mm)
_READ_A_MATRIX = (
    ops.amax,
    ops.delayed_amax,
    ops.cast,
    gather_ops.shard_amaxes,
    gather_ops.pack,
    group_ops.align,
    group_ops.group_cast,
)


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.target.native:
        _store_operands(graph)
    traces: Traces = {}
    widened: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target in _GEMMS and node.args[-1] == BF16 and plan.target.native:
            replace(node, _in_bfloat16(Builder(node, traces), widened, plan))
        elif node.target is group_ops.scaled_grouped_mm and not plan.target.native:
            node.target = group_ops.emulated_grouped_mm
    for node in list(graph.nodes):
        if body := _body(node, plan):
            replace(node, Builder(node, traces).inline(body, *node.args))
    graph.eliminate_dead_code()


def _store_operands(graph: fx.Graph) -> None:
    """Inductor may round a recomputed value differently; an amax must see what its cast sees."""
    stored: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target in _READ_A_MATRIX:
            source = argument(node)
            if source not in stored:
                stored[source] = Builder(node).call(ops.stored, source)
            node.update_arg(0, stored[source])


def _in_bfloat16(builder: Builder, widened: dict[fx.Node, fx.Node], plan: Plan) -> fx.Node:
    """The MX GEMM at the builder's anchor, on operands that are `widened` once for all GEMMs."""
    arguments: Any = builder.anchor.args
    for data, descales in zip(arguments[:2], arguments[2:4], strict=True):
        if data not in widened:
            widened[data] = builder.inline(reference.mx_as_bfloat16, data, descales)
    a, b = (widened[data] for data in arguments[:2])
    if builder.anchor.target is ops.scaled_mm:
        return builder.inline(_bfloat16_gemm, a, b, *arguments[5:7])
    ends, _, form, out_dtype = arguments[4:8]
    if has_grouped_gemm(plan.target, out_dtype, value(ends).shape[0]):
        return builder.inline(_bfloat16_grouped_gemm, a, b, ends, form)
    return builder.call(group_ops.widened_grouped_mm, a, b, ends, form, out_dtype)


def _body(node: fx.Node, plan: Plan) -> Any:
    if node.target is ops.rounded:
        return _rounded
    if not plan.target.native:
        return None
    if node.target is ops.cast:
        return _with(_traced_cast, _to_bytes(plan))
    if node.target is group_ops.group_cast:
        return _with(ops.BODIES[node.target], _to_bytes(plan))
    if node.target is group_ops.scaled_grouped_mm and node.args[-1] == VENDOR:
        return _vendor_grouped_gemm
    if node.target is ops.scaled_mm and node.args[-1] == VENDOR:
        has_blocks = any(layout.has_block_scales for layout in parse_layouts(str(node.args[4])))
        return None if has_blocks else _vendor_gemm
    return ops.BODIES[node.target] if node.target in _TRACEABLE else None


def _to_bytes(plan: Plan) -> reference.ToBytes:
    """On sm89 Triton's own conversion goes through a truncated float16."""
    return encode if plan.target.arch == "sm89" else reference.saturate


@functools.cache  # traces are kept by function
def _with(body: Any, last: Any) -> Any:
    return lambda *arguments: body(*arguments, last)


def _rounded(x: Tensor) -> Tensor:
    result: Tensor = ops.stored(widen(x).to(x.dtype))
    return result


def _traced_cast(
    x: Tensor, scales: list[Tensor], layouts: str, to_bytes: reference.ToBytes
) -> list[Tensor]:
    return [
        each
        for layout, data, *descales in reference.cast_all(
            x, scales, parse_layouts(layouts), to_bytes
        )
        for each in (ops.as_float8(data, layout.format.dtype), *descales)
    ]


def _bfloat16_gemm(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if out_dtype == torch.bfloat16:
        return torch.mm(a, b.t()) if bias is None else torch.addmm(bias, a, b.t())
    product = blas.bfloat16_linear(a, b)
    return (product if bias is None else product + bias).to(out_dtype)


def _bfloat16_grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, form: str) -> Tensor:
    return torch._grouped_mm(a, _right_of_groups(b, ends.shape[0], form), ends)


def _vendor_gemm(
    a: Tensor,
    b: Tensor,
    a_descales: Tensor,
    b_descales: Tensor,
    layouts: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    kernel: str,
) -> Tensor:
    if a_descales.dim() or b_descales.dim():  # row scales are needed on both sides or neither
        a_descales = a_descales.expand(a.shape[0], 1).contiguous()
        b_descales = b_descales.expand(b.shape[0], 1).contiguous().view(1, b.shape[0])
    else:  # given scalars, torch 2.11 reshapes their whole storage
        a_descales, b_descales = a_descales.view(1, 1), b_descales.view(1, 1)
    bias = None if bias is None else bias.contiguous()
    return torch._scaled_mm(
        a, b.t(), a_descales, b_descales, bias, out_dtype=out_dtype, use_fast_accum=fast_accum
    )


def _vendor_grouped_gemm(
    a: Tensor, b: Tensor, a_descales: Tensor, b_descales: Tensor, ends: Tensor, *how: Any
) -> Tensor:
    _, form, out_dtype, fast_accum, _ = how
    count = ends.shape[0]
    right = _right_of_groups(b, count, form)
    b_descales = b_descales.flatten() if form == groups.SUMMED else b_descales.view(count, -1)
    return torch._scaled_grouped_mm(
        a, right, a_descales.flatten(), b_descales, ends, None, None, out_dtype, fast_accum
    )


def _right_of_groups(b: Tensor, count: int, form: str) -> Tensor:
    """Our right operand as torch's grouped GEMMs take it."""
    if form == groups.SUMMED:
        return b.t()
    if form == groups.STACKED:
        return b.unflatten(0, (count, -1)).mT
    return b.unflatten(1, (count, -1)).permute(1, 2, 0)
