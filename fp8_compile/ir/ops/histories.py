"""The operators that update delayed scaling's state. `numerics/history.py` has the rules."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.registry import INLINED, define, first_like, no_result
from fp8_compile.kernels.history import History, advance_kernel, record_kernel
from fp8_compile.numerics import history as rules
from fp8_compile.numerics.recipes import ROLES

_updating = threading.Lock()  # of state on a CPU, where no kernel does it with atomics


@define(traits=INLINED)
def advance(
    history: Tensor, pending: Tensor, new_step: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    return rules.advance(history, pending, new_step, window)


def _own(amax: Tensor, pending: Tensor) -> Tensor:
    """Without that of the rows after the last expert's."""
    return amax[: pending.shape[1]] if amax.dim() else amax


@define(first_like, INLINED)
def record(pending: Tensor, amaxes: list[Tensor], rows: list[int]) -> Tensor:
    slots = torch.arange(len(pending), device=pending.device).view(-1, *[1] * (pending.dim() - 1))
    for observed, row in zip(amaxes, rows, strict=True):
        pending = rules.record(pending, torch.where(slots == row, _own(observed, pending), 0.0))
    return pending


def _counts(pendings: Sequence[Buffer]) -> list[int]:
    return [math.prod(lowering.sizes(each)[1:]) for each in pendings]


def _pasts_like(histories: list[Tensor], pendings: list[Tensor], *rest: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in pendings]


def _numbered(**lists: Sequence[Buffer]) -> dict[str, Buffer]:
    return {f"{name}_{i}": each for name, items in lists.items() for i, each in enumerate(items)}


def _lower_advance(
    histories: Sequence[Buffer], pendings: Sequence[Buffer], new_step: Buffer, windows: list[int]
) -> list[Buffer]:
    pasts = [lowering.empty(each, torch.float32, lowering.sizes(each)) for each in pendings]
    if lowering.has_triton(new_step):
        buffers = _numbered(history=histories, pending=pendings, past=pasts)
        steps = [lowering.sizes(each)[-1] for each in histories]
        kernel = advance_kernel(list(map(History, _counts(pendings), steps, windows)))
        add_kernels([(kernel, buffers | {"new_step": new_step})], "advance", windows=list(windows))
    else:
        lowering.call_eagerly(advance_into, histories, pendings, new_step, windows, pasts)
    return pasts


@define(_pasts_like, lower=_lower_advance, writes=("histories", "pendings"))
def advance_all(
    histories: list[Tensor], pendings: list[Tensor], new_step: Tensor, windows: list[int]
) -> list[Tensor]:
    """`advance` in place. Returns each one's past amaxes."""
    advance_into(histories, pendings, new_step, windows, pasts := _pasts_like(histories, pendings))
    return pasts


@define(no_result, writes=("histories", "pendings", "pasts"))
def advance_into(
    histories: list[Tensor],
    pendings: list[Tensor],
    new_step: Tensor,
    windows: list[int],
    pasts: list[Tensor],
) -> None:
    """The form of `advance_all` that Inductor can call."""
    for old, pending, window, past in zip(histories, pendings, windows, pasts, strict=True):
        with _updating:
            results = rules.advance(old, pending, new_step, window)
            for state, new in zip((old, pending, past), results, strict=True):
                state.data.copy_(new)  # a graph that awaits its backward pass has saved `state`


def _lower_record(pendings: Sequence[Buffer], amaxes: Sequence[Buffer], slots: list[int]) -> None:
    if lowering.has_triton(pendings[0]):
        buffers = _numbered(pending=pendings, amax=list(map(lowering.realize, amaxes)))
        add_kernels([(record_kernel(_counts(pendings), slots), buffers)], "record", slots=[*slots])
    else:
        lowering.call_eagerly(record_all, pendings, amaxes, slots)


@define(no_result, lower=_lower_record, writes=("pendings",))
def record_all(pendings: list[Tensor], amaxes: list[Tensor], slots: list[int]) -> None:
    """`record` in place."""
    for amax, slot in zip(amaxes, slots, strict=True):
        layer, role = divmod(slot, len(ROLES))
        pending = pendings[layer].data
        with _updating:
            pending[role] = rules.record(pending[role], _own(amax, pending))
