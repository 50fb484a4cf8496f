"""A checkpoint's FP8 weight with its scales, and the layout of ours that holds it exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8_compile.checkpoints import schemes
from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import FORMATS, dtype_name
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe
from fp8_compile.numerics.stored import Stored

TENSOR, ROW, COLUMN = Blocks(None, None), Blocks(1, None), Blocks(None, 1)
TILE, MX = Blocks(128, 128), Blocks(1, 32)
FP8_FORMATS = {format.dtype: format for format in FORMATS.values() if format.bits == 8}
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu
# Ours, in the order in which they are tried for other blocks.
_GRANULARITIES = {TILE: "128x128", ROW: "row", Blocks(1, 128): "1x128", MX: "mx", TENSOR: "tensor"}


@dataclass(frozen=True, eq=False)
class Scaled:
    data: Tensor  # in an FP8 dtype
    descales: Tensor  # float32, one for each of the `blocks`
    blocks: Blocks

    @staticmethod
    def of(key: str, weight: Tensor, scale: Tensor, named: Sequence[Blocks]) -> "Scaled":
        """With the first of the `named` blocks that the shape of `scale` fits."""
        _require_fp8(key, weight, scale)
        if scale.dtype in _EXPONENTS:
            descales = reference.as_float32(scale.view(torch.uint8))
        elif scale.is_floating_point() and scale.itemsize > 1:
            descales = scale.float()
        else:
            found = dtype_name(scale.dtype)
            raise StateError(f"the scales of {key} are {found}, not E8M0 or wide floats")
        if not (descales.isfinite() & (descales >= 0)).all():
            raise StateError(f"the scales of {key} are NaN, infinite or negative")
        fitting = [x for x in named if weight.dim() in (2, 3) and _fits(x, weight, scale)]
        shapes = f"{key} is {tuple(weight.shape)} with {tuple(scale.shape)} scales"
        if not fitting:
            names = " or ".join(dict.fromkeys(map(name_of, named)))
            raise StateError(f"{shapes}, which are not the {names} scales that its config names")
        if len({_clipped(x, weight.shape) for x in fitting}) > 1:
            raise StateError(f"{shapes}, which could be by {' or '.join(map(name_of, fitting))}")
        fitting.sort(key=lambda x: (x == MX) != (scale.dtype in _EXPONENTS))  # for rows of 32
        grid = fitting[0].grid_of(weight.shape)
        descales = descales.flatten().expand(grid) if scale.numel() == 1 else descales
        return Scaled(weight, descales.reshape(grid), fitting[0])

    def values(self) -> Tensor:
        return self.blocks.multiply(self.data.float(), self.descales.to(self.data.device))

    def stored(self) -> Stored | None:
        """The same bytes in a layout of ours, whose blocks each lie within one of these."""
        shape, own = self.data.shape, _clipped(self.blocks, self.data.shape)
        for blocks in sorted(_GRANULARITIES, key=lambda each: each != self.blocks):
            sides = zip(_sides(_clipped(blocks, shape)), _sides(own), strict=True)
            if any(outer and (not inner or outer % inner) for inner, outer in sides):
                continue
            descales = self._descales_for(blocks)
            layout = _layout(_GRANULARITIES[blocks], self.data.dtype)
            if layout.scheme.is_e8m0:
                exponents = (descales.view(torch.int32) >> 23).to(torch.uint8)
                if not torch.equal(reference.as_float32(exponents), descales):
                    continue
                descales = exponents
            return Stored(self.data.view(torch.uint8), descales, layout)
        return None

    def _descales_for(self, smaller: Blocks) -> Tensor:
        descales, counts = self.descales, smaller.grid(*self.data.shape[-2:])
        for dim in (-2, -1) if smaller != self.blocks else ():
            inner, outer = _sides(smaller)[dim], _sides(self.blocks)[dim]
            starts = torch.arange(counts[dim], device=descales.device) * (inner or 0)
            descales = descales.index_select(dim, starts // (outer or self.data.shape[dim]))
        return descales


def _require_fp8(key: str, weight: Tensor, scale: Tensor) -> None:
    """Otherwise it raises, with the name of the format that these dtypes stand for."""
    if weight.dtype in FP8_FORMATS:
        return
    if scale.dtype in _EXPONENTS:
        name = "packed FP4 (MXFP4)"
    elif scale.dtype in FP8_FORMATS:
        name = "packed FP4 (NVFP4) in neither ModelOpt's nor compressed-tensors' form"
    elif weight.dtype == torch.int8:
        name = "INT8"
    else:
        name = "packed FP4" if weight.is_floating_point() else "packed INT4 or FP4"
    raise StateError(f"{key} is {name}, not FP8")


def name_of(blocks: Blocks) -> str:
    names = {TENSOR: "tensor", ROW: "row", COLUMN: "column"}
    return names.get(blocks) or "x".join(str(side or "all") for side in _sides(blocks))


def _sides(blocks: Blocks) -> tuple[int | None, int | None]:
    return blocks.height, blocks.width


def _clipped(blocks: Blocks, shape: Sequence[int]) -> Blocks:
    """The same blocks, with None for a side that spans the whole matrix."""
    pairs = zip(_sides(blocks), shape[-2:], strict=True)
    height, width = (side if side and side < size else None for side, size in pairs)
    return Blocks(height, width)


def _fits(blocks: Blocks, weight: Tensor, scale: Tensor) -> bool:
    if blocks == TENSOR and scale.numel() == 1:  # which a whole stack may share
        return True
    grid = blocks.grid_of(weight.shape)
    if scale.dim() == weight.dim():
        return scale.shape == grid
    return [n for n in scale.shape if n != 1] == [n for n in grid if n != 1]


def _layout(granularity: str, dtype: torch.dtype) -> Layout:
    layout = Layout(FP8_FORMATS[dtype], granularity, "exact")
    recipe = Recipe.named(schemes.recipe_of(layout))
    assert recipe.output and recipe.output.second
    return replace(layout, rounding=Layout.of(recipe.output.second, recipe, "ocp").rounding)
