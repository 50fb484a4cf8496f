"""The speed model beside timings that others have published for their own FP8 linears."""

from collections.abc import Iterator

from fp8_compile.numerics.recipes import GEMMS, Recipe
from fp8_compile.roofline import PRESETS, Linear, linear_seconds
from fp8_compile.targets import VENDOR

# Recipe, (M, K, N), and torchao's timed speed-up over bfloat16 for one linear on an H100.
PUBLISHED = [
    ("tensorwise", (1024, 2048, 1024), 0.80),
    ("tensorwise", (4096, 8192, 16384), 1.39),
    ("rowwise", (4096, 4096, 4096), 0.84),
    ("rowwise", (4096, 4096, 8192), 1.01),
    ("rowwise", (16384, 16384, 16384), 1.55),
]


def speedup(chip: str, recipe: str, shape: tuple[int, int, int]) -> float:
    linear = Linear(*shape, GEMMS)
    bf16, fp8 = (
        sum(linear_seconds(PRESETS[chip], linear, Recipe.named(recipe), kernels).values())
        for kernels in ({}, dict.fromkeys(GEMMS, VENDOR))
    )
    return bf16 / fp8


def errors() -> Iterator[tuple[str, tuple[int, int, int], float, float, float]]:
    for recipe, shape, timed in PUBLISHED:
        modelled = speedup("h100", recipe, shape)
        yield recipe, shape, timed, modelled, modelled / timed - 1


def main() -> None:
    print("| Recipe | M, K, N | Published | Modelled | Error |\n|---|---|---|---|---|")
    for recipe, shape, timed, modelled, error in errors():
        print(f"| {recipe} | {str(shape)[1:-1]} | {timed:.2f}x | {modelled:.2f}x | {error:+.0%} |")
    # Transformer Engine's figures for an H200 are not for one shape; this is Llama-3-8B's MLP.
    for recipe, timed in (("delayed", 1.69), ("tensorwise", 1.57), ("blockwise", 1.41)):
        modelled = speedup("h200", recipe, (8192, 4096, 14336))
        print(
            f"| {recipe}, H200 | | {timed:.2f}x | {modelled:.2f}x | {modelled / timed - 1:+.0%} |"
        )


if __name__ == "__main__":
    main()
