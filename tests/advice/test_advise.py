"""`advise`: what it measures, what it chooses, and that it leaves no trace."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile import Fp8Error, advise
from fp8_compile.advice.survey import CANDIDATES
from fp8_compile.hardware.roofline import PRESETS
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.recipes import GEMMS
from tests.passes.test_experts import Experts
from tests.support import oracle
from tests.support.backends import TENSORWISE, quick

core = pytest.mark.core


def power(output):
    return output.square().mean()


def recipes(report):
    return {(gemm.parameter, gemm.gemm): gemm.recipe for gemm in report.gemms}


class Branches(nn.Module):
    """Layers side by side, so that each sees the input that the test gives it."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 64, bias=False) for _ in range(count))

    def forward(self, *inputs):
        return torch.stack([layer(x) for layer, x in zip(self.layers, inputs, strict=True)])


@core
def test_each_sqnr_is_the_one_that_the_recipe_gives():
    layer, grad = nn.Linear(160, 144, bias=False), torch.randn(136, 144)
    x = nn.functional.normalize(torch.randn(136, 160)).requires_grad_()
    advice = advise(layer, x, target="b200", loss_fn=lambda y: (y * grad).sum(), options=TENSORWISE)
    weight, x = layer.weight.detach(), x.detach()
    exact = x @ weight.t(), grad @ weight, grad.t() @ x
    for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
        for gemm, a, b in zip(GEMMS, exact, oracle.linear(x, weight, grad, recipe), strict=True):
            found = advice.sqnr_db["weight", gemm][recipe]
            assert found == pytest.approx(sqnr_db(a, b.float()), abs=0.01)


def test_nvfp4_is_measured_as_it_runs_and_draws_no_random_number():
    layer, grad = nn.Linear(150, 144, bias=False), torch.randn(200, 144)
    x = nn.functional.normalize(torch.randn(200, 150)).requires_grad_()
    grad[::16] *= 8  # which the Hadamard transform spreads over each block of tokens
    state = torch.get_rng_state()
    advice = advise(layer, x, target="b200", loss_fn=lambda y: (y * grad).sum(), min_sqnr_db=10)
    assert torch.equal(torch.get_rng_state(), state)
    assert advice.options["layer_recipes"] == {"weight": "nvfp4"} and "in NVFP4" in str(advice)
    quick(layer, **advice.options | {"emulate": True, "debug_sqnr": True})(x).backward(grad)
    ran = {each.gemm: each.sqnr_db for each in fp8_compile.report().gemms}
    assert ran == pytest.approx({x: advice.sqnr_db["weight", x]["nvfp4"] for x in GEMMS}, abs=0.3)


@pytest.mark.parametrize(
    ("target", "given", "expected"),
    [
        ("b200", {}, [8, 8]),
        ("h100", {"min_sqnr_db": 20}, [8, 8]),
        ("b200", {"min_sqnr_db": 20}, [4, 8]),
        ("rtx5090", {"options": {"recipe": "nvfp4"}}, [4, 8]),
    ],
)
def test_nvfp4_is_for_the_layers_that_bear_it_if_it_is_allowed_and_gains(target, given, expected):
    model, (coherent, plain) = Branches(2), torch.randn(2, 64, 128)
    model.layers[0].weight.detach().abs_()  # its products add up, and their errors do not
    advice = advise(model, coherent.abs(), plain, target=target, **given)
    assert [gemm.bits for gemm in advice.report.gemms] == expected
    assert all(gemm.sqnr_db >= 20 for gemm in advice.report.gemms)


def test_a_weight_stored_in_nvfp4_keeps_its_recipe():
    layer = nn.Linear(128, 64, bias=False)
    layer.weight.detach().abs_()
    fp8_compile.quantize_parameters(layer, {"recipe": "nvfp4"})
    advice = advise(layer, torch.rand(64, 128), target="b200")
    assert advice.options["layer_recipes"] == {"weight": "nvfp4"}


@core
def test_the_cheapest_recipe_that_meets_the_floor_goes_through_json_into_compile():
    model, (plain, loud, cancelling) = Branches(3), torch.randn(3, 64, 128)
    loud[0] *= 1e7
    weight = model.layers[2].weight.detach()
    cancelling -= 0.99 * cancelling @ torch.linalg.pinv(weight) @ weight
    advice = advise(model, plain, loud, cancelling, min_sqnr_db=20, options=TENSORWISE)
    first, second, third = advice.report.gemms
    assert (first.recipe, second.recipe) == ("tensorwise", "blockwise")
    sqnrs, seconds = advice.sqnr_db["layers.1.weight", "output"], advice.modelled_seconds
    assert second.recipe == min((name for name in sqnrs if sqnrs[name] >= 20), key=seconds.get)
    assert not third.converted and third.reason.startswith("no recipe reaches 20 dB")
    assert advice.fp8_share == pytest.approx(2 / 3) and "no loss" in str(advice)

    options = json.loads(advice.to_json())
    assert fp8_compile.Config.from_json(advice.to_json()) == fp8_compile.Config(**advice.options)
    with torch.no_grad():
        quick(model, **options | {"emulate": True, "debug_sqnr": True})(plain, loud, cancelling)
    ran = fp8_compile.report()
    assert recipes(ran) == recipes(advice.report)
    assert [gemm.modelled_bf16_seconds for gemm in advice.report.gemms] == pytest.approx(
        [gemm.modelled_bf16_seconds for gemm in ran.gemms]
    )
    assert all(gemm.sqnr_db >= 20 for gemm in ran.gemms if gemm.converted)


def test_each_gemm_of_a_layer_has_its_own_recipe():
    layer, x = nn.Linear(256, 256), torch.randn(256, 256, requires_grad=True)
    grad = torch.randn(256, 256)
    low, high = (
        advise(layer, x, loss_fn=lambda y: (y * grad).sum(), min_sqnr_db=floor, options=TENSORWISE)
        for floor in (20, 26.5)  # e5m2 gradients give 24.5 dB, and e4m3 ones 28.5
    )
    assert low.options["layer_recipes"] == {"weight": "tensorwise"}
    assert all(g.sqnr_db >= 26.5 for g in high.report.gemms if g.converted)
    assert "tensorwise" not in [g.recipe for g in high.report.gemms[1:]]
    assert high.report.gemms[0].recipe == "tensorwise"
    for advice in (low, high):
        seconds = advice.modelled_seconds
        assert seconds["advised"] <= seconds["rowwise"]
        assert seconds["advised"] > seconds["high precision"] and "too narrow" in str(advice)


def test_the_reserve_goes_to_the_layer_that_moves_the_loss():
    model, inputs = Branches(6), torch.randn(6, 512, 128)
    gains = torch.tensor([1.0, 1, 1, 30, 1, 1])[:, None, None] * torch.randn(6, 512, 64)

    def losses(output):
        return 20 + (output * gains).sum((0, 2))

    advice = advise(
        model, *inputs, loss_fn=lambda output: losses(output).mean(), options=TENSORWISE
    )
    [kept] = [gemm for gemm in advice.report.gemms if not gemm.converted]
    assert (kept.fqn, kept.gemm) == ("layers.3", "output") and "loss is sensitive" in kept.reason
    assert advice.fp8_share == pytest.approx(11 / 12)

    exact = losses(model(*inputs))
    noise = losses(quick(model, **advice.options | {"emulate": True})(*inputs)) - exact
    found = 10 * torch.log10(exact.mean() ** 2 / noise.square().mean())
    assert advice.loss_sqnr_db == pytest.approx(found.item(), abs=0.7)
    for settings in ({"reserve": 0}, {"min_sqnr_db": 20}):
        assert (
            advise(
                model, *inputs, loss_fn=lambda y: losses(y).mean(), **settings, options=TENSORWISE
            ).fp8_share
            == 1
        )
    assert (
        advise(
            model, *inputs, loss_fn=lambda y: losses(y).mean() + 1e4, options=TENSORWISE
        ).fp8_share
        == 1
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout())
        self.last = nn.Linear(32, 32)

    def forward(self, x):
        return self.last(checkpoint(self.inner[0], self.inner(x.mul_(2)), use_reentrant=False))


@core
def test_nothing_of_the_users_changes():
    model, x = Stateful(), torch.randn(16, 32)
    power(quick(model, recipe="delayed")(x.clone())).backward()
    scale = nn.Parameter(torch.ones(()))

    def everything():
        gradients = [weight.grad for weight in model.parameters()]
        state = model.state_dict(), fp8_compile.state_dict(model), torch.get_rng_state()
        return copy.deepcopy([x, gradients, state])

    def loss_fn(output):
        return power(output) * scale * (1 + random.random())

    before, report, seed = everything(), fp8_compile.report(), random.getstate()
    advice = advise(model, x, loss_fn=loss_fn, options={"recipe": "delayed"}, min_sqnr_db=10)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert (fp8_compile.report(), random.getstate(), scale.grad) == (report, seed, None)
    assert set(advice.options["layer_recipes"].values()) == {"delayed"}
    assert set(recipes(advice.report).values()) == {"delayed"}


def test_a_replaced_forward_never_runs_the_original():
    model, x = Stateful(), torch.randn(16, 32)
    forward, model.forward = (
        model.forward,
        torch.compile(model.forward, backend="fp8", options=TENSORWISE),
    )
    assert (
        "last.weight"
        in advise(model, x, loss_fn=power, options=TENSORWISE).options["layer_recipes"]
    )
    model.forward = lambda x: forward(x)
    with pytest.raises(Fp8Error, match="replaced by a function"):
        advise(model, x, options=TENSORWISE)
    assert model.inner[1].num_batches_tracked == 0


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_stored_weight_is_not_cast_again(recipe):
    model = fp8_compile.quantize_parameters(nn.Sequential(nn.Linear(128, 64)), {"recipe": recipe})
    x = torch.randn(16, 128)
    with torch.no_grad():
        quick(model, **advise(model, x, options=TENSORWISE).options | {"emulate": True})(x)
    assert [gemm.storage for gemm in fp8_compile.report().gemms] == ["used as stored"]


def test_each_call_of_a_layer_is_priced():
    layer, x = nn.Linear(32, 32), torch.randn(16, 32)
    once, twice = (
        advise(nn.Sequential(*[layer] * n), x, options=TENSORWISE).modelled_seconds for n in (1, 2)
    )
    one_fill = PRESETS["h100"].launch_seconds  # of the amaxes, for the whole graph
    assert twice["advised"] == pytest.approx(2 * once["advised"] - one_fill)


@pytest.mark.parametrize("batched", [False, True])
def test_experts_are_measured_with_scales_of_their_own(batched):
    model = Experts(depth=48)
    x = torch.randn(4, 32, 48, dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([40, 40, 77, 128], dtype=torch.int32)
    inputs = (x,) if batched else (x.flatten(0, 1), ends)
    grad = torch.randn(128, 136)
    advice = advise(
        model,
        *inputs,
        loss_fn=lambda y: (y.view(128, -1) * grad).sum(),
        reserve=0,
        options=TENSORWISE,
    )
    assert set(advice.sqnr_db) == {(gemm.parameter, gemm.gemm) for gemm in advice.report.gemms}
    assert len(advice.sqnr_db) == 3 and advice.report.gemms[0].converted
    assert 27 < advice.sqnr_db["weight", "output"]["tensorwise"] < 30
    assert advice.loss_sqnr_db < float("inf")


def test_stacked_experts_keep_delayed_scaling(monkeypatch):
    for name in CANDIDATES.keys() - {"tensorwise"}:  # the only one that delayed scaling replaces
        monkeypatch.delitem(CANDIDATES, name)
    model, x = Experts(), torch.randn(4, 32, 40, dtype=torch.bfloat16)
    with torch.no_grad():
        advice = advise(model, x, options={"recipe": "delayed"})
        quick(model, **advice.options | {"emulate": True})(x)
    assert (
        recipes(advice.report) == recipes(fp8_compile.report()) == {("weight", "output"): "delayed"}
    )


def test_the_users_options_and_odd_names_carry_over():
    model = nn.Sequential()
    for name in ("a[0]*", "a0", "skipped"):
        model.add_module(name, nn.Linear(32, 32, dtype=torch.bfloat16))
    x = torch.randn(16, 32, dtype=torch.bfloat16)
    given = {"skip": "skipped", "recipe": "rowwise", "memory": "low", "max_autotune": False}
    advice = advise(model, x, options=given)
    assert (advice.options["memory"], advice.options["max_autotune"]) == ("low", False)
    with torch.no_grad():
        quick(model, **advice.options | {"emulate": True})(x)
    assert list(recipes(fp8_compile.report()).values()) == ["tensorwise", "tensorwise", None]
    assert advice.report.modelled_speedup == pytest.approx(fp8_compile.report().modelled_speedup)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "h1000"}, "Did you mean 'h100'"),
        ({"min_sqnr_db": "20"}, "number of decibels"),
        ({"reserve": 10}, "share from 0 to 1"),
        ({"loss_fn": "mse"}, "must be a function"),
        ({"loss_fn": lambda y: y}, r"scalar tensor, not \(16, 32\)"),
        ({"loss_fn": lambda y: y.sum() * torch.nan}, "loss is nan"),
        ({"loss_fn": lambda y: (y - y.detach()).sqrt().sum()}, "NaN or an infinity"),
        ({"loss_fn": lambda y: torch.ones((), requires_grad=True)}, "does not depend on the model"),
        ({"target": "mi300x"}, "Set flavor='fnuz'"),
        ({"options": {"skip": "*"}}, "nothing to advise on: matches the skip"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(Fp8Error, match=message):
        advise(nn.Linear(32, 32), torch.randn(16, 32), **arguments)
