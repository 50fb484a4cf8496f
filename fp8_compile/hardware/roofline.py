"""A model of how long GEMMs and casts take: each is bound by arithmetic or by memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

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
from fp8_compile.numerics.recipes import ROLES, Cast, Recipe

# A share of the FP8 rate, and seconds more for each GEMM. Those for rows and blocks are fitted to
# published timings; that of our Triton GEMM is a guess.
_FP8_GEMMS = {
    "tensor": (1.0, 0.0),
    "mx": (1.0, 0.0),
    "row": (0.87, 35e-6),
    "1x128": (0.75, 0.0),
    "128x128": (0.75, 0.0),
    TRITON: (0.5, 0.0),
}


@dataclass(frozen=True)
class Work:
    """The arithmetic of one launch."""

    operations: float
    itemsize: int
    granularity: str = "tensor"
    kernel: str = VENDOR


@dataclass(frozen=True)
class Roofline:
    """Rates that can be reached, in operations and bytes a second."""

    name: str
    bf16_rate: float
    fp8_rate: float
    bandwidth: float
    launch_seconds: float

    def moving(self, size: float, launches: float = 1) -> float:
        return size / self.bandwidth + launches * self.launch_seconds

    def computing(self, work: Work, size: float) -> float:
        rate, overhead = self.bf16_rate * 2 / work.itemsize, 0.0  # float32 as TF32
        if work.itemsize == 1:
            efficiency, overhead = _FP8_GEMMS[TRITON if work.kernel == TRITON else work.granularity]
            rate = self.fp8_rate * efficiency
        return max(work.operations / rate, size / self.bandwidth) + overhead + self.launch_seconds


def _from_peaks(name: str, bf16_tflops: float, fp8_tflops: float, terabytes: float) -> Roofline:
    return Roofline(name, 0.78e12 * bf16_tflops, 0.78e12 * fp8_tflops, 0.92e12 * terabytes, 2e-6)


PRESETS = {
    name: _from_peaks(name, *peaks)
    for name, peaks in {
        "h100": (989, 1979, 3.35),
        "h200": (989, 1979, 4.8),
        "l40s": (362, 733, 0.864),
        "b200": (2250, 4500, 7.7),
        "rtx5090": (209.5, 419, 1.792),  # with float32 accumulation
        "mi300x": (1307, 2615, 5.3),
        "mi350x": (2307, 4614, 8.0),
    }.items()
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
    work, widening = Work(operations, linear.itemsize), 0.0
    if kernel == BF16:
        work, widening = Work(operations, 2), roofline.moving(operands * (1 + 2), launches=2)
    elif kernel != EMULATED:
        granularities = [cast.granularity for cast in casts.values()]
        granularities += ["row"] * (linear.experts > 1)  # a grouped GEMM has no tensor scales
        work = Work(operations, 1, min(granularities, key=_FP8_GEMMS.__getitem__), kernel)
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
