"""How far one FP8 GEMM is from the same GEMM in high precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.reference import apply_descales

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
