"""The computation behind a matrix, as far as a tile program can do it in the cast kernel.

That is its pointwise operators. A reduction, such as a norm's, is a leaf that Inductor computes.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, named, value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.expressions import is_expressible
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, RESHAPES, aten, family
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.ir.walks import depth_first

Extent = tuple[bool, bool]  # whether a value varies from row to row, and from column to column
FULL: Extent = (True, True)
READERS = (ops.amax, ops.delayed_amax, ops.cast)
BY_INDUCTOR = "fp8_by_inductor"  # marks a reader whose own kernel was timed, and lost to Inductor's
# More would spill registers.
_MOST_FULL_LEAVES, _MOST_STEPS, _MOST_LAYOUTS = 4, 64, 2
_LOADABLE = (*CONVERTIBLE, torch.bool, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


@dataclass
class Producer:
    source: fx.Node
    leaves: dict[fx.Node, Extent] = field(default_factory=dict)
    steps: dict[fx.Node, None] = field(default_factory=dict)  # each after its inputs

    @property
    def full_leaves(self) -> list[fx.Node]:
        return [leaf for leaf, extent in self.leaves.items() if extent == FULL]


def sums_rows(node: fx.Node) -> bool:
    """Whether `node` is a bias gradient, which the cast of its matrix can add up on its way."""
    is_sum = node.target is aten.sum.dim_IntList and str(node.args[1]) == "[0]" and not node.kwargs
    return is_sum and _is_only_returned(node)


def _is_only_returned(node: fx.Node) -> bool:
    """Whether only the graph's output takes `node`, so that no cast in its launch needs it."""

    def readers(each: fx.Node) -> list[fx.Node]:
        return list(pointwise.readers(each)) if each is node or family(each) is CONVERT else []

    later = (each for each in depth_first(node, readers) if each is not node)
    return all(each.op == "output" or family(each) is CONVERT for each in later)


def find_producer(source: fx.Node) -> Producer:
    """The operators that the cast kernel should run itself to get `source`, and their inputs.

    `source` is its own only leaf if computing it in each pass would move more bytes.
    """
    whole, producer = Producer(source, {source: FULL}), Producer(source)
    ours = [user for user in source.users if user.target in READERS or sums_rows(user)]
    if not set(pointwise.readers(pointwise.base_of(source))) <= set(ours):
        return whole
    _visit(producer, source, FULL, set(ours))
    full = producer.full_leaves
    if not 0 < len(full) <= _MOST_FULL_LEAVES or len(producer.steps) > _MOST_STEPS:
        return whole
    if not all(_is_in_memory(leaf, set(ours)) for leaf in full):
        return whole
    passes = sum(user.target is ops.cast for user in ours) + any(map(feeds_a_scale, ours))
    read, size = sum(map(pointwise.bytes_of, full)), pointwise.bytes_of(source)
    return producer if passes * read <= read + (1 + passes) * size else whole


def feeds_a_scale(amax: fx.Node) -> bool:
    """Whether a cast has to wait for `amax`. One whose scale is guessed does not."""
    return amax.target is ops.amax and any(user.target is ops.scale for user in amax.users)


def mergeable_casts(graph: fx.Graph, recomputed_too: bool) -> list[list[fx.Node]]:
    """The groups of casts that each could be one."""
    siblings = defaultdict(list)
    for cast in (node for node in graph.nodes if node.target is ops.cast):
        if len(ops.layouts_of(cast)) == 1 and (recomputed_too or not nodes.is_recomputed(cast)):
            siblings[named(cast).x, nodes.is_pinned_backward(cast)].append(cast)
    return [
        casts[start : start + _MOST_LAYOUTS]
        for casts in siblings.values()
        for start in range(0, len(casts) - 1, _MOST_LAYOUTS)
    ]


def _is_in_memory(node: fx.Node, ours: set[fx.Node]) -> bool:
    base = pointwise.base_of(node)
    if not pointwise.is_pointwise(base):
        return family(base) not in (aten.cat, aten.slice_scatter, aten.select_scatter, aten.full)
    return not all(each in ours or pointwise.is_fusible(each) for each in pointwise.readers(base))


def _visit(
    producer: Producer, node: fx.Node, extent: Extent, ours: set[fx.Node], depth: int = 0
) -> None:
    if node in producer.steps or node in producer.leaves:
        return
    if depth > _MOST_STEPS:  # it will be refused, however long it is
        producer.leaves[node] = extent
        return
    # What varies by row alone comes from a reduction, whose kernel computes it for nothing.
    is_leaf = extent == (True, False) or (extent == FULL and _is_in_memory(node, ours))
    inputs = None if is_leaf and family(node) is not aten.full else _inputs(node, extent)
    if inputs is None:
        producer.leaves[node] = extent
        return
    for each, own_extent in inputs.items():
        _visit(producer, each, own_extent, ours, depth + 1)
    producer.steps[node] = None


def _inputs(node: fx.Node, extent: Extent) -> dict[fx.Node, Extent] | None:
    """The inputs of `node` with their extents, or None if the kernel cannot compute it."""
    if not is_expressible(node):
        return None
    result, found = value(node), {}
    for each in node.all_input_nodes:
        tensor = value(each)
        if not isinstance(tensor, torch.Tensor):  # a size that a view takes
            continue
        own = _extent(tensor, result, extent, is_reshape=family(node) in RESHAPES)
        if own is None or tensor.dtype not in _LOADABLE or tensor.device != result.device:
            return None
        found[each] = own
    return found


def _extent(tensor: Any, result: Any, extent: Extent, is_reshape: bool) -> Extent | None:
    (*leading, last), (*all_leading, all_last) = tensor.shape or [1], result.shape or [1]
    rows = known(math.prod(leading) == math.prod(all_leading))
    columns = known(last == all_last)
    is_broadcast = not is_reshape and known(last == 1)
    if not (columns or is_broadcast) or not (rows or known(math.prod(leading) == 1)):
        return None
    own = extent[0] and rows, extent[1] and columns
    return own if own != FULL or _has_even_rows(tensor) else None


def _has_even_rows(tensor: torch.Tensor) -> bool:
    """Whether its leading dimensions merge into one without a copy."""
    dims = [
        (n, s) for n, s in zip(tensor.shape[:-1], tensor.stride(), strict=False) if str(n) != "1"
    ]
    return all(known(outer == n * s) for (_, outer), (n, s) in itertools.pairwise(dims))
