"""Delayed scaling's state, updated in place for many layers in one launch."""

from collections.abc import Sequence

from fp8_compile.kernels.template import Kernel, LaunchConfig, Sizes, render
from fp8_compile.numerics.history import span
from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES

_CONFIGS = (LaunchConfig((("LENGTH", MAX_HISTORY),), warps=4),)


def advance_kernel(windows: Sequence[int], counts: Sequence[int]) -> Kernel:
    """Takes `new_step`, then for layer i `history_i`, `pending_i` and `past_i` (written).

    `counts` has each layer's experts, or 1.
    """
    layers = [(w, count, span(count)) for w, count in zip(windows, counts, strict=True)]
    return render(
        "fp8_advance", Sizes(), _CONFIGS, lambda _: len(windows) * len(ROLES),
        layers=layers, roles=len(ROLES),
    )  # fmt: skip


def record_kernel(counts: Sequence[int], slots: Sequence[int]) -> Kernel:
    """Takes each `pending_i`, then each `amax_j`; its slot counts through all the layers' roles."""
    places = [divmod(slot, len(ROLES)) for slot in slots]
    return render(
        "fp8_record", Sizes(), _CONFIGS, lambda _: len(counts), counts=counts, places=places
    )
