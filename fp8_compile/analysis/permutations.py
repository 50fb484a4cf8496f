"""Finding the gathers and scatters of rows whose indices provably come from a sort.

A sort's indices name each position once, whatever was sorted. Nothing here looks at values.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile._torch.nodes import known, value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family, prims

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
# torchtitan's `scatter_add`, which it wraps to turn deterministic algorithms on.
_TITANS_SCATTER_ADD = "torchtitan.deterministic_scatter_add.default"


class Routing(NamedTuple):
    """The indices `order // copies`, where `order` is a permutation of `range(len(order))`."""

    order: fx.Node
    copies: int | fx.Node  # how many times each row is named; a node if that is symbolic


class Scatter(NamedTuple):
    """Each of `rows` is put, or added, into the row of `base` that `routing` names."""

    base: fx.Node
    rows: fx.Node
    routing: Routing
    adds: bool


class Gather(NamedTuple):
    """`table[indices]`."""

    table: fx.Node
    indices: fx.Node
    routing: Routing


def find_scatter(node: fx.Node) -> Scatter | None:
    """What `node` is, if it writes every row of its result equally often."""
    if not (parts := _as_scatter(node)):
        return None
    base, indices, rows, adds = parts
    routing = _routing_over(base, indices)
    if not routing or not (adds or routing.copies == 1):
        return None
    is_alike = value(rows).dtype == value(base).dtype and value(rows).device == value(base).device
    if not is_alike or not _has_shape(rows, _length(routing.order), *value(base).shape[1:]):
        return None
    return Scatter(base, rows, routing, adds)


def find_gather(node: fx.Node) -> Gather | None:
    """What `node` is, if it takes every whole row of a table equally often."""
    if node.target is aten.index.Tensor:
        indices = _only(node.args[1])
    elif node.target is aten.gather.default and _is_along_rows(node):
        indices = _repeated_across(argument(node, 2), argument(node))
    else:
        return None
    routing = _routing_over(argument(node), indices)
    return Gather(argument(node), indices, routing) if indices and routing else None


def inverted_by(order: fx.Node) -> fx.Node | None:
    """The permutation that `order` is the inverse of, if the graph computes it as that."""
    if _is_argsort(order):
        sort = argument(order)
        is_descending = sort.kwargs.get("descending") or any(sort.args[2:])
        return None if is_descending else _permutation(argument(sort))
    if order.target in _PUTS and (scatter := find_scatter(order)) and not scatter.adds:
        is_counted = scatter.rows.target is prims.iota.default and value(order).dtype == torch.int64
        if is_counted and (scatter.rows.kwargs["start"], scatter.rows.kwargs["step"]) == (0, 1):
            return scatter.routing.order
    return None


def _as_scatter(node: fx.Node) -> tuple[fx.Node, fx.Node | None, fx.Node, bool] | None:
    """Its base, its vector of row indices, its rows, and whether it adds them."""
    args: Any = node.args
    if node.kwargs:
        return None
    if node.target in _PUTS:
        return args[0], _only(args[1]), args[2], len(args) > 3 and args[3]
    if node.target in (aten.index_add.default, aten.index_copy.default) and _is_along_rows(node):
        return args[0], args[2], args[3], node.target is aten.index_add.default
    if node.target in (aten.scatter_add.default, aten.scatter.src) and _is_along_rows(node):
        adds = node.target is aten.scatter_add.default
        return args[0], _repeated_across(args[2], args[0]), args[3], adds
    if str(node.target) == _TITANS_SCATTER_ADD and len(args) == 3:
        return args[0], _repeated_across(args[1], args[0]), args[2], True
    return None


def _routing_over(table: fx.Node, indices: fx.Node | None) -> Routing | None:
    """What `indices` are, if they name each row of `table` equally often."""
    if indices is None or value(indices).dim() != 1 or value(indices).device != value(table).device:
        return None
    indices = _unviewed(indices)
    copies: Any = 1
    if _is_floor_division(indices):
        indices, copies = argument(indices), indices.args[1]
    if not isinstance(value(copies), int | torch.SymInt) or not known(value(copies) >= 1):
        return None
    order = _permutation(indices)
    if order and value(table).dim() and known(_length(order) == _length(table) * value(copies)):
        return Routing(order, copies)
    return None


def _permutation(node: fx.Node) -> fx.Node | None:
    """The vector that has the elements of `node`, if they are `range(n)` in some order."""
    order = _unviewed(node)
    is_vector = value(node).dim() == value(order).dim() == 1
    return order if is_vector and (_is_argsort(order) or inverted_by(order)) else None


def _is_argsort(node: fx.Node) -> bool:
    is_second = node.target is operator.getitem and node.args[1] == 1
    return bool(is_second) and family(argument(node)) is aten.sort


def _is_floor_division(node: fx.Node) -> bool:
    """Of a tensor of integers that are not negative, so that truncating is the same."""
    is_rounded = node.target is aten.div.Tensor_mode and node.kwargs.get("rounding_mode")
    is_division = bool(is_rounded) or family(node) is aten.floor_divide
    return is_division and isinstance(node.args[0], fx.Node)


def _unviewed(node: fx.Node) -> fx.Node:
    """The earliest node with the same integers in the same order."""
    while family(node) in RESHAPES or _keeps_positions(node):
        node = argument(node)
    return node


def _keeps_positions(node: fx.Node) -> bool:
    """Whether it converts to integers that can hold any position in it."""
    if family(node) is not CONVERT:
        return False
    dtype, count = value(node).dtype, value(node).numel()
    return bool(dtype == torch.int64 or (dtype == torch.int32 and known(count <= 2**31)))


def _repeated_across(indices: fx.Node, table: fx.Node) -> fx.Node | None:
    """`vector`, if `indices` is `vector[:, None].expand(-1, columns)` for all of `table`'s."""
    if family(indices) is not aten.expand or value(table).dim() != 2:
        return None
    column, vector, count = argument(indices), _unviewed(argument(indices)), _length(indices)
    is_repeated = _has_shape(indices, count, value(table).shape[1]) and _has_shape(column, count, 1)
    return vector if is_repeated and _has_shape(vector, count) else None


def _is_along_rows(node: fx.Node) -> bool:
    return node.args[1] in (0, -value(argument(node)).dim())


def _only(indices: Any) -> fx.Node | None:
    return indices[0] if len(indices) == 1 else None


def _has_shape(node: fx.Node, *sizes: Any) -> bool:
    shape = value(node).shape
    return len(shape) == len(sizes) and all(map(known, map(operator.eq, shape, sizes)))


def _length(node: fx.Node) -> Any:
    """`len`, which would fix a symbolic size."""
    return value(node).shape[0]
