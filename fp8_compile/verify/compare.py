"""Comparing what a kernel has written with what its twin computes, piece by piece."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fp8_compile.kernels.windows import Piece, as_numbers, is_close
from fp8_compile.numerics.formats import FORMATS, decode

# Terms that cancel leave the rounding of the largest in a small result.
_OF_THE_LARGEST = 2.0**-6
_RELATIVE_NORM = 0.01  # 40 dB. Tensor cores accumulate in fewer bits than float32.
_FEW = 4


def counter(device: torch.device) -> Tensor:
    """A count that starts at zero without any kernel having run."""
    return torch.tensor(0, device=device)


def mismatch(pieces: Iterable[Piece]) -> str | None:
    """What is wrong with the buffers, if anything. It waits for the device only at the end."""
    wrong: dict[str, Tensor] = {}
    totals: dict[str, int] = {}
    for piece in pieces:
        if piece.name not in wrong:
            wrong[piece.name], totals[piece.name] = counter(piece.values.device), 0
        wrong[piece.name] += _wrong_values(piece)
        totals[piece.name] += piece.values.numel()
    found = [f"{int(n)} of {totals[name]} values of {name}" for name, n in wrong.items() if n]
    return " and ".join(found[:2]) + " are wrong" if found else None


def _e2m1_numbers(pairs: Tensor) -> Tensor:
    """The first of each pair, and then the second, along a new first dimension."""
    values, factor = decode(pairs[..., None], FORMATS["e2m1"])
    return values.movedim(-1, 0) * factor


def _wrong_values(piece: Piece) -> Tensor:
    """How many values differ; or zero, if the tolerance allows all of them."""
    numbers = _e2m1_numbers if piece.is_packed else as_numbers
    written, expected = numbers(piece.buffer[piece.index]), numbers(piece.values)
    if piece.is_defined is not None:
        written, expected = (torch.where(piece.is_defined, x, 0.0) for x in (written, expected))
    if piece.tolerance is None:
        return ((written != expected) & ~(written.isnan() & expected.isnan())).sum()
    differs = ~is_close(written, expected)
    count, sizes = differs.sum(), expected.abs().nan_to_num(0, 0, 0)
    errors = torch.where(differs, (written - expected).abs(), 0.0)
    largest = sizes.max().clamp(min=torch.finfo(torch.float32).tiny)
    is_near = errors <= piece.step * sizes + _OF_THE_LARGEST * largest
    if piece.is_packed:
        is_near |= errors <= piece.step
    elif piece.values.dtype.is_floating_point:
        limits = torch.finfo(piece.values.dtype)
        is_near |= errors <= limits.smallest_normal * max(piece.step, limits.eps)
    is_wrong = (~is_near).sum() > math.ceil(piece.tolerance.outlier_share * sizes.numel())
    if piece.step:
        is_wrong |= count > _FEW + piece.tolerance.one_step_share * sizes.numel()
    else:
        noise, signal = ((x / largest).norm() for x in (errors.where(is_near, 0.0), sizes))
        is_wrong |= (count > _FEW) & (noise > _RELATIVE_NORM * signal)
    return count * is_wrong
