"""Find every GEMM, and work out which are the output, grad_input and grad_weight of a linear.

A weight is a value computed from weight inputs and constants alone, so casts, transposes, masks,
weight norm and all-gathers in front of a GEMM make no difference.
"""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.values import Values
from fp8_compile.ir import gemms
from fp8_compile.ir.matches import Match, attach
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.recipes import GEMMS


@dataclass(frozen=True)
class Origin:
    """What a value is computed from."""

    weights: frozenset[int] = frozenset()
    activations: bool = False
    gradients: bool = False
    stack_size: int = 0  # the elements of the largest stack of weight matrices on the way to it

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
    nodes.tag_backward(graph)
    finder = _Finder(graph, plan)
    matched = {node: finder.forward(node) for node in found if not nodes.is_backward(node)}
    # grad_input goes first: its weight names the layer, and then its gradient does too.
    for node in sorted(filter(nodes.is_backward, found), key=lambda n: not finder.takes_weight(n)):
        matched[node] = finder.backward(node)
    opaque = [
        node for node in graph.nodes if gemms.hides_gemms(node) and not nodes.is_backward(node)
    ]
    matched |= {node: match for node in opaque if (match := finder.opaque(node))}
    convolutions = [node for node in graph.nodes if gemms.family(node) is gemms.aten.convolution]
    matched |= {node: match for node in convolutions if (match := finder.convolution(node))}
    position = {match: index for index, match in enumerate(matched.values())}
    ordered = sorted(position, key=lambda m: (position[m.forward or m], GEMMS.index(m.gemm)))
    for index, match in enumerate(ordered):
        match.index = index
    for node, match in matched.items():
        attach(node, match)


def _unmatched(node: fx.Node, gemm: str, reason: str | None) -> Match:
    return Match(0, gemm, nodes.calling_module(node), gemms.shape(node), reason=reason)


def _stack_size(tensor: object) -> int:
    """0 for a lone matrix, and for one that is only repeated by `expand`."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() < 3 or known(tensor.stride(0) == 0):
        return 0
    return nodes.size_hint(tensor.numel())


def _set_roles(match: Match, side: int, role: str, other_role: str) -> None:
    match.roles = (role, other_role) if side == 0 else (other_role, role)


class _Finder:
    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.origins: dict[fx.Node, Origin] = {}
        self.sizes: dict[int, int] = {}
        self.values = Values()
        # Ways from a backward GEMM to its forward one.
        self.by_autograd_node: dict[int | None, list[Match]] = defaultdict(list)
        self.by_weights: dict[frozenset[int], list[Match]] = defaultdict(list)
        self.by_input: dict[fx.Node, list[Match]] = defaultdict(list)
        self.by_gradient: dict[fx.Node, Match] = {}
        weights, constants = dict(plan.weights), set(plan.constants)
        for node in graph.nodes:
            self.origins[node] = self._origin(node, weights.keys(), constants)

    def _origin(self, node: fx.Node, weights: Container[int], constants: set[int]) -> Origin:
        if not isinstance(value(node), torch.Tensor | list | tuple):  # a size, or a device mesh
            return Origin()
        if node.op == "placeholder":
            index = nodes.input_index(node)
            if index is not None and index in weights:
                self.sizes[index] = nodes.size_hint(value(node).numel())
                return Origin(frozenset([index]), stack_size=_stack_size(value(node)))
            return Origin(activations=index not in constants, gradients=nodes.is_backward(node))
        inputs = [self.origins[each] for each in node.all_input_nodes]
        if gemms.picks_experts(node) and inputs[0].is_weight:  # weights, whatever chose them
            return inputs[0]
        # What comes out of a layer is an activation, even if a parameter went in.
        is_layer = gemms.is_gemm(node) and nodes.is_from_a_linear(node)
        if is_layer or any(origin.activations for origin in inputs):
            return Origin(activations=True, gradients=any(origin.gradients for origin in inputs))
        sources = frozenset[int]().union(*(origin.weights for origin in inputs))
        stacks = [_stack_size(value(node)), *(origin.stack_size for origin in inputs)]
        return Origin(sources, stack_size=max(stacks) if sources else 0)

    def opaque(self, node: fx.Node) -> Match | None:
        """A record for an operator that takes weights and does its own multiplying."""
        weights = [self.origins[each] for each in node.all_input_nodes]
        indices = [i for origin in weights if origin.is_weight for i in sorted(origin.weights)]
        name = gemms.family(node).__name__
        reason = f"inside {name}, which is one opaque operator"
        if name in gemms.FUSED_ATTENTION_LAYERS:
            reason += "; call torch.backends.mha.set_fastpath_enabled(False) to convert it"
        caller = nodes.calling_module(node)
        return (
            Match(0, "output", caller, (), None, tuple(indices), reason=reason) if indices else None
        )

    def convolution(self, node: fx.Node) -> Match | None:
        """A record for a layer's convolution, so that the report does not pass over its weight."""
        weight = self.origins[gemms.argument(node, 1)]
        if nodes.is_backward(node) or not weight.is_weight:
            return None
        indices = tuple(sorted(weight.weights, key=lambda index: (-self.sizes[index], index)))
        reason = "a convolution; only matrix products are converted"
        return Match(0, "output", nodes.calling_module(node), (), None, indices, reason=reason)

    def takes_weight(self, node: fx.Node) -> bool:
        return any(self.origins[factor].is_weight for factor in gemms.factors(node))

    def forward(self, node: fx.Node) -> Match:
        match, factors = _unmatched(node, "output", None), gemms.factors(node)
        self.by_autograd_node[nodes.autograd_node(node)].append(match)
        sides = [side for side in (0, 1) if self.origins[factors[side]].is_weight]
        # Of two weights, one may be learned queries that are passed through a layer.
        if len(sides) == 2 and not nodes.is_from_a_linear(node):
            match.reason = "a product of two weights"
        elif not sides:
            match.reason = "a product of two activations: neither operand is a weight matrix"
        if sides:
            weight, x = factors[sides[-1]], factors[1 - sides[-1]]
            weights = self.origins[weight].weights
            match.weights = tuple(sorted(weights, key=lambda index: (-self.sizes[index], index)))
            matrix_size = nodes.size_hint(math.prod(value(weight).shape[-2:]))
            match.is_from_a_stack = self.origins[weight].stack_size >= 2 * matrix_size > 0
            _set_roles(match, sides[-1], "weight", "input")
            self.by_weights[weights].append(match)
            self.by_input[self._matrix(x)].append(match)
        match.layer_reason = match.reason
        return match

    def backward(self, node: fx.Node) -> Match:
        match, factors = _unmatched(node, "grad_input", None), gemms.factors(node)
        siblings = self.by_autograd_node[nodes.autograd_node(node)]
        sides = [side for side in (0, 1) if not self.origins[factors[side]].gradients]
        linear, role = siblings[0] if len(siblings) == 1 else None, "input"
        if len(sides) == 1:
            saved, gradient = factors[sides[0]], self._matrix(factors[1 - sides[0]])
            origin = self.origins[saved]
            with_weight = self.by_weights[origin.weights] if origin.is_weight else []
            # An autograd.Function's backward has no link to its forward but the values it uses.
            linear = linear or self._by_values(with_weight, self._matrix(saved), gradient)
            if linear in with_weight:
                role, self.by_gradient[gradient] = "weight", linear
        if linear is None or len(sides) != 1:
            match.reason = "not the gradient of a linear in this graph"
            return match
        match.forward, match.caller, match.weights = linear, linear.caller, linear.weights
        if linear.roles:
            match.gemm = "grad_input" if role == "weight" else "grad_weight"
            _set_roles(match, sides[0], role, "grad_output")
        else:
            match.reason = linear.reason
        return match

    def _by_values(
        self, with_weight: list[Match], saved: fx.Node, gradient: fx.Node
    ) -> Match | None:
        if with_weight:
            return with_weight[-1]
        with_input = self.by_input[saved]
        return self.by_gradient.get(gradient) or (with_input[0] if len(with_input) == 1 else None)

    def _matrix(self, node: fx.Node) -> fx.Node:
        return self.values.canonical(gemms.strip_transposes(node)[0])
