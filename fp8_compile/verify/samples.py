"""Made-up inputs on which a kernel's faults show. They leave torch's random streams alone."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

MOST_BYTES = 256 * 2**20  # for all the made-up inputs of one launch
_CHUNK = 2**22
_SHIFT = 4112  # between inputs that share memory: whole 16 bytes, and no multiple of a tile
Draw = Callable[["Samples", Tensor], Tensor]  # fills float32 scratch, and returns it


class Samples:
    """The same numbers each time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._random = torch.Generator(device).manual_seed(0)
        self._on_host = torch.Generator().manual_seed(0)
        self._pools: list[tuple[Tensor, Draw]] = []

    @property
    def has_made_inputs(self) -> bool:
        return bool(self._pools)

    def positive(self, scratch: Tensor) -> Tensor:
        """With a long tail, so that neighbouring rows and blocks get different scales."""
        return scratch.log_normal_(math.log(0.25), 0.75, generator=self._random)

    def signed(self, scratch: Tensor) -> Tensor:
        return self.positive(scratch).mul_(self._signs(scratch))

    def coarse(self, scratch: Tensor) -> Tensor:
        """Halves up to two. Their products add up exactly, in any order and on tensor cores."""
        return scratch.random_(1, 5, generator=self._random).mul_(self._signs(scratch)).mul_(0.5)

    def bytes(self, scratch: Tensor) -> Tensor:
        """Any pairs of e2m1 values, whose products add up exactly too."""
        return scratch.random_(256, generator=self._random)

    def _signs(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).random_(2, generator=self._random).mul_(2).sub_(1)

    def log_uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        scratch = torch.empty(like.shape, dtype=torch.float32, device=self.device)
        return scratch.uniform_(math.log(low), math.log(high), generator=self._random).exp_()

    def like(self, tensors: Mapping[str, Tensor], draw: Draw) -> dict[str, Tensor]:
        """Tensors with the same shapes and strides. Those of one dtype overlap in memory."""
        pools = {dtype: self._filled(n, dtype, draw) for dtype, n in _pool_sizes(tensors).items()}
        return {
            name: pools[x.dtype].as_strided(x.shape, x.stride(), position * _SHIFT)
            for position, (name, x) in enumerate(tensors.items())
        }

    def draw_again(self) -> None:
        """Give other values to all that `like` has made."""
        for pool, draw in self._pools:
            self._fill(pool, draw)

    def _filled(self, count: int, dtype: torch.dtype, draw: Draw) -> Tensor:
        pool = torch.empty(count, dtype=dtype, device=self.device)
        self._pools.append((pool, draw))
        self._fill(pool, draw)
        return pool

    def _fill(self, pool: Tensor, draw: Draw) -> None:
        for part in pool.split(_CHUNK):
            part.copy_(draw(self, torch.empty_like(part, dtype=torch.float32)))

    def ends(self, count: int, rows: int) -> Tensor:
        """Of uneven groups. Given three, one is empty. A few rows belong to none."""
        ends = torch.randint(rows + 1, [count], generator=self._on_host, device="cpu").sort().values
        ends[-1] = rows - rows // 16
        if count > 2:
            ends[1] = ends[0]
        return ends.clamp(max=ends[-1]).to(self.device, torch.int32)

    def aligned_ends(self, count: int, length: int, multiple: int) -> Tensor:
        """Of uneven groups that fill `length`. Each is a `multiple` long, and none is empty."""
        inner = torch.randperm(length // multiple - 1, generator=self._on_host, device="cpu") + 1
        ends = [*sorted(inner[: count - 1].tolist()), length // multiple]
        return torch.tensor([multiple * end for end in ends], dtype=torch.int32, device=self.device)


def pool_bytes(tensors: Mapping[str, Tensor]) -> int:
    """The memory that `Samples.like` takes."""
    return sum(dtype.itemsize * count for dtype, count in _pool_sizes(tensors).items())


def _pool_sizes(tensors: Mapping[str, Tensor]) -> dict[torch.dtype, int]:
    sizes: dict[torch.dtype, int] = {}
    for position, x in enumerate(tensors.values()):
        sizes[x.dtype] = max(sizes.get(x.dtype, 0), position * _SHIFT + _extent(x))
    return sizes


def _extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def zeros_like(x: Tensor) -> Tensor:
    """With its strides, also where it is broadcast."""
    return x.new_zeros(_extent(x)).as_strided(x.shape, x.stride())


def fill(x: Tensor, values: Tensor) -> None:
    """Give `x` these values, as far as its strides let them differ."""
    own = tuple(slice(None if stride else 1) for stride in x.stride())
    x[own] = values[own]


def poison(x: Tensor) -> None:
    """Fill a dense tensor with NaN, so that whatever a kernel leaves unwritten shows."""
    x.data.view(-1).view(torch.uint8).fill_(0xFF)
