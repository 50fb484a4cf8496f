"""Naming a faster setting from the report's price of each layer, without generating its code."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp8_compile.cli.compare import recipes
from fp8_compile.cli.subject import Sample, Setting, Step
from fp8_compile.config import RECIPE_CHOICES, parse_options
from fp8_compile.diagnostics.records import GemmRecord, by_layer
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.linears import Linear, fastest_kernels, linear_seconds
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import TARGETS, Target, for_fp8_weight, kernel_for
from fp8_compile.ir.plan import EXACT_LOGITS, HEAD
from fp8_compile.numerics.auto import AUTO, for_plain, for_stored, to_store
from fp8_compile.numerics.recipes import Recipe
from fp8_compile.storage.weight import StoredWeight

_WORTH_A_CHANGE = 0.03  # of the step; an estimate without code cannot show less


class Change(NamedTuple):
    recipe: str | None = None
    converts_head: bool = False
    stores: bool = False

    @property
    def options(self) -> dict[str, Any]:
        recipe = {"recipe": self.recipe} if self.recipe else {}
        return recipe | ({"convert_head": "gradients"} if self.converts_head else {})


class Suggestion(NamedTuple):
    change: Change
    saved_share: float  # of the step

    def __str__(self) -> str:
        ways = ["weights stored in FP8 (--stored)"] * self.change.stores
        ways += [f"options={self.change.options}"] if self.change.options else []
        return (
            f"Faster: {' and '.join(ways)} would save about {self.saved_share:.0%} of the step, "
            "modelled for its layers. --compare generates and ranks each setting."
        )


def suggestion(step: Step, target: str, trains: bool) -> Suggestion | None:
    """The change that saves most, if any saves much. Each of its parts must earn its place."""
    layers = [(x.weight, layer) for x in step.samples for layer in _layers(x, step.setting)]
    chip, roofline = TARGETS[target], roofline_for(TARGETS[target])

    def seconds(change: Change) -> float:
        return sum(count * layer.seconds(change, chip, roofline) for count, layer in layers)

    now, whole = seconds(Change()), step.seconds
    # In training, what stored weights save depends on the calls for each optimizer step.
    flags = [(False, False), (True, False) if trains else (False, True)]
    names = [None, AUTO, *recipes(trains)]
    changes = (Change(name, *on) for name, on in itertools.product(names, flags))
    saved = {change: (now - seconds(change)) / whole for change in changes if whole}
    earned = {x: share - _WORTH_A_CHANGE * sum(map(bool, x)) for x, share in saved.items()}
    best = max(earned, key=earned.__getitem__, default=Change())
    return Suggestion(best, saved[best]) if any(best) else None


class _Layer(NamedTuple):
    """A layer that a change could reach."""

    records: dict[str, GemmRecord]  # by GEMM
    linear: Linear  # as the report has priced it, with the fusion and sharing of its casts
    weight: torch.Tensor
    recipe: str  # as the options name it
    policy: str | None

    def seconds(self, change: Change, target: Target, roofline: Roofline) -> float:
        is_head, name = _is_head(self.records), change.recipe or self.recipe
        linear, recipe = self._under(name, change)
        linear = linear.on(target, recipe)
        if is_changed := change.converts_head if is_head else change.recipe or change.stores:
            gemms = [gemm for gemm in self.records if not (is_head and gemm == "output")]
        else:
            gemms = [gemm for gemm, record in self.records.items() if record.converted]
        kernels = {
            gemm: kernel_for(target, recipe, gemm, torch.bfloat16, linear.experts)
            for gemm in gemms
            if all(recipe.casts(gemm).values())
        }
        required = kernels.keys() & {"output"} if linear.stored_as else set()
        for gemm in required:
            kernels[gemm] = for_fp8_weight(kernels[gemm], target, linear.tokens)
        if is_changed and (self.policy == "profitable" if self.policy else name == AUTO):
            kernels = fastest_kernels(roofline, linear, recipe, kernels, required)
        return sum(linear_seconds(roofline, linear, recipe, kernels).values())

    def _under(self, name: str, change: Change) -> tuple[Linear, Recipe]:
        """A weight that is stored is stored anew for another recipe."""
        linear, is_stored = self.linear, isinstance(self.weight, StoredWeight)
        if (change.stores and not _is_head(self.records)) or (change.recipe and is_stored):
            recipe = to_store(False) if name == AUTO else Recipe.named(name)
            cast = recipe.casts("output")["weight"]
            assert cast
            linear = replace(linear, weight_is_fp8=True, stored_as=cast.granularity)
            return linear if name != AUTO else replace(linear, stored_for="output"), recipe
        if name != AUTO:
            return linear, Recipe.named(name)
        if isinstance(self.weight, StoredWeight):
            return linear, for_stored(self.weight.held.layout).recipe
        return linear, for_plain(self.weight.shape).recipe


def _layers(sample: Sample, setting: Setting) -> Iterator[_Layer]:
    weights = dict(sample.model.named_parameters(remove_duplicate=False))
    usual, linears = parse_options(setting.options)[0].recipe, sample.found._linears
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
        if is_named and (could_convert or _is_head(records)):
            policy = setting.options.get("policy")
            yield _Layer(records, linears[path], weights[path], str(name), policy)


def _is_head(records: dict[str, GemmRecord]) -> bool:
    return records["output"].reason in (HEAD, EXACT_LOGITS)
