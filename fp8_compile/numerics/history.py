"""Delayed scaling: the amax history of one layer, in plain torch.

`history` has a row for each of input, weight and grad_output, newest first, with zeros for steps
that have not happened. Backward passes gather amaxes in `pending`, and the next forward pass
moves them into the history. So every call between two backward passes sees the same scales,
whether the layer is called twice or recomputed, and a call with no backward records nothing.
"""

import math

import torch
from torch import Tensor

from fp8_compile.numerics.recipes import Delayed


def record(pending: Tensor, amaxes: Tensor) -> Tensor:
    """Zero, infinite and NaN amaxes leave `pending` as it is."""
    return torch.where((amaxes < math.inf) & (amaxes > pending), amaxes, pending)


def advance(history: Tensor, pending: Tensor, new_step: Tensor) -> tuple[Tensor, Tensor]:
    """History and pending amaxes after a forward pass that does, or does not, start a step."""
    shifted = torch.cat([pending[:, None], history[:, :-1]], dim=1)
    moves = new_step & (pending > 0)
    return torch.where(moves[:, None], shifted, history), torch.where(moves, 0.0, pending)


def past_amaxes(history: Tensor, delayed: Delayed) -> Tensor:
    """The amax that each operand's scale comes from; zero where there is no history."""
    return history[:, : window(delayed.history, delayed.algorithm)].amax(dim=1)


def window(length: int, algorithm: str) -> int:
    return length if algorithm == "max" else 1


def past_or_current(past: Tensor, current: Tensor) -> Tensor:
    return torch.where(past > 0, past, current)
