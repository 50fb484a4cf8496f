"""Find every GEMM, and work out which are the output, grad_input and grad_weight of a linear.

A weight is a value computed from weight inputs and constants alone, so casts, transposes, masks,
weight norm and all-gathers in front of a GEMM make no difference.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.graph import gemms
from fp8_compile.graph.matches import Match, attach
from fp8_compile.graph.plan import Plan
from fp8_compile.graph.values import Values
from fp8_compile.numerics.recipes import GEMMS


@dataclass(frozen=True)
class Origin:
    """What a value is computed from."""

    weights: frozenset[int] = frozenset()
    activations: bool = False
    gradients: bool = False

    @property
    def is_weight(self) -> bool:
        return bool(self.weights) and not self.activations


def run(graph: fx.Graph, plan: Plan) -> None:
    found = [node for node in graph.nodes if gemms.is_gemm(node)]
    if not nodes.is_outermost(graph):
        for node in found:
            gemm = "grad_input" if nodes.is_backward(node) else "output"
            attach(node, _unmatched(node, gemm, "inside a control-flow operator or nested region"))
        return
    finder = _Finder(graph, plan)
    linears: dict[fx.Node, Match] = {}
    by_autograd_node = defaultdict(list)
    ordered = []
    for position, node in enumerate(found):
        if nodes.is_backward(node):
            siblings = by_autograd_node[nodes.autograd_node(node)]
            match = finder.backward(node, {sibling: linears[sibling] for sibling in siblings})
        else:
            match = linears[node] = finder.forward(node)
            by_autograd_node[nodes.autograd_node(node)].append(node)
        match.index = position
        attach(node, match)
        ordered.append(match)
    ordered.sort(key=lambda match: ((match.forward or match).index, GEMMS.index(match.gemm)))
    for index, match in enumerate(ordered):
        match.index = index


def _unmatched(node: fx.Node, gemm: str, reason: str | None) -> Match:
    return Match(0, gemm, nodes.calling_module(node), gemms.shape(node), reason=reason)


def _with_roles(match: Match, side: int, role: str, other_role: str) -> Match:
    match.roles = (role, other_role) if side == 0 else (other_role, role)
    return match


class _Finder:
    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.origins: dict[fx.Node, Origin] = {}
        self.sizes: dict[int, int] = {}
        self.values = Values()
        weights, constants = dict(plan.weights), set(plan.constants)
        for node in graph.nodes:
            self.origins[node] = self._origin(node, weights.keys(), constants)

    def _origin(self, node: fx.Node, weights: Container[int], constants: set[int]) -> Origin:
        if isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return Origin()
        if node.op == "placeholder":
            index = nodes.input_index(node)
            if index is not None and index in weights:
                self.sizes[index] = nodes.size_hint(value(node).numel())
                return Origin(frozenset([index]))
            return Origin(activations=index not in constants, gradients=nodes.is_backward(node))
        inputs = [self.origins[each] for each in node.all_input_nodes]
        if any(origin.activations for origin in inputs):
            return Origin(activations=True, gradients=any(origin.gradients for origin in inputs))
        return Origin(frozenset().union(*(origin.weights for origin in inputs)))

    def forward(self, node: fx.Node) -> Match:
        factors = gemms.factors(node)
        sides = [side for side in (0, 1) if self.origins[factors[side]].is_weight]
        if not sides:
            return _unmatched(node, "output", "neither operand is a weight matrix")
        # Of two weights, one may be learned queries that are passed through a layer.
        is_layer = nodes.source_function(node) == "linear"
        reason = None if len(sides) == 1 or is_layer else "a product of two weights"
        match = _with_roles(_unmatched(node, "output", reason), sides[-1], "weight", "input")
        weights = self.origins[factors[sides[-1]]].weights
        match.weights = tuple(sorted(weights, key=lambda index: (-self.sizes[index], index)))
        return match

    def backward(self, node: fx.Node, siblings: dict[fx.Node, Match]) -> Match:
        """`siblings` are the forward GEMMs that it may belong to: several in an autograd.Function."""
        factors = gemms.factors(node)
        saved = [side for side in (0, 1) if not self.origins[factors[side]].gradients]
        found = self._owner(factors[saved[0]], siblings) if len(saved) == 1 else None
        if found is None:
            match = _unmatched(node, "grad_input", "not the gradient of a linear in this graph")
            weightless = [each for each in siblings.values() if not each.weights]
            if weightless:
                match.reason, match.forward = weightless[0].reason, weightless[0]
                match.caller = weightless[0].caller
            return match
        linear, role = found
        gemm = "grad_input" if role == "weight" else "grad_weight"
        match = _with_roles(_unmatched(node, gemm, None), saved[0], role, "grad_output")
        match.forward, match.caller, match.weights = linear, linear.caller, linear.weights
        return match

    def _owner(self, saved: fx.Node, siblings: dict[fx.Node, Match]) -> tuple[Match, str] | None:
        """The linear that saved this operand for its backward pass, and the role it had there."""
        linears = {node: match for node, match in siblings.items() if match.roles}
        same = [
            (linear, role)
            for node, linear in linears.items()
            for factor, role in zip(gemms.factors(node), linear.roles or (), strict=True)
            if self._matrix(factor) is self._matrix(saved)
        ]
        if same:
            return same[0]
        # A hand-written backward, or one that gathers its operand again.
        origin = self.origins[saved]
        for linear in linears.values():
            if origin.is_weight and origin.weights == set(linear.weights):
                return linear, "weight"
        if len(siblings) == len(linears) == 1 and not origin.is_weight:
            return next(iter(linears.values())), "input"
        return None

    def _matrix(self, node: fx.Node) -> fx.Node:
        return self.values.canonical(gemms.strip_transposes(node)[0])
