"""The nodes that read and write what earlier calls have seen: histories, and guesses."""

import functools
from collections import defaultdict

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, added_inputs, end_of_computation, write_input
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.quantized import Request
from fp8_compile.ir.sites import GemmNode, selected
from fp8_compile.numerics.amaxes import CURRENT, GUESS, HISTORY, AmaxSource
from fp8_compile.numerics.history import window
from fp8_compile.numerics.recipes import ROLES, Delayed

Uses = list[tuple[GemmNode, Request]]
Weight = int | None  # a position among the graph's inputs


class Histories:
    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.graph = graph
        self.inputs = added_inputs(graph, plan)
        self.advanced: dict[Weight, list[fx.Node]] = {}
        self.histories: dict[Weight, fx.Node] = {}
        self.pendings: dict[Weight, fx.Node] = {}
        self.pasts: dict[tuple[Weight, Delayed], list[fx.Node]] = {}
        self.observed: dict[Weight, dict[str, dict[fx.Node, None]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self.records = any(map(nodes.is_backward, graph.find_nodes(op="placeholder")))
        self.is_training = self.records or plan.is_repeated_in_backward
        first = nodes.first_computation(graph)
        for gemm in selected(graph):
            if gemm.recipe.delayed:
                self._read(first, gemm, gemm.recipe.delayed)

    def _input(self, kind: str, gemm: GemmNode) -> fx.Node | None:
        """The layer's "history", "pending" or "guesses", if it has them."""
        return self.inputs.get(
            f"{'expert_' * gemm.decision.is_grouped}{kind}_{gemm.decision.weight}"
        )

    def _read(self, first: fx.Node, gemm: GemmNode, delayed: Delayed) -> None:
        weight, steps = gemm.decision.weight, window(delayed)
        if (weight, delayed) in self.pasts:
            return
        history, pending = self._input("history", gemm), self._input("pending", gemm)
        assert history and pending
        builder = Builder(first, like=history)
        if weight in self.advanced:  # a tied weight, under its other name's recipe
            newest = builder.call(aten.slice.Tensor, self.advanced[weight][0], -1, 0, steps)
            amaxes = builder.call(aten.amax.default, newest, [-1])
        else:
            advance = builder.call(ops.advance, history, pending, self.inputs["new_step"], steps)
            *self.advanced[weight], amaxes = builder.unpack(advance)
            nodes.save(advance)  # the partitioner ignores that wish on an item of a result
            self.histories[weight], self.pendings[weight] = history, pending
        nodes.save(amaxes)  # the history may have moved on by the time of the backward pass
        rows = range(len(ROLES))
        self.pasts[weight, delayed] = [builder.call(aten.select.int, amaxes, 0, r) for r in rows]

    def earlier_amax(
        self, builder: Builder, gemm: GemmNode, request: Request, uses: Uses
    ) -> tuple[AmaxSource, fx.Node | None]:
        """Where one operand's amax comes from, and the node that earlier calls have left for that.

        `uses` are all those of the same value.
        """
        uses = [(each, x) for each, x in uses if _count(x) == _count(request)]
        if delayed := gemm.recipe.delayed:
            is_tight = gemm.decision.is_grouped or not self.is_training
            return AmaxSource(HISTORY, request.role, delayed, is_tight), self._past(builder, uses)
        # Layers that share a value share its cast, and so use the first one's guess.
        found = (self._input("guesses", each) for each, x in uses if each.recipe.guesses(x.role))
        fitting = (x for x in found if x and nodes.value(x).shape[2:] == _count(request))
        guesses = next(fitting, None) if gemm.recipe.guesses(request.role) else None
        return AmaxSource(GUESS if guesses else CURRENT, request.role), guesses

    def _past(self, builder: Builder, uses: Uses) -> fx.Node:
        """One amax for a value that several layers take: the largest that any of them has seen."""
        pasts = {
            self.pasts[gemm.decision.weight, gemm.recipe.delayed][ROLES.index(request.role)]: None
            for gemm, request in uses
            if request.layout and gemm.recipe.delayed
        }
        return functools.reduce(functools.partial(builder.call, aten.maximum.default), pasts)

    def observe(self, gemm: GemmNode, role: str, amax: fx.Node) -> None:
        """Have the backward pass add `amax` to the layer's history."""
        self.observed[gemm.decision.weight][role][amax] = None

    def write_back(self) -> None:
        recorded = {}
        if self.records:
            for weight, by_role in self.observed.items():
                pending = self.pendings[weight]
                seen = [(amax, ROLES.index(role)) for role in by_role for amax in by_role[role]]
                amaxes, rows = map(list, zip(*seen, strict=True))
                builder = Builder(end_of_computation(self.graph), like=pending)
                recorded[pending] = builder.call(ops.record, pending, amaxes, rows)
                nodes.pin(recorded[pending], backward=True)
        for weight, (history, pending) in self.advanced.items():
            write_input(self.graph, self.histories[weight], history, backward=False)
            write_input(self.graph, self.pendings[weight], pending, backward=False)
        for pending, result in recorded.items():
            write_input(self.graph, pending, result, backward=True)


def _count(request: Request) -> tuple[int, ...]:
    """The shape of its amaxes in the state."""
    return (request.layout.groups.number,) if request.layout and request.layout.groups else ()
