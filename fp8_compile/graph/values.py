"""Recognising one value under the different views that autograd and autocast give it."""

from collections.abc import Hashable

from torch import fx

from fp8_compile._torch.nodes import value
from fp8_compile.graph.gemms import CONVERT, RESHAPES, argument, aten, family

_STRUCTURAL = (aten.permute, aten.select, aten.slice, aten.expand)


class Values:
    """Maps each node to the first one seen that holds the same elements in the same shape."""

    def __init__(self) -> None:
        self._first: dict[Hashable, fx.Node] = {}

    def canonical(self, node: fx.Node) -> fx.Node:
        return self._first.setdefault(_identity(node), node)


def _identity(node: fx.Node) -> Hashable:
    return _elements(node), str(value(node).shape)


def _elements(node: fx.Node) -> Hashable:
    """Equal for nodes whose elements are equal when read in row-major order."""
    op = family(node)
    if op in RESHAPES or _changes_no_order(node):
        return _elements(argument(node))
    if op is CONVERT:
        return op, _elements(argument(node)), value(node).dtype
    if op in _STRUCTURAL:
        return op, _identity(argument(node)), str(fx.node.map_arg(node.args[1:], value))
    return node


def _changes_no_order(node: fx.Node) -> bool:
    if family(node) is aten.expand:
        return str(value(node).shape) == str(value(argument(node)).shape)
    if family(node) is not aten.permute:
        return False
    shape = value(argument(node)).shape
    moved = [d % len(shape) for d in node.args[1] if str(shape[d]) != "1"]  # type: ignore[union-attr, operator]
    return moved == sorted(moved)
