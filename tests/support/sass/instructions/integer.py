"""Integer arithmetic. A 64-bit sum is two instructions, with the carry in a predicate."""

import functools

import numpy as np

from tests.support.sass.errors import NotModelled
from tests.support.sass.instructions.table import instruction
from tests.support.sass.machine import join
from tests.support.sass.parsing import Modified, Predicate

TYPES = {
    None: np.int32,
    **{f"S{n}": np.dtype(f"int{n}") for n in (8, 16, 32, 64)},
    **{f"U{n}": np.dtype(f"uint{n}") for n in (8, 16, 32, 64)},
}


def typed(machine, operand, type):
    return machine.integer(operand, is_wide=type in ("S64", "U64")).astype(TYPES[type])


def _split(operands):
    """The predicates before the values, which are written; the values; the predicates after."""
    places = [n for n, operand in enumerate(operands) if not isinstance(operand, Predicate)]
    return operands[: places[0]], operands[places[0] : places[-1] + 1], operands[places[-1] + 1 :]


def _addend(machine, operand):
    """With room for carries. `-x` is `~x + 1`, which carries if x is zero."""
    if isinstance(operand, Modified) and operand == Modified(operand.operand, "-"):
        return (~machine.bits(operand.operand)).astype(np.uint64) + 1
    return machine.integer(operand).astype(np.uint64)


def _write_sum(machine, result, total, carries_out, carries_in, extended):
    if bool(carries_in) != bool(extended):
        raise NotModelled("a carry without .X, or .X without one")
    total = sum((machine.truth(carry) for carry in carries_in), total)
    machine.write(result, total)
    for count, carry in enumerate(c for c in carries_out if c.index is not None):
        machine.write_truth(carry, total >> 32 > count)


@instruction("U?IADD3[extended:X]")
@instruction("V?IADD[extended:X]")
def add(machine, result, *operands, extended):
    carries_out, values, carries_in = _split(operands)
    total = functools.reduce(np.add, (_addend(machine, x) for x in values))
    _write_sum(machine, result, total, carries_out, carries_in, extended)


@instruction("(?:IADD|UIADD3).64")
def add_wide(machine, result, *operands):
    carries_out, values, carries_in = _split(operands)
    if carries_in or any(carry.index is not None for carry in carries_out):
        raise NotModelled("a carry of a 64-bit sum")
    machine.write64(result, sum(machine.integer(x, is_wide=True) for x in values))


def _product(machine, a, b, type):
    a, b = (typed(machine, x, type).astype(np.int64) for x in (a, b))
    return (a * b).view(np.uint64)


# MOV, IADD and SHL only say what the multiplication is used for.
@instruction("U?IMAD(?:.MOV|.IADD|.SHL)?(?:.U32)?")
def multiply_add(machine, result, a, b, c):
    machine.write(result, machine.integer(a) * machine.integer(b) + machine.integer(c))


@instruction("U?IMAD.X")
def multiply_add_with_carry(machine, result, a, b, c, carry):
    total = machine.integer(a) * machine.integer(b) + machine.integer(c)
    machine.write(result, total + machine.truth(carry))


@instruction("U?IMUL(?:.U32)?")
def multiply(machine, result, a, b):
    machine.write(result, machine.integer(a) * machine.integer(b))


@instruction("U?IMAD<part:WIDE|HI>[type:U32][extended:X]")
def multiply_add_wide(machine, result, *operands, part, type, extended):
    carries_out, (a, b, c), carries_in = _split(operands)
    assert len(carries_in) == bool(extended)
    product = _product(machine, a, b, type)
    partial = product + machine.integer(c, is_wide=True)
    total = sum((machine.truth(carry) for carry in carries_in), partial)
    if part == "WIDE":
        machine.write64(result, total)
    else:
        machine.write(result, total >> 32)
    for carry in carries_out:
        machine.write_truth(carry, (partial < product) | (total < partial))


@instruction("U?LEA[high:HI][extended:X][signed:SX32]")
def shift_and_add(machine, result, *operands, high, extended, signed):
    """`(a << shift) + b`. With HI, the upper word of that shift, of a value of 64 bits."""
    carries_out, (a, b, *upper, shift), carries_in = _split(operands)
    assert len(upper) == bool(high and not signed)
    if not high:
        shifted = machine.bits(a.operand if isinstance(a, Modified) else a) << shift.value
        if isinstance(a, Modified):
            if a != Modified(a.operand, "-"):
                raise NotModelled(f"{a} in a shift")
            shifted = (~shifted).astype(np.uint64) + 1
    else:
        is_inverted = isinstance(a, Modified) and a == Modified(a.operand, "~")
        low = machine.bits(a.operand if is_inverted else a)
        top = machine.bits(*upper) if upper else (low.view(np.int32) >> 31).view(np.uint32)
        shifted = (join(low, top) << shift.value >> 32).astype(np.uint32)
        shifted = ~shifted if is_inverted else shifted
    _write_sum(machine, result, shifted + _addend(machine, b), carries_out, carries_in, extended)


@instruction("U?IABS")
def absolute(machine, result, a):
    machine.write(result, np.abs(machine.bits(a).view(np.int32)))


def _extreme(machine, values, wants_minimum):
    least, most = (functools.reduce(pick, values) for pick in (np.minimum, np.maximum))
    return np.where(machine.truth(wants_minimum), least, most)


@instruction("U?V?IMNMX3?[type:S32|U32]")
def minimum_or_maximum(machine, result, *operands, type):
    which_won, values, (wants_minimum,) = _split(operands)
    if any(predicate.index is not None for predicate in which_won):
        raise NotModelled("the predicates that a minimum writes")
    values = [typed(machine, x, type) for x in values]
    machine.write(result, _extreme(machine, values, wants_minimum))


@instruction("VIADD.16x2")
def add_halves(machine, result, a, b):
    a, b = machine.bits(a), machine.bits(b)
    machine.write(result, (a + b) & 0xFFFF | ((a >> 16) + (b >> 16)) << 16)


@instruction("VIADDMNMX[type:S32|U32]")
def add_then_minimum_or_maximum(machine, result, a, b, c, wants_minimum, *, type):
    a, b, c = (typed(machine, x, type) for x in (a, b, c))
    machine.write(result, _extreme(machine, [a + b, c], wants_minimum))
