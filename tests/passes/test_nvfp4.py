"""recipe="nvfp4" on whole layers: emulated, and on each chip's generated code."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward
from tests.kernels.test_kernels import assert_compiles_well
from tests.passes.test_experts import Experts, check
from tests.runtime.test_state import assert_equal
from tests.support import oracle, sass
from tests.support.backends import Interpreted, quick, real, recipe, step
from tests.support.vendor import Vendor

BF16, NEAREST = torch.bfloat16, recipe("nvfp4_nearest")
core, thorough = pytest.mark.core, pytest.mark.thorough


def on(target, **options):
    return lambda model, **more: Interpreted(model, target, **options, **more)


def seeded_step(model, compiled, x, grad, seed=1):
    torch.manual_seed(seed)
    return step(model, compiled, x, grad)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(quick, marks=core),
        pytest.param(on("rtx5090"), id="rtx5090", marks=core),
        pytest.param(on("h100"), id="h100"),
        pytest.param(real, marks=thorough),
        pytest.param(on("mi300x"), id="mi300x", marks=thorough),
        pytest.param(on("b200", templates=False), id="b200 without templates", marks=thorough),
    ],
)
def test_one_graph_gives_the_oracles_results_for_any_token_count(backend):
    layer = nn.Linear(75, 41, dtype=BF16)
    compiled = backend(layer, recipe=NEAREST, dynamic=True)
    for tokens in (150, 17):
        x, grad = torch.randn(tokens, 75, dtype=BF16), torch.randn(tokens, 41, dtype=BF16)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = step(layer, compiled, x, grad)
        output, *gradients = oracle.linear(x, layer.weight, grad, "nvfp4_nearest")
        for result, wanted in zip(results, [output + layer.bias, *gradients], strict=False):
            oracle.assert_matches(result, wanted)


@pytest.mark.parametrize(
    "backend",
    [
        quick,
        pytest.param(on("b200"), id="b200"),
        pytest.param(on("rtx5090"), id="rtx5090", marks=thorough),
    ],
)
@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=thorough)])
def test_each_expert_has_an_outer_scale_of_its_own(backend, transposed):
    model = Experts(transposed=transposed)
    check(model, backend(model, recipe=NEAREST), [5, 0, 140, 15], "nvfp4_nearest", spare=9)


@pytest.mark.parametrize("build", [lambda: nn.Linear(75, 41), lambda: Experts(3, 40, 72)])
def test_the_kernels_round_stochastically_as_the_emulation_does(build):
    model = build().to(BF16)
    leading, (width, depth) = model.weight.shape[:-2], model.weight.shape[-2:]
    x, grad = (torch.randn(*leading, 70, n, dtype=BF16) for n in (depth, width))
    compiled = Interpreted(model, "b200", recipe="nvfp4", verify=True)
    results = seeded_step(model, compiled, x, grad)
    wanted = seeded_step(model, quick(model, recipe="nvfp4"), x, grad)
    for result, expected in zip(results, wanted, strict=True):
        oracle.assert_matches(result, expected)
    report = fp8_compile.report()
    assert not report.kernel_notices and all(gemm.recipe == "nvfp4" for gemm in report.gemms)


@thorough
def test_inductors_own_kernels_round_stochastically_alike():
    layer, (x, grad) = nn.Linear(40, 40, dtype=BF16), torch.randn(2, 35, 40, dtype=BF16)
    runs = Interpreted(layer, "b200", recipe="nvfp4", templates=False), quick(layer, recipe="nvfp4")
    for result, expected in zip(*(seeded_step(layer, run, x, grad) for run in runs), strict=True):
        oracle.assert_matches(result, expected)


@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(75, 41), pytest.param(lambda: Experts(3, 40, 72), marks=thorough)]
)
def test_a_bfloat16_gemm_takes_over_from_a_wrong_one_of_the_vendors(monkeypatch, build):
    for name in ("nvfp4_mm", "nvfp4_grouped_mm"):
        sound = getattr(Vendor, name)
        monkeypatch.setattr(Vendor, name, lambda *given, sound=sound: sound(*given).roll(1, -1))
    model = build().to(BF16)
    x = torch.randn(*model.weight.shape[:-2], 70, model.weight.shape[-1], dtype=BF16)
    with torch.no_grad(), pytest.warns(fp8_compile.Fp8Warning, match="A bfloat16 GEMM now"):
        result = Interpreted(model, "b200", recipe="nvfp4", verify=True)(x)
    oracle.assert_matches(result, quick(model, recipe="nvfp4")(x))


def test_a_seed_repeats_a_step_with_or_without_recomputation():
    model, (x, grad) = FeedForward(32, 48), torch.randn(2, 40, 32)
    compiled = quick(model, recipe="nvfp4")
    first = seeded_step(model, compiled, x, grad)
    assert_equal(seeded_step(model, compiled, x, grad), first)
    other = seeded_step(model, compiled, x, grad, seed=2)
    assert [torch.equal(*pair) for pair in zip(first, other, strict=True)] == [True] + [False] * 5
    inside = quick(lambda x: checkpoint(model, x, use_reentrant=False), recipe="nvfp4")
    assert_equal(seeded_step(model, inside, x, grad), first)

    def outside(x):
        return checkpoint(compiled, x, use_reentrant=False)

    assert_equal(seeded_step(model, outside, x, grad), first)


def test_gradients_are_right_on_average():
    layer, (x, grad) = nn.Linear(32, 32, bias=False), torch.randn(2, 32, 32)
    compiled = quick(layer, recipe="nvfp4")
    draws = torch.stack([step(layer, compiled, x, grad)[1] for _ in range(200)])
    wanted = grad.double() @ oracle.nvfp4_rounded(layer.weight, 16)
    # What is left is the clipping of each block's largest value, whose scale rounds to nearest.
    assert oracle.sqnr(wanted, draws[0]) < 20 and oracle.sqnr(wanted, draws.mean(0)) > 34


@pytest.mark.parametrize("backend", [quick, on("b200")], ids=["emulated", "b200"])
def test_nan_and_infinity_reach_every_result(backend):
    layer = nn.Linear(32, 32, bias=False, dtype=BF16)
    compiled = backend(layer, recipe="nvfp4")
    for number in (math.nan, math.inf):
        x, grad = torch.randn(2, 20, 32, dtype=BF16)
        x[3, 4] = grad[5, 6] = number
        assert not any(each.isfinite().any() for each in step(layer, compiled, x, grad))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["b200", pytest.param("rtx5090", marks=thorough)])
def test_the_machine_code_gives_the_interpreters_results(target):
    layer, (x, grad) = (
        nn.Linear(128, 128, bias=False, dtype=BF16),
        torch.randn(2, 128, 128).to(BF16),
    )
    interpreted, executed = (Interpreted(layer, target, recipe="nvfp4") for _ in range(2))
    executed.kernel = functools.partial(sass.launcher, chip=executed.chip, config_index=0)
    assert_equal(*(seeded_step(layer, each, x, grad) for each in (executed, interpreted)))


def test_it_mixes_with_fp8_and_is_measured():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(64, 64)
    compiled = quick(model, layer_recipes={"0": "nvfp4"}, debug_sqnr=True)
    step(model, compiled, x, torch.randn(64, 64))
    gemms = fp8_compile.report().gemms
    assert [gemm.recipe for gemm in gemms] == ["nvfp4"] * 3 + ["tensorwise"] * 3
    assert all(13 < gemm.sqnr_db < 19 and gemm.saturation for gemm in gemms[:3])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["b200", pytest.param("rtx5090", marks=thorough)])
def test_producers_are_fused_and_the_kernels_compile_well(target):
    model = FeedForward(256, 512).to(BF16)
    x = torch.empty(256, 256, dtype=BF16, requires_grad=True)
    explained = fp8_compile.explain(model, x, target=target, options={"recipe": "nvfp4"})
    code = explained.forward_code + explained.backward_code
    assert code.count("_scaled_mm_v2.default(") >= 9 and "operator='sigmoid'" in code
    assert_compiles_well(code, target)
