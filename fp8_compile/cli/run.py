"""The command that runs an unedited program under the fp8 backend."""

import atexit
import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import fp8_compile
from fp8_compile.cli import paths
from fp8_compile.cli.program import Program, hide_launcher_frames
from fp8_compile.cli.redirect import Redirect
from fp8_compile.cli.terminal import JSON_VERSION, complain, report_data
from fp8_compile.diagnostics.report import Report
from fp8_compile.errors import ConfigError, first_few
from fp8_compile.files import write_text
from fp8_compile.runtime import session

_OWN_FLAGS = ("--recipe", "--options", "--report")  # each takes one value
_RANK = "{rank}"
_FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".json": lambda report: json.dumps({"version": JSON_VERSION} | report_data(report), indent=2),
    ".jsonl": Report.to_jsonl,
    ".txt": lambda report: f"{report}\n",
}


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
    try:
        try:
            program = Program(command)
            options = paths.read_options(given.options) if given.options else {}
            if given.recipe:
                options |= {"recipe": given.recipe, "layer_recipes": {}}
            redirect = Redirect(options)
            ending = _Ending(redirect, given.report)
            _check_report(ending.report_path, given.report, given.options)
            redirect.install()
            program.prepare()
        except ConfigError as error:
            complain(error)
            return 2
        atexit.register(ending.finish)  # by then the program's threads and exit handlers are done
        try:
            program.run()
        except KeyboardInterrupt:
            # Python ends by SIGINT, as shells expect, only if nothing is imported from here on.
            atexit.unregister(ending.finish)
            ending.finish()
            raise
    except (Exception, KeyboardInterrupt):
        hide_launcher_frames()
        raise
    return 0


def _check_report(path: Path | None, given: Path | None, options: Path | None) -> None:
    if given and given.suffix.lower() not in _FORMATS:
        raise ConfigError(
            f"Cannot tell the report's format from {given}. End its name in {', '.join(_FORMATS)}."
        )
    if given and options and given.resolve() == options.resolve():
        raise ConfigError(f"The report would replace the options in {given}. Name another file.")
    while path and not path.parent.exists():  # the folder is made at exit, if not by the program
        path = path.parent
    paths.check_outputs(path)


class _Ending:
    """Writes the report, and says so if the run was not in FP8."""

    def __init__(self, redirect: Redirect, report: Path | None) -> None:
        self._redirect, self._process = redirect, os.getpid()
        self._folder, self._report = Path.cwd(), report  # the program may change its directory

    @property
    def report_path(self) -> Path | None:
        """Where this rank writes. Only rank 0 does, unless the name has a place for the rank."""
        name, rank = str(self._report), self._redirect.rank
        if self._report is None or (rank and _RANK not in name):
            return None
        return self._folder / name.replace(_RANK, str(rank))

    def finish(self) -> None:
        if os.getpid() != self._process:  # a child that the program forked
            return
        with contextlib.redirect_stderr(sys.__stderr__):  # the program may have closed its log
            self._publish(fp8_compile.report())

    def _publish(self, report: Report) -> None:
        if problem := self._problem(report):
            complain(problem)
        if path := self.report_path:
            try:
                write_text(path, _FORMATS[path.suffix.lower()](report))
            except OSError as error:
                complain(f"Cannot write {path}: {error.strerror}. Here is the report instead.")
                print(report, file=sys.stderr)

    def _problem(self, report: Report) -> str | None:
        if not self._redirect.is_installed:
            return (
                "The program called torch.compiler.set_stance, which undoes ours: what it compiled "
                "afterwards did not reach the fp8 backend. Use set_stance as a context manager."
            )
        if not self._redirect.graph_count:
            return (
                "Nothing was compiled in this process, so nothing ran in FP8. Switch on the "
                "program's own torch.compile setting. If it starts other processes to train, put "
                "`-m fp8_compile run` after that launcher, as in `torchrun -m fp8_compile run`."
            )
        if not session.current.has_converted:
            reasons = list(dict.fromkeys(gemm.reason for gemm in report.gemms if gemm.reason))
            cause = first_few(reasons) if reasons else "the compiled code has no GEMM"
            return (
                f"Nothing ran in FP8: {cause}. Have the program compile its model, and see "
                "--report for each GEMM."
            )
        return None
