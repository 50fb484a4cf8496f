"""Global, shared and local memory. Every access is checked for its bounds and its alignment.

Each takes the addresses of the threads that take part, and moves `width` bytes for each. Data is a
uint8 array with a row for each of those threads.
"""

import numpy as np
import torch

from tests.support.sass.errors import Fault

_SPACING_BITS = 40  # between the addresses of two tensors


def garbage(shape, dtype):
    """What nothing has written yet. It is the same in every run."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    words = np.random.SFC64(0).random_raw(-(-size // 8))
    return words.view(np.uint8)[:size].view(dtype).reshape(shape)


def _cells(data, width):
    """A view with an element of `width` bytes at every byte, for gathers and scatters."""
    return np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))


def _gather(data, offsets, width):
    return _cells(data, width)[offsets].view(np.uint8).reshape(-1, width)


def _scatter(data, offsets, rows):
    width = rows.shape[1]
    _cells(data, width)[offsets] = np.ascontiguousarray(rows).view(f"V{width}")[:, 0]


def _check(name, addresses, width, start, size):
    if (addresses & (width - 1)).any():
        raise Fault(f"a misaligned access of {width} bytes to {name}")
    first, last = int(addresses.min()) - start, int(addresses.max()) - start + width
    if first < 0 or last > size:
        raise Fault(f"an access to bytes {first} to {last} of {name}, which has {size}")


class GlobalMemory:
    """CPU tensors, read and written in place. Each reaches from its first element to its last."""

    def __init__(self):
        self._regions = {}

    def map(self, name, tensor):
        """Gives the tensor an address. Its middle is on a multiple of 4 GiB, so carries matter."""
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (reach + 1) * tensor.itemsize if tensor.numel() else 0
        offset = tensor.storage_offset() * tensor.itemsize
        with torch._C._DisableTorchDispatch():
            whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        number = len(self._regions) + 1
        # A GPU's allocator aligns a storage to 512 bytes.
        start = (number << _SPACING_BITS) - size // 1024 * 512 + offset % 512
        self._regions[number] = name, start, whole[offset : offset + size]
        return start

    def _locate(self, addresses, width):
        """For each tensor that is hit: its name, which addresses, its bytes, and where in them."""
        numbers = (addresses + (1 << _SPACING_BITS - 1)) >> _SPACING_BITS
        is_one = numbers.min() == numbers.max()
        for number in numbers[:1] if is_one else np.unique(numbers):
            chosen = slice(None) if is_one else numbers == number
            if number not in self._regions:
                raise Fault(f"an access to {int(addresses[chosen][0]):#x}, which is in no tensor")
            name, start, data = self._regions[number]
            _check(name, addresses[chosen], width, start, len(data))
            yield name, chosen, data, addresses[chosen] - start

    def load(self, addresses, width):
        rows = np.empty((len(addresses), width), np.uint8)
        for _, chosen, data, offsets in self._locate(addresses, width):
            rows[chosen] = _gather(data, offsets, width)
        return rows

    def store(self, addresses, rows):
        for name, chosen, data, offsets in self._locate(addresses, rows.shape[1]):
            _scatter(data, offsets, rows[chosen])
            if not np.array_equal(_gather(data, offsets, rows.shape[1]), rows[chosen]):
                raise Fault(f"threads store different values at one address of {name}")

    def update(self, addresses, function, *operands):
        """An atomic: each thread in turn sets its word to `function(word, *its operands)`.

        Returns what each found there.
        """
        found = np.empty_like(operands[0])
        for _, chosen, data, offsets in self._locate(addresses, 4):
            words = data[: len(data) // 4 * 4].view(found.dtype)
            threads, indices = np.arange(len(found))[chosen], offsets // 4
            while len(threads):
                places, first = np.unique(indices, return_index=True)
                now = threads[first]
                found[now] = words[places]
                words[places] = function(found[now], *(x[now] for x in operands))
                threads, indices = np.delete(threads, first), np.delete(indices, first)
        return found


class SharedMemory:
    """Each block's own. Warps run in step here, so it looks for the races that this would hide."""

    _NOBODY, _SEVERAL = 0, 255

    def __init__(self, blocks, start, size):
        self._start, self._size = start, size
        self._data = garbage(blocks * size, np.uint8)
        # The warp, counted from 1, that has touched each byte since the block's last barrier.
        self._writer, self._reader = np.zeros((2, blocks * size), np.uint8)

    def _offsets(self, blocks, addresses, width):
        _check("shared memory", addresses, width, self._start, self._size)
        return blocks * self._size + (addresses - self._start)

    def _is_foreign(self, record, offsets, warps):
        recorded = _gather(record, offsets, warps.shape[1])
        return (recorded != self._NOBODY) & (recorded != warps)

    def load(self, blocks, warps, addresses, width):
        offsets, warps = self._offsets(blocks, addresses, width), _for_each_byte(warps, width)
        if self._is_foreign(self._writer, offsets, warps).any():
            raise Fault("a warp reads shared memory that another wrote, with no barrier between")
        is_shared = self._is_foreign(self._reader, offsets, warps)
        _scatter(self._reader, offsets, warps)
        is_shared |= _gather(self._reader, offsets, width) != warps
        if is_shared.any():
            self._reader[(offsets[:, None] + np.arange(width))[is_shared]] = self._SEVERAL
        return _gather(self._data, offsets, width)

    def store(self, blocks, warps, addresses, rows):
        width = rows.shape[1]
        offsets, warps = self._offsets(blocks, addresses, width), _for_each_byte(warps, width)
        if self._is_foreign(self._reader, offsets, warps).any():
            raise Fault("a warp writes shared memory that another read, with no barrier between")
        _scatter(self._writer, offsets, warps)
        _scatter(self._data, offsets, rows)

    def load_asynchronously(self, block, addresses, width):
        return _gather(self._data, self._offsets(block, addresses, width), width)

    def store_asynchronously(self, block, addresses, rows):
        _scatter(self._data, self._offsets(block, addresses, rows.shape[1]), rows)

    def pass_barrier(self, has_passed):
        for record in (self._writer, self._reader):
            record.reshape(len(has_passed), self._size)[has_passed] = self._NOBODY


def _for_each_byte(warps, width):
    return (warps + 1).astype(np.uint8).repeat(width).reshape(-1, width)


class LocalMemory:
    """Each thread's stack, to which registers are spilled."""

    SIZE = 1024

    def __init__(self, threads):
        self._data = garbage(threads * self.SIZE, np.uint8)

    def _offsets(self, threads, addresses, width):
        _check("the stack", addresses, width, 0, self.SIZE)
        return threads * self.SIZE + addresses

    def load(self, threads, addresses, width):
        return _gather(self._data, self._offsets(threads, addresses, width), width)

    def store(self, threads, addresses, rows):
        _scatter(self._data, self._offsets(threads, addresses, rows.shape[1]), rows)
