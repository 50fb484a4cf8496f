"""NVFP4 in plain torch: e2m1 values, an e4m3 scale for each 16, and a float32 scale over those.

`kernels/nvfp4.py` has the same in Triton. Every step is exact or rounds as IEEE does, in a fixed
order, so both give the same bytes on any device.
"""

import math

import torch
from torch import Tensor

from fp8_compile._torch.wrapper import is_traced
from fp8_compile.numerics.formats import (
    FORMATS,
    NOISE_BITS,
    encode_numbers,
    pack,
    round_stochastically,
)
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.reference import MIN_AMAX, as_float32, as_float64

BLOCK = 16
SIGNS = 0b1001_0111_0100_0110  # of the Hadamard matrix's rows: drawn once, and part of the recipe
LEAST_INNER, MOST_INNER, MOST_VALUE = 2.0**-6, 448.0, 6.0
MIXERS = 0x21F0AAAD, 0x735A2D97  # a 32-bit hash's multipliers, from Wellons's hash prospector


def _divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Magnitudes in float32, through float64: a GPU's own division is approximate."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    a, b = (as_float64(x if isinstance(x, Tensor) else like.new_full([], x)) for x in (a, b))
    return (a / b).float()


def outer_descales(amaxes: Tensor) -> Tensor:
    """NaN where the amax is not finite, as saturation would hide that from loss scaling."""
    outer = _divide(amaxes.clamp(min=MIN_AMAX), MOST_INNER * MOST_VALUE)
    return torch.where(amaxes < math.inf, outer, math.nan)


def inner_descales(x: Tensor, outer: Tensor, layout: Layout) -> Tensor:
    """The e4m3 bytes for each row's blocks. `outer` is broadcast over them.

    The rows of `x` run along the contraction, and it has whole blocks.
    """
    amaxes, height = x.unflatten(-1, (-1, BLOCK)).abs().amax(-1), layout.scheme.pooled_rows
    if height > 1:
        rows = amaxes.shape[-2]
        padded = torch.nn.functional.pad(amaxes, (0, 0, 0, -rows % height))
        pooled = padded.unflatten(-2, (-1, height)).amax(-2)
        amaxes = pooled[..., torch.arange(rows, device=x.device) // height, :]
    return block_descales(amaxes, outer)


def block_descales(amaxes: Tensor, outer: Tensor) -> Tensor:
    """The e4m3 bytes for blocks with these float32 `amaxes`."""
    inner = _divide(_divide(amaxes, MOST_VALUE), outer)
    inner = torch.where(inner > LEAST_INNER, inner, LEAST_INNER)
    return encode_numbers(inner, FORMATS["e4m3fn"]).view(torch.int8)


def quantize(x: Tensor, inner: Tensor, outer: Tensor, noise: Tensor | None = None) -> Tensor:
    """The packed bytes of float32 `x`: rounded to nearest even, or with `noise` stochastically."""
    scales = _divide(_divide(1.0, outer), as_float32(inner))
    scaled = (x.unflatten(-1, (-1, BLOCK)) * scales[..., None]).flatten(-2)
    scaled = scaled if noise is None else round_stochastically(scaled, noise, FORMATS["e2m1"])
    if not is_traced(x):
        return pack(encode_numbers(scaled, FORMATS["e2m1"]))
    # Inductor would write all the codes as int32, to read every other one.
    low, high = (encode_numbers(scaled[..., first::2], FORMATS["e2m1"]) for first in (0, 1))
    return low | high << 4


def noise(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`NOISE_BITS` random bits for each element, from an int32 `seed` and its place in the source.

    So padding, tiles and the order of work change nothing.
    """
    return _shift(_mix(_mix(rows.int() + seed) + columns.int()), 32 - NOISE_BITS)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 16)) * MIXERS[0]
    return (x ^ _shift(x, 15)) * MIXERS[1]


def _shift(x: Tensor, count: int) -> Tensor:
    return (x >> count) & (2 ** (32 - count) - 1)


def hadamard(x: Tensor, dim: int) -> Tensor:
    """Each 16 values along `dim`, with their `SIGNS`, times the orthonormal Hadamard matrix.

    It spreads an outlier over its block. Done to both operands, it cancels in their product.
    """
    x = x.float().movedim(dim, -1).unflatten(-1, (-1, BLOCK))
    x = x * (0.25 - 0.5 * (SIGNS >> torch.arange(BLOCK, device=x.device) & 1))
    for stride in (1, 2, 4, 8):
        low, high = x.unflatten(-1, (-1, 2, stride)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x.flatten(-2).movedim(-1, dim)
