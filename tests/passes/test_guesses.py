"""Scales from earlier calls: the speculative recipe, and delayed scaling's bounds."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile import Cast, Config, Fp8Error, Gemm, Recipe
from fp8_compile.runtime.layers import layer_of
from tests.runtime.test_state import amax, assert_equal, history
from tests.support import oracle
from tests.support.backends import Interpreted, quick, real, step

WAYS = {"emulated": real, "interpreted": Interpreted}
core = pytest.mark.core
SPECULATIVE = {"recipe": "speculative"}


def set_guesses(model, number):
    for weight in model.parameters():
        for guesses in layer_of(weight).all("guesses"):
            guesses.data[:, 0] = torch.tensor(number).view(torch.int32)


def misses():
    return {(x.fqn, x.gemm): x.misses for x in fp8_compile.report().gemms}


@core
@pytest.mark.parametrize("way", WAYS)
def test_results_do_not_depend_on_the_guess(way):
    layer, x, grad = nn.Linear(40, 24, bias=False), torch.randn(21, 40), torch.randn(21, 24) / 1e4
    compiled = WAYS[way](layer, **SPECULATIVE)
    first = step(layer, compiled, x, grad)
    for result, wanted in zip(
        first, oracle.linear(x, layer.weight, grad, "speculative"), strict=True
    ):
        oracle.assert_matches(result, wanted)
    assert_equal(step(layer, compiled, x, grad), first)
    assert misses()["", "grad_weight"] == {"input": 0.5, "grad_output": 0.5}
    for guess in (0.0, 1e-30, 1e30, -1e3, math.inf, math.nan):
        set_guesses(layer, guess)
        assert_equal(step(layer, compiled, x, grad), first)
    assert misses()["", "output"] == {"input": 7 / 8, "weight": 7 / 8}
    fp8_compile.reset()
    step(layer, compiled, x * 4, grad)
    assert misses()["", "output"] == {"input": 1, "weight": 0}
    assert not step(layer, compiled, x * math.inf, grad)[0].isfinite().any()


@pytest.mark.parametrize(("target", "is_checkpointed"), [("l40s", False), ("mi300x", True)])
def test_a_miss_computes_fused_producers_again(target, is_checkpointed):
    model, x = FeedForward(32, 48), torch.randn(24, 32)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if is_checkpointed else model
    compiled = Interpreted(call, target, **SPECULATIVE)
    missed, hit = step(model, compiled, x, x), step(model, compiled, x, x)
    assert_equal(missed, hit)
    assert min(map(oracle.sqnr, step(model, model, x, x), hit)) > 15
    assert all("fp8_recast" in code and "fp8_amax" not in code for code in compiled.codes)


def test_it_moves_what_delayed_scaling_moves_and_keeps_no_state():
    with torch.device("meta"):
        model, x = FeedForward(1024, 4096).bfloat16(), torch.empty(4096, 1024, dtype=torch.bfloat16)
    ours, delayed = (
        fp8_compile.explain(model, x, options={"recipe": name}).traffic_bytes
        for name in ("speculative", "delayed")
    )
    assert 0.999 * delayed < ours <= delayed
    layer = nn.Linear(32, 16)
    quick(layer, **SPECULATIVE)(torch.randn(8, 32)).sum().backward()
    assert not fp8_compile.state_dict(layer)["weight"].any()


def test_layers_of_other_recipes_can_share_its_input():
    class Three(nn.ModuleDict):
        def forward(self, x):
            return torch.cat([layer(x) for layer in self.values()], 1)

    names = ("speculative", "tensorwise", "delayed")
    model = Three({name: nn.Linear(32, 16, bias=False) for name in names})
    x, grad = torch.randn(16, 32), torch.randn(16, 48)
    compiled = Interpreted(model, layer_recipes={name: name for name in names})
    output, _, *gradients = step(model, compiled, x, grad)
    for name, *ours, dy in zip(names, output.chunk(3, 1), gradients, grad.chunk(3, 1), strict=True):
        wanted = oracle.linear(x, model[name].weight, dy, name)[::2]
        for result, each in zip(ours, wanted, strict=True):
            oracle.assert_matches(result, each)


def test_weights_that_are_stored_or_no_parameters():
    layer, x = nn.Sequential(nn.Linear(32, 16, bias=False)), torch.randn(8, 32)
    weight = layer[0].weight.detach().clone()
    wanted = oracle.linear(x, weight, x[:, :16], "speculative")[0]
    oracle.assert_matches(quick(nn.functional.linear, **SPECULATIVE)(x, weight), wanted)
    stored = fp8_compile.quantize_parameters(copy.deepcopy(layer), SPECULATIVE)
    oracle.assert_matches(quick(stored, **SPECULATIVE)(x), wanted)


def test_its_name_and_its_options():
    recipe = Recipe.named("speculative")
    same_casts = Recipe(recipe.output, recipe.grad_input, recipe.grad_weight)
    assert (recipe.name, same_casts.name) == ("speculative", "custom")
    custom = Recipe(recipe.output, None, None, speculative=True)
    assert Config.from_json(Config(recipe=custom).to_json()).recipe == custom
    with pytest.raises(Fp8Error, match="power_of_two=True"):
        Recipe(Gemm(Cast(), Cast()), None, None, speculative=True)


def test_an_operand_that_is_not_guessed_keeps_its_own_scales():
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(8, 32)
    gemm = Gemm(Cast("e5m2", "row"), Cast("e5m2"))
    runs = (quick(layer, recipe=Recipe(gemm, None, None, speculative=on)) for on in (False, True))
    assert torch.equal(*(run(x) for run in runs))


def test_a_scale_can_be_a_power_of_a_larger_base():
    custom = Recipe(Gemm(*[Cast(power_of_two=True, base=16)] * 2), None, None)
    assert Config.from_json(Config(recipe=custom).to_json()).recipe == custom
    assert "base" not in Config(recipe=Recipe(Gemm(Cast(), Cast()), None, None)).to_json()
    for given in ({"base": 8, "power_of_two": True}, {"base": 4}):
        with pytest.raises(Fp8Error, match="base"):
            Cast(**given)


def test_advice_keeps_it_in_place_of_tensorwise():
    advice = fp8_compile.advise(nn.Linear(32, 16), torch.randn(64, 32), options=SPECULATIVE)
    assert {gemm.recipe for gemm in advice.report.gemms} == {"speculative"}
    assert set(advice.options["layer_recipes"].values()) == {"speculative"}


@core
@pytest.mark.parametrize("way", WAYS)
def test_a_history_far_from_the_current_amax_is_set_aside(way):
    layer, x, grad = nn.Linear(32, 16, bias=False), torch.randn(8, 32), torch.randn(8, 16)
    compiled, current = WAYS[way](layer, recipe="delayed"), WAYS[way](layer)
    step(layer, compiled, x * 1e15, grad * 1e15)  # as from uninitialised memory
    assert_equal(step(layer, compiled, x, grad), step(layer, current, x, grad))
    layer.weight.data *= 3  # as when a checkpoint is loaded
    assert_equal(step(layer, compiled, x, grad), step(layer, current, x, grad))
    assert history(layer)[::2] == [[amax(x)] * 2, [amax(grad)] * 2]
    near = oracle.linear(x * 1.9, layer.weight, grad * 1.9, amaxes=[amax(x), None, amax(grad)])
    for result, clipped in zip(step(layer, compiled, x * 1.9, grad * 1.9), near, strict=True):
        oracle.assert_matches(result, clipped)
    assert_equal(step(layer, compiled, x * 4, grad * 4), step(layer, current, x * 4, grad * 4))


@pytest.mark.parametrize(
    ("way", "mode"),
    [(quick, torch.inference_mode), pytest.param(Interpreted, torch.no_grad, marks=core)],
)
def test_evaluation_is_as_exact_as_tensorwise_whatever_the_history(way, mode):
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(32, 64)
    quick(layer, recipe="delayed")(x).sum().backward()
    compiled, before = way(layer, recipe="delayed"), history(layer)
    for input_gain, weight_gain in [(8, 1), (2, 1), (1.2, 1), (1.05, 1), (0.01, 1), (1, 1.8)]:
        layer.weight.data *= weight_gain
        given = x * input_gain
        tensorwise = oracle.linear(given, layer.weight, x[:, :32])[0]
        with mode():
            exact, result = layer(given), compiled(given)
        assert oracle.sqnr(exact, result) > oracle.sqnr(exact, tensorwise) - 1
    assert history(layer) == before


def test_a_reentrant_checkpoint_clips_as_its_recomputation_does_and_evaluation_does_not():
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(8, 32)
    compiled = quick(layer, recipe="delayed")
    compiled(x).sum().backward()
    larger = (x * 1.9).requires_grad_()
    clipped, whole = (
        oracle.linear(larger, layer.weight, x[:, :16], amaxes=[past, None, None])[0]
        for past in (amax(x), None)
    )
    for _ in range(2):
        oracle.assert_matches(checkpoint(compiled, larger, use_reentrant=True), clipped)
        with torch.no_grad():
            oracle.assert_matches(compiled(larger), whole)
