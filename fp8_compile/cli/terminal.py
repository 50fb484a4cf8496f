"""What a command hands back, and its progress meanwhile."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from fp8_compile.diagnostics.records import weight_gemms
from fp8_compile.diagnostics.report import Report, plain_text

JSON_VERSION = 1
_WIDTH_OF_A_FILE = 160


@dataclass(frozen=True)
class Outcome:
    data: dict[str, Any] | None
    text: str = ""
    failure: str | None = None


def complain(problem: object) -> None:
    """Print one line to standard error."""
    print(f"fp8-compile: {' '.join(str(problem).split())}", file=sys.stderr)


def report_data(report: Report) -> dict[str, Any]:
    """A report's part of a command's JSON."""
    rows = [json.loads(line) for line in report.to_jsonl().splitlines()]
    counted = weight_gemms(report.gemms)
    return {
        "gemms": rows,
        "weight_gemms": {"converted": sum(x.converted for x in counted), "total": len(counted)},
        "uncompiled": report.uncompiled,
        "kernel_notices": list(report.kernel_notices),
    }


def as_text(*renderables: Any) -> str:
    """Laid out for the terminal, if there is one."""
    terminal = Console(stderr=True)
    width = terminal.width if terminal.is_terminal else _WIDTH_OF_A_FILE
    return plain_text(*renderables, width=width)


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """A spinner with the time so far, or one line if there is no terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.out(f"{task}...")
        yield
        return
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        progress.add_task(escape(task))
        yield
