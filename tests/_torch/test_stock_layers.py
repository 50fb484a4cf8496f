"""torch's own layers stay in FP8 where Dynamo gives up on the code that calls them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import fp8_compile
from fp8_compile.ir.plan import ROUTER
from tests.support import oracle
from tests.support.backends import AUTO, quick

pytestmark = [
    pytest.mark.core,
    pytest.mark.usefixtures("without_code_generation"),
    pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning"),
]
FP8 = {"backend": "fp8", "options": {"emulate": True}}
X = torch.linspace(-1, 1, 8 * 32).view(8, 32).sin()


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 2), nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        for expert in self.experts:
            torch._dynamo.graph_break()
            x = expert(x) * self.gate(x).topk(1).values
        return x


class Segments(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return checkpoint_sequential(self.layers, 2, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("caller", "make"),
    [
        ("ddp", mlp),
        ("segments", mlp),
        pytest.param(
            "ddp",
            lambda: nn.TransformerEncoderLayer(32, 2, 64, dropout=0),
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["ddp", "checkpoint_sequential", "encoder layer"],
)
def test_under_torchs_own_wrappers(caller, make, request):
    model = make()
    twin = copy.deepcopy(model)
    if caller == "ddp":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    wrapped = nn.parallel.DistributedDataParallel(model) if caller == "ddp" else Segments(model)
    torch.compile(wrapped, **FP8)(X).square().sum().backward()
    quick(twin, **AUTO)(X).square().sum().backward()
    for ours, expected in zip(model.parameters(), twin.parameters(), strict=True):
        oracle.assert_matches(ours.grad, expected.grad)


@torch.no_grad()
def test_compiled_in_place():
    model = mlp()
    expected = quick(model, **AUTO)(X)
    model.compile(**FP8)
    assert torch.equal(model(X), expected)


@torch.no_grad()
def test_in_a_loop_with_a_graph_break_beside_another_backend():
    model = Loop()
    exact, graphs = model(X), []
    other = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled = torch.compile(model, **FP8)
    for _ in range(2):
        assert torch.equal(other(X), exact) and not graphs
        assert 15 < oracle.sqnr(exact, compiled(X)) < 45
    reasons = {gemm.fqn: gemm.reason for gemm in fp8_compile.report().gemms}
    assert reasons == {"gate": ROUTER} | {f"experts.{i}.{j}": None for i in (0, 1) for j in (0, 2)}
