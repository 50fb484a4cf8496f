"""Model each linear's time, and where its GEMMs must gain, keep only the conversions that do."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fp8_compile._torch.nodes import declared_maximum, known, size_expression, size_hint, value
from fp8_compile.analysis.surroundings import Surroundings
from fp8_compile.hardware.linears import Linear, fastest_kernels, linear_seconds
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import TARGETS, for_fp8_weight, kernel_for
from fp8_compile.ir import gemms
from fp8_compile.ir.plan import SLOWER, Plan
from fp8_compile.ir.sites import GemmNode, all_gemms, selected
from fp8_compile.numerics.recipes import Recipe

_MOST_TOKENS = 2**24

Kernels = dict[str, str]  # by GEMM, for those that are converted


@dataclass(frozen=True)
class _Layer:
    by_gemm: dict[str, GemmNode]
    roofline: Roofline
    linear: Linear
    recipe: Recipe
    tokens: Any  # an int, or a symbolic size
    kernels: Kernels

    @property
    def required(self) -> Kernels:
        """Those that are converted whether or not they gain."""
        kept = (gemm for gemm in self.kernels if not self.by_gemm[gemm].decision.must_gain)
        return {gemm: self.kernels[gemm] for gemm in kept}

    def seconds(self, kernels: Kernels, tokens: int) -> float:
        linear = replace(self.linear, tokens=tokens)
        return sum(linear_seconds(self.roofline, linear, self.recipe, kernels).values())

    def best(self, tokens: int) -> Kernels:
        linear = replace(self.linear, tokens=tokens)
        return fastest_kernels(self.roofline, linear, self.recipe, self.kernels, self.required)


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
        if layer.required != layer.kernels and layer.linear.tokens:
            by_tokens[size_expression(layer.tokens)].append(layer)
        else:
            _price(layer, layer.kernels)
    for tokens, layers in by_tokens.items():
        if isinstance(tokens, int):
            chosen = [layer.best(layer.linear.tokens) for layer in layers]
        else:
            chosen = _best_for_a_range(layers) if may_guard else [each.kernels for each in layers]
        for layer, kernels in zip(layers, chosen, strict=True):
            _price(layer, kernels)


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
    linear = around.placed(linear, by_gemm)
    target = plan.target if plan.target.native else TARGETS.get(roofline.name, TARGETS["h100"])
    depends_on_data = has_free_unbacked_symbols([tokens, depth, width])
    kernels = {
        gemm: kernel_for(target, recipe, gemm, result.dtype, linear.experts, depends_on_data)
        for gemm, each in by_gemm.items()
        if each.is_selected
    }
    linear = linear.on(target, recipe)
    if plan.overlaps or not known(tokens % 16 == 0):  # whatever a dynamic count is in this call
        linear = replace(linear, takes_views=False)
    for gemm in kernels.keys() - {"grad_weight"} if linear.weight_is_fp8 else ():
        kernels[gemm] = for_fp8_weight(kernels[gemm], target, tokens)
    return _Layer(by_gemm, roofline, linear, recipe, tokens, kernels)


def _price(layer: _Layer, kernels: Kernels) -> None:
    roofline, linear, recipe = layer.roofline, layer.linear, layer.recipe
    for gemm in layer.kernels.keys() - kernels.keys():
        layer.by_gemm[gemm].decide(reason=f"{SLOWER} on {roofline.name} at this size")
    ours = linear_seconds(roofline, linear, recipe, kernels)
    # What is not converted is priced in bfloat16 too, as its own dtype is no cost of FP8's.
    kept = linear_seconds(roofline, replace(linear, itemsize=2), recipe, {})
    bf16 = linear_seconds(roofline, linear.in_bf16(), recipe, {})
    for gemm, each in layer.by_gemm.items():
        seconds = ours[gemm] if gemm in kernels else kept[gemm]
        each.decide(modelled=(seconds, bf16[gemm]), modelled_as=linear)


def _best_for_a_range(layers: list[_Layer]) -> list[Kernels]:
    """For layers that share a symbolic token count. It adds one guard, so two graphs at most.

    What gains with many tokens is converted from the power of two at which these layers gain
    together. A range that the user has declared may not be split, and goes by its upper end.
    """
    tokens = layers[0].tokens
    if (most := declared_maximum(tokens)) is not None:
        return [layer.best(int(min(most, _MOST_TOKENS))) for layer in layers]
    many = [layer.best(_MOST_TOKENS) for layer in layers]
    few = [layer.required for layer in layers]

    def seconds(chosen: list[Kernels], count: int) -> float:
        return sum(layer.seconds(each, count) for layer, each in zip(layers, chosen, strict=True))

    least = _MOST_TOKENS
    while least > 1 and seconds(many, least // 2) <= seconds(few, least // 2):
        least //= 2
    return many if least == 1 or tokens >= least else few
