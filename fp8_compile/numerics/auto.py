"""The rule behind `recipe="auto"`. It picks a Recipe for a weight, and adds no arithmetic.

It sees nothing but the weight and the chip, so training, evaluation and each rank pick alike.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8_compile._torch.nodes import known
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Cast, Gemm, Recipe

AUTO = "auto"


class Picked(NamedTuple):
    recipe: Recipe
    why: str


LINEAR = Picked(
    Recipe.named("speculative"), "the fastest recipe with current scales on the vendor's GEMM"
)
EXPERTS = Picked(
    Recipe.named("speculative_e4m3"), "one pass, and the vendor's grouped GEMM on sm90 takes e4m3"
)
MX_EXPERTS = Picked(Recipe.named("mxfp8"), "the vendor's grouped GEMM on sm100 takes MX scales")
_STORED_UNDER = {"row": "rowwise", "tensor": "rowwise", "mx": "mxfp8"}  # the others: blockwise


def for_plain(shape: Sequence[int], has_grouped_mx: bool) -> Picked:
    """For a weight in high precision: a matrix, a 1x1 convolution's, or a stack of matrices.

    `has_grouped_mx` says whether the vendor has a grouped MX GEMM for it on this chip, also where
    FP8 is emulated. Any other chip, or a machine with no FP8 units, picks as an H100.
    """
    is_stack = len(shape) == 3 and known(shape[2] > 1)
    return (MX_EXPERTS if has_grouped_mx else EXPERTS) if is_stack else LINEAR


@functools.cache
def for_stored(layout: Layout, has_grouped_mx: bool = False) -> Picked:
    """For a weight that is stored in `layout`: its own bytes, and no scale across two tokens.

    `has_grouped_mx` is as in `for_plain`.
    """
    if has_grouped_mx and layout.serves_as_mx:
        return MX_EXPERTS
    if layout.format.bits == 4:  # whose GEMM takes only inputs with an outer scale
        return Picked(Recipe.named("nvfp4"), "weights stored in NVFP4 are used as they are")
    granularity = layout.granularity
    recipe = Recipe.named(_STORED_UNDER.get(granularity, "blockwise"))
    if layout.scheme.is_e8m0:
        recipe = replace(recipe, mx_rounding=layout.rounding)
    usual = recipe.casts("output")["weight"]
    stored = Cast("e5m2" if layout.format.is_wide else "e4m3", granularity, power_of_two=True)
    if stored != usual:
        assert recipe.output
        stored = replace(stored, power_of_two=layout.rounding != "exact")
        recipe = replace(recipe, output=replace(recipe.output, second=stored))
        if layout.is_symmetric:  # so the same bytes serve transposed
            recipe = replace(
                recipe, grad_input=Gemm(recipe.casts("grad_input")["grad_output"], stored)
            )
    why = (
        f"weights stored with {granularity} scales are used as they are, and no scale spans tokens"
    )
    return Picked(recipe, why)


@functools.cache
def for_trained(layout: Layout, plain: Recipe, has_grouped_mx: bool = False) -> Picked:
    """`for_stored`, for a weight that takes a gradient, and would get the recipe `plain` unstored.

    The backward pass serves no request, so that takes the guessed scales of `plain`.
    """
    recipe, why = for_stored(layout, has_grouped_mx)
    stored = recipe.casts("output")["weight"]
    assert stored
    if (
        stored.scheme.along
        or stored.format != "e4m3"
        or not (plain.speculative and plain.grad_input)
    ):
        return Picked(recipe, why)
    grad_input = (
        replace(plain.grad_input, second=stored) if layout.is_symmetric else plain.grad_input
    )
    recipe = replace(plain, output=recipe.output, grad_input=grad_input)
    return Picked(recipe, f"{why} in the forward pass")


def to_store(is_transposed: bool, is_stack: bool = False) -> Recipe:
    """The recipe to store a weight under. A transposed one's rows are not its output channels.

    A stack has one scale for each expert, so that grad_input takes the same bytes transposed. As a
    power of two it gives the values that row scales give, but for those that become subnormal.
    """
    if is_stack:
        return Recipe.named("speculative")
    return Recipe.named("tensorwise" if is_transposed else "rowwise")
