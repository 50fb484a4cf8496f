"""The cheapest recipes by the speed model, and the layers that the loss cannot spare."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fp8_compile.advice.survey import CANDIDATES, Trial
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.hardware.linears import Linear, Priced
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import Target
from fp8_compile.numerics.recipes import GEMMS, Recipe, fewest_bits

# A laptop's batch is far smaller than a GPU's, and at its size launches would decide the order.
LEAST_TOKENS, LEAST_FEATURES = 16384, 4096
LOSS_FLOOR_DB = 30.0
Selection = Mapping[str, str | None]  # for each GEMM a recipe's name, or high precision


@dataclass(frozen=True)
class Prices:
    target: Target
    roofline: Roofline
    asked: Recipe  # if it is delayed or speculative, it stands in for tensorwise

    def of(self, linear: Linear, choice: Selection) -> Priced:
        recipe = recipe_of(choice)
        if recipe.name == "tensorwise" and (self.asked.speculative or self.asked.delayed):
            recipe = self.asked
        return Priced.on(self.target, self.roofline, linear, recipe, filter(choice.get, choice))


@dataclass(frozen=True)
class Layer:
    """A weight that has been measured, and the cheapest choice for it that reaches the floor."""

    trials: Mapping[str, Trial]  # by GEMM
    prices: Prices
    floor_db: float
    is_spared: bool = False  # its output GEMM stays in high precision, for the loss's sake

    @functools.cached_property
    def as_run(self) -> Linear:
        gemms, output = tuple(gemm for gemm in GEMMS if gemm in self.trials), self.trials["output"]
        tokens, depth, width = output.shape
        return replace(
            output.in_graph or Linear(tokens, depth, width, gemms), tokens=tokens, depth=depth,
            width=width, gemms=gemms, itemsize=2, experts=output.experts,
        )  # fmt: skip

    @property
    def at_gpu_batch(self) -> Linear:
        small = self.as_run
        return replace(small, tokens=max(small.tokens, LEAST_TOKENS * small.experts))

    @functools.cached_property
    def choice(self) -> Selection:
        linear = self.at_gpu_batch
        allowed = tuple(
            (*(name for name, db in self._sqnrs(gemm).items() if db >= self.floor_db), None)
            for gemm in linear.gemms
        )
        allowed = ((None,), *allowed[1:]) if self.is_spared else allowed
        # A small model often stands in for a large one, so it is advised as if it were wide.
        depth, width = max(linear.depth, LEAST_FEATURES), max(linear.width, LEAST_FEATURES)
        return _cheapest(self.prices, replace(linear, depth=depth, width=width), allowed)

    @property
    def loss_noise(self) -> float:
        return self.trials["output"].loss_noise.get(self.choice["output"] or "", 0.0)

    def priced(self, everywhere: str | None = None) -> Priced:
        """At a GPU's batch size: as chosen, or with one recipe `everywhere`."""
        choice = self.choice
        if everywhere:
            choice = {gemm: getattr(CANDIDATES[everywhere], gemm) and everywhere for gemm in choice}
        return self.prices.of(self.at_gpu_batch, choice)

    def as_advised(self, record: GemmRecord, recipe: Recipe) -> GemmRecord:
        """The survey's record of one of its GEMMs, as it would be on the target under `recipe`."""
        gemm, priced = record.gemm, self.prices.of(self.as_run, self.choice)
        record, sqnrs = with_price(record, priced, gemm), self._sqnrs(gemm)
        if name := self.choice[gemm]:
            record = replace(record, converted=True, reason=None, kernel=priced.kernels[gemm])
            record = replace(record, bits=fewest_bits(recipe, [gemm]))
            is_one_pass = recipe.delayed or recipe.speculative
            return replace(record, recipe=recipe.name if is_one_pass else name, sqnr_db=sqnrs[name])
        best, floor = max(sqnrs.values()), self.floor_db
        if self.is_spared and gemm == "output":
            reason = "the loss is sensitive to its rounding"
        elif best >= floor:
            reason = f"the recipes that reach {floor:g} dB are modelled to be slower than bfloat16"
        else:
            reason = f"no recipe reaches {floor:g} dB; the best gives {best:.1f}"
        return replace(record, reason=reason)

    def _sqnrs(self, gemm: str) -> dict[str, float]:
        """The SQNR of each recipe, less those that would cast a stored weight again."""
        trial = self.trials[gemm]
        fitting = {
            name: sqnr
            for name, sqnr in trial.sqnr_db.items()
            if (cast := CANDIDATES[name].casts("output")["weight"])
            and self.as_run.is_stored_as(cast)
        }
        return fitting if fitting and gemm != "grad_weight" else trial.sqnr_db


def with_price(record: GemmRecord, priced: Priced, gemm: str) -> GemmRecord:
    ours, bf16 = priced.seconds(gemm), priced.in_bf16().seconds(gemm)
    chip = priced.roofline.name
    return replace(record, modelled_on=chip, modelled_seconds=ours, modelled_bf16_seconds=bf16)


def fp8_share(layers: Collection[Layer]) -> float:
    work = [(x.trials[gemm].flops, name) for x in layers for gemm, name in x.choice.items()]
    return sum(flops for flops, name in work if name) / sum(flops for flops, _ in work)


def loss_sqnr_db(loss: float, layers: Collection[Layer]) -> float:
    if not (noise := sum(layer.loss_noise for layer in layers)):
        return math.inf
    return 10 * math.log10(loss**2 / noise) if loss else -math.inf


def spare_the_loss(layers: dict[str, Layer], loss: float, reserve: float) -> dict[str, Layer]:
    """`layers`, with those spared whose output GEMM adds most noise to the loss for its FLOPs."""
    by_noise = sorted(layers.items(), key=lambda x: -x[1].loss_noise / x[1].trials["output"].flops)
    for name, layer in by_noise:
        if not layer.loss_noise or loss_sqnr_db(loss, layers.values()) >= LOSS_FLOOR_DB:
            break
        spared = layers | {name: replace(layer, is_spared=True)}
        if fp8_share(spared.values()) >= 1 - reserve:
            layers = spared
    return layers


@functools.lru_cache(maxsize=256)
def _cheapest(
    prices: Prices, linear: Linear, allowed: tuple[tuple[str | None, ...], ...]
) -> Selection:
    """A layer's GEMMs share casts, so they are chosen together."""
    choices = (dict(zip(linear.gemms, x, strict=True)) for x in itertools.product(*allowed))
    return min(choices, key=lambda choice: prices.of(linear, choice).total())


def recipe_of(choice: Selection) -> Recipe:
    """A GEMM that was not measured follows the output GEMM."""
    names = {gemm: choice.get(gemm, choice["output"]) for gemm in GEMMS}
    output, grad_input, grad_weight = (
        getattr(CANDIDATES[name], gemm) if name else None for gemm, name in names.items()
    )
    return Recipe(output, grad_input, grad_weight)
