"""The operators that measure GEMMs, and the listeners that they report to."""

from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.registry import ON_HOST, define, first_like
from fp8_compile.numerics.accuracy import Measurement, measure, measure_groups
from fp8_compile.numerics.layouts import Layout, parse_layouts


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
) -> Tensor:
    """Measure GEMM number `index` if the ticket asks for it. Hands the ticket on."""
    if listener := listening(ticket, backward):
        exact = [x.t() if flip else x for x, flip in zip(operands, transposed, strict=True)]
        parts, texts = iter(quantized), layouts.split(",")
        cast = [(next(parts), next(parts), Layout.parse(t)) if t else None for t in texts]
        listener.receive(index, measure(result, bias, exact, cast))
    return ticket.clone()


@define(first_like, ON_HOST)
def survey(ticket: Tensor, index: int, backward: bool, tensors: list[Tensor | None]) -> Tensor:
    """Show the operands of GEMM number `index`, if the ticket asks for it. Hands the ticket on."""
    if listener := listening(ticket, backward):
        listener.inspect(index, *tensors)
    return ticket.clone()


@define(first_like, ON_HOST)
def probe_grouped(
    ticket: Tensor,
    index: int,
    backward: bool,
    result: Tensor,
    exact: list[Tensor],
    quantized: list[Tensor],
    layouts: str,
    form: str,
    is_flipped: bool,
) -> Tensor:
    """`probe` for experts. `quantized` has the tensors that their FP8 product takes."""
    if listener := listening(ticket, backward):
        cast = list(zip(quantized[:2], quantized[2:4], parse_layouts(layouts), strict=True))
        with torch.autocast(result.device.type, enabled=False):
            found = measure_groups(result, exact, cast, quantized[4], form)
        if is_flipped:
            found = Measurement(found.sqnr_db, found.underflow[::-1], found.saturation[::-1])
        listener.receive(index, found)
    return ticket.clone()
