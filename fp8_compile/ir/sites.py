"""The two records on each GEMM's node: which GEMM of which layer it is, and what is decided.

Neither holds a node. Operands are read from the graph, so no rewrite can leave them stale.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from fp8_compile.hardware.linears import Linear
from fp8_compile.ir import gemms
from fp8_compile.numerics.recipes import Cast, Recipe

_SITE, _DECISION = "fp8_site", "fp8_decision"
REPLACED = "fp8_replaced"  # marks the ATen GEMM that an FP8 one replaced, with its site's index


@dataclass(frozen=True)
class Site:
    """Which GEMM of which layer a node is. The match pass finds it."""

    gemm: str  # "output", "grad_input" or "grad_weight"
    caller: str  # the path of the module that was running
    shape: tuple[int | str, ...]  # rows, contraction, columns
    roles: tuple[str, ...] = ()  # of the left and the right operand
    weights: tuple[int, ...] = ()  # the inputs that the weight is made from, largest first
    is_from_a_stack: bool = False  # its weight is one of several matrices, as in a loop
    index: int = 0  # output GEMMs count in order, each followed by its gradients' GEMMs
    output: int | None = None  # of a gradient's GEMM: the index of its layer's output GEMM


@dataclass(frozen=True)
class Decision:
    """A GEMM is selected for FP8 if it has a recipe and no reason against it."""

    reason: str | None = None  # why it stays in high precision
    recipe: Recipe | None = None
    weight: int | None = None  # the input whose options apply, and that names the layer
    is_grouped: bool = False  # over a stack of weights, one for each expert
    recasts: bool = False  # the backward pass casts its weight or input, so no FP8 copy is saved
    must_gain: bool = False  # or else the profit pass keeps it in high precision
    gradient_cast: Cast | None = None  # in place of the recipe's, for a cross-entropy's gradient
    modelled: tuple[float, ...] = ()  # seconds with its casts, and in bfloat16
    modelled_as: Linear | None = None  # its layer
    exact_gathers: tuple[tuple[str, str], ...] = ()  # a role, and why it is not gathered in FP8


class GemmNode(NamedTuple):
    """A GEMM's node, with access to its two records. Do not keep one from pass to pass."""

    node: fx.Node

    @property
    def site(self) -> Site:
        return self.node.meta[_SITE]

    @property
    def decision(self) -> Decision:
        return self.node.meta[_DECISION]

    @property
    def is_selected(self) -> bool:
        return bool(self.decision.recipe and not self.decision.reason)

    @property
    def recipe(self) -> Recipe:
        assert self.decision.recipe
        return self.decision.recipe

    @property
    def casts(self) -> dict[str, Cast | None]:
        """What its recipe does to the left and the right operand, by role."""
        casts = self.recipe.casts(self.site.gemm)
        casts |= {"grad_output": self.decision.gradient_cast} if self.decision.gradient_cast else {}
        return {role: casts[role] for role in self.site.roles}

    @property
    def fast_accum(self) -> bool:
        return bool(getattr(self.recipe, self.site.gemm).fast_accum)

    def factor(self, role: str) -> fx.Node:
        """The operand that has this role, while the node is still ATen's GEMM."""
        return gemms.factors(self.node)[self.site.roles.index(role)]

    def decide(self, **changes: Any) -> None:
        self.node.meta[_DECISION] = replace(self.decision, **changes)

    def move_to(self, node: fx.Node, **site_changes: Any) -> None:
        """Hand the records to the `node` that takes this one's place."""
        attach(node, replace(self.site, **site_changes), self.decision)
        self.detach()

    def detach(self) -> None:
        del self.node.meta[_SITE], self.node.meta[_DECISION]


def attach(node: fx.Node, site: Site, decision: Decision) -> None:
    node.meta |= {_SITE: site, _DECISION: decision}


def all_gemms(graph: fx.Graph) -> list[GemmNode]:
    """Every node with records, in the graph's order. Convolutions and opaque layers have them."""
    return [GemmNode(node) for node in graph.nodes if _SITE in node.meta]


def by_index(graph: fx.Graph) -> list[GemmNode]:
    """`all_gemms` in the report's order: each layer's output GEMM, then its gradients'."""
    return sorted(all_gemms(graph), key=lambda gemm: gemm.site.index)


def selected(graph: fx.Graph) -> list[GemmNode]:
    return [gemm for gemm in all_gemms(graph) if gemm.is_selected]


def selected_linears(graph: fx.Graph) -> list[GemmNode]:
    """The selected GEMMs that have one weight matrix."""
    return [gemm for gemm in selected(graph) if not gemm.decision.is_grouped]
