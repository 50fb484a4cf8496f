"""The granularities: which elements share a scale, and how those scales are kept."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScaleScheme:
    """A block of `across` rows by `along` elements of the contraction shares one scale.

    None is the whole extent. A block is 32, 64 or 128 long, and 1 or as many high. A stored weight
    of taller blocks also needs the scheme that is as long and one row high.
    """

    across: int | None
    along: int | None
    is_e8m0: bool = False  # a scale is one exponent byte, rather than a float32
    has_rows_adjacent: bool = False  # in memory, a scale is followed by the next row's


SCALE_SCHEMES = {
    "tensor": ScaleScheme(None, None),
    "row": ScaleScheme(1, None),
    "1x128": ScaleScheme(1, 128, has_rows_adjacent=True),  # as cuBLAS wants them
    "128x128": ScaleScheme(128, 128),
    "mx": ScaleScheme(1, 32, is_e8m0=True),
}
