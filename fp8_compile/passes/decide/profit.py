"""Model each linear's time, and where its GEMMs must gain, keep only the conversions that do."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fp8_compile._torch.nodes import declared_maximum, known, size_expression, size_hint, value
from fp8_compile.analysis.surroundings import Surroundings
from fp8_compile.hardware.linears import Linear, Priced
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import gemms
from fp8_compile.ir.plan import SLOWER, Plan
from fp8_compile.ir.sites import GemmNode, all_gemms, selected

_MOST_TOKENS = 2**24


class _Layer(NamedTuple):
    by_gemm: dict[str, GemmNode]
    priced: Priced  # with all of its selected GEMMs converted
    required: tuple[str, ...]  # those of them that are converted whether or not they gain
    tokens: Any  # an int, or a symbolic size

    def best(self, tokens: int) -> Priced:
        return self.priced.changed(tokens=tokens).fastest(self.required)


def run(graph: fx.Graph, plan: Plan) -> None:
    found: dict[int, dict[str, GemmNode]] = defaultdict(dict)
    for gemm in all_gemms(graph):
        if gemm.decision.recipe:
            site = gemm.site
            found[site.index if site.output is None else site.output][site.gemm] = gemm
    is_first_round = True
    while plan.roofline:  # a layer that drops out leaves more of a shared cast to the others
        around = Surroundings(graph)
        _decide([_describe(each, plan, around) for each in found.values()], is_first_round)
        if len(selected(graph)) == len(around.converted):
            break
        is_first_round = False


def _decide(described: list[_Layer], may_guard: bool) -> None:
    by_tokens = defaultdict(list)
    for layer in described:
        # With a size that depends on data, or no tokens on this rank, there is nothing to go by.
        if len(layer.required) < len(layer.priced.kernels) and layer.priced.linear.tokens:
            by_tokens[size_expression(layer.tokens)].append(layer)
        else:
            _record(layer, layer.priced.kernels)
    for tokens, layers in by_tokens.items():
        if isinstance(tokens, int):
            chosen = [layer.best(tokens) for layer in layers]
        else:
            chosen = _best_for_a_range(layers) if may_guard else [each.priced for each in layers]
        for layer, priced in zip(layers, chosen, strict=True):
            _record(layer, priced.kernels)


def _describe(by_gemm: dict[str, GemmNode], plan: Plan, around: Surroundings) -> _Layer:
    forward, roofline = by_gemm["output"], plan.roofline
    node, recipe, roles = forward.node, forward.recipe, forward.site.roles
    assert roofline
    side, result = roles.index("weight"), value(node)
    weight, depth = gemms.factors(node)[side], value(gemms.factors(node)[0]).shape[-1]
    width = result.shape[side - 2]
    tokens = value(gemms.factors(node)[1 - side]).numel() // depth if size_hint(depth) else 0
    linear = Linear(
        size_hint(tokens), size_hint(depth), size_hint(width), tuple(by_gemm),
        result.element_size(),
        experts=size_hint(value(weight).shape[0]) if forward.decision.is_grouped else 1,
    )  # fmt: skip
    target = plan.target if plan.target.native else TARGETS.get(roofline.name, TARGETS["h100"])
    converted = [gemm for gemm, each in by_gemm.items() if each.is_selected]
    priced = Priced.on(
        target, roofline, around.placed(linear, by_gemm), recipe, converted, result.dtype,
        symbolic_tokens=tokens, depends_on_data=has_free_unbacked_symbols([tokens, depth, width]),
    )  # fmt: skip
    if plan.overlaps or not known(tokens % 16 == 0):  # whatever a dynamic count is in this call
        priced = priced.changed(takes_views=False)
    required = tuple(gemm for gemm in converted if not by_gemm[gemm].decision.must_gain)
    return _Layer(by_gemm, priced, required, tokens)


def _record(layer: _Layer, converted: Collection[str]) -> None:
    """Leave the layer's other GEMMs in high precision, and note each GEMM's modelled time."""
    ours = layer.priced.converting(converted)
    # What is not converted is priced in bfloat16 too, as its own dtype is no cost of FP8's.
    kept = ours.converting(()).changed(itemsize=2)
    for gemm, each in layer.by_gemm.items():
        if each.is_selected and gemm not in converted:
            each.decide(reason=f"{SLOWER} on {ours.roofline.name} at this size")
        seconds = (ours if gemm in converted else kept).seconds(gemm)
        each.decide(modelled=(seconds, ours.in_bf16().seconds(gemm)), modelled_as=ours.linear)


def _best_for_a_range(layers: list[_Layer]) -> list[Priced]:
    """For layers that share a symbolic token count. It adds one guard, so two graphs at most.

    What gains with many tokens is converted from the power of two at which these layers gain
    together. A range that the user has declared may not be split, and goes by its upper end.
    """
    tokens = layers[0].tokens
    if (most := declared_maximum(tokens)) is not None:
        return [layer.best(int(min(most, _MOST_TOKENS))) for layer in layers]
    many = [layer.best(_MOST_TOKENS) for layer in layers]
    few = [layer.priced.converting(layer.required) for layer in layers]

    def seconds(chosen: list[Priced], count: int) -> float:
        return sum(each.changed(tokens=count).total() for each in chosen)

    least = _MOST_TOKENS
    while least > 1 and seconds(many, least // 2) <= seconds(few, least // 2):
        least //= 2
    return many if least == 1 or tokens >= least else few
