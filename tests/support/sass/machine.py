"""The state of some blocks of one launch. A register is an array with a word for each thread."""

import functools
import struct

import numpy as np

from tests.support.sass import floats
from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.memory import LocalMemory, SharedMemory, garbage
from tests.support.sass.parsing import Constant, Immediate, Modified, Register

WARP = 32
_CANONICAL_NAN = np.uint32(0x7FFFFFFF)


class Machine:
    """Instructions read their operands through this, by type, and write for the active threads.

    A reader refuses an operand whose modifiers mean nothing for its type.
    """

    def __init__(self, block_ids, block_threads, constants, global_memory, shared_window):
        """`block_ids` has a row (x, y, z) for each block. `constants` are words, by `Constant`."""
        self.size = len(block_ids) * block_threads
        self.thread = np.arange(self.size)
        self.block, self.thread_in_block = np.divmod(self.thread, block_threads)
        self.warp_in_block, self.lane = np.divmod(self.thread_in_block, WARP)
        self.block_ids, self.block_threads = block_ids, block_threads
        self.constants, self.global_memory = constants, global_memory
        self.shared_memory = SharedMemory(len(block_ids), *shared_window)
        self.alive = np.ones(self.size, bool)
        self.convergence_barriers = {}  # the threads that each waits for
        self.transfer_barriers = {}  # by block and address
        self._registers, self._predicates = {}, {}
        self._garbage = garbage(self.size + 512, np.uint32)
        self.activate(np.ones(self.size, bool))

    @functools.cached_property
    def local_memory(self):
        return LocalMemory(self.size)

    def activate(self, threads):
        self.active, self._all_are_active = threads, bool(threads.all())

    def of_active(self, values):
        return values if self._all_are_active else values[self.active]

    def from_active(self, values):
        """Undoes `of_active`, with zeros for the other threads."""
        if self._all_are_active:
            return values
        spread = np.zeros((self.size, *values.shape[1:]), values.dtype)
        spread[self.active] = values
        return spread

    def any_in_warp(self, truth):
        return truth.reshape(-1, WARP).any(1).repeat(WARP)

    def require_whole_warps(self):
        if not self._all_are_active and (self.any_in_warp(self.active) != self.active).any():
            raise Fault("only part of a warp takes part")

    def _unwritten(self, index, is_uniform):
        words = self._garbage[index + 256 * is_uniform :][: self.size]
        return words[::WARP].repeat(WARP) if is_uniform else words

    def bits(self, operand, word=0):
        """An operand as uint32; with `word`, a later part of one that is wider."""
        match operand:
            case Register(None):
                value = 0
            case Register(index, is_uniform):
                found = self._registers.get((index + word, is_uniform))
                return self._unwritten(index + word, is_uniform) if found is None else found
            case Immediate(int(number)):
                value = number >> 32 * word & 0xFFFFFFFF
            case Constant(bank, offset) if Constant(bank, offset + 4 * word) in self.constants:
                value = self.constants[Constant(bank, offset + 4 * word)]
            case _:
                raise NotModelled(f"{operand} as plain bits")
        return np.full(self.size, value, np.uint32)

    def bits64(self, operand):
        return join(self.bits(operand), self.bits(operand, 1))

    def integer(self, operand, is_wide=False):
        """As uint32 or uint64, after any `-` or `~`."""
        read = self.bits64 if is_wide else self.bits
        match operand:
            case Modified(inner, "-", False, ""):
                return -read(inner)
            case Modified(inner, "~", False, ""):
                return ~read(inner)
        return read(operand)

    def _float(self, operand, read):
        """`read` takes a plain operand and its selector."""
        if not isinstance(operand, Modified):
            return read(operand, "")
        values = read(operand.operand, operand.selector)
        if values is None or operand.sign == "~":
            raise NotModelled(f"{operand} as a float of this type")
        values = np.abs(values) if operand.is_absolute else values
        return -values if operand.sign else values

    def float32(self, operand):
        if isinstance(operand, Immediate) and isinstance(operand.value, float):
            return np.full(self.size, operand.value, np.float32)
        return self._float(operand, lambda x, part: None if part else self.bits(x).view(np.float32))

    def float32_pair(self, operand):
        """Two rows: a pair of registers, or one value twice."""

        def read(inner, selector):
            words = {"F32x2.HI_LO": (0, 1), "F32x2.LO_HI": (1, 0), "F32": (0, 0)}.get(selector)
            return words and np.stack([self.bits(inner, n) for n in words]).view(np.float32)

        if isinstance(operand, Modified):
            return self._float(operand, read)
        if isinstance(operand, Immediate):
            return np.stack([self.float32(operand)] * 2)
        raise NotModelled(f"{operand} as two floats")

    def float64(self, operand):
        match operand:
            case Immediate(float(number)):
                return np.full(self.size, number)
        return self._float(operand, lambda x, part: None if part else self.bits64(x).view(float))

    def halves(self, operand, is_bfloat):
        """Two rows of float32: the low 16 bits and the high, or as the selector has it."""

        def read(inner, selector):
            shifts = {"": (0, 16), "H0_H0": (0, 0), "H1_H1": (16, 16), "H1": (16, 16)}.get(selector)
            bits = self.bits(inner)
            return shifts and np.stack([floats.from_half(bits >> n, is_bfloat) for n in shifts])

        return self._float(operand, read)

    def truth(self, predicate):
        if predicate.index is None:
            return np.full(self.size, not predicate.is_negated)
        values = self._predicates.get((predicate.index, predicate.is_uniform))
        if values is None:
            values = self._unwritten(predicate.index, predicate.is_uniform) >= 2**31
        return ~values if predicate.is_negated else values

    def address(self, operand, is_wide=False):
        total = np.full(self.size, operand.offset, np.int64)
        for register, suffix in operand.terms:
            if suffix == "64" or (is_wide and not suffix):
                total += self.bits64(register).view(np.int64)
            else:
                factor = int(suffix[1:]) if suffix.startswith("X") else 1
                total += self.bits(register).astype(np.int64) * factor
        return total

    def _merged(self, values, is_uniform, before):
        """Arrays are replaced and never changed, so an instruction may write what it has read."""
        if self._all_are_active:
            return values
        return np.where(
            self.any_in_warp(self.active) if is_uniform else self.active, values, before()
        )

    def write(self, register, values, word=0):
        """Integers or truth values, of which the low 32 bits are kept."""
        assert values.dtype.kind in "iub" and values.shape == (self.size,)
        if not isinstance(register, Register):
            raise NotModelled(f"{register} as a destination")
        if register.index is not None:
            self._registers[register.index + word, register.is_uniform] = self._merged(
                values.astype(np.uint32, copy=False),
                register.is_uniform,
                lambda: self.bits(register, word),
            )

    def write64(self, register, values):
        self.write(register, values)
        self.write(register, values >> 32, 1)

    def write_float32(self, register, values, word=0):
        """The result of arithmetic, in which every NaN has the same bits."""
        assert values.dtype == np.float32
        bits, is_nan = values.view(np.uint32), np.isnan(values)
        self.write(register, np.where(is_nan, _CANONICAL_NAN, bits) if is_nan.any() else bits, word)

    def write_truth(self, predicate, values):
        assert values.dtype == bool and not predicate.is_negated
        if predicate.index is not None:
            self._predicates[predicate.index, predicate.is_uniform] = self._merged(
                values, predicate.is_uniform, lambda: self.truth(predicate)
            )


def join(low, high):
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


def constant_words(offset, data, bank=0):
    """Bytes at an offset of a constant bank, as `Machine` takes them."""
    words = struct.unpack(f"<{len(data) // 4}I", data)
    return {Constant(bank, offset + 4 * index): word for index, word in enumerate(words)}
