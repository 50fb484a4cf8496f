"""The jobs of each stage, the most valuable first."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu.accumulation import GEMMS
from benchmarks.gpu.calibration import LINEARS
from benchmarks.gpu.kernels import KERNELS
from benchmarks.workloads import WORKLOADS
from tests.support import stand_in

_PYTEST = ("pytest", "-q", "--tb=short", "--assert=plain", "-rs", "-p", "no:cacheprovider")


@dataclass(frozen=True)
class Job:
    """One process, `python -m *command`."""

    name: str
    command: tuple[str, ...]
    needs: tuple[str, ...] = ()  # packages, without which it is skipped


def values() -> list[Job]:
    only = ["-k", "not TestValues"] if stand_in.IS_ACTIVE else []
    command = [sys.executable, "-m", *_PYTEST, "--collect-only", "tests/test_gpu.py", *only]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if listing.returncode:  # run as a job, so that the cause is in the results
        return [Job("collecting the tests", tuple(command[2:]))]
    tests = [line for line in listing.stdout.splitlines() if line.startswith("tests/test_gpu.py::")]
    return [Job(test.split("::", 1)[1], (*_PYTEST, test)) for test in tests]


def _steps(workload: str, *more_ways: str) -> list[Job]:
    ours = [f"fp8_compile:{recipe}" for recipe in ("tensorwise", WORKLOADS[workload].faster[-1])]
    return [
        Job(
            f"{workload} {way}",
            ("benchmarks.gpu.step", workload, way),
            (WORKLOADS[workload].package, *["torchao"] * way.startswith("torchao")),
        )
        for way in ("inductor", "torchao:tensorwise", *ours, *more_ways)
    ]


def steps() -> list[Job]:
    more = (
        "torchao:rowwise",
        *(f"fp8_compile:{r}" for r in ("delayed", "rowwise", "blockwise", "speculative+triton")),
    )
    return [*_steps("llama", *more), *_steps("checkpointed"), *_steps("head")]


def more_steps() -> list[Job]:
    more = "fp8_compile:rowwise", "fp8_compile:blockwise"
    experts = [job for name in ("mixtral", "qwen3_moe") for job in _steps(name, *more)]
    return [*experts, *_steps("flux"), *_steps("selective")]


def _each(module: str, *names: str) -> Callable[[], list[Job]]:
    return lambda: [Job(name, (f"benchmarks.gpu.{module}", name)) for name in names]


STAGES: dict[str, Callable[[], list[Job]]] = {
    "values": values,
    "steps": steps,
    "kernels": _each("kernels", *KERNELS),
    "more-steps": more_steps,
    "accumulation": _each("accumulation", *GEMMS),
    "calibration": _each("calibration", "rates", *LINEARS),
}
