"""Model each linear's time. Under policy="profitable", keep only the conversions that pay."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fp8_compile._torch.nodes import size_hint, value
from fp8_compile.hardware.roofline import Linear, Roofline, linear_seconds
from fp8_compile.hardware.targets import TARGETS, for_fp8_weight, kernel_for
from fp8_compile.ir import gemms
from fp8_compile.ir.held import find_held
from fp8_compile.ir.plan import SLOWER, Plan
from fp8_compile.ir.sites import GemmNode, all_gemms
from fp8_compile.numerics.recipes import Recipe

_MOST_TOKENS = 2**24


def run(graph: fx.Graph, plan: Plan) -> None:
    layers: dict[int, dict[str, GemmNode]] = defaultdict(dict)
    for gemm in all_gemms(graph):
        if gemm.decision.recipe:
            site = gemm.site
            layers[site.index if site.output is None else site.output][site.gemm] = gemm
    for by_gemm in layers.values() if plan.roofline else ():
        _price(by_gemm, plan)


def _price(by_gemm: dict[str, GemmNode], plan: Plan) -> None:
    forward, roofline = by_gemm["output"], plan.roofline
    node, recipe, roles = forward.node, forward.recipe, forward.site.roles
    assert roofline
    side, result = roles.index("weight"), value(node)
    weight, depth = gemms.factors(node)[side], value(gemms.factors(node)[0]).shape[-1]
    width = result.shape[side - 2]
    tokens = value(gemms.factors(node)[1 - side]).numel() // depth if size_hint(depth) else 0
    linear = Linear(
        size_hint(tokens), size_hint(depth), size_hint(width), tuple(by_gemm),
        result.element_size(), weight_is_fp8=find_held(weight) is not None,
        experts=size_hint(value(weight).shape[0]) if forward.decision.is_grouped else 1,
    )  # fmt: skip
    target = plan.target if plan.target.native else TARGETS.get(roofline.name, TARGETS["h100"])
    depends_on_data = has_free_unbacked_symbols([tokens, depth, width])
    kernels = {
        gemm: kernel_for(target, recipe, gemm, result.dtype, linear.experts, depends_on_data)
        for gemm, each in by_gemm.items()
        if each.is_selected
    }
    linear = linear.padded_on(target, recipe)
    for gemm in kernels.keys() - {"grad_weight"} if linear.weight_is_fp8 else ():
        kernels[gemm] = for_fp8_weight(kernels[gemm], target, tokens)
    # With a size that depends on data, or no tokens on this rank, there is nothing to go by.
    optional = {gemm for gemm in kernels if by_gemm[gemm].decision.must_gain}
    if optional and linear.tokens:
        best = _best_for_all_sizes(roofline, linear, recipe, kernels, tokens)
        best |= {gemm: kernel for gemm, kernel in kernels.items() if gemm not in optional}
        for gemm in kernels.keys() - best.keys():
            reason = f"{SLOWER} on {roofline.name} at this size"
            by_gemm[gemm].decide(reason=reason)
        kernels = best
    ours = linear_seconds(roofline, linear, recipe, kernels)
    bf16 = linear_seconds(roofline, replace(linear, itemsize=2), recipe, {})
    for gemm, each in by_gemm.items():
        each.decide(modelled=(ours[gemm], bf16[gemm]))


def _best(
    roofline: Roofline, linear: Linear, recipe: Recipe, kernels: dict[str, str]
) -> dict[str, str]:
    """GEMMs share casts, so they are chosen together."""
    subsets = (
        dict(subset)
        for count in range(len(kernels) + 1)
        for subset in itertools.combinations(kernels.items(), count)
    )
    return min(subsets, key=lambda s: sum(linear_seconds(roofline, linear, recipe, s).values()))


def _best_for_all_sizes(
    roofline: Roofline, linear: Linear, recipe: Recipe, kernels: dict[str, str], tokens: Any
) -> dict[str, str]:
    """A symbolic token count is guarded, so that the graph is compiled again where that changes."""

    def best(count: int) -> dict[str, str]:
        return _best(roofline, replace(linear, tokens=count), recipe, kernels)

    if isinstance(tokens, int):
        return best(tokens)
    low = high = 1 << (linear.tokens.bit_length() - 1)
    chosen = best(low)
    while low > 1 and best(low // 2) == chosen:
        low //= 2
    while high < _MOST_TOKENS and best(high) == chosen:
        high *= 2
    if low > 1:
        bool(tokens >= low)
    if high < _MOST_TOKENS:
        bool(tokens < high)
    return chosen
