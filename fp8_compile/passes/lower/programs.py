"""Replacing the amaxes, scales and casts of some matrices with one launch of the cast kernel."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import value
from fp8_compile.analysis import producers
from fp8_compile.analysis.expressions import Steps, dtype_name
from fp8_compile.analysis.producers import FULL, Extent, Producer
from fp8_compile.ir import kernel_ops, ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import CONVERT, argument, aten
from fp8_compile.kernels import jobs
from fp8_compile.numerics.layouts import parse_layouts


@dataclass(eq=False)
class Task:
    """What one pass over a matrix yields."""

    producer: Producer
    cast: fx.Node | None = None
    amaxes: list[fx.Node] = field(default_factory=list)  # or delayed scaling's stand-in for one
    sums: list[fx.Node] = field(default_factory=list)

    @property
    def unless(self) -> list[fx.Node]:
        first = self.cast or self.amaxes[0]
        return _pasts(argument(first, 1)) if first.target is ops.delayed_amax else []

    def inputs(self) -> Iterator[fx.Node]:
        yield from (*self.producer.leaves, *self.unless)
        for scale in self.cast.all_input_nodes[1:] if self.cast else ():
            yield from _made_from(scale) or [scale]


def _pasts(past: fx.Node) -> list[fx.Node]:
    if past.target is aten.maximum.default:
        return [each for side in past.all_input_nodes for each in _pasts(side)]
    return [past]


def _made_from(scale: fx.Node) -> list[fx.Node]:
    """The amax behind a scale, then any pasts that take its place. Nothing for a saved scale."""
    if scale.target is not ops.scale:
        return []
    amax = argument(scale)
    if amax.target is not ops.past_or_current:
        return [amax]
    return [argument(amax, 1), *_pasts(argument(amax))]


class Launch:
    def __init__(self, builder: Builder, groups: list[list[Task]]) -> None:
        self.builder = builder
        self.inputs: dict[Any, int] = {}
        self.replacements: list[tuple[fx.Node, fx.Node]] = []
        self.tensors: list[fx.Node] = []
        self.wanted: dict[
            tuple[int, str], list[fx.Node]
        ] = {}  # the nodes that each output replaces
        self.jobs = [self._job(index, tasks) for index, tasks in enumerate(groups)]

    def emit(self, zeros: fx.Node, first_zero: int) -> int:
        """Returns how many of the `zeros` it takes."""
        text = jobs.to_text(self.jobs)
        node = self.builder.call(kernel_ops.launch, self.tensors, zeros, first_zero, text)
        outputs = kernel_ops.outputs_of(text, [value(each).shape for each in self.tensors])
        for (job, output), result in zip(outputs, self.builder.unpack(node), strict=True):
            for old in self.wanted.get((job, output.name), ()):
                self.replacements.append((old, self._finish(old, result)))
        sizes = (kernel_ops.zeros_taken(output) for _, output in outputs)
        return sum(size for size in sizes if isinstance(size, int))

    def _finish(self, old: fx.Node, result: fx.Node) -> fx.Node:
        if old.target is ops.delayed_amax:
            return Builder(old).call(ops.past_or_current, old.args[1], result)
        if producers.sums_rows(old):
            total = self.builder.inline(_finish_sum, result, value(old).dim() == 2)
            return self.builder.call(CONVERT.default, total, value(old).dtype)
        return result

    def _input(self, node: fx.Node, shape: Any = None) -> int:
        key = node, str(shape)
        if key not in self.inputs:
            if shape is not None and str(list(value(node).shape)) != str(shape):
                sizes = [1 if str(size) == "1" else -1 for size in shape]
                node = self.builder.inline(_as_matrix, node, sizes[1] == 1)
            self.inputs[key] = len(self.tensors)
            self.tensors.append(node)
        return self.inputs[key]

    def _job(self, index: int, tasks: list[Task]) -> jobs.Job:
        shape = value(tasks[0].producer.source).shape
        extents: dict[fx.Node, Extent] = {}
        for task in tasks:
            extents |= task.producer.leaves
        leaves = {
            leaf: self._input(
                leaf, [n if varies else 1 for n, varies in zip(shape, extents[leaf], strict=True)]
            )
            for leaf in sorted(extents, key=lambda leaf: extents[leaf] != FULL)
        }
        steps = Steps({leaf: f"x{position}" for leaf, position in leaves.items()})
        values = [
            self._value(task, steps.name(task.producer.source), index, v)
            for v, task in enumerate(tasks)
        ]
        unless = [self._input(past) for past in tasks[0].unless]
        return jobs.Job(list(dict.fromkeys(leaves.values())), steps.in_order(), values, unless)

    def _value(self, task: Task, name: str, job: int, v: int) -> jobs.Value:
        for a, amax in enumerate(task.amaxes):
            self.wanted[job, f"amax_{v}_{a}"] = [amax]
        self.wanted[job, f"sums_{v}"] = task.sums
        dims: Any = [amax.args[1] if amax.target is ops.amax else None for amax in task.amaxes]
        dtype = dtype_name(value(task.producer.source).dtype)
        return jobs.Value(name, dtype, list(self._copies(task, job, v)), dims, bool(task.sums))

    def _copies(self, task: Task, job: int, v: int) -> Iterator[jobs.Copy]:
        if task.cast is None:
            return
        given: Any = task.cast.args[1]
        scales, previous, position = iter(given), None, 0
        for c, layout in enumerate(parse_layouts(str(task.cast.args[2]))):
            for name in ("data", "descale")[: 1 + layout.has_block_scales]:
                items = [u for u in task.cast.users if u.target is operator.getitem]
                self.wanted[job, f"{name}_{v}_{c}"] = [u for u in items if u.args[1] == position]
                position += 1
            scale = None if layout.has_block_scales else next(scales)
            if scale is None:
                yield jobs.Copy(str(layout))
            elif previous == (scale, not layout.transposed) and layout.granularity == "tensor":
                yield jobs.Copy(str(layout), mirrors=True)
            elif not _made_from(scale):
                yield jobs.Copy(str(layout), scale=self._input(scale))
            else:
                yield self._scaling(task, scale, jobs.Copy(str(layout)), job, f"{v}_{c}")
            previous = scale, layout.transposed

    def _scaling(
        self, task: Task, scale: fx.Node, copy: jobs.Copy, job: int, suffix: str
    ) -> jobs.Copy:
        amax, *pasts = _made_from(scale)
        multiple = copy.layout.multiples[0] if copy.layout.granularity == "row" else 1
        checked_by = task.amaxes if pasts else [amax]
        descales = [
            user
            for user in scale.users
            if user.target is ops.descale
            and user.args[1] in checked_by
            and user.args[2] == multiple
        ]
        others = [user for user in scale.users if user.target is not ops.cast]
        is_wanted = any(
            user not in descales for user in others if user.users or user.op == "output"
        )
        self.wanted[job, f"descale_{suffix}"] = descales
        self.wanted[job, f"scale_{suffix}"] = [scale]
        return copy._replace(
            amax=self._input(amax),
            pasts=[self._input(past) for past in pasts],
            margin=int(str(scale.args[3])),
            writes_scale=is_wanted,
            writes_descale=bool(descales),
        )


def _as_matrix(x: Tensor, is_column: bool) -> Tensor:
    if is_column:
        return x.reshape(x.numel(), 1)
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _finish_sum(partials: Tensor, keepdim: bool) -> Tensor:
    return torch.sum(partials, [0], keepdim)
