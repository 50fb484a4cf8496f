"""The operators that measure GEMMs, and the listeners that they report to."""

from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp8_compile.ir.ops.registry import ON_HOST, define, first_like
from fp8_compile.numerics import groups
from fp8_compile.numerics.accuracy import Measurement, measure, sqnr_db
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
def probe_grouped(ticket: Tensor, index: int, backward: bool, tensors: list[Tensor]) -> Tensor:
    """`probe` for a padded result and its arguments. It counts no underflow or saturation."""
    if listener := listening(ticket, backward):
        result, a, b, *ends = tensors
        with torch.autocast(a.device.type, enabled=False):
            exact = groups.product(a.float(), b.float(), *ends) if ends else a.float() @ b.float()
        padded = result.view(*exact.shape[:-2], -1, result.shape[-1]) if exact.numel() else result
        result = padded[..., : exact.shape[-2], : exact.shape[-1]]
        rows = int(ends[0][-1]) if result.dim() == 2 else None  # torch leaves the rest undefined
        sqnr = sqnr_db(exact[:rows], result[:rows].float())
        listener.receive(index, Measurement(sqnr, (None, None), (None, None)))
    return ticket.clone()
