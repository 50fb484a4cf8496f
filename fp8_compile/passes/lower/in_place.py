"""Update delayed scaling's state in place, many layers at a time.

h, p, past = advance(history, pending, ...)      ->      past, ... = advance_all([history, ...])
copy_(history, h);  copy_(pending, p)
"""

from torch import fx

from fp8_compile._torch.nodes import named
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, replace
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.recipes import ROLES

_MOST_LAYERS = 8  # the kernels have code for each
_PAST = 2  # among the results of `advance`


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.target.native and not plan.templates:
        return
    for op, fold in ((ops.advance, _advance), (ops.record, _record)):
        found = [node for node in graph.nodes if node.target is op and _is_written_back(node)]
        for start in range(0, len(found), _MOST_LAYERS):
            fold(found[start : start + _MOST_LAYERS])


def _is_written_back(node: fx.Node) -> bool:
    """Whether nothing else reads the new state, as a tied weight's second window does."""
    states = [node] if node.target is ops.record else [x for x in node.users if x.args[1] != _PAST]
    users = [user for state in states for user in state.users]
    are_writes = all(user.target is aten.copy_.default and not user.users for user in users)
    return are_writes and len(users) == (1 if node.target is ops.record else 2)


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def _advance(advances: list[fx.Node]) -> None:
    builder = Builder(advances[0])
    histories, pendings, flags, windows = zip(*(node.args for node in advances), strict=True)
    node = builder.call(ops.advance_all, [*histories], [*pendings], flags[0], [*windows])
    for past, advance in zip(builder.unpack(node), advances, strict=True):
        for read in [user for user in advance.users if user.args[1] == _PAST]:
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
