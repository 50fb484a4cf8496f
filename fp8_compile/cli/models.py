"""The commands about a model: explain and advise."""

import functools
import json
import math
from argparse import Namespace
from typing import Any

import torch

import fp8_compile
from fp8_compile.cli import factory, hugging_face
from fp8_compile.cli.paths import check_outputs, read_options
from fp8_compile.cli.terminal import JSON_VERSION, Outcome, as_text, report_data, working
from fp8_compile.config import parse_options
from fp8_compile.diagnostics.records import folded
from fp8_compile.diagnostics.report import Report, table_of
from fp8_compile.errors import ConfigError
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.offline.depth import TOTALS, at_full_depth
from fp8_compile.offline.explain import Explanation, figures

_NOTHING = "No GEMM of this model would run in FP8. The report gives the reasons."


def explain(given: Namespace) -> Outcome:
    options = _options(given)
    if given.recipe:
        options |= {"recipe": given.recipe, "layer_recipes": ()}
    check_outputs(given.html)

    @functools.cache
    def explained(layers: int | None) -> Explanation:
        make = functools.partial(hugging_face.without_weights, layers=layers)
        model, inputs, kwargs = _workload(given, make, "layers")
        with (
            working(f"Generating the code for {given.target}"),
            torch.set_grad_enabled(not given.inference),
        ):
            found = fp8_compile.explain(
                model, *inputs, target=given.target, options=options, kwargs=kwargs
            )
        with working("Generating the same without FP8"):
            _ = found.baseline
        return found

    found = explained(given.layers)
    data = {"version": JSON_VERSION, "target": given.target, "layers": given.layers}
    data |= _figures(found) | {"baseline": _figures(found.baseline)}
    kinds, caveat = hugging_face.layer_kinds(given) if given.layers else [], ""
    if len(kinds) > (given.layers or 0):
        found = at_full_depth(explained, given.layers, kinds)
        data["extrapolated"] = {"layers": len(kinds), "baseline": _figures(found.baseline)}
        data["extrapolated"] |= _figures(found)
        caveat = f"\nThe table lists only the first {given.layers}."
    if given.html:
        given.html.write_text(found.to_html())
    return _outcome(found.report, data, figures(found) + caveat)


def _figures(found: Explanation) -> dict[str, Any]:
    parts = {"modelled_parts": found.modelled_parts._asdict()}
    return {name: getattr(found, name) for name in TOTALS} | parts


def advise(given: Namespace) -> Outcome:
    options = _options(given)
    check_outputs(given.html, given.output)
    model, inputs, kwargs = _workload(given, hugging_face.pretrained, "text")
    with working("Tracing and measuring"), torch.set_grad_enabled(not given.inference):
        advice = fp8_compile.advise(
            model, *inputs, target=given.target, options=options, min_sqnr_db=given.min_sqnr_db,
            reserve=given.reserve, kwargs=kwargs,
        )  # fmt: skip
    if given.output:
        given.output.write_text(advice.to_json() + "\n")
    if given.html:
        given.html.write_text(advice.report.to_html())
    data = {"version": JSON_VERSION, "target": given.target, "min_sqnr_db": advice.min_sqnr_db}
    data |= {"fp8_share": advice.fp8_share, "modelled_seconds": advice.modelled_seconds}
    is_finite = advice.loss_sqnr_db is not None and math.isfinite(advice.loss_sqnr_db)
    data["loss_sqnr_db"] = advice.loss_sqnr_db if is_finite else None
    data["options"] = json.loads(advice.to_json())
    where = f"are in {given.output}" if given.output else "are not saved; pass --output FILE"
    return _outcome(advice.report, data, f"{advice}\nThe options {where}.")


def _workload(given: Namespace, from_hugging_face: Any, own_flag: str) -> factory.Workload:
    with working(f"Loading {given.model}"):
        if not factory.is_factory(given.model):
            model, batch = from_hugging_face(given)
            return model, (), batch
        for flag in ("batch_size", "length", own_flag):
            if getattr(given, flag):
                raise ConfigError(
                    f"--{flag.replace('_', '-')} is for Hugging Face models. Set it in the factory."
                )
        model, inputs, kwargs = factory.make(given.model)
        return model.eval() if given.inference else model, inputs, kwargs


def _options(given: Namespace) -> dict[str, Any]:
    usual = {"flavor": TARGETS[given.target].flavor}
    if not given.options:
        return usual
    config, settings = parse_options(read_options(given.options, usual))
    return dict(config) | settings


def _outcome(report: Report, data: dict[str, Any], summary: str) -> Outcome:
    data |= report_data(report)
    # That nothing would gain is an answer, and a warning has said how to convert it anyway.
    is_answer = any(each.converted or each.is_modelled_slower for each in report.gemms)
    failure = None if is_answer else _NOTHING
    return Outcome(data, as_text(table_of(report, folded(report.gemms)), summary), failure)
