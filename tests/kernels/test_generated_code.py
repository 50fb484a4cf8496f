"""The code generated for GPUs, executed in Triton's interpreter."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile import Cast, Gemm, Recipe
from fp8_compile.hardware.targets import TARGETS
from tests.support import oracle
from tests.support.backends import Interpreted, delayed, quick, recipe, step
from tests.support.turns import thorough

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
core = pytest.mark.core


def problem(rows, depth, width, dtype, bias=False):
    layer = nn.Linear(depth, width, bias=bias, dtype=dtype)
    # Rows of very different sizes, so that a scale applied to the wrong one shows.
    x = torch.randn(rows, depth) * torch.logspace(-1, 1, rows)[:, None]
    grad = torch.randn(rows, width) * torch.logspace(-1, 1, width)
    return layer, x.to(dtype), grad.to(dtype)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "kernel"),
    [
        pytest.param("tensorwise", "h100", BF16, "vendor", marks=core),
        ("tensorwise", "l40s", FP16, "vendor"),
        pytest.param("tensorwise", "mi300x", FP32, "vendor", marks=core),
        pytest.param("delayed", "b200", BF16, "vendor", marks=core),
        pytest.param("rowwise", "h100", BF16, "vendor", marks=core),
        ("rowwise", "mi300x", FP16, "triton"),
        ("rowwise_with_gw_hp", "mi350x", BF16, "vendor"),
        pytest.param("blockwise", "h100", FP32, "vendor", marks=core),
        ("blockwise", "b200", FP32, "triton"),
        pytest.param("blockwise", "mi300x", BF16, "triton", marks=core),
        pytest.param("mxfp8", "b200", FP32, "vendor", marks=core),
        ("mxfp8_floor", "mi350x", BF16, "vendor"),
        ("mxfp8", "mi350x", FP32, "bf16"),
        ("mxfp8", "mi300x", FP16, "bf16"),
        pytest.param("mxfp8", "h100", BF16, "bf16", marks=core),
        ("mxfp8_floor", "l40s", FP32, "bf16"),
    ],
)
def test_all_three_gemms_on_odd_shapes(name, target, dtype, kernel):
    layer, x, grad = problem(150, 267, 141, dtype)
    results = step(layer, Interpreted(layer, target, recipe=recipe(name)), x, grad)
    expected = oracle.linear(x, layer.weight, grad, name, TARGETS[target].flavor)
    for result, wanted in zip(results, expected, strict=True):
        oracle.assert_matches(result, wanted)
    assert {gemm.kernel for gemm in fp8_compile.report().gemms if gemm.converted} == {kernel}


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        pytest.param("tensorwise", "h100", BF16, marks=core),
        ("rowwise", "b200", FP16),
        ("blockwise", "h100", FP32),
        ("tensorwise", "l40s", BF16),
    ],
)
def test_our_own_gemm_on_request(name, target, dtype):
    layer, x, grad = problem(150, 267, 269, dtype)
    results = step(layer, Interpreted(layer, target, recipe=name, gemm="triton"), x, grad)
    for result, wanted in zip(results, oracle.linear(x, layer.weight, grad, name), strict=True):
        oracle.assert_matches(result, wanted)
    assert {gemm.kernel for gemm in fp8_compile.report().gemms} == {"triton"}


@core
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_gemms_get_the_bytes_of_the_rounded_operand(dtype):
    """Inductor would hand a fused consumer the product before it is rounded to 16 bits."""
    layer, x, grad = problem(40, 64, 48, dtype, bias=True)
    gain = torch.rand(64, dtype=dtype) + 0.5
    model = Interpreted(lambda x: layer(x * gain))
    output, *_ = step(layer, model, x, grad)

    def expected(matrix, format):
        values, _ = oracle.quantize(matrix, oracle.DTYPES[format, "ocp"], (None, None), False)
        return np.pad(values.view(np.uint8), [(0, 0), (0, -matrix.shape[1] % 16)]).tobytes()

    got = {
        (*(call[side].view(torch.uint8).numpy().tobytes() for side in "ab"), call["fast_accum"])
        for call in model.gemms
    }
    assert got == {
        (expected(x * gain, "e4m3"), expected(layer.weight, "e4m3"), True),
        (expected(grad, "e5m2"), expected(layer.weight.T, "e4m3"), False),
        (expected(grad.T, "e5m2"), expected((x * gain).T, "e4m3"), False),
    }
    oracle.assert_matches(output, oracle.linear(x * gain, layer.weight, grad)[0] + layer.bias)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param("tensorwise", "h100", marks=core),
        ("delayed", "h100"),
        thorough("rowwise", "b200"),
        ("blockwise", "h100"),
        pytest.param("mxfp8", "b200", marks=core),
        thorough("mxfp8", "l40s"),
    ],
)
def test_one_graph_serves_every_token_count(name, target):
    layer, *_ = problem(1, 40, 24, BF16)
    model = Interpreted(layer, target, dynamic=True, recipe=name)
    for rows in (16, 17, 5, 128, 200):
        _, x, grad = problem(rows, 40, 24, BF16)
        fp8_compile.load_state_dict(layer, fp8_compile.state_dict(nn.Linear(40, 24)))
        expected = oracle.linear(x, layer.weight, grad, name)
        for result, wanted in zip(step(layer, model, x, grad), expected, strict=True):
            oracle.assert_matches(result, wanted)
    assert len(model.codes) == 2


@pytest.mark.parametrize(
    ("name", "target"),
    [("tensorwise", "h100"), ("rowwise", "h100"), ("blockwise", "l40s"), ("mxfp8", "b200")],
)
def test_nan_and_infinity_reach_the_result(name, target):
    layer, x, grad = problem(32, 32, 32, BF16)
    model = Interpreted(layer, target, recipe=name)
    for poison in (torch.nan, torch.inf):
        x[3, 5] = grad[7, 9] = poison
        assert not any(result.isfinite().all() for result in step(layer, model, x, grad))


@core
def test_delayed_scaling_keeps_the_same_state_as_the_emulation():
    layer, x, grad = problem(70, 48, 32, FP32)
    twin = nn.Linear(48, 32, bias=False)
    twin.load_state_dict(layer.state_dict())
    option = delayed(history=2, margin=1)
    on_gpu, emulated = Interpreted(layer, recipe=option), quick(twin, recipe=option)
    for gain in (0.0, 1.0, 8.0, torch.inf, 0.1, 0.1, 0.1):
        results = step(layer, on_gpu, x * gain, grad)
        expected = step(twin, emulated, x * gain, grad)
        for result, wanted in zip(results, expected, strict=True):
            assert result.isfinite().all() == wanted.isfinite().all()
            if wanted.isfinite().all():
                oracle.assert_matches(result, wanted)
    state, wanted = fp8_compile.state_dict(layer), fp8_compile.state_dict(twin)
    assert torch.equal(state["weight"], wanted["weight"])
    assert state["weight"].count_nonzero(dim=1).tolist() == [5, 7, 7]


@pytest.mark.parametrize("name", ["tensorwise", thorough("rowwise"), "delayed"])
@pytest.mark.slow
def test_a_checkpointed_mlp_equals_the_plain_one(name):
    model, x = FeedForward(32, 64).to(BF16), torch.randn(48, 32, dtype=BF16)
    blank = fp8_compile.state_dict(model)
    plain = step(model, Interpreted(model, recipe=name), x, x)
    fp8_compile.load_state_dict(model, blank)
    wrapped = Interpreted(lambda x: checkpoint(model, x, use_reentrant=False), recipe=name)
    exact = step(model, model, x, x)
    for result, wanted, high in zip(step(model, wrapped, x, x), plain, exact, strict=True):
        assert torch.equal(result, wanted)
        assert oracle.sqnr(high, result) > 18
    forward, backward = wrapped.codes
    assert " T 1x1" not in forward  # no transposed copy until the backward pass
    assert " T 1x1" in backward


def cancelling_bias(width):
    """Operands that are exact in FP8, and a bias that leaves little of their product."""
    x = torch.randint(4, 8, (1, 256)).repeat(32, 1).float()
    x[:, :4] = torch.randint(4, 8, (32, 4))
    weight = torch.randint(4, 8, (width, 256)) / 64
    product = x.double() @ weight.double().T
    bias = -product.mean(0).to(BF16)
    return x.to(BF16), weight.to(BF16), bias, product + bias


ONE_SIDED = Recipe(Gemm(Cast("e4m3", "row", True), None), None, None)


@torch.no_grad()
@pytest.mark.parametrize("width", [128, 50])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, None) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8", ONE_SIDED)),
        ("blockwise", "h100"),
        ("mxfp8", "h100"),
        ("mxfp8", "b200"),
    ],
)
def test_the_bias_is_added_before_rounding(name, target, width):
    x, weight, bias, exact = cancelling_bias(width)
    layer = nn.Linear(256, width, dtype=BF16)
    layer.load_state_dict({"weight": weight, "bias": bias})
    model = Interpreted(layer, target, recipe=name) if target else quick(layer, recipe=name)
    assert oracle.sqnr(exact, x @ weight.T + bias) < 10
    assert oracle.sqnr(exact, model(x)) > 50 and fp8_compile.report().gemms[0].converted


@torch.no_grad()
def test_so_is_the_bias_of_stacked_experts():
    x, weight, bias, exact = cancelling_bias(48)
    stack = nn.Parameter(weight.T.repeat(2, 1, 1))
    output = quick(lambda x: torch.baddbmm(bias, x, stack), recipe="blockwise")(x.repeat(2, 1, 1))
    assert output.dtype == BF16 and oracle.sqnr(exact, output[1]) > 50
    assert fp8_compile.report().gemms[0].converted


@pytest.mark.parametrize(
    "link",
    [
        pytest.param(lambda x: x * 1.001, id="pointwise"),
        pytest.param(lambda x: x.t(), id="views"),
        pytest.param(
            lambda x: x.to(FP32 if x.dtype == torch.float64 else torch.float64), id="casts"
        ),
    ],
)
@pytest.mark.slow
def test_a_chain_longer_than_pythons_stack(link):
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(32, 32)

    def chain(x):
        return functools.reduce(lambda x, _: link(x), range(1100), x)

    with torch.no_grad():
        output = quick(lambda x: layer(chain(x)))(x)
    oracle.assert_matches(output, oracle.linear(chain(x), layer.weight, output)[0])
