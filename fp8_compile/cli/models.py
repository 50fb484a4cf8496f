"""The commands about a model: explain and advise."""

import dataclasses
import json
import math
import os
import re
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

import fp8_compile
from fp8_compile.cli import factory, hugging_face
from fp8_compile.cli.terminal import JSON_VERSION, Outcome, as_text, working
from fp8_compile.config import options_from_json, parse_options
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.diagnostics.report import Report, table_of
from fp8_compile.errors import ConfigError
from fp8_compile.offline.explain import figures
from fp8_compile.targets import TARGETS

_FIGURES = ("launches", "traffic_bytes", "saved_bytes", "modelled_seconds")
_NOTHING = "No GEMM of this model would run in FP8. The report gives the reasons."


def explain(given: Namespace) -> Outcome:
    options = _options(given)
    if given.recipe:
        options |= {"recipe": given.recipe, "layer_recipes": ()}
    _check_outputs(given.html)
    model, inputs, kwargs = _workload(given, hugging_face.without_weights, "layers")
    with (
        working(f"Generating the code for {given.target}"),
        torch.set_grad_enabled(not given.inference),
    ):
        found = fp8_compile.explain(
            model, *inputs, target=given.target, options=options, kwargs=kwargs
        )
    with working("Generating the same without FP8"):
        baseline = found.baseline
    if given.html:
        given.html.write_text(found.to_html())
    data = {"version": JSON_VERSION, "target": given.target}
    data |= {name: getattr(found, name) for name in _FIGURES}
    data["baseline"] = {name: getattr(baseline, name) for name in _FIGURES}
    data["layers"] = given.layers
    caveat = "\nWith --layers, the figures are for the layers listed." if given.layers else ""
    return _outcome(found.report, data, figures(found) + caveat)


def advise(given: Namespace) -> Outcome:
    options = _options(given)
    _check_outputs(given.html, given.output)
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
    try:
        config, settings = parse_options(usual | options_from_json(given.options.read_bytes()))
    except OSError as error:
        raise ConfigError(f"Cannot read {given.options}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"{given.options}: {error}") from error
    return dict(config) | settings


def _check_outputs(*paths: Path | None) -> None:
    """Before the work, which takes minutes."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ConfigError(
                f"Cannot write {path}. Name a file in a folder that you can write to."
            )


def _outcome(report: Report, data: dict[str, Any], summary: str) -> Outcome:
    rows = [json.loads(line) for line in report.to_jsonl().splitlines()]
    data |= {"gemms": rows, "uncompiled": report.uncompiled}
    failure = None if any(record.converted for record in report.gemms) else _NOTHING
    return Outcome(data, as_text(table_of(report, _folded(report.gemms)), summary), failure)


def _folded(records: list[GemmRecord]) -> list[GemmRecord]:
    """One row for the same layer of all the blocks in which it fares alike, with the worst SQNR."""
    layers: dict[tuple[str, str | None], list[GemmRecord]] = defaultdict(list)
    for record in records:
        layers[record.fqn, record.parameter].append(record)
    alike: dict[Any, list[list[GemmRecord]]] = defaultdict(list)
    for layer in layers.values():
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", layer[0].label)
        alike[pattern, tuple((r.gemm, r.shape, r.recipe, r.reason) for r in layer)].append(layer)
    folded = []
    for number, ((pattern, _), group) in enumerate(alike.items()):
        name = f"{pattern} ({len(group)})" if len(group) > 1 else group[0][0].label
        for same in zip(*group, strict=True):
            worst = min(same, key=lambda record: record.sqnr_db or math.inf)
            folded.append(dataclasses.replace(worst, fqn=name, parameter=str(number)))
    return folded
