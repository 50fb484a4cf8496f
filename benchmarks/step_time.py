"""Time one training step of one model, run one way, and print the result as JSON.

`compare.py` starts this once for each way.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import Block, FeedForward, options_of, with_torchao
from fp8_compile.backend import fp8
from fp8_compile.hardware.calibrate import mean_seconds
from fp8_compile.hardware.targets import detect
from fp8_compile.numerics.accuracy import sqnr_db

# The model, the shape of its input, and their dtype.
WORKLOADS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], torch.dtype]] = {
    "block": (Block, (1, 8192, 4096), torch.bfloat16),
    "mlp": (lambda: FeedForward(512, 1792), (1024, 512), torch.float32),
}


def backend_for(
    model: nn.Module, way: str, device: torch.device
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The backend for `way`, and its keyword arguments. torchao converts `model` in place."""
    (library, _, recipe), target = way.partition(":"), detect(device)
    if library == "fp8_compile":
        options = options_of(recipe) | {"flavor": target.usual_flavor, "emulate": not target.native}
        # The function rather than its name, so that a checkout needs no installing.
        return fp8, {"options": options}
    if library == "torchao":
        with_torchao(model, recipe, emulate=not target.native)
    return torch._dynamo.lookup_backend("inductor"), {}


def measure(workload: str, way: str, device: torch.device, rounds: int) -> dict[str, float]:
    factory, shape, dtype = WORKLOADS[workload]
    torch.manual_seed(0)
    with device:
        model = factory().to(dtype)
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
    with torch.no_grad():
        exact = model(x)
    grad = torch.randn_like(exact)
    backend, options = backend_for(model, way, device)
    run = torch.compile(model, backend=backend, **options)

    def step() -> Tensor:
        output = run(x)
        torch.autograd.grad(output, [x, *model.parameters()], grad)
        return output.detach()

    first = mean_seconds(step, device)
    mean_seconds(step, device, calls=3)
    times = [mean_seconds(step, device, calls=3) for _ in range(rounds)]
    return {
        "step_ms": 1000 * statistics.median(times),
        "fastest_step_ms": 1000 * min(times),
        "first_step_s": first,
        "output_sqnr_db": min(sqnr_db(exact.float(), step().float()), 200.0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("way", help="inductor, torchao:RECIPE or fp8_compile:RECIPE")
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--rounds", type=int, default=15)
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
