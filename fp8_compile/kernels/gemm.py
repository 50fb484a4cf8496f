"""An FP8 GEMM for the scalings that a chip's vendor library lacks."""

import functools
from collections.abc import Sequence
from typing import Any

from fp8_compile.kernels.template import (
    Kernel,
    LaunchConfig,
    ceil_div,
    needs_64_bits,
    render,
    tiles,
)
from fp8_compile.numerics.groups import SUMMED
from fp8_compile.numerics.layouts import Layout, Size

_tiles = functools.partial(tiles, ("TILE_M", "TILE_N"), stages=2)
# Two stages of these fit gfx942's 64 KiB of shared memory, the least of our targets.
_CONFIGS = _tiles((64, 128, 8), (128, 64, 8), (64, 64, 4))


def gemm_kernel(
    m: Size,
    n: Size,
    k: Size,
    layouts: Sequence[Layout],
    scale_strides: Sequence[Sequence[Size]],
    has_bias: bool,
) -> Kernel:
    """Takes A [m, k], B [n, k], their descales and OUT [m, n], all but the descales row-major."""
    return render(
        "fp8_gemm",
        {"m": m, "n": n, "k": k, "b_k": k} | _named(scale_strides),
        _CONFIGS,
        lambda tile: ceil_div(m, tile["TILE_M"]) * ceil_div(n, tile["TILE_N"]),
        has_bias=has_bias,
        form=None,
        wide=needs_64_bits(m * k, n * k, m * n),
        **_scaling(layouts),
    )


def grouped_gemm_kernel(
    a_shape: Sequence[Size],
    b_shape: Sequence[Size],
    n: Size,
    count: int,
    form: str,
    layouts: Sequence[Layout],
    scale_strides: Sequence[Sequence[Size]],
) -> Kernel:
    """The same for `count` groups, which also takes their `ends`. With no layouts, on bfloat16."""
    m, k = a_shape

    def programs(tile: LaunchConfig) -> Size:
        bands = ceil_div(m, tile["TILE_M"])
        bands = bands * count if form == SUMMED else bands + count  # enough for any routing
        return bands * ceil_div(n, tile["TILE_N"])

    return render(
        "fp8_grouped_gemm",
        {"m": m, "n": n, "k": k, "b_k": b_shape[1]} | _named(scale_strides),
        _CONFIGS,
        programs,
        form=form,
        count=count,
        slots=1 << count.bit_length(),
        wide=needs_64_bits(
            m * k, b_shape[0] * b_shape[1], m * n * (count if form == SUMMED else 1)
        ),
        **_scaling(layouts),
    )


def _named(scale_strides: Sequence[Sequence[Size]]) -> dict[str, Size]:
    return {
        f"{side}_{name}": stride
        for side, strides in zip("ab", scale_strides, strict=False)
        for name, stride in zip(("across", "along"), strides or (0, 0), strict=True)
    }


def _scaling(layouts: Sequence[Layout]) -> dict[str, Any]:
    blocks = [(layout.scheme.across, layout.scheme.along) for layout in layouts]
    sides = list(zip("ab", layouts, blocks, strict=False))
    return {"sides": sides, "step": min((along or 128 for _, along in blocks), default=64)}
