"""A checkpoint's NVFP4 weight, whose bytes and block scales a stored weight takes as they are."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fp8_compile.checkpoints.schemes import NVFP4
from fp8_compile.errors import StateError
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.stored import Stored, part_shapes


@dataclass(frozen=True, eq=False)
class Packed:
    """It has the methods of `Scaled`."""

    held: Stored
    blocks: ClassVar[Blocks] = Blocks.of(NVFP4)

    @staticmethod
    def of(key: str, weight: Tensor, scale: Tensor, outer: Tensor) -> "Packed":
        """`outer` multiplies the block scales."""
        *stack, rows, pairs = weight.shape
        shapes = part_shapes((*stack, rows, 2 * pairs), NVFP4)
        if weight.dtype != torch.uint8 or scale.dtype != torch.float8_e4m3fn:
            raise StateError(f"{key} is {weight.dtype} with {scale.dtype} scales, not NVFP4")
        if [weight.shape, scale.shape] != shapes[:2] or outer.numel() not in (1, *stack[:1]):
            raise StateError(
                f"{key} is {tuple(weight.shape)} pairs with {tuple(scale.shape)} and "
                f"{tuple(outer.shape)} scales, not NVFP4's one for each 16 and one for each matrix"
            )
        inner = scale.view(torch.int8)
        if not ((outer.isfinite() & (outer >= 0)).all() and ((inner >= 0) & (inner < 0x7F)).all()):
            raise StateError(f"the scales of {key} are NaN, infinite or negative")
        outer = outer.reshape(-1, *[1] * (weight.dim() - 1)).expand(shapes[2])
        return Packed(Stored(weight, inner, NVFP4, outer, 2 * pairs))

    def stored(self) -> Stored:
        return self.held

    def values(self) -> Tensor:
        return self.held.map(lambda part: part.to(self.held.data.device)).values()
