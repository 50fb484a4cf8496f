"""`advise`: the cheapest recipe for each layer and GEMM that is accurate enough on a batch."""

import dataclasses
import glob
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fp8_compile.advice import choose
from fp8_compile.advice.choose import Layer, Prices
from fp8_compile.advice.survey import (
    Survey,
    WeightGemm,
    asked_recipe,
    named_speculative,
    weight_gemm_of,
)
from fp8_compile.config import (
    JSON_VERSION,
    Config,
    options_from_json,
    parse_options,
    recipe_option_to_data,
)
from fp8_compile.diagnostics.records import GemmRecord, formats
from fp8_compile.diagnostics.report import Report
from fp8_compile.errors import ConfigError, require_choice
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.linears import Linear
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir.plan import SURVEYED
from fp8_compile.numerics.recipes import Recipe, fewest_bits, recipe_to_data
from fp8_compile.runtime.names import require_module
from fp8_compile.runtime.notices import uncompiled_message

DEFAULT_FLOOR_DB = 20.0
DEFAULT_RESERVE = 0.1
HIGH_PRECISION = "high precision"


@dataclass(frozen=True)
class Advice:
    options: dict[str, Any]  # plain data, for torch.compile
    target: str
    min_sqnr_db: float
    report: Report  # each GEMM as advised
    sqnr_db: dict[WeightGemm, dict[str, float]] = field(repr=False)  # under each recipe
    fp8_share: float  # of the FLOPs of the GEMMs that were measured; with any in NVFP4
    loss_sqnr_db: float | None  # estimated, of one token's loss; None without a backward pass
    # Of those GEMMs, with a large batch: as "advised", and with one recipe everywhere.
    modelled_seconds: dict[str, float]
    _too_narrow: int = field(default=0, kw_only=True)  # layers that are advised FP8, and lose by it

    def to_json(self) -> str:
        """The options. `json.loads` of this goes straight into `torch.compile`."""
        return json.dumps({"version": JSON_VERSION} | self.options, indent=2)

    def __str__(self) -> str:
        measured = [each for each in self.report.gemms if weight_gemm_of(each) in self.sqnr_db]
        counts = Counter(each.recipe or HIGH_PRECISION for each in measured).most_common()
        seconds = self.modelled_seconds
        speeds = (f"{name} {seconds[HIGH_PRECISION] / x:.2f}x" for name, x in seconds.items())
        lines = [
            f"For {self.target}, at {self.min_sqnr_db:g} dB or more, the GEMMs are: "
            + ", ".join(f"{count} {name}" for name, count in counts) + ".",
            f"{self.fp8_share:.1%} of their FLOPs are in {formats(measured)}.",
            f"Modelled, not timed, for those GEMMs and their casts at {choose.LEAST_TOKENS} tokens "
            f"or more: {', '.join(speeds)}.",
        ]  # fmt: skip
        if self._too_narrow:
            lines.append(
                f"Layers that are too narrow to gain by it: {self._too_narrow}. "
                'Add "policy": "profitable" to leave those in high precision.'
            )
        if self.loss_sqnr_db is None:
            lines.append("There was no loss, so no gradient was measured. loss_fn gives one.")
        else:
            lines.append(f"A token's loss is estimated to keep {self.loss_sqnr_db:.1f} dB of SQNR.")
        if self.report.uncompiled:
            lines.append(uncompiled_message(self.report.uncompiled))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def advise(
    model: nn.Module,
    *inputs: Any,
    target: str = "h100",
    loss_fn: Callable[[Any], Tensor] | None = None,
    options: Mapping[str, Any] | Config | None = None,
    min_sqnr_db: float | None = None,
    reserve: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Advice:
    """Run `model(*inputs, **kwargs)` on a copy, and choose recipes for `target`. Needs no GPU.

    The backward pass is measured too if there is a loss: `loss_fn(output)`, the output's `loss`,
    or a scalar output. Up to `reserve` of the FLOPs then stay in high precision where the loss is
    most sensitive. The defaults are 20 dB and 0.1, but a floor that is given has no reserve.
    NVFP4 is tried where `target` has its units, if a floor is given or `options` name it.
    """
    model = require_module(model, "advise")
    require_choice("target", target, TARGETS)
    config, settings = parse_options(options)
    if reserve is None:
        reserve = DEFAULT_RESERVE if min_sqnr_db is None else 0.0
    floor = DEFAULT_FLOOR_DB if min_sqnr_db is None else min_sqnr_db
    _check(model, loss_fn, floor, reserve)
    chip = TARGETS[target]
    if chip.flavor != config.flavor:
        raise ConfigError(f"{target} computes in {chip.flavor} FP8. Set flavor={chip.flavor!r}.")
    # Four bits can pass the default floor, and still cost far more than the FP8 that it is set for.
    allows_nvfp4 = min_sqnr_db is not None or fewest_bits(asked_recipe(config)) == 4
    survey = Survey(config, allows_nvfp4 and chip.has_nvfp4_units)
    survey.run(model, inputs, kwargs or {}, loss_fn)
    found = survey.session.report()
    if not survey.trials:
        reasons = "; ".join(dict.fromkeys(str(each.reason) for each in found.gemms))
        raise ConfigError(
            f"There is nothing to advise on. {uncompiled_message(found.uncompiled)}"
            if found.uncompiled
            else f"There is nothing to advise on: {reasons or 'no matrix multiplication ran'}. "
            "Check the batch, and the skip and only options."
        )

    configured = chip.configured(config.flavor, None, config.gemm)
    prices = Prices(configured, roofline_for(chip), asked_recipe(config))
    layers = {}
    for name, trials in survey.trials.items():
        asked = survey.asked[trials["output"].experts > 1]
        layers[name] = Layer(trials, dataclasses.replace(prices, asked=asked), floor)
    layers = choose.spare_the_loss(layers, survey.loss, reserve)
    recipes = {name: _recipe(layer, survey.stacks.get(name, 1)) for name, layer in layers.items()}
    has_gradients = any(len(trials) > 1 for trials in survey.trials.values())
    records = []
    for record in found.gemms:  # which include the GEMMs of backward graphs that never ran
        name, gemm = weight_gemm_of(record)
        if record.reason != SURVEYED and (has_gradients or gemm == "output"):
            records.append(_unconverted(record, prices))
        elif gemm in survey.trials.get(name, ()):
            records.append(layers[name].as_advised(record, recipes[name]))
    advised, chosen = _options(config, recipes) | settings, [x.priced() for x in layers.values()]
    return Advice(
        advised,
        target,
        floor,
        dataclasses.replace(found, gemms=records, options={"version": JSON_VERSION} | advised),
        {(name, gemm): x.sqnr_db for name in layers for gemm, x in layers[name].trials.items()},
        choose.fp8_share(layers.values()),
        choose.loss_sqnr_db(survey.loss, layers.values()) if has_gradients else None,
        _totals(layers.values(), survey.candidates),
        _too_narrow=sum(each.total() > each.converting(()).total() for each in chosen),
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _check(model: nn.Module, loss_fn: object, floor: float, reserve: float) -> None:
    if not _is_number(floor):
        raise ConfigError(f"min_sqnr_db must be a number of decibels, such as 20, not {floor!r}.")
    if not (_is_number(reserve) and 0 <= reserve <= 1):
        raise ConfigError(f"reserve must be a share from 0 to 1, such as 0.1, not {reserve!r}.")
    if loss_fn is not None and not callable(loss_fn):
        raise ConfigError(f"loss_fn must be a function of the model's output, not {loss_fn!r}.")
    if any(weight.is_meta for weight in model.parameters()):
        raise ConfigError(
            "advise() measures values, and the meta device has none. Load the weights."
        )


def _recipe(layer: Layer, matrices: int) -> Recipe:
    """Its choice as a recipe. Delayed or speculative scaling, if asked for, is its tensorwise."""
    recipe, asked = choose.recipe_of(layer.choice), layer.prices.asked
    if recipe.name != "tensorwise":
        return recipe
    if asked.speculative:
        return named_speculative(asked)
    # Only a stack that runs as one grouped GEMM has a history for each expert.
    has_history = matrices == layer.as_run.experts
    return dataclasses.replace(recipe, delayed=asked.delayed) if has_history else recipe


def _unconverted(record: GemmRecord, prices: Prices) -> GemmRecord:
    """The record of a GEMM that the options leave alone, with its time on the target."""
    sizes = [size for size in record.shape if isinstance(size, int)]
    if record.parameter is None or len(sizes) != 3:
        return record
    linear = Linear(sizes[0], sizes[1], sizes[2], ("output",))
    return choose.with_price(record, prices.of(linear, {"output": None}), "output")


def _options(config: Config, recipes: dict[str, Recipe]) -> dict[str, Any]:
    """Every measured layer is listed, so the given recipes are left with those that did not run."""
    listed = {glob.escape(name): recipe_to_data(recipe) for name, recipe in recipes.items()}
    for pattern, given in config.layer_recipes:
        listed.setdefault(pattern, recipe_option_to_data(given))
    return options_from_json(config.to_json()) | {"layer_recipes": listed}


def _totals(layers: Iterable[Layer], recipes: Collection[str]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for layer in layers:
        ways = {"advised": layer.priced()} | {name: layer.priced(name) for name in recipes}
        for name, priced in (ways | {HIGH_PRECISION: ways["advised"].in_bf16()}).items():
            totals[name] += layer.trials["output"].calls * priced.total()
    return dict(totals)
