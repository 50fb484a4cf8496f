"""How `make gpu-check` runs a job, and the page that is made from its results."""

import json
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import assemblers, check, stages, tables
from benchmarks.gpu.stages import Job
from fp8_compile._torch.inductor import cache_directory
from tests.support.gpu_cases import CASES


@pytest.mark.parametrize(
    ("ending", "seconds", "outcome"),
    [
        ("", 60, {}),
        ("raise SystemExit('no memory')", 60, {"error": '{"us": 2.5}\nno memory\n'}),
        ("import time; time.sleep(60)", 2, {"skipped": "out of time"}),
        ("print('SKIPPED [1] no peft')", 60, {"skipped": "SKIPPED [1] no peft"}),
    ],
)
def test_a_job_keeps_what_it_published_however_it_ends(tmp_path, ending, seconds, outcome):
    (tmp_path / "timed.py").write_text(f"print('{{\"us\": 2.5}}', flush=True)\n{ending}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    row = check.run(Job("timed", ("timed",)), environment, time.monotonic() + seconds)
    assert row == {"job_seconds": row["job_seconds"], "us": 2.5} | outcome


def test_a_missing_package_is_named():
    row = check.run(Job("flux", ("timed",), needs=("absent_package",)), {}, time.monotonic() + 9)
    assert row["skipped"].startswith("absent_package is not installed")


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """The jobs of a command line, on an H100 whose torch brings an assembler."""
    listing = "\n".join(f"tests/test_gpu.py::test_a_step[{name}]" for name in CASES)
    collected = subprocess.CompletedProcess([], 0, listing)
    monkeypatch.setattr(
        stages, "subprocess", SimpleNamespace(run=lambda *_, **__: collected, PIPE=0)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(assemblers, "TORCHS", tmp_path / "ptxas")
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    assemblers.TORCHS.touch()
    return lambda *line: list(check.chosen_stages(check.parse_arguments(list(line))))


def test_with_no_arguments_the_default_path_comes_first_under_both_assemblers_then_llama(plan):
    (first, values, deadline), (second, steps, same_deadline) = plan()
    assert (first, second) == ("values", "steps")
    assert deadline == same_deadline < time.monotonic() + 9 * 60 - 30
    assert len(values) <= 16 - 2, "some would wait for a core"
    usual, again = values[: len(values) // 2], values[len(values) // 2 :]
    assert [job.command for job in usual] == [job.command for job in again]
    assert not any(job.variables for job in usual) and all(job.variables for job in again)
    ways = ["inductor", "torchao:tensorwise", "fp8_compile:auto"]
    assert [job.name for job in steps] == [f"llama {way}" for way in ways]
    assemblers.TORCHS.unlink()
    assert plan()[0][1] == usual


def test_the_other_jobs_run_if_they_are_named(plan):
    assert [stage for stage, *_ in plan("--stage", "all")] == list(stages.STAGES)
    [(_, values, _)] = plan("--stage", "values")
    assert len(values) == len(CASES) + len(stages.DEFAULT_PATH)
    [(stage, [job], deadline)] = plan("--only", "^rates", "--seconds", "5")
    assert (stage, job.name) == ("calibration", "rates") and deadline < time.monotonic() + 5


def test_a_job_under_tritons_assembler_has_it_and_caches_of_its_own(tmp_path):
    (tmp_path / "show.py").write_text(
        "import json, os; from triton import knobs\n"
        "caches = [knobs.cache.dir, os.environ['TORCHINDUCTOR_CACHE_DIR']]\n"
        "print(json.dumps({'ptxas': knobs.nvidia.ptxas.path, 'caches': caches}))"
    )
    usual = {"TRITON_PTXAS_PATH": f"{assemblers.TRITONS}-blackwell", "PYTHONPATH": str(tmp_path)}
    usual |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(cache_directory()))
    job = Job("show", ("show",), variables=assemblers.tritons_own())
    row = check.run(job, os.environ | usual, time.monotonic() + 60)
    assert row["ptxas"] == str(assemblers.TRITONS) and str(cache_directory()) not in row["caches"]


def written(path, stages, **changes):
    run = {"version": 2, "rehearsal": False, "machine": {"device": "A GPU", "torch": "2.11"}}
    path.write_text(json.dumps(run | {"stages": stages} | changes))
    return str(path)


def test_the_page_joins_runs_and_shows_what_did_not_finish(tmp_path):
    steps = {
        "llama inductor": {"step_ms": 40.0, "attention": "cudnn"},
        "llama torchao:tensorwise": {"skipped": "out of time"},
        "llama fp8_compile:tensorwise": {"error": "..."},
    }
    first = written(tmp_path / "1.json", {"steps": steps, "values": {"a": {}, "b": {"error": ""}}})
    later = {"steps": {"llama fp8_compile:tensorwise": {"step_ms": 32.0}}}
    later["accumulation"] = {"grad_input": {"fast_us": 100.0, "promoted_us": 115.0}}
    tables.main([first, written(tmp_path / "2.json", later), "--output", str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text()
    assert "Timed on A GPU (torch 2.11)" in page and "1 of 2 checks" in page
    assert "| llama fp8_compile tensorwise | 32.00 | 1.25x |  |" in page
    assert "| llama torchao tensorwise (skipped) |" in page and "| grad_input | 1.15x |" in page


def test_a_rehearsal_never_becomes_a_page(tmp_path):
    results = written(tmp_path / "run.json", {}, rehearsal=True)
    with pytest.raises(SystemExit, match="rehearsal"):
        tables.main([results, "--output", str(tmp_path / "page.md")])
    assert not (tmp_path / "page.md").exists()
