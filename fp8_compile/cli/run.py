"""The command that runs an unedited program under the fp8 backend."""

import base64
import json
import os
import tempfile
import zlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp8_compile.cli import paths
from fp8_compile.cli.ending import FORMATS, Ending, announced_rank, report_path
from fp8_compile.cli.program import Program, hide_launcher_frames
from fp8_compile.cli.redirect import Redirect
from fp8_compile.cli.startup import sitecustomize
from fp8_compile.cli.terminal import complain
from fp8_compile.errors import ConfigError

_OWN_FLAGS = ("--recipe", "--options", "--report")  # each takes one value


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the program with its own. argparse would look into those too."""
    end = 0
    while end < len(arguments) and arguments[end].startswith("-") and arguments[end] != "-m":
        if arguments[end] == "--":
            return list(arguments[:end]), list(arguments[end + 1 :])
        end += 2 if arguments[end] in _OWN_FLAGS else 1
    return list(arguments[:end]), list(arguments[end:])


def run(given: Namespace, command: Sequence[str]) -> int:
    """Return 2 if the program cannot start. What it raises, SystemExit too, is left to Python."""
    ending = None
    try:
        try:
            program = Program(command)
            options = paths.read_options(given.options) if given.options else {}
            if given.recipe:
                options |= {"recipe": given.recipe, "layer_recipes": {}}
            # The program may change its directory.
            report = str(given.report.absolute()) if given.report else None
            _check_report(report_path(report, announced_rank()), given.report, given.options)
            Redirect(options).install()
            program.prepare()
        except ConfigError as error:
            complain(error)
            return 2
        folder = tempfile.mkdtemp(prefix="fp8-compile-run-")
        _hand_down({"options": options, "report": report, "folder": folder})
        ending = Ending(report, Path(folder))
        ending.lead()
        program.run()
    except (Exception, KeyboardInterrupt) as error:
        hide_launcher_frames()
        if ending and isinstance(error, KeyboardInterrupt):
            # Python ends by SIGINT, as shells expect, only if nothing is imported from here on.
            ending.finish()
        raise
    return 0


def _hand_down(settings: dict[str, Any]) -> None:
    """Have each Python process that is started from now on call `join`."""
    # Linux limits a variable to 128 KiB, and advice names each layer.
    packed = base64.b64encode(zlib.compress(json.dumps(settings).encode()))
    os.environ[sitecustomize.SETTINGS] = packed.decode()
    search_path = [sitecustomize.FOLDER, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


def join(settings: str) -> None:
    """Cover a process that the program has started, with the settings that it has inherited."""
    inherited = json.loads(zlib.decompress(base64.b64decode(settings)))
    Redirect(inherited["options"]).install()
    Ending(inherited["report"], Path(inherited["folder"]))


def _check_report(path: Path | None, given: Path | None, options: Path | None) -> None:
    if given and given.suffix.lower() not in FORMATS:
        raise ConfigError(
            f"Cannot tell the report's format from {given}. End its name in {', '.join(FORMATS)}."
        )
    if given and options and given.resolve() == options.resolve():
        raise ConfigError(f"The report would replace the options in {given}. Name another file.")
    while path and not path.parent.exists():  # the folder is made at exit, if not by the program
        path = path.parent
    paths.check_outputs(path)
