"""Compiling or timing a small graph, in the middle of compiling or running a larger one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_compile._torch.nodes import size_hint, value

_UNKNOWN_SIZE = 1024  # for one that depends on data
Compile = Callable[[fx.GraphModule, list[Any]], Any]
T = TypeVar("T")


class Spec(NamedTuple):
    """All that compiled code assumes of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int  # from the last address that is aligned to 16 bytes

    @staticmethod
    def of(x: torch.Tensor) -> "Spec":
        offset = int(x.storage_offset()) % (16 // x.itemsize)
        return Spec(x.shape, x.stride(), x.dtype, x.device, offset)

    def empty(self) -> torch.Tensor:
        steps = zip(self.shape, self.strides, strict=True)
        count = max(0, self.offset + 1 + sum((size - 1) * stride for size, stride in steps))
        memory = torch.empty(count, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides, self.offset).detach()


def aside(work: Callable[[], T], device: torch.device) -> T:
    """In a thread of its own, which has none of this one's modes and tracing state."""

    @torch.no_grad()
    def on_the_device() -> T:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_the_device).result()


def trace_and_compile(function: Callable[..., Any], specs: Sequence[Spec], compile: Compile) -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def work() -> Any:
        with FakeTensorMode(shape_env=ShapeEnv()):
            inputs = [spec.empty() for spec in specs]
        return compile(make_fx(function, tracing_mode="fake")(*inputs), inputs)

    return aside(work, specs[0].device)


def _made_up(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return size_hint(like) or _UNKNOWN_SIZE
    shape = [size_hint(size) or _UNKNOWN_SIZE for size in like.shape]
    strides = [size_hint(stride) for stride in like.stride()]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # Varied, positive and finite in every dtype; and the user's random state is left alone.
    values = torch.arange(count, device=like.device).remainder_(7).add_(1).float().to(like.dtype)
    if like.dtype in (torch.int32, torch.int64):  # the one index that every table has
        values.zero_()
    return values.as_strided(shape, strides)


def time_graph(module: fx.GraphModule, compile: Compile) -> float:
    """Seconds, on made-up inputs."""
    from torch._inductor.runtime.benchmarking import benchmarker

    examples = [value(node) for node in module.graph.find_nodes(op="placeholder")]
    device = next(each.device for each in examples if isinstance(each, torch.Tensor))

    def measure() -> float:
        inputs = [_made_up(each) for each in examples]
        return 1e-3 * float(benchmarker.benchmark(compile(module, inputs), tuple(inputs), {}))

    return aside(measure, device)
