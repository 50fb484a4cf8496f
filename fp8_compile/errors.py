"""What we raise and warn."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any


class Fp8Error(Exception):
    """Base of every error that fp8_compile raises."""


class ConfigError(Fp8Error, ValueError):
    """An option or recipe is invalid, or does not fit this machine."""


class StateError(Fp8Error, ValueError):
    """Stored scaling state does not fit the model."""


class GraphError(Fp8Error):
    """A graph breaks a rule of its target, or would compute nonsense."""


class KernelError(Fp8Error):
    """This GPU computes wrongly, whichever way the work is given to it."""


class NoMemoryError(Fp8Error, RuntimeError):
    """A weight that is held in FP8 was asked for its memory. Libraries expect a RuntimeError."""


class Fp8Warning(UserWarning):
    """Category of every warning that fp8_compile issues."""


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.5) -> str | None:
    matches = difflib.get_close_matches(str(name).lower(), list(valid), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more if names else "nothing"


def require_choice(what: str, value: object, valid: Iterable[str]) -> None:
    choices = list(valid)
    if value in choices:
        return
    guess = nearest(value, choices)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise ConfigError(f"Unknown {what} {value!r}.{hint} Valid values: {', '.join(choices)}.")


def require_flag(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{what} must be True or False, not {value!r}.")


def require_int(what: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ConfigError(f"{what} must be an integer from {low} to {high}, not {value!r}.")


def optional_package(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = (error.name or name).partition(".")[0]
        raise Fp8Error(f"{needed_by} needs {package}: pip install {package}") from error
