"""The residual sums before and after a mixture of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8_compile.ir import ops
from tests.kernels.test_machine_code import checked
from tests.passes.test_expert_producers import stock_experts
from tests.support import oracle
from tests.support.backends import quick, quick_backend
from tests.support.producers import rms
from tests.support.turns import thorough

WIDTH, TOKENS, TOP = 48, 20, 8


class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.gains = nn.Parameter(torch.rand(2, WIDTH) + 0.5)
        self.experts, self.last = stock_experts(WIDTH, 32, count=TOP + 1), last

    def forward(self, x, attended, chosen, weights):
        x = x + attended
        x = x + self.experts(rms(x, self.gains[0]), chosen, weights)
        return self.last(rms(x, self.gains[1]))


def inputs():
    weights, chosen = torch.rand(TOKENS, TOP + 1).topk(TOP)
    return *(torch.randn(TOKENS, WIDTH, requires_grad=True) for _ in range(2)), chosen, weights


def step(model, compiled, given):
    output = compiled(*given)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, [*given[:2], *model.parameters()], grad)]


@pytest.mark.parametrize("last", [F.silu, nn.Linear(WIDTH, WIDTH)], ids=["the last block", "inner"])
def test_both_are_kept_and_not_computed_again(last):
    model, graphs = Block(last), []
    step(model, torch.compile(model, backend=quick_backend(graphs)), inputs())
    kept = [len(x.graph.find_nodes(op="call_function", target=ops.rounded)) for x in graphs]
    assert kept == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["interpreted", thorough("machine code")])
def test_the_norm_after_the_combine_runs_in_the_cast_kernel(way):
    model, given = Block(nn.Linear(WIDTH, WIDTH)), inputs()
    norms = {"chosen": lambda name, source: way == "machine code" and "RowSum(" in source}
    compiled = checked(model, "h100", "rowwise", norms)
    found, wanted = (step(model, x, given) for x in (compiled, quick(model, recipe="rowwise")))
    # FP8 costs 28 dB. A sum in another order can move a few values by one FP8 step.
    assert min(map(oracle.sqnr, wanted, found)) > 50
    assert "RowSum(" in compiled.codes[0]
    assert len(compiled.kernel.sources) == (way == "machine code")
