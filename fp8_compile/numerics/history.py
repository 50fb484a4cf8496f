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

# For each role: the least and the most that an amax may be, as a multiple of the history's.
# Weights move slowly, and e5m2 has the range to follow a gradient far down.
BOUNDS = ((2.0**-8, 64.0), (2.0**-8, 2.0), (2.0**-20, 64.0))
# The same for a limit that was worked out in advance. Nothing above it is clipped.
LIMIT = len(BOUNDS)
ALL_BOUNDS = (*BOUNDS, (2.0**-20, 1.0))


def record(pending: Tensor, amaxes: Tensor) -> Tensor:
    """Zero, infinite and NaN amaxes leave `pending` as it is."""
    return torch.where((amaxes < math.inf) & (amaxes > pending), amaxes, pending)


def advance(history: Tensor, pending: Tensor, new_step: Tensor) -> tuple[Tensor, Tensor]:
    """History and pending amaxes after a forward pass that does, or does not, start a step.

    A history that lies far above the new amax starts again.
    """
    largest = history.amax(dim=-1)
    is_stale = [pending[..., r] < largest[..., r] * least for r, (least, _) in enumerate(BOUNDS)]
    kept = torch.where(torch.stack(is_stale, -1)[..., None], 0, history[..., :-1])
    shifted, moves = torch.cat([pending[..., None], kept], -1), new_step & (pending > 0)
    return torch.where(moves[..., None], shifted, history), torch.where(moves, 0.0, pending)


def past_amaxes(history: Tensor, delayed: Delayed) -> Tensor:
    """The amax that each operand's scale comes from; zero where there is no history."""
    return history[..., : window(delayed.history, delayed.algorithm)].amax(dim=-1)


def window(length: int, algorithm: str) -> int:
    return length if algorithm == "max" else 1


def past_or_current(past: Tensor, current: Tensor, role: int) -> Tensor:
    """The amax to scale by: `past`, unless there is none or `current` is out of its bounds."""
    least, most = ALL_BOUNDS[role]
    is_too_small = (current > 0) & (current < past * least)
    is_too_large = (current > past * most) & (current < math.inf)
    return torch.where((past > 0) & ~is_too_small & ~is_too_large, past, current)
