"""The host's time to queue one training step of a stock model, on a GPU or the stand-in driver."""

import argparse
import functools
import time
from collections.abc import Callable

import torch

from benchmarks.gpu.job import DEVICE, borrowing_the_gpu
from benchmarks.gpu.step import differentiated
from benchmarks.host_time import print_least_times
from benchmarks.step_time import backend_for
from benchmarks.workloads import WORKLOADS

# torchao is last, as importing it changes Inductor for whatever is compiled afterwards.
WAYS = ("inductor", "fp8_compile:auto", "torchao:tensorwise")


def warm_step(workload: str, way: str) -> Callable[[], object]:
    with borrowing_the_gpu():
        model, inputs = WORKLOADS[workload].on(DEVICE)
    backend, options = backend_for(model, way, DEVICE)

    def forward() -> list[torch.Tensor]:
        return differentiated(model(**inputs))

    forward.__code__ = forward.__code__.replace()  # or a call would try the other ways' guards
    run = torch.compile(forward, backend=backend, **options)
    leaves = [x for x in (*model.parameters(), *inputs.values()) if x.requires_grad]
    gradients = list(map(torch.randn_like, run()))

    def step() -> object:
        return torch.autograd.grad(run(), leaves, gradients)

    step()
    return step


def host_seconds(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="llama")
    workload = parser.parse_args().workload
    timers = {way: functools.partial(host_seconds, warm_step(workload, way)) for way in WAYS}
    print_least_times(timers, against=WAYS[-1])


if __name__ == "__main__":
    main()
