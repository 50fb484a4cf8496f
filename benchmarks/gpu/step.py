"""Time one training step of a stock model, run one way: `WORKLOAD WAY`."""

import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import fp8_compile
from benchmarks.gpu import job
from benchmarks.gpu.job import DEVICE
from benchmarks.step_time import backend_for
from benchmarks.workloads import WORKLOADS
from fp8_compile.hardware.calibrate import seconds
from fp8_compile.numerics.accuracy import sqnr_db

_SAMPLE = 2**16  # elements of the output, to compare with eager mode's


def differentiated(result: Any) -> list[Tensor]:
    """The outputs that a trainer would differentiate."""
    if getattr(result, "loss", None) is not None:
        return [result.loss]
    return [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point()]


def _sample(result: Any) -> Tensor:
    largest = max((x for x in tree_leaves(result) if isinstance(x, Tensor)), key=Tensor.numel)
    return largest.detach().flatten()[:_SAMPLE].float().cpu()


def _host_seconds(step: Callable[[], object]) -> float:
    """How long it takes to queue a step, starting from an idle GPU."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _profiled(step: Callable[[], object], activity: ProfilerActivity) -> list[Any]:
    with profile(activities=[activity]) as profiler:
        step()
        torch.cuda.synchronize()
    return sorted(profiler.events(), key=lambda event: event.time_range.start)


def main(workload: str, way: str) -> None:
    # Imports take seconds, which every other job would wait out.
    backend_for(WORKLOADS[workload].on("meta", job.SHRINK)[0], way, DEVICE)
    torch.manual_seed(0)
    with job.borrowing_the_gpu():
        model, inputs = WORKLOADS[workload].on(DEVICE, job.SHRINK)
        with torch.no_grad():
            exact = model(**inputs)
        gradients, exact = list(map(torch.randn_like, differentiated(exact))), _sample(exact)
        backend, options = backend_for(model, way, DEVICE)
        if WORKLOADS[workload].is_stored and options:
            fp8_compile.quantize_parameters(model, options["options"])
    if job.SHRINK > 1 and options:  # a rehearsal's sizes are too small for `auto` to convert
        options["options"]["policy"] = "all"
    run = job.compiled(model, backend, **options)
    leaves = [x for x in (*model.parameters(), *inputs.values()) if x.requires_grad]

    def step() -> Any:
        result = run(**inputs)
        return result, torch.autograd.grad(differentiated(result), leaves, gradients)

    job.publish(output_sqnr_db=min(sqnr_db(exact, _sample(step()[0])), 200.0))
    job.publish(step_ms=1e3 * seconds(step, DEVICE, calls=5), host_ms=1e3 * _host_seconds(step))
    torch.cuda.reset_peak_memory_stats()
    is_finite = all(gradient.isfinite().all() for gradient in step()[1])
    job.publish(peak_mib=torch.cuda.max_memory_allocated() / 2**20)
    operators = " ".join(event.key for event in _profiled(step, ProfilerActivity.CPU))
    kinds = set(re.findall(r"_scaled_dot_product_([a-z]+)_attention", operators))
    job.publish(attention=", ".join(sorted(kinds)) or "unfused")
    if job.SHRINK == 1:  # the stand-in has neither values nor a profiler
        assert is_finite, "a gradient is not finite"
        replaced = fp8_compile.report().kernel_notices
        assert not replaced, f"what was timed is a fallback: {replaced}"
        events = _profiled(step, ProfilerActivity.CUDA)
        kernels = [event for event in events if event.device_type == DeviceType.CUDA]
        job.publish(kernels_us=[(x.name[:120], round(x.device_time_total, 1)) for x in kernels])


if __name__ == "__main__":
    main(*sys.argv[1:])
