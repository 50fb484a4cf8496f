"""The `fp8-compile` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from fp8_compile import __version__
from fp8_compile.diagnostics.calibrate import calibrate
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import RECIPE_NAMES, Recipe
from fp8_compile.roofline import save_calibration
from fp8_compile.targets import TARGETS, Target, detect, route


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fp8-compile", description='Tools for torch.compile(model, backend="fp8").'
    )
    parser.add_argument("--version", action="version", version=f"fp8-compile {__version__}")
    commands = parser.add_subparsers(dest="command")
    for name, text in (
        ("doctor", "say which GEMM each recipe runs on this machine"),
        ("targets", "say the same for each GPU that explain() knows"),
        ("calibrate", "time this GPU, and use its rates in the speed model from now on"),
    ):
        command = commands.add_parser(name, help=text, description=text)
        command.add_argument("--json", action="store_true", help="print JSON")
    given = parser.parse_args(arguments)
    if given.command is None:
        parser.print_help()
        return 0
    if given.command == "calibrate":
        return _calibrate(given.json)
    targets = _local_targets() if given.command == "doctor" else list(TARGETS.values())
    facts = {"versions": _versions(), "targets": [_describe(target) for target in targets]}
    if given.json:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts)
    return 0


def _calibrate(as_json: bool) -> int:
    if not _local_targets()[0].native:
        print("calibrate needs a GPU with FP8 units, and found none.", file=sys.stderr)
        return 1
    measured = calibrate(torch.device("cuda", 0))
    path = save_calibration(measured)
    text = (
        f"Timed on {measured.name}: {measured.bf16_rate / 1e12:.0f} bfloat16 and "
        f"{measured.fp8_rate / 1e12:.0f} FP8 TFLOP/s, {measured.bandwidth / 1e12:.2f} TB/s, "
        f"{measured.launch_seconds * 1e6:.1f} us a launch. Saved in {path}."
    )
    print(json.dumps(dataclasses.asdict(measured), indent=2) if as_json else text)
    return 0


def _local_targets() -> list[Target]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [detect(device) for device in gpus or [torch.device("cpu")]]


def _versions() -> dict[str, str | None]:
    triton = next(iter(metadata.packages_distributions().get("triton", [])), None)
    return {
        "fp8_compile": __version__,
        "torch": str(torch.__version__),
        "triton": triton and metadata.version(triton),
    }


def _describe(target: Target) -> dict[str, Any]:
    kernels = {}
    for name in RECIPE_NAMES:
        a, b = (
            Layout(format_for(cast.format, target.flavor or "ocp"), cast.granularity, "exact")
            for cast in Recipe.named(name).casts("output").values()
            if cast
        )
        kernels[name] = route(target, a, b, torch.bfloat16).kernel
    return {"name": target.name, "arch": target.arch, "flavor": target.flavor, "gemms": kernels}


def _show(facts: dict[str, Any]) -> None:
    targets = facts["targets"]
    table = Table("", *(target["name"] for target in targets), box=None, pad_edge=False)
    table.add_row("architecture", *(target["arch"] for target in targets))
    table.add_row("native flavor", *(target["flavor"] or "none" for target in targets))
    for name in RECIPE_NAMES:
        table.add_row(name, *(target["gemms"][name] for target in targets))
    console = Console(highlight=False)
    console.print(", ".join(f"{name} {v or 'missing'}" for name, v in facts["versions"].items()))
    console.print(table)
