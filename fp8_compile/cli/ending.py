"""What each process of `fp8-compile run` does last: it writes its report, and says what ran.

Those that the program started leave what they have to say in a folder, from which the first
process makes one line for all.
"""

import contextlib
import dataclasses
import json
import multiprocessing.util
import os
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from torch import distributed, nn

from fp8_compile.cli import closing_line, sigterm
from fp8_compile.cli.closing_line import Summary
from fp8_compile.cli.terminal import JSON_VERSION, complain, report_data
from fp8_compile.diagnostics.records import weight_gemms
from fp8_compile.diagnostics.report import Report
from fp8_compile.files import write_text
from fp8_compile.runtime import layers, names, session


def _as_json(report: Report) -> str:
    data = {"version": JSON_VERSION} | report_data(report) | {"options": report.options}
    return json.dumps(data, indent=2)


FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".json": _as_json,
    ".jsonl": Report.to_jsonl,
    ".txt": lambda report: f"{report}\n",
}
_RANK = "{rank}"
_SECONDS_FOR_OTHERS = 5  # Lightning's first rank does not wait for the rest to end


def announced_rank() -> int:
    """The rank that a launcher has given this process, before it has a process group."""
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() else 0


def report_path(pattern: str | None, rank: int) -> Path | None:
    """Where this rank writes. Only rank 0 does, unless the name has a place for the rank."""
    if pattern is None or (rank and _RANK not in pattern):
        return None
    return Path(pattern.replace(_RANK, str(rank)))


class Ending:
    """`report` is an absolute path, and `folder` is shared by the processes of the run."""

    def __init__(self, report: str | None, folder: Path) -> None:
        self._report, self._folder = report, folder
        self._first_process: int | None = None
        self._due_in: int | None = None  # the process that has yet to finish; a fork has not
        self._has_compiled = False
        self._rank: int | None = None
        self._lock = threading.Lock()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layers: list[tuple[str, layers.Layer]] = []  # these outlive their model
        session.current.on_new_layers = self._note_compiled_code

    def lead(self) -> None:
        """Make this the first process, which speaks for all, whether or not it compiles."""
        self._first_process = os.getpid()
        self._schedule()

    def _schedule(self) -> None:
        self._due_in, self._lock = os.getpid(), threading.Lock()
        # This comes after the program's threads, exit handlers and `multiprocessing` children.
        # Unlike `atexit`, it also works in a fork of `multiprocessing`.
        multiprocessing.util.Finalize(None, self.finish, exitpriority=-1)
        sigterm.before_termination(self.finish)
        if self._due_in != self._first_process:
            with contextlib.suppress(OSError):  # the first process has ended, or is elsewhere
                self._own_file.touch()

    @property
    def _own_file(self) -> Path:
        return self._folder / str(os.getpid())

    def _note_compiled_code(self) -> None:
        self._has_compiled = True
        if self._due_in != os.getpid():
            self._schedule()
        if distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()  # the group is gone by the end
        for model in names.roots():
            if model not in self._models:
                self._models.add(model)
                self._layers += layers.linear_layers(model)

    def finish(self) -> None:
        if self._due_in != os.getpid():
            return
        # The program may have closed its log.
        with sigterm.ignored(), self._lock, contextlib.redirect_stderr(sys.__stderr__):
            if self._due_in is not None:
                self._publish()
            self._due_in = None

    def _publish(self) -> None:
        report = session.current.report()
        # Also the layers around the compiled blocks, such as a head.
        outside = [path for path, layer in self._layers if not layer.is_compiled]
        report = dataclasses.replace(
            report, uncompiled=[*dict.fromkeys(outside + report.uncompiled)]
        )
        rank = announced_rank() if self._rank is None else self._rank
        text = closing_line.describe(report, session.current.has_converted)
        own = Summary(rank, text, bool(weight_gemms(report.gemms)))
        if own.has_gemms:
            self._write(report, rank)
        if os.getpid() != self._first_process:
            self._hand_in(own)
            return
        others = self._collect()
        if not any(each.has_gemms for each in (own, *others)):  # or a launcher would overwrite it
            self._write(report, rank)
        complain(closing_line.of_all([own] * self._has_compiled + others))

    def _write(self, report: Report, rank: int) -> None:
        if path := report_path(self._report, rank):
            try:
                write_text(path, FORMATS[path.suffix.lower()](report))
            except OSError as error:
                complain(f"Cannot write {path}: {error.strerror}. Here is the report instead.")
                print(report, file=sys.stderr)

    def _hand_in(self, summary: Summary) -> None:
        try:
            self._own_file.write_text(json.dumps(summary))
        except OSError:  # nobody is left to speak for this process
            complain(closing_line.of_all([summary]))

    def _collect(self) -> list[Summary]:
        """What the other processes that have compiled say, once they have ended."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHERS
        summaries = [_wait_for(path, deadline) for path in self._folder.glob("*")]
        shutil.rmtree(self._folder, ignore_errors=True)
        return summaries


def _wait_for(path: Path, deadline: float) -> Summary:
    while True:
        with contextlib.suppress(OSError, ValueError):  # it is empty until its process ends
            return Summary(*json.loads(path.read_text()))
        if time.monotonic() > deadline:
            return Summary(0, closing_line.NO_ANSWER, has_gemms=True)
        time.sleep(0.05)
