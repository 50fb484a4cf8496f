"""Update delayed scaling's state in place, many layers at a time.

h, p = advance(history, pending);  past = past_amaxes(h)       ->   past, ... = advance_all(...)
copy_(history, h);  copy_(pending, p)
"""

from typing import Any

from torch import fx

from fp8_compile._torch.nodes import named
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, replace
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.history import window
from fp8_compile.numerics.recipes import ROLES

_MOST_LAYERS = 8  # the kernels have code for each


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.target.native and not plan.templates:
        return
    for op, fold in ((ops.advance, _advance), (ops.record, _record)):
        found = [node for node in graph.nodes if node.target is op and _is_written_back(node)]
        for start in range(0, len(found), _MOST_LAYERS):
            fold(found[start : start + _MOST_LAYERS])


def _results(node: fx.Node) -> list[fx.Node]:
    return [node] if node.target is ops.record else list(node.users)


def _uses(node: fx.Node, target: Any) -> list[fx.Node]:
    return [user for result in _results(node) for user in result.users if user.target is target]


def _is_written_back(node: fx.Node) -> bool:
    """Whether only its write-back and one `past_amaxes` use it. Tied weights can have two."""
    writes, reads = _uses(node, aten.copy_.default), _uses(node, ops.past_amaxes)
    is_all = sum(len(result.users) for result in _results(node)) == len(writes) + len(reads)
    counts = (1, 0) if node.target is ops.record else (2, 1)
    return is_all and (len(writes), len(reads)) == counts and not any(w.users for w in writes)


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def _advance(advances: list[fx.Node]) -> None:
    builder = Builder(advances[0])
    reads = [_uses(node, ops.past_amaxes)[0] for node in advances]
    windows = [window(read.length, read.algorithm) for read in map(named, reads)]
    histories, pendings, flags = map(list, zip(*(node.args for node in advances), strict=True))
    node = builder.call(ops.advance_all, histories, pendings, flags[0], windows)
    for read, past, advance in zip(reads, builder.unpack(node), advances, strict=True):
        replace(read, past)
        _erase(advance)


def _record(records: list[fx.Node]) -> None:
    amaxes = [amax for node in records for amax in named(node).amaxes]
    slots = [i * len(ROLES) + row for i, node in enumerate(records) for row in named(node).rows]
    pendings = [named(node).pending for node in records]
    Builder(records[0].graph.output_node(), like=records[0]).call(
        ops.record_all, pendings, amaxes, slots
    )
    for node in records:
        _erase(node)
