"""Norms, slices and concatenations in the cast kernel, against eager torch and the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import oracle
from tests.support.backends import Interpreted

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


class Around(nn.Module):
    """`function(linear, x, y, gains)`, in float32 so that hardly any FP8 rounding can differ."""

    def __init__(self, function, width):
        super().__init__()
        self.function, self.layer = function, nn.Linear(width, width, bias=False)
        self.gains = nn.ParameterList(torch.randn(width) for _ in range(4))

    def forward(self, x, y, linear=None):
        return self.function(linear or self.layer, x, y, self.gains)


def rms(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * gain


def rms_norms(linear, x, y, gains):
    stream = x + y
    return rms(stream + linear(rms(stream, gains[0])), gains[1])


def layer_norms(linear, x, y, gains):
    stream, width = x + y + 3, x.shape[-1:]
    stream = stream + linear(F.layer_norm(stream, width, gains[0], gains[1]))
    return F.layer_norm(stream, width, gains[2], gains[3])


def modulated_norm(linear, x, y, gains):
    """As in a diffusion transformer: a scale, a shift and a gate for each sample."""
    scale, shift, gate = y[:, :1], y[:, 1:2], y[:, 2:3]
    stream = x + gate * linear(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
    return F.layer_norm(stream, x.shape[-1:])


def unbiased_deviation(linear, x, y, gains):
    return linear((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)) * y


def norm_of_each_head(linear, x, y, gains):
    heads = linear(rms(x.unflatten(-1, (2, -1)), 2).flatten(-2)).unflatten(-1, (2, -1))
    return rms(heads, 1).flatten(-2) * y


def rotary_keys(linear, x, y, gains):
    """Rotary embeddings, and each key repeated for its group of queries."""
    heads = linear(x).unflatten(-1, (2, -1)).transpose(1, 2)
    half = heads.shape[-1] // 2
    swapped = torch.cat([-heads[..., half:], heads[..., :half]], -1)
    cos, sin = (each[:1, None] for each in y.detach().chunk(2, -1))
    keys = heads * cos + swapped * sin
    return keys[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def halves(linear, x, y, gains):
    half = x.shape[-1] // 2
    gate, up = linear(torch.cat([x[..., half:] * 2, -y[..., :half]], -1)).chunk(2, -1)
    return F.silu(gate) * up


def two_streams(linear, x, y, gains):
    both = linear(torch.cat([x[:, 3:], y.relu(), x[:, :1]], 1))
    return torch.cat([both[:, :5] * 2, both[:, -4:]], 1)


def residual_is_returned(linear, x, y, gains):
    stream = x * gains[0] + y
    return torch.stack([linear(stream), stream.cumsum(1)])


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


@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("speculative", marks=slow)])
@pytest.mark.parametrize("function", CASES)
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
@pytest.mark.parametrize("function", [rms_norms, rotary_keys])
def test_one_graph_serves_every_batch_and_length(function):
    model = Around(function, 64)
    compiled = Interpreted(model, dynamic=True, recipe="speculative")
    for shape in ((3, 11, 64), (2, 67, 64)):
        assert_equals_the_oracle(model, compiled, "speculative", shape)
    assert len(compiled.codes) == 2 and f" = {CASES[function][1]}" in compiled.codes[1]
