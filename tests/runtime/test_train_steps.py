"""Graphs in which Dynamo has made constants of the parameters, as it does for optimizers."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import fp8_compile
from tests.support import oracle
from tests.support.backends import AUTO, quick

pytestmark = [
    pytest.mark.core,
    pytest.mark.usefixtures("without_code_generation"),
    pytest.mark.filterwarnings("error:Nothing in this model"),
]
FP8 = {"backend": "fp8", "options": {"emulate": True}}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return self.proj(x)


class Projected(torch.optim.Optimizer):
    """Multiplies by the weights, which must not be taken for a layer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure else None
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad - p @ (p.T @ p.grad), alpha=0.01)
        return loss


OPTIMIZERS = {
    "muon": torch.optim.Muon,
    "adafactor": lambda weights: transformers.Adafactor(weights, lr=0.01, relative_step=False),
    "handwritten": Projected,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_train_step_may_call_any_optimizer(name):
    """The layer is in FP8, and the update is what the same gradient gives in eager mode."""
    model, x = Model(), torch.randn(16, 32)
    twin, start = copy.deepcopy(model), model.proj.weight.detach().clone()
    optimizer, eager = (OPTIMIZERS[name](each.parameters()) for each in (model, twin))

    @torch.compile(**FP8)
    def train_step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    for _ in range(2):
        train_step(x)
        twin.proj.weight.grad = model.proj.weight.grad.clone()
        eager.step()
    updates = (each.proj.weight - start for each in (twin, model))
    assert oracle.sqnr(*updates) > (30 if name == "muon" else 90)  # Muon works in bfloat16
    gemms = [(gemm.fqn, gemm.gemm, gemm.converted) for gemm in fp8_compile.report().gemms]
    assert [each[1:] for each in gemms] == [("output", True), ("grad_weight", True)], gemms


def test_a_closure_inside_the_step_stays_in_fp8():
    model, x = Model(), torch.randn(16, 32)
    model.proj.weight.grad = torch.zeros(32, 32)
    step = torch.compile(Projected(model.parameters()).step, **FP8)
    oracle.assert_matches(step(lambda: model(x)), quick(model, **AUTO)(x))


@pytest.mark.parametrize("stored", [False, True])
def test_one_graph_may_read_the_optimizer_and_run_the_model(stored):
    model, x = Model(), torch.randn(16, 32)
    if stored:
        fp8_compile.quantize_parameters(model)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=2.0)
    torch.compile(lambda: model(x) * optimizer.param_groups[0]["lr"], **FP8)().sum().backward()
    assert {gemm.parameter for gemm in fp8_compile.report().gemms if gemm.converted} == {
        "proj.weight"
    }
    (quick(twin, **AUTO)(x) * 2).sum().backward()
    oracle.assert_matches(model.proj.weight.grad, twin.proj.weight.grad)


def test_blocks_share_a_graph_after_an_optimizer_has_marked_their_weights():
    blocks, x = nn.Sequential(Model(), Model()), torch.randn(16, 32)
    for weight in blocks.parameters():
        torch._dynamo.mark_static_address(weight, guard=True)
    torch.compile(blocks[0], **FP8)(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.compile(Model(), **FP8)(x)


@pytest.mark.parametrize("cause", ["freezing", "a module that is not inlined"])
@torch.no_grad()
def test_frozen_weights_are_converted(cause):
    model, x = nn.Sequential(Model(), nn.BatchNorm1d(32)).eval(), torch.randn(16, 32)
    expected = quick(lambda x: model(x), **AUTO)(x)
    fp8_compile.reset()
    if cause != "freezing" and torch.__version__ >= "2.12":
        pytest.skip("Dynamo now inlines all modules")
    with (
        torch._inductor.config.patch(freezing=True)
        if cause == "freezing"
        else torch._dynamo.config.patch(inline_inbuilt_nn_modules=False)
    ):
        oracle.assert_matches(torch.compile(lambda x: model(x), **FP8)(x), expected)
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True]


@pytest.mark.parametrize(
    "recipe", ["auto", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("delayed", "mxfp8"))]
)
def test_compiled_autograd_changes_no_gradient(recipe):
    """It traces our backward graphs again, with sizes of its own, and must convert nothing more."""
    exact_dx = fp8_compile.Recipe.named("rowwise", grad_input=None)
    options = {"emulate": True, "recipe": recipe, "layer_recipes": {"1.proj": exact_dx}}

    def gradients(is_on):
        torch.compiler.reset()
        fp8_compile.reset()
        torch.manual_seed(0)
        model = nn.Sequential(Model(), Model())
        with torch._dynamo.config.patch(compiled_autograd=is_on):
            step = torch.compile(
                lambda x: model(x).square().sum().backward(), backend="fp8", options=options
            )
            for rows in (16, 24, 40):
                step(torch.randn(rows, 32))
        assert bool(counters["compiled_autograd"].pop("captures", 0)) == is_on
        return [weight.grad for weight in model.parameters()], fp8_compile.report().gemms

    counters.clear()
    (ours, gemms), (plain, plain_gemms) = gradients(True), gradients(False)
    assert all(map(torch.equal, ours, plain))
    assert [x.converted for x in gemms] == [x.converted for x in plain_gemms] != []
