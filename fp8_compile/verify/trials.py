"""Trying one implementation of some work against its twin."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8_compile.verify.compare import mismatch
from fp8_compile.verify.twins.base import Arguments, Twin


def find_fault(
    run: Callable[[Arguments], object],
    twin: Twin,
    arguments: Arguments,
    on_host: bool = False,
    makes_up: bool = True,
) -> str | None:
    """What `run` gets wrong on inputs like `arguments`, if anything. No input is changed.

    The twin computes on their device, or `on_host`. `Twin.trials` describes `makes_up`.
    """
    for before, after, pieces in twin.trials(arguments, makes_up):
        run(after)
        if on_host:
            before, after = _on_host(before), _on_host(after)
        if fault := mismatch(pieces(before, after)):
            return fault
    return None


def _on_host(arguments: Arguments) -> Arguments:
    return {name: x.cpu() if isinstance(x, Tensor) else x for name, x in arguments.items()}


def is_lack_of_memory(error: Exception) -> bool:
    """Torch's own, or a library's."""
    return isinstance(error, torch.OutOfMemoryError) or "ALLOC_FAILED" in str(error)


def first_line(error: Exception) -> str:
    if is_lack_of_memory(error):
        return "there was no memory for the check"
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
