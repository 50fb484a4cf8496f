"""`fp8-compile run` as a process: it is held to what `python` does with the same program."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fp8_compile import cli

ROOT = Path(__file__).parents[1]
NOTHING = "fp8-compile: Nothing was compiled"
# Importing torch takes seconds, so one process does that and forks for each command. A child
# leaves through the interpreter's own exit.
FORKER = """
import json, os, sys
from fp8_compile import cli

for line in iter(sys.stdin.readline, ""):
    folder, arguments = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.chdir(folder)
    for number in (1, 2):
        os.dup2(os.open(f"stream{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.exit(cli.main(arguments))
"""
LOOKS_AROUND = """
import atexit, pickle, sys

class Own:
    pass

print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), sys.stdout is sys.__stdout__)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
"""
QUICK = """
import os, torch, fp8_compile.backend
from tests.support.backends import quick_compiler

fp8_compile.backend.Compiler = quick_compiler
"""
TRAINS = f"""{QUICK}
layer = torch.nn.Linear(32, 32)
with torch.no_grad():
    torch.compile(layer)(torch.ones(8, 32))
os.chdir("..")
raise SystemExit(7)
"""
SHARDED = f"""{QUICK}
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()

distributed.init_process_group("gloo")
mesh = distributed.init_device_mesh("cpu", (2,))
for gathers_fp8 in (False, True):
    model = nn.Sequential(*(checkpoint_wrapper(Block(64, 64)) for _ in range(2)))
    for block in model:
        block.compile(fullgraph=True)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if gathers_fp8:
        fp8_compile.enable_fp8_all_gather(model)
    with torch.no_grad():
        model(torch.ones(16, 64))
distributed.destroy_process_group()
"""


def environment():
    return os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def forker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKER], env=environment(), **pipes) as process:
        yield process


@pytest.fixture
def run(forker, tmp_path):
    """Gives the exit code, the standard output and the lines of standard error."""

    def command(line):
        print(json.dumps([str(tmp_path), ["run", *line.split()]]), file=forker.stdin, flush=True)
        code = int(forker.stdout.readline())
        out, err = ((tmp_path / f"stream{number}").read_text() for number in (1, 2))
        return code, out, err.splitlines()

    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("tools/__main__.py --recipe x -- --re -h -m y", ""),
        ("-m tools --report", "sys.exit('out of data')"),
        ("tools", "sys.exit(5)"),
        ("tools/__main__.py", "def fail():\n    1 / 0\nfail()"),
        ("tools/__main__.py", "raise KeyboardInterrupt"),
        ("tools/__main__.py", "def broken(:"),
    ],
    ids=["arguments", "module", "folder", "traceback", "interrupt", "syntax"],
)
def test_the_program_behaves_as_under_python(run, tmp_path, line, ending):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__main__.py").write_text(LOOKS_AROUND + ending)
    command = [sys.executable, *line.split()]
    expected = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    code, out, err = run(f"--report report.html {line}")
    assert (code, out) == (expected.returncode, expected.stdout)
    assert [x for x in err if not x.startswith(NOTHING)] == expected.stderr.splitlines()
    assert sum(x.startswith(NOTHING) for x in err) == 1
    assert "</html>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_program_that_fails_leaves_its_report(run, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    (tmp_path / "options.json").write_text('{"version": 1, "recipe": "delayed", "emulate": true}')
    code, _, err = run("--options options.json --recipe=rowwise --report out.json train.py")
    assert code == 7 and not [line for line in err if "fp8" in line]
    [gemm] = json.loads((tmp_path / "out.json").read_text())["gemms"]
    assert (gemm["parameter"], gemm["recipe"]) == ("weight", "rowwise")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("torch.compile(lambda x: x + 1)(torch.ones(2))", "Nothing ran in FP8: the compiled code"),
        ("torch.compiler.set_stance('default')", "set_stance, which undoes ours"),
    ],
)
def test_a_run_without_fp8_says_why(run, tmp_path, program, words):
    (tmp_path / "train.py").write_text(QUICK + program)
    code, _, err = run("train.py")
    assert code == 0 and words in err[-1]


@pytest.mark.slow
def test_the_report_survives_a_closed_log_and_a_new_folder(run, tmp_path):
    (tmp_path / "train.py").write_text("import sys\nwith open('log', 'w') as sys.stderr: pass")
    (tmp_path / "link.html").symlink_to("kept.html")
    for given, written in (("new/report.html",) * 2, ("link.html", "kept.html")):
        code, _, [line] = run(f"--report {given} train.py")
        assert code == 0 and line.startswith(NOTHING)
        assert "</html>" in (tmp_path / written).read_text()


@pytest.mark.slow
def test_a_recipe_that_the_program_overrules_for_some_layers_is_warned_of(run, tmp_path):
    own = "torch.compile(layer, backend='fp8', options={'layer_recipes': {'*': 'tensorwise'}})"
    (tmp_path / "train.py").write_text(TRAINS.replace("torch.compile(layer)", own))
    _, _, err = run("--recipe rowwise train.py")
    assert any("layer_recipes={'*': 'tensorwise'}, which is kept" in line for line in err)


@pytest.mark.slow
def test_a_missing_module_is_named(run):
    code, _, [line] = run("-m json.absent")
    assert code == 2 and "There is no module 'json.absent'" in line


@pytest.mark.slow
def test_torchrun_with_fsdp2(tmp_path):
    (tmp_path / "train.py").write_text(SHARDED)
    options = {"version": 1, "emulate": True, "layer_recipes": {"1": "rowwise"}}
    (tmp_path / "options.json").write_text(json.dumps(options))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    line = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port} -m fp8_compile run "
    line += "--options options.json --report rank{rank}.jsonl train.py"
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, env=environment(), check=True)
    for rank in range(2):
        rows = map(json.loads, (tmp_path / f"rank{rank}.jsonl").read_text().splitlines())
        assert [(row["fqn"], row["recipe"], row["gathers"]) for row in rows] == [
            (name, recipe, gathers)
            for gathers in ({}, {"weight": "FP8"})
            for name, recipe in (("0", "tensorwise"), ("1", "rowwise"))
        ]


@pytest.mark.slow
def test_only_rank_0_writes_a_report_without_a_rank_in_its_name(run, tmp_path):
    (tmp_path / "train.py").write_text("import os\nos.environ['RANK'] = '1'")
    assert run("--report report.txt train.py")[0] == 0
    assert not (tmp_path / "report.txt").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no program to run"),
        ("--recipe rowwise -m", "no program to run"),
        ("absent.py", "Cannot read absent.py"),
        (".", "has no __main__.py"),
        ("--options absent.json train.py", "Cannot read absent.json"),
        ("--options typo.json train.py", "Did you mean 'recipe'?"),
        ("--options good.json --report good.json train.py", "would replace the options"),
        ("--report train.py/new/report.html train.py", "Cannot write"),
        ("-u train.py", "python -u -m fp8_compile run"),
        ("--report train.py train.py", "End its name in .html, .json"),
    ],
)
def test_a_mistake_stops_it_before_the_program_starts(line, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("print('started')")
    Path("typo.json").write_text('{"version": 1, "recipie": "rowwise"}')
    Path("good.json").write_text('{"version": 1}')
    assert cli.main(["run", *line.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and words in err and err.count("\n") == 1
