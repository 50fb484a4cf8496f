"""Delayed scaling's state, updated in place for many layers in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8_compile.kernels.template import Kernel, LaunchConfig, ceil_div, render
from fp8_compile.numerics.history import BOUNDS
from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES

_CONFIGS = (LaunchConfig((("LENGTH", MAX_HISTORY),), warps=4),)


class History(NamedTuple):
    """One layer's. It has a row of `steps` amaxes for each role and expert."""

    experts: int  # one for a linear
    steps: int
    window: int

    @property
    def padded_steps(self) -> int:
        return 1 << (self.steps - 1).bit_length()

    @property
    def programs(self) -> int:
        """Each takes as many whole rows as fit in `LENGTH`, however many experts there are."""
        return int(ceil_div(len(ROLES) * self.experts, MAX_HISTORY // self.padded_steps))


def advance_kernel(histories: Sequence[History]) -> Kernel:
    """Takes `new_step`, then for layer i `history_i`, `pending_i` and `past_i` (written)."""
    programs = sum(each.programs for each in histories)
    pointers = [f"{x}_{i}" for i in range(len(histories)) for x in ("history", "pending", "past")]
    body = render("fp8_advance", histories=histories, roles=len(ROLES), bounds=BOUNDS)
    return Kernel(
        "fp8_advance", ["new_step", *pointers], pointers, {}, body, _CONFIGS, lambda _: programs
    )


def record_kernel(counts: Sequence[int], slots: Sequence[int]) -> Kernel:
    """Takes each `pending_i`, then each `amax_j`; its slot counts through all the layers' roles."""
    places = [divmod(slot, len(ROLES)) for slot in slots]
    pointers = [f"pending_{i}" for i in range(len(counts))] + [
        f"amax_{j}" for j in range(len(slots))
    ]
    body = render("fp8_record", counts=counts, places=places)
    return Kernel(
        "fp8_record", pointers, pointers[: len(counts)], {}, body, _CONFIGS, lambda _: len(counts)
    )
