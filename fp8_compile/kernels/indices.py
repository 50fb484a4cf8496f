"""An index of a tensor at each row and column of a matrix, such as `column // 128 * 4 + 2`."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from fp8_compile.numerics.layouts import Size

AXES = ("row", "column", "lookup")  # the last is what a vector of indices holds at the row
_SIZE = r"(-?\d+|[{].*?[}])"
_TERM = re.compile(rf"([a-z]+)(?: // {_SIZE})?(?: % {_SIZE})?(?: \* {_SIZE})?|{_SIZE}")


class Symbolic(str):
    """A size that is known only at run time, as text such as "2*s0"."""

    @staticmethod
    def of(size: Size) -> "int | Symbolic":
        return size if isinstance(size, int) else Symbolic(size)

    @staticmethod
    def parse(text: str) -> "Symbolic":
        return Symbolic(text)


class Digit(NamedTuple):
    """`axis // divisor % modulus * factor`. An axis's highest digit may have None for a modulus."""

    axis: str
    divisor: Size
    modulus: Size
    factor: Size


class Index(NamedTuple):
    """A sum of digits. In this form a reshape has an exact answer or none."""

    digits: tuple[Digit, ...] = ()
    offset: Size = 0

    def __str__(self) -> str:
        return self.spelled(str, lambda size: size if isinstance(size, int) else f"{{{size}}}")

    @staticmethod
    def parse(text: str) -> "Index":
        def size(part: str, default: int | None) -> Size:
            return Symbolic(part[1:-1]) if "{" in part else int(part) if part else default

        terms = _TERM.findall(text)
        digits = (Digit(x, size(a, 1), size(b, None), size(c, 1)) for x, a, b, c, _ in terms if x)
        return Index(tuple(digits), size(terms[-1][-1], 0))

    @property
    def axes(self) -> set[str]:
        return {digit.axis for digit in self.digits}

    def spelled(self, axis: Callable[[str], str], size: Callable[[Size], int | str]) -> str:
        """As an expression in Python or Triton."""
        terms = []
        for name, divisor, modulus, factor in self.digits:
            term = axis(name) if divisor == 1 else f"{axis(name)} // {size(divisor)}"
            term += "" if modulus is None else f" % {size(modulus)}"
            terms.append(term if factor == 1 else f"{term} * {size(factor)}")
        return " + ".join(terms + [str(size(self.offset))] * (self.offset != 0 or not terms))

    def evaluate(self, axes: Mapping[str, Tensor], size: Callable[[Size], int]) -> Tensor:
        total = axes["row"][:1] * 0 + size(self.offset)
        for name, divisor, modulus, factor in self.digits:
            digit = axes[name] // size(divisor)
            total = total + (digit if modulus is None else digit % size(modulus)) * size(factor)
        return total
