"""How far one FP8 GEMM is from the same GEMM in high precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.numerics import nvfp4, products
from fp8_compile.numerics.groups import spans
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.products import Factored

CastOperand = tuple[Tensor, Sequence[Tensor], Layout]  # data, descales and their layout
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


def measure(
    result: Tensor,
    bias: Tensor | None,
    exact: Sequence[Tensor],
    quantized: Sequence[CastOperand | None],
    exact_ends: Tensor | None = None,
    ends: Tensor | None = None,
) -> Measurement:
    """Compare `result`, which may be padded and include `bias`, with `a @ b.mT` in float32.

    With groups, the `exact` operands are those of torch's `bmm`, or of its `_grouped_mm`.
    """
    a, b = (x.float().contiguous() for x in exact)
    if exact_ends is not None:
        wanted = products.grouped_mm(a, b.mT, exact_ends)
        parts = [
            (a[:, span], b[:, span]) if b.dim() == 2 else (a[span], b[group])
            for group, span in spans(exact_ends)
        ]
    elif a.dim() == 3:
        wanted, parts = a @ b.mT, list(zip(a, b, strict=True))
    else:
        wanted, parts = blas.linear(a, b), [(a, b)]
    result = result.float() if bias is None else result.float() - bias
    result = result.view(*wanted.shape[:-2], -1, result.shape[-1]) if wanted.numel() else result
    result = result[..., : wanted.shape[-2], : wanted.shape[-1]]
    # torch leaves the rows after the last group undefined.
    rows = int(exact_ends[-1]) if exact_ends is not None and wanted.dim() == 2 else None
    shares = (
        _lost_shares([part[side] for part in parts], cast, ends) if cast else (None, None)
        for side, cast in enumerate(quantized)
    )
    underflow, saturation = zip(*shares, strict=True)
    return Measurement(sqnr_db(wanted[:rows], result[:rows]), underflow, saturation)


def _lost_shares(exact: list[Tensor], cast: CastOperand, ends: Tensor | None) -> list[float]:
    """Of the elements of all groups: those that became zero, and those that were clipped."""
    data, descales, layout = cast
    largest = torch.full_like(data, layout.format.max, dtype=torch.float32).to(data.dtype)
    largest = largest.fill_(0x77) if layout.format.bits == 4 else largest
    values, limits = (
        Factored.of(x, descales, layout, ends).groups(layout, ends) for x in (data, largest)
    )
    counts = torch.zeros(2, dtype=torch.float64, device=data.device)
    for x, own, (limit, descale) in zip(exact, values, limits, strict=True):
        x = nvfp4.hadamard(F.pad(x, (0, -x.shape[1] % nvfp4.BLOCK)), 1) if layout.hadamard else x
        inside = slice(len(x)), slice(x.shape[1])
        limit = limit if descale is None else limit * descale
        counts[0] += ((own.values[inside] == 0) & (x != 0)).sum()
        counts[1] += (x.abs() > limit[inside] * _ROUNDING_SLACK).sum()
    return (counts / max(sum(x.numel() for x in exact), 1)).tolist()
