"""Floating-point arithmetic: on float32 and float64, on pairs, and on two halves in a register."""

import functools

import numpy as np

from tests.support.sass import floats
from tests.support.sass.errors import NotModelled
from tests.support.sass.instructions.logic import CONNECTIVES, RELATIONS, write_comparison
from tests.support.sass.instructions.table import instruction
from tests.support.sass.parsing import Immediate

_RELATION = "<relation:(?:LT|LE|GT|GE|EQ|NE)U?|NAN|NUM>"
_ROUNDING = "[rounding:RZ|RM|RP]"


def _read(machine, operands, ftz):
    values = [machine.float32(x) for x in operands]
    return [floats.flush(x) for x in values] if ftz else values


def _write(machine, result, values, ftz, rounding=None, saturates=None):
    values = floats.round_to(values, np.float32, rounding)
    if saturates:
        values = np.where(values > 0, np.minimum(values, 1), np.float32(0))
    machine.write_float32(result, floats.flush(values) if ftz else values)


@instruction(f"U?FADD[ftz:FTZ]{_ROUNDING}[saturates:SAT]")
def add(machine, result, a, b, *, ftz, rounding, saturates):
    a, b = _read(machine, (a, b), ftz)
    total = floats.fused_multiply_add(a, np.float32(1), b) if rounding else a + b
    _write(machine, result, total, ftz, rounding, saturates)


@instruction(f"U?FMUL[ftz:FTZ][factor:M2|M4|M8|D2|D4|D8]{_ROUNDING}[saturates:SAT]")
def multiply(machine, result, a, b, *, ftz, factor, rounding, saturates):
    a, b = _read(machine, (a, b), ftz)
    if factor or rounding:
        power = 1 if not factor else int(factor[1]) if factor[0] == "M" else 1 / int(factor[1])
        a = a.astype(np.float64) * power
    _write(machine, result, a * b, ftz, rounding, saturates)


@instruction(f"U?FFMA[ftz:FTZ]{_ROUNDING}[saturates:SAT]")
def multiply_add(machine, result, a, b, c, *, ftz, rounding, saturates):
    total = floats.fused_multiply_add(*_read(machine, (a, b, c), ftz))
    _write(machine, result, total, ftz, rounding, saturates)


def _extreme(machine, values, wants_minimum, keeps_nan):
    """Minus zero is less than zero. A NaN is passed over unless `keeps_nan`."""

    def least(a, b):
        tied = (a.view(np.uint32) | b.view(np.uint32)).view(np.float32)
        return np.where(a == b, tied, (np.minimum if keeps_nan else np.fmin)(a, b))

    sign = np.where(machine.truth(wants_minimum), np.float32(1), np.float32(-1))
    return sign * functools.reduce(least, (sign * x for x in values))


@instruction("U?FMNMX3?[ftz:FTZ][keeps_nan:NAN]")
def minimum_or_maximum(machine, result, *operands, ftz, keeps_nan):
    values = _read(machine, operands[:-1], ftz)
    machine.write_float32(result, _extreme(machine, values, operands[-1], keeps_nan))


@instruction("U?FSEL")
def select(machine, result, a, b, condition):
    chosen = np.where(machine.truth(condition), machine.float32(a), machine.float32(b))
    machine.write(result, chosen.view(np.uint32))


def _holds(relation, a, b):
    """A relation that ends in U also holds if either side is NaN; no other does."""
    is_unordered = np.isnan(a) | np.isnan(b)
    if relation in ("NAN", "NUM"):
        return is_unordered == (relation == "NAN")
    return np.where(is_unordered, relation.endswith("U"), RELATIONS[relation[:2]](a, b))


@instruction(f"U?FSETP{_RELATION}[ftz:FTZ]<connective:AND|OR|XOR>")
def compare(machine, result, opposite, a, b, other, *, relation, ftz, connective):
    holds = _holds(relation, *_read(machine, (a, b), ftz))
    write_comparison(machine, result, opposite, holds, connective, other)


@instruction(f"U?FSET.BF{_RELATION}[ftz:FTZ]<connective:AND|OR|XOR>")
def compare_to_float(machine, result, a, b, other, *, relation, ftz, connective):
    holds = _holds(relation, *_read(machine, (a, b), ftz))
    holds = CONNECTIVES[connective](holds, machine.truth(other))
    machine.write_float32(result, holds.astype(np.float32))


@instruction("FCHK")
def needs_careful_division(machine, result, a, b):
    """The hardware's bounds are not published. These are safe, as the careful path always is."""
    a, b = (np.abs(machine.float32(x)) for x in (a, b))
    machine.write_truth(result, ~((np.minimum(a, b) > 2.0**-60) & (np.maximum(a, b) < 2.0**60)))


_FUNCTIONS = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "EX2": np.exp2,
    "LG2": np.log2,
    "TANH": np.tanh,
}


@instruction(f"MUFU<name:{'|'.join(_FUNCTIONS)}>")
def special_function(machine, result, a, *, name):
    """Correctly rounded, where the hardware may be off in the last bit or two."""
    [a] = _read(machine, [a], ftz=name != "TANH")
    _write(machine, result, _FUNCTIONS[name](a.astype(np.float64)), ftz=name != "TANH")


_ARITHMETIC = {"ADD": np.add, "MUL": np.multiply, "FMA": floats.fused_multiply_add}


@instruction(f"F(?P<name>ADD|MUL|FMA)2[ftz:FTZ]{_ROUNDING}")
def arithmetic_on_pairs(machine, result, *operands, name, ftz, rounding):
    if rounding and name != "FMA":
        raise NotModelled("a directed rounding of pairs")
    flush = floats.flush if ftz else lambda x: x
    values = _ARITHMETIC[name](*(flush(machine.float32_pair(x)) for x in operands))
    for word, row in enumerate(flush(floats.round_to(values, np.float32, rounding))):
        machine.write_float32(result, row, word)


def _read_halves(machine, operands, is_bfloat):
    """An immediate is listed as two operands, the high half first."""
    operands, values = iter(operands), []
    for operand in operands:
        if isinstance(operand, Immediate):
            values.append(np.stack([machine.float32(next(operands)), machine.float32(operand)]))
        else:
            values.append(machine.halves(operand, is_bfloat))
    return values


def _write_halves(machine, result, values, is_bfloat):
    low, high = floats.to_half(values, is_bfloat)
    machine.write(result, high << 16 | low)


# MMA only says which pipeline runs it.
@instruction("H(?P<name>ADD|MUL|FMA)2(?:.MMA)?[is_bfloat:BF16_V2]")
def arithmetic_on_halves(machine, result, *operands, name, is_bfloat):
    values = [x.astype(np.float64) for x in _read_halves(machine, operands, is_bfloat)]
    _write_halves(machine, result, _ARITHMETIC[name](*values), is_bfloat)


@instruction("V?HMNMX2?[is_bfloat:BF16_V2][keeps_nan:NAN]")
def minimum_or_maximum_of_halves(machine, result, *operands, is_bfloat, keeps_nan):
    values = _read_halves(machine, operands[:-1], is_bfloat)
    _write_halves(machine, result, _extreme(machine, values, operands[-1], keeps_nan), is_bfloat)


@instruction(f"HSETP2[is_bfloat:BF16_V2]{_RELATION}<connective:AND|OR|XOR>")
def compare_halves(machine, low, high, *operands, is_bfloat, relation, connective):
    holds = _holds(relation, *_read_halves(machine, operands[:-1], is_bfloat))
    holds = CONNECTIVES[connective](holds, machine.truth(operands[-1]))
    machine.write_truth(low, holds[0])
    machine.write_truth(high, holds[1])


@instruction("HADD2.F32")
def add_halves_to_float32(machine, result, *operands):
    a, b = _read_halves(machine, operands, is_bfloat=False)
    machine.write_float32(result, a[0] + b[0])


@instruction("FHADD<format:BF16|F16>")
def add_half_to_float32(machine, result, a, b, *, format):
    machine.write_float32(result, machine.halves(a, format == "BF16")[0] + machine.float32(b))


@instruction("FHFMA<format:BF16|F16>")
def multiply_halves_and_add_float32(machine, result, a, b, c, *, format):
    a, b = (machine.halves(x, format == "BF16")[0] for x in (a, b))
    _write(machine, result, floats.fused_multiply_add(a, b, machine.float32(c)), ftz=False)


@instruction("D(?P<name>ADD|MUL|FMA)")
def arithmetic_on_float64(machine, result, *operands, name):
    function = floats.fused_multiply_add64 if name == "FMA" else _ARITHMETIC[name]
    machine.write64(result, function(*map(machine.float64, operands)).view(np.uint64))


@instruction("DMUL.RP")
def multiply_float64_upwards(machine, result, a, b):
    """A division uses it for a subnormal quotient, with a power of two, so the product is exact."""
    product = machine.float64(a).astype(np.longdouble) * machine.float64(b)
    machine.write64(result, floats.round_to(product, np.float64, "RP").view(np.uint64))


@instruction(f"DSETP{_RELATION}<connective:AND|OR|XOR>")
def compare_float64(machine, result, opposite, a, b, other, *, relation, connective):
    holds = _holds(relation, machine.float64(a), machine.float64(b))
    write_comparison(machine, result, opposite, holds, connective, other)


@instruction("DSETP<name:MIN|MAX>.AND")
def choose_float64(machine, takes_first, are_both_nan, a, b, other, *, name):
    """The selections that follow make a minimum or a maximum of it, which passes over a NaN."""
    a, b, other = machine.float64(a), machine.float64(b), machine.truth(other)
    wins = (a < b if name == "MIN" else a > b) | (np.isnan(b) & ~np.isnan(a))
    machine.write_truth(takes_first, wins & other)
    machine.write_truth(are_both_nan, np.isnan(a) & np.isnan(b) & other)


@instruction("MUFU.RCP64H")
def estimate_reciprocal(machine, result, a):
    """From the upper word of a float64 to that of its reciprocal."""
    if isinstance(a, Immediate):
        value = machine.float64(a)
    else:
        value = (machine.bits(a).astype(np.uint64) << 32).view(np.float64)
    machine.write(result, (1 / value).view(np.uint64) >> 32)
