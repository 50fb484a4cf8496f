"""`explain --compare`: generate the code of each setting that could be fastest, and rank them."""

import json
from argparse import Namespace
from typing import Any

from rich import box
from rich.table import Table

from fp8_compile.cli.subject import Setting, Step, Subject
from fp8_compile.cli.terminal import JSON_VERSION, Outcome, as_text
from fp8_compile.config import Config, parse_options
from fp8_compile.errors import Fp8Error
from fp8_compile.hardware.chips import MIB
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir.plan import HEAD
from fp8_compile.numerics.recipes import RECIPE_NAMES, Recipe, fewest_bits
from fp8_compile.offline.explain import in_ms

_COMPARED = ("version", "recipe", "layer_recipes", "convert_head")
_TIE = 0.005  # of a step. The model cannot tell such settings apart, so the simpler one wins.
_HEADINGS = ("ms", "over unconverted", "weights, MiB", "saved for backward, MiB")
_DEFAULT, _UNCONVERTED = "default", "unconverted"
_NVFP4 = "nvfp4 (less accurate)"  # it is ranked, but never picked for a user


def recipes(trains: bool) -> list[str]:
    """The named FP8 recipes. Without gradients, only one of those that differ in nothing else."""
    by_effect: dict[object, str] = {}
    for name in RECIPE_NAMES:
        recipe = Recipe.named(name)
        forward = recipe.output, recipe.delayed, recipe.speculative
        if fewest_bits(recipe) == 8:
            by_effect.setdefault(name if trains else forward, name)
    return list(by_effect.values())


def compare(given: Namespace, asked: Setting) -> Outcome:
    subject = Subject(given, asked.options)
    steps, refusals = _generate(subject, asked)
    baseline, plain_bytes = steps[_DEFAULT].whole.baseline, subject.plain_weight_bytes
    unconverted = Step(Setting({}), [], baseline, plain_bytes, 0.0)
    ranked = sorted((steps | {_UNCONVERTED: unconverted}).items(), key=lambda x: x[1].seconds)
    rows = [_row(name, step, baseline.modelled_seconds) for name, step in ranked]
    notes = [f"{name} cannot run: {why}" for name, why in refusals.items()] + subject.caveats
    if any(step.update_seconds for step in steps.values()):
        notes.append(
            "Stored weights are charged for float32 master weights, and for casting them at each "
            "call. With gradient accumulation, that cast runs once for each optimizer step."
        )
    if _NVFP4 in steps:
        notes.append(
            "nvfp4 has about four times FP8's rounding error, so it is not picked here. "
            "advise --min-sqnr-db finds the layers that bear it."
        )
    winner, failure = None, None
    if not any(step.converts for step in steps.values()):
        failure = "No GEMM of this model would run in FP8. explain alone gives the reasons."
    else:
        winner = _fastest(steps)
        notes += _verdict(winner, steps[winner], unconverted, given)
        if given.output:
            given.output.write_text(json.dumps(_stored(steps[winner].setting), indent=2) + "\n")
    data = {"version": JSON_VERSION, "target": given.target, "layers": subject.layers}
    data |= {"settings": rows, "fastest": winner, "refused": refusals, "caveats": subject.caveats}
    return Outcome(data, as_text(_table(subject, rows), "\n".join(notes)), failure)


def _generate(subject: Subject, asked: Setting) -> tuple[dict[str, Step], dict[str, str]]:
    """Each setting's step, from the simplest on; and why any other cannot run.

    The head's gradients and stored weights are tried with the default and the fastest recipe.
    In inference, where storing takes away most of a recipe's casts, every recipe is stored.
    """
    common = {key: value for key, value in asked.options.items() if key not in _COMPARED}
    plain = {_DEFAULT: Setting(common)}
    plain |= {name: Setting(common | {"recipe": name}) for name in recipes(subject.trains)}
    steps: dict[str, Step] = {}
    refusals: dict[str, str] = {}

    def generate(what: str, settings: dict[str, Setting]) -> None:
        for number, (name, setting) in enumerate(settings.items(), 1):
            try:
                steps[name] = subject.step(setting, f"{what}, {number} of {len(settings)}: {name}")
            except Fp8Error as error:
                if name == _DEFAULT:
                    raise
                refusals[name] = str(error)

    generate("Recipes", plain)
    best = [_DEFAULT, _fastest(steps)] if subject.trains else list(steps)
    gemms = steps[_DEFAULT].whole.report.gemms
    has_head = any(gemm.reason == HEAD and gemm.gemm != "output" for gemm in gemms)
    variants = {}
    for name in best:
        options = plain[name].options
        variants[f"{name}, stored weights"] = Setting(options, stored=True)
        if has_head:
            options = options | {"convert_head": "gradients"}
            variants[f"{name}, head's gradients"] = Setting(options)
            variants[f"{name}, head's gradients, stored weights"] = Setting(options, stored=True)
    if not any(_are_alike(asked, each) for each in (plain | variants).values()):
        variants["as given"] = asked
    if TARGETS[subject.given.target].has_nvfp4_units:
        four_bits = Setting(common | {"recipe": "nvfp4"})
        variants |= {} if _are_alike(asked, four_bits) else {_NVFP4: four_bits}
    generate("Variants", variants)
    return steps, refusals


def _are_alike(first: Setting, second: Setting) -> bool:
    return first.stored == second.stored and _stored(first) == _stored(second)


def _fastest(steps: dict[str, Step]) -> str:
    """The first that ties with the fastest."""
    seconds = {name: step.seconds for name, step in steps.items() if name != _NVFP4}
    limit = (1 + _TIE) * min(seconds.values())
    return next(name for name in seconds if seconds[name] <= limit)


def _stored(setting: Setting) -> dict[str, Any]:
    """Its options as a file has them: the version, the recipe, and what is not the default."""
    config, inductors = parse_options(setting.options)
    own, usual = (json.loads(x.to_json()) for x in (config, Config(recipe=config.recipe)))
    kept = {key: x for key, x in own.items() if key in ("version", "recipe") or x != usual[key]}
    return kept | inductors


def _row(name: str, step: Step, unconverted_seconds: float) -> dict[str, Any]:
    return {
        "name": name,
        "options": None if name == _UNCONVERTED else _stored(step.setting),
        "stored": step.setting.stored,
        "converts": step.converts,
        "modelled_seconds": step.seconds,
        "optimizer_step_seconds": step.update_seconds,
        "modelled_speedup": unconverted_seconds / step.seconds if step.seconds else 1.0,
        "weight_bytes": step.weight_bytes,
        "saved_bytes": step.whole.saved_bytes,
    }


def _table(subject: Subject, rows: list[dict[str, Any]]) -> Table:
    title = f"One step on {subject.given.target}. Time is modelled, not timed; memory is counted"
    title += f"\nExtrapolated to all {subject.depth} layers" * subject.is_extrapolated
    table = Table("setting", title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    for row in rows:
        is_idle = row["options"] and not row["converts"]
        time = in_ms(row["modelled_seconds"])
        if update := row["optimizer_step_seconds"]:
            time = f"(cast: {in_ms(update)}) {time}"
        table.add_row(
            row["name"] + (" (converts nothing)" if is_idle else ""),
            time,
            f"{row['modelled_speedup']:.2f}x",
            *(f"{row[size] / MIB:.0f}" for size in ("weight_bytes", "saved_bytes")),
        )
    return table


def _verdict(name: str, step: Step, unconverted: Step, given: Namespace) -> list[str]:
    options = {key: value for key, value in _stored(step.setting).items() if key != "version"}
    lines = [f"Fastest: {name}, with options={options}."]
    if not step.converts:
        lines += ["It converts nothing, as FP8 is modelled to lose at these sizes."]
    if step.setting.stored:
        lines += ["Call fp8_compile.quantize_parameters(model, options) before compiling."]
    if step.update_seconds:
        lines += ["Train with fp8_compile.with_master_weights(optimizer)."]
    if step.converts and step.seconds > unconverted.seconds:
        lines += ["It is still slower than the model unconverted."]
    where = f"are in {given.output}" if given.output else "are not saved; pass --output FILE"
    return [*lines, f"The options {where}. Accuracy is not compared here; advise measures it."]
