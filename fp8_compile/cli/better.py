"""Naming a faster setting from the report's price of each layer, without generating its code."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from fp8_compile.cli.compare import recipes
from fp8_compile.cli.subject import Sample, Setting, Step
from fp8_compile.config import RECIPE_CHOICES, Config, parse_options
from fp8_compile.diagnostics.records import GemmRecord, by_layer
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.linears import Linear, Priced
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import TARGETS, Target, takes_mx_stack
from fp8_compile.ir.plan import EXACT_LOGITS, HEAD
from fp8_compile.numerics.auto import AUTO, MX_EXPERTS, to_store
from fp8_compile.runtime.names import Directory, slots
from fp8_compile.runtime.planning import must_gain, predict_choice
from fp8_compile.storage.weight import StoredWeight

_WORTH_A_CHANGE = 0.03  # of the step; an estimate without code cannot show less


class Change(NamedTuple):
    recipe: str | None = None
    converts_head: bool = False
    stores: bool = False


def suggestion(step: Step, target: str, trains: bool) -> dict[str, Any] | None:
    """The JSON of the change that saves most, if any saves much. Each part must earn its place."""
    layers = [(x.times, layer) for x in step.samples for layer in _layers(x, step.setting)]
    chip, roofline = TARGETS[target], roofline_for(TARGETS[target])

    def seconds(change: Change) -> float:
        return sum(count * layer.priced(change, chip, roofline).total() for count, layer in layers)

    now, whole = seconds(Change()), step.seconds
    # In training, what stored weights save depends on the calls for each optimizer step.
    flags = [(False, False), (True, False) if trains else (False, True)]
    changes = (Change(name, *on) for name in (None, AUTO, *recipes(trains)) for on in flags)
    saved = {change: (now - seconds(change)) / whole for change in changes if whole}
    best = max(
        saved, key=lambda x: saved[x] - _WORTH_A_CHANGE * sum(map(bool, x)), default=Change()
    )
    if not any(best):
        return None
    options = {"recipe": best.recipe} if best.recipe else {}
    options |= {"convert_head": "gradients"} if best.converts_head else {}
    stored = step.setting.stored or best.stores
    return {"options": options, "saved_share": saved[best], "stored": stored}


def describe(faster: dict[str, Any], given: Setting) -> str:
    ways = ["stored weights (--stored)"] if faster["stored"] and not given.stored else []
    ways += [f"options={faster['options']}"] if faster["options"] else []
    return (
        f"Faster: {' and '.join(ways)} would save about {faster['saved_share']:.0%} of the step, "
        "modelled for its layers. --compare generates and ranks each setting."
    )


class _Layer(NamedTuple):
    """A layer that a change could reach."""

    records: dict[str, GemmRecord]  # by GEMM
    linear: Linear  # as the report has priced it, with the fusion and sharing of its casts
    weight: Tensor
    directory: Directory
    recipe: str  # as the options name it
    policy: str | None

    def priced(self, change: Change, target: Target, roofline: Roofline) -> Priced:
        config = Config(recipe=change.recipe or self.recipe, policy=self.policy)
        choice = predict_choice(self.directory, self.weight, config, target)
        linear, recipe, is_head = self.linear, choice.recipe, _is_head(self.records)
        # A weight that is stored is stored anew for another recipe.
        if (change.stores and not is_head) or (change.recipe and linear.stored_as):
            if config.recipe == AUTO:
                linear, recipe = (
                    replace(linear, stored_for="output"),
                    to_store(False, linear.experts > 1),
                )
            cast = recipe.casts("output")["weight"]
            assert cast
            linear = replace(linear, weight_is_fp8=True, stored_as=cast.granularity)
            if config.recipe == AUTO and takes_mx_stack(
                target, self.weight.shape, self.weight.dtype
            ):
                linear, recipe = replace(linear, serves_as_mx=True), MX_EXPERTS.recipe
        if is_changed := change.converts_head if is_head else change.recipe or change.stores:
            gemms = [gemm for gemm in self.records if not (is_head and gemm == "output")]
        else:
            gemms = [gemm for gemm, record in self.records.items() if record.converted]
        gemms = [gemm for gemm in gemms if all(recipe.casts(gemm).values())]
        priced = Priced.on(target, roofline, linear, recipe, gemms)
        if is_changed and must_gain(choice, config, target):
            return priced.fastest(("output",) if linear.stored_as and "output" in gemms else ())
        return priced


def _layers(sample: Sample, setting: Setting) -> Iterator[_Layer]:
    weights = {path: weight for path, _, _, weight in slots(sample.model)}
    usual, linears = parse_options(setting.options)[0].recipe, sample.found._linears
    directory = Directory(sample.model)
    for records in by_layer(sample.found.report.gemms):
        output = records.get("output")
        if output is None or (path := output.parameter or "") not in weights or path not in linears:
            continue
        if isinstance(weights[path], StoredWeight) and not setting.stored:
            continue  # a factory has stored it, in a layout that suits no other recipe
        converted = (x for x in records.values() if x.converted)
        name = next((AUTO if x.chosen_because else x.recipe for x in converted), usual)
        could_convert = any(x.converted or x.is_modelled_slower for x in records.values())
        is_named = isinstance(name, str) and name in RECIPE_CHOICES
        # A head's gradients in four bits would cost accuracy, which no suggestion may.
        if is_named and (could_convert or (_is_head(records) and name != "nvfp4")):
            policy = setting.options.get("policy")
            yield _Layer(records, linears[path], weights[path], directory, str(name), policy)


def _is_head(records: dict[str, GemmRecord]) -> bool:
    return records["output"].reason in (HEAD, EXACT_LOGITS)
