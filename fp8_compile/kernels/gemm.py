"""Our FP8 GEMM, dense or over groups of rows. It ends in a tile program, its epilogue.

Where the chip has a tensor memory accelerator (TMA) it is persistent: a few programs for each
processor take the tiles in turn. Elsewhere each program takes one small tile.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8_compile.hardware.targets import FEW_TOKENS, TMA_STEP, has_tma
from fp8_compile.kernels import template
from fp8_compile.kernels.program import (
    PRODUCT,
    Load,
    Matrix,
    Pointwise,
    Program,
    Round,
    Store,
)
from fp8_compile.kernels.template import LaunchConfig
from fp8_compile.kernels.tile import Strided, Tile
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, Size

_STRIPE = 16  # bands that the tiles go down before they go across


class Factor(NamedTuple):
    """A row-major operand of `A @ B.T`. With no layout it is bfloat16, and has no descales."""

    shape: Sequence[Size]
    layout: Layout | None = None
    descale_strides: Sequence[Size] = ()


class Processors(NamedTuple):
    architecture: int | str = ""  # such as 90 or "gfx942"
    number: int = 1
    simplify: Callable[[Size], Size] = lambda size: size


@dataclass(frozen=True)
class Gemm:
    """`a @ b.T`, or with a `form` that for each of `count` groups; see `numerics/groups.py`."""

    a: Factor
    b: Factor
    is_fast: bool = False  # whether it may accumulate in the tensor cores' lower precision
    form: str | None = None
    count: int = 1

    @property
    def shape(self) -> tuple[Size, Size]:
        """Of the product, with the matrices of summed groups one below the other."""
        rows, columns = self.a.shape[0], self.b.shape[0]
        if self.form == STACKED:
            return rows, columns // self.count
        return rows * (self.count if self.form == SUMMED else 1), columns

    @property
    def layouts(self) -> dict[str, Layout]:
        return {side: x.layout for side, x in zip("ab", (self.a, self.b), strict=True) if x.layout}

    @property
    def step(self) -> int:
        return min((x.scheme.along or TMA_STEP for x in self.layouts.values()), default=64)

    def suits_tma(self) -> bool:
        rows = self.shape[0]
        is_padded = self.form not in (SIDE_BY_SIDE, SUMMED) or all(
            x.multiples[1] % TMA_STEP == 0 for x in self.layouts.values()
        )
        is_few = isinstance(rows, int) and rows <= FEW_TOKENS
        return self.step == TMA_STEP and is_padded and not is_few


def plain_epilogue(dtype: str, bias: int | None = None) -> Program:
    """Stores the product as `OUT`, after adding the input `bias`."""
    if bias is None:
        return Program((Store("OUT", PRODUCT, dtype),))
    adding = Load("bias", bias), Pointwise("biased", "add", (PRODUCT, "bias"))
    return Program((*adding, Store("OUT", "biased", dtype)))


def fused_epilogue(
    program: Program, products: Container[int], dtype: str, bias: int | None, keeps_product: bool
) -> Program:
    """`program`, which takes from the GEMM what it would have loaded from the inputs `products`."""
    *adding, store = plain_epilogue(dtype, bias).steps
    rest = (
        Round(step.name, store.reads[0], dtype)
        if isinstance(step, Load) and step.input in products
        else step
        for step in program.steps
    )
    return Program((*adding, *[store] * keeps_product, *rest))


def gemm_kernel(
    gemm: Gemm, epilogue: Program, inputs: Sequence[Strided], on: Processors, suffix: str = ""
) -> template.Kernel:
    """Takes `A`, `B`, their descales and any `ends`; then the `epilogue`'s inputs and outputs."""
    (m, k), (b_m, b_k), (out_m, n) = gemm.a.shape, gemm.b.shape, gemm.shape
    uses_tma = has_tma(on.architecture) and gemm.suits_tma()
    is_ragged = bool(gemm.form) or not all(isinstance(x, int) and x % 256 == 0 for x in (m, n))
    stores = [step.name + suffix for step in epilogue.all(Store) if not step.by_row]
    taken = sorted(epilogue.inputs)
    tile = Tile(
        (out_m, n), inputs, template.Sizes(on.simplify), suffix, is_ragged,
        architecture=on.architecture, last_row="last_row" if gemm.form else None,
        by_tma=tuple(stores[: int(uses_tma)]),
    )  # fmt: skip
    sizes = {"m": m, "n": n, "k": k, "b_m": b_m, "b_k": b_k, "out_m": out_m}
    for side, x in zip(gemm.layouts, (gemm.a, gemm.b), strict=False):
        sizes[f"{side}_across"], sizes[f"{side}_along"] = x.descale_strides or (0, 0)
    outputs = [x.name + suffix for step in epilogue.steps for x in step.outputs(out_m, n)]

    def grid(config: LaunchConfig) -> Size:
        bands = template.ceil_div(m, config["TILE_ROWS"])
        # Enough for any routing.
        bands = bands * gemm.count if gemm.form in (None, SUMMED) else bands + gemm.count
        tiles = bands * template.ceil_div(n, config["TILE_COLUMNS"] * config["PARTS"])
        most = on.number * config.resident
        return (min(tiles, most) if isinstance(tiles, int) else most) if uses_tma else tiles

    return template.render(
        "fp8_grouped_gemm" if gemm.form else "fp8_gemm",
        tile.sizes,
        _tma_configs(gemm, epilogue) if uses_tma else _PORTABLE_CONFIGS,
        grid,
        "fp8_gemm",
        size={name: tile.size(name, size) for name, size in sizes.items()},
        pointers=", ".join([*(f"X{i}" for i in taken), *outputs]),
        wide=template.needs_64_bits(m * k, b_m * b_k, out_m * n),
        sides=gemm.layouts, step=gemm.step, form=gemm.form, count=gemm.count, is_fast=gemm.is_fast,
        has_tma=uses_tma, tile=tile, epilogue=tile.render(epilogue), stripe=_STRIPE,
        prologue=tile.read_caches(epilogue),
    )  # fmt: skip


def _config(
    height: int, width: int, parts: int, warps: int, stages: int, resident: int = 1
) -> LaunchConfig:
    blocks = ("TILE_ROWS", height), ("TILE_COLUMNS", width // parts), ("PARTS", parts)
    return LaunchConfig(blocks, warps, stages, resident)


# Two stages of these fit gfx942's 64 KiB of shared memory, the least of our targets.
_PORTABLE_CONFIGS = _config(64, 128, 1, 8, 2), _config(128, 64, 1, 8, 2), _config(64, 64, 1, 4, 2)


def _tma_configs(gemm: Gemm, epilogue: Program) -> tuple[LaunchConfig, ...]:
    has_blocks = any(x.has_block_scales for x in gemm.layouts.values())
    if epilogue.all(Matrix):
        return (_config(128, 128, 1 if epilogue.has_large_blocks else 2, 8, 4),)
    if gemm.is_fast and not has_blocks:
        return (_config(128, 256, 2, 8, 3),)
    return (_config(128, 128, 1, 8, 4),)
