"""Tile programs inside our GEMM, against the same GEMM with its casts in kernels of their own."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import FeedForward
from fp8_compile.passes.lower import epilogues
from tests.support import ahead_of_time
from tests.support.backends import Interpreted, step
from tests.support.turns import thorough

BF16 = torch.bfloat16
slow = pytest.mark.slow


class Residual(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def fused_gemms(code):
    """The steps of each GEMM that takes its product further."""
    gemms = (source for name, source in ahead_of_time.kernels(code) if name.startswith("fp8_gemm"))
    return [source for source in gemms if " = Round(value=" in source]


def results_of(model, recipe, calls, **options):
    model = copy.deepcopy(model)
    compiled = Interpreted(model, recipe=recipe, gemm="triton", **options)
    return [step(model, compiled, *call) for call in calls], compiled.codes


@pytest.mark.parametrize(
    ("build", "recipe", "tokens", "wanted"),
    [
        pytest.param(FeedForward, "speculative", [150] * 2, "Quantize", marks=pytest.mark.core),
        (Residual, "tensorwise", [150], "Amax"),
        pytest.param(FeedForward, "blockwise", [150], "Quantize", marks=slow),
        pytest.param(FeedForward, "rowwise", [150, 70], "Amax", marks=slow),
        thorough(Residual, "delayed", [150, 70, 70], "Quantize", marks=slow),
    ],
)
def test_the_results_are_those_of_the_unfused_graph(build, recipe, tokens, wanted):
    model = build(48, 144).to(BF16)
    calls = [torch.randn(2, 1, count, 48, dtype=BF16) for count in tokens]
    fused, codes = results_of(model, recipe, calls)
    torch.compiler.reset()
    with mock.patch.object(epilogues, "takes_epilogues", lambda plan: False):
        unfused, plain_codes = results_of(model, recipe, calls)
    has_step = [any(f" = {wanted}(" in gemm for gemm in fused_gemms(code)) for code in codes]
    # Beside block scales, SwiGLU's gradient would spill registers.
    assert has_step == ([True, False] if recipe == "blockwise" else [True] * len(codes))
    assert ("Store(value=v0," in "".join(fused_gemms(codes[0]))) == (build is Residual)
    assert not fused_gemms("".join(plain_codes))
    torch.testing.assert_close(fused, unfused, rtol=0, atol=0)
