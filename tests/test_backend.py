"""The backend as torch.compile sees it: discovery, Inductor's options, caches, logs and DDP."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import fp8_compile
from fp8_compile import pipeline
from fp8_compile._torch import inductor
from tests.support import oracle
from tests.support.backends import quick, real

pytestmark = pytest.mark.core

FRESH_PROCESS = """
import sys
{prelude}
import torch
model = torch.nn.Sequential(torch.nn.Linear(32, 16, bias=False))
for rows in (8, 8):
    x = torch.randn(rows, 32)
    y = torch.compile(model, backend="fp8", fullgraph=True, dynamic=False)(x)
assert 0.01 < (y - model(x)).norm() / y.norm() < 0.1
print(sys.modules["fp8_compile"].report())
"""


def run_fresh(directory, prelude="", **environment):
    command = [sys.executable, "-c", FRESH_PROCESS.format(prelude=prelude)]
    done = subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "2 of 2 GEMMs in FP8" in done.stdout
    return done.stderr


def test_found_with_no_import_and_logged_pass_by_pass(tmp_path):
    log = run_fresh(tmp_path, TORCH_LOGS="+fp8_compile,output_code")
    assert log.count("accuracy work, not speed") == 1
    passes = [line.split("Graph after ")[1] for line in log.splitlines() if "Graph after" in line]
    in_order = [
        each.name for s in (*pipeline.JOINT, *pipeline.partitioned(None)) for each in s.passes
    ]
    assert passes[: len(in_order)] == [f"{name}:" for name in in_order]
    assert "inline:" in passes
    code = [line for line in log.splitlines() if "output_code" in line and "#" not in line]
    assert any("empty_strided_cpu" in line and "torch.float8_e4m3fn" in line for line in code)
    assert any("= torch.ops.fp8.matmul" in line for line in code)


def test_the_cpu_path_needs_no_triton(tmp_path):
    run_fresh(tmp_path, prelude="sys.modules['triton'] = None")


def test_inductor_options_and_passes_work_and_leave_no_trace():
    layer, x, seen = nn.Linear(32, 16, bias=False), torch.randn(8, 32), []

    def theirs(graph):
        seen.append((inductor_config.max_autotune, inductor_config.epilogue_fusion))

    before = inductor_config.get_config_copy(), torch._functorch.config.get_config_copy()
    options = {"mode": "max-autotune-no-cudagraphs", "epilogue-fusion": False, "emulate": True}
    with torch.no_grad():
        for arguments in ({"options": options}, {"mode": "reduce-overhead"}):
            with inductor_config.patch(joint_custom_pre_pass=theirs):
                y = torch.compile(layer, backend="fp8", **arguments)(x)
            oracle.assert_matches(y, oracle.linear(x, layer.weight, y, "speculative")[0])
    assert seen == [(True, False), (False, True)]
    assert (inductor_config.get_config_copy(), torch._functorch.config.get_config_copy()) == before


def test_the_report_and_the_results_are_the_same_on_a_warm_cache():
    model, x = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 16)), torch.randn(8, 32)

    def run(**options):
        torch._dynamo.reset()
        fp8_compile.reset()
        counters.clear()
        y = real(model, recipe="mxfp8", **options)(x)
        y.sum().backward()
        return y.tolist(), fp8_compile.report().gemms

    first = run(skip="1")
    assert run(skip="1") == first and counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert [gemm.converted for gemm in first[1]] == [True, True, False, False, False]
    other = run(skip="0")
    assert other[0] != first[0]
    assert [gemm.converted for gemm in other[1]] == [False, False, True, True, True]
    # As after copying Inductor's cache from another machine, or a crash while writing.
    for file in filter(Path.is_file, (inductor.cache_directory() / "fp8_compile").iterdir()):
        file.write_text("[[")
    assert run(skip="1") == first


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["mxfp8", "delayed"])
def test_ddp_compiles_a_graph_for_each_bucket(process_group, name):
    torch.manual_seed(0)

    class Model(nn.Sequential):
        def forward(self, x):  # under DDP, Dynamo does not start a graph in torch's own modules
            return super().forward(x)

    model = Model(nn.Embedding(100, 512), nn.Linear(512, 512), nn.Linear(512, 512))
    model.append(nn.Linear(512, 100))
    tokens = torch.randint(100, (8,))
    quick(model, recipe=name, skip="2")(tokens).square().sum().backward()
    expected, blank = [p.grad for p in model.parameters()], fp8_compile.state_dict(model)
    model.zero_grad()
    fp8_compile.load_state_dict(
        model, blank | {k: v * 0 for k, v in blank.items() if "weight" in k}
    )
    fp8_compile.reset()
    counters.clear()
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    real(parallel, recipe=name, skip="2")(tokens).square().sum().backward()
    assert counters["aot_autograd"]["total"] > 1
    for parameter, wanted in zip(model.parameters(), expected, strict=True):
        oracle.assert_matches(parameter.grad, wanted)
    outputs = [g for g in fp8_compile.report().gemms if g.gemm == "output"]
    assert [(g.fqn, g.converted) for g in outputs] == [("1", True), ("2", False), ("3", False)]
    torch.testing.assert_close(fp8_compile.state_dict(parallel), blank)


def test_only_one_package_imports_private_torch():
    package = Path(fp8_compile.__file__).parent
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            private = [name for name in names if name.startswith("torch") and "._" in name]
            assert not private or path.parent.name == "_torch", path
