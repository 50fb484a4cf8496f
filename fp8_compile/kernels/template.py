"""A kernel's source, rendered for one set of sizes, with the launch configs to choose from."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from fp8_compile.numerics.layouts import Size

_HEADER = """import triton
import triton.language as tl
from triton.language import math as tl_math
from triton.language.extra import libdevice


"""
_SYMBOLIC_SIZES = "<symbolic sizes>"


@dataclass(frozen=True)
class LaunchConfig:
    blocks: tuple[tuple[str, int], ...]
    warps: int
    stages: int = 1

    def __getitem__(self, name: str) -> int:
        return dict(self.blocks)[name]


def tiles(
    names: tuple[str, str], *shapes: tuple[int, int, int], stages: int = 1
) -> tuple[LaunchConfig, ...]:
    """A config for each height, width and number of warps."""
    return tuple(
        LaunchConfig(((names[0], height), (names[1], width)), warps, stages)
        for height, width, warps in shapes
    )


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    sizes: Mapping[str, Size]  # the symbolic ones, which are arguments
    configs: tuple[LaunchConfig, ...]
    programs: Callable[[LaunchConfig], Size]


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def needs_64_bits(*extents: Size) -> bool:
    """Whether an offset could pass 2**31, counting the masked part of the last tile."""
    return any(not isinstance(extent, int) or extent >= 2**30 for extent in extents)


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{name}.py.jinja")


def render(
    name: str,
    sizes: Mapping[str, Size],
    configs: tuple[LaunchConfig, ...],
    programs: Callable[[LaunchConfig], Size],
    template: str | None = None,
    **context: Any,
) -> Kernel:
    """Static sizes become literals, from which Triton proves alignment; the rest are arguments."""
    symbolic = {key: size for key, size in sizes.items() if not isinstance(size, int)}
    spelled = {key: key if key in symbolic else size for key, size in sizes.items()}
    context |= {"name": name, "size": spelled, "symbolic_sizes": _SYMBOLIC_SIZES}
    body = _template(template or name).render(context).strip()
    used = {key: size for key, size in symbolic.items() if re.search(rf"\b{key}\b", body)}
    body = body.replace(_SYMBOLIC_SIZES, "".join(f"{key}, " for key in used))
    return Kernel(name, f"{_HEADER}@triton.jit\n{body}\n", used, configs, programs)
