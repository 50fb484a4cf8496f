"""Timing the roofline's constants on a device."""

import statistics
import time
from collections.abc import Callable

import torch

from fp8_compile.hardware.roofline import Roofline, name_of
from fp8_compile.hardware.targets import detect
from fp8_compile.numerics.formats import format_for

_GRAPHED_LAUNCHES = 200


def mean_seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def seconds(work: Callable[[], object], device: torch.device, calls: int = 10) -> float:
    """The median of five rounds, after one to warm up."""
    return statistics.median([mean_seconds(work, device, calls) for _ in range(6)][1:])


def calibrate(device: torch.device, size: int = 8192) -> Roofline:
    target = detect(device)
    a, b = (torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(2))
    a8, b8 = (x.to(format_for("e4m3", target.usual_flavor).dtype) for x in (a, b))
    one = torch.ones([], device=device)
    source = torch.zeros(16 * size * size, dtype=torch.uint8, device=device)  # beyond any cache
    copy = torch.empty_like(source)
    bf16 = seconds(lambda: a @ b.t(), device)
    fp8 = seconds(lambda: torch._scaled_mm(a8, b8.t(), one, one, out_dtype=a.dtype), device)
    bandwidth = 2 * source.nbytes / seconds(lambda: copy.copy_(source), device)
    operations = 2 * size**3
    return Roofline(
        name_of(target), operations / bf16, operations / fp8, bandwidth, _launch_seconds(one)
    )


def _launch_seconds(scalar: torch.Tensor) -> float:
    """Replayed from a CUDA graph, so that it is the device that is timed and not Python."""

    def launch_many() -> None:
        for _ in range(_GRAPHED_LAUNCHES):
            scalar.neg_()

    work = launch_many
    if scalar.is_cuda:
        launch_many()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(scalar.device), torch.cuda.graph(graph):
            launch_many()
        work = graph.replay
    return seconds(work, scalar.device) / _GRAPHED_LAUNCHES
