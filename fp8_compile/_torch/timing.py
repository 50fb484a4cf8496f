"""Timing a small graph on made-up inputs, in the middle of compiling a larger one."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import fx

from fp8_compile._torch.nodes import size_hint, value

_UNKNOWN_SIZE = 1024  # for one that depends on data


def _made_up(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return size_hint(like) or _UNKNOWN_SIZE
    shape = [size_hint(size) or _UNKNOWN_SIZE for size in like.shape]
    strides = [size_hint(stride) for stride in like.stride()]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # Varied, positive and finite in every dtype; and the user's random state is left alone.
    values = torch.arange(count, device=like.device).remainder_(7).add_(1).float().to(like.dtype)
    return values.as_strided(shape, strides)


def time_graph(
    module: fx.GraphModule, compile: Callable[[fx.GraphModule, list[Any]], Any]
) -> float:
    from torch._inductor.runtime.benchmarking import benchmarker

    examples = [value(node) for node in module.graph.find_nodes(op="placeholder")]
    device = next(each.device for each in examples if isinstance(each, torch.Tensor))

    def measure() -> float:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        inputs = [_made_up(each) for each in examples]
        with torch.no_grad():
            return 1e-3 * float(benchmarker.benchmark(compile(module, inputs), tuple(inputs), {}))

    # A thread of its own has none of the fake modes and tracing state of the compile under way.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()
