"""The modelled time of a linear layer's GEMMs and casts, before any code exists."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fp8_compile.hardware import targets
from fp8_compile.hardware.roofline import NVFP4_BYTES, Roofline, Work, share_repeated
from fp8_compile.hardware.targets import BF16, EMULATED, Target
from fp8_compile.numerics.granularities import E4M3, LEVELS
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import OPERANDS, Cast, Recipe, fewest_bits


class Operand(NamedTuple):
    """What the graph around a layer saves the cast of its input, or of its grad_output."""

    share: float = 1.0  # of the cast; other layers that take the same value bear the rest
    is_computed: bool = False  # by a kernel that the cast's first pass replaces
    # What that kernel reads for each element, if only FP8 GEMMs take the result: it is not written.
    producer_bytes: float | None = None
    # How much less it reads if no cast takes the result: routed tokens are then each read once.
    spared_bytes: float = 0.0


_IN_MEMORY = Operand()
_RESULTS = {"output": "grad_output", "grad_input": "input", "grad_weight": "weight"}  # by shape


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
    serves_as_mx: bool = False  # as `Layout` says of a stored weight
    input: Operand = _IN_MEMORY
    grad_output: Operand = _IN_MEMORY
    share_of_graph: float = 0.0  # of the launches that all of a graph's layers share

    @property
    def is_stored_in_nvfp4(self) -> bool:
        return self.stored_as is not None and _bytes(self.stored_as) < 1

    def is_stored_as(self, cast: Cast) -> bool:
        """Whether the stored weight has this cast's scales. NVFP4's GEMM takes either height."""
        return self.is_stored_in_nvfp4 if cast.bits == 4 else cast.granularity == self.stored_as

    def elements(self, role: str) -> int:
        return {
            "input": self.tokens * self.depth,
            "weight": self.experts * self.width * self.depth,
            "grad_output": self.tokens * self.width,
        }[role]


@dataclass(frozen=True)
class Priced:
    """A layer under a recipe on a chip. The report, `advise` and `explain` all price it here."""

    roofline: Roofline
    linear: Linear
    recipe: Recipe
    kernels: Mapping[str, str]  # by GEMM; the others stay in high precision

    @staticmethod
    def on(
        target: Target,
        roofline: Roofline,
        linear: Linear,
        recipe: Recipe,
        converted: Iterable[str],
        dtype: torch.dtype = torch.bfloat16,
        symbolic_tokens: Any = None,
        depends_on_data: bool = False,
    ) -> Priced:
        """With the kernels, the padding and the views that `target` gives the `converted` GEMMs."""
        tokens, kernels = linear.tokens if symbolic_tokens is None else symbolic_tokens, {}
        for gemm in converted:
            kernel = targets.kernel_for(
                target, recipe, gemm, dtype, linear.experts, depends_on_data
            )
            reads_fp8 = linear.weight_is_fp8 and "weight" in OPERANDS[gemm]
            bits = fewest_bits(recipe, [gemm])
            kernels[gemm] = (
                targets.for_fp8_weight(kernel, target, tokens, bits) if reads_fp8 else kernel
            )
        usual = torch.bfloat16 if linear.itemsize == 2 else torch.float32
        if linear.experts == 1:
            is_aligned = not (linear.tokens % 16 or linear.depth % 16 or linear.width % 16)
            takes_views = is_aligned and targets.shares_copies(target, recipe, usual)
            linear = replace(linear, takes_views=takes_views)
        elif all(recipe.casts("grad_weight").values()):
            multiple = targets.group_multiple(target, recipe, "grad_weight", usual, linear.experts)
            linear = replace(linear, group_multiple=multiple)
        return Priced(roofline, linear, recipe, kernels)

    def converting(self, gemms: Iterable[str]) -> Priced:
        return replace(self, kernels={gemm: self.kernels[gemm] for gemm in gemms})

    def changed(self, **fields: Any) -> Priced:
        """With these fields of the layer replaced, and the same kernels."""
        return replace(self, linear=replace(self.linear, **fields))

    def in_bf16(self) -> Priced:
        """The baseline: the same layer unconverted, with a plain bfloat16 weight."""
        return self.converting(()).changed(itemsize=2, weight_is_fp8=False, stored_as=None)

    def fastest(self, required: tuple[str, ...]) -> Priced:
        """With the `required` conversions and those that gain together, as they share casts."""
        optional = [gemm for gemm in self.kernels if gemm not in required]
        subsets = (x for n in range(len(optional) + 1) for x in itertools.combinations(optional, n))
        return min((self.converting(required + x) for x in subsets), key=Priced.total)

    def total(self) -> float:
        return sum(map(self.seconds, self.linear.gemms))

    def seconds(self, gemm: str) -> float:
        """Of one GEMM, with its share of the casts."""
        casts = self._casts(gemm)
        seconds = self._gemm_seconds(gemm, casts)
        for role in OPERANDS[gemm]:
            if role == "weight" and self.linear.weight_is_fp8:
                seconds += self._held_seconds(gemm, casts.get(role))
            elif role in casts:
                readers = sum(role in self._casts(each) for each in self.kernels)
                seconds += self._cast_seconds(role, casts[role], readers) / readers
        return seconds

    def _casts(self, gemm: str) -> dict[str, Cast]:
        casts = self.recipe.casts(gemm) if gemm in self.kernels else {}
        return {role: cast for role, cast in casts.items() if cast}

    def _gemm_seconds(self, gemm: str, casts: Mapping[str, Cast]) -> float:
        linear, kernel = self.linear, self.kernels.get(gemm, EMULATED)
        is_grouped = linear.experts > 1
        if is_grouped and casts and gemm == "grad_weight":  # each expert's tokens are padded
            multiple = max(linear.group_multiple, *(x.scheme.along or 1 for x in casts.values()))
            linear = replace(linear, tokens=linear.tokens + linear.experts * multiple)
        depths = {"output": linear.depth, "grad_input": linear.width, "grad_weight": linear.tokens}
        operations, depth = math.prod(depths.values(), start=2), 0 if is_grouped else depths[gemm]
        work = Work(operations, linear.itemsize, depth=depth, is_grouped=is_grouped)
        operands, widening = sum(map(linear.elements, OPERANDS[gemm])), 0.0
        cast_size = max((_bytes(cast.granularity) for cast in casts.values()), default=1)
        if kernel == BF16:
            work = replace(work, itemsize=2)
            widening = self.roofline.moving(operands * (cast_size + 2), launches=2)
            if cast_size < 1:  # NVFP4's outer scales follow, on a float32 product
                widening += self.roofline.moving(linear.elements(_RESULTS[gemm]) * (4 + 4))
        elif kernel != EMULATED:
            finest = max(
                casts.values(), key=lambda x: (bool(x.scheme.along), bool(x.scheme.across))
            )
            work = replace(work, itemsize=1, granularity=finest.granularity, kernel=kernel)
        size = operands * (cast_size if work.itemsize == 1 else work.itemsize)
        size += linear.elements(_RESULTS[gemm]) * linear.itemsize
        return widening + self.roofline.computing(work, size)

    def _cast_seconds(self, role: str, cast: Cast, copies: int) -> float:
        """What making these `copies` of an operand adds to the step in high precision."""
        roofline, linear, recipe = self.roofline, self.linear, self.recipe
        needs_amax = LEVELS[cast.granularity][-1].along is None
        itemsize, cast_size = linear.itemsize, _bytes(cast.granularity)
        passes: float = 1 + (needs_amax and not (recipe.delayed or recipe.guesses(role)))
        operand = _IN_MEMORY if role == "weight" else getattr(linear, role)
        launches: float = 1 + needs_amax
        if role == "weight" and linear.stored_as is None:  # it joins the input's launches
            launches = 0
        cast_again = (copies - 1) * _share_cast_again(linear, cast_size) if role == "weight" else 0
        passes += cast_again
        written = cast_size * (1 + cast_again if linear.takes_views else copies)
        each_pass: float = itemsize
        # A cast of groups writes nothing for Inductor, so its first pass is no free one.
        added = (passes - (operand.is_computed and linear.experts == 1)) * each_pass
        is_only_cast = copies == sum(role in OPERANDS[gemm] for gemm in linear.gemms)
        if operand.producer_bytes is not None and is_only_cast:
            never_written = (passes - 1) * operand.producer_bytes - itemsize
            if never_written < added:
                each_pass, added = operand.producer_bytes, never_written
        elements, added = linear.elements(role), added + operand.spared_bytes
        seconds = roofline.moving(elements * (added + written), launches - operand.is_computed)
        if recipe.guesses(role):
            share = share_repeated(
                role, Layout.of(cast, recipe, "ocp").rounding, linear.experts > 1
            )
            seconds += roofline.moving(share * elements * (each_pass + written), launches=0)
        zeroes_amaxes = needs_amax and role != "weight"  # once for each direction of a graph
        return operand.share * seconds + roofline.moving(0, zeroes_amaxes * linear.share_of_graph)

    def _held_seconds(self, gemm: str, cast: Cast | None) -> float:
        """What it takes to give one GEMM a weight that is in FP8 already."""
        linear, elements = self.linear, self.linear.elements("weight")
        if linear.stored_as is None:
            return 0.0
        size = elements * _bytes(linear.stored_as)
        as_mx = linear.serves_as_mx and linear.experts > 1 and cast and cast.granularity == "mx"
        if cast and (as_mx or linear.is_stored_as(cast)):
            scales = self.roofline.moving(elements / 32) if as_mx else 0.0
            stored = LEVELS[linear.stored_as][0]
            height = stored.across and stored.across * stored.pooled_rows
            if gemm == linear.stored_for:
                return scales
            if stored.along == height:  # so its bytes serve transposed
                return 0.0 if linear.takes_views else scales + self.roofline.moving(2 * size)
        if cast and not linear.is_stored_in_nvfp4:  # the cast kernel reads its bytes
            return self.changed(itemsize=1)._cast_seconds("weight", cast, copies=1)
        widening = self.roofline.moving(size + elements * linear.itemsize)
        return widening + (self._cast_seconds("weight", cast, copies=1) if cast else 0)


def _bytes(granularity: str) -> float:
    """Of one cast element. FP8's scales are too few to count."""
    return NVFP4_BYTES if LEVELS[granularity][0].dtype == E4M3 else 1


def _share_cast_again(linear: Linear, cast_size: float) -> float:
    """Of a weight, in the backward pass. Its copy is saved as far as the input's has made room."""
    if linear.experts > 1 or "grad_weight" not in linear.gemms:
        return 1.0
    room = linear.input.share * linear.elements("input") * (linear.itemsize / cast_size - 1)
    return max(1 - room / max(linear.elements("weight"), 1), 0.0)
