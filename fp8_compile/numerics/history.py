"""Delayed scaling: the amax history of one layer, in plain torch.

`history` has a row for each of input, weight and grad_output, newest first, with zeros for steps
that have not happened. Backward passes gather amaxes in `pending`, and the next forward pass
moves them into the history. So every call between two backward passes sees the same scales,
whether the layer is called twice or recomputed, and a call with no backward records nothing.

`history` is [role, age] and `pending` is [role]. For a stack of experts both have the expert as
their second dimension, and every rule holds for each expert alone.
"""

import math

import torch
from torch import Tensor

from fp8_compile.numerics.recipes import Delayed

# For each role: the least and the most that an amax may be, as a multiple of the history's.
# Weights do not vary with the batch, and e5m2 has the range to follow a gradient far down.
BOUNDS = ((2.0**-8, 2.0), (2.0**-8, 1.125), (2.0**-20, 2.0))


def record(pending: Tensor, amaxes: Tensor) -> Tensor:
    """Zero, infinite and NaN amaxes leave `pending` as it is."""
    return torch.where((amaxes < math.inf) & (amaxes > pending), amaxes, pending)


def advance(
    history: Tensor, pending: Tensor, new_step: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """History and pending amaxes after a forward pass that does, or does not, start a step.

    The third result is what scales come from: the largest amax of the newest `window` steps, or
    zero if there are none. A history that lies far above the new amax starts again.
    """
    moves, largest = new_step & (pending > 0), history.amax(dim=-1)
    is_stale = torch.stack([pending[r] < largest[r] * least for r, (least, _) in enumerate(BOUNDS)])
    older = torch.where(is_stale[..., None], 0, history[..., :-1])
    history = torch.where(moves[..., None], torch.cat([pending[..., None], older], -1), history)
    return history, torch.where(moves, 0.0, pending), history[..., :window].amax(dim=-1)


def coming_past(rows: Tensor, pending: Tensor, window: int, role: int) -> Tensor:
    """The third result of the next `advance`, for `rows` of one role. It needs one launch."""
    ages = torch.arange(rows.shape[-1], device=rows.device)
    reach = min(window, rows.shape[-1]) - (pending[..., None] > 0).int()
    kept = torch.where(ages < reach, rows, 0.0).amax(dim=-1)
    is_stale = (pending > 0) & (pending < rows.amax(dim=-1) * BOUNDS[role][0])
    return torch.where(is_stale, pending, torch.maximum(kept, pending))


def window(delayed: Delayed) -> int:
    """How many of the newest steps a scale comes from."""
    return delayed.history if delayed.algorithm == "max" else 1
