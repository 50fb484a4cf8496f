"""Time the speed model's rates (`rates`), or one of its `LINEARS` beside what it predicts."""

import sys

import torch
from torch import nn

from benchmarks.gpu import job
from benchmarks.gpu.job import DEVICE
from benchmarks.roofline import PUBLISHED, speedup
from benchmarks.step_time import backend_for
from fp8_compile.hardware.calibrate import calibrate, seconds
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.targets import detect

LINEARS = {f"{recipe} {shape}": (recipe, shape) for recipe, shape, _ in PUBLISHED}


def linear(recipe: str, shape: tuple[int, int, int]) -> None:
    tokens, depth, width = (size // job.SHRINK for size in shape)
    with job.borrowing_the_gpu(), DEVICE:
        layer = nn.Linear(depth, width, bias=False, dtype=torch.bfloat16)
        x = torch.randn(tokens, depth, dtype=torch.bfloat16, requires_grad=True)
        grad = torch.randn(tokens, width, dtype=torch.bfloat16)
    backend, options = backend_for(layer, f"fp8_compile:{recipe}", DEVICE)
    fp8, bf16 = (
        seconds(lambda run=run: torch.autograd.grad(run(x), [x, layer.weight], grad), DEVICE)
        for run in (job.compiled(layer, backend, **options), layer)
    )
    modelled = speedup(roofline_for(detect(DEVICE)), recipe, (tokens, depth, width))
    job.publish(timed=bf16 / fp8, modelled=modelled)


def main(name: str) -> None:
    if name in LINEARS:
        return linear(*LINEARS[name])
    job.keep_the_gpu()
    job.publish(**calibrate(DEVICE, 8192 // job.SHRINK).rates())


if __name__ == "__main__":
    main(sys.argv[1])
