"""Take the amaxes of routed tokens before they are routed.

    amax(x[ids], rows)        ->    amax(x, rows)[ids]
    amax(x[ids], groups)      ->    amax(amax(x, rows)[ids], groups)

Each token is then read once, and not once for each of its experts.
"""

from torch import fx

from fp8_compile._torch.nodes import named
from fp8_compile.analysis import pointwise, uses
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import hadamard_dim

_LEAST_SAVED = 2**24  # bytes, which take about as long as the two launches that this adds


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.target.native:
        return
    for routed in dict.fromkeys(
        map(argument, graph.find_nodes(op="call_function", target=ops.amax))
    ):
        amaxes = [node for node in graph.nodes if node.target is ops.amax and node in routed.users]
        if not (_gains(routed) and all(map(_follows_from_rows, amaxes))):
            continue
        builder = Builder(amaxes[0])
        by_token = builder.call(ops.amax, argument(routed), 1, None, "")
        by_row = builder.call(aten.index.Tensor, by_token, routed.args[1])
        column = builder.call(aten.unsqueeze.default, by_row, 1)
        for amax in amaxes:
            if named(amax).dim == 1:
                replace(amax, by_row)
            else:
                amax.update_arg(0, column)


def _gains(routed: fx.Node) -> bool:
    if not uses.picks_rows(routed):
        return False
    return pointwise.bytes_of(routed) - pointwise.bytes_of(argument(routed)) >= _LEAST_SAVED


def _follows_from_rows(amax: fx.Node) -> bool:
    """And whether it needs a pass: one that checks a guess is taken by the cast."""
    given = named(amax)
    is_of_whole_rows = given.dim != 0 and hadamard_dim(given.text) is None
    return is_of_whole_rows and all(x.target is not ops.choose_amax for x in amax.users)
