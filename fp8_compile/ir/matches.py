"""The record that the match pass leaves on each GEMM, for later passes to read and fill in."""

from dataclasses import dataclass, field

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe

_KEY = "fp8_match"


@dataclass
class Operand:
    """One side of `a @ b.T`: the matrix `source`, or its transpose."""

    role: str
    source: fx.Node
    transposed: bool
    # Set once it is cast.
    layout: Layout | None = None
    data: fx.Node | None = None
    descales: fx.Node | None = None


@dataclass(eq=False)
class Match:
    index: int  # forward GEMMs in order, each followed by its backward GEMMs
    gemm: str  # "output", "grad_input" or "grad_weight"
    caller: str
    shape: tuple[int | str, ...]  # rows, contraction, columns
    roles: tuple[str, str] | None = None  # of the left and the right operand
    weights: tuple[int, ...] = ()  # the inputs that the weight is made from, largest first
    forward: "Match | None" = None
    reason: str | None = None  # why it stays in high precision
    layer_reason: str | None = None  # the same, if that goes for its backward GEMMs too
    recipe: Recipe | None = None
    kernel: str | None = None
    operands: list[Operand] = field(default_factory=list)
    bias: fx.Node | None = None  # if the GEMM adds it
    gathers: dict[str, str] = field(default_factory=dict)  # how each gathered operand travels
    storage: str | None = None  # how a weight that is stored in FP8 is used
    is_grouped: bool = False  # over a stack of weights, one for each expert
    is_from_a_stack: bool = False  # its weight is one of several matrices, as in a loop
    exact: list[fx.Node] = field(default_factory=list)  # a grouped GEMM's result and arguments
    modelled: tuple[float, ...] = ()  # seconds with its casts, and in bfloat16
    recasts: bool = False  # its weight or input in the backward pass, rather than have a copy saved


@dataclass(frozen=True)
class Finding:
    """What became of a GEMM, as plain data that outlives the graph."""

    gemm: str
    caller: str
    shape: tuple[int | str, ...]
    roles: tuple[str, ...]
    weight: int | None
    reason: str | None
    recipe: str | None
    kernel: str | None
    gathers: dict[str, str]
    storage: str | None
    modelled: tuple[float, ...]


def finding(match: Match) -> Finding:
    return Finding(
        match.gemm,
        match.caller,
        match.shape,
        match.roles or (),
        match.weights[0] if match.weights else None,
        match.reason,
        match.recipe.name if match.recipe and not match.reason else None,
        match.kernel,
        match.gathers,
        match.storage,
        match.modelled,
    )


def attach(node: fx.Node, match: Match) -> None:
    node.meta[_KEY] = match


def matches(graph: fx.Graph) -> list[tuple[fx.Node, Match]]:
    """Every GEMM, in the graph's order."""
    return [(node, node.meta[_KEY]) for node in graph.nodes if _KEY in node.meta]


def conversions(graph: fx.Graph) -> list[tuple[fx.Node, Match]]:
    """The GEMMs of one weight matrix that go to FP8."""
    return [(n, match) for n, match in matches(graph) if not (match.reason or match.is_grouped)]


def detach_all(graph: fx.Graph) -> None:
    for node, _ in matches(graph):
        del node.meta[_KEY]


def added_inputs(graph: fx.Graph, plan: Plan) -> dict[str, fx.Node]:
    by_index = {nodes.input_index(node): node for node in graph.find_nodes(op="placeholder")}
    return {name: by_index[i] for i, name in enumerate(plan.added_inputs, plan.input_count)}
