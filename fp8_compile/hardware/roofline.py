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
from fp8_compile.numerics.recipes import OPERANDS, ROLES, Cast, Recipe

RATES = ("bf16_rate", "fp8_rate", "bandwidth", "launch_seconds")  # what `calibrate` times

# torch's grouped GEMMs, as shares of the dense rates: pytorch/ao#2490 timed about 776 TFLOP/s in
# FP8 and 525 in bfloat16 on an H100.
_GROUPED_FP8, _GROUPED_BF16 = 0.54, 0.70
# Our Triton GEMM has not been timed, so it gets what published Triton GEMMs reach: a share of the
# vendor's with the same tensor or row scales, and with block scales a share of the FP8 rate.
_TRITON, _TRITON_BLOCKS, _TRITON_GROUPED_BLOCKS = 0.85, 0.6, 0.375
# The shares of speculative scales that are guessed wrong, measured on SmolLM2 with small batches.
MISSES = {"input": 0.14, "weight": 0.0, "grad_output": 0.22}
# When one expert misses, 512 programs each walk their part of all the 64x64 tiles. Finding a tile's
# expert and its verdict is about four dependent reads of L2, which we assume to take 1 us.
_WALKED_ELEMENTS_A_SECOND = 512 * 64 * 64 / 1e-6


class Recast(NamedTuple):
    """What wrong guesses make a cast repeat."""

    share: float  # of the calls, for each group
    size: float  # the bytes that repeating all of it moves
    elements: int
    groups: int = 1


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

    def recasting(self, recast: Recast) -> float:
        """The seconds that wrong guesses add to a call, on average."""
        seconds = self.moving(recast.share * recast.size, launches=0)
        if recast.groups > 1:
            any_misses = 1 - (1 - recast.share) ** recast.groups
            seconds += any_misses * recast.elements / _WALKED_ELEMENTS_A_SECOND
        return seconds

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


class Operand(NamedTuple):
    """What the graph around a layer saves the cast of its input, or of its grad_output."""

    share: float = 1.0  # of the cast; other layers that take the same value bear the rest
    is_computed: bool = False  # by a kernel that the cast's first pass replaces
    # What that kernel reads for each element, if only FP8 GEMMs take the result: it is not written.
    producer_bytes: float | None = None


_IN_MEMORY = Operand()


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
    stored_as: str | None = None  # the granularity of a stored weight; not of a gathered one
    stored_for: str = "output"  # the GEMM that contracts along the rows that it is stored in
    input: Operand = _IN_MEMORY
    grad_output: Operand = _IN_MEMORY
    share_of_graph: float = 0.0  # of the launches that all of a graph's layers share

    def in_bf16(self) -> "Linear":
        """The baseline: the same layer with a plain bfloat16 weight."""
        return replace(self, itemsize=2, weight_is_fp8=False, stored_as=None)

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
    """Each GEMM with its share of the casts. Those not in `kernels` stay in high precision."""
    casts = {
        gemm: {role: cast for role, cast in recipe.casts(gemm).items() if cast} for gemm in kernels
    }
    readers = Counter(role for each in casts.values() for role in each)
    seconds = {}
    for gemm in linear.gemms:
        used, kernel = casts.get(gemm, {}), kernels.get(gemm, EMULATED)
        sized = _with_padded_groups(linear, used) if gemm == "grad_weight" else linear
        seconds[gemm] = _gemm_seconds(roofline, sized, gemm, used, kernel)
        for role in OPERANDS[gemm]:
            if role == "weight" and linear.weight_is_fp8:
                seconds[gemm] += _held_seconds(roofline, linear, recipe, gemm, used.get(role))
            elif cast := used.get(role):
                together = _cast_seconds(roofline, linear, recipe, role, cast, readers[role])
                seconds[gemm] += together / readers[role]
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
    roofline: Roofline, linear: Linear, recipe: Recipe, role: str, cast: Cast, copies: int
) -> float:
    """What making these `copies` of an operand adds to the step in high precision."""
    needs_amax, itemsize = cast.scheme.along is None, linear.itemsize
    passes: float = 1 + (needs_amax and not (recipe.delayed or recipe.speculative))
    operand = _IN_MEMORY if role == "weight" else getattr(linear, role)
    launches: float = 1 + needs_amax
    if role == "weight" and linear.stored_as is None:  # it joins the input's launches
        launches = 0
    if role == "weight":
        passes += (copies - 1) * _share_cast_again(linear)
    each_pass: float = itemsize
    added = (passes - operand.is_computed) * each_pass
    is_only_cast = copies == sum(role in OPERANDS[gemm] for gemm in linear.gemms)
    if operand.producer_bytes is not None and is_only_cast:
        never_written = (passes - 1) * operand.producer_bytes - itemsize
        if never_written < added:
            each_pass, added = operand.producer_bytes, never_written
    elements = linear.elements(role)
    seconds = roofline.moving(elements * (added + copies), launches - operand.is_computed)
    if recipe.speculative:
        size = elements * (each_pass + copies)
        seconds += roofline.recasting(Recast(MISSES[role], size, elements, linear.experts))
    zeroes_amaxes = needs_amax and role != "weight"  # once for each direction of a graph
    return operand.share * seconds + roofline.moving(0, zeroes_amaxes * linear.share_of_graph)


def _share_cast_again(linear: Linear) -> float:
    """Of a weight, in the backward pass. Its copy is saved as far as the input's has made room."""
    if linear.experts > 1 or "grad_weight" not in linear.gemms:
        return 1.0
    room = linear.input.share * linear.elements("input") * (linear.itemsize - 1)
    return max(1 - room / max(linear.elements("weight"), 1), 0.0)


def _held_seconds(
    roofline: Roofline, linear: Linear, recipe: Recipe, gemm: str, cast: Cast | None
) -> float:
    """What it takes to give one GEMM a weight that is in FP8 already."""
    elements = linear.elements("weight")
    if linear.stored_as is None:
        return 0.0
    if cast and cast.granularity == linear.stored_as:
        if gemm == linear.stored_for:
            return 0.0
        if cast.scheme.along == cast.scheme.across:  # so its bytes serve transposed
            return roofline.moving(2 * elements)
    widening = roofline.moving(elements * (1 + linear.itemsize))
    return widening + (_cast_seconds(roofline, linear, recipe, "weight", cast, 1) if cast else 0)


def name_of(target: Target) -> str:
    """A preset's name where the chip is one. A machine with no FP8 units previews the H100."""
    known = next((name for name in PRESETS if name in target.name.lower().replace(" ", "")), None)
    is_similar = any(each.arch == target.arch for each in TARGETS.values())
    return known or (target.name if target.native or is_similar else "h100")
