"""Index arithmetic: which element of a tensor a kernel needs at each row and column of a matrix.

An index is a sum of digits of the row and the column, such as `column // 128 * 4 + 2`. In that
form a reshape has an exact answer or none, and equal indices compare equal.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy

from fp8_compile.numerics.layouts import Size

AXES = ("row", "column", "lookup")  # the last is what a vector of indices holds at the row
Shape = tuple[Size, ...]  # of ints and sympy expressions


class Digit(NamedTuple):
    """`axis // divisor % count * factor`"""

    axis: str
    divisor: Size
    count: Size
    factor: Size


class Index(NamedTuple):
    digits: tuple[Digit, ...] = ()
    offset: Size = 0

    def plus(self, offset: Size) -> "Index":
        return Index(self.digits, _plain(self.offset + offset))

    def text(self, sizes: Shape) -> str:
        """As Python, with each symbolic size in braces. `sizes` are those of the `AXES`."""
        terms = []
        for axis, divisor, count, factor in self.digits:
            term = axis if divisor == 1 else f"{axis} // {_text(divisor)}"
            if _plain(divisor * count) != sizes[AXES.index(axis)]:
                term += f" % {_text(count)}"
            terms.append(term if factor == 1 else f"{term} * {_text(factor)}")
        return " + ".join(terms + [_text(self.offset)] * (self.offset != 0 or not terms))


Indices = tuple[Index, ...]  # one for each dimension of a tensor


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
    return _plain(math.prod(digit.count for index in indices for digit in index.digits))


def _divided(index: Index, size: Size) -> tuple[Index, Index] | None:
    """`divmod(index, size)`"""
    high, low = [], []
    for digit in index.digits:
        axis, divisor, count, factor = digit
        if (whole := _ratio(factor, size)) is not None:
            high.append(digit._replace(factor=whole))
        elif (cut := _ratio(size, factor)) is not None and (above := _ratio(count, cut)):
            low.append(digit._replace(count=cut))
            high.append(Digit(axis, _plain(divisor * cut), above, 1))
        else:
            low.append(digit)
    if isinstance(index.offset, int) and isinstance(size, int):
        carried, left = divmod(index.offset, size)
    else:
        carried = _ratio(index.offset, size) or 0
        left = _plain(index.offset - carried * size)
    room = size - 1 - left - sum(digit.factor * (digit.count - 1) for digit in low)
    fits = all(sympy.expand(each).is_nonnegative for each in (room, left))
    return (_sum(high, carried), _sum(low, left)) if fits else None


def _sum(digits: Iterable[Digit], offset: Size) -> Index:
    """With neighbouring digits joined, and in a fixed order."""
    kept = [digit for digit in digits if digit.count != 1]
    for low, high in itertools.permutations(kept, 2):
        following = low.axis, _plain(low.divisor * low.count), _plain(low.factor * low.count)
        if following == (high.axis, high.divisor, high.factor):
            joined = low._replace(count=_plain(low.count * high.count))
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


def _text(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{{{size}}}"
