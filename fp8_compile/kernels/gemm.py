"""FP8 GEMMs for the scalings that a chip's vendor library lacks. Each ends in a tile program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fp8_compile.kernels import template
from fp8_compile.kernels.program import PRODUCT, Load, Pointwise, Program, Store
from fp8_compile.kernels.tile import Strided, Tile
from fp8_compile.numerics.groups import SUMMED
from fp8_compile.numerics.layouts import Layout, Size

# Two stages of these fit gfx942's 64 KiB of shared memory, the least of our targets.
_CONFIGS = template.tiles((64, 128, 8), (128, 64, 8), (64, 64, 4), stages=2)


class Factor(NamedTuple):
    """A row-major operand of `A @ B.T`. With no layout it is bfloat16, and has no descales."""

    shape: Sequence[Size]
    layout: Layout | None = None
    descale_strides: Sequence[Size] = ()


def bias_epilogue(dtype: str, has_bias: bool) -> Program:
    """Stores the product as `OUT`, after adding input 0 if it has a bias."""
    adding = (Load("bias", 0), Pointwise("biased", "add", (PRODUCT, "bias"))) * has_bias
    return Program((*adding, Store("OUT", "biased" if has_bias else PRODUCT, dtype)))


def gemm_kernel(
    a: Factor, b: Factor, epilogue: Program, inputs: Sequence[Strided]
) -> template.Kernel:
    """Takes `A`, `B` and their descales, then the `inputs` and the outputs of the `epilogue`."""
    (m, k), (n, _) = a.shape, b.shape
    return template.render(
        "fp8_gemm",
        configs=_CONFIGS,
        grid=lambda tile: (
            template.ceil_div(m, tile["TILE_ROWS"]) * template.ceil_div(n, tile["TILE_COLUMNS"])
        ),
        form=None,
        wide=template.needs_64_bits(m * k, n * k, m * n),
        **_context(a, b, epilogue, Tile((m, n), inputs, template.Sizes())),
    )


def grouped_gemm_kernel(
    a: Factor, b: Factor, n: Size, count: int, form: str, epilogue: Program
) -> template.Kernel:
    """The same for `count` groups with `n` columns each. It also takes their `ends`."""
    m, k = a.shape

    def grid(tile: template.LaunchConfig) -> Size:
        bands = template.ceil_div(m, tile["TILE_ROWS"])
        bands = bands * count if form == SUMMED else bands + count  # enough for any routing
        return bands * template.ceil_div(n, tile["TILE_COLUMNS"])

    written = m * n * (count if form == SUMMED else 1)
    return template.render(
        "fp8_grouped_gemm",
        configs=_CONFIGS,
        grid=grid,
        form=form,
        count=count,
        slots=1 << count.bit_length(),
        wide=template.needs_64_bits(m * k, b.shape[0] * b.shape[1], written),
        **_context(a, b, epilogue, Tile((m, n), (), template.Sizes(), last_row="last_row")),
    )


def _context(a: Factor, b: Factor, epilogue: Program, tile: Tile) -> dict[str, Any]:
    """What the main loop in `templates/product.py.jinja`, and the epilogue after it, are given."""
    sizes = {"m": a.shape[0], "n": tile.shape[1], "k": a.shape[1], "b_k": b.shape[1]}
    sides = {side: x.layout for side, x in zip("ab", (a, b), strict=True) if x.layout}
    for side, x in zip(sides, (a, b), strict=False):
        sizes[f"{side}_across"], sizes[f"{side}_along"] = x.descale_strides or (0, 0)
    outputs = [output.name for step in epilogue.steps for output in step.outputs(*tile.shape)]
    return {
        "sizes": tile.sizes,
        "size": {name: tile.size(name, size) for name, size in sizes.items()},
        "sides": sides,
        "step": min((layout.scheme.along or 128 for layout in sides.values()), default=64),
        "pointers": ", ".join([*(f"X{i}" for i in range(len(tile.inputs))), *outputs]),
        "epilogue": tile.render(epilogue),
    }
