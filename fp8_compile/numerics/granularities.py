"""The granularities: which elements share a scale, and how those scales are kept."""

from dataclasses import dataclass

import torch

# Scales of one byte are held as integers, which every version of Inductor and Triton can store.
E8M0, E4M3 = torch.uint8, torch.int8


@dataclass(frozen=True)
class ScaleLevel:
    """A block of `across` rows by `along` elements of the contraction shares one scale.

    None is the whole extent. A block is 16 to 128 long, and 1 or as many high. A stored weight of
    taller blocks also needs the granularity that is as long and one row high.
    """

    across: int | None
    along: int | None
    dtype: torch.dtype = torch.float32  # or `E8M0` or `E4M3`
    has_rows_adjacent: bool = False  # in memory, a scale is followed by the next row's
    pooled_rows: int = 1  # so many take the scale of their largest, though each keeps a copy

    @property
    def is_e8m0(self) -> bool:
        return self.dtype == E8M0


# Each has its levels of scales, finest first. An element's descale is the product over them.
GRANULARITIES: dict[str, tuple[ScaleLevel, ...]] = {
    "tensor": (ScaleLevel(None, None),),
    "row": (ScaleLevel(1, None),),
    "1x128": (ScaleLevel(1, 128, has_rows_adjacent=True),),  # as cuBLAS wants them
    "128x128": (ScaleLevel(128, 128),),
    "mx": (ScaleLevel(1, 32, E8M0),),
    "1x16": (ScaleLevel(1, 16, E4M3), ScaleLevel(None, None)),
    "16x16": (ScaleLevel(1, 16, E4M3, pooled_rows=16), ScaleLevel(None, None)),
}
# Only a stored weight has it: NVFP4 rows that were cast apart, each with its own outer scale.
OUTER_BY_ROW = "1x16/row"
LEVELS = GRANULARITIES | {OUTER_BY_ROW: (ScaleLevel(1, 16, E4M3), ScaleLevel(1, None))}
