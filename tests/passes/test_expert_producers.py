"""Gathers of tokens and gated activations in the cast kernel, against the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral import modeling_mixtral as mixtral

import fp8_compile
from tests.kernels.test_kernels import assert_compiles_well
from tests.passes.test_producers import OracleLinear
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick
from tests.support.turns import thorough

slow = pytest.mark.slow


def stock_experts(width=48, hidden=128, count=3):
    config = mixtral.MixtralConfig(
        hidden_size=width, intermediate_size=hidden, num_local_experts=count
    )
    config._experts_implementation = "grouped_mm"
    model = mixtral.MixtralExperts(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    return model


def gated(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def expert_by_expert(model, recipe, x, chosen, weights):
    output = torch.zeros_like(x)
    for expert in chosen.unique():
        tokens, slots = torch.where(chosen == expert)
        hidden = gated(OracleLinear.apply(x[tokens], model.gate_up_proj[expert], recipe))
        result = OracleLinear.apply(hidden, model.down_proj[expert], recipe)
        output = output.index_add(0, tokens, result * weights[tokens, slots, None])
    return output


def assert_same_step(ours, wanted, inputs):
    grad = torch.randn_like(wanted)
    results = ([each, *torch.autograd.grad(each, inputs, grad)] for each in (wanted, ours))
    # FP8 costs 28 dB. A sum in another order can move a few values by one FP8 step.
    assert min(map(oracle.sqnr, *results)) > 50


def check(model, compiled, recipe, tokens):
    weights, chosen = torch.rand(tokens, 3).topk(2)
    given = torch.randn(tokens, 48, requires_grad=True), chosen, weights.requires_grad_()
    wanted = expert_by_expert(model, recipe, *given)
    assert_same_step(compiled(*given), wanted, [given[0], weights, *model.parameters()])


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("speculative_e4m3", {}),
        thorough("rowwise", {}),
        thorough("blockwise", {}, marks=slow),
        pytest.param("tensorwise", {"memory": "low"}, marks=slow),
    ],
)
def test_the_casts_gather_the_tokens_and_compute_both_halves_of_the_gradient(recipe, options):
    model = stock_experts()
    compiled = Interpreted(model, recipe=recipe, **options)
    check(model, compiled, recipe, 37)
    assert all("lookup=" in code for code in compiled.codes) and "shift=128" in compiled.codes[1]


@slow
def test_one_graph_serves_every_token_count_under_checkpointing():
    model = stock_experts()
    compiled = Interpreted(
        lambda *given: checkpoint(model, *given, use_reentrant=False), dynamic=True
    )
    for tokens in (5, 70):
        check(model, compiled, "tensorwise", tokens)
    assert len(compiled.codes) == 2


@slow
def test_a_weight_gradient_in_high_precision_takes_any_number_of_tokens():
    model, (weights, chosen) = stock_experts().bfloat16(), torch.rand(37, 3).bfloat16().topk(2)
    given = torch.randn(37, 48).bfloat16(), chosen, weights
    exact, ours = (
        torch.autograd.grad(call(*given), list(model.parameters()), given[0])
        for call in (model, Interpreted(model, recipe="rowwise_with_gw_hp"))
    )
    assert min(map(oracle.sqnr, exact, ours)) > 20


@pytest.mark.parametrize("way", [quick, pytest.param(Interpreted, marks=slow)])
def test_lowest_memory_changes_no_output_and_the_gradients_a_little(way):
    model, (weights, chosen) = stock_experts(), torch.rand(37, 3).topk(2)
    x = torch.randn(37, 48, requires_grad=True)
    (output, *gradients), (same, *rounded) = (
        [y := run(x, chosen, weights), *torch.autograd.grad(y, [x, *model.parameters()], x)]
        for run in (way(model), way(model, memory="lowest"))
    )
    assert torch.equal(output, same)
    assert all(22 < sqnr < 50 for sqnr in map(oracle.sqnr, gradients, rounded))


def test_gathered_rows_may_be_counted_from_the_end_and_their_indices_strided():
    layer, table = nn.Linear(32, 16, bias=False), torch.randn(50, 32, requires_grad=True)
    indices = torch.randint(-50, 50, (21, 2), dtype=torch.int32)[:, 1]
    compiled = Interpreted(lambda table, indices: layer(table[indices]))
    wanted = OracleLinear.apply(table[indices], layer.weight, "tensorwise")
    assert_same_step(compiled(table, indices), wanted, [table, layer.weight])
    assert "lookup=" in compiled.codes[0]


@pytest.mark.parametrize(
    "recipe", ["speculative", thorough("delayed", marks=slow), pytest.param("rowwise", marks=slow)]
)
def test_both_halves_of_a_linear_layers_gradient(recipe):
    layer, x = nn.Linear(32, 256), torch.randn(40, 32, requires_grad=True)
    compiled = Interpreted(lambda x: gated(layer(x)), recipe=recipe)
    for _ in range(2):
        torch.manual_seed(1)  # the same gradient, so that a history changes no scale
        wanted = gated(OracleLinear.apply(x, layer.weight, recipe) + layer.bias)
        assert_same_step(compiled(x), wanted, [x, *layer.parameters()])
    assert "shift=128" in compiled.codes[1]


def explained(**options):
    with torch.device("meta"):
        model = stock_experts(2048, 768, 128).bfloat16()
        x, weights = (torch.empty(4096, n).bfloat16().requires_grad_() for n in (2048, 8))
        chosen = torch.empty(4096, 8, dtype=torch.long)
    return fp8_compile.explain(model, x, chosen, weights, options=TENSORWISE | options)


@slow
@pytest.mark.parametrize("recipe", ["speculative_e4m3", thorough("rowwise"), thorough("blockwise")])
def test_the_kernels_compile_well(recipe):
    found = explained(recipe=recipe)
    assert_compiles_well(found.forward_code + found.backward_code, "h100")


@slow
def test_low_memory_saves_no_copy_of_the_activation():
    balanced, low = explained(), explained(memory="low")
    assert explained(memory="lowest").saved_bytes < low.saved_bytes - 4096 * 8 * 768
    assert balanced.saved_bytes <= balanced.baseline.saved_bytes
    assert low.saved_bytes <= balanced.saved_bytes - 4096 * 8 * 768
