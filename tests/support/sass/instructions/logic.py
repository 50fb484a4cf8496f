"""Moves, selections, comparisons of integers, and work on bits and predicates."""

import numpy as np

from tests.support.sass.errors import NotModelled
from tests.support.sass.instructions.integer import typed
from tests.support.sass.instructions.table import instruction
from tests.support.sass.machine import join
from tests.support.sass.parsing import Modified, Predicate, Register

RELATIONS = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
CONNECTIVES = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}


@instruction("U?MOV[wide:64]")
def move(machine, result, a, *, wide):
    for word, bits in enumerate([machine.bits(a, word) for word in range(2 if wide else 1)]):
        machine.write(result, bits, word)


@instruction("CS2R[narrow:32]")
def clear(machine, result, source, *, narrow):
    if source != Register(None):
        raise NotModelled(f"the special register {source}")
    move(machine, result, source, wide=not narrow)


@instruction("U?SEL[wide:64]")
def select(machine, result, a, b, condition, *, wide):
    read, write = (machine.bits64, machine.write64) if wide else (machine.bits, machine.write)
    write(result, np.where(machine.truth(condition), read(a), read(b)))


def write_comparison(machine, result, opposite, holds, connective, other):
    other = machine.truth(other)
    machine.write_truth(result, CONNECTIVES[connective](holds, other))
    machine.write_truth(opposite, CONNECTIVES[connective](~holds, other))


@instruction(
    "U?ISETP<relation:LT|LE|GT|GE|EQ|NE>[type:U32|S64|U64]<connective:AND|OR|XOR>[extended:EX]"
)
def compare(machine, result, opposite, a, b, other, *lower, relation, type, connective, extended):
    """With EX these are upper words, and `lower` is how the lower words compared."""
    assert len(lower) == bool(extended)
    a, b = typed(machine, a, type), typed(machine, b, type)
    holds = RELATIONS[relation](a, b)
    if extended:
        holds = np.where(a == b, machine.truth(*lower), holds)
    write_comparison(machine, result, opposite, holds, connective, other)


def _truth_table(table, a, b, c):
    """Bit `4a + 2b + c` of `table`, for each bit of the operands."""
    zeros = np.zeros_like(a)
    of_c = [zeros, ~c, c, ~zeros]
    outcomes = [of_c[table >> shift & 3] for shift in (0, 2, 4, 6)]

    def choose(condition, if_clear, if_set):
        return if_set if if_clear is if_set else if_clear ^ (condition & (if_clear ^ if_set))

    return choose(a, choose(b, *outcomes[:2]), choose(b, *outcomes[2:]))


@instruction("U?LOP3.LUT")
def bitwise(machine, *operands):
    is_nonzero = operands[0] if isinstance(operands[0], Predicate) else None
    result, a, b, c, table, other = operands[bool(is_nonzero) :]
    bits = _truth_table(table.value, *map(machine.bits, (a, b, c)))
    machine.write(result, bits)
    if is_nonzero:
        machine.write_truth(is_nonzero, (bits != 0) | machine.truth(other))


@instruction("U?PLOP3.LUT")
def logical(machine, first, second, a, b, c, first_table, second_table):
    values = [machine.truth(x) for x in (a, b, c)]
    machine.write_truth(first, _truth_table(first_table.value, *values))
    machine.write_truth(second, _truth_table(second_table.value, *values))


@instruction("U?SHF<direction:L|R>[wraps:W]<type:U32|S32|U64|S64>[high:HI]")
def funnel_shift(machine, result, low, count, upper, *, direction, wraps, type, high):
    width, count = int(type[1:]), machine.bits(count)
    count = count & width - 1 if wraps else np.minimum(count, width)
    value = join(machine.bits(low), machine.bits(upper))
    value = value.view(np.int64) if type[0] == "S" else value
    value = value << count if direction == "L" else value >> count
    machine.write(result, value >> 32 if high else value)


@instruction("U?SGXT[type:U32]")
def extend_low_bits(machine, result, a, count, *, type):
    unused = 32 - np.minimum(machine.bits(count), 32)
    value = typed(machine, a, type)
    machine.write(result, value << unused.view(value.dtype) >> unused.view(value.dtype))


@instruction("U?PRMT")
def permute_bytes(machine, result, low, selectors, high):
    """Each four bits choose one of eight bytes; the highest asks for that byte's sign instead."""
    source, selectors = join(machine.bits(low), machine.bits(high)), machine.bits(selectors)
    if (selectors == selectors[0]).all():  # as it nearly always is, and this is much quicker
        selectors = selectors[:1]
    bits = np.zeros(machine.size, np.uint32)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (source >> (selector & 7) * 8).astype(np.uint32) & 0xFF
        if (selector & 8).any():
            byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
        bits |= byte << 8 * place
    machine.write(result, bits)


@instruction("U?FLO.U32")
def find_leading_one(machine, result, a):
    machine.write(result, np.frexp(machine.integer(a).astype(np.float64))[1] - 1)


@instruction("U?POPC")
def count_ones(machine, result, a):
    bytes_ = np.ascontiguousarray(machine.integer(a)).view(np.uint8)
    machine.write(result, np.unpackbits(bytes_).reshape(-1, 32).sum(1))


def _chosen_predicates(mask):
    assert mask.value < 2**7
    return [Predicate(index) for index in range(7) if mask.value >> index & 1]


@instruction("P2R[byte:B1|B2|B3]")
def pack_predicates(machine, result, predicates, rest, mask, *, byte):
    assert predicates == "PR"
    shift = 8 * int(byte[1]) if byte else 0
    bits = machine.bits(rest) & ~np.uint32(mask.value << shift)
    for predicate in _chosen_predicates(mask):
        bits = bits | machine.truth(predicate).astype(np.uint32) << predicate.index + shift
    machine.write(result, bits)


@instruction("R2P")
def unpack_predicates(machine, predicates, a, mask):
    assert predicates == "PR"
    match a:
        case Modified(register, "", False, "B1" | "B2" | "B3" as byte):
            bits = machine.bits(register) >> 8 * int(byte[1])
        case _:
            bits = machine.bits(a)
    for predicate in _chosen_predicates(mask):
        machine.write_truth(predicate, bits >> predicate.index & 1 != 0)
