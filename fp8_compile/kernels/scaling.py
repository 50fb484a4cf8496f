"""The arithmetic of scales, as the Triton functions that our kernels call.

`numerics/reference.py` defines it. Inductor copies what a kernel calls into the output code. Only
generated source imports this, so the package needs no Triton.
"""

import triton
import triton.language as tl

from fp8_compile.kernels.formulas import conversion_ptx
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS

MIN_AMAX = tl.constexpr(reference.MIN_AMAX)
E4M3_PTX = tl.constexpr(conversion_ptx(FORMATS["e4m3fn"]))
E5M2_PTX = tl.constexpr(conversion_ptx(FORMATS["e5m2"]))


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    # As integers, magnitudes keep their order and NaN is the largest.
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def exact_scale(amax: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    scale = tl.div_rn(tl.full(amax.shape, MAX, tl.float32), amax)
    return tl.where(amax <= MIN_AMAX, MAX / MIN_AMAX, scale)


@triton.jit
def exact_descale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    descale = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    return tl.where(amax < float("inf"), descale, float("nan"))


@triton.jit
def log2_ratio(amax: tl.tensor, MAX: tl.constexpr, ROUNDS_UP: tl.constexpr) -> tl.tensor:
    # ceil(log2(amax / MAX)); or floor(log2(amax)) - floor(log2(MAX)). Integers spare a division,
    # which is slow and takes many registers.
    bits, limit = magnitude_bits(amax), magnitude_bits(tl.full(amax.shape, MAX, tl.float32))
    exponent = (bits >> 23) - (limit >> 23)
    if ROUNDS_UP:
        exponent += ((bits & 0x7FFFFF) > (limit & 0x7FFFFF)).to(tl.int32)
    return exponent


@triton.jit
def power_of_two_scale(amax: tl.tensor, MAX: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    # The largest power of 2**STEP that keeps the amax within MAX.
    exponent = -log2_ratio(tl.where(amax <= MIN_AMAX, MIN_AMAX, amax), MAX, True) & -STEP
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def power_of_two_descale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    descale = (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return tl.where(amax < float("inf"), descale, float("nan"))


@triton.jit
def e8m0_descale(amax: tl.tensor, MAX: tl.constexpr, ROUNDS_UP: tl.constexpr) -> tl.tensor:
    exponent = tl.maximum(log2_ratio(amax, MAX, ROUNDS_UP) + 127, 0)
    return tl.where(magnitude_bits(amax) >= 0x7F800000, 255, exponent)


@triton.jit
def e8m0_inverse(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(254 - exponent, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def e8m0_value(byte: tl.tensor) -> tl.tensor:
    exponent = byte.to(tl.int32)
    bits = tl.where(exponent == 255, 0x7FC00000, exponent << 23)
    return tl.where(exponent == 0, 0x00400000, bits).to(tl.float32, bitcast=True)


@triton.jit
def with_margin(amax: tl.tensor, MARGIN: tl.constexpr) -> tl.tensor:
    if MARGIN > 0:
        amax = tl.maximum(amax, MIN_AMAX) * (1 << MARGIN)
    return amax


@triton.jit
def earlier_unless_far(
    current: tl.tensor, earlier: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    is_far = (current > 0.0) & (current < earlier * LEAST) | (current > earlier * MOST)
    return tl.where(is_far, current, earlier)


@triton.jit
def is_wrong_guess(
    guess: tl.tensor, guessed_scale: tl.tensor, amax: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    is_right = (guessed_scale == scale) & (guess < float("inf")) & (amax < float("inf"))
    return tl.where(is_right, 0, 1)


@triton.jit
def in_blocks(x: tl.tensor, LENGTH: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    # Cuts AXIS into blocks, whose elements lie along a new axis after it.
    if AXIS == 0:
        blocks = tl.reshape(x, (x.shape[0] // LENGTH, LENGTH, x.shape[1]))
    else:
        blocks = tl.reshape(x, (x.shape[0], x.shape[1] // LENGTH, LENGTH))
    return blocks


@triton.jit
def block_amaxes(blocks: tl.tensor, AXIS: tl.constexpr, IS_SQUARE: tl.constexpr) -> tl.tensor:
    # A square block is the whole tile.
    bits = tl.max(magnitude_bits(blocks), axis=AXIS + 1)
    if IS_SQUARE:
        bits = tl.max(bits, axis=1 - AXIS, keep_dims=True)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def swizzled_slot(row: tl.tensor, block: tl.tensor, blocks_in_a_row: tl.tensor) -> tl.tensor:
    # cuBLAS keeps scales in tiles of 128 rows by 4 blocks, with rows r, r + 32, ... together.
    tile = row // 128 * (blocks_in_a_row // 4) + block // 4
    return tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


@triton.jit
def to_fp8(x: tl.tensor, data: tl.tensor) -> tl.tensor:
    # In the format that `data` points to. It saturates, rounds to nearest even and keeps a NaN.
    PTX: tl.constexpr = E5M2_PTX if data.dtype.element_ty.is_fp8e5() else E4M3_PTX
    # Flat, or Triton would convert a broadcast value before it is spread, and find fewer than four.
    flat = tl.reshape(x, (x.shape[0] * x.shape[1],))
    converted = tl.inline_asm_elementwise(
        PTX, "=r,r,r,r,r", [flat], data.dtype.element_ty, is_pure=True, pack=4
    )
    return tl.reshape(converted, x.shape)


@triton.jit
def clamp_to_fp8(x: tl.tensor, data: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    # AMD's conversion does not saturate. Not minimum and maximum, which would lose a NaN.
    return tl.where(x > MAX, MAX, tl.where(x < -MAX, -MAX, x)).to(data.dtype.element_ty)


@triton.jit
def converted_already(x: tl.tensor) -> tl.tensor:
    # Gives x. Triton 3.6 would move a later transpose up to 16 bits, and convert twice. It moves
    # none past a reduction.
    alone = tl.reshape(x.to(tl.uint8, bitcast=True), (x.shape[0], x.shape[1], 1))
    return tl.max(alone, axis=2).to(tl.uint8).to(x.dtype, bitcast=True)
