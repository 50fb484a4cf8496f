"""Real kernels and vendor GEMMs against the CPU's emulation, which the other tests vouch for."""

import copy

import pytest
import torch
from torch import nn

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.backend import fp8
from fp8_compile.cli import checks
from fp8_compile.cli.checks import SAME_FP8_VALUES_DB
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.recipes import RECIPE_NAMES
from fp8_compile.targets import detect
from tests.support.backends import quick, step

pytestmark = pytest.mark.gpu


def flavor_of(device):
    return detect(device).flavor or "ocp"


def on_device(model, device, dynamic=None, **options):
    options |= {"flavor": flavor_of(device), "emulate": device.type == "cpu"}
    return torch.compile(model, backend=fp8, options=options, dynamic=dynamic)


def agreement(expected, results):
    return min(sqnr_db(a.float(), b.float().cpu()) for a, b in zip(expected, results, strict=True))


def test_cast_kernels_give_the_reference_bytes(device):
    assert [passed for _, passed, _ in checks.casts(device)] == [True, True]


def test_the_doctor_passes_this_machine(device):
    assert [passed for _, passed, _ in checks.gemms(device)] == [True] * len(RECIPE_NAMES)


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_three_gemms_on_odd_and_dynamic_shapes(device, recipe):
    layer = nn.Linear(267, 144).bfloat16()
    twin = copy.deepcopy(layer).to(device)
    reference = quick(layer, recipe=recipe, flavor=flavor_of(device))
    compiled = on_device(twin, device, dynamic=True, recipe=recipe)
    for rows in (150, 17):
        x = (torch.randn(rows, 267) * torch.logspace(-1, 1, rows)[:, None]).bfloat16()
        grad = torch.randn(rows, 144).bfloat16()
        results = step(twin, compiled, x.to(device), grad.to(device))
        assert agreement(step(layer, reference, x, grad), results) > SAME_FP8_VALUES_DB
    x[3, 5] = torch.inf
    assert not step(twin, compiled, x.to(device), grad.to(device))[0].isfinite().all()


def test_delayed_scaling_under_cuda_graphs(device):
    layer = nn.Linear(64, 32, bias=False)
    twin = copy.deepcopy(layer).to(device)
    reference = quick(layer, recipe="delayed", flavor=flavor_of(device))
    compiled = on_device(twin, device, recipe="delayed", mode="reduce-overhead")
    for gain in (1, 4, 0.5, 2, 0.1):
        torch.compiler.cudagraph_mark_step_begin()
        x, grad = torch.randn(32, 64) * gain, torch.randn(32, 32)
        results = step(twin, compiled, x.to(device), grad.to(device))
        assert agreement(step(layer, reference, x, grad), results) > SAME_FP8_VALUES_DB
    torch.testing.assert_close(
        fp8_compile.state_dict(twin), fp8_compile.state_dict(layer), rtol=0, atol=0
    )
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] or device.type == "cpu"


def test_sqnr_of_an_mlp(device):
    model = FeedForward(256, 512).to(device, torch.bfloat16)
    x = torch.randn(128, 256, device=device, dtype=torch.bfloat16)
    step(model, on_device(model, device, recipe="blockwise", debug_sqnr=True), x, x)
    assert [26 < gemm.sqnr_db < 31 for gemm in fp8_compile.report().gemms] == [True] * 9
