"""Norms, slices and concatenations in the cast kernel, against eager torch and the oracle."""

import pytest
import torch

from tests.support import oracle
from tests.support.backends import Interpreted
from tests.support.producers import (
    Around,
    halves,
    layer_norms,
    modulated_norm,
    norm_of_each_head,
    residual_is_returned,
    rms_norms,
    rotary_keys,
    two_streams,
    unbiased_deviation,
)
from tests.support.turns import in_turns, thorough

slow = pytest.mark.slow


class OracleLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, recipe):
        context.operands, context.recipe = (x, weight), recipe
        return oracle.linear(x, weight, x.new_ones(*x.shape[:-1], len(weight)), recipe)[0].float()

    @staticmethod
    def backward(context, grad):
        _, *gradients = oracle.linear(*context.operands, grad, context.recipe)
        return *(each.float() for each in gradients), None


def assert_equals_the_oracle(model, compiled, recipe, shape):
    x, y = (torch.randn(shape, requires_grad=True) for _ in range(2))

    def results(output):
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        inputs = [x, y, *model.parameters()]
        return [output, *torch.autograd.grad(output, inputs, grad, allow_unused=True)]

    wanted = results(model(x, y, lambda x: OracleLinear.apply(x, model.layer.weight, recipe)))
    for result, each in zip(results(compiled(x, y)), wanted, strict=True):
        # FP8 costs 28 dB. A sum in another order can move a few values by one FP8 step.
        assert result is each is None or oracle.sqnr(each, result) > 50


# With what our kernels must hold, in the forward and in the backward pass.
CASES = {
    rms_norms: ("RowSum", "RowSum"),
    layer_norms: ("RowSum", "RowSum"),
    modulated_norm: ("RowSum", ""),
    unbiased_deviation: ("RowSum", ""),
    norm_of_each_head: ("", ""),
    rotary_keys: ("", "Within"),
    halves: ("Within", "Within"),
    two_streams: ("Within", "Within"),
    residual_is_returned: ("Store", ""),
}


@pytest.mark.parametrize(
    ("function", "recipe"),
    [
        *((function, "tensorwise") for function in CASES),
        *in_turns(
            [(function, "speculative") for function in CASES],
            always=[(rms_norms, "speculative"), (rotary_keys, "speculative")],
            marks=slow,
        ),
    ],
)
def test_each_producer(function, recipe):
    model = Around(function, 96)
    compiled = Interpreted(model, recipe=recipe)
    for _ in range(1 + (recipe == "speculative")):  # it guesses wrongly, and then rightly
        assert_equals_the_oracle(model, compiled, recipe, (2, 20, 96))
    for code, step in zip(compiled.codes, CASES[function], strict=True):
        assert f" = {step}" in code


@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        pytest.param("delayed", "h100", marks=pytest.mark.core),
        ("rowwise", "l40s"),
        pytest.param("blockwise", "h100", marks=slow),
        pytest.param("mxfp8", "b200", marks=slow),
    ],
)
def test_norms_under_other_scales(recipe, target):
    model = Around(layer_norms, 128)
    compiled = Interpreted(model, target, recipe=recipe)
    assert_equals_the_oracle(model, compiled, recipe, (1, 128, 128))
    assert recipe in ("blockwise", "mxfp8") or all(" = RowSum" in x for x in compiled.codes)


@slow
@pytest.mark.parametrize("function", [rms_norms, thorough(rotary_keys)])
def test_one_graph_serves_every_batch_and_length(function):
    model = Around(function, 64)
    compiled = Interpreted(model, dynamic=True, recipe="speculative")
    for shape in ((3, 11, 64), (2, 67, 64)):
        assert_equals_the_oracle(model, compiled, "speculative", shape)
    assert len(compiled.codes) == 2 and f" = {CASES[function][1]}" in compiled.codes[1]
