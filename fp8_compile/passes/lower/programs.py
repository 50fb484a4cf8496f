"""Writing the amaxes, scales and casts of some matrices as the tile programs of one launch."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from fp8_compile._torch.nodes import fake_size, named, size_hint, value
from fp8_compile.analysis import uses
from fp8_compile.analysis.casts import amax_behind, picks_beside, sums_rows
from fp8_compile.analysis.expressions import Expressions, guard_text
from fp8_compile.analysis.producers import Producer, extent_of
from fp8_compile.analysis.uses import FULL, Use
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import CONVERT, aten
from fp8_compile.ir.quantized import Groups
from fp8_compile.kernels.program import (
    SUMMED_ROWS,
    Amax,
    Bands,
    ColumnSums,
    GuessScale,
    Load,
    Matrix,
    Pick,
    Program,
    Quantize,
    Step,
    Store,
)
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Size


@dataclass(eq=False)
class Task:
    """What one pass over a matrix yields."""

    producer: Producer
    cast: fx.Node | None = None
    amaxes: list[fx.Node] = field(default_factory=list)  # with a cast, the one that checks a guess
    sums: list[fx.Node] = field(default_factory=list)
    picks: bool = False  # whether it also writes what the matrix leaves out, if it can

    @property
    def groups(self) -> Groups | None:
        return Groups.of(self.cast or self.amaxes[0])

    def inputs(self) -> Iterator[fx.Node]:
        yield from self.producer.inputs
        if self.groups and self.groups.ends:
            yield self.groups.ends
        if self.cast and self.amaxes:
            yield from _guesses(amax_behind(self.cast))
        elif self.cast and self.groups:
            yield from named(self.cast).amaxes
        elif self.cast:
            yield from (
                named(x).amax if x.target is ops.scale else x for x in named(self.cast).scales
            )


def _guesses(used: Any) -> list[fx.Node]:
    """What the amax `used` is guessed from: the cache, or each layer's past."""
    if used.target is ops.speculate:
        return [named(used).guesses]
    return _pasts(named(used).past)


def _pasts(past: fx.Node) -> list[fx.Node]:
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

    def _input(self, node: fx.Node, shape: Any = None) -> int:
        """The position of `node` among the kernel's inputs, as a matrix of `shape` if given."""
        key = node, shape or uses.shape(node)
        if key not in self.positions:
            if key[1] != uses.shape(node):
                node = self.builder.inline(_as_matrix, node, shape[1] == 1)
            self.positions[key] = len(self.inputs)
            self.inputs.append(node)
        return self.positions[key]

    def _program(self, tasks: list[Task]) -> Program:
        self.replaced.append({})
        leaves = dict.fromkeys(leaf for task in tasks for leaf in task.producer.leaves)
        ordered = sorted(leaves, key=lambda leaf: extent_of(leaf) != FULL)
        loads = {leaf: self._load(f"x{number}", leaf) for number, leaf in enumerate(ordered)}
        source, halves = tasks[0].producer.source, tasks[0].producer.halves
        if extent_of(first := ordered[0]) != FULL or halves:
            loads[first] = replace(loads[first], shape=_spelled(uses.shape(source)))
        names = {leaf: load.name for leaf, load in loads.items()}
        expressions = Expressions(names, tasks[0].producer.stored)
        writes = list(self._for_the_graph(tasks[0].producer, expressions))
        for number, task in enumerate(tasks):
            left, *right = map(expressions.name, halves or [Use.of(task.producer.source)])
            writes += (own := list(self._writes(task, left, number)))
            writes += _for_right_half(own, right[0], halves[0].matrix[1]) if right else []
            writes += self._picks(task.producer, expressions, number) if task.picks else []
        return Program((*self._bands(tasks[0]), *loads.values(), *expressions.in_order(), *writes))

    def _bands(self, task: Task) -> list[Step]:
        if task.groups is None:
            return []
        ends, count, multiple = task.groups
        return [Bands("bands", count, multiple, None if ends is None else self._input(ends))]

    def _load(self, name: str, leaf: Use) -> Load:
        if extent := extent_of(leaf):
            sizes = [n if varies else 1 for n, varies in zip(leaf.matrix, extent, strict=True)]
            return Load(name, self._input(leaf.node, tuple(sizes)))
        at = tuple(index.text(leaf.axes) for index in leaf.at)
        guards = tuple(guard_text(guard, leaf.axes) for guard in leaf.guards)
        load = Load(name, self._input(leaf.node), at=at, guards=guards)
        if leaf.lookup is None:
            return load
        [count] = _spelled([leaf.lookup.size])
        return replace(load, lookup=self._input(leaf.lookup.indices), lookup_size=count)

    def _for_the_graph(self, producer: Producer, expressions: Expressions) -> Iterator[Step]:
        """The steps that write what Inductor would otherwise have computed."""
        for number, use in enumerate(producer.stored):
            self.replaced[-1][f"out_{number}"] = [use.node]
            dtype, shape = dtype_name(value(use.node).dtype), _spelled(uses.shape(use.node))
            yield Store(f"out_{number}", expressions.name(use), dtype, shape, not use.is_full)
        for number, (total, terms) in enumerate(producer.column_sums.items()):
            self.replaced[-1][f"totals_{number}"] = [total]
            yield Matrix(f"t{number}", expressions.name(terms), "float32")
            yield ColumnSums(f"totals_{number}", f"t{number}", _summed_rows(producer))

    def _picks(self, producer: Producer, expressions: Expressions, number: int) -> list[Step]:
        picks, operands = picks_beside(producer.source), producer.steps.get(Use.of(producer.source))
        if not (picks and operands):
            return []
        self.replaced[-1][f"picked_{number}"] = picks
        where, *_, x = map(expressions.name, operands)
        return [Pick(f"picked_{number}", x, where)]

    def _writes(self, task: Task, computed: str, number: int) -> Iterator[Step]:
        """The steps that make a task's amaxes, sums and FP8 copies of the value `computed`."""
        replaced, matrix = self.replaced[-1], f"m{number}"
        yield Matrix(matrix, computed, dtype_name(value(task.producer.source).dtype))
        for index, amax in enumerate(task.amaxes):
            replaced[f"amax_{number}_{index}"] = [amax]
            yield Amax(f"amax_{number}_{index}", matrix, named(amax).dim)
        if task.sums:
            replaced[f"sums_{number}"] = task.sums
            yield ColumnSums(f"sums_{number}", matrix, _summed_rows(task.producer))
        if task.cast is None:
            return
        guess = f"s{number}" if task.amaxes else None
        if guess:
            yield self._guess(guess, f"amax_{number}_0", task.cast)
        if task.groups:
            yield from self._group_copies(task.cast, number, guess)
            return
        scales, results = iter(named(task.cast).scales), itertools.count()
        earlier: dict[tuple[fx.Node | None, bool], str] = {}  # by scale and orientation
        for index, layout in enumerate(ops.layouts_of(task.cast)):
            step = Quantize(f"q{number}_{index}", matrix, layout, guessed=guess)
            for kind in ("data", "descale")[: 1 + layout.has_block_scales]:
                position = next(results)
                readers = [user for user in task.cast.users if user.args[1] == position]
                replaced[f"{kind}_{step.name}"] = readers
            scale = None if layout.has_block_scales else next(scales, None)
            if scale is None:
                yield step
            elif layout.has_one_scale and (scale, not layout.transposed) in earlier:
                yield replace(step, mirrors=earlier[scale, not layout.transposed])
            elif guess:
                yield step
            elif scale.target is ops.scale:
                yield self._with_scaling(step, scale)
            else:
                yield replace(step, scale=self._input(scale))
            earlier[scale, layout.transposed] = step.name

    def _group_copies(self, cast: fx.Node, number: int, guess: str | None) -> Iterator[Step]:
        amaxes, earlier = iter(named(cast).amaxes), dict[Hashable, str]()
        for index, layout in enumerate(ops.layouts_of(cast)):
            name = f"q{number}_{index}"
            for position, kind in enumerate(("data", "descale"), 2 * index):
                readers = [user for user in cast.users if user.args[1] == position]
                self.replaced[-1][f"{kind}_{name}"] = readers
            amax = None if layout.has_block_scales or guess else self._input(next(amaxes))
            same_bytes = amax, layout.canonical()
            mirrors = (
                earlier.get((same_bytes, not layout.transposed)) if layout.has_one_scale else None
            )
            earlier[same_bytes, layout.transposed] = name
            yield Quantize(name, f"m{number}", layout, guessed=guess, amax=amax, mirrors=mirrors)

    def _guess(self, name: str, amax: str, cast: fx.Node) -> GuessScale:
        used: Any = amax_behind(cast)
        scaling, self.replaced[-1][f"used_{name}"] = used, [used]  # `scaling` has the margin
        if cast.target is ops.cast:
            scaling, current = named(cast).scales[0], named(used).current
            descales = [
                x for x in scaling.users if x.target is ops.descale and named(x).amax is current
            ]
            self.replaced[-1] |= {f"scale_{name}": [scaling], f"descale_{name}": descales}
        step = GuessScale(name, amax, ops.layouts_of(cast)[0].canonical(), named(used).role)
        inputs = tuple(map(self._input, _guesses(used)))
        if used.target is ops.speculate:
            return replace(step, cache=inputs[0])
        return replace(step, pasts=inputs, margin=named(scaling).margin)

    def _with_scaling(self, step: Quantize, scale: fx.Node) -> Quantize:
        """`step`, made to compute `scale` itself, and to write it and its inverse if needed."""
        amax = named(scale).amax
        multiple = 1 if step.layout.has_one_scale else step.layout.multiples[0]
        descales = [
            user
            for user in scale.users
            if user.target is ops.descale
            and named(user).amax is amax
            and named(user).multiple == multiple
        ]
        others = [user for user in scale.users if user.target is not ops.cast]
        self.replaced[-1] |= {f"descale_{step.name}": descales, f"scale_{step.name}": [scale]}
        return replace(
            step,
            amax=self._input(amax),
            margin=named(scale).margin,
            writes_scale=any(u not in descales for u in others if u.users or u.op == "output"),
            writes_descale=bool(descales),
        )


def _for_right_half(left: list[Any], computed: str, width: int) -> list[Step]:
    """The steps that wrote the `left` half, for the value `computed`. They share their outputs."""
    matrix = replace(left[0], name=f"{left[0].name}_right", value=computed, shift=width)
    return [matrix, *(replace(x, matrix=matrix.name) for x in left if hasattr(x, "matrix"))]


def _as_matrix(x: Tensor, is_column: bool) -> Tensor:
    if is_column:
        return x.reshape(x.numel(), 1)
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _finish_sum(partials: Tensor, dims: int) -> Tensor:
    return partials.sum(0)[(None,) * (dims - 1)]


def _spelled(shape: Sequence[Size]) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in shape)


def _summed_rows(producer: Producer) -> int:
    """For each partial column sum. With whole rows, few enough to give each SM two programs."""
    if not producer.holds_rows:
        return SUMMED_ROWS
    rows = size_hint(value(producer.source).shape[0])
    return min(max(1 << (rows // 512).bit_length(), 4), 32)
