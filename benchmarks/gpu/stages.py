"""The jobs of each stage, the most valuable first."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.gpu import assemblers
from benchmarks.gpu.accumulation import GEMMS
from benchmarks.gpu.calibration import LINEARS
from benchmarks.gpu.kernels import KERNELS
from benchmarks.workloads import WORKLOADS
from fp8_compile.numerics import auto
from tests.support import stand_in

_PYTEST = ("pytest", "-q", "--tb=short", "--assert=plain", "-rs", "-p", "no:cacheprovider")
_RECIPE = auto.LINEAR.recipe.name
# Seven, so that under both assemblers they all start at once on 16 cores.
DEFAULT_PATH = (
    f"{_RECIPE} on odd and dynamic shapes",
    f"{_RECIPE} in a CUDA graph",
    "llama",
    "autocast",
    "causal attention",
    "mixtral's experts",
    "stored weights",
)


@dataclass(frozen=True)
class Job:
    """One process, `python -m *command`."""

    name: str
    command: tuple[str, ...]
    needs: tuple[str, ...] = ()  # packages, without which it is skipped
    is_essential: bool = False  # and so runs when no stage or job is asked for
    variables: dict[str, str] = field(default_factory=dict)  # for its environment


def values() -> list[Job]:
    only = ["-k", "not TestValues"] if stand_in.IS_ACTIVE else []
    command = [sys.executable, "-m", *_PYTEST, "--collect-only", "tests/test_gpu.py", *only]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if listing.returncode:  # run as a job, so that the cause is in the results
        return [Job("collecting the tests", tuple(command[2:]), is_essential=True)]
    tests = [line for line in listing.stdout.splitlines() if line.startswith("tests/test_gpu.py::")]
    jobs = {job.name: job for job in (Job(x.split("::", 1)[1], (*_PYTEST, x)) for x in tests)}
    first = [replace(jobs.pop(f"test_a_step[{x}]"), is_essential=True) for x in DEFAULT_PATH]
    again = [
        replace(job, name=f"{job.name} under Triton's ptxas", variables=assemblers.tritons_own())
        for job in first
        if assemblers.differ()
    ]
    return [*first, *again, *jobs.values()]


def _steps(workload: str, *more_ways: str) -> list[Job]:
    ours = [f"fp8_compile:{way}" for way in (auto.AUTO, *WORKLOADS[workload].others)]
    essential = "inductor", "torchao:tensorwise", f"fp8_compile:{auto.AUTO}"
    return [
        Job(
            f"{workload} {way}",
            ("benchmarks.gpu.step", workload, way),
            (WORKLOADS[workload].package, *["torchao"] * way.startswith("torchao")),
            is_essential=workload == "llama" and way in essential,
        )
        for way in dict.fromkeys(("inductor", "torchao:tensorwise", *ours, *more_ways))
    ]


def steps() -> list[Job]:
    more = "torchao:rowwise", "fp8_compile:rowwise", "fp8_compile:blockwise"
    return [*_steps("llama", *more), *_steps("checkpointed"), *_steps("head")]


def more_steps() -> list[Job]:
    more = "fp8_compile:rowwise", "fp8_compile:blockwise"
    experts = [job for name in ("mixtral", "qwen3_moe") for job in _steps(name, *more)]
    return [*experts, *_steps("flux"), *_steps("selective")]


def experts() -> list[Job]:
    names = "qwen3_moe_stored", "deepseek_v3_rank", "qwen3_235b_rank", "gpt_oss"
    return [job for name in names for job in _steps(name)]


def _each(module: str, *names: str) -> Callable[[], list[Job]]:
    return lambda: [Job(name, (f"benchmarks.gpu.{module}", name)) for name in names]


STAGES: dict[str, Callable[[], list[Job]]] = {
    "values": values,
    "steps": steps,
    "kernels": _each("kernels", *KERNELS),
    "more-steps": more_steps,
    "experts": experts,
    "accumulation": _each("accumulation", *GEMMS),
    "calibration": _each("calibration", "rates", *LINEARS),
}
