"""Time compiling against plain Inductor, cold and warm; and our passes against model depth."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
from torch import nn

import fp8_compile
from benchmarks.models import Block
from fp8_compile import compiler


def model_and_input(layers: int, device: str) -> tuple[nn.Module, torch.Tensor]:
    with torch.device(device):
        model = nn.Sequential(*(Block(256, 4, 2, 768) for _ in range(layers)))
        x = torch.randn(1, 128, 256, requires_grad=True)
    return (model.bfloat16(), x.bfloat16()) if device != "cpu" else (model, x)


def first_step_seconds(backend: str, layers: int) -> float:
    model, x = model_and_input(layers, "cuda" if torch.cuda.is_available() else "cpu")
    start = time.perf_counter()
    options = {"policy": "all"} if backend == "fp8" else None  # this model is too small to gain
    torch.compile(model, backend=backend, options=options)(x).sum().backward()
    return time.perf_counter() - start


def cold_and_warm(backend: str, layers: int) -> list[float]:
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.compile_time"]
    command += ["--only", backend, "--layers", str(layers)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def h100_seconds(backend: str, layers: int) -> tuple[float, float]:
    """Generating an H100's code, and how much of that is our passes."""
    spent, run = [], compiler.run_stages

    def timed(*arguments: object) -> None:
        start = time.perf_counter()
        run(*arguments)
        spent.append(time.perf_counter() - start)

    model, x = model_and_input(layers, "meta")
    start = time.perf_counter()
    with mock.patch.object(compiler, "run_stages", timed):
        fp8_compile.explain(model, x, backend=backend, options={"policy": "all"})
    return time.perf_counter() - start, sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="*", default=[8, 24, 80])
    parser.add_argument("--only", help="print one backend's first step, from this process")
    args = parser.parse_args()
    if args.only:
        print(first_step_seconds(args.only, args.layers))
        return
    plain, ours = (cold_and_warm(backend, args.layers) for backend in ("inductor", "fp8"))
    for cache, theirs, own in zip(("cold", "warm"), plain, ours, strict=True):
        print(f"{cache}: Inductor {theirs:.1f} s, fp8 {own:.1f} s, {own / theirs:.2f}x", flush=True)
    h100_seconds("fp8", 1)  # imports
    theirs, _ = h100_seconds("inductor", args.layers)
    print(f"H100 code for {args.layers} layers, before Triton compiles it: Inductor {theirs:.1f} s")
    for layers in args.depths:
        total, passes = h100_seconds("fp8", layers)
        print(f"{layers} layers: fp8 {total:.1f} s, of which passes {passes:.1f} s", flush=True)


if __name__ == "__main__":
    main()
