"""The modelled time of a linear layer's GEMMs and casts, before any code exists."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp8_compile.hardware.roofline import MISSES, Recast, Roofline, Work
from fp8_compile.hardware.targets import BF16, EMULATED, Target, group_multiple, shares_copies
from fp8_compile.numerics.recipes import OPERANDS, ROLES, Cast, Recipe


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
    takes_views: bool = False  # so that one FP8 copy of an operand serves both of its GEMMs
    stored_as: str | None = None  # the granularity of a stored weight; not of a gathered one
    stored_for: str = "output"  # the GEMM that contracts along the rows that it is stored in
    input: Operand = _IN_MEMORY
    grad_output: Operand = _IN_MEMORY
    share_of_graph: float = 0.0  # of the launches that all of a graph's layers share

    def in_bf16(self) -> "Linear":
        """The baseline: the same layer with a plain bfloat16 weight."""
        return replace(self, itemsize=2, weight_is_fp8=False, stored_as=None)

    def on(self, target: Target, recipe: Recipe) -> "Linear":
        """With the `group_multiple` and `takes_views` that it would get."""
        dtype = torch.bfloat16 if self.itemsize == 2 else torch.float32
        if self.experts == 1:
            is_aligned = not (self.tokens % 16 or self.depth % 16 or self.width % 16)
            return replace(self, takes_views=is_aligned and shares_copies(target, recipe, dtype))
        if not all(recipe.casts("grad_weight").values()):
            return self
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


def fastest_kernels(
    roofline: Roofline,
    linear: Linear,
    recipe: Recipe,
    kernels: Mapping[str, str],
    required: Collection[str],
) -> dict[str, str]:
    """Those of `kernels` to convert. GEMMs share casts, so they are chosen together."""
    optional = [gemm for gemm in kernels if gemm not in required]
    subsets = (
        {gemm: kernels[gemm] for gemm in (*required, *subset)}
        for count in range(len(optional) + 1)
        for subset in itertools.combinations(optional, count)
    )
    return min(subsets, key=lambda x: sum(linear_seconds(roofline, linear, recipe, x).values()))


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
    cast_again = (copies - 1) * _share_cast_again(linear) if role == "weight" else 0
    passes, written = passes + cast_again, 1 + cast_again if linear.takes_views else copies
    each_pass: float = itemsize
    added = (passes - operand.is_computed) * each_pass
    is_only_cast = copies == sum(role in OPERANDS[gemm] for gemm in linear.gemms)
    if operand.producer_bytes is not None and is_only_cast:
        never_written = (passes - 1) * operand.producer_bytes - itemsize
        if never_written < added:
            each_pass, added = operand.producer_bytes, never_written
    elements = linear.elements(role)
    seconds = roofline.moving(elements * (added + written), launches - operand.is_computed)
    if recipe.speculative:
        size = elements * (each_pass + written)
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
            return 0.0 if linear.takes_views else roofline.moving(2 * elements)
    widening = roofline.moving(elements * (1 + linear.itemsize))
    return widening + (_cast_seconds(roofline, linear, recipe, "weight", cast, 1) if cast else 0)
