"""Operators that each stand for one launch. They appear only after partitioning."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile.ir import ops
from fp8_compile.ir.ops import define
from fp8_compile.kernels import jobs
from fp8_compile.numerics import history
from fp8_compile.numerics.layouts import Size, round_up
from fp8_compile.numerics.recipes import ROLES


def outputs_of(text: str, shapes: list[Any]) -> list[tuple[int, jobs.Output]]:
    return [
        (index, output)
        for index, job in enumerate(jobs.from_text(text))
        for output in job.outputs(*shapes[job.leaves[0]])
    ]


def zeros_taken(output: jobs.Output) -> Size:
    """Whole 16 bytes, the alignment that kernels and GEMMs expect of a tensor."""
    return round_up(output.shape[0] if output.shape else 1, 4) if output.is_maximum else 0


def _launched_like(inputs: list[Tensor], zeros: Tensor, first_zero: int, text: str) -> list[Tensor]:
    outputs = [output for _, output in outputs_of(text, [x.shape for x in inputs])]
    return [zeros.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in outputs]


@define("(Tensor[] inputs, Tensor zeros, int first_zero, str jobs) -> Tensor[]", _launched_like)
def launch(inputs: list[Tensor], zeros: Tensor, first_zero: int, text: str) -> list[Tensor]:
    """The cast kernel. Maxima of a static size are taken in `zeros`, from `first_zero` on."""
    raise NotImplementedError("This exists only as a kernel; its twins are the operators it fused.")


@define(
    "(Tensor x, Tensor[] scales, str layouts, Tensor(a!)[] results) -> ()", lambda *arguments: None
)
def cast_into(x: Tensor, scales: list[Tensor], layouts: str, results: list[Tensor]) -> None:
    """`cast`, into buffers that the output code shows."""
    for result, computed in zip(results, ops.BODIES[ops.cast](x, scales, layouts), strict=True):
        result.view(torch.uint8).copy_(computed.view(torch.uint8))


_ADVANCE = "Tensor(a!)[] histories, Tensor(b!)[] pendings, Tensor new_step, int[] windows"


def _pasts_like(histories: list[Tensor], pendings: list[Tensor], *rest: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in pendings]


@define(f"({_ADVANCE}) -> Tensor[]", _pasts_like)
def advance_all(*arguments: Any) -> list[Tensor]:
    """`advance` in place, and then `past_amaxes`."""
    pasts = _pasts_like(*arguments)
    advance_into(*arguments, pasts)
    return pasts


@define(f"({_ADVANCE}, Tensor(c!)[] pasts) -> ()", lambda *arguments: None)
def advance_into(
    histories: list[Tensor],
    pendings: list[Tensor],
    new_step: Tensor,
    windows: list[int],
    pasts: list[Tensor],
) -> None:
    """The form of `advance_all` that Inductor can call."""
    for old, pending, window, past in zip(histories, pendings, windows, pasts, strict=True):
        new, left = history.advance(old, pending, new_step)
        # Through `data`, as a graph that awaits its backward pass has saved these tensors.
        old.data.copy_(new)
        pending.data.copy_(left)
        past.copy_(new[:, :window].amax(dim=1))


@define("(Tensor(a!)[] pendings, Tensor[] amaxes, int[] slots) -> ()", lambda *arguments: None)
def record_all(pendings: list[Tensor], amaxes: list[Tensor], slots: list[int]) -> None:
    """`record` in place."""
    for amax, slot in zip(amaxes, slots, strict=True):
        layer, role = divmod(slot, len(ROLES))
        pendings[layer].data[role] = history.record(pendings[layer][role], amax)
