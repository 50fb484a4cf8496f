"""Index arithmetic: which element of a tensor a kernel needs at each row and column of a matrix.

Here every digit has its modulus, and digits are joined and sorted, so equal indices compare equal.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import sympy

from fp8_compile.kernels.indices import AXES, Digit, Index, Symbolic
from fp8_compile.numerics.layouts import Size

Shape = tuple[Size, ...]  # of ints and sympy expressions
Indices = tuple[Index, ...]  # one for each dimension of a tensor


def shifted(index: Index, offset: Size) -> Index:
    return Index(index.digits, _plain(index.offset + offset))


def for_a_step(index: Index, sizes: Shape) -> Index:
    """With sizes as text, and no modulus that changes nothing. `sizes` are those of the `AXES`."""
    digits = []
    for axis, divisor, modulus, factor in index.digits:
        is_highest = _plain(divisor * modulus) == sizes[AXES.index(axis)]
        modulus = None if is_highest else Symbolic.of(modulus)
        digits.append(Digit(axis, Symbolic.of(divisor), modulus, Symbolic.of(factor)))
    return Index(tuple(digits), Symbolic.of(index.offset))


@functools.cache
def of_matrix(matrix: Shape, extent: tuple[bool, bool] = (True, True)) -> Indices:
    """The row and the column themselves. An axis that `extent` leaves out has the index zero."""
    axes = zip(AXES[:2], matrix, extent, strict=True)
    return tuple(_sum([Digit(axis, 1, size, 1)] * varies, 0) for axis, size, varies in axes)


@functools.cache
def flattened(indices: Indices, shape: Shape) -> Index:
    """The position in row-major order."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    pairs = list(zip(indices, strides, strict=True))
    digits = (d._replace(factor=_plain(d.factor * n)) for x, n in pairs for d in x.digits)
    return _sum(digits, sum(index.offset * stride for index, stride in pairs))


@functools.cache
def reshaped(indices: Indices, shape: Shape, new_shape: Shape) -> Indices | None:
    """The indices of the same element in `new_shape`. None if they are no sums of digits."""
    if shape == new_shape:
        return indices
    if shape and shape[-1:] == new_shape[-1:]:  # so that an index there may be out of range
        leading = reshaped(indices[:-1], shape[:-1], new_shape[:-1])
        return None if leading is None else (*leading, indices[-1])
    rest, found = flattened(indices, shape), []
    for size in new_shape[:0:-1]:
        if (divided := _divided(rest, size)) is None:
            return None
        rest, remainder = divided
        found.append(remainder)
    return (rest, *found[::-1]) if new_shape else ()


def element_count(indices: Sequence[Index]) -> Size:
    """How many different elements they reach."""
    return _plain(math.prod(digit.modulus for index in indices for digit in index.digits))


def _divided(index: Index, size: Size) -> tuple[Index, Index] | None:
    """`divmod(index, size)`"""
    high, low = [], []
    for digit in index.digits:
        axis, divisor, count, factor = digit
        if (whole := _ratio(factor, size)) is not None:
            high.append(digit._replace(factor=whole))
        elif (cut := _ratio(size, factor)) is not None and (above := _ratio(count, cut)):
            low.append(digit._replace(modulus=cut))
            high.append(Digit(axis, _plain(divisor * cut), above, 1))
        else:
            low.append(digit)
    if isinstance(index.offset, int) and isinstance(size, int):
        carried, left = divmod(index.offset, size)
    else:
        carried = _ratio(index.offset, size) or 0
        left = _plain(index.offset - carried * size)
    room = size - 1 - left - sum(digit.factor * (digit.modulus - 1) for digit in low)
    fits = all(sympy.expand(each).is_nonnegative for each in (room, left))
    return (_sum(high, carried), _sum(low, left)) if fits else None


def _sum(digits: Iterable[Digit], offset: Size) -> Index:
    """With neighbouring digits joined, and in a fixed order."""
    kept = [digit for digit in digits if digit.modulus != 1]
    for low, high in itertools.permutations(kept, 2):
        following = low.axis, _plain(low.divisor * low.modulus), _plain(low.factor * low.modulus)
        if following == (high.axis, high.divisor, high.factor):
            joined = low._replace(modulus=_plain(low.modulus * high.modulus))
            return _sum([joined, *(each for each in kept if each not in (low, high))], offset)
    return Index(tuple(sorted(kept, key=str)), _plain(offset))


def _ratio(size: Size, divisor: Size) -> Size | None:
    """The quotient, if it is known to be whole."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if not divisor or size % divisor else size // divisor
    quotient = sympy.cancel(size / divisor)
    return _plain(quotient) if quotient.is_integer else None


def _plain(size: Size) -> Size:
    if isinstance(size, int):
        return size
    return int(size) if (size := sympy.expand(size)).is_number else size
