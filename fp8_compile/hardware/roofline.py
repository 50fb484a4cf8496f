"""A model of how long GEMMs and casts take: each is bound by arithmetic or by memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fp8_compile.hardware.targets import (
    BF16,
    EMULATED,
    TARGETS,
    TRITON,
    VENDOR,
    Target,
    group_multiple,
)
from fp8_compile.numerics.granularities import SCALE_SCHEMES
from fp8_compile.numerics.recipes import ROLES, Cast, Recipe

RATES = ("bf16_rate", "fp8_rate", "bandwidth", "launch_seconds")  # what `calibrate` times

# torch's grouped GEMMs, as shares of the dense rates: pytorch/ao#2490 timed about 776 TFLOP/s in
# FP8 and 525 in bfloat16 on an H100.
_GROUPED_FP8, _GROUPED_BF16 = 0.54, 0.70
# Our Triton GEMM has not been timed, so it gets what published Triton GEMMs reach: a share of the
# vendor's with the same tensor or row scales, and with block scales a share of the FP8 rate.
_TRITON, _TRITON_BLOCKS, _TRITON_GROUPED_BLOCKS = 0.85, 0.6, 0.375


@dataclass(frozen=True)
class Work:
    """The arithmetic of one launch."""

    operations: float
    itemsize: int
    granularity: str = "tensor"
    kernel: str = VENDOR
    depth: int = 0  # of a dense GEMM's contraction
    is_grouped: bool = False


class GemmCost(NamedTuple):
    """How one kind of GEMM falls short of the chip's rates."""

    share: float  # of the rate of its dtype
    start_us: float  # beyond a launch
    step_ns: float  # for each element of the contraction, which even one tile must walk


class GemmCosts(NamedTuple):
    """Those of the vendor's GEMMs, by their scales. Blocks are 1x128 on Hopper, and later MX."""

    bf16: GemmCost
    tensor: GemmCost
    row: GemmCost
    block: GemmCost


_IDEAL = GemmCosts(*[GemmCost(1.0, 0.0, 0.0)] * 4)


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
        if SCALE_SCHEMES[work.granularity].along:
            share = _TRITON_GROUPED_BLOCKS if work.is_grouped else _TRITON_BLOCKS
            return gemms.row._replace(share=share) if work.kernel == TRITON else gemms.block
        cost = gemms.tensor if work.granularity == "tensor" else gemms.row
        if work.is_grouped:
            cost = gemms.row._replace(share=_GROUPED_FP8)
        return gemms.row._replace(share=_TRITON * cost.share) if work.kernel == TRITON else cost


def _fitted(name: str, rates: tuple[float, ...], *gemms: tuple[float, float, float]) -> Roofline:
    bf16_tflops, fp8_tflops, terabytes, launch_us = rates
    costs = [GemmCost(*each) for each in gemms]
    costs += costs[1:2] * (4 - len(costs))  # block scales that nobody timed cost as a tensor's
    return Roofline(
        name, 1e12 * bf16_tflops, 1e12 * fp8_tflops, 1e12 * terabytes, 1e-6 * launch_us,
        GemmCosts(*costs),
    )  # fmt: skip


# As `python -m benchmarks.fit` prints them, from the timings of NVIDIA's AIConfigurator project:
# TFLOP/s in bfloat16 and in FP8, TB/s and us a launch; then the fields of `GemmCosts`.
_FITTED = [
    _fitted("h100", (767, 1465, 2.61, 1.3),
            (1, 1.7, 0.6), (1, 2.7, 0.5), (0.84, 2.2, 0.8), (0.81, 1.5, 1.1)),
    _fitted("h200", (759, 1427, 3.69, 1.3),
            (1, 1.8, 0.7), (1, 2.7, 0.4), (0.88, 2.8, 0.7), (0.74, 1.8, 1.0)),
    _fitted("b200", (1551, 2935, 5.67, 1.8),
            (1, 0.6, 0.9), (1, 1.8, 0.6), (0.8, 1.9, 0.9), (1, 2.6, 0.8)),
    _fitted("l40s", (225, 392, 0.71, 1.9),
            (1, 1.3, 0.5), (1, 1.2, 0.8), (0.85, 0.0, 1.5)),
    _fitted("rtxpro6000", (383, 717, 1.49, 1.4),
            (1, 2.9, 0.2), (1, 3.0, 0.5), (1, 2.2, 6.7)),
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


def _untimed(name: str, like: str) -> Roofline:
    """A chip without timings is taken to reach the same shares of its peaks as one with them."""
    bf16, fp8, bandwidth = (a / b for a, b in zip(_PEAKS[name], _PEAKS[like], strict=True))
    timed = PRESETS[like]
    return replace(
        timed, name=name, bf16_rate=bf16 * timed.bf16_rate, fp8_rate=fp8 * timed.fp8_rate,
        bandwidth=bandwidth * timed.bandwidth,
    )  # fmt: skip


PRESETS |= {
    name: _untimed(name, like)
    for name, like in {"rtx5090": "rtxpro6000", "mi300x": "h100", "mi350x": "h100"}.items()
}


@dataclass(frozen=True)
class Linear:
    """`y[tokens, width] = x[tokens, depth] @ w.T`, and which of its GEMMs run."""

    tokens: int
    depth: int
    width: int
    gemms: tuple[str, ...]
    itemsize: int = 2
    weight_is_fp8: bool = False  # before the step starts
    experts: int = 1
    group_multiple: int = 16  # to which each expert's tokens are padded, for the weight's gradient

    def padded_on(self, target: Target, recipe: Recipe) -> "Linear":
        """With the `group_multiple` that its experts would get."""
        if self.experts == 1 or not all(recipe.casts("grad_weight").values()):
            return self
        dtype = torch.bfloat16 if self.itemsize == 2 else torch.float32
        multiple = group_multiple(target, recipe, "grad_weight", dtype, self.experts)
        return replace(self, group_multiple=multiple)

    def elements(self, role: str) -> int:
        return {
            "input": self.tokens * self.depth,
            "weight": self.experts * self.width * self.depth,
            "grad_output": self.tokens * self.width,
        }[role]


_RESULTS = {"output": "grad_output", "grad_input": "input", "grad_weight": "weight"}  # by shape


def linear_seconds(
    roofline: Roofline, linear: Linear, recipe: Recipe, kernels: Mapping[str, str]
) -> dict[str, float]:
    """Each GEMM with its share of the casts. Those not in `kernels` stay in high precision.

    Casts are priced on their own, though many are fused into their producers or shared.
    """
    casts = {
        gemm: {role: cast for role, cast in recipe.casts(gemm).items() if cast} for gemm in kernels
    }
    readers = Counter(role for each in casts.values() for role in each)
    seconds = {}
    for gemm in linear.gemms:
        used, kernel = casts.get(gemm, {}), kernels.get(gemm, EMULATED)
        sized = _with_padded_groups(linear, used) if gemm == "grad_weight" else linear
        seconds[gemm] = _gemm_seconds(roofline, sized, gemm, used, kernel)
        for role, cast in used.items():
            if not (role == "weight" and linear.weight_is_fp8):
                is_one_pass = bool(recipe.delayed) or recipe.speculative
                seconds[gemm] += _cast_seconds(
                    roofline, linear, role, cast, is_one_pass, readers[role]
                )
    return seconds


def _with_padded_groups(linear: Linear, casts: Mapping[str, Cast]) -> Linear:
    """Where the tokens are the contraction, each expert's are padded."""
    if linear.experts == 1 or not casts:
        return linear
    multiple = max(linear.group_multiple, *(cast.scheme.along or 1 for cast in casts.values()))
    return replace(linear, tokens=linear.tokens + linear.experts * multiple)


def _gemm_seconds(
    roofline: Roofline, linear: Linear, gemm: str, casts: Mapping[str, Cast], kernel: str
) -> float:
    operations = 2 * linear.tokens * linear.depth * linear.width
    operands = sum(linear.elements(role) for role in ROLES if role != _RESULTS[gemm])
    is_grouped = linear.experts > 1
    depth = {"output": linear.depth, "grad_input": linear.width, "grad_weight": linear.tokens}[gemm]
    work = Work(
        operations, linear.itemsize, depth=0 if is_grouped else depth, is_grouped=is_grouped
    )
    widening = 0.0
    if kernel == BF16:
        work, widening = replace(work, itemsize=2), roofline.moving(operands * (1 + 2), launches=2)
    elif kernel != EMULATED:
        finest = max(casts.values(), key=lambda c: (bool(c.scheme.along), bool(c.scheme.across)))
        work = replace(work, itemsize=1, granularity=finest.granularity, kernel=kernel)
    size = operands * work.itemsize + linear.elements(_RESULTS[gemm]) * linear.itemsize
    return widening + roofline.computing(work, size)


def _cast_seconds(
    roofline: Roofline, linear: Linear, role: str, cast: Cast, is_one_pass: bool, readers: int
) -> float:
    needs_amax = cast.scheme.along is None
    passes = 1 + (needs_amax and not is_one_pass)
    launches = 0 if role == "weight" else 1 + needs_amax  # a weight shares its input's
    if role == "weight" and linear.experts > 1:  # a stack is read again for each GEMM
        passes += readers - 1
    size = linear.elements(role) * (passes * linear.itemsize / readers + 1)
    return roofline.moving(size, launches / readers)


def name_of(target: Target) -> str:
    """A preset's name where the chip is one. A machine with no FP8 units previews the H100."""
    known = next((name for name in PRESETS if name in target.name.lower().replace(" ", "")), None)
    is_similar = any(each.arch == target.arch for each in TARGETS.values())
    return known or (target.name if target.native or is_similar else "h100")
