"""A kernel's source, rendered for one set of sizes, with the launch configs to choose from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch

from fp8_compile.kernels import formulas
from fp8_compile.kernels.program import SUMMED_ROWS
from fp8_compile.numerics.formats import round_number
from fp8_compile.numerics.history import ALL_BOUNDS
from fp8_compile.numerics.layouts import Size
from fp8_compile.numerics.reference import MIN_AMAX

_HEADER = """import triton
import triton.language as tl
from triton.language import math as tl_math
from triton.language.extra import libdevice


"""
_SYMBOLIC_SIZES = "<symbolic sizes>"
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


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    sizes: Mapping[str, Size]  # the symbolic ones, which are arguments
    configs: tuple[LaunchConfig, ...]
    grid: Callable[[LaunchConfig], Size]

    @property
    def parameters(self) -> list[str]:
        """What a launch gives it, in order."""
        return self._signature[1].split(", ")

    @property
    def _signature(self) -> re.Match[str]:
        found = re.search(rf"def {self.name}\((.*?), \w+: tl.constexpr", self.source)
        assert found
        return found

    def taking(self, sizes: Mapping[str, Size]) -> "Kernel":
        """The same kernel, which is also given those of the `sizes` that it has no use for."""
        end, more = self._signature.end(1), [f", {n}" for n in sizes if n not in self.sizes]
        source = self.source[:end] + "".join(more) + self.source[end:]
        return replace(self, source=source, sizes={**self.sizes, **sizes})

    def packing(self, scalars: Sequence[str]) -> "Kernel":
        """The same kernel, which finds the pointers that are named `scalars` in one argument.

        Each argument costs the host a view and a check of its pointer, at every launch.
        """
        start, end = self._signature.span(1)
        body = self.source.index("\n", end) + 1
        parameters = [SCALARS, *(name for name in self.parameters if name not in scalars)]
        found = (f"    {x} = {SCALARS} + {SCALAR_STRIDE * i}\n" for i, x in enumerate(scalars))
        parts = self.source[:start], ", ".join(parameters), self.source[end:body], *found
        return replace(self, source="".join(parts) + self.source[body:])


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
_environment.globals.update(
    formulas=formulas,
    float32=lambda number: round_number(number, torch.float32),
    bounds=ALL_BOUNDS,
    MIN_AMAX=MIN_AMAX,
    SUMMED_ROWS=SUMMED_ROWS,
)


def template(name: str) -> jinja2.Template:
    return _environment.get_template(f"{name}.py.jinja")


def render(
    name: str,
    sizes: Sizes,
    configs: tuple[LaunchConfig, ...],
    grid: Callable[[LaunchConfig], Size],
    template_name: str | None = None,
    **context: Any,
) -> Kernel:
    """The kernel `name`. The symbolic `sizes` that it uses become its last arguments."""
    context |= {"name": name, "symbolic_sizes": _SYMBOLIC_SIZES}
    body = template(template_name or name).render(context).strip()
    used = {key: size for key, size in sizes.symbolic.items() if re.search(rf"\b{key}\b", body)}
    body = body.replace(_SYMBOLIC_SIZES, "".join(f"{key}, " for key in used))
    return Kernel(name, f"{_HEADER}@triton.jit\n{body}\n", used, configs, grid)
