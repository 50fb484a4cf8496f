"""The cheapest recipes by the speed model, and the layers that the loss cannot spare."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from fp8_compile.advice.survey import CANDIDATES, Trial
from fp8_compile.hardware.linears import Linear, linear_seconds
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import Target, for_fp8_weight, kernel_for
from fp8_compile.numerics.recipes import GEMMS, Recipe

# A laptop's batch is far smaller than a GPU's, and at its size launches would decide the order.
LEAST_TOKENS, LEAST_FEATURES = 16384, 4096
Selection = tuple[tuple[str, str | None], ...]  # for each GEMM a recipe's name, or high precision
Trials = Mapping[str, Mapping[str, Trial]]  # by parameter and GEMM
LOSS_FLOOR_DB = 30.0


@dataclass(frozen=True)
class Prices:
    target: Target
    roofline: Roofline
    asked: Recipe  # if it is delayed or speculative, it stands in for tensorwise

    def seconds(self, linear: Linear, choice: Selection) -> dict[str, float]:
        kernels = {gemm: self.kernel(linear, gemm, name) for gemm, name in choice if name}
        recipe, asked = recipe_of(choice), self.asked
        if recipe.name == "tensorwise" and (asked.speculative or asked.delayed):
            recipe = asked
        return linear_seconds(self.roofline, linear.on(self.target, recipe), recipe, kernels)

    def kernel(self, linear: Linear, gemm: str, name: str) -> str:
        kernel = kernel_for(self.target, CANDIDATES[name], gemm, torch.bfloat16, linear.experts)
        takes_it = linear.weight_is_fp8 and gemm != "grad_weight"
        return for_fp8_weight(kernel, self.target, linear.tokens) if takes_it else kernel

    def bf16_seconds(self, linear: Linear) -> dict[str, float]:
        return self.seconds(linear.in_bf16(), everywhere(None, linear))


def as_run(trials: Mapping[str, Trial]) -> Linear:
    gemms, output = tuple(gemm for gemm in GEMMS if gemm in trials), trials["output"]
    tokens, depth, width = output.shape
    return replace(
        output.in_graph or Linear(tokens, depth, width, gemms), tokens=tokens, depth=depth,
        width=width, gemms=gemms, itemsize=2, experts=output.experts,
    )  # fmt: skip


def usable(gemm: str, trial: Trial) -> dict[str, float]:
    """The SQNR of each recipe, less those that would cast a stored weight again."""
    fitting = {
        name: sqnr
        for name, sqnr in trial.sqnr_db.items()
        if (cast := CANDIDATES[name].casts("output")["weight"])
        and cast.granularity == trial.stored_as
    }
    return fitting if fitting and gemm != "grad_weight" else trial.sqnr_db


def priced_as(trials: Mapping[str, Trial]) -> Linear:
    """At a GPU's batch size, and its own widths."""
    small = as_run(trials)
    return replace(small, tokens=max(small.tokens, LEAST_TOKENS * small.experts))


def everywhere(name: str | None, linear: Linear) -> Selection:
    return tuple((g, name if name and getattr(CANDIDATES[name], g) else None) for g in linear.gemms)


def choose(
    prices: Prices, trials: Mapping[str, Trial], min_sqnr_db: float, keeps_output: bool = False
) -> Selection:
    linear = priced_as(trials)
    allowed = tuple(
        (*(name for name, db in usable(gemm, trials[gemm]).items() if db >= min_sqnr_db), None)
        for gemm in linear.gemms
    )
    allowed = ((None,), *allowed[1:]) if keeps_output else allowed
    # A small model often stands in for a large one, so it is advised as if it were wide.
    depth, width = max(linear.depth, LEAST_FEATURES), max(linear.width, LEAST_FEATURES)
    return _cheapest(prices, replace(linear, depth=depth, width=width), allowed)


def loses(prices: Prices, trials: Mapping[str, Trial], choice: Selection) -> bool:
    """Whether `choice` converts any of a layer that is too narrow to gain by it."""
    linear = priced_as(trials)
    ours, plain = (prices.seconds(linear, x) for x in (choice, everywhere(None, linear)))
    return sum(ours.values()) > sum(plain.values())


def fp8_share(layers: Trials, choices: Mapping[str, Selection]) -> float:
    work = [(layers[key][gemm].flops, name) for key in layers for gemm, name in choices[key]]
    return sum(flops for flops, name in work if name) / sum(flops for flops, _ in work)


def loss_noises(layers: Trials, choices: Mapping[str, Selection]) -> dict[str, float]:
    return {
        key: trials["output"].loss_noise.get(dict(choices[key])["output"] or "", 0.0)
        for key, trials in layers.items()
    }


def loss_sqnr_db(loss: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(loss**2 / noise) if loss else -math.inf


def spare_the_loss(
    prices: Prices,
    layers: Trials,
    choices: Mapping[str, Selection],
    min_sqnr_db: float,
    loss: float,
    reserve: float,
) -> dict[str, Selection]:
    """New choices for the layers whose output GEMM adds most noise to the loss for its FLOPs."""
    noises = loss_noises(layers, choices)
    changed: dict[str, Selection] = {}
    left = sum(noises.values())
    for key in sorted(layers, key=lambda key: -noises[key] / layers[key]["output"].flops):
        if not noises[key] or loss_sqnr_db(loss, max(left, 0)) >= LOSS_FLOOR_DB:
            break
        kept = choose(prices, layers[key], min_sqnr_db, keeps_output=True)
        if fp8_share(layers, {**choices, **changed, key: kept}) >= 1 - reserve:
            changed[key] = kept
            left -= noises[key]
    return changed


@functools.lru_cache(maxsize=256)
def _cheapest(
    prices: Prices, linear: Linear, allowed: tuple[tuple[str | None, ...], ...]
) -> Selection:
    """A layer's GEMMs share casts, so they are chosen together."""
    choices = [
        tuple(zip(linear.gemms, names, strict=True)) for names in itertools.product(*allowed)
    ]
    return min(choices, key=lambda choice: sum(prices.seconds(linear, choice).values()))


@functools.cache
def recipe_of(choice: Selection) -> Recipe:
    """A GEMM that was not measured follows the output GEMM."""
    names = dict.fromkeys(GEMMS, dict(choice)["output"]) | dict(choice)
    output, grad_input, grad_weight = (
        getattr(CANDIDATES[name], gemm) if name else None for gemm, name in names.items()
    )
    return Recipe(output, grad_input, grad_weight)
