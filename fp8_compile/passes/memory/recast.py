"""Choose which FP8 copies the backward pass casts again, in place of having them saved for it.

A copy can be cast again if its value follows, pointwise, from what the backward pass has anyway.
"balanced" picks the cheapest until no more is saved than without FP8; the others pick them all.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import size_hint, value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.values import Values
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.held import find_held
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import GemmNode, selected


@dataclass
class SavedCopy:
    readers: list[GemmNode]
    is_weight: bool
    size: int  # in bytes, with its scales
    recomputed: list[fx.Node]
    cost: float  # bytes read for each one that is not saved


def run(graph: fx.Graph, plan: Plan) -> None:
    values, converted = Values(), selected(graph)
    uses: dict[tuple[fx.Node, str], list[GemmNode]] = defaultdict(list)
    for gemm in converted:
        for role in gemm.site.roles:
            source = values.canonical(gemms.strip_transposes(gemm.factor(role))[0])
            # Gradients, which are never saved, are backward nodes.
            is_saved = not (nodes.is_backward(source) or nodes.is_recomputed(source))
            if is_saved and gemm.site.output is not None and gemm.casts[role]:
                uses[source, role].append(gemm)
    excess, copies = 0, []
    is_saved_anyway = SavedForBackward(plan, {gemm.node for gemm in converted})
    for (source, role), readers in uses.items():
        decision = readers[0].decision
        if role == "weight" and (decision.recasts or decision.is_grouped or find_held(source)):
            continue
        size = _size(source, readers[0], role)
        excess += size - (0 if is_saved_anyway(source) else pointwise.bytes_of(source))
        if (chain := is_saved_anyway.chain(source)) is not None:
            read = sum(map(pointwise.bytes_of, pointwise.region(source)[1]))
            cost = round(read / max(size, 1))
            copies.append(SavedCopy(readers, role == "weight", size, chain, cost))
    for kept in graph.find_nodes(op="call_function", target=ops.rounded):
        # Inductor alone would not save a residual sum that it can add up again.
        if is_saved_anyway(kept) and is_saved_anyway.chain(gemms.argument(kept)) is not None:
            excess += 0 if nodes.is_recomputed(kept) else pointwise.bytes_of(kept)
    for copy in _enough(copies, excess) if plan.memory == "balanced" else copies:
        for gemm in copy.readers:
            gemm.decide(recasts=True)
        for node in copy.recomputed:
            nodes.recompute(node)


def _size(source: fx.Node, gemm: GemmNode, role: str) -> int:
    cast = gemm.casts[role]
    assert cast
    *leading, columns = map(size_hint, value(source).shape)
    rows = math.prod(leading)
    across, along = cast.scheme.across, cast.scheme.along
    scales = (
        (max(rows, columns) if across else 1)
        if not along
        else rows * columns // along // (across or 1)
    )
    # A scale that is not found by the cast itself may be saved with two amaxes.
    return rows * columns * cast.bits // 8 + scales * (cast.scheme.dtype.itemsize if along else 12)


def _enough(copies: list[SavedCopy], excess: int) -> list[SavedCopy]:
    """The cheapest in turn, and to finish whichever one is just large enough."""
    ordered = sorted(copies, key=lambda copy: (copy.cost, copy.is_weight, -copy.size))
    choices = [ordered]
    for count in range(len(ordered)):
        if excess <= 0:
            choices.append(ordered[:count])
            break
        if covering := [copy for copy in ordered[count:] if copy.size >= excess]:
            choices.append([*ordered[:count], min(covering, key=lambda c: c.cost * c.size)])
        excess -= ordered[count].size
    return min(choices, key=lambda choice: sum(copy.cost * copy.size for copy in choice))


class SavedForBackward:
    """Tells which values the backward pass has whatever is chosen here."""

    def __init__(self, plan: Plan, converted: set[fx.Node]) -> None:
        self.parameters = plan.module_state
        self.converted = converted

    def __call__(self, node: fx.Node) -> bool:
        base = pointwise.base_of(node)
        if base.op == "placeholder" and nodes.input_index(base) in self.parameters:
            return True
        return any(
            nodes.is_backward(n) and n not in self.converted for n in pointwise.readers(base)
        )

    def chain(self, node: fx.Node, depth: int = 8) -> list[fx.Node] | None:
        """The nodes from values that are saved anyway to this one, if they are all cheap."""
        if pointwise.is_view(node):
            before = self.chain(gemms.argument(node), depth)
            return before and [*before, node]
        if self(node):
            return []
        if not (depth and pointwise.is_pointwise(node)):
            return None
        chains = [self.chain(each, depth - 1) for each in pointwise.full_inputs(node)]
        return None if None in chains else [*(n for chain in chains for n in chain or ()), node]
