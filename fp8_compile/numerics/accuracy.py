"""How far one FP8 GEMM is from the same GEMM in high precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.numerics import groups
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.reference import apply_descales, factored

CastOperand = tuple[Tensor, Tensor, Layout]  # data, descales and their layout
# The amax itself can land an ulp or two above the limit, having been scaled and descaled.
_ROUNDING_SLACK = 1 + 2.0**-20


@dataclass(frozen=True)
class Measurement:
    sqnr_db: float
    # For each operand, the share of its elements; None if it was not cast.
    underflow: tuple[float | None, ...]
    saturation: tuple[float | None, ...]


def sqnr_db(reference: Tensor, result: Tensor) -> float:
    signal, noise = (
        torch.linalg.vector_norm(x, dtype=torch.float64) for x in (reference, reference - result)
    )
    return float(torch.where(noise == 0, torch.inf, 20 * torch.log10(signal / noise)))


def _lost_shares(exact: Tensor, quantized: CastOperand) -> tuple[float, float]:
    data, descales, layout = quantized
    rows, columns = exact.shape
    sign = 0x80 if layout.format.flavor == "ocp" else 0  # in fnuz that byte is NaN
    is_zero = (data.view(torch.uint8)[:rows, :columns] | sign) == sign
    largest = torch.full_like(data, layout.format.max * _ROUNDING_SLACK, dtype=torch.float32)
    saturated = exact.float().abs() > apply_descales(largest, descales, layout)[:rows, :columns]
    return int((is_zero & (exact != 0)).sum()) / exact.numel(), int(saturated.sum()) / exact.numel()


def measure(
    result: Tensor,
    bias: Tensor | None,
    operands: Sequence[Tensor],
    quantized: Sequence[CastOperand | None],
) -> Measurement:
    """Compare `result`, which may be padded and include `bias`, with `a @ b.T` in float32."""
    a, b = operands
    reference = blas.linear(a.float().contiguous(), b.float().contiguous())
    product = result.float() if bias is None else result.float() - bias
    shares = [
        _lost_shares(exact, cast) if cast else (None, None)
        for exact, cast in zip(operands, quantized, strict=True)
    ]
    underflow, saturation = zip(*shares, strict=True)
    return Measurement(sqnr_db(reference, product[: len(a), : len(b)]), underflow, saturation)


def measure_groups(
    result: Tensor,
    exact: Sequence[Tensor],
    quantized: Sequence[CastOperand],
    ends: Tensor,
    form: str,
) -> Measurement:
    """`measure` for experts. `exact` has the arguments of torch's `bmm` or `_grouped_mm`."""
    a, b = (x.float() for x in exact[:2])
    wanted = groups.product(a, b, exact[2]) if exact[2:] else a @ b
    padded = result.view(*wanted.shape[:-2], -1, result.shape[-1]) if wanted.numel() else result
    result = padded[..., : wanted.shape[-2], : wanted.shape[-1]]
    rows = int(exact[2][-1]) if wanted.dim() == 2 else None  # torch leaves the rest undefined
    if exact[2:]:
        parts = [
            (a[:, span], b[span].T) if form == groups.SUMMED else (a[span], b[group].T)
            for group, span in groups.spans(exact[2])
        ]
    else:
        parts = list(zip(a, b.mT, strict=True))
    counts = torch.zeros(3, 2, dtype=torch.int64, device=a.device)  # zeroed, saturated, all
    cast = groups.pairs(factored(*quantized[0]), factored(*quantized[1]), ends, form)
    limits = groups.pairs(_largest(*quantized[0]), _largest(*quantized[1]), ends, form)
    for group in zip(parts, cast, limits, strict=True):
        for side, (x, (values, _), (limit, descales)) in enumerate(zip(*group, strict=True)):
            own = slice(len(x)), slice(x.shape[1])
            limit = limit if descales is None else limit * descales
            counts[0, side] += ((values[own] == 0) & (x != 0)).sum()
            counts[1, side] += (x.abs() > limit[own] * _ROUNDING_SLACK).sum()
            counts[2, side] += x.numel()
    underflow, saturation = map(tuple, (counts[:2] / counts[2].clamp(min=1).double()).tolist())
    return Measurement(sqnr_db(wanted[:rows], result[:rows].float()), underflow, saturation)


def _largest(data: Tensor, descales: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
    full = torch.full_like(data, layout.format.max, dtype=torch.float32)
    return factored(full.to(data.dtype), descales, layout)
