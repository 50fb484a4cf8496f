"""Check and time fp8_compile on this GPU. With no FP8 GPU, rehearse on the stand-in driver."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.compare import machine
from benchmarks.gpu import assemblers
from benchmarks.gpu.job import DEVICE
from benchmarks.gpu.stages import STAGES, Job
from benchmarks.gpu.tables import VERSION, Row
from fp8_compile.files import write_json
from fp8_compile.hardware.targets import detect
from tests.support import stand_in
from tests.support.stand_in import build

SECONDS = 500  # which leaves 40 of nine minutes for unpacking wheels and importing torch


def run(job: Job, environment: dict[str, str], deadline: float) -> Row:
    """What the job published, and its "error" or why it was "skipped" if it did not finish."""
    if missing := [package for package in job.needs if not find_spec(package)]:
        return {"skipped": f"{missing[0]} is not installed; run `make wheels` beforehand"}
    start, command = time.monotonic(), [sys.executable, "-m", *job.command]
    if start >= deadline:
        return {"skipped": "out of time"}
    try:
        done = subprocess.run(
            command, env=environment | job.variables, capture_output=True, timeout=deadline - start
        )
        output = done.stdout.decode()
        ending = {"error": (output + done.stderr.decode())[-6000:]} if done.returncode else {}
    except subprocess.TimeoutExpired as timeout:
        output, ending = (timeout.stdout or b"").decode(), {"skipped": "out of time"}
    if skip := re.search(r"^SKIPPED .*", output, re.MULTILINE):  # as pytest reports it
        ending = {"skipped": skip[0]}
    row: Row = {"job_seconds": round(time.monotonic() - start)}
    for line in re.findall(r'^\{".*\}$', output, re.MULTILINE):
        row |= json.loads(line)
    return row | ending


def earlier_stages(path: Path, header: Row) -> dict[str, dict[str, Row]]:
    """What `path` holds from this machine, so that stages started one by one add up."""
    try:
        earlier = json.loads(path.read_bytes())
        return earlier["stages"] if all(earlier[key] == header[key] for key in header) else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def chosen_stages(args: argparse.Namespace) -> Iterator[tuple[str, list[Job], float]]:
    """Each stage in turn, with the jobs that are asked for and the deadline of the whole run."""
    is_short = not (args.stage or args.only)
    names = STAGES if not args.stage or "all" in args.stage else args.stage
    deadline = time.monotonic() + (args.seconds or SECONDS * (1 if is_short else len(names)))
    for name in names:
        jobs = [job for job in STAGES[name]() if re.search(args.only, job.name)]
        if jobs := [job for job in jobs if job.is_essential or not is_short]:
            yield name, jobs, deadline


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stage",
        action="append",
        choices=[*STAGES, "all"],
        help="by default, the default path's values and llama's step",
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the jobs whose names match")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"the run's limit: by default {SECONDS}, times any stages asked for",
    )
    # Some cores stay free, for the job that is timing its host code.
    parser.add_argument("--workers", type=int, default=max(2, len(os.sched_getaffinity(0)) - 2))
    return parser.parse_args(arguments)


def main() -> int:
    args = parse_arguments()
    if not stand_in.IS_ACTIVE and not (torch.cuda.is_available() and detect(DEVICE).native):
        print("No GPU with FP8 units: rehearsing on the stand-in. Its figures mean nothing.")
        os.execve(sys.executable, sys.orig_argv, build.environment())
    stages: dict[str, dict[str, Row]] = {}
    results = {"version": VERSION, "rehearsal": stand_in.IS_ACTIVE, "machine": machine("cuda")}
    if not (torch.version.hip or assemblers.differ()):
        print("torch uses Triton's own assembler here, so values are checked once.")
    kept = earlier_stages(args.output, results)
    with ThreadPoolExecutor(args.workers) as pool:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs are the parallel work
        # One stage at a time, as the checks of values would disturb a timing.
        for stage, jobs, deadline in chosen_stages(args):
            rows = stages[stage] = {job.name: {"skipped": "interrupted"} for job in jobs}
            running = {pool.submit(run, job, environment, deadline): job.name for job in jobs}
            for finished in as_completed(running):
                row = rows[running[finished]] = finished.result()
                print(f"{stage}: {running[finished]}: {_summary(row)}", flush=True)
                kept[stage] = kept.get(stage, {}) | rows
                write_json(args.output, results | {"stages": kept})
    every = [row for rows in stages.values() for row in rows.values()]
    failed, skipped = (sum(key in row for row in every) for key in ("error", "skipped"))
    if not every:
        print(f"No job's name matches {args.only!r}.")
        return 2
    print(f"Of {len(every)} jobs, {failed} failed and {skipped} were skipped. See {args.output}.")
    return int(bool(failed or skipped))


def _summary(row: Row) -> str:
    if "error" in row:
        return "FAILED\n" + "\n".join(row["error"].splitlines()[-8:])
    if "skipped" in row:
        return f"SKIPPED, {row['skipped']}"
    return ", ".join(f"{key} {x:.4g}" for key, x in row.items() if isinstance(x, int | float))


if __name__ == "__main__":
    sys.exit(main())
