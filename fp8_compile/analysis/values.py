"""Recognising one value under the different views that autograd and autocast give it."""

from collections.abc import Hashable

from torch import fx

from fp8_compile._torch.nodes import value
from fp8_compile.ir.gemms import (
    CONVERT,
    RESHAPES,
    argument,
    aten,
    factors,
    family,
    strip_transposes,
)
from fp8_compile.ir.walks import depth_first

_STRUCTURAL = (aten.permute, aten.select, aten.slice, aten.expand)


class Values:
    """Maps each node to the first one seen that holds the same elements in the same shape."""

    def __init__(self) -> None:
        self._first: dict[Hashable, fx.Node] = {}
        # Equal for nodes whose elements are equal when read in row-major order.
        self._elements: dict[fx.Node, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def canonical(self, node: fx.Node) -> fx.Node:
        for each in depth_first(node, self._unseen_source):
            number = self._elements[argument(each)] if _keeps_elements(each) else self._number(each)
            self._elements[each] = number
        return self._first.setdefault(self._identity(node), node)

    def matrices(self, gemm: fx.Node) -> list[tuple[fx.Node, bool]]:
        """`gemm` as `a @ b.T`: for each side a canonical matrix, and whether it is transposed."""
        sides = enumerate(map(strip_transposes, factors(gemm)))
        # `mm` takes its right operand with the contraction first.
        return [(self.canonical(x), transposed != (side == 1)) for side, (x, transposed) in sides]

    def _unseen_source(self, node: fx.Node) -> list[fx.Node]:
        is_derived = _keeps_elements(node) or family(node) in (CONVERT, *_STRUCTURAL)
        return [argument(node)] if is_derived and argument(node) not in self._elements else []

    def _identity(self, node: fx.Node) -> Hashable:
        return self._elements[node], str(value(node).shape)

    def _number(self, node: fx.Node) -> int:
        op = family(node)
        key: Hashable = node
        if op is CONVERT:
            key = op, self._elements[argument(node)], value(node).dtype
        elif op in _STRUCTURAL:
            key = op, self._identity(argument(node)), str(fx.node.map_arg(node.args[1:], value))
        return self._numbers.setdefault(key, len(self._numbers))


def _keeps_elements(node: fx.Node) -> bool:
    return family(node) in RESHAPES or _changes_no_order(node)


def _changes_no_order(node: fx.Node) -> bool:
    if family(node) is aten.expand:
        return str(value(node).shape) == str(value(argument(node)).shape)
    if family(node) is not aten.permute:
        return False
    shape = value(argument(node)).shape
    moved = [d % len(shape) for d in node.args[1] if str(shape[d]) != "1"]  # type: ignore[union-attr, operator]
    return moved == sorted(moved)
