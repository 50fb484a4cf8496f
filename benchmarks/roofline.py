"""The speed model beside timings that others have published for their own FP8 linears."""

from collections.abc import Iterator
from typing import NamedTuple

from fp8_compile.hardware.linears import Linear, Priced
from fp8_compile.hardware.roofline import PRESETS, Roofline
from fp8_compile.hardware.targets import VENDOR
from fp8_compile.numerics.recipes import GEMMS, Recipe

# Recipe, (M, K, N), and torchao's timed speed-up over bfloat16 for one linear on an H100.
PUBLISHED = [
    ("tensorwise", (1024, 2048, 1024), 0.80),
    ("tensorwise", (4096, 8192, 16384), 1.39),
    ("rowwise", (4096, 4096, 4096), 0.84),
    ("rowwise", (4096, 4096, 8192), 1.01),
    ("rowwise", (16384, 16384, 16384), 1.55),
]


def speedup(roofline: Roofline, recipe: str, shape: tuple[int, int, int]) -> float:
    fp8 = Priced(
        roofline, Linear(*shape, GEMMS), Recipe.named(recipe), dict.fromkeys(GEMMS, VENDOR)
    )
    return fp8.in_bf16().total() / fp8.total()


class Point(NamedTuple):
    source: str
    recipe: str
    shape: tuple[int, int, int]
    timed: float
    modelled: float

    @property
    def error(self) -> float:
        return self.modelled / self.timed - 1


def points() -> Iterator[Point]:
    for recipe, shape, timed in PUBLISHED:
        yield Point("torchao", recipe, shape, timed, speedup(PRESETS["h100"], recipe, shape))
    shape = 8192, 4096, 14336  # these are for an H200 and for no one shape; this is Llama-3-8B's
    for recipe, timed in (("delayed", 1.69), ("tensorwise", 1.57), ("blockwise", 1.41)):
        modelled = speedup(PRESETS["h200"], recipe, shape)
        yield Point("Transformer Engine", recipe, shape, timed, modelled)


def main() -> None:
    print("| | M, K, N | Published | Modelled | Error |\n|---|---|---|---|---|")
    for point in points():
        name = f"{point.source} {point.recipe}"
        speeds = f"{point.timed:.2f}x | {point.modelled:.2f}x"
        print(f"| {name} | {str(point.shape)[1:-1]} | {speeds} | {point.error:+.0%} |")


if __name__ == "__main__":
    main()
