"""The granularities: which elements share a scale, and how those scales are kept."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ScaleLevel:
    """A block of `across` rows by `along` elements of the contraction shares one scale.

    None is the whole extent. A block is 32, 64 or 128 long, and 1 or as many high. A stored weight
    of taller blocks also needs the granularity that is as long and one row high.
    """

    across: int | None
    along: int | None
    is_e8m0: bool = False  # a scale is one exponent byte, rather than a float32
    has_rows_adjacent: bool = False  # in memory, a scale is followed by the next row's

    @property
    def dtype(self) -> torch.dtype:
        # E8M0 is held as uint8, which every version of Inductor and Triton can store.
        return torch.uint8 if self.is_e8m0 else torch.float32


# Each has its levels of scales, finest first. An element's descale is the product over them.
GRANULARITIES: dict[str, tuple[ScaleLevel, ...]] = {
    "tensor": (ScaleLevel(None, None),),
    "row": (ScaleLevel(1, None),),
    "1x128": (ScaleLevel(1, 128, has_rows_adjacent=True),),  # as cuBLAS wants them
    "128x128": (ScaleLevel(128, 128),),
    "mx": (ScaleLevel(1, 32, is_e8m0=True),),
}
