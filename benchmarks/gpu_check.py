"""Run the GPU tests, then time bf16, torchao and fp8_compile. With no GPU, rehearse on the CPU."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.compare import describe, machine, time_way
from benchmarks.traffic import WAYS
from fp8_compile.targets import detect


def run_tests(rehearsal: bool, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/test_gpu.py"]
    environment = os.environ | ({"FP8_COMPILE_REHEARSAL": "1"} if rehearsal else {})
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as timeout:
        return {"passed": False, "output": f"Out of time after: {timeout.stdout!r}"}
    return {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-8000:]}


def time_kernels(device: str, seconds: float) -> list[dict[str, Any]]:
    """As many of `kernel_time.py`'s rows as there is time for."""
    command = [sys.executable, "-m", "benchmarks.kernel_time", device]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
        output, last = (
            done.stdout,
            [{"error": done.stderr.decode()[-4000:]}] * bool(done.returncode),
        )
    except subprocess.TimeoutExpired as timeout:
        output, last = timeout.stdout or b"", [{"skipped": "out of time"}]
    return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")] + last


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=460, help="for everything")
    args = parser.parse_args()
    rehearsal = not (torch.cuda.is_available() and detect(torch.device("cuda")).native)
    device, workload, ways = ("cpu", "tiny", WAYS[:3]) if rehearsal else ("cuda", "block", WAYS)
    if rehearsal:
        print("No GPU with FP8 units: rehearsing on the CPU. The times say nothing about speed.")

    tests = run_tests(rehearsal, args.seconds * 0.4)
    print(tests["output"], flush=True)
    timings: dict[str, Any] = {}
    results = {"version": 1, "rehearsal": rehearsal, "machine": machine(device), "tests": tests}
    results |= {"workload": workload, "timings": timings}
    for way in ways:
        left = args.seconds * 0.8 - (time.monotonic() - start)
        timings[way] = time_way(workload, way, device, max(left, 0))
        print(describe(way, timings[way], timings[ways[0]]), flush=True)
        args.output.write_text(json.dumps(results, indent=2) + "\n")
    results["kernels"] = time_kernels(device, max(args.seconds - (time.monotonic() - start), 0))
    print(*results["kernels"], sep="\n")
    args.output.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {args.output} after {time.monotonic() - start:.0f} s.")
    return int(
        not tests["passed"]
        or any("error" in timing for timing in (*timings.values(), *results["kernels"]))
    )


if __name__ == "__main__":
    sys.exit(main())
