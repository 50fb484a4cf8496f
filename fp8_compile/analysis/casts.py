"""Finding the amaxes, casts and bias gradients that read one matrix."""

from collections import defaultdict

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named, value
from fp8_compile.analysis import pointwise
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.walks import depth_first

READERS = (ops.amax, ops.cast)
BY_INDUCTOR = "fp8_by_inductor"  # marks a reader whose own kernel was timed, and lost to Inductor's
_MOST_LAYOUTS = 2  # more would spill registers


def readers_of(source: fx.Node) -> list[fx.Node]:
    """The users of `source` that the cast kernel stands in for."""
    direct = [user for user in source.users if user.target in READERS or sums_rows(user)]
    return direct + picks_beside(source)


def picks_beside(source: fx.Node) -> list[fx.Node]:
    """The nodes that pick just the elements which `source` leaves out of another matrix."""
    if family(source) is not aten.where:
        return []
    wanted = source.args[2], source.args[0]
    return [n for n in argument(source).users if n.target is ops.pick and n.args == wanted]


def passes_over(source: fx.Node) -> int:
    """How often the cast kernel reads it. A cast does not wait for an amax that it guesses."""
    casts = sum(user.target is ops.cast for user in source.users)
    amaxes = (user for user in source.users if user.target is ops.amax)
    return casts + any(user.target is ops.cast for amax in amaxes for user in amax.users)


def chosen_amax(cast: fx.Node) -> fx.Node | None:
    """The one `choose_amax` from which all of a cast's scales follow, if there is one."""
    amaxes = named(cast).amaxes
    is_alone = len(amaxes) == len(ops.layouts_of(cast)) and len(set(amaxes)) == 1
    return amaxes[0] if is_alone and amaxes[0].target is ops.choose_amax else None


def sums_rows(node: fx.Node) -> bool:
    """Whether `node` is the gradient of a bias or a gain, which a cast can add up on its way."""
    if node.target is not aten.sum.dim_IntList or node.kwargs:
        return False
    leading = list(range(value(argument(node)).dim() - 1))
    return bool(leading) and str(node.args[1]) == str(leading) and _is_only_returned(node)


def _is_only_returned(node: fx.Node) -> bool:
    """Whether only the graph's output takes `node`, so that no cast in its launch needs it."""

    def readers(each: fx.Node) -> list[fx.Node]:
        return list(pointwise.readers(each)) if each is node or family(each) is CONVERT else []

    later = (each for each in depth_first(node, readers) if each is not node)
    return all(each.op == "output" or family(each) is CONVERT for each in later)


def mergeable_casts(graph: fx.Graph, is_partitioned: bool) -> list[list[fx.Node]]:
    """The groups of casts that each could be one."""
    siblings = defaultdict(list)
    for cast in (node for node in graph.nodes if node.target is ops.cast):
        if len(ops.layouts_of(cast)) == 1 and (is_partitioned or not nodes.is_recomputed(cast)):
            is_late = not is_partitioned and nodes.is_pinned_backward(cast)
            siblings[named(cast).x, ops.groups_of(cast), is_late].append(cast)
    return [
        casts[start : start + _MOST_LAYOUTS]
        for casts in siblings.values()
        for start in range(0, len(casts) - 1, _MOST_LAYOUTS)
    ]
