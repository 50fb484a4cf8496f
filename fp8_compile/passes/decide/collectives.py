"""FP8 data in collectives that the user wrote.

Not every transport takes float8, so it moves as uint8. Summing those bytes would give garbage and
no error, so a reduction is refused, also after the user has viewed the data as integers.
"""

import operator
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import collectives, nodes
from fp8_compile._torch.nodes import tree_leaves, value
from fp8_compile.errors import GraphError
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import RESHAPES, aten, family
from fp8_compile.ir.plan import Plan

# Operators whose results hold the bytes of their inputs.
_CARRYING = (
    *RESHAPES, operator.getitem, aten.view.dtype, aten.permute, aten.expand, aten.slice,
    aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.cat, aten.constant_pad_nd,
    aten.as_strided, aten.copy, aten.slice_scatter, aten.select_scatter, aten.index, aten.index_put,
    aten.gather, aten.repeat, aten.where, torch.ops.prims.rev,
)  # fmt: skip


def run(graph: fx.Graph, plan: Plan) -> None:
    holds_fp8: set[fx.Node] = set()
    for node in list(graph.nodes):
        name = collectives.name(node)
        is_fed_fp8 = any(each in holds_fp8 for each in node.all_input_nodes)
        if name in collectives.REDUCING and is_fed_fp8:
            raise GraphError(
                f"The {name} at {nodes.user_line(node)} would reduce FP8 data. Its bytes cannot be "
                "added or compared as they are, and each rank's have their own scale. Reduce in "
                "bfloat16 or float32 and cast afterwards, or all-gather the data and its scales."
            )
        if _is_fp8(node) or (is_fed_fp8 and (name or family(node) in _CARRYING)):
            holds_fp8.add(node)
    for node in list(graph.nodes):
        if collectives.name(node) in collectives.MOVING and _is_fp8(node):
            _move_as_bytes(node)


def _is_fp8(node: fx.Node) -> bool:
    tensors = [each for each in tree_leaves(value(node)) if isinstance(each, torch.Tensor)]
    return any(each.is_floating_point() and each.element_size() == 1 for each in tensors)


def _view(builder: Builder, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    # In torch 2.11 a CPU kernel cannot take an E8M0 buffer, even to copy it.
    is_e8m0 = torch.float8_e8m0fnu in (dtype, value(x).dtype)
    return builder.call(ops.copy_as if is_e8m0 else aten.view.dtype, x, dtype)


def _move_as_bytes(collective: fx.Node) -> None:
    builder = Builder(collective)
    sent = [
        _view(builder, each, torch.uint8) if _is_fp8(each) else each
        for each in collectives.inputs(collective)
    ]
    is_coalesced = not isinstance(collective.args[0], fx.Node)
    first: Any = sent if is_coalesced else sent[0]
    moved = builder.call(collective.target, first, *collective.args[1:], **collective.kwargs)
    started = builder.unpack(moved) if is_coalesced else [moved]
    # DTensor's all-to-all has no wait.
    for index, olds in (collectives.results(collective) or {0: [collective]}).items():
        for old in olds:
            late, result = Builder(old), started[index]
            if old is not collective:
                result = late.call(collectives.op("wait_tensor"), result)
            if _is_fp8(old):
                result = _view(late, result, value(old).dtype)
            old.replace_all_uses_with(result)
    collectives.erase(collective)
