"""Move a mixture's routed tokens without writing a copy of them, and without atomics.

With `order` from a sort, `inverse` its inverse, and `k` experts for each token:

    empty.index_put(order, rows)        ->   rows[inverse]
    base.index_add(order // k, rows)    ->   base + rows[inverse].view(-1, k, width).sum(1)
    tokens[order // k]                  ->   empty.index_put(inverse.view(-1, k), tokens[:, None])

Inductor must write a scatter's result, but runs a gather inside whatever reads it: the weighted
sum, or the routing weights' gradient. The last rewrite is only for rows that are written anyway,
for a GEMM in high precision. It reads each token once, where the gather reads it `k` times.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import permutations, pointwise, uses
from fp8_compile.analysis.permutations import Gather, Routing, Scatter
from fp8_compile.ir import gemms
from fp8_compile.ir.builder import Builder, Traces, erase_unused
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import SLOWER, Plan
from fp8_compile.ir.sites import GemmNode, all_gemms, selected


def run(graph: fx.Graph, plan: Plan) -> None:
    if not any(map(_is_considered_expert, all_gemms(graph))):
        return
    rewriter, converted = _Rewriter(), {gemm.node for gemm in selected(graph)}
    recorded = {gemm.node for gemm in all_gemms(graph)}  # the report refers to these

    def candidates() -> Iterator[fx.Node]:
        return (node for node in graph.nodes if _holds_dense_floats(node) and node not in recorded)

    for node in candidates():
        if scatter := permutations.find_scatter(node):
            rewriter.gather_instead(node, scatter)
    for node in candidates():
        if not (gather := permutations.find_gather(node)):
            continue
        if _scatter_is_faster(node, gather, converted):
            rewriter.scatter_instead(node, gather)
        elif node.target is aten.gather.default:  # the cast kernel knows only the other spelling
            rewriter.replace(node, _pick, gather.table, gather.indices)


class _Rewriter:
    def __init__(self) -> None:
        self.traces: Traces = {}
        self.inverses: dict[fx.Node, fx.Node] = {}

    def gather_instead(self, node: fx.Node, scatter: Scatter) -> None:
        base, rows, routing, adds = scatter
        if routing.copies == 1 and (not adds or _is_zero(base)):
            result = self.replace(node, _pick, rows, self._inverse(routing.order))
            _gather_again_in_backward(result, rows)
        elif _is_zero(base):
            self.replace(node, _sum_copies, rows, self._places(node, routing))
        else:
            self.replace(node, _add_copies, base, rows, self._places(node, routing))

    def scatter_instead(self, node: fx.Node, gather: Gather) -> None:
        self.replace(node, _spread, gather.table, self._places(node, gather.routing))

    def replace(self, node: fx.Node, function: Callable[..., Tensor], *args: fx.Node) -> fx.Node:
        result: fx.Node = Builder(node, self.traces).inline(function, *args)
        node.replace_all_uses_with(result)
        erase_unused([node])
        return result

    def _inverse(self, order: fx.Node) -> fx.Node:
        if order not in self.inverses:
            builder = Builder(order.next, self.traces, like=order)
            self.inverses[order] = permutations.inverted_by(order) or builder.inline(_invert, order)
        return self.inverses[order]

    def _places(self, before: fx.Node, routing: Routing) -> fx.Node:
        """A row for each token, which says where its copies are among the sorted rows."""
        inverse = self._inverse(routing.order)
        return Builder(before).call(aten.view.default, inverse, [-1, routing.copies])


def _is_considered_expert(gemm: GemmNode) -> bool:
    """Whether it is converted, or would be if that gained."""
    is_slower = (gemm.decision.reason or "").startswith(SLOWER)
    return gemm.decision.is_grouped and (gemm.is_selected or is_slower)


def _holds_dense_floats(node: fx.Node) -> bool:
    """Later views were traced for its strides, and every replacement is contiguous."""
    tensor = value(node)
    is_float = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1
    return is_float and bool(node.users) and nodes.is_contiguous(tensor)


def _is_zero(node: fx.Node) -> bool:
    fill = node.args[1] if node.target is aten.full.default else None
    return isinstance(fill, int | float) and fill == 0


def _scatter_is_faster(node: fx.Node, gather: Gather, converted: set[fx.Node]) -> bool:
    """Whether its result is written in any case, and is made from fewer rows than it has."""
    if torch.are_deterministic_algorithms_enabled():  # Inductor then leaves scatters to ATen
        return False
    readers, table = list(pointwise.readers(node)), pointwise.base_of(gather.table)
    is_written = any(gemms.family(each) in gemms.GROUPED for each in readers)
    is_broadcast = pointwise.is_pointwise(table) and not pointwise.full_inputs(table)
    is_repeated = gather.routing.copies != 1 or is_broadcast
    return is_written and is_repeated and converted.isdisjoint(readers)


def _gather_again_in_backward(gathered: fx.Node, rows: fx.Node) -> None:
    """Have the GEMM's result saved, rather than a copy of it with a bias or a mask applied."""
    is_saved = not nodes.is_backward(gathered) and not nodes.is_checkpointed(gathered)
    if not (is_saved and any(map(nodes.is_backward, pointwise.readers(gathered)))):
        return
    steps, sources = pointwise.region(rows)
    biases = [x for x in sources if uses.picks_rows(x) and gemms.argument(x).op == "placeholder"]
    if steps and len(sources) - len(biases) == 1:
        for node in (*biases, *steps):
            if not nodes.is_checkpointed(node):
                nodes.recompute(node)


def _invert(order: Tensor) -> Tensor:
    positions = torch.arange(order.shape[0], device=order.device)
    return order.new_empty(order.shape).index_put((order,), positions)


def _pick(table: Tensor, indices: Tensor) -> Tensor:
    return table[indices].contiguous()


def _sum_copies(rows: Tensor, places: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    # By a vector: the cast kernel takes any other gather's result to be in memory already.
    return _pick(rows, places.flatten()).unflatten(0, places.shape).sum(1, dtype=dtype)


def _add_copies(base: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)  # so that it is rounded once
    return (base + _sum_copies(rows, places, wide)).to(base.dtype).contiguous()


def _spread(table: Tensor, places: Tensor) -> Tensor:
    rows = table.new_empty((places.numel(), *table.shape[1:]))
    return rows.index_put((places,), table.unsqueeze(1))
