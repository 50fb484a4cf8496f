"""Writing the amaxes and casts of some matrices as the tile programs of one launch."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import fake_size, named, size_hint, value
from fp8_compile.analysis import uses
from fp8_compile.analysis.casts import picks_beside, sums_rows
from fp8_compile.analysis.expressions import Expressions, guard_of_a_step
from fp8_compile.analysis.indices import for_a_step
from fp8_compile.analysis.producers import Producer, extent_of
from fp8_compile.analysis.uses import FULL, Use
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import CONVERT, aten
from fp8_compile.kernels import steps
from fp8_compile.kernels.indices import Symbolic
from fp8_compile.kernels.program import Program
from fp8_compile.kernels.steps import Input, Step, Value
from fp8_compile.numerics.amaxes import AmaxSource
from fp8_compile.numerics.layouts import Groups, Layout, Size, hadamard_dim


@dataclass(eq=False)
class Task:
    """What one pass over a matrix yields."""

    producer: Producer
    cast: fx.Node | None = None
    amaxes: list[fx.Node] = field(default_factory=list)  # with a cast, the one that checks a guess
    sums: list[fx.Node] = field(default_factory=list)
    picks: bool = False  # whether it also writes what the matrix leaves out, if it can

    @property
    def ends(self) -> fx.Node | None:
        return ops.groups_of(self.cast or self.amaxes[0])[0]

    @property
    def groups(self) -> Groups | None:
        return ops.groups_of(self.cast or self.amaxes[0])[1]

    def inputs(self) -> Iterator[fx.Node]:
        yield from self.producer.inputs
        yield from filter(None, [self.ends])
        if self.cast:
            given = named(self.cast).amaxes
            yield from _pasts(named(given[0]).earlier) if self.amaxes else given
            yield from filter(None, [named(self.cast).seeds])


def _pasts(past: fx.Node) -> list[fx.Node]:
    """Each layer's, if several share a cast. The kernel takes their maximum itself."""
    if past.target is aten.maximum.default:
        return [each for side in past.all_input_nodes for each in _pasts(side)]
    return [past]


class LaunchBuilder:
    """Writes a program for each of the `groups`, whose tasks share a pass."""

    def __init__(self, builder: Builder, groups: list[list[Task]]) -> None:
        self.builder = builder
        self.positions: dict[Any, int] = {}
        self.inputs: list[fx.Node] = []
        self.replacements: list[tuple[fx.Node, fx.Node]] = []
        self.replaced: list[dict[str, list[fx.Node]]] = []  # by program, and then by its output
        self.programs = " | ".join(str(self._program(tasks)) for tasks in groups)

    def emit(self, zeros: fx.Node, first_zero: int) -> int:
        """Add the launch to the graph, and return how many of the `zeros` it takes."""
        node = self.builder.call(ops.launch, self.inputs, zeros, first_zero, self.programs)
        shapes = [value(each).shape for each in self.inputs]
        outputs = ops.launch_outputs(self.programs, shapes, lambda n: fake_size(n, value(zeros)))
        for (index, output), result in zip(outputs, self.builder.unpack(node), strict=True):
            for old in self.replaced[index].get(output.name, ()):
                self.replacements.append((old, self._finish(old, result)))
        sizes = (ops.zeros_taken(output) for _, output in outputs)
        return sum(size for size in sizes if isinstance(size, int))

    def _finish(self, old: fx.Node, result: fx.Node) -> fx.Node:
        if sums_rows(old):
            total = self.builder.inline(_finish_sum, result, value(old).dim())
            return self.builder.call(CONVERT.default, total, value(old).dtype)
        return result

    def _input(self, node: fx.Node, shape: Any = None) -> Input:
        """The position of `node` among the kernel's inputs, as a matrix of `shape` if given."""
        key = node, shape or uses.shape(node)
        if key not in self.positions:
            if key[1] != uses.shape(node):
                node = self.builder.inline(_as_matrix, node, shape[1] == 1)
            self.positions[key] = len(self.inputs)
            self.inputs.append(node)
        return Input(self.positions[key])

    def _program(self, tasks: list[Task]) -> Program:
        self.replaced.append({})
        leaves = dict.fromkeys(leaf for task in tasks for leaf in task.producer.leaves)
        ordered = sorted(leaves, key=lambda leaf: extent_of(leaf) != FULL)
        loads = {leaf: self._load(f"x{number}", leaf) for number, leaf in enumerate(ordered)}
        source, halves = tasks[0].producer.source, tasks[0].producer.halves
        if extent_of(first := ordered[0]) != FULL or halves:
            loads[first] = replace(loads[first], shape=_spelled(uses.shape(source)))
        names = {leaf: Value(load.name) for leaf, load in loads.items()}
        expressions = Expressions(names, tasks[0].producer.stored)
        writes = list(self._for_the_graph(tasks[0].producer, expressions))
        for number, task in enumerate(tasks):
            left, *right = map(expressions.name, halves or [Use.of(task.producer.source)])
            writes += (own := list(self._writes(task, left, number)))
            writes += _for_right_half(own, right[0], halves[0].matrix[1]) if right else []
            writes += self._picks(task.producer, expressions, number) if task.picks else []
        groups, ends = tasks[0].groups, self._input(tasks[0].ends) if tasks[0].ends else None
        tiles = [steps.GroupTiles("tiles", groups, ends)] if groups else []
        return Program((*tiles, *loads.values(), *expressions.in_order(), *writes))

    def _load(self, name: str, leaf: Use) -> steps.Load:
        if extent := extent_of(leaf):
            sizes = [n if varies else 1 for n, varies in zip(leaf.matrix, extent, strict=True)]
            return steps.Load(name, self._input(leaf.node, tuple(sizes)))
        at = tuple(for_a_step(index, leaf.axes) for index in leaf.at)
        guards = tuple(guard_of_a_step(guard, leaf.axes) for guard in leaf.guards)
        load = steps.Gather(name, self._input(leaf.node), at=at, guards=guards)
        if (lookup := leaf.lookup) is None:
            return load
        return replace(
            load, lookup=self._input(lookup.indices), lookup_size=Symbolic.of(lookup.size)
        )

    def _for_the_graph(self, producer: Producer, expressions: Expressions) -> Iterator[Step]:
        """The steps that write what Inductor would otherwise have computed."""
        for number, use in enumerate(producer.stored):
            self.replaced[-1][f"out_{number}"] = [use.node]
            dtype, shape = value(use.node).dtype, _spelled(uses.shape(use.node))
            yield steps.Store(f"out_{number}", expressions.name(use), dtype, shape, not use.is_full)
        for number, (total, terms) in enumerate(producer.column_sums.items()):
            self.replaced[-1][f"totals_{number}"] = [total]
            yield steps.Matrix(f"t{number}", expressions.name(terms), torch.float32)
            yield steps.ColumnSums(f"totals_{number}", Value(f"t{number}"), _summed_rows(producer))

    def _picks(self, producer: Producer, expressions: Expressions, number: int) -> list[Step]:
        picks, operands = picks_beside(producer.source), producer.steps.get(Use.of(producer.source))
        if not (picks and operands):
            return []
        self.replaced[-1][f"picked_{number}"] = picks
        where, *_, x = map(expressions.name, operands)
        return [steps.Pick(f"picked_{number}", x, where)]

    def _writes(self, task: Task, computed: Value, number: int) -> Iterator[Step]:
        """The steps that make a task's amaxes, sums and FP8 copies of the value `computed`."""
        replaced, matrix = self.replaced[-1], Value(f"m{number}")
        yield steps.Matrix(matrix, computed, value(task.producer.source).dtype)
        for index, amax in enumerate(task.amaxes):
            replaced[f"amax_{number}_{index}"] = [amax]
            yield steps.Amax(
                f"amax_{number}_{index}", matrix, named(amax).dim, hadamard_dim(named(amax).text)
            )
        if task.sums:
            replaced[f"sums_{number}"] = task.sums
            yield steps.ColumnSums(f"sums_{number}", matrix, _summed_rows(task.producer))
        if task.cast and task.amaxes:
            yield self._guess(f"guess{number}", f"amax_{number}_0", named(task.cast).amaxes[0])
        if task.cast:
            yield from self._copies(task.cast, number, is_guessed=bool(task.amaxes))

    def _guess(self, name: str, current: str, chosen: fx.Node) -> Step:
        self.replaced[-1][f"used_{name}"], given = [chosen], named(chosen)
        source, earlier = AmaxSource.parse(given.source), map(self._input, _pasts(given.earlier))
        return steps.GuessAmax(name, current, Layout.parse(given.layout), source, tuple(earlier))

    def _copies(self, cast: fx.Node, number: int, is_guessed: bool) -> Iterator[Step]:
        amaxes, results = iter(named(cast).amaxes), itertools.count()
        earlier: dict[Hashable, Value] = {}
        for index, layout in enumerate(ops.layouts_of(cast)):
            name, matrix = f"q{number}_{index}", Value(f"m{number}")
            step = steps.Quantize(name, matrix, layout)
            if layout.format.bits == 4:
                seeds = self._input(named(cast).seeds) if layout.stochastic else None
                step = steps.QuantizeNvfp4(name, matrix, layout, seeds=seeds)
            if layout.takes_amax:
                amax = Value(f"guess{number}") if is_guessed else self._input(next(amaxes))
                same = earlier.get((amax, layout.canonical(), not layout.transposed))
                earlier[amax, layout.canonical(), layout.transposed] = Value(step.name)
                step = replace(
                    step, amax=amax, same_bytes_as=same if layout.has_one_scale else None
                )
            for output in step.results:
                position = next(results)
                readers = [user for user in cast.users if user.args[1] == position]
                self.replaced[-1].setdefault(output, []).extend(readers)
            yield step


def _for_right_half(left: list[Any], computed: Value, width: int) -> list[Step]:
    """The steps that wrote the `left` half, for the value `computed`. They share their outputs."""
    matrix = replace(left[0], name=f"{left[0].name}_right", value=computed, shift=width)
    return [matrix, *(replace(x, matrix=Value(matrix.name)) for x in left if hasattr(x, "matrix"))]


def _as_matrix(x: Tensor, is_column: bool) -> Tensor:
    if is_column:
        return x.reshape(x.numel(), 1)
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _finish_sum(partials: Tensor, dims: int) -> Tensor:
    return partials.sum(0)[(None,) * (dims - 1)]


def _spelled(shape: Sequence[Size]) -> tuple[steps.Extent, ...]:
    return tuple(map(Symbolic.of, shape))


def _summed_rows(producer: Producer) -> int:
    """For each partial column sum. With whole rows, few enough to give each SM two programs."""
    if not producer.holds_rows:
        return steps.SUMMED_ROWS
    rows = size_hint(value(producer.source).shape[0])
    return min(max(1 << (rows // 512).bit_length(), 4), 32)
