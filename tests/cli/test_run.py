"""`fp8-compile run` as a process: it is held to what `python` does with the same program."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fp8_compile import cli

ROOT = Path(__file__).parents[2]
NOTHING = "fp8-compile: Nothing was compiled"
# Importing torch takes seconds, so one process does that and forks for each command. A child
# leaves through the interpreter's own exit.
FORKER = """
import json, os, sys, torch.distributed.fsdp, torch._inductor.compile_fx
from fp8_compile import cli

with torch.no_grad():  # imports the rest; a fork could not use autograd's threads
    torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2))
torch.compiler.reset()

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
        return super().forward(x).tanh()

distributed.init_process_group("gloo")
mesh, results = distributed.init_device_mesh("cpu", (2,)), []
for way in ("plain", "unasked", "asked"):
    torch.manual_seed(0)
    model = nn.Sequential(*(checkpoint_wrapper(Block(64, 64)) for _ in range(2)))
    for block in model:
        block.compile(fullgraph=True, options={{"all_gather": way != "plain"}})
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if way == "asked":
        fp8_compile.enable_fp8_all_gather(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    torch.manual_seed(distributed.get_rank())
    for _ in range(3):
        model(torch.randn(16, 64, requires_grad=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    results.append([each.full_tensor() for each in model.parameters()])
torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
distributed.destroy_process_group()
"""
WORKER = f"""{QUICK}
def work(rank):
    os.environ["RANK"] = str(rank)
    with torch.no_grad():
        torch.compile(torch.nn.Linear(32, 32), backend="eager")(torch.ones(8, 32))
"""
LIGHTNING = f"""{QUICK}
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)
        self.layer.forward = torch.compile(self.layer.forward)

    def training_step(self, x):
        return self.layer(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

one = torch.ones(())
assert torch.cond(one > 0, torch.sin, torch.cos, (one,)) == one.sin()
lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=2, barebones=True
).fit(Module(), torch.utils.data.DataLoader(torch.randn(32, 32), batch_size=8))
"""
ACCELERATE = f"""{QUICK}
import accelerate

accelerator = accelerate.Accelerator()
model = accelerator.prepare(torch.nn.Linear(32, 32))
accelerator.backward(model(torch.ones(8, 32)).sum())
accelerator.end_training()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def recipes_in(path):
    return {row["recipe"] for row in map(json.loads, path.read_text().splitlines())}


def ours(lines):
    return [line.removeprefix("fp8-compile: ") for line in lines if line.startswith("fp8-compile")]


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
        ("-m tools", "1 / 0"),
        ("tools/__main__.py", "raise KeyboardInterrupt"),
        ("tools/__main__.py", "def broken(:"),
    ],
    ids=["arguments", "module", "folder", "traceback", "module's traceback", "interrupt", "syntax"],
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
    assert code == 7 and ours(err) == ["1 of 1 weight GEMMs in FP8 (100%), under rowwise."]
    written = json.loads((tmp_path / "out.json").read_text())
    [gemm] = written["gemms"]
    assert written["options"]["recipe"] == "rowwise"
    assert (gemm["parameter"], gemm["recipe"]) == ("weight", "rowwise")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("torch.compile(lambda x: x + 1)(torch.ones(2))", "Nothing ran in FP8: the compiled code"),
        (
            "torch._dynamo.config.recompile_limit = 1\n"
            "net = torch.compile(torch.nn.Sequential(torch.nn.Linear(32, 32)))\n"
            "net(torch.ones(8, 32)), net(torch.ones(1, 8, 32))",
            "Past Dynamo's recompile limit, calls of",
        ),
        (
            "def main():\n"
            "    net = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))\n"
            "    net[0] = torch.compile(net[0])\n"
            "    net(torch.ones(8, 32))\n"
            "main(), torch.compiler.reset(), __import__('gc').collect()",
            "outside compiled code, in high precision: '1.weight'.",
        ),
    ],
    ids=["no GEMM", "recompile limit", "layer outside"],
)
def test_the_last_line_says_what_was_not_in_fp8(run, tmp_path, program, words):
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
@pytest.mark.parametrize(
    "command",
    [
        "{ours} torchrun {torchrun} train.py",
        pytest.param(
            "-m torch.distributed.run {torchrun} {ours} train.py", marks=pytest.mark.thorough
        ),
    ],
    ids=["launcher inside", "launcher outside"],
)
def test_torchrun_with_fsdp2_gathers_in_fp8_and_changes_no_bit(tmp_path, command):
    (tmp_path / "train.py").write_text(SHARDED)
    options = {"version": 1, "emulate": True, "layer_recipes": {"1": "delayed"}}
    (tmp_path / "options.json").write_text(json.dumps(options))
    line = command.format(
        ours="-m fp8_compile run --options options.json --report rank{rank}.jsonl",
        torchrun=f"--nproc-per-node 2 --master-port {free_port()}",
    )
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, env=environment(), check=True)
    for rank in range(2):
        rows = map(json.loads, (tmp_path / f"rank{rank}.jsonl").read_text().splitlines())
        assert [(x["fqn"], x["recipe"], x["gathers"]) for x in rows if x["gemm"] == "output"] == [
            (name, recipe, gathers)
            for gathers in ({}, {"weight": "FP8"}, {"weight": "FP8"})
            for name, recipe in (("0", "tensorwise"), ("1", "delayed"))
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "launcher"),
    [
        pytest.param(LIGHTNING, "", marks=pytest.mark.thorough),
        pytest.param(
            ACCELERATE,
            "accelerate launch --multi_gpu --num_processes 2 --dynamo_backend inductor "
            "--main_process_port {port}",
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["lightning", "accelerate"],
)
def test_a_trainers_two_ranks(run, tmp_path, program, launcher):
    on_the_cpu = "import os\nos.environ['ACCELERATE_USE_CPU'] = 'true'\n"
    (tmp_path / "train.py").write_text(on_the_cpu + program)
    launcher = launcher.format(port=free_port())
    code, _, err = run(f"--recipe rowwise --report rank{{rank}}.jsonl {launcher} train.py")
    assert code == 0, err
    assert ours(err) == [
        "In each of 2 processes: 2 of 2 weight GEMMs in FP8 (100%), under rowwise."
    ]
    assert [recipes_in(tmp_path / f"rank{rank}.jsonl") for rank in range(2)] == [{"rowwise"}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("spawn", "forkserver"))],
)
def test_multiprocessing_is_covered_and_its_report_is_kept(run, tmp_path, method):
    start = f"torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})"
    (tmp_path / "train.py").write_text(f"{WORKER}\nif __name__ == '__main__':\n    {start}")
    code, _, err = run("--recipe rowwise --report report.jsonl train.py")
    assert code == 0 and recipes_in(tmp_path / "report.jsonl") == {"rowwise"}
    assert ours(err) == [
        "In each of 2 processes: 1 of 1 weight GEMMs in FP8 (100%), under rowwise."
    ]


@pytest.mark.slow
def test_a_program_that_starts_itself_again_as_another_rank(run, tmp_path):
    again = "sys.argv[1:] or subprocess.Popen([sys.executable, *sys.argv, '1'], **piped).wait()"
    start = "import subprocess, sys\npiped = {'stderr': subprocess.DEVNULL}"
    (tmp_path / "train.py").write_text(f"{WORKER}\n{start}\n{again}\nwork(len(sys.argv) - 1)")
    code, _, err = run("--recipe rowwise --report rank{rank}.jsonl train.py")
    assert code == 0 and ours(err)[0].startswith("In each of 2 processes: 1 of 1")
    assert [recipes_in(tmp_path / f"rank{rank}.jsonl") for rank in range(2)] == [{"rowwise"}] * 2


@pytest.mark.slow
def test_a_child_imports_nothing_of_ours_and_keeps_its_own_sitecustomize(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWN = 1")
    (tmp_path / "child.py").write_text(
        "import sitecustomize, sys\n"
        "print(sitecustomize.OWN, sys.modules.keys() & {'torch', 'fp8_compile'})"
    )
    (tmp_path / "train.py").write_text(
        "import os, subprocess, sys\n"
        "os.environ['PYTHONPATH'] += os.pathsep + 'site'\n"
        "subprocess.run([sys.executable, 'child.py'])"
    )
    skipped = [f"model.layers.{number}.mlp" for number in range(10_000)]
    (tmp_path / "long.json").write_text(json.dumps({"version": 1, "skip": skipped}))
    assert run("--options long.json train.py")[:2] == (0, "1 set()\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("terminate()\nprint('survived')", (-signal.SIGTERM, "")),
        (
            # Python runs no handler during this call, as during a collective.
            "import ctypes, threading\n"
            "libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)\n"
            "threading.Timer(0.5, terminate).start()\n"
            "libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)",
            (-signal.SIGTERM, ""),
        ),
        (
            "print(signal.signal(signal.SIGTERM, lambda *_: print('own')).name)\n"
            "terminate(), time.sleep(0.5)",
            (0, "SIG_DFL\nown\n"),
        ),
        (
            "import multiprocessing\n"
            "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,))\n"
            "child.start(), time.sleep(0.5), child.terminate(), child.join()\n"
            "time.sleep(0.5), print(child.exitcode)",
            (0, "-15\n"),
        ),
    ],
    ids=["at once", "blocked", "own handler", "of a fork"],
)
def test_sigterm_does_what_it_does_under_python_and_leaves_a_report(
    run, tmp_path, ending, expected
):
    start = "import signal, time\nterminate = lambda: os.kill(os.getpid(), signal.SIGTERM)"
    (tmp_path / "train.py").write_text(f"{WORKER}\nwork(0)\n{start}\n{ending}")
    code, out, err = run("--report report.jsonl train.py")
    assert (code, out) == expected and recipes_in(tmp_path / "report.jsonl") == {"speculative"}
    assert ours(err) == ["1 of 1 weight GEMMs in FP8 (100%), under speculative."]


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
