"""The computation behind a matrix, as far as a tile program can do it in the cast kernel.

That is pointwise operators, views, gathers of rows, concatenations and short sums. A kernel that
holds whole rows also takes their sums, as a norm needs. `writers.py` adds results that the rest of
the graph takes.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import size_hint, value
from fp8_compile.analysis import pointwise, uses
from fp8_compile.analysis.casts import passes_over, readers_of
from fp8_compile.analysis.expressions import operands
from fp8_compile.analysis.uses import BY_ROW, FULL, Use
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.walks import depth_first
from fp8_compile.numerics.layouts import Layout

# More would spill registers.
_MOST_FULL_LEAVES, _MOST_FULL_LOADS, _MOST_STEPS = 4, 12, 64
_MOST_NODES = 4 * _MOST_STEPS  # with views; it will be refused, however many more there are
_WIDEST_TILE = 128
_SHORTEST_RUN = 16  # of neighbouring elements, for loads to be coalesced


@dataclass
class Producer:
    """The `steps` that give `source` from the `leaves`, which are loaded."""

    source: fx.Node
    leaves: dict[Use, None] = field(default_factory=dict)
    steps: dict[Use, list[Use]] = field(default_factory=dict)  # each after its operands
    stored: list[Use] = field(default_factory=list)  # written out, for the rest of the graph
    column_sums: dict[fx.Node, Use] = field(default_factory=dict)  # with what each adds up
    halves: list[Use] = field(default_factory=list)  # if each tile computes both, left and right

    @staticmethod
    def whole(source: fx.Node) -> "Producer":
        return Producer(source, {Use.of(source): None})

    @property
    def full_leaves(self) -> set[fx.Node]:
        return {leaf.node for leaf in self.leaves if leaf.is_full}

    @property
    def inputs(self) -> list[fx.Node]:
        lookups = (leaf.lookup.indices for leaf in self.leaves if leaf.lookup)
        return [*(leaf.node for leaf in self.leaves), *lookups]

    @property
    def holds_rows(self) -> bool:
        return any(map(uses.row_statistic, self.steps))

    def behind(self, use: Use) -> Iterator[Use]:
        """`use`, and the steps and leaves that it is computed from."""
        return depth_first(use, lambda each: self.steps.get(each, ()))

    def bytes_read(self, *wanted: Use) -> int:
        """What another kernel reads to compute these, but for what is broadcast."""

        def inputs(each: Use) -> list[Use]:
            return self.steps.get(each, []) if each.is_full and each not in self.stored else []

        reached = {each for use in wanted for each in depth_first(use, inputs) if each.is_full}
        loads = [each.node for each in reached if each in self.leaves or each in self.stored]
        count = size_hint(value(self.source).numel())
        return sum(
            min(pointwise.bytes_of(x), loads.count(x) * count * value(x).element_size())
            for x in set(loads)
        )

    def fits(self, most_leaves: int = _MOST_FULL_LEAVES) -> bool:
        """Whether one kernel can run it well."""
        loads = [leaf for leaf in self.leaves if leaf.is_full]
        ours = set(readers_of(self.source))
        has_large_tiles = any(
            x.has_block_scales and max(x.block) > 64 for x in _layouts(self.source)
        )
        is_plain = all(map(extent_of, self.leaves)) and not self.stored  # so it names no size
        return (
            0 < len(self.full_leaves) <= most_leaves
            and len(loads) <= (most_leaves if has_large_tiles else _MOST_FULL_LOADS)
            and len(self.steps) < _MOST_NODES
            and sum(not pointwise.is_view(step.node) for step in self.steps) <= _MOST_STEPS
            and all(
                (is_in_memory(x.node, ours) or _is_repeated(x)) and _is_coalesced(x) for x in loads
            )
            and (is_plain or all(nodes.can_be_spelled(x.node) for x in (*self.steps, *self.leaves)))
        )


def extent_of(leaf: Use) -> uses.Extent | None:
    """How a leaf can be loaded as a matrix, a column, a row or a number. None if only by index."""
    tensor = value(leaf.node)
    has_columns = uses.shape(leaf.node)[-1:] == leaf.matrix[1:] and uses.has_even_rows(tensor)
    extents = (FULL, uses.BY_COLUMN) * has_columns + (BY_ROW, uses.SCALAR)
    return next(filter(leaf.lies_as, extents), None)


def find_producer(source: fx.Node) -> Producer:
    """What each pass over `source` should compute itself.

    `source` is its own only leaf if anything else needs it, or if that moves fewer bytes.
    """
    ours = set(readers_of(source))
    if not set(pointwise.readers(pointwise.base_of(source))) <= ours:
        return Producer.whole(source)
    producer = _by_halves(source) or Walk(Producer(source)).visit(Use.of(source))
    if not producer.fits():
        return Producer.whole(source)
    passes, read = passes_over(source), producer.bytes_read(*producer.halves or [Use.of(source)])
    unfused = read + (1 + passes) * pointwise.bytes_of(source)
    is_cheaper = (passes + is_read_anyway(producer)) * read <= unfused
    return producer if is_cheaper else Producer.whole(source)


def _by_halves(source: fx.Node) -> Producer | None:
    """For two matrices side by side, as the gradients of a gate and of what it gates are."""
    halves, (rows, columns) = uses.halves(Use.of(source)), uses.shape(source)
    widths = [x.shape(rows, columns)[not x.transposed] for x in _layouts(source)]
    if not halves or columns % (2 * _WIDEST_TILE) or any(width != columns for width in widths):
        return None
    walk = Walk(Producer(source, halves=halves))
    for half in halves:
        walk.visit(half)
    return walk.producer if walk.producer.fits() else None


def _layouts(source: fx.Node) -> list[Layout]:
    return [x for each in source.users if each.target is ops.cast for x in ops.layouts_of(each)]


def is_read_anyway(producer: Producer) -> bool:
    """Whether Inductor makes a pass over its leaves, to reduce something that it broadcasts."""

    def inputs(node: fx.Node) -> list[fx.Node]:
        is_small = node.target is operator.getitem or pointwise.is_view(node)
        return node.all_input_nodes if is_small or pointwise.is_pointwise(node) else []

    count = size_hint(value(producer.source).numel())
    loaded = set(map(pointwise.base_of, producer.full_leaves))
    return any(
        pointwise.is_reduction(node)
        and size_hint(value(argument(node)).numel()) >= count
        and not loaded.isdisjoint(depth_first(argument(node), inputs))
        for leaf in producer.leaves
        if not leaf.is_full
        for node in depth_first(leaf.node, inputs)
    )


def is_computed(node: fx.Node) -> bool:
    """Whether Inductor would work `node` out in its readers' kernels, if they all can."""
    is_fill = family(node) in (*uses.JOINS, aten.select_scatter, aten.full)
    return (
        is_fill or pointwise.is_pointwise(node) or uses.is_short_sum(node) or uses.picks_rows(node)
    )


def is_in_memory(node: fx.Node, ours: set[fx.Node]) -> bool:
    """Whether it would be written out even if the nodes in `ours` did not need it."""
    base = pointwise.base_of(node)
    return not is_computed(base) or not all(
        each in ours
        or pointwise.is_fusible(each)
        or family(each) in uses.JOINS
        or uses.picks_rows(each)
        for each in pointwise.readers(base)
    )


class Walk:
    """Adds steps and leaves to a `producer`.

    Given `can_store`, it takes row statistics too, and what must be written out if that agrees.
    """

    def __init__(self, producer: Producer, can_store: Callable[[Use], bool] | None = None) -> None:
        self.producer, self.can_store = producer, can_store
        self.ours = set(readers_of(producer.source))

    def visit(self, use: Use, depth: int = 0) -> Producer:
        producer = self.producer
        if use in producer.steps or use in producer.leaves:
            return producer
        is_too_long = depth > _MOST_STEPS or len(producer.steps) >= _MOST_NODES
        inputs = None if is_too_long or not self._should_compute(use) else self._operands(use)
        if inputs is None:
            producer.leaves[use] = None
            return producer
        for each in inputs:
            self.visit(each, depth + 1)
        producer.steps[use] = inputs
        return producer

    def _operands(self, use: Use) -> list[Use] | None:
        return operands(use, takes_rows=self.can_store is not None)

    def _should_compute(self, use: Use) -> bool:
        if family(use.node) in (aten.full, aten.expand):
            return True
        if _is_repeated(use) and not (pointwise.is_view(use.node) or _widens(use.node)):
            return False
        if not use.is_full:
            return self._hides_one(use) if pointwise.is_view(use.node) else self._is_cheap(use)
        if not is_in_memory(use.node, self.ours):
            return True
        base: Use | None = use
        while base and pointwise.is_view(base.node):
            base = uses.viewed(base)
        return bool(self.can_store and base and self.can_store(base))

    def _hides_one(self, view: Use) -> bool:
        """Whether `view` shows something that is not in memory yet."""
        base = pointwise.base_of(view.node)
        return is_computed(base) or (self.can_store is not None and _is_statistic(base))

    def _is_cheap(self, use: Use, depth: int = 16) -> bool:
        """Whether a broadcast value needs no kernel of Inductor's, if ours computes it."""
        if self.can_store and uses.row_statistic(use):
            return True
        base = pointwise.base_of(use.node)
        if not (is_computed(base) or _is_statistic(base)):
            return True
        inputs = self._operands(use) if depth else None
        return inputs is not None and all(self._is_cheap(each, depth - 1) for each in inputs)


def _is_repeated(use: Use) -> bool:
    """Whether a lookup takes its elements many times, so that it pays to compute them once."""
    if use.lookup is None:
        return False
    count = value(use.lookup.indices).numel() * nodes.fake_size(str(use.matrix[1]), value(use.node))
    return size_hint(value(use.node).numel()) < size_hint(count)


def _widens(node: fx.Node) -> bool:
    size = pointwise.bytes_of
    return family(node) is CONVERT and size(argument(node)) < size(node)


def _is_statistic(node: fx.Node) -> bool:
    return pointwise.is_reduction(argument(node) if node.target is operator.getitem else node)


def _is_coalesced(leaf: Use) -> bool:
    """Whether neighbouring rows or columns mostly take neighbours in memory."""
    tensor: torch.Tensor = value(leaf.node)
    if extent_of(leaf):
        return True
    position = [
        digit
        for index, stride in zip(leaf.at, tensor.stride(), strict=True)
        for digit in index.digits
        if nodes.known(stride == 1) and digit.divisor == digit.factor == 1
    ]
    return any(not isinstance(d.modulus, int) or d.modulus >= _SHORTEST_RUN for d in position)
