"""What all steps have: a name, typed operands, Triton and a meaning in plain torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from fp8_compile.kernels.tile import Scope
from fp8_compile.kernels.windows import Launch, Piece, Window
from fp8_compile.numerics.layouts import Groups, Size

Kind = TypeVar("Kind")
Lines = Iterator[str]


class Value(str):
    """The name of an earlier step, whose value is float32."""


class Input(int):
    """The position of one of the kernel's inputs. As text it is that input's name."""

    def __str__(self) -> str:
        return f"X{int(self)}"


class Output(NamedTuple):
    """A row-major tensor that a step writes."""

    name: str
    shape: Sequence[Size]
    dtype: torch.dtype
    starts_at_zero: bool = False  # as a maximum that is taken with atomics must

    @property
    def strides(self) -> list[Size]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]


@dataclass(frozen=True)
class Step:
    """One statement of a program. It has a value to `evaluate`, or `outputs` that are `written`."""

    name: str
    kinds: ClassVar[dict[str, type["Step"]]] = {}
    needs_whole_rows: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        Step.kinds[cls.__name__] = cls

    def triton(self, scope: Scope) -> Lines:
        """Its statements for one tile."""
        raise NotImplementedError

    def evaluate(self, window: Window) -> Tensor:
        raise NotImplementedError(f"{self} has no value.")

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        """What it writes, for a matrix of this shape."""
        return []

    def written(self, launch: Launch) -> Iterator[Piece]:
        """What its outputs should hold. It may read those of earlier steps."""
        return iter(())

    def operands(self, kind: type[Kind]) -> list[Kind]:
        """Those of this type, such as the `Value`s or the `Input`s that it reads."""
        return list(_find([getattr(self, field.name) for field in fields(self)[1:]], kind))

    def __str__(self) -> str:
        given = ((field, getattr(self, field.name)) for field in fields(self)[1:])
        arguments = (f"{field.name}={_text(x)}" for field, x in given if x != field.default)
        return f"{self.name} = {type(self).__name__}({', '.join(arguments)})"


def _find(given: Any, kind: type[Kind]) -> Iterator[Kind]:
    if isinstance(given, kind):
        yield given
    elif isinstance(given, list | tuple):
        for each in given:
            yield from _find(each, kind)


def _text(given: Any) -> str:
    if hasattr(given, "parse"):
        return f"{type(given).__name__}({str(given)!r})"
    if isinstance(given, tuple):
        return f"({', '.join(map(_text, given))}{',' * (len(given) == 1)})"
    return str(given) if isinstance(given, Value | Input) else repr(given)
