"""The operators that measure GEMMs, and the listeners that they report to."""

from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.registry import ON_HOST, define, first_like
from fp8_compile.numerics.accuracy import CastOperand, Measurement, measure
from fp8_compile.numerics.layouts import Layout


class Listener(Protocol):
    def saw_backward(self) -> None: ...

    def receive(self, index: int, measurement: Measurement) -> None: ...

    def inspect(self, index: int, *tensors: Tensor | None) -> None: ...


# A ticket holds the key of a listener here, and whether to measure forward and backward.
LISTENERS: WeakValueDictionary[int, Listener] = WeakValueDictionary()


def listening(ticket: Tensor, backward: bool) -> Listener | None:
    """Who wants this GEMM measured, if anyone does."""
    identity, *wanted = ticket.tolist()
    listener = LISTENERS.get(identity)
    if listener and backward:
        listener.saw_backward()
    return listener if wanted[backward] else None


@define(lambda ticket, x: (torch.empty_like(ticket), torch.empty_like(x)), ON_HOST)
def keep_for_probe(ticket: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of `x` for a probe in the backward pass; left unwritten if that will not measure."""
    return ticket.clone(), x.clone() if ticket[2] else torch.empty_like(x)


@define(first_like, ON_HOST)
def probe(
    ticket: Tensor,
    index: int,
    backward: bool,
    result: Tensor,
    bias: Tensor | None,
    operands: list[Tensor],
    transposed: list[int],
    quantized: list[Tensor],
    layouts: str,
    ends: list[Tensor | None],
    is_flipped: bool,
) -> Tensor:
    """Measure GEMM number `index` if the ticket asks for it. Hands the ticket on.

    `ends` are those of any groups in the exact operands, and then in the quantised ones. If it
    `is_flipped`, the model has its operands in the other order.
    """
    if listener := listening(ticket, backward):
        exact = [x.mT if flip else x for x, flip in zip(operands, transposed, strict=True)]
        parts, cast = iter(quantized), list[CastOperand | None]()
        for layout in (text and Layout.parse(text) for text in layouts.split(",")):
            cast.append(
                (next(parts), [next(parts) for _ in layout.levels], layout) if layout else None
            )
        with torch.autocast(result.device.type, enabled=False):
            found = measure(result, bias, exact, cast, *ends)
        if is_flipped:
            found = Measurement(found.sqnr_db, found.underflow[::-1], found.saturation[::-1])
        listener.receive(index, found)
    return ticket.clone()


@define(first_like, ON_HOST)
def survey(ticket: Tensor, index: int, backward: bool, tensors: list[Tensor | None]) -> Tensor:
    """Show the operands of GEMM number `index`, if the ticket asks for it. Hands the ticket on."""
    if listener := listening(ticket, backward):
        listener.inspect(index, *tensors)
    return ticket.clone()
