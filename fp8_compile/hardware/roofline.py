"""A model of how long GEMMs and casts take: each is bound by arithmetic or by memory."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fp8_compile.hardware.targets import (
    TARGETS,
    TRITON,
    VENDOR,
    Target,
)
from fp8_compile.numerics.granularities import E4M3, GRANULARITIES

RATES = ("bf16_rate", "fp8_rate", "bandwidth", "launch_seconds")  # what `calibrate` times
NVFP4_BYTES = 4.5 / 8  # for each element, with its part of a block's scale

# torch's grouped GEMMs, as shares of the dense rates: pytorch/ao#2490 timed about 776 TFLOP/s in
# FP8 and 525 in bfloat16 on an H100. Those with other scales, or on a B200, get the same shares.
_GROUPED_FP8, _GROUPED_BF16 = 0.54, 0.70
# Our Triton GEMM has not been timed, so it gets what published Triton GEMMs reach: a share of the
# vendor's with the same tensor or row scales, and with block scales a share of the FP8 rate.
_TRITON, _TRITON_BLOCKS, _TRITON_GROUPED_BLOCKS = 0.85, 0.6, 0.375
# The shares of speculative scales that are guessed wrong, measured on SmolLM2 with small batches.
MISSES = {"input": 0.14, "weight": 0.0, "grad_output": 0.22}
# The same for the rows of experts, by the scale's rounding: the higher of the two stacks' rates
# that `python -m benchmarks.expert_scales` measures.
EXPERT_MISSES = {
    "input": {"pow2": 0.37, "pow4": 0.24, "pow16": 0.17},
    "grad_output": {"pow2": 0.55, "pow4": 0.30, "pow16": 0.20},
}


def share_repeated(role: str, rounding: str, has_experts: bool) -> float:
    """Of a cast with guessed scales, on average. A wrong guess repeats only its own group's rows.

    A linear's gradient has been measured only under powers of 16. Otherwise it gets an expert's.
    """
    is_as_experts = has_experts or (role == "grad_output" and rounding != "pow16")
    return EXPERT_MISSES[role][rounding] if is_as_experts and role != "weight" else MISSES[role]


@dataclass(frozen=True)
class Work:
    """The arithmetic of one launch."""

    operations: float
    itemsize: int  # 1 for NVFP4 too, which its granularity tells from FP8
    granularity: str = "tensor"
    kernel: str = VENDOR
    depth: int = 0  # of a dense GEMM's contraction
    is_grouped: bool = False


class GemmCost(NamedTuple):
    """How one kind of GEMM falls short of the chip's rates."""

    share: float  # of the rate of its dtype; for NVFP4, of FP8's
    start_us: float  # beyond a launch
    step_ns: float  # for each element of the contraction, which even one tile must walk


class GemmCosts(NamedTuple):
    """Those of the vendor's GEMMs, by their scales. Blocks are 1x128 on Hopper, and later MX."""

    bf16: GemmCost
    tensor: GemmCost
    row: GemmCost
    block: GemmCost
    nvfp4: GemmCost


_Fields = tuple[float, float, float]  # of a `GemmCost`
_IDEAL = GemmCosts(*[GemmCost(1.0, 0.0, 0.0)] * 5)


@dataclass(frozen=True)
class Roofline:
    """Rates that can be reached, in operations and bytes a second."""

    name: str
    bf16_rate: float
    fp8_rate: float
    bandwidth: float
    launch_seconds: float
    gemms: GemmCosts = _IDEAL

    def rates(self) -> dict[str, Any]:
        """Its name and what `calibrate` times, as the calibration file has them."""
        return {name: getattr(self, name) for name in ("name", *RATES)}

    def moving(self, size: float, launches: float = 1) -> float:
        """Seconds to read or write `size` bytes."""
        return size / self.bandwidth + launches * self.launch_seconds

    def computing(self, work: Work, size: float) -> float:
        """Seconds for a launch that does `work`, and reads or writes `size` bytes."""
        cost = self._cost(work)
        rate = self.fp8_rate if work.itemsize == 1 else self.bf16_rate * 2 / work.itemsize  # TF32
        arithmetic, memory = work.operations / (rate * cost.share), size / self.bandwidth
        # The longer of the two, or up to a quarter more where neither can hide the other.
        both = (arithmetic**3 + memory**3) ** (1 / 3)
        walk = 1e-9 * cost.step_ns * work.depth
        return self.launch_seconds + 1e-6 * cost.start_us + max(both, walk)

    def _cost(self, work: Work) -> GemmCost:
        gemms = self.gemms
        if work.itemsize > 1:
            return gemms.bf16._replace(share=_GROUPED_BF16) if work.is_grouped else gemms.bf16
        if GRANULARITIES[work.granularity][0].dtype == E4M3:
            share = gemms.nvfp4.share * (_GROUPED_FP8 if work.is_grouped else 1)
            return gemms.nvfp4._replace(share=share)
        if GRANULARITIES[work.granularity][0].along:
            share = _TRITON_GROUPED_BLOCKS if work.is_grouped else _TRITON_BLOCKS
            if work.kernel == TRITON:
                return gemms.row._replace(share=share)
            if not work.is_grouped:
                return gemms.block
        cost = gemms.tensor if work.granularity == "tensor" else gemms.row
        if work.is_grouped:
            cost = gemms.row._replace(share=_GROUPED_FP8)
        return gemms.row._replace(share=_TRITON * cost.share) if work.kernel == TRITON else cost


def _fitted(
    name: str, rates: tuple[float, ...], *gemms: _Fields, nvfp4: _Fields | None = None
) -> Roofline:
    bf16_tflops, fp8_tflops, terabytes, launch_us = rates
    costs = [GemmCost(*each) for each in gemms]
    costs += costs[1:2] * (4 - len(costs))  # block scales that nobody timed cost as a tensor's
    return Roofline(
        name, 1e12 * bf16_tflops, 1e12 * fp8_tflops, 1e12 * terabytes, 1e-6 * launch_us,
        GemmCosts._make([*costs, GemmCost(*nvfp4 or costs[1])]),
    )  # fmt: skip


# As `python -m benchmarks.fit` prints them, from the timings of NVIDIA's AIConfigurator project:
# TFLOP/s in bfloat16 and in FP8, TB/s and us a launch; then the fields of `GemmCosts`.
_FITTED = [
    _fitted("h100", (767, 1465, 2.61, 1.3),
            (1, 1.7, 0.6), (1, 2.7, 0.5), (0.84, 2.2, 0.8), (0.81, 1.5, 1.1)),
    _fitted("h200", (759, 1427, 3.69, 1.3),
            (1, 1.8, 0.7), (1, 2.7, 0.4), (0.88, 2.8, 0.7), (0.74, 1.8, 1.0)),
    _fitted("b200", (1551, 2935, 5.67, 1.8),
            (1, 0.6, 0.9), (1, 1.8, 0.6), (0.8, 1.9, 0.9), (1, 2.6, 0.8), nvfp4=(1.33, 3.1, 0.6)),
    _fitted("l40s", (225, 392, 0.71, 1.9),
            (1, 1.3, 0.5), (1, 1.2, 0.8), (0.85, 0.0, 1.5)),
    _fitted("rtxpro6000", (383, 717, 1.49, 1.4),
            (1, 2.9, 0.2), (1, 3.0, 0.5), (1, 2.2, 6.7), nvfp4=(2, 1.5, 3.5)),
]  # fmt: skip
PRESETS = {each.name: each for each in _FITTED}

# From the data sheets: TFLOP/s in bfloat16 and in FP8, with float32 accumulation, and TB/s.
_PEAKS = {
    "h100": (989, 1979, 3.35),
    "rtxpro6000": (503.8, 1007.6, 1.792),
    "rtx5090": (209.5, 419, 1.792),
    "mi300x": (1307, 2615, 5.3),
    "mi350x": (2307, 4614, 8.0),
}
# NVFP4's peak over that FP8 peak. A GeForce halves its rate to accumulate FP8 in float32.
_NVFP4_OVER_FP8 = {"rtxpro6000": 2, "rtx5090": 4}


def _untimed(name: str, like: str) -> Roofline:
    """A chip without timings is taken to reach the same shares of its peaks as one with them."""
    bf16, fp8, bandwidth = (a / b for a, b in zip(_PEAKS[name], _PEAKS[like], strict=True))
    timed, nvfp4 = PRESETS[like], PRESETS[like].gemms.nvfp4
    share = nvfp4.share * _NVFP4_OVER_FP8.get(name, 1) / _NVFP4_OVER_FP8.get(like, 1)
    return replace(
        timed, name=name, bf16_rate=bf16 * timed.bf16_rate, fp8_rate=fp8 * timed.fp8_rate,
        bandwidth=bandwidth * timed.bandwidth,
        gemms=timed.gemms._replace(nvfp4=nvfp4._replace(share=share)),
    )  # fmt: skip


PRESETS |= {
    name: _untimed(name, like)
    for name, like in {"rtx5090": "rtxpro6000", "mi300x": "h100", "mi350x": "h100"}.items()
}


def name_of(target: Target) -> str:
    """A preset's name where the chip is one. A machine with no FP8 units previews the H100."""
    known = next((name for name in PRESETS if name in target.name.lower().replace(" ", "")), None)
    is_similar = any(each.arch == target.arch for each in TARGETS.values())
    return known or (target.name if target.native or is_similar else "h100")
