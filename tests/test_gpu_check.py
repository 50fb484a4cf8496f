"""How `make gpu-check` runs a job, and the page that is made from its results."""

import json
import os
import time

import pytest

from benchmarks.gpu import check, tables
from benchmarks.gpu.stages import Job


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
