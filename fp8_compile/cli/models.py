"""The commands about a model: explain and advise."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch

import fp8_compile
from fp8_compile.cli import better, factory, hugging_face
from fp8_compile.cli.compare import compare
from fp8_compile.cli.paths import check_outputs, read_options
from fp8_compile.cli.subject import TOTALS, Setting, Subject
from fp8_compile.cli.terminal import JSON_VERSION, Outcome, as_text, report_data, working
from fp8_compile.diagnostics.records import GemmRecord, folded
from fp8_compile.diagnostics.report import Report, table_of
from fp8_compile.errors import ConfigError
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.offline.explain import Explanation, figures, in_ms

_NOTHING = "No GEMM of this model would run in FP8. The report gives the reasons."


def explain(given: Namespace) -> Outcome:
    options = _options(given)
    if given.recipe:
        options |= {"recipe": given.recipe, "layer_recipes": ()}
    if given.compare and given.html:
        raise ConfigError("--html shows one setting. Leave out --compare, or --html.")
    if given.output and not given.compare:
        raise ConfigError("--output saves the fastest of the settings compared. Add --compare.")
    check_outputs(given.html, given.output)
    setting = Setting(options, given.stored)
    if given.compare:
        return compare(given, setting)
    subject = Subject(given, options)
    step = subject.step(setting, f"Generating the code for {given.target}")
    listed, whole = step.samples[0].found, step.whole
    data = {"version": JSON_VERSION, "target": given.target, "layers": given.layers}
    data |= _figures(listed) | {"baseline": _figures(listed.baseline)}
    lines = [figures(whole), *subject.caveats]
    if subject.is_extrapolated:
        data["extrapolated"] = {"layers": subject.depth, "baseline": _figures(whole.baseline)}
        data["extrapolated"] |= _figures(whole)
        lines.append(f"The table lists only the first {given.layers} of them.")
        if not step.converts and any(gemm.is_modelled_slower for gemm in step.gemms):
            lines.append("Nothing would gain. To convert it anyway, set 'policy' to 'all'.")
    if step.update_seconds:
        lines.append(
            f"Each optimizer step adds {in_ms(step.update_seconds)} ms, to cast master weights."
        )
    data |= {"optimizer_step_seconds": step.update_seconds, "caveats": subject.caveats}
    data["faster"] = better.suggestion(step, given.target, subject.trains)
    if data["faster"]:
        lines.append(better.describe(data["faster"], setting))
    if given.html:
        given.html.write_text(whole.to_html())
    return _outcome(whole.report, data, "\n".join(lines), step.gemms)


def _figures(found: Explanation) -> dict[str, Any]:
    parts = {"modelled_parts": found.modelled_parts._asdict()}
    return {name: getattr(found, name) for name in TOTALS} | parts


def advise(given: Namespace) -> Outcome:
    options = _options(given)
    check_outputs(given.html, given.output)
    model, inputs, kwargs = _with_weights(given)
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
    return _outcome(advice.report, data, f"{advice}\nThe options {where}.", advice.report.gemms)


def _with_weights(given: Namespace) -> factory.Workload:
    with working(f"Loading {given.model}"):
        if factory.is_factory(given.model):
            return factory.for_command(given, ("batch_size", "length", "text"))
        model, batch = hugging_face.pretrained(given)
        return model, (), batch


def _options(given: Namespace) -> dict[str, Any]:
    usual = {"flavor": TARGETS[given.target].flavor}
    return read_options(given.options, usual) if given.options else usual


def _outcome(
    report: Report, data: dict[str, Any], summary: str, gemms: Sequence[GemmRecord]
) -> Outcome:
    """`gemms` are those of the whole model, of which `report` may list a part."""
    data |= report_data(report)
    # That nothing would gain is an answer, and a warning has said how to convert it anyway.
    is_answer = any(each.converted or each.is_modelled_slower for each in gemms)
    failure = None if is_answer else _NOTHING
    return Outcome(data, as_text(table_of(report, folded(report.gemms)), summary), failure)
