"""Our FP8 GEMM, dense or over groups of rows. It ends in a tile program, its epilogue.

Where the chip has a tensor memory accelerator (TMA) it is persistent: a few programs for each
processor take the tiles in turn. Elsewhere each program takes one small tile.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp8_compile.hardware.targets import FEW_TOKENS, TMA_STEP, has_tma
from fp8_compile.kernels import template
from fp8_compile.kernels.program import Program
from fp8_compile.kernels.steps import Input, Load, Matrix, Pointwise, Round, Store, Value
from fp8_compile.kernels.template import Kernel, LaunchConfig
from fp8_compile.kernels.tile import Scope, Strided, Style
from fp8_compile.kernels.windows import PRODUCT
from fp8_compile.numerics.layouts import Groups, Layout, Size

_STRIPE = 16  # bands that the tiles go down before they go across


class Factor(NamedTuple):
    """A row-major operand of `A @ B.T`. With an unscaled layout it is bfloat16."""

    shape: Sequence[Size]
    layout: Layout
    descale_strides: Sequence[Size] = ()


class Processors(NamedTuple):
    architecture: int | str = ""  # such as 90 or "gfx942"
    number: int = 1
    simplify: Callable[[Size], Size] = lambda size: size


@dataclass(frozen=True)
class Gemm:
    """`a @ b.T`, for each group if the layouts have any; see `numerics/products.py`."""

    a: Factor
    b: Factor
    is_fast: bool = False  # whether it may accumulate in the tensor cores' lower precision

    @property
    def groups(self) -> Groups | None:
        return self.a.layout.groups

    @property
    def count(self) -> int:
        return self.groups.number if self.groups else 1

    @property
    def is_ragged_k(self) -> bool:
        return self.a.layout.has_groups_along

    @property
    def is_ragged_m(self) -> bool:
        return bool(self.groups) and not self.is_ragged_k

    @property
    def is_stacked(self) -> bool:
        """Whether the groups' matrices in `b` lie one below the other."""
        return self.is_ragged_m and not self.b.layout.transposed

    @property
    def shape(self) -> tuple[Size, Size]:
        """Of the product. With ragged K, the groups' products lie one below the other."""
        rows = self.a.shape[0] * (self.count if self.is_ragged_k else 1)
        return rows, self.b.shape[0] // (self.count if self.is_stacked else 1)

    @property
    def scaled(self) -> dict[str, Factor]:
        return {side: x for side, x in (("a", self.a), ("b", self.b)) if x.layout.levels}

    @property
    def has_block_scales(self) -> bool:
        return self.a.layout.has_block_scales or self.b.layout.has_block_scales

    @property
    def step(self) -> int:
        return min((x.layout.scheme.along or TMA_STEP for x in self.scaled.values()), default=64)

    def suits_tma(self) -> bool:
        along = (x.layout for x in (self.a, self.b) if x.layout.has_groups_along)
        is_padded = all(layout.multiples[1] % TMA_STEP == 0 for layout in along)
        is_few = isinstance(rows := self.shape[0], int) and rows <= FEW_TOKENS
        return self.step == TMA_STEP and is_padded and not is_few


def plain_epilogue(dtype: torch.dtype, bias: int | None = None) -> Program:
    """Stores the product as `OUT`, after adding the input `bias`."""
    if bias is None:
        return Program((Store("OUT", Value(PRODUCT), dtype),))
    adding = Load("bias", Input(bias)), Pointwise("biased", "add", (Value(PRODUCT), Value("bias")))
    return Program((*adding, Store("OUT", Value("biased"), dtype)))


def fused_epilogue(
    program: Program, products: Container[int], dtype: torch.dtype, bias: int | None, keeps: bool
) -> Program:
    """`program`, which takes from the GEMM what it would have loaded from the inputs `products`.

    If it `keeps` the product, it stores that too.
    """
    *adding, store = plain_epilogue(dtype, bias).steps
    [product] = store.operands(Value)
    rest = (
        Round(x.name, product, dtype) if isinstance(x, Load) and x.input in products else x
        for x in program.steps
    )
    return Program((*adding, *[store] * keeps, *rest))


def gemm_kernel(
    gemm: Gemm, epilogue: Program, inputs: Sequence[Strided], on: Processors, suffix: str = ""
) -> Kernel:
    """Takes `A`, `B`, their descales and any `ends`; then the `epilogue`'s inputs and outputs."""
    (m, k), (b_m, b_k), (out_m, n) = gemm.a.shape, gemm.b.shape, gemm.shape
    uses_tma = has_tma(on.architecture) and gemm.suits_tma()
    is_ragged = not all(isinstance(x, int) and x % 256 == 0 for x in (m, n))
    stores = [step.name + suffix for step in epilogue.all(Store) if not step.by_row]
    scope = Scope.of((out_m, n), inputs, template.Sizes(on.simplify), suffix, is_ragged)
    tile = scope.tile.in_group(gemm.groups) if gemm.groups else scope.tile
    style = Style(by_tma=tuple(stores[: int(uses_tma)]))
    scope = replace(scope, tile=tile, architecture=on.architecture, style=style)
    sizes = {"m": m, "n": n, "k": k, "b_m": b_m, "b_k": b_k, "out_m": out_m}
    for side, x in gemm.scaled.items():
        sizes[f"{side}_across"], sizes[f"{side}_along"] = x.descale_strides or (0, 0)
    spelled = {name: scope.size(name, size) for name, size in sizes.items()}
    is_wide = template.needs_64_bits(m * k, b_m * b_k, out_m * n)
    # A descale that the whole tile shares is folded into the other, which saves multiplications.
    shared = [s for s, x in gemm.scaled.items() if uses_tma and x.layout.scheme.across != 1]
    descales = [_load_descale(gemm, s, spelled, s in shared, is_wide) for s in gemm.scaled]
    body = template.render(
        "fp8_gemm", gemm=gemm, count=gemm.count, has_tma=uses_tma, wide=is_wide, stripe=_STRIPE,
        descales=descales, epilogue=epilogue, scope=scope,
        both_descales="(a_descale * b_descale)" if shared else "a_descale * b_descale", **spelled,
    )  # fmt: skip

    def grid(config: LaunchConfig) -> Size:
        bands = template.ceil_div(m, config["TILE_ROWS"])
        bands = bands + gemm.count if gemm.is_ragged_m else bands * gemm.count  # for any routing
        tiles = bands * template.ceil_div(n, config["TILE_COLUMNS"] * config["PARTS"])
        most = on.number * config.resident
        return (min(tiles, most) if isinstance(tiles, int) else most) if uses_tma else tiles

    pointers = [
        "A",
        "B",
        *(f"{side}_descales" for side in gemm.scaled),
        *["ends"] * bool(gemm.groups),
    ]
    pointers += map(str, sorted(epilogue.inputs))
    written = [output.name + suffix for output in epilogue.outputs((out_m, n), on.simplify)]
    name = "fp8_grouped_gemm" if gemm.groups else "fp8_gemm"
    configs = _tma_configs(gemm, epilogue) if uses_tma else _PORTABLE_CONFIGS
    return Kernel(name, pointers + written, written, scope.sizes.used_in(body), body, configs, grid)


def _load_descale(
    gemm: Gemm, side: str, size: Mapping[str, int | str], is_shared: bool, is_wide: bool
) -> str:
    """The statement that gives one side's descales, for the main loop's rows `i` or `j`."""
    layout, is_left = gemm.scaled[side].layout, side == "a"
    height, length = layout.scheme.across or 1, layout.scheme.along
    row = own = ("left", "top")[is_left] if is_shared else "ji"[is_left]
    if gemm.is_stacked and not is_left:
        row = f"(group{'.to(tl.int64)' * is_wide} * {size['n']} + {own})"
    across, along = size[f"{side}_across"], size[f"{side}_along"]
    if not length:
        slot = f"group * {across} + {row}" if layout.has_groups_along else f"{row} * {across}"
    elif layout.has_tiles_by_group:
        slot = _slot_in_group(gemm, is_left, size, length, is_wide)
    elif layout.swizzled:
        slot = f"swizzled_slot({row}, start // {length}, {size['k']} // {length})"
    else:
        slot = f"{row} // {height} * {across}"
        if gemm.is_ragged_m and layout.transposed:
            slot += f" + group * ({size['k']} // {length}) * {along}"
        slot = f"turn // {length // gemm.step} * {along} + ({slot})"
    extent = size["n"] if not is_left else None if gemm.is_ragged_m else size["m"]
    is_inside = is_shared or (isinstance(extent, int) and extent % 256 == 0)
    mask = "" if is_inside else f", mask={own} < {'last_row' if is_left else size['n']}, other=0"
    loaded = f"tl.load({side}_descales + {slot if length else f'({slot})'}{mask})"
    loaded = f"e8m0_value({loaded})" if layout.scheme.is_e8m0 else loaded
    return f"{side}_descale = {loaded}{'' if is_shared else ('[None, :]', '[:, None]')[is_left]}"


def _slot_in_group(
    gemm: Gemm, is_left: bool, size: Mapping[str, int | str], length: int, is_wide: bool
) -> str:
    """`numerics.slots.scale_slots` in the main loop, where each group has tiles of its own."""
    row, long = "ji"[is_left], ".to(tl.int64)" * is_wide
    height = f"(({size['m' if is_left else 'n']} + 127) // 128 * 128)"
    if gemm.is_ragged_k:
        block, blocks = (f"({x} - first_depth) // {length}" for x in ("start", "last_depth"))
        return f"first_depth{long} // {length} * {height} + swizzled_slot({row}, {block}, {blocks})"
    row += " + spare_rows" if is_left else f" + group{long} * {height}"
    return f"swizzled_slot({row}, start // {length}, ({size['k']} // {length} + 3) // 4 * 4)"


def _config(
    height: int, width: int, parts: int, warps: int, stages: int, resident: int = 1
) -> LaunchConfig:
    blocks = ("TILE_ROWS", height), ("TILE_COLUMNS", width // parts), ("PARTS", parts)
    return LaunchConfig(blocks, warps, stages, resident)


# Two stages of these fit gfx942's 64 KiB of shared memory, the least of our targets.
_PORTABLE_CONFIGS = _config(64, 128, 1, 8, 2), _config(128, 64, 1, 8, 2), _config(64, 64, 1, 4, 2)


def _tma_configs(gemm: Gemm, epilogue: Program) -> tuple[LaunchConfig, ...]:
    if epilogue.all(Matrix):
        return (_config(128, 128, 1 if epilogue.has_large_blocks else 2, 8, 4),)
    if gemm.is_fast and not gemm.has_block_scales:
        return (_config(128, 256, 2, 8, 3),)
    return (_config(128, 128, 1, 8, 4),)
