"""Delayed scaling's state, updated in place for many layers in one launch."""

from collections.abc import Sequence

from fp8_compile.kernels.template import Kernel, LaunchConfig, Sizes, render
from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES

_CONFIGS = (LaunchConfig((("LENGTH", MAX_HISTORY),), warps=4),)


def advance_kernel(windows: Sequence[int]) -> Kernel:
    """Takes `new_step`, then for layer i `history_i`, `pending_i` and `past_i` (written)."""
    return render(
        "fp8_advance", Sizes(), _CONFIGS, lambda _: len(windows) * len(ROLES),
        windows=windows, roles=len(ROLES),
    )  # fmt: skip


def record_kernel(layers: int, slots: Sequence[int]) -> Kernel:
    """Takes each `pending_i`, then each `amax_j`; its slot counts through all the layers' roles."""
    places = [divmod(slot, len(ROLES)) for slot in slots]
    return render("fp8_record", Sizes(), _CONFIGS, lambda _: layers, layers=layers, places=places)
