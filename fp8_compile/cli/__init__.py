"""The `fp8-compile` command.

It exits with 0 if all is well, 1 if the answer is no, 2 if it was given something wrong, and 3 if
the model's code or ours raised. Once `run` has started a program, the exit code is the program's.
"""

import argparse
import contextlib
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from fp8_compile import __version__
from fp8_compile.advice.advise import DEFAULT_FLOOR_DB, DEFAULT_RESERVE
from fp8_compile.cli import factory, machine, models, run
from fp8_compile.cli.terminal import complain
from fp8_compile.config import RECIPE_CHOICES
from fp8_compile.errors import Fp8Error
from fp8_compile.hardware.targets import TARGETS

_COMMANDS = {
    "explain": (models.explain, "show what a GPU would run for a model, from its shapes alone"),
    "advise": (models.advise, "measure a model on a batch, and choose a recipe for each GEMM"),
    "doctor": (machine.doctor, "say what this machine runs natively, and check its results"),
    "targets": (machine.targets, "say which GEMM each recipe runs on each GPU that explain knows"),
    "calibrate": (machine.calibrate, "time this GPU, and use its rates in the speed model"),
}
_RUN = "run a Python program, with every torch.compile in it sent to the fp8 backend"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:
        ours, program = run.split(arguments[1:])
        given, unknown = parser.parse_known_args(["run", *ours])
        if unknown:
            complain(
                f"run has no flag {unknown[0]}. The program's flags go after its script or its "
                "`-m module`, and Python's before ours, as in `python -u -m fp8_compile run`."
            )
            return 2
        return run.run(given, program)
    given = parser.parse_args(arguments)
    if given.command is None:
        parser.print_help()
        return 0
    try:
        with contextlib.redirect_stdout(sys.stderr):  # whatever the user's model prints
            outcome = _COMMANDS[given.command][0](given)
    except Fp8Error as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        if "model" in given and not factory.is_factory(given.model):
            print("fp8-compile: For a batch of your own, give module:factory.", file=sys.stderr)
        return 3
    if outcome.data is not None:
        print(json.dumps(outcome.data, indent=2, allow_nan=False) if given.json else outcome.text)
    if outcome.failure:
        print(f"fp8-compile: {outcome.failure}", file=sys.stderr)
    return int(bool(outcome.failure))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fp8-compile", description='Tools for torch.compile(model, backend="fp8").'
    )
    parser.add_argument("--version", action="version", version=f"fp8-compile {__version__}")
    subparsers, commands = parser.add_subparsers(dest="command"), {}
    for name, (_, text) in _COMMANDS.items():
        commands[name] = subparsers.add_parser(name, help=text, description=text)
        commands[name].add_argument("--json", action="store_true", help="print JSON")
    _add_run(subparsers.add_parser("run", help=_RUN, description=_RUN, allow_abbrev=False))
    for name, length in (("explain", 4096), ("advise", 512)):
        add = commands[name].add_argument
        add("model", help="a Hugging Face name, a folder, or module:factory")
        add("--target", choices=TARGETS, default="h100", help="default: h100")
        add("--options", type=Path, metavar="FILE", help="the backend's options, as JSON")
        add("--batch-size", type=_positive, metavar="N", help="default: 2")
        add("--length", type=_positive, metavar="N", help=f"tokens a row; default: up to {length}")
        add("--inference", action="store_true", help="the forward pass alone")
        add("--html", type=Path, metavar="FILE", help="write the report as a page")
        commands[name].set_defaults(usual_length=length)
    add = commands["explain"].add_argument
    add(
        "--recipe",
        choices=RECIPE_CHOICES,
        help="for all layers, whatever --options says",
    )
    add(
        "--layers",
        type=_positive,
        metavar="N",
        help="list only the first N blocks and extrapolate, which is quicker",
    )
    add("--stored", action="store_true", help="store the weights in FP8 first")
    add("--decode", action="store_true", help="one new token a row, with a cache of --length")
    add("--attention", choices=("sdpa", "eager", "flex_attention"), help="default: the model's")
    add("--compare", action="store_true", help="rank the settings by modelled speed, with memory")
    add("--output", "-o", type=Path, metavar="FILE", help="write the fastest options as JSON")
    add = commands["advise"].add_argument
    add("--text", type=Path, metavar="FILE", help="to measure on; default: Python's documentation")
    add("--min-sqnr-db", type=float, metavar="DB", help=f"default: {DEFAULT_FLOOR_DB:g}")
    add(
        "--reserve", type=float, metavar="SHARE", help="of the FLOPs, to keep in high precision "
        f"where the loss is most sensitive; default: {DEFAULT_RESERVE:g}, or 0 with --min-sqnr-db",
    )  # fmt: skip
    add("--output", "-o", type=Path, metavar="FILE", help="write the advised options as JSON")
    return parser


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--recipe R] [--options FILE] [--report FILE] (script.py | -m module) [ARGS]"
    )
    add = parser.add_argument
    add("--recipe", choices=RECIPE_CHOICES, help="for all layers; default: auto")
    add("--options", type=Path, metavar="FILE", help="the backend's options, as JSON")
    add(
        "--report", type=Path, metavar="FILE", help="write the report at exit, as .html, .json, "
        ".jsonl or .txt; rank 0 writes it, or every rank if the name holds {rank}",
    )  # fmt: skip


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above zero, not {text!r}")
    return int(text)
