"""Following an element of a matrix back through views, concatenations and reductions."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import indices
from fp8_compile.analysis.indices import Index, Indices, Shape
from fp8_compile.ir.gemms import RESHAPES, argument, aten, family
from fp8_compile.numerics.layouts import Size

Extent = tuple[bool, bool]  # whether a value varies from row to row, and from column to column
FULL, BY_ROW, BY_COLUMN, SCALAR = (True, True), (True, False), (False, True), (False, False)
JOINS = (aten.cat, aten.slice_scatter)
_SPLITS = (aten.split, aten.split_with_sizes)
_MOST_TERMS = 8


class Guard(NamedTuple):
    """Holds where `0 <= index < size`."""

    at: Index
    size: Size


class Lookup(NamedTuple):
    """For each row of the matrix, which of `size` rows of another tensor it takes."""

    indices: fx.Node
    size: Size


class Use(NamedTuple):
    """The element of `node` that is needed at each row and column of a `matrix`."""

    node: fx.Node
    at: Indices
    matrix: Shape
    guards: tuple[Guard, ...] = ()  # where one fails, no element is needed
    lookup: Lookup | None = None

    @staticmethod
    def of(source: fx.Node) -> "Use":
        return Use(source, indices.of_matrix(shape(source)), shape(source))

    @property
    def is_full(self) -> bool:
        """Whether it is not broadcast. A lookup may take a row many times."""
        if not self.lookup:
            return self._reaches(FULL)
        digits = [digit for index in self.at for digit in index.digits]
        columns = math.prod(digit.modulus for digit in digits if digit.axis == "column")
        return any(x.axis == "lookup" for x in digits) and nodes.same_size(columns, self.matrix[1])

    @property
    def axes(self) -> Shape:
        """The size of each axis that its indices are made from."""
        return (*self.matrix, self.lookup.size) if self.lookup else self.matrix

    def lies_as(self, extent: Extent) -> bool:
        """Whether `node` is just that matrix, column, row or number, but for its shape."""
        own, sizes = shape(self.node), self._sizes(extent)
        wanted = indices.flattened(indices.of_matrix(self.matrix, extent), sizes)
        is_as_large = nodes.same_size(math.prod(own), math.prod(sizes))
        return is_as_large and not self.guards and indices.flattened(self.at, own) == wanted

    def broadcast(self, operand: fx.Node) -> "Use":
        """The use of one operand, if `node` is pointwise."""
        sizes = shape(operand)
        trailing = zip(self.at[len(self.at) - len(sizes) :], sizes, strict=True)
        return self.moved(operand, *(Index() if size == 1 else at for at, size in trailing))

    def moved(self, node: fx.Node, *at: Index) -> "Use":
        return self._replace(node=node, at=at)

    def along(self, node: fx.Node, dim: int, index: Index) -> "Use":
        """The same indices of `node`, but for one."""
        at = list(self.at)
        at[dim] = index
        return self.moved(node, *at)

    def _sizes(self, extent: Extent) -> Shape:
        return tuple(n if varies else 1 for n, varies in zip(self.matrix, extent, strict=True))

    def _reaches(self, extent: Extent) -> bool:
        return nodes.same_size(indices.element_count(self.at), math.prod(self._sizes(extent)))


def shape(node: fx.Node) -> Shape:
    return tuple(map(nodes.size_expression, value(node).shape))


def in_order(node: fx.Node, matrix: Shape) -> Use | None:
    """The use of a `node` whose elements are those of the matrix, in row-major order."""
    if not nodes.same_size(math.prod(shape(node)), math.prod(matrix)):
        return None
    at = indices.reshaped(indices.of_matrix(matrix), matrix, shape(node))
    return None if at is None else Use(node, at, matrix)


def viewed(use: Use) -> Use | None:
    """What a view or a copy shows. None for anything else, and for a view too odd to follow."""
    node, op = use.node, family(use.node)
    if op is operator.getitem and family(split := argument(node)) in _SPLITS:
        dim = _argument(split, 2, 0)
        start = sum(nodes.size_expression(x.shape[dim]) for x in value(split)[: _argument(node, 1)])
        return use.along(argument(split), dim, indices.shifted(use.at[dim], start))
    if op in RESHAPES:
        at = indices.reshaped(use.at, shape(node), shape(argument(node)))
        return None if at is None else use.moved(argument(node), *at)
    if op is aten.expand:
        return use.broadcast(argument(node))
    if op is aten.permute:
        dims = [dim % len(use.at) for dim in _argument(node, 1)]
        return use.moved(argument(node), *(use.at[dims.index(dim)] for dim in range(len(dims))))
    if op is aten.slice and (start := _start(node, 1)) is not None:
        dim = _argument(node, 1, 0)
        return use.along(argument(node), dim, indices.shifted(use.at[dim], start))
    if op is aten.select and isinstance(position := node.args[2], int) and position >= 0:
        dim = _argument(node, 1) % (len(use.at) + 1)
        return use.moved(argument(node), *use.at[:dim], Index((), position), *use.at[dim:])
    return _looked_up(use) if picks_rows(node) else None


def picks_rows(node: fx.Node) -> bool:
    """Whether `node` is `matrix[indices]`, as when tokens are sorted by their expert."""
    if node.target is not aten.index.Tensor or len(given := _argument(node, 1)) != 1:
        return False
    vector, result = value(given[0]), value(node)
    is_mask = vector.dtype in (torch.bool, torch.uint8)
    is_matrix = value(argument(node)).dim() == result.dim() == 2
    return is_matrix and not is_mask and vector.device == result.device


def _looked_up(use: Use) -> Use | None:
    x, [vector] = argument(use.node), _argument(use.node, 1)
    if use.lookup or not use.moved(vector, use.at[0]).lies_as(BY_ROW):
        return None
    size = shape(x)[0]
    row = Index((indices.Digit("lookup", 1, size, 1),))
    return use.along(x, 0, row)._replace(lookup=Lookup(vector, size))


def joined(use: Use) -> list[Use] | None:
    """The pieces of a concatenation or of a slice's replacement. The last guard picks each.

    The first is what remains where no other is picked.
    """
    node, pieces = use.node, []
    if family(node) is aten.cat:
        dim, start = _argument(node, 1, 0), 0
        if any(value(piece).dim() != len(use.at) for piece in _argument(node, 0)):
            return None
        for piece in _argument(node, 0):
            pieces.append(_piece(use, piece, dim, start))
            start += shape(piece)[dim]
    elif family(node) is aten.slice_scatter and (first := _start(node, 2)) is not None:
        inner = _piece(use, argument(node, 1), _argument(node, 2, 0), first)
        pieces = [use.moved(argument(node), *use.at), inner]
    return pieces or None


def halves(use: Use) -> list[Use] | None:
    """The left and right half of a matrix, each as a matrix of its own, if it joins those two."""
    while not picks_rows(use.node) and (shown := viewed(use)):
        use = shown
    rows, columns = use.matrix
    if family(use.node) is not aten.cat or not isinstance(columns, int) or not use.lies_as(FULL):
        return None
    pieces = _argument(use.node, 0)
    is_halved = [*(shape(x)[-1] * 2 for x in pieces), shape(use.node)[-1]] == [columns] * 3
    found = [in_order(piece, (rows, columns // 2)) for piece in pieces if is_halved]
    return [each for each in found if each] if found and all(found) else None


def summed(use: Use) -> list[Use] | None:
    """The terms of a sum over one short dimension, such as a group of attention heads."""
    if not is_short_sum(use.node):
        return None
    x = argument(use.node)
    dim = _argument(use.node, 1)[0] % value(x).dim()
    after = use.at[dim + bool(_argument(use.node, 2, False)) :]
    return [use.moved(x, *use.at[:dim], Index((), k), *after) for k in range(shape(x)[dim])]


def is_short_sum(node: fx.Node) -> bool:
    if node.target is not aten.sum.dim_IntList or node.kwargs or len(_argument(node, 1) or ()) != 1:
        return False
    sizes = shape(argument(node))
    count = sizes[_argument(node, 1)[0]] if sizes else None
    return isinstance(count, int) and 0 < count <= _MOST_TERMS


class RowStatistic(NamedTuple):
    of: Use
    kind: str  # "sum", "mean" or "var"
    correction: float = 0


def row_statistic(use: Use) -> RowStatistic | None:
    """What `use` is, if it is the sum, the mean or the variance of each whole row."""
    node, kind = use.node, getattr(family(use.node), "__name__", "")
    if node.target is operator.getitem and family(argument(node)) is aten.var_mean:
        node, kind = argument(node), ("var", "mean")[_argument(node, 1)]
    known = (aten.sum.dim_IntList, aten.mean.dim, aten.var.correction, aten.var_mean.correction)
    if node.target not in known or node.kwargs.get("dtype") or not use.lies_as(BY_ROW):
        return None
    x, dims = argument(node), _argument(node, 1) or ()
    if not value(x).dim() or [dim % value(x).dim() for dim in dims] != [value(x).dim() - 1]:
        return None
    rows, correction = in_order(x, use.matrix), node.kwargs.get("correction")
    if rows is None or not isinstance(correction, int | float | None):
        return None
    return RowStatistic(rows, kind, (1 if correction is None else correction) * (kind == "var"))


def has_even_rows(tensor: torch.Tensor) -> bool:
    """Whether its leading dimensions merge into one without a copy."""
    sizes = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    dims = [(size, stride) for size, stride in sizes if str(size) != "1"]
    return all(nodes.known(a[1] == b[0] * b[1]) for a, b in itertools.pairwise(dims))


def _piece(whole: Use, piece: fx.Node, dim: int, start: Size) -> Use:
    index = indices.shifted(whole.at[dim], -start)
    guards = (*whole.guards, Guard(index, shape(piece)[dim]))
    at = Index() if shape(piece)[dim] == 1 else index
    return whole.along(piece, dim, at)._replace(guards=guards)


def _start(node: fx.Node, first: int) -> int | None:
    """Where a slice starts, if that is fixed and its step is 1. Its `dim` is argument `first`."""
    dim, start = _argument(node, first, 0), _argument(node, first + 1) or 0
    size = shape(argument(node))[dim]
    if node.kwargs or _argument(node, first + 3, 1) != 1 or not isinstance(start, int):
        return None
    if start >= 0:
        return start
    return max(size + start, 0) if isinstance(size, int) else None


def _argument(node: fx.Node, position: int, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else default
