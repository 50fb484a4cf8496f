"""Conversions. Of two values that are packed, the first operand goes to the higher bits."""

import numpy as np

from tests.support.sass import floats
from tests.support.sass.instructions.integer import TYPES, typed
from tests.support.sass.instructions.table import instruction
from tests.support.sass.parsing import Modified

_TO_WHOLE = {None: np.rint, "TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}


def _write_fp8_pair(machine, result, low, high, merged, format):
    """The low half of `merged`, often an earlier pair, becomes the high half of the result."""
    pair = floats.to_fp8(high, format) << 8 | floats.to_fp8(low, format)
    machine.write(result, machine.bits(merged) << 16 | pair)


@instruction("F2FP.SATFINITE<format:E4M3|E5M2>.F32.PACK_AB_MERGE_C")
def float32_to_fp8(machine, result, high, low, merged, *, format):
    _write_fp8_pair(machine, result, machine.float32(low), machine.float32(high), merged, format)


@instruction("F2FP.SATFINITE<format:E4M3|E5M2><source:F16|BF16>.UNPACK_B_MERGE_C")
def halves_to_fp8(machine, result, pair, merged, *, format, source):
    _write_fp8_pair(machine, result, *machine.halves(pair, source == "BF16"), merged, format)


@instruction("F2FP<target:F16|BF16><format:E4M3|E5M2>.UNPACK_B")
def fp8_to_halves(machine, result, pair, *, target, format):
    match pair:
        case Modified(register, "", False, "H1"):
            bits = machine.bits(register) >> 16
        case _:
            bits = machine.bits(pair)
    values = np.stack([floats.from_fp8(x, format) for x in (bits, bits >> 8)])
    low, high = floats.to_half(values, target == "BF16")
    machine.write(result, high << 16 | low)


@instruction("U?F2FP<format:F16|BF16>.F32.PACK_AB[rounding:RZ]")
def float32_to_halves(machine, result, high, low, *, format, rounding):
    low, high = (
        floats.to_half(machine.float32(x), format == "BF16", rounding) for x in (low, high)
    )
    machine.write(result, high << 16 | low)


@instruction("U?F2F<format:F16|BF16>.F32[rounding:RZ]")
def float32_to_half(machine, result, a, *, format, rounding):
    machine.write(result, floats.to_half(machine.float32(a), format == "BF16", rounding))


@instruction("F2F.F64.F32")
def float32_to_float64(machine, result, a):
    machine.write64(result, machine.float32(a).astype(np.float64).view(np.uint64))


@instruction("F2F.F32.F64")
def float64_to_float32(machine, result, a):
    machine.write_float32(result, machine.float64(a).astype(np.float32))


@instruction("U?I2FP?(?:.F32)?[type:S8|U8|S16|U16|S32|U32|S64|U64][rounding:RZ|RM|RP]")
def integer_to_float32(machine, result, a, *, type, rounding):
    exact = typed(machine, a, type).astype(np.longdouble)
    machine.write_float32(result, floats.round_to(exact, np.float32, rounding))


@instruction("U?F2I[ftz:FTZ][type:S16|U16|U32|S64|U64][rounding:TRUNC|FLOOR|CEIL](?:.NTZ)?")
def float32_to_integer(machine, result, a, *, ftz, type, rounding):
    """It saturates, and NaN gives zero."""
    values, limits = machine.float32(a), np.iinfo(TYPES[type])
    whole = _TO_WHOLE[rounding](floats.flush(values) if ftz else values).astype(np.longdouble)
    whole = np.clip(np.nan_to_num(whole), limits.min, limits.max).astype(TYPES[type])
    (machine.write64 if limits.bits == 64 else machine.write)(result, whole)


@instruction("U?FRND[ftz:FTZ][rounding:TRUNC|FLOOR|CEIL]")
def round_to_whole(machine, result, a, *, ftz, rounding):
    values = machine.float32(a)
    machine.write_float32(result, _TO_WHOLE[rounding](floats.flush(values) if ftz else values))
