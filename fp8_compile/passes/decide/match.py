"""Find every GEMM, and work out which are the output, grad_input and grad_weight of a linear.

A weight is a value computed from weight inputs and constants alone, so casts, transposes, masks,
weight norm and all-gathers in front of a GEMM make no difference.
"""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.values import Values
from fp8_compile.ir import gemms
from fp8_compile.ir.plan import CONVOLUTION, Plan
from fp8_compile.ir.sites import Decision, Site, attach
from fp8_compile.numerics.recipes import GEMMS


@dataclass(frozen=True)
class Provenance:
    """What a value is computed from."""

    weights: frozenset[int] = frozenset()
    activations: bool = False
    gradients: bool = False
    stack_size: int = 0  # the elements of the largest stack of weight matrices on the way to it

    @property
    def is_weight(self) -> bool:
        return bool(self.weights) and not self.activations


def run(graph: fx.Graph, plan: Plan) -> None:
    nodes.tag_backward(graph)
    finder, found = _Finder(graph, plan), list(filter(gemms.is_gemm, graph.nodes))
    forward = [node for node in graph.nodes if not nodes.is_backward(node)]
    for node in filter(gemms.is_gemm, forward):
        finder.forward(node)
    # grad_input goes first: its weight names the layer, and then its gradient does too.
    for node in sorted(filter(nodes.is_backward, found), key=lambda n: not finder.takes_weight(n)):
        finder.backward(node)
    for node in filter(gemms.hides_gemms, forward):
        finder.opaque(node)
    for node in (each for each in forward if gemms.family(each) is gemms.aten.convolution):
        finder.convolution(node)
    sites, outputs = finder.sites, finder.outputs
    position = {node: index for index, node in enumerate(sites)}
    ordered = sorted(
        sites, key=lambda n: (position[outputs.get(n) or n], GEMMS.index(sites[n].gemm))
    )
    indices = {node: index for index, node in enumerate(ordered)}
    for node, site in sites.items():
        layer = indices[outputs[node]] if node in outputs else None
        decision = Decision(finder.reasons.get(node), weight=next(iter(site.weights), None))
        attach(node, replace(site, index=indices[node], output=layer), decision)


def run_nested(graph: fx.Graph, plan: Plan) -> None:
    """Give a reason to each GEMM in a `torch.cond` or the like, where weights look like inputs."""
    for node in filter(gemms.is_gemm, graph.nodes):
        site = _site(node, "grad_input" if nodes.is_backward(node) else "output")
        attach(node, site, Decision("inside a control-flow operator or nested region"))


def _site(node: fx.Node, gemm: str) -> Site:
    return Site(gemm, nodes.calling_module(node), gemms.shape(node))


def _stack_size(tensor: object) -> int:
    """The elements of a stack of matrices; 0 for one matrix, even if `expand` repeats it."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() < 3 or known(tensor.stride(0) == 0):
        return 0
    return nodes.size_hint(tensor.numel())


def _roles(side: int, role: str, other_role: str) -> tuple[str, str]:
    return (role, other_role) if side == 0 else (other_role, role)


class _Finder:
    """Collects a site for each GEMM that it is shown. The forward ones must come first."""

    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.sites: dict[fx.Node, Site] = {}
        self.reasons: dict[fx.Node, str] = {}  # why a GEMM is no linear's
        self.outputs: dict[fx.Node, fx.Node] = {}  # the output GEMM of each gradient's
        self.origins: dict[fx.Node, Provenance] = {}
        self.sizes: dict[int, int] = {}
        self.values = Values()
        # Ways from a backward GEMM to its forward one.
        self.by_autograd_node: dict[int | None, list[fx.Node]] = defaultdict(list)
        self.by_weights: dict[frozenset[int], list[fx.Node]] = defaultdict(list)
        self.by_input: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self.by_gradient: dict[fx.Node, fx.Node] = {}
        weights, constants = dict(plan.weights), set(plan.constants)
        for node in graph.nodes:
            self.origins[node] = self._origin(node, weights.keys(), constants)

    def _origin(self, node: fx.Node, weights: Container[int], constants: set[int]) -> Provenance:
        if not isinstance(value(node), torch.Tensor | list | tuple):  # a size, or a device mesh
            return Provenance()
        if node.op == "placeholder":
            index = nodes.input_index(node)
            if index is not None and index in weights:
                self.sizes[index] = nodes.size_hint(value(node).numel())
                return Provenance(frozenset([index]), stack_size=_stack_size(value(node)))
            return Provenance(activations=index not in constants, gradients=nodes.is_backward(node))
        inputs = [self.origins[each] for each in node.all_input_nodes]
        if gemms.picks_experts(node) and inputs[0].is_weight:  # weights, whatever chose them
            return inputs[0]
        # What comes out of a layer is an activation, even if a parameter went in.
        is_layer = gemms.is_gemm(node) and nodes.is_from_a_linear(node)
        if is_layer or any(origin.activations for origin in inputs):
            return Provenance(activations=True, gradients=any(each.gradients for each in inputs))
        sources = frozenset[int]().union(*(origin.weights for origin in inputs))
        stacks = [_stack_size(value(node)), *(origin.stack_size for origin in inputs)]
        return Provenance(sources, stack_size=max(stacks) if sources else 0)

    def _largest_first(self, weights: frozenset[int]) -> tuple[int, ...]:
        return tuple(sorted(weights, key=lambda index: (-self.sizes[index], index)))

    def opaque(self, node: fx.Node) -> None:
        """Note an operator that takes weights and does its own multiplying."""
        origins = [self.origins[each] for each in node.all_input_nodes]
        weights = tuple(i for origin in origins if origin.is_weight for i in sorted(origin.weights))
        name = gemms.family(node).__name__
        reason = f"inside {name}, which is one opaque operator"
        if name in gemms.FUSED_ATTENTION_LAYERS:
            reason += "; call torch.backends.mha.set_fastpath_enabled(False) to convert it"
        if weights:
            self.sites[node] = Site("output", nodes.calling_module(node), (), weights=weights)
            self.reasons[node] = reason

    def convolution(self, node: fx.Node) -> None:
        """Note a layer's convolution, so that the report does not pass over its weight."""
        if (origin := self.origins[gemms.argument(node, 1)]).is_weight:
            weights = self._largest_first(origin.weights)
            self.sites[node] = Site("output", nodes.calling_module(node), (), weights=weights)
            self.reasons[node] = (
                "a 1x1 convolution; set convert_convolutions=True to convert it"
                if gemms.is_pointwise_convolution(node)
                else CONVOLUTION
            )

    def takes_weight(self, node: fx.Node) -> bool:
        return any(self.origins[factor].is_weight for factor in gemms.factors(node))

    def forward(self, node: fx.Node) -> None:
        self.sites[node], factors = _site(node, "output"), gemms.factors(node)
        self.by_autograd_node[nodes.autograd_node(node)].append(node)
        sides = [side for side in (0, 1) if self.origins[factors[side]].is_weight]
        if not sides:
            self.reasons[node] = "a product of two activations: neither operand is a weight matrix"
            return
        # Of two weights, one may be learned queries that are passed through a layer.
        if len(sides) == 2 and not nodes.is_from_a_linear(node):
            self.reasons[node] = "a product of two weights"
        weight, x = factors[sides[-1]], factors[1 - sides[-1]]
        origin, size = self.origins[weight], nodes.size_hint(math.prod(value(weight).shape[-2:]))
        self.sites[node] = replace(
            self.sites[node],
            roles=_roles(sides[-1], "weight", "input"),
            weights=self._largest_first(origin.weights),
            is_from_a_stack=origin.stack_size >= 2 * size > 0,
        )
        self.by_weights[origin.weights].append(node)
        self.by_input[self._matrix(x)].append(node)

    def backward(self, node: fx.Node) -> None:
        self.sites[node], factors = _site(node, "grad_input"), gemms.factors(node)
        siblings = self.by_autograd_node[nodes.autograd_node(node)]
        sides = [side for side in (0, 1) if not self.origins[factors[side]].gradients]
        output, role = siblings[0] if len(siblings) == 1 else None, "input"
        if len(sides) == 1:
            saved, gradient = factors[sides[0]], self._matrix(factors[1 - sides[0]])
            origin = self.origins[saved]
            with_weight = self.by_weights[origin.weights] if origin.is_weight else []
            # An autograd.Function's backward has no link to its forward but the values it uses.
            output = output or self._by_values(with_weight, self._matrix(saved), gradient)
            if output in with_weight:
                role, self.by_gradient[gradient] = "weight", output
        if output is None or len(sides) != 1:
            self.reasons[node] = "not the gradient of a linear in this graph"
            return
        self.outputs[node], layer = output, self.sites[output]
        self.sites[node] = replace(layer, gemm="grad_input", shape=gemms.shape(node))
        if layer.roles:
            gemm = "grad_input" if role == "weight" else "grad_weight"
            roles = _roles(sides[0], role, "grad_output")
            self.sites[node] = replace(self.sites[node], gemm=gemm, roles=roles)
        if output in self.reasons:
            self.reasons[node] = self.reasons[output]

    def _by_values(
        self, with_weight: list[fx.Node], saved: fx.Node, gradient: fx.Node
    ) -> fx.Node | None:
        if with_weight:
            return with_weight[-1]
        with_input = self.by_input[saved]
        return self.by_gradient.get(gradient) or (with_input[0] if len(with_input) == 1 else None)

    def _matrix(self, node: fx.Node) -> fx.Node:
        return self.values.canonical(gemms.strip_transposes(node)[0])
