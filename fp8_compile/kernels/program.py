"""The tile program: what a kernel does with each tile of a matrix, as a list of typed steps.

The cast kernel runs a program on the tiles that it loads. A GEMM runs one, its epilogue, on each
tile of its `PRODUCT`. Graphs and the output code hold a program as text:

    x0 = Load(input=X0)
    v0 = Pointwise(operator='sigmoid', arguments=(x0,))
    m0 = Matrix(value=v0, dtype=torch.bfloat16)
    amax_0_0 = Amax(matrix=m0)
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8_compile.kernels.indices import Index, Symbolic
from fp8_compile.kernels.steps import (
    Amax,
    GroupTiles,
    GuessAmax,
    Input,
    Kind,
    Load,
    Matrix,
    Output,
    Quantize,
    QuantizeNvfp4,
    Reload,
    Round,
    Step,
    Store,
    Value,
)
from fp8_compile.kernels.tile import Scope
from fp8_compile.kernels.windows import Launch, Piece
from fp8_compile.numerics.amaxes import AmaxSource
from fp8_compile.numerics.layouts import Groups, Layout, Size

Shapes = Sequence[Sequence[Size]]
ParseSize = Callable[[str], Size]


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps))  # on one line, as Inductor quotes it in a comment

    def all(self, *kinds: type[Kind]) -> list[Kind]:
        return [step for step in self.steps if isinstance(step, kinds)]

    @property
    def groups(self) -> Groups | None:
        return next((step.groups for step in self.all(GroupTiles)), None)

    @property
    def has_large_blocks(self) -> bool:
        """Whether one of its scale blocks needs a tile of 128 by 128."""
        layouts = (step.layout for step in self.all(Quantize))
        return any(x.has_block_scales and max(x.block) > 64 for x in layouts)

    @property
    def has_four_bits(self) -> bool:
        """Whether it casts to NVFP4 or takes its Hadamard transform, which need many registers."""
        is_rotated = any(step.hadamard_dim is not None for step in self.all(Amax))
        return is_rotated or bool(self.all(QuantizeNvfp4))

    @property
    def inputs(self) -> set[Input]:
        return {position for step in self.steps for position in step.operands(Input)}

    def for_recasting(self) -> "Program":
        """The steps that a wrong guess repeats. What was stored exactly is not computed again."""
        rounded = {(step.name, step.dtype) for step in self.all(Round)}
        exact = (
            x for x in self.all(Store) if x.dtype.itemsize != 2 or (x.value, x.dtype) in rounded
        )
        stored = {str(x.value): Reload(x.value, x.name, x.by_row) for x in exact}
        needed = {step.name for step in self.all(Quantize) if isinstance(step.amax, Value)}
        kept = []
        for step in (stored.get(each.name, each) for each in reversed(self.steps)):
            if step.name in needed or isinstance(step, GroupTiles):
                kept.append(step)
                needed.update(step.operands(Value))
        return Program(tuple(kept[::-1]))

    def shape(self, inputs: Shapes, parse: ParseSize = int) -> tuple[Size, Size]:
        """Of the matrix, given the shapes of the `inputs`."""
        first = self.all(Load)[0]
        rows, columns = _parsed(first.shape, parse) or inputs[first.input]
        return rows, columns

    def outputs(self, shape: Sequence[Size], parse: ParseSize = int) -> list[Output]:
        """For a matrix of this `shape`. Its two halves have theirs between them."""
        groups = self.groups
        found = {x.name: x for step in self.steps for x in step.outputs(shape[0], shape[1], groups)}
        return [x._replace(shape=_parsed(x.shape, parse)) for x in found.values()]

    def written(self, launch: Launch, kind: type[Step] = Step) -> Iterator[Piece]:
        """What its steps of this `kind` write, in plain torch."""
        for step in {step.name: step for step in self.all(kind)}.values():
            yield from step.written(launch)

    def read_caches(self, scope: Scope) -> list[str]:
        """The statements that settle its cached guesses. Without groups they precede all tiles."""
        cached = (step for step in self.all(GuessAmax) if step.is_cached and not scope.recasts)
        return [line for step in cached for line in step.read_cache(scope)]

    def triton(self, scope: Scope) -> list[str]:
        """The statements that run it on one tile, after its steps as comments."""
        scope = replace(scope, steps={step.name: step for step in self.steps})
        start = [line for step in self.all(GroupTiles) for line in step.triton(scope)]
        work, values = scope.tile.positions(), list[str]()
        for step in self.steps[bool(start) :]:
            lines = list(step.triton(scope))
            if isinstance(step, Matrix):
                work += values if scope.style.reloads and step is not self.all(Matrix)[0] else []
            elif not step.outputs(*scope.tile.shape, self.groups):
                values += lines
            work += lines
        if self.groups:
            work = self.read_caches(scope) + work
        return [*(f"# {step}" for step in self.steps), *start, *work]


def _parsed(shape: Sequence[Size], parse: ParseSize) -> list[Size]:
    return [parse(size) if isinstance(size, str) else size for size in shape]


@functools.cache
def parse_programs(text: str) -> list[Program]:
    """The programs in `text`, which has " | " between them."""
    return [Program(tuple(map(_parse_step, ast.parse(part).body))) for part in text.split(" | ")]


_TEXTS: dict[str, Any] = {x.__name__: x for x in (AmaxSource, Groups, Index, Layout, Symbolic)}


def _parse_step(line: Any) -> Step:
    given = {each.arg: _parse_operand(each.value) for each in line.value.keywords}
    return Step.kinds[line.value.func.id](line.targets[0].id, **given)


def _parse_operand(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return Input(name[1:]) if re.fullmatch(r"X\d+", name) else Value(name)
        case ast.Tuple(items):
            return tuple(map(_parse_operand, items))
        case ast.Call(ast.Name(kind), [ast.Constant(text)]):
            return _TEXTS[kind].parse(text)
        case ast.Attribute(attr=name):
            return getattr(torch, name)
    return ast.literal_eval(node)
