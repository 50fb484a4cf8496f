"""The commands about machines: doctor, targets and calibrate."""

import dataclasses
from argparse import Namespace
from importlib import metadata
from typing import Any

import torch
from rich.table import Table

from fp8_compile import __version__
from fp8_compile.cli import checks
from fp8_compile.cli.terminal import JSON_VERSION, Outcome, as_text, working
from fp8_compile.hardware.calibrate import calibrate as time_rates
from fp8_compile.hardware.calibration import save_calibration
from fp8_compile.hardware.targets import TARGETS, Target, detect, kernel_for
from fp8_compile.numerics.recipes import RECIPE_NAMES, Recipe


def targets(given: Namespace) -> Outcome:
    return _described(list(TARGETS.values()))


def doctor(given: Namespace) -> Outcome:
    devices = _devices()
    described, results = _described([detect(device) for device in devices]), []
    for target, device in {detect(device): device for device in reversed(devices)}.items():
        with working(f"Compiling and checking each recipe on {target.name}"):
            results += checks.run(device)
    lines = [f"{'ok' if c.passed else 'FAILED':7}{c.device}: {c.name}: {c.found}" for c in results]
    if not any(detect(device).native for device in devices):
        lines.append("With no FP8 units, this checked the emulation. No Triton kernel was run.")
    failed = [check for check in results if not check.passed]
    advice = "Do not train in FP8 here."
    if all(check.is_worked_around for check in failed):
        advice = "The results were right all the same. Do not pass verify=False here."
    return Outcome(
        (described.data or {}) | {"checks": list(map(dataclasses.asdict, results))},
        "\n".join([described.text, "", *lines]),
        f"{len(failed)} of {len(results)} checks failed. {advice}" if failed else None,
    )


def calibrate(given: Namespace) -> Outcome:
    device = _devices()[0]
    if not detect(device).native:
        return Outcome(None, failure="calibrate needs a GPU with FP8 units, and found none.")
    with working("Timing"):
        measured = time_rates(device)
    path = save_calibration(measured)
    return Outcome(
        measured.rates(),
        f"Timed on {measured.name}: {measured.bf16_rate / 1e12:.0f} bfloat16 and "
        f"{measured.fp8_rate / 1e12:.0f} FP8 TFLOP/s, {measured.bandwidth / 1e12:.2f} TB/s, "
        f"{measured.launch_seconds * 1e6:.1f} us a launch. Saved in {path}.",
    )


def _devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus or [torch.device("cpu")]


def _described(chips: list[Target]) -> Outcome:
    triton = next(iter(metadata.packages_distributions().get("triton", [])), None)
    versions = {
        "fp8_compile": __version__,
        "torch": str(torch.__version__),
        "triton": triton and metadata.version(triton),
    }
    facts = [_facts(chip) for chip in chips]
    table = Table("", *(chip.name for chip in chips), box=None, pad_edge=False)
    table.add_row("architecture", *(chip.arch for chip in chips))
    table.add_row("native flavor", *(chip.flavor or "none" for chip in chips))
    for name in RECIPE_NAMES:
        table.add_row(name, *(each["gemms"][name] for each in facts))
    installed = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    data = {"version": JSON_VERSION, "versions": versions, "targets": facts}
    return Outcome(data, as_text(installed, table))


def _facts(chip: Target) -> dict[str, Any]:
    gemms = {n: kernel_for(chip, Recipe.named(n), "output", torch.bfloat16) for n in RECIPE_NAMES}
    return {"name": chip.name, "arch": chip.arch, "flavor": chip.flavor, "gemms": gemms}
