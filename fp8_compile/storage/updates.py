"""Telling when a write to a stored weight is a small update that rounding would lose."""

import math

import torch
from torch import Tensor

from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.stored import Stored, own_outer

MOST_LOST_UPDATES = 2  # so an adapter can be merged and unmerged
STEPS_TO_FORGIVE = 100  # of an optimizer, so an average can be swapped in for each evaluation
_BINS = 16

REMEDY = (
    "To train it, use fp8_compile.with_master_weights(optimizer), and make each change inside that "
    "optimizer's step. To edit it, make all the changes to one copy from weight.dequantize(), and "
    "copy_ that in."
)


def count_lost(count: int, old: Stored, exact: Tensor, new: Stored, is_trained: bool) -> int:
    """How many updates have been lost, once `new`, which is `exact` rounded, has replaced `old`.

    A master weight that still rounds to `new` is kept, so it misses even what a scale takes up.
    """
    before, after = (each.values().to(exact.dtype).float() for each in (old, new))
    exact = exact.float()
    change = norm(exact - before)
    if not change < norm(before) / 2:  # other values altogether
        return 0
    is_lost = norm(after - exact) > 0.3 * change or (is_trained and change < norm(before) / 16)
    # A few large changes must not hide many small ones.
    missed = ((after - exact).abs() > 0.3 * (exact - before).abs())[exact != before]
    is_lost = is_lost or 2 * int(missed.sum()) > len(missed)
    return count + (is_lost and _follows_from(old, before, exact))


def _follows_from(old: Stored, before: Tensor, exact: Tensor) -> bool:
    """Whether `exact` was computed from the rounded values, rather than being what they came from.

    Values that were never rounded fall evenly between the FP8 values, 2.6% from them on average.
    """
    changed = (exact != before) & (exact != 0)
    if not changed.any() or _is_clamped(before, exact):
        return False
    if norm((exact - before)[changed]) < 0.015 * norm(exact[changed]):
        return True
    scaled = old.scaled(exact)[changed].nan_to_num().abs()
    if old.layout.format.bits == 4:  # its many values below 1 have the steps of those from 1 to 2
        scaled = scaled + (scaled < 1)
    mantissas = torch.frexp(scaled).mantissa
    places = (mantissas * 2 ** (old.layout.format.mantissa_bits + 1)).frac()
    shares = torch.bincount((places * _BINS).long(), minlength=_BINS).cumsum(0).cpu() / len(places)
    even = torch.arange(1, _BINS + 1, device="cpu") / _BINS
    return float((shares - even).abs().max()) > 0.08 + 1.5 / math.sqrt(len(places))


def _is_clamped(before: Tensor, exact: Tensor) -> bool:
    """Clamping again loses nothing. But where all values are at the bounds, it may be a decay."""
    least, most = exact.aminmax()
    is_inside = (least < before) & (before < most) & (before != 0)
    return bool(is_inside.any()) and torch.equal(exact, before.clamp(least, most))


def edited(old: Stored, before: Tensor, values: Tensor) -> Stored | None:
    """`values` in FP8, if many are as `before` and would be rounded again under a new scale.

    The scales then move only by powers of two, which keeps those values as they are.
    """
    if old.layout.rounding != "exact" and old.outer is None:
        return None
    kept = ((values == before) & (values != 0)).sum()
    if 4 * kept <= values.count_nonzero():
        return None
    if old.outer is not None:
        outer = _by_octaves(old.outer, own_outer(values, old.layout))
        return Stored.of(values, old.layout, outer=outer)
    needed = reference.block_amaxes(Blocks.of(old.layout).split(values), old.layout)
    amaxes = _by_octaves(old.descales * old.layout.format.max, needed)
    return Stored.of(values, old.layout, amaxes=amaxes)


def _by_octaves(had: Tensor, needed: Tensor) -> Tensor:
    """`had`, times the least power of two that makes it as large as `needed`."""
    # The largest value has been rounded to the weight's dtype, perhaps upwards.
    octaves = (needed / had / (1 + 2**-7)).log2().ceil()
    return torch.where(octaves.isfinite(), had * octaves.exp2(), needed)


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.float()))
