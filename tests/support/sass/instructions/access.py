"""Loads, stores and atomics."""

import numpy as np

from tests.support.sass.errors import NotModelled
from tests.support.sass.instructions.integer import typed
from tests.support.sass.instructions.table import instruction

_SIZE = "[size:U8|S8|U16|S16|64|128]"
_EVICTION = "(?:.EF|.EL|.LU)?"  # hints to the caches
_ORDERING = "(?:.CONSTANT|.STRONG.GPU|.STRONG.SM)?"  # every access here is seen at once
_NARROW_TYPES = {"U8": np.uint8, "S8": np.int8, "U16": np.uint16, "S16": np.int16}


def _width(size):
    return int(size.lstrip("US")) // 8 if size else 4


def _write_loaded(machine, result, rows, size):
    words = machine.from_active(rows.view(_NARROW_TYPES.get(size, np.uint32)))
    for word, values in enumerate(np.ascontiguousarray(words.T)):
        machine.write(result, values, word)


def _read_stored(machine, source, size):
    words = [machine.of_active(machine.bits(source, n)) for n in range(max(_width(size) // 4, 1))]
    return np.stack(words, 1).view(np.uint8)[:, : _width(size)]


def _global(machine, address):
    return machine.of_active(machine.address(address, is_wide=True))


def _shared(machine, addresses):
    places = machine.block, machine.warp_in_block, addresses & 0xFFFFFFFF
    return [machine.of_active(x) for x in places]


def _local(machine, address):
    return [machine.of_active(x) for x in (machine.thread, machine.address(address) & 0xFFFFFFFF)]


@instruction("(?:U?LDC|LDCU)[size:64|128]")
def load_constant(machine, result, constant, *, size):
    for word in range(_width(size) // 4):
        machine.write(result, machine.bits(constant, word), word)


@instruction(f"LDG.E{_EVICTION}{_SIZE}{_ORDERING}")
def load_global(machine, result, address, *, size):
    rows = machine.global_memory.load(_global(machine, address), _width(size))
    _write_loaded(machine, result, rows, size)


@instruction(f"STG.E{_EVICTION}{_SIZE}{_ORDERING}")
def store_global(machine, address, source, *, size):
    machine.global_memory.store(_global(machine, address), _read_stored(machine, source, size))


_ATOMICS = {
    "ADD": np.add,
    "AND": np.bitwise_and,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "EXCH": lambda old, new: new,
    "CAS": lambda old, expected, new: np.where(old == expected, new, old),
}


@instruction("REDG?.E<name:ADD|MAX|MIN>[type:S32].STRONG.GPU")
def reduce_global(machine, address, source, *, name, type):
    _update(machine, address, [source], name, type)


@instruction(f"ATOMG.E<name:{'|'.join(_ATOMICS)}>[type:S32].STRONG.GPU")
def atomic_global(machine, flag, result, address, *sources, name, type):
    if flag.index is not None:
        raise NotModelled("the predicate that an atomic writes")
    machine.write(result, machine.from_active(_update(machine, address, sources, name, type)))


def _update(machine, address, sources, name, type):
    operands = [machine.of_active(typed(machine, x, type or "U32")) for x in sources]
    return machine.global_memory.update(_global(machine, address), _ATOMICS[name], *operands)


@instruction(f"LDS{_SIZE}")
def load_shared(machine, result, address, *, size):
    rows = machine.shared_memory.load(*_shared(machine, machine.address(address)), _width(size))
    _write_loaded(machine, result, rows, size)


@instruction(f"STS{_SIZE}")
def store_shared(machine, address, source, *, size):
    rows = _read_stored(machine, source, size)
    machine.shared_memory.store(*_shared(machine, machine.address(address)), rows)


@instruction(f"LDL{_EVICTION}{_SIZE}")
def load_local(machine, result, address, *, size):
    rows = machine.local_memory.load(*_local(machine, address), _width(size))
    _write_loaded(machine, result, rows, size)


@instruction(f"STL{_SIZE}")
def store_local(machine, address, source, *, size):
    machine.local_memory.store(*_local(machine, address), _read_stored(machine, source, size))


def _matrix_pieces(machine, address, index, layout):
    """Where a thread's 4 bytes of the warp's 8x8 matrix `index` lie, in one piece or two.

    Eight lanes each give the address of a row of 16 bytes. Lane n has elements 2(n % 4) and the
    next of row n // 4, or of that column if the layout is transposed.
    """
    machine.require_whole_warps()
    starts, first = machine.address(address), machine.thread - machine.lane + 8 * index
    line, pair = np.divmod(machine.lane, 4)
    if layout == "M88":
        return [starts[first + line] + 4 * pair]
    return [starts[first + 2 * pair + half] + 2 * line for half in (0, 1)]


@instruction("LDSM.16<layout:M88|MT88>[count:2|4]")
def load_matrices(machine, result, address, *, layout, count):
    matrices = [_matrix_pieces(machine, address, n, layout) for n in range(int(count or 1))]
    load = machine.shared_memory.load
    rows = [load(*_shared(machine, x), 4 // len(pieces)) for pieces in matrices for x in pieces]
    _write_loaded(machine, result, np.hstack(rows), None)


@instruction("STSM.16<layout:M88|MT88>[count:2|4]")
def store_matrices(machine, address, source, *, layout, count):
    for index in range(int(count or 1)):
        pieces = _matrix_pieces(machine, address, index, layout)
        rows = machine.of_active(machine.bits(source, index))[:, None].copy().view(np.uint8)
        for piece, part in zip(pieces, np.hsplit(rows, len(pieces)), strict=True):
            machine.shared_memory.store(*_shared(machine, piece), part)
