"""The stand-in driver notices what it must, and `explain` picks attention as torch does on it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.stand_in import build
from tests.support.turns import thorough

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(not (torch.version.cuda or "").startswith("13."), reason="needs CUDA 13"),
]

OBSERVE = """
import torch
from tests.support.stand_in import process

x, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
x @ x
with process.observed() as seen:
    (x @ x).neg()
assert (len(seen.launches), seen.journal["gemm"], seen.journal["wait"]) == (1, ["plain"], [])
with process.observed() as seen:
    x[0, 0].item()
assert seen.journal["wait"]
with torch.cuda.graph(graph):
    x.neg().neg()
with process.observed() as seen:
    graph.replay()
assert (len(seen.launches), seen.journal["replay"]) == (2, ["graph"])
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x[0, 0].item()
except RuntimeError:
    pass
else:
    raise AssertionError("a capture may not wait for the device")
"""
ATTENTION = """
import itertools, sys
import torch
from torch.nn.attention import SDPBackend
from fp8_compile.offline import attention_rules as rules

def empty(*shape, dtype, trains=False):
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=trains)

widths = [(n, n) for n in (6, 20, 64, 128, 160, 192, 224, 256, 512)] + [(192, 128), (64, 128)]
wrong, chosen = [], set()
for case in itertools.product(
    (torch.bfloat16, torch.float32), widths, (4, 2), ((64, 64), (1, 64), (7, 70), (64, 1)),
    (None, (), (1,), (2, 1), "causal", "learned"), (0.0, 0.1, 0.25), (False, True),
):
    dtype, (width, value_width), heads, (queries, keys), masking, dropout, trains = case
    q = empty(2, 4, queries, width, dtype=dtype, trains=trains)
    k, v = (empty(2, heads, keys, n, dtype=dtype) for n in (width, value_width))
    mask, is_causal = None, masking == "causal"
    if masking is not None and not is_causal:
        leading = (2, 1) if masking == "learned" else masking
        mask = empty(*leading, queries, keys, dtype=dtype, trains=masking == "learned")
    real = torch._fused_sdp_choice(q, k, v, mask, dropout, is_causal, enable_gqa=heads != 4)
    ours = rules.kernel_for(rules.Attention(q, k, v, mask, dropout, is_causal, sys.argv[1]))
    chosen.add(ours)
    if not SDPBackend(real).name.lower().startswith(ours):
        wrong.append((case, SDPBackend(real).name, ours))
assert not wrong, (len(wrong), wrong[:: len(wrong) // 8 + 1])
assert len(chosen) == (3 if sys.argv[1] in ("sm89", "sm120") else 4)
"""


def run_on_stand_in(script, capability):
    done = subprocess.run(
        [sys.executable, "-c", script, f"sm{capability}"], env=build.environment(capability),
        cwd=Path(__file__).parents[2], capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]


GROUPED_MX = """
import torch
import fp8_compile
from tests import test_gpu
from tests.support import gpu_cases

case = gpu_cases.CASES["mxfp8 experts of odd sizes"]
model, calls = case.build()
_, observations = test_gpu.run_on_device(case, model, calls, torch.device("cuda"))
assert {gemm.kernel for gemm in fp8_compile.report().gemms} == {"vendor"}
for seen in observations:  # MSLK sets each call's groups up in a kernel of their own
    assert sum("set_grouped_gemm_args" in name for name in seen.journal["kernel"]) == 3
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_torchs_own_checks_pass_mx_experts_on_to_its_kernel_for_sm100():
    run_on_stand_in(GROUPED_MX, 100)


def test_it_sees_launches_waits_and_graphs():
    run_on_stand_in(OBSERVE, 90)


@pytest.mark.parametrize(
    "capability", [90, *(thorough(n, marks=pytest.mark.slow) for n in (89, 100, 120))]
)
def test_explain_picks_the_attention_that_torch_picks(capability):
    run_on_stand_in(ATTENTION, capability)
