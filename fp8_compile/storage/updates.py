"""Which writes a stored weight takes, and how small updates are kept from vanishing."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch.wrapper import aten, writes_to_out
from fp8_compile.errors import Fp8Error
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.stored import Stored

# Each element either gets a new value or keeps its old one.
_REPLACING = (
    aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_, aten.bernoulli_, aten.random_,
    aten.exponential_, aten.cauchy_, aten.log_normal_, aten.geometric_, aten.masked_fill_,
    aten.masked_scatter_, aten.index_fill_, aten.index_copy_, aten.index_put_,
    aten._index_put_impl_, aten.scatter_, aten.tril_, aten.triu_, aten.clamp_, aten.clamp_min_,
    aten.clamp_max_, aten.nan_to_num_, aten.neg_, aten.abs_,
)  # fmt: skip
_MENDING = (aten.nan_to_num_, aten.masked_fill_, aten.index_put_, aten._index_put_impl_)
_RESCALING = (aten.mul_, aten.div_)
_LEAST_RESCALING = 0.01  # less is an optimizer's weight decay, which its update is about to follow
MOST_LOST_UPDATES = 2  # so an adapter can be merged and unmerged
STEPS_TO_FORGIVE = 100  # of an optimizer, so an average can be swapped in for each evaluation
_BINS = 16

_REMEDY = (
    "To train it, use fp8_compile.with_master_weights(optimizer), and make each change inside that "
    "optimizer's step. To edit it, make all the changes to one copy from weight.dequantize(), and "
    "copy_ that in."
)


def require_supported(op: Any, is_initializing: bool) -> None:
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_:
        raise Fp8Error(
            f"{op} would change the shape or the memory of a weight that is stored in FP8. "
            "Assign the new matrix to weight.data instead."
        )
    is_listed = op.overloadpacket in (*_REPLACING, *_RESCALING)
    if not (is_listed or is_initializing or op.namespace == "c10d" or writes_to_out(op)):
        raise _too_small(op)


def require_large_enough(op: Any, old: Tensor, new: Tensor) -> None:
    """Refuse a tiny rescaling. Only values that change count, so a mask may be applied again."""
    if op.overloadpacket not in _RESCALING:
        return
    if 0 < _norm(new - old) < _LEAST_RESCALING * _norm(old[new != old]):
        raise _too_small(op)


def require_intact(op: Any, old: Tensor) -> None:
    """Refuse to replace NaNs: that would also replace the values lost with their scale."""
    if op.overloadpacket in _MENDING and not old.isfinite().all():
        raise Fp8Error(
            "A NaN or an infinity in this FP8 weight has destroyed the values that share its "
            "scale. Remove those from a plain matrix first, and copy_ that in."
        )


def _too_small(op: Any) -> Fp8Error:
    return Fp8Error(
        f"{op} would update a weight that is stored in FP8, where a small change is rounded "
        f"away. {_REMEDY}"
    )


def too_many_lost() -> Fp8Error:
    return Fp8Error(
        "Small changes to a weight that is stored in FP8 have been rounded away "
        f"{MOST_LOST_UPDATES} times, and this one would be too. {_REMEDY}"
    )


def count_lost(count: int, old: Stored, exact: Tensor, new: Stored, is_trained: bool) -> int:
    """How many updates have been lost, once `new`, which is `exact` rounded, has replaced `old`.

    A master weight that still rounds to `new` is kept, so it misses even what a scale takes up.
    """
    before, after = (each.values().to(exact.dtype).float() for each in (old, new))
    exact = exact.float()
    change = _norm(exact - before)
    if not change < _norm(before) / 2:  # other values altogether
        return 0
    is_lost = _norm(after - exact) > 0.3 * change or (is_trained and change < _norm(before) / 16)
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
    if _norm((exact - before)[changed]) < 0.015 * _norm(exact[changed]):
        return True
    scaled = Blocks.of(old.layout).multiply(exact, 1 / reference.as_float32(old.descales))[changed]
    mantissas = torch.frexp(scaled.nan_to_num().abs()).mantissa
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
    if old.layout.rounding != "exact":
        return None
    kept = ((values == before) & (values != 0)).sum()
    if 4 * kept <= values.count_nonzero():
        return None
    needed = reference.block_amaxes(Blocks.of(old.layout).split(values), old.layout)
    had = old.descales * old.layout.format.max
    # The largest value has been rounded to the weight's dtype, perhaps upwards.
    octaves = (needed / had / (1 + 2**-7)).log2().ceil()
    amaxes = torch.where(octaves.isfinite(), had * octaves.exp2(), needed)
    return Stored.of(values, old.layout, amaxes=amaxes)


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.float()))
