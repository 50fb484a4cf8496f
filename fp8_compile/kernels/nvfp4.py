"""NVFP4's arithmetic as Triton functions. `numerics/nvfp4.py` defines and explains it.

Only generated source imports this. AXIS is the tile's axis that runs along the contraction.
"""

import triton
import triton.language as tl

from fp8_compile.kernels.scaling import MIN_AMAX, in_blocks, magnitude_bits
from fp8_compile.numerics import nvfp4

SIGNS = tl.constexpr(nvfp4.SIGNS)
FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, nvfp4.MIXERS)


@triton.jit
def outer_descale(amax: tl.tensor) -> tl.tensor:
    outer = tl.div_rn(tl.maximum(amax, MIN_AMAX), tl.full(amax.shape, 448.0 * 6.0, tl.float32))
    return tl.where(amax < float("inf"), outer, float("nan"))


@triton.jit
def pooled_amaxes(amax: tl.tensor, HEIGHT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    # Each block gets the largest amax of the HEIGHT rows that it is among.
    rows = in_blocks(magnitude_bits(amax), HEIGHT, 1 - AXIS)
    largest = tl.broadcast_to(tl.max(rows, axis=2 - AXIS, keep_dims=True), rows.shape)
    return tl.reshape(largest, amax.shape).to(tl.float32, bitcast=True)


@triton.jit
def inner_descale(amax: tl.tensor, outer: tl.tensor) -> tl.tensor:
    # As an e4m3 byte. It is never subnormal, so rounding the float32's mantissa is all it takes.
    sixth = tl.div_rn(amax, tl.full(amax.shape, 6.0, tl.float32))
    inner = tl.div_rn(sixth, tl.broadcast_to(outer[:, None], amax.shape))
    bits = tl.minimum(tl.where(inner > 0.015625, inner, 0.015625), 448.0).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)


@triton.jit
def two_level_scale(inner: tl.tensor, outer: tl.tensor) -> tl.tensor:
    inverse = tl.div_rn(tl.full(outer.shape, 1.0, tl.float32), outer)
    value = ((inner + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    return tl.div_rn(tl.broadcast_to(inverse[:, None], inner.shape), value)


@triton.jit
def butterfly(x: tl.tensor, STRIDE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    # Values that lie STRIDE apart become their sum and their difference.
    if AXIS == 0:
        pairs = tl.reshape(x, (x.shape[0] // (2 * STRIDE), 2, STRIDE * x.shape[1]))
    else:
        pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * STRIDE), 2, STRIDE))
    # An integer sum hands each value its partner's bits, within a thread or by one shuffle.
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (tl.sum(bits, axis=1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    sign = (1.0 - 2.0 * tl.arange(0, 2))[None, :, None]
    return tl.reshape(partner + sign * pairs, x.shape)


@triton.jit
def hadamard(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    signs = 0.25 - 0.5 * (SIGNS >> tl.arange(0, x.shape[AXIS]) % 16 & 1)
    x = x * tl.expand_dims(signs, 1 - AXIS)
    return butterfly(butterfly(butterfly(butterfly(x, 1, AXIS), 2, AXIS), 4, AXIS), 8, AXIS)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * FIRST_MIXER
    return (x ^ x >> 15) * SECOND_MIXER


@triton.jit
def noise(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    by_row = mix(row.to(tl.uint32) + seed.to(tl.uint32, bitcast=True))
    return (mix(by_row[:, None] + column.to(tl.uint32)[None, :]) >> 10).to(tl.int32)


@triton.jit
def to_e2m1(x: tl.tensor) -> tl.tensor:
    # The code that is nearest, or on a tie even. Adding a number whose last place is e2m1's step
    # there rounds, and counts the steps.
    magnitude = tl.minimum(tl.abs(x), 6.0)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 127)
    offset = ((149 << 23) + (exponent - 127) * 0x800002).to(tl.float32, bitcast=True)
    code = (magnitude + offset).to(tl.int32, bitcast=True) & 7
    return code | (x.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def to_e2m1_stochastically(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(x), 6.0)
    is_small = magnitude < 1.0  # e2m1's steps there are those from 1 to 2
    bits = tl.where(is_small, magnitude + 1.0, magnitude).to(tl.int32, bitcast=True) + noise
    code = (bits >> 22) - tl.where(is_small, 254, 252)
    return code | (x.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def pack_pairs(codes: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    # The first of each two goes in the low four bits.
    shifts = tl.expand_dims(tl.expand_dims(4 * tl.arange(0, 2), 0), 2 - 2 * AXIS)
    return tl.sum(in_blocks(codes, 2, AXIS) << shifts, axis=AXIS + 1).to(tl.uint8)
