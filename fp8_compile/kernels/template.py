"""A kernel's source, rendered for one set of sizes, with the launch configs to choose from."""

import functools
import re
import textwrap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from fp8_compile.numerics.layouts import Size

_HEADER = """import triton
import triton.language as tl
from triton.language import math as tl_math
from triton.language.extra import libdevice

from fp8_compile.kernels.grouping import *
from fp8_compile.kernels.nvfp4 import *
from fp8_compile.kernels.scaling import *

"""
# The argument that holds a kernel's single numbers, 16 bytes apart as the vendor's GEMM wants them.
SCALARS, SCALAR_STRIDE = "SCALARS", 4


@dataclass(frozen=True)
class LaunchConfig:
    blocks: tuple[tuple[str, int], ...]
    warps: int
    stages: int = 1
    resident: int = 1  # programs on each processor, if the kernel is persistent

    def __getitem__(self, name: str) -> int:
        return dict(self.blocks)[name]


def tiles(*shapes: tuple[int, int, int]) -> tuple[LaunchConfig, ...]:
    """A config for each height, width and number of warps."""
    return tuple(
        LaunchConfig((("TILE_ROWS", height), ("TILE_COLUMNS", width)), warps)
        for height, width, warps in shapes
    )


class Sizes:
    """Spells a static size as a literal, from which Triton proves alignment; others by name."""

    def __init__(self, simplify: Callable[[Size], Size] = lambda size: size) -> None:
        self.simplify, self.symbolic = simplify, dict[str, Size]()

    def spell(self, name: str, size: Size) -> int | str:
        if isinstance(size := self.simplify(size), int):
            return size
        self.symbolic[name] = size
        return name

    def used_in(self, body: str) -> dict[str, Size]:
        return {key: size for key, size in self.symbolic.items() if re.search(rf"\b{key}\b", body)}


@dataclass(frozen=True)
class Kernel:
    name: str
    pointers: Sequence[str]
    written: Container[str]  # of those. It only reads the others.
    sizes: Mapping[str, Size]  # the symbolic ones, which are arguments
    body: str
    configs: tuple[LaunchConfig, ...]
    grid: Callable[[LaunchConfig], Size]
    # The pointers that it finds in one argument. Each costs the host a view, at every launch.
    scalars: Sequence[str] = ()

    @property
    def parameters(self) -> list[str]:
        """What a launch gives it, in order."""
        apart = (name for name in self.pointers if name not in self.scalars)
        return [*[SCALARS] * bool(self.scalars), *apart, *self.sizes]

    @property
    def writes(self) -> list[str]:
        """The parameters that it may write through."""
        return [name for name in self.parameters if name == SCALARS or name in self.written]

    @functools.cached_property
    def source(self) -> str:
        constants = (f"{name}: tl.constexpr" for name, _ in self.configs[0].blocks)
        signature = f"@triton.jit\ndef {self.name}({', '.join([*self.parameters, *constants])}):"
        found = (f"{x} = {SCALARS} + {SCALAR_STRIDE * i}" for i, x in enumerate(self.scalars))
        body = textwrap.indent("\n".join([*found, self.body]), "    ")
        return f"{_HEADER}\n{signature}\n{body}\n"


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def needs_64_bits(*extents: Size) -> bool:
    """Whether an offset could pass 2**31, counting the masked part of the last tile."""
    return any(not isinstance(extent, int) or extent >= 2**30 for extent in extents)


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters["lines"] = lambda lines, width=0: ("\n" + " " * width).join(lines)


def render(name: str, **context: Any) -> str:
    """The body of a kernel, from the template of this name."""
    return _environment.get_template(f"{name}.py.jinja").render(context).strip()
