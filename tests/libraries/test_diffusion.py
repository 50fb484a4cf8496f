"""diffusers' models, and 1x1 convolutions."""

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks import sweep
from benchmarks.architectures import batch_for, build
from tests.support import oracle
from tests.support.backends import Interpreted, quick, quick_backend, real, step

slow = pytest.mark.slow


def as_rows(x):
    return x.movedim(1, -1).flatten(0, -2)


@pytest.mark.parametrize(
    ("kind", "size", "is_channels_last", "way", "recipe"),
    [
        pytest.param(nn.Conv2d, (5, 7), False, quick, "tensorwise", marks=pytest.mark.core),
        (nn.Conv2d, (5, 7), True, quick, "rowwise"),
        (nn.Conv1d, (19,), False, quick, "delayed"),
        (nn.Conv3d, (2, 3, 4), False, quick, "mxfp8"),
        pytest.param(nn.Conv2d, (5, 7), False, Interpreted, "blockwise", marks=slow),
        pytest.param(nn.Conv2d, (5, 7), True, real, "tensorwise", marks=slow),
    ],
)
def test_a_1x1_convolution_is_a_linear_over_its_channels(kind, size, is_channels_last, way, recipe):
    layer, x, grad = kind(24, 40, 1), torch.randn(2, 24, *size), torch.randn(2, 40, *size)
    x = x.to(memory_format=torch.channels_last) if is_channels_last else x
    compiled = way(lambda x: layer(x), recipe=recipe, convert_convolutions=True)
    output, grad_input, grad_weight, grad_bias = step(layer, compiled, x, grad)
    wanted = oracle.linear(as_rows(x), layer.weight.flatten(1), as_rows(grad), recipe)
    ours = as_rows(output) - layer.bias, as_rows(grad_input), grad_weight.flatten(1)
    assert min(map(oracle.sqnr, wanted, ours)) > 100 and output.stride() == layer(x).stride()
    torch.testing.assert_close(grad_bias, as_rows(grad).sum(0))
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 3


def test_the_report_names_the_option_and_other_convolutions_stay():
    others = {"kernel_size": 3, "padding": 1}, {"stride": 2}, {"groups": 2}, {"padding": 1}
    layers = (nn.Conv2d(16, 16, **{"kernel_size": 1} | each) for each in ({}, *others))
    model, x = nn.Sequential(*layers), torch.randn(2, 16, 8, 8)
    with pytest.warns(fp8_compile.Fp8Warning, match="Nothing in this model was converted"):
        assert torch.equal(quick(model)(x), model(x))
    reasons = [gemm.reason for gemm in fp8_compile.report().gemms]
    assert ["convert_convolutions=True" in why for why in reasons] == [True] + [False] * 4
    fp8_compile.reset()
    quick(model, convert_convolutions=True)(x).sum().backward()
    converted = [(gemm.fqn, gemm.gemm) for gemm in fp8_compile.report().gemms if gemm.converted]
    assert converted == [("0", "output"), ("0", "grad_weight")]


def test_convolutions_that_share_an_input_under_checkpointing_and_any_size():
    first, second = nn.Conv2d(16, 32, 1), nn.Conv2d(16, 32, 1, bias=False)

    def gated(x):
        return checkpoint(lambda x: first(x).sigmoid() * second(x), x, use_reentrant=False)

    both, compiled = nn.ModuleList([first, second]), quick(gated, True, convert_convolutions=True)
    for height in (5, 9):
        given = torch.randn(2, 16, height, 6), torch.randn(2, 32, height, 6)
        sqnrs = map(oracle.sqnr, step(both, gated, *given), step(both, compiled, *given))
        assert all(20 < sqnr < 45 for sqnr in sqnrs)
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 6


@slow
def test_inference_and_lora_on_stored_weights_with_repeated_blocks():
    model, options = build("wan"), {"recipe": "rowwise"}
    batch = batch_for("wan", fp8_compile.quantize_parameters(model, options))
    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))

    def results():
        with torch.no_grad():
            output = model(**batch)[0]
        gradients = torch.autograd.grad(model(**batch)[0], sweep.trained(model), output)
        return output, torch.cat([each.flatten() for each in gradients])

    exact = results()
    model.compile_repeated_blocks(backend=quick_backend(**options), fullgraph=True)
    fp8_compile.register(model)
    assert all(18 < sqnr < 60 for sqnr in map(oracle.sqnr, exact, results()))
    gemms = [gemm for gemm in fp8_compile.report().gemms if gemm.parameter]
    assert all(bool(gemm.storage) == gemm.converted != ("lora_" in gemm.fqn) for gemm in gemms)
    assert any("blocks.1." in gemm.fqn for gemm in gemms)
