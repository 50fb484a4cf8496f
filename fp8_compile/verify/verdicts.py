"""What the checks have found: kept on disk for later runs, and told to the user in this one."""

import contextlib
import json
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from fp8_compile._torch import gpus, inductor
from fp8_compile.errors import Fp8Warning
from fp8_compile.files import digest, source_digest, write_json

_VERSION = 1


class Outcome(NamedTuple):
    subject: str
    notice: str | None = None  # unless it passed
    is_final: bool = True  # or it is too early to warn


outcomes: dict[Hashable, Outcome] = {}
_ignores_earlier_runs = False


def verdict(subject: str, device: torch.device, find_fault: Callable[[], str | None]) -> str | None:
    """`find_fault()`, or what it gave before for this `subject`, GPU, driver and assembler."""
    key = digest(source_digest(), gpus.description(device), subject)
    path = inductor.cache_directory() / "fp8_compile" / "verdicts" / f"{key}.json"
    if not (_ignores_earlier_runs or inductor.setting({}, "force_disable_caches")):
        with contextlib.suppress(OSError, ValueError):
            match json.loads(path.read_text(encoding="utf-8")):
                case {"version": version, "fault": str() | None as fault} if version == _VERSION:
                    return fault
    fault = find_fault()
    with contextlib.suppress(OSError):  # it is only checked again
        write_json(path, {"version": _VERSION, "fault": fault})
    return fault


@contextlib.contextmanager
def afresh() -> Iterator[list[Outcome]]:
    """A context in which no verdict is taken from the disk. It ends by listing its outcomes."""
    global _ignores_earlier_runs
    _ignores_earlier_runs, earlier, found = True, dict(outcomes), list[Outcome]()
    try:
        yield found
    finally:
        _ignores_earlier_runs = False
        found += [each for key, each in outcomes.items() if key not in earlier]


def note_pass(key: Hashable, subject: str) -> None:
    outcomes[key] = Outcome(subject)


def note_fault(key: Hashable, subject: str, device: torch.device, fault: str, remedy: str) -> None:
    notice = f"{subject} failed its check on {gpus.description(device)}: {fault}. {remedy}"
    _note(key, Outcome(subject, notice))


def note_unchecked(key: Hashable, subject: str, why: str, is_final: bool = True) -> None:
    _note(key, Outcome(subject, f"{subject} ran unchecked: {why}.", is_final))


def _note(key: Hashable, outcome: Outcome) -> None:
    is_new, outcomes[key] = outcomes.get(key) != outcome, outcome
    if is_new and outcome.is_final:
        warnings.warn(str(outcome.notice), Fp8Warning, stacklevel=1)


def notices() -> tuple[str, ...]:
    """Of each kernel in this process that has failed its check, or has run without one."""
    return tuple(dict.fromkeys(each.notice for each in list(outcomes.values()) if each.notice))
