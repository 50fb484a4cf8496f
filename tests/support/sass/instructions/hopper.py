"""What our GEMM needs on sm90: tensor copies (TMA), their barriers, and the warpgroup's product.

These are asynchronous on a GPU, and complete at once here, so their races do not show. They are
rare, and run warp by warp.
"""

import struct
from dataclasses import dataclass

import numpy as np

from tests.support.sass import floats
from tests.support.sass.errors import NotModelled
from tests.support.sass.instructions.table import instruction
from tests.support.sass.machine import WARP
from tests.support.sass.parsing import Register

_ELEMENT_BYTES = {0: 1, 6: 2, 7: 4, 10: 2}  # by a tensor map's code: bytes, half, float, bfloat
_TENSOR_MAP_BYTES, _PIECE = 128, 16


@instruction(
    "UTMACCTL.IV|UTMACMDFLUSH|SYNCS.CCTL.IV|CCTL.IVALL|MEMBAR.ALL.CTA|FENCE.VIEW.ASYNC(?:.S)?"
)
@instruction("WARPGROUP.ARRIVE|WARPGROUP.DEPBAR.LE")
def fence(machine, *operands):
    """There are no caches, and nothing is under way."""


def _first_of_each_warp(machine):
    active = machine.active.reshape(-1, WARP)
    return (np.arange(len(active)) * WARP + active.argmax(1))[active.any(1)]


@instruction("ELECT")
def elect(machine, is_chosen, lane, condition):
    assert lane.index is None and machine.truth(condition).all()
    machine.write_truth(is_chosen, np.isin(machine.thread, _first_of_each_warp(machine)))


@dataclass
class TransferBarrier:
    """PTX's mbarrier. A phase ends when all have arrived and all the bytes have."""

    expected: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0

    def update(self, arrivals, awaited_bytes):
        self.arrived += arrivals
        self.awaited_bytes += awaited_bytes
        if self.arrived == self.expected and not self.awaited_bytes:
            self.arrived, self.phase = 0, self.phase ^ 1


def _places(machine, address, threads):
    return zip(machine.block[threads], machine.address(address)[threads], strict=True)


@instruction("SYNCS.EXCH.64")
def initialize_barrier(machine, old, address, state):
    assert old.index is None
    threads = _first_of_each_warp(machine)
    counts = 2**20 - (machine.bits(state)[threads] >> 1)
    for place, count in zip(_places(machine, address, threads), counts, strict=True):
        machine.transfer_barriers[place] = TransferBarrier(int(count))


@instruction("SYNCS.ARRIVE.TRANS64")
def arrive_and_expect_bytes(machine, old, address, count):
    assert old.index is None
    counts = machine.bits(count)[machine.active]
    for place, count in zip(_places(machine, address, machine.active), counts, strict=True):
        machine.transfer_barriers[place].update(1, int(count))


@instruction("SYNCS.PHASECHK.TRANS64.TRYWAIT")
def has_phase_ended(machine, result, address, parity):
    phases = [machine.transfer_barriers[x].phase for x in _places(machine, address, machine.active)]
    machine.write_truth(result, machine.from_active(np.array(phases)) != machine.bits(parity) >> 31)


def _swizzled(addresses, row_bytes):
    """Pieces of 16 bytes change places within a row of 32, 64 or 128."""
    return addresses ^ (addresses >> 7 & row_bytes // _PIECE - 1) << 4


def _box(machine, thread, tensor_map, start, corner):
    """For each element of a box: its address in shared memory, whether the tensor has it, and its
    address there. Then the size of an element.

    The map's fields were read off the code that ptxas makes of PTX's tensormap.replace.
    """
    pieces = machine.address(tensor_map, is_wide=True)[thread] + np.arange(
        0, _TENSOR_MAP_BYTES, _PIECE
    )
    raw = machine.global_memory.load(pieces, _PIECE).tobytes()
    base, flags = struct.unpack_from("<qI", raw)
    rank, size = (flags >> 4 & 7) + 1, _ELEMENT_BYTES[flags >> 7 & 15]
    if flags & ~0x67F0 or rank != len(corner) or any(raw[0x1C:0x20] + raw[0x34:0x37]):
        raise NotModelled(f"the tensor map {raw.hex()}")
    strides = np.array([size, *np.frombuffer(raw, np.uint32, rank - 1, 0xC).astype(int) * _PIECE])
    shape = np.frombuffer(raw, np.uint32, rank, 0x20).astype(int) + 1
    box = np.frombuffer(raw, np.uint8, rank, 0x37).astype(int) + 1
    indices = np.indices(box[::-1]).reshape(rank, -1).T[:, ::-1] + corner
    shared = _swizzled(start + size * np.arange(len(indices)), _PIECE << (flags >> 13 & 3))
    return shared, ((indices >= 0) & (indices < shape)).all(1), base + indices @ strides, size


def _packet(machine, thread, address, count):
    """A copy's arguments lie in consecutive uniform registers."""
    [(first, _)] = address.terms
    return [int(machine.bits(first, word).view(np.int32)[thread]) for word in range(count)]


@instruction("UTMALDG<rank:2|3>D")
def load_box(machine, packet, tensor_map, *, rank):
    for thread in _first_of_each_warp(machine):
        start, barrier, *corner = _packet(machine, thread, packet, 2 + int(rank))
        shared, is_inside, addresses, size = _box(machine, thread, tensor_map, start, corner)
        rows, block = np.zeros((len(shared), size), np.uint8), machine.block[thread]
        if is_inside.any():
            rows[is_inside] = machine.global_memory.load(addresses[is_inside], size)
        machine.shared_memory.store_asynchronously(block, shared, rows)
        machine.transfer_barriers[block, barrier].update(0, -rows.size)


@instruction("UTMASTG<rank:2|3>D")
def store_box(machine, packet, tensor_map, *, rank):
    for thread in _first_of_each_warp(machine):
        start, *corner = _packet(machine, thread, packet, 1 + int(rank))
        shared, is_inside, addresses, size = _box(machine, thread, tensor_map, start, corner)
        rows = machine.shared_memory.load_asynchronously(machine.block[thread], shared, size)
        if is_inside.any():
            machine.global_memory.store(addresses[is_inside], rows[is_inside])


def _matrix(machine, thread, descriptor, rows, format):
    """32 FP8 values from each of `rows`, where PTX's matrix descriptor says that they are."""
    descriptor = int(machine.bits64(descriptor)[thread])
    start, between_eights = (descriptor & 0x3FFF) * _PIECE, (descriptor >> 32 & 0x3FFF) * _PIECE
    if not descriptor >> 62 or descriptor >> 49 & 7:
        raise NotModelled(f"the matrix descriptor {descriptor:#x}")
    row_bytes = 256 >> (descriptor >> 62)
    starts = start + rows // 8 * between_eights + rows % 8 * row_bytes
    pieces = _swizzled((starts[:, None] + [0, _PIECE]).ravel(), row_bytes)
    data = machine.shared_memory.load_asynchronously(machine.block[thread], pieces, _PIECE)
    return floats.from_fp8(data, format).reshape(len(rows), 32).astype(np.float64)


@instruction("QGMMA.64x(?P<width>\\d+)x32.F32<a_format:E4M3|E5M2><b_format:E4M3|E5M2>")
def multiply_matrices(machine, result, descriptors, addend, *rest, width, a_format, b_format):
    """Each of four warps takes 16 rows. The sum is exact; a tensor core keeps fewer bits."""
    machine.require_whole_warps()
    adds = [machine.truth(x) for x in rest if x != "gsb0"]
    word, lane = np.arange(int(width) // 2)[:, None], np.arange(WARP)
    row, column = lane // 4 + (word & 2) * 4, word // 4 * 8 + lane % 4 * 2 + word % 2
    totals = np.stack([machine.bits(addend, n) for n in range(len(word))]).view(np.float32)
    totals = np.where(adds[0], totals, np.float32(0)) if adds else totals
    of_a, of_b = (Register(descriptors.index + n, is_uniform=True) for n in (0, 2))
    for thread in _first_of_each_warp(machine):
        own_rows = machine.warp_in_block[thread] % 4 * 16 + np.arange(16)
        a = _matrix(machine, thread, of_a, own_rows, a_format)
        b = _matrix(machine, thread, of_b, np.arange(int(width)), b_format)
        totals[:, thread : thread + WARP] += (a @ b.T)[row, column]
    for index, values in enumerate(totals):
        machine.write_float32(result, values, index)
