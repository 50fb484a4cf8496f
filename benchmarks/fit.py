"""Fit the speed model to NVIDIA's published timings, and give its error on shapes left out.

Prints the lines of `_FITTED` for hardware/roofline.py. The errors are those of the presets there.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fp8_compile.hardware import chips
from fp8_compile.hardware.roofline import NVFP4_BYTES, PRESETS, GemmCost, GemmCosts, Roofline, Work
from fp8_compile.hardware.targets import TARGETS, TRITON, VENDOR

FOLDER = Path(__file__).parent / "timings"
CHIPS = ("h100", "h200", "b200", "l40s", "rtxpro6000")
_GRANULARITIES = {"row": "row", "block": "1x128", "nvfp4": "1x16"}  # the others: a tensor's
# The timing loops repeat one layer, so a small weight stays in L2, as none does in a real model.
# Left out, that would inflate the bandwidth of GDDR; HBM is nearly as fast as L2. Both figures
# were read off the L40S's fitted shapes.
_WITH_GDDR, _CACHED_SHARE_OF_L2, _L2_SPEEDUP = ("l40s", "rtxpro6000"), 1 / 4, 3


class Timing(NamedTuple):
    """A linear's forward pass. Where several engines ran it, this is their median."""

    scales: str
    m: int
    n: int
    k: int
    seconds: float
    cast_seconds: float  # of the engine's cast of the input with a known tensor scale
    amax_seconds: float  # what finding that scale adds

    @property
    def is_held_out(self) -> bool:
        """Half of the weights' shapes are, in a checkerboard, at every token count."""
        return (self.n * self.k).bit_length() % 2 == 0


def read(folder: Path = FOLDER) -> dict[tuple[str, str], list[Timing]]:
    """The timings in `folder`, by chip and scales."""
    casts = {
        (row["chip"], row["m"], row["k"]): [1e-6 * float(row[x]) for x in ("cast_us", "amax_us")]
        for row in csv.DictReader((folder / "casts.csv").read_text().splitlines())
    }
    by_shape = defaultdict(list)
    for row in csv.DictReader((folder / "linear.csv").read_text().splitlines()):
        by_shape[tuple(row[key] for key in ("chip", "scales", "m", "n", "k"))].append(row["us"])
    timings = defaultdict(list)
    for (chip, scales, m, n, k), times in by_shape.items():
        seconds = 1e-6 * statistics.median(map(float, times))
        timing = Timing(scales, int(m), int(n), int(k), seconds, *casts[chip, m, k])
        timings[chip, scales].append(timing)
    return timings


def kernel_of(chip: str, scales: str) -> str:
    """Block scales were timed on MX units on the B200, and on none of the vendor's on sm120."""
    is_vendors = scales != "block" or TARGETS[chip].vendor_blockwise or chip == "b200"
    return VENDOR if is_vendors else TRITON


def modelled(roofline: Roofline, timing: Timing, l2_speedup: float = _L2_SPEEDUP) -> float:
    scales, m, n, k = timing[:4]
    itemsize, kernel = 2 if scales == "bf16" else 1, kernel_of(roofline.name, scales)
    work = Work(2 * m * n * k, itemsize, _GRANULARITIES.get(scales, "tensor"), kernel, depth=k)
    size = NVFP4_BYTES if scales == "nvfp4" else itemsize
    weight = size * n * k
    cached = _CACHED_SHARE_OF_L2 * chips.CHIPS[roofline.name].L2_cache_size
    if roofline.name in _WITH_GDDR and weight <= cached:
        weight /= l2_speedup
    gemm = roofline.computing(work, weight + size * m * k + 2 * m * n)
    if scales == "bf16":
        return gemm
    if scales == "tensor":  # that engine's slow amax must not be put down to the GEMM
        return gemm + timing.amax_seconds + timing.cast_seconds
    return gemm + roofline.moving((2 + size) * m * k)  # in serving, NVFP4's outer scale is known


def held_out_errors(
    roofline: Roofline, timings: Sequence[Timing], l2_speedup: float = _L2_SPEEDUP
) -> list[float]:
    held_out = (each for each in timings if each.is_held_out)
    return [abs(modelled(roofline, x, l2_speedup) / x.seconds - 1) for x in held_out]


def _minimized(
    model: Callable[..., Roofline], start: Sequence[float], timings: Sequence[Timing]
) -> Roofline:
    """The `model` of least mean absolute log error, by a compass search in its parameters."""
    fitted = [each for each in timings if not each.is_held_out]

    def loss(parameters: Sequence[float]) -> float:
        roofline = model(*parameters)
        return statistics.fmean(abs(math.log(modelled(roofline, x) / x.seconds)) for x in fitted)

    best, least, step = list(start), loss(start), 0.5
    while step > 0.002:
        before = least
        for index in range(len(best)):
            for factor in (1 + step, 1 / (1 + step)):
                tried = [x * factor if i == index else x for i, x in enumerate(best)]
                if (found := loss(tried)) < least - 1e-6:
                    best, least = tried, found
        step /= 2 if least == before else 1
    return model(*best)


def fit(chip: str, timings: dict[tuple[str, str], list[Timing]]) -> Roofline:
    """The bfloat16 and FP8 GEMMs are fitted together, for the chip's rates. NVFP4's follows."""
    kinds = [each for each in GemmCosts._fields[:4] if kernel_of(chip, each) == VENDOR]
    pairs = (each.seconds / 2 for each in timings[chip, "row"] if not each.is_held_out)
    launch = min(*pairs, *(each.cast_seconds for each in timings[chip, "row"]))  # the shortest

    def model(bf16: float, fp8: float, bandwidth: float, *costs: float) -> Roofline:
        plain, tensor = GemmCost(1, *costs[:2]), GemmCost(1, *costs[2:4])
        row, block = GemmCost(*costs[4:7]), GemmCost(*costs[7:] or tensor)
        gemms = GemmCosts(plain, tensor, row, block, tensor)
        return Roofline(chip, 1e12 * bf16, 1e12 * fp8, 1e12 * bandwidth, launch, gemms)

    start = (500, 1000, 2, *(1, 0.5) * 2, *(0.8, 1, 1) * (len(kinds) - 2))
    fitted = _minimized(model, start, [x for scales in kinds for x in timings[chip, scales]])

    def with_nvfp4(*cost: float) -> Roofline:
        return replace(fitted, gemms=fitted.gemms._replace(nvfp4=GemmCost(*cost)))

    nvfp4 = timings.get((chip, "nvfp4"))
    return _minimized(with_nvfp4, (1.6, 1, 1), nvfp4) if nvfp4 else fitted


def _as_source(roofline: Roofline) -> str:
    name, bf16, fp8, bandwidth, launch = roofline.rates().values()
    rates = (
        round(bf16 / 1e12),
        round(fp8 / 1e12),
        round(bandwidth / 1e12, 2),
        round(launch * 1e6, 1),
    )
    kinds = roofline.gemms[: 4 if kernel_of(name, "block") == VENDOR else 3]
    costs = ", ".join(f"({share:.2g}, {start:.1f}, {step:.1f})" for share, start, step in kinds)
    if roofline.gemms.nvfp4 != roofline.gemms.tensor:
        costs += ", nvfp4=({:.3g}, {:.1f}, {:.1f})".format(*roofline.gemms.nvfp4)
    return f'    _fitted("{name}", {rates},\n            {costs}),'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="of the timings")
    timings = read(parser.parse_args().folder)
    print(*(_as_source(fit(chip, timings)) for chip in CHIPS), sep="\n")
    for title, l2_speedup in (("", _L2_SPEEDUP), (", with no weight taken to be in L2", 1)):
        print(f"\nMedian error (and ninth decile){title}:\n")
        print(f"| Chip | {' | '.join(GemmCosts._fields)} |\n|{'---|' * 6}")
        for chip in CHIPS:
            kinds = (timings[chip, each] for each in GemmCosts._fields)
            errors = (held_out_errors(PRESETS[chip], each, l2_speedup) for each in kinds)
            deciles = (each and statistics.quantiles(each, n=10) for each in errors)
            cells = (f"{x[4]:.1%} ({x[8]:.0%})" if x else "" for x in deciles)
            print(f"| {chip} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
