"""What fast accumulation would gain and cost in a gradient GEMM: `NAME`, one of `GEMMS`."""

import functools
import sys

import torch
from torch import Tensor

from benchmarks.gpu import job
from benchmarks.gpu.job import DEVICE
from fp8_compile.hardware.calibrate import seconds
from fp8_compile.hardware.targets import detect
from fp8_compile.numerics import reference
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe

# Rows, contraction and columns, for Llama-3-8B's MLP. The error grows with the contraction.
SHAPES = [
    ("grad_input", (8192, 14336, 4096)),
    ("grad_weight", (14336, 8192, 4096)),
    ("grad_weight", (14336, 65536, 4096)),
]
GEMMS = {
    f"{recipe} {gemm}, contraction {shape[1]}": (recipe, gemm, shape)
    for recipe in ("tensorwise", "rowwise")
    for gemm, shape in SHAPES
}
_COMPARED_ROWS = 256


def _quantized(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    amax = reference.amax(x, 1)[:, None] if layout.granularity == "row" else reference.amax(x, None)
    scale = reference.scale(amax, layout.format, layout.rounding)
    data = reference.convert(x.float() * scale, layout.format).view(layout.format.dtype)
    return data, reference.descales(amax, layout)


def main(name: str) -> None:
    recipe_name, gemm, shape = GEMMS[name]
    recipe, (rows, depth, columns) = Recipe.named(recipe_name), (n // job.SHRINK for n in shape)
    job.keep_the_gpu()
    torch.manual_seed(0)
    # With a mean, products add up rather than cancel, and the accumulator's lost bits show most.
    for operands, mean in (("centred", 0.0), ("shifted", 0.5)):
        left, right = (
            torch.randn(count, depth, dtype=torch.bfloat16, device=DEVICE) + mean
            for count in (rows, columns)
        )
        (a, a_descales), (b, b_descales) = (
            _quantized(x, Layout.of(cast, recipe, detect(DEVICE).usual_flavor))
            for x, cast in zip((left, right), recipe.casts(gemm).values(), strict=True)
        )
        # Of the FP8 values: their own rounding would hide what the accumulator loses.
        left, right = a.float().double() * a_descales, b.float().double() * b_descales
        exact = left[:_COMPARED_ROWS] @ right.t()
        for how, is_fast in (("promoted", False), ("fast", True)):
            multiply = functools.partial(
                torch._scaled_mm, a, b.t(), a_descales, b_descales.t(), out_dtype=torch.bfloat16,
                use_fast_accum=is_fast,
            )  # fmt: skip
            sqnr = sqnr_db(exact, multiply()[:_COMPARED_ROWS].double())
            job.publish(**{f"{how}_{operands}_sqnr_db": sqnr})
            if not mean:
                job.publish(**{f"{how}_us": 1e6 * seconds(multiply, DEVICE)})


if __name__ == "__main__":
    main(sys.argv[1])
