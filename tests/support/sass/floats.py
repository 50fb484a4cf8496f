"""Floating-point formats and roundings, on arrays. It shares no code with the oracle."""

import functools

import numpy as np
import torch

FP8 = {"E4M3": torch.float8_e4m3fn, "E5M2": torch.float8_e5m2}
_SMALLEST_NORMAL = np.float32(2.0**-126)


def flush(x):
    """Subnormal float32 values become zeros of the same sign."""
    return np.where(np.abs(x) < _SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


def fused_multiply_add(a, b, c):
    """In float64, rounded to odd, so that rounding it again is like rounding the exact value."""
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)  # exact
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)  # Knuth's two-sum
    is_inexact = np.abs(error) > 0
    if not is_inexact.any():
        return total
    overshot = is_inexact & ((error < 0) != (total < 0))
    return ((total.view(np.int64) - overshot) | is_inexact).view(np.float64)


def fused_multiply_add64(a, b, c):
    """Exact where the terms cancel, which is what a division needs. Elsewhere within a last bit."""
    (a_high, a_low), (b_high, b_low) = _halved(a), _halved(b)
    total = (a_high * b_high + c) + (a_high * b_low + a_low * b_high) + a_low * b_low
    return np.where(np.isfinite(a) & np.isfinite(b), total.astype(np.float64), a * b + c)


def _halved(x):
    high = (x.view(np.uint64) >> 27 << 27).view(np.float64)
    return high.astype(np.longdouble), (x - high).astype(np.longdouble)


def round_to(x, dtype, mode=None):
    """To the nearest, or with `mode` towards zero (RZ), minus (RM) or plus (RP) infinity."""
    nearest = x.astype(dtype)
    if mode is None:
        return nearest
    is_past, towards = {
        "RZ": (np.abs(nearest) > np.abs(x), 0),
        "RM": (nearest > x, -np.inf),
        "RP": (nearest < x, np.inf),
    }[mode]
    return np.where(is_past, np.nextafter(nearest, dtype(towards)), nearest)


def from_half(bits, is_bfloat):
    """The low 16 bits of each word, as float32."""
    if is_bfloat:
        return (bits << 16).view(np.float32)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def to_half(x, is_bfloat, mode=None):
    """float32 or float64 values as 16 bits in the low half of a word."""
    if not is_bfloat:
        bits = round_to(x, np.float16, mode).view(np.uint16).astype(np.uint32)
    else:
        if x.dtype == np.float32:
            bits = x.view(np.uint32)
        else:
            truncated = round_to(x, np.float32, "RZ")
            bits = truncated.view(np.uint32) | (truncated != x)
        bits = {None: bits + 0x7FFF + (bits >> 16 & 1), "RZ": bits}[mode] >> 16
    return np.where(np.isnan(x), np.uint32(0x7FFF), bits)


def to_fp8(x, format):
    """float32 values as bytes: to the nearest, saturating, and keeping NaN."""
    bits = x.view(np.uint32)
    return _tables(format)[0][bits >> 16 | (bits & 0xFFFF != 0)]  # rounded to odd


def from_fp8(bits, format):
    """The low byte of each word, as float32."""
    return _tables(format)[1][bits & 0xFF]


@functools.cache
def _tables(format):
    """The byte for each bfloat16 value, and the value of each byte."""
    dtype, largest = FP8[format], torch.finfo(FP8[format]).max
    with torch._C._DisableTorchDispatch():
        values = torch.from_numpy(from_half(np.arange(2**16, dtype=np.uint32), is_bfloat=True))
        encoded = values.clamp(-largest, largest).to(dtype).view(torch.uint8)
        encoded[values.isnan()] = 0x7F
        decoded = torch.arange(256, dtype=torch.uint8).view(dtype).float()
        return encoded.numpy().astype(np.uint32), decoded.numpy()
