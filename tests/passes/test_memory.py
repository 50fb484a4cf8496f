"""What each value of the memory option saves for the backward pass, and what it changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_compile
from benchmarks.models import Block, FeedForward
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick, quick_backend, real, step
from tests.support.turns import thorough

BF16 = torch.bfloat16


def saved_bytes(graphs, model):
    inputs = graphs[1].graph.find_nodes(op="placeholder")
    saved = [node.meta["val"] for node in inputs if not node.name.startswith("tangents")]
    shapes = {(p.shape, p.dtype) for p in model.parameters()}
    return sum(x.nbytes for x in saved if (x.shape, x.dtype) not in shapes)


def run(model, x, compile):
    fp8_compile.load_state_dict(
        model, {k: v * (v.dtype != torch.float32) for k, v in fp8_compile.state_dict(model).items()}
    )
    return [step(model, compile, gain * x, x) for gain in (1, 3)][-1]


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param("tensorwise", marks=pytest.mark.core),
        "delayed",
        "rowwise",
        "blockwise",
        "mxfp8",
    ],
)
def test_low_saves_less_for_the_same_results_and_lowest_less_again(recipe):
    model, x = Block(64, 2, 1, 128).to(BF16), torch.randn(2, 256, 64, dtype=BF16)
    sizes, results = [], []
    for memory in ("balanced", "low", "lowest"):
        graphs = []
        backend = quick_backend(graphs, recipe=recipe, memory=memory)
        results.append(run(model, x, torch.compile(model, backend=backend)))
        sizes.append(saved_bytes(graphs, model))
    assert sizes[0] > sizes[1] > sizes[2]
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    assert torch.equal(results[0][0], results[2][0]), "the forward pass is not touched"
    # One more rounding to FP8, which flips some of the roundings that follow.
    assert min(map(oracle.sqnr, results[0][1:], results[2][1:])) > 18


@pytest.mark.parametrize("recipe", ["tensorwise", thorough("rowwise")])
def test_on_a_gpu_low_gives_the_same_bits_and_lowest_the_emulations_values(recipe):
    model, x = FeedForward(32, 64).to(BF16), torch.randn(200, 32, dtype=BF16)
    balanced, low, lowest = (
        step(model, Interpreted(model, recipe=recipe, memory=memory), x, x)
        for memory in ("balanced", "low", "lowest")
    )
    torch.testing.assert_close(balanced, low, rtol=0, atol=0)
    model, x = model.float(), x.float()
    lowest = step(model, Interpreted(model, recipe=recipe, memory="lowest"), x, x)
    emulated = step(model, quick(model, recipe=recipe, memory="lowest"), x, x)
    assert min(map(oracle.sqnr, emulated, lowest)) > 45  # a last bit may flip a rounding


def lowest_and_low(function, x):
    """For each, the gradients and the bytes saved."""
    model = nn.Sequential(nn.Linear(32, 32, bias=False))
    for memory in ("lowest", "low"):
        graphs = []
        compiled = quick(lambda x: model(function(x)), graphs=graphs, memory=memory)
        torch.manual_seed(1)
        yield step(model, compiled, x, torch.ones_like(x))[1:], saved_bytes(graphs, model)


BEARING_ROUNDING = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu, spelled out": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared relu": lambda x: F.relu(x).square(),
    "rms_norm": lambda x: F.rms_norm(x, [32]),
    "layer_norm": lambda x: F.layer_norm(x, [32]),
    "layer_norm, bfloat16": lambda x: F.layer_norm(x.bfloat16(), [32]).float(),
    "rms_norm of a sum": lambda x: F.rms_norm(x + x.flip(0), [32]),
    "layer_norm, far from zero": lambda x: F.layer_norm(x + 300, [32]),
}
NOT_BEARING_IT = {
    "log": lambda x: (4 * x).softmax(-1).log(),
    "sqrt": lambda x: (4 * x).softmax(-1).sqrt(),
    "reciprocal": lambda x: 1e-9 / (4 * x).softmax(-1),
    "fractional power": lambda x: (4 * x).softmax(-1) ** 0.3,
    "exp": lambda x: (5 * x).exp(),
    "sin": lambda x: (100 * x).sin(),
    "dropout": F.dropout,
    "clamp": lambda x: x.clamp(-1, 1),
    "threshold": lambda x: torch.where(x > 0.7, x, 0),
    "maximum": lambda x: torch.maximum(x, x.flip(0) * 1.01),
    "difference": lambda x: ((x + 100).cumsum(0) - (x + 100).cumsum(0).roll(1, 1)).tanh(),
    "masked by -inf": lambda x: (x + torch.where(x.flip(0) > 1, -torch.inf, 0)).sigmoid(),
    "masked by -1e9": lambda x: F.silu(x - 1e9 * (x.flip(0) > 1)),
    "square less one": lambda x: (1 + x / 50).flip(0).square() - 1,
    "shifted": lambda x: ((x + 100).cummax(1).values - 100).sigmoid(),
}


@pytest.mark.parametrize("name", [*BEARING_ROUNDING, *NOT_BEARING_IT])
def test_lowest_rounds_only_what_bears_it(name):
    function = (BEARING_ROUNDING | NOT_BEARING_IT)[name]
    (lowest, fewest), (low, few) = lowest_and_low(function, torch.randn(256, 32))
    assert min(map(oracle.sqnr, low, lowest)) > 22
    assert fewest < few if name in BEARING_ROUNDING else fewest <= few
    if name == "dropout":
        assert torch.equal(low[0] == 0, lowest[0] == 0)


def test_through_inductor_on_the_cpu():
    model, x = FeedForward(32, 64), torch.randn(200, 32)
    balanced, low = (step(model, real(model, memory=m), x, x) for m in ("balanced", "low"))
    torch.testing.assert_close(balanced, low, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [64, 4096])
def test_balanced_saves_no_more_than_the_model_unconverted(tokens):
    with torch.device("meta"):
        model = nn.Sequential(
            nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)
        )
        x = torch.empty(tokens, 512, dtype=BF16, requires_grad=True)
    explained = fp8_compile.explain(model.to(BF16), x, options=TENSORWISE)
    assert explained.saved_bytes <= explained.baseline.saved_bytes


@pytest.mark.core
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_a_memory_budget_recomputes_gemms_last(recipe):
    model = nn.Sequential(
        *(m for _ in range(4) for m in (nn.Linear(64, 64, bias=False), nn.SiLU()))
    )
    x, grad, found = torch.randn(512, 64), torch.randn(512, 64), []
    for budget in (1.0, 0.9, 0.3):
        torch._dynamo.reset()
        graphs, twin = [], copy.deepcopy(model)
        with torch._functorch.config.patch(activation_memory_budget=budget):
            results = step(twin, quick(twin, graphs=graphs, recipe=recipe), x, grad)
        saved = [node.meta["val"] for node in graphs[1].graph.find_nodes(op="placeholder")]
        gemms = graphs[1].graph.find_nodes(op="call_function", target=torch.ops.fp8.matmul.default)
        found.append((len(gemms), sum(each.nbytes for each in saved), results))
    counts, sizes, results = zip(*found, strict=True)
    assert counts[0] == counts[1] == 8 < counts[2] and sizes[0] > sizes[1] > sizes[2]
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
