"""Delayed scaling: the amax history of one layer, in plain torch.

`history` has a row for each of input, weight and grad_output, newest first, with zeros for steps
that have not happened. Backward passes gather amaxes in `pending`, and the next forward pass
moves them into the history. So every call between two backward passes sees the same scales,
whether the layer is called twice or recomputed, and a call with no backward records nothing.

A stack of experts has a column of `pending` for each. They share out each row of `history`, so
the stored state has one shape whatever the weight is.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics.recipes import MAX_HISTORY, Delayed

# For each role: the least and the most that an amax may be, as a multiple of the history's.
# Weights do not vary with the batch, and e5m2 has the range to follow a gradient far down.
BOUNDS = ((2.0**-8, 2.0), (2.0**-8, 1.125), (2.0**-20, 2.0))
# The same for a limit that was worked out in advance. Nothing above it is clipped.
LIMIT = len(BOUNDS)
# `TIGHT + role` is for a history that cannot learn from a peak, so that it would clip every time:
# evaluation records nothing, and an expert gets other tokens at each step and keeps few steps.
# Clipping by 1/16 errs no more than rounding to e4m3 can. A weight keeps its bounds, as FSDP2's
# gathers scale it outside any graph.
TIGHT = LIMIT + 1
ALL_BOUNDS = (*BOUNDS, (2.0**-20, 1.0), (2.0**-8, 1.0625), BOUNDS[1], (2.0**-20, 1.0625))


def record(pending: Tensor, amaxes: Tensor) -> Tensor:
    """Zero, infinite and NaN amaxes leave `pending` as it is."""
    return torch.where((amaxes < math.inf) & (amaxes > pending), amaxes, pending)


def span(count: int) -> int:
    """How many steps each of `count` experts keeps."""
    return MAX_HISTORY >> (count - 1).bit_length()


def by_expert(history: Tensor, count: int) -> Tensor:
    """As [role, expert, age]. Unless `count` is a power of two, there are experts to spare."""
    return history.unflatten(-1, (-1, span(count)))


def advance(history: Tensor, pending: Tensor, new_step: Tensor) -> tuple[Tensor, Tensor]:
    """History and pending amaxes after a forward pass that does, or does not, start a step.

    A history that lies far above the new amax starts again.
    """
    newest = pending.view(len(BOUNDS), -1)
    own = by_expert(history, count := newest.shape[1])
    newest, largest = F.pad(newest, (0, own.shape[1] - count)), own.amax(dim=2)
    is_stale = torch.stack([newest[r] < largest[r] * least for r, (least, _) in enumerate(BOUNDS)])
    shifted = torch.cat([newest[..., None], torch.where(is_stale[..., None], 0, own[..., :-1])], 2)
    advanced = torch.where((new_step & (newest > 0))[..., None], shifted, own)
    return advanced.flatten(1), torch.where(new_step & (pending > 0), 0.0, pending)


def past_amaxes(history: Tensor, delayed: Delayed, count: int | None = None) -> Tensor:
    """The amax that each operand's scale comes from, or each expert's; zero without a history."""
    own = history if count is None else by_expert(history, count)[:, :count]
    return own[..., : window(delayed.history, delayed.algorithm)].amax(dim=-1)


def coming_past(rows: Tensor, pending: Tensor, delayed: Delayed, role: int) -> Tensor:
    """`past_amaxes` after the next `advance`, for `rows` of one role. It needs one launch."""
    ages = torch.arange(rows.shape[1], device=rows.device)
    reach = min(window(delayed.history, delayed.algorithm), rows.shape[1])
    kept = torch.where(ages < reach - (pending[:, None] > 0).int(), rows, 0.0).amax(dim=1)
    is_stale = (pending > 0) & (pending < rows.amax(dim=1) * BOUNDS[role][0])
    return torch.where(is_stale, pending, torch.maximum(kept, pending))


def window(length: int, algorithm: str) -> int:
    return length if algorithm == "max" else 1


def past_or_current(past: Tensor, current: Tensor, role: int) -> Tensor:
    """The amax to scale by: `past`, unless there is none or `current` is out of its bounds.

    `role` is a position in `ALL_BOUNDS`.
    """
    least, most = ALL_BOUNDS[role]
    is_too_small = (current > 0) & (current < past * least)
    is_too_large = (current > past * most) & (current < math.inf)
    return torch.where((past > 0) & ~is_too_small & ~is_too_large, past, current)


def amax_of_groups(past: Tensor, current: Tensor, role: int, margin: int) -> Tensor:
    """`past_or_current` for experts, whose scales and descales follow from this one number.

    So it holds the margin, and is not finite if `current` is not.
    """
    used = past_or_current(F.pad(past, (0, len(current) - len(past))), current, role)
    return torch.where(current < math.inf, used * 2.0**margin, current)
