"""Producers that replace a kernel of Inductor's, and so write its results as well.

    h = x + y;  r = rsqrt(mean(h * h));  cast(h * r * gain)   ->   h, r, fp8 = launch(x, y, gain)

Each result is written by the first pass over the matrix. A second pass loads it.
"""

import copy
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import fx

from fp8_compile._torch.nodes import value
from fp8_compile.analysis import pointwise, uses
from fp8_compile.analysis.casts import passes_over, readers_of, sums_rows
from fp8_compile.analysis.producers import (
    Producer,
    Walk,
    find_producer,
    is_computed,
    is_read_anyway,
)
from fp8_compile.analysis.uses import BY_ROW, FULL, Use
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Order
from fp8_compile.ir.gemms import argument, aten, family
from fp8_compile.ir.plan import CONVERTIBLE

# More would spill registers.
_WIDEST_ROW, _MOST_LEAVES_OF_A_ROW, _MOST_COLUMN_SUMS = 8192, 5, 3
_FARTHEST_SUM = 8  # in nodes, from one that the kernel has


def find_writer(
    source: fx.Node, takes_rows: bool, scales: Sequence[fx.Node], order: Order, latest: int
) -> Producer | None:
    """The producer for the first pass over `source`, if it pays for that to write other results.

    If the kernel `takes_rows`, it can run a norm. It also needs `scales`, and nothing that comes
    after the position `latest`.
    """
    if not is_computed(base := pointwise.base_of(source)) and base.target is not ops.rounded:
        return None
    search, columns = _Search(source, order, latest), uses.shape(source)[1]
    takes_rows = takes_rows and isinstance(columns, int) and 1 < columns <= _WIDEST_ROW
    for find in (search.with_norm,) * takes_rows + (search.with_source_stored,):
        if (writer := find()) and search.can_run_first(writer, scales):
            return writer
    return None


class _Search:
    def __init__(self, source: fx.Node, order: Order, latest: int) -> None:
        self.source, self.order, self.latest = source, order, latest
        self.ours, self.root = set(readers_of(source)), Use.of(source)

    def with_norm(self) -> Producer | None:
        """With row statistics, and all else that their kernel would have written."""
        writer = Walk(Producer(self.source), self._can_store).visit(self.root)
        if writer.holds_rows and not writer.fits(_MOST_LEAVES_OF_A_ROW):
            # Inductor writes a residual sum of many terms, as after a mixture's combine.
            walk = Walk(
                Producer(self.source),
                lambda use: use.node.target is not ops.rounded and self._can_store(use),
            )
            writer = walk.visit(self.root)
        if not writer.holds_rows or not writer.fits(_MOST_LEAVES_OF_A_ROW):
            return None
        for total in self._column_sums_near(writer):
            terms = uses.in_order(argument(total), self.root.matrix)
            if terms and len(writer.column_sums) < _MOST_COLUMN_SUMS:
                trial = Producer(self.source, copy.copy(writer.leaves), copy.copy(writer.steps))
                if Walk(trial, lambda _: False).visit(terms).leaves == writer.leaves:
                    writer.steps, writer.column_sums[total] = trial.steps, terms
        for result in self._results(writer):  # one by one: later ones may follow from it cheaply
            writer.stored.append(result)
        is_writable = all(map(_is_writable, writer.stored))
        return writer if is_writable and writer.fits(_MOST_LEAVES_OF_A_ROW) else None

    def with_source_stored(self) -> Producer | None:
        """With `source` written, where it would otherwise be read back straight away."""
        base: Use | None = self.root
        while base and pointwise.is_view(base.node):
            base = uses.viewed(base)
        if not base or family(base.node) is aten.cat or not _is_writable(base):
            return None
        if find_producer(self.source).steps:
            return None
        walk = Walk(Producer(self.source))
        walk.ours |= set(pointwise.readers(base.node))
        writer = walk.visit(self.root)
        writer.stored = [base]
        inner = {x.node for x in writer.steps if x.is_full and family(x.node) is not aten.full}
        inner -= {base.node, *_views(base.node)}
        others = self._other_readers(writer, inner | writer.full_leaves)
        # Inductor would have served those in the same pass.
        is_alone = not is_read_anyway(writer) and not any(map(pointwise.is_fusible, others))
        return writer if base in writer.steps and is_alone and writer.fits() else None

    def can_run_first(self, writer: Producer, scales: Sequence[fx.Node]) -> bool:
        """Whether its results can wait for its inputs. A collective must keep its turn."""
        later = self._after(use.node for use in writer.stored)
        needed = {*writer.inputs, *scales}
        return later.isdisjoint(needed) and not any("c10d" in str(n.target) for n in later)

    def _can_store(self, use: Use) -> bool:
        """Whether no other kernel has to run between `use` and the matrix."""
        if not (is_computed(use.node) or use.node.target is ops.rounded) or not _is_writable(use):
            return False
        kernels = (n for n in self._after([use.node]) - {use.node} if not _is_in_passing(n))
        return self.source not in self._after(kernels)

    def _after(self, starts: Iterable[fx.Node]) -> set[fx.Node]:
        """These nodes and all that follow from them, as far as a launch's inputs can lie."""
        found = set(waiting := list(starts))
        while waiting:
            for user in waiting.pop().users:
                if user not in found and self.order[user] <= self.latest:
                    found.add(user)
                    waiting.append(user)
        return found

    def _column_sums_near(self, writer: Producer) -> list[fx.Node]:
        ring = {use.node: None for use in (*writer.leaves, *writer.steps) if use.is_full}
        found: dict[fx.Node, None] = {}
        for _ in range(_FARTHEST_SUM):
            users = {user: None for node in ring for user in node.users}
            found |= {user: None for user in users if sums_rows(user)}
            ring = {n: None for n in users if pointwise.is_pointwise(n) or pointwise.is_view(n)}
        return [n for n in found if uses.shape(n)[-1] == self.root.matrix[1]]

    def _other_readers(self, writer: Producer, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        inner = {*(use.node for use in writer.steps), *writer.column_sums, *self.ours}
        inner |= {argument(node) for node in inner if node.target is operator.getitem}
        return (each for node in nodes for each in pointwise.readers(node) if each not in inner)

    def _results(self, writer: Producer) -> Iterator[Use]:
        """The steps whose values must be in memory afterwards, or are dear to compute again."""
        statistics = {
            use for use in writer.steps if any(map(uses.row_statistic, writer.behind(use)))
        }
        small = {use.node for use in statistics if not use.is_full}
        base = pointwise.base_of(self.source)
        for use in (each for each in writer.steps if not pointwise.is_view(each.node)):
            node = use.node
            if node in small:
                if any(each not in small for each in pointwise.readers(node)):
                    yield use
            elif use.is_full and family(node) is not aten.full:
                size = pointwise.bytes_of(node)
                is_dear = writer.bytes_read(use) + size * (use in statistics) > 2 * size
                others = list(self._other_readers(writer, [node]))
                is_needed = node.target is ops.rounded or not all(map(pointwise.is_fusible, others))
                is_read_again = others or (node is base and passes_over(self.source) > 1)
                if is_needed or (is_read_again and is_dear) or (others and node is base):
                    yield use


def _views(node: fx.Node) -> Iterator[fx.Node]:
    for user in filter(pointwise.is_view, node.users):
        yield from (user, *_views(user))


def _is_in_passing(node: fx.Node) -> bool:
    """Whether a kernel could compute `node` on its way to something else."""
    is_light = node.target in (operator.getitem, ops.rounded) or pointwise.is_view(node)
    is_size = not isinstance(value(node), torch.Tensor | tuple | list)
    return is_light or is_size or is_computed(node) or pointwise.is_reduction(node)


def _is_writable(use: Use) -> bool:
    """Whether a kernel's row-major output can stand in for its node."""
    tensor = value(use.node)
    is_dense = tensor.dtype in CONVERTIBLE and tensor.dim() and tensor.is_contiguous()
    return bool(is_dense) and use.lies_as(FULL if use.is_full else BY_ROW)
