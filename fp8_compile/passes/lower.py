"""Turn our operators into what the target runs.

Scale arithmetic becomes ATen operators, which Inductor fuses into their neighbours. So do casts
where FP8 is emulated. What is left goes to `lowerings.py`, to become a kernel or a call.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.graph import gather_ops, ops, weight_ops
from fp8_compile.graph.builder import Builder, Traces, replace
from fp8_compile.graph.gemms import argument
from fp8_compile.graph.plan import Plan
from fp8_compile.numerics.layouts import parse_layouts
from fp8_compile.targets import VENDOR

_ARITHMETIC = (
    ops.amax,
    ops.scale,
    ops.descale,
    ops.advance,
    ops.past_amaxes,
    ops.record,
    gather_ops.join,
    gather_ops.separate,
    gather_ops.past_or_current,
)
# Called rather than compiled where FP8 is emulated: not every device has FP8 types in kernels.
_BYTE_WORK = (
    gather_ops.shard_amaxes, gather_ops.pack, gather_ops.unpack,
    weight_ops.stored_values, weight_ops.stored_operand,
)  # fmt: skip
_READ_A_MATRIX = (ops.amax, ops.delayed_amax, ops.cast, gather_ops.shard_amaxes, gather_ops.pack)


def run(graph: fx.Graph, plan: Plan) -> None:
    _store_operands(graph)
    traces: Traces = {}
    for node in list(graph.nodes):
        if node.target is ops.cast and not plan.target.native and _has_blocks(node.args[2]):
            # Traced, it would specialise on the number of blocks, and Inductor's CPU loop
            # splitting fails on blocks that run both ways.
            node.target = ops.eager_cast
        elif body := _body(node, plan):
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


def _has_blocks(layouts: object) -> bool:
    return any(layout.has_block_scales for layout in parse_layouts(str(layouts)))


def _body(node: fx.Node, plan: Plan) -> Any:
    if node.target in _ARITHMETIC or (node.target in _BYTE_WORK and plan.target.native):
        return ops.BODIES[node.target]
    if node.target in (ops.cast, ops.delayed_amax) and not plan.target.native:
        return ops.BODIES[node.target]
    if node.target is ops.scaled_mm and node.args[-1] == VENDOR:
        return None if _has_blocks(node.args[4]) else _vendor_gemm
    return None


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
    bias = None if bias is None else bias.contiguous()
    return torch._scaled_mm(
        a, b.t(), a_descales, b_descales, bias, out_dtype=out_dtype, use_fast_accum=fast_accum
    )
