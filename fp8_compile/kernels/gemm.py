"""An FP8 GEMM for the scalings that a chip's vendor library lacks."""

from collections.abc import Sequence

from fp8_compile.kernels.template import Kernel, LaunchConfig, ceil_div, needs_64_bits, render
from fp8_compile.numerics.layouts import Layout, Size
from fp8_compile.numerics.recipes import SCALE_BLOCKS

# Two stages of these fit gfx942's 64 KiB of shared memory, the least of our targets.
_CONFIGS = tuple(
    LaunchConfig((("TILE_M", m), ("TILE_N", n)), warps, stages=2)
    for m, n, warps in ((64, 128, 8), (128, 64, 8), (64, 64, 4))
)


def gemm_kernel(
    m: Size,
    n: Size,
    k: Size,
    layouts: Sequence[Layout],
    scale_strides: Sequence[Sequence[Size]],
    has_bias: bool,
) -> Kernel:
    """Takes A [m, k], B [n, k], their descales and OUT [m, n], all but the descales row-major."""
    sizes = {"m": m, "n": n, "k": k}
    for side, strides in zip("ab", scale_strides, strict=True):
        sizes |= dict(zip((f"{side}_across", f"{side}_along"), strides or (0, 0), strict=True))
    blocks = [SCALE_BLOCKS[layout.granularity] for layout in layouts]
    return render(
        "fp8_gemm",
        sizes,
        _CONFIGS,
        lambda tile: ceil_div(m, tile["TILE_M"]) * ceil_div(n, tile["TILE_N"]),
        sides=zip("ab", ("i", "j"), "mn", layouts, blocks, strict=True),
        has_bias=has_bias,
        step=min(along or 128 for _, along in blocks),
        wide=needs_64_bits(m * k, n * k, m * n),
    )
