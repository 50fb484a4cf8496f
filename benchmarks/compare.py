"""Time several ways of running a workload side by side, each in a process of its own."""

import argparse
import json
import platform
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.step_time import WORKLOADS


def machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    packages = ("triton", "torchao", "transformers")
    versions = {each: metadata.version(each) for each in packages if find_spec(each)}
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    } | versions


def time_way(workload: str, way: str, device: str) -> dict[str, Any]:
    """The figures of `step_time.py`, or why there are none."""
    if way.startswith("torchao") and not find_spec("torchao"):
        return {"skipped": "torchao is not installed"}
    command = [sys.executable, "-m", "benchmarks.step_time", workload, way, device]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr[-4000:]}
    return json.loads(done.stdout.splitlines()[-1])


def describe(way: str, result: dict[str, Any], baseline: dict[str, Any]) -> str:
    if "step_ms" not in result:
        return f"{way:32}{result.get('skipped') or result['error']}"
    ratio = f"  {baseline['step_ms'] / result['step_ms']:.2f}x" if "step_ms" in baseline else ""
    return f"{way:32}{result['step_ms']:9.2f} ms{ratio}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="mlp")
    parser.add_argument("--device", default="cpu")
    default = ["torchao:tensorwise", "fp8_compile:tensorwise", "inductor"]
    parser.add_argument("ways", nargs="*", default=default, help="speed-ups are over the first")
    args = parser.parse_args()
    print(f"Median step of {args.workload}, timed on {machine(args.device)}")
    results = []
    for way in args.ways:
        results.append(time_way(args.workload, way, args.device))
        print(describe(way, results[-1], results[0]), flush=True)
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
