"""Experts on each of the vendor's grouped GEMMs. `support/vendor.py` enforces their layouts."""

import copy
import importlib
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile import Fp8Warning, Recipe
from fp8_compile._torch import blas
from fp8_compile.hardware.roofline import PRESETS, Work
from fp8_compile.hardware.targets import detect, kernel_for, takes_mx_stack
from fp8_compile.ir import ops
from fp8_compile.numerics import auto
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from tests.passes.test_experts import BF16, Experts, check
from tests.support import oracle
from tests.support.backends import Interpreted, quick, step
from tests.support.turns import thorough
from tests.support.vendor import Vendor


def kernels():
    return [gemm.kernel for gemm in fp8_compile.report().gemms if gemm.converted]


def assert_stays_on_the_device(compiled):
    assert not re.search(r"\.item\(\)|= torch\.ops\.fp8\.", "".join(compiled.codes))


@pytest.mark.parametrize(
    ("transposed", "options"),
    [(False, {"verify": True}), thorough(True, {}), thorough(True, {"templates": False})],
)
def test_mx_with_widths_and_groups_that_fill_no_tile_of_scales(transposed, options):
    model = Experts(transposed=transposed)
    compiled = Interpreted(model, "b200", recipe="mxfp8", **options)
    check(model, compiled, [5, 0, 140, 6], "mxfp8", spare=9)
    check(model, compiled, [0, 128, 32, 0], "mxfp8")
    assert kernels() == ["vendor"] * 3 and not fp8_compile.report().kernel_notices
    assert_stays_on_the_device(compiled)


@pytest.mark.parametrize("dynamic", [False, thorough(True)])
def test_mx_with_fewer_tokens_than_experts(dynamic):
    model = Experts(8, 32, 16)
    compiled = Interpreted(model, "b200", dynamic, recipe="mxfp8")
    check(model, compiled, [0, 2, 0, 0, 0, 1, 0, 0], "mxfp8")
    assert kernels() == ["vendor"] * 3


@thorough
def test_mx_with_groups_of_one_size():
    model = Experts(3)
    check(model, Interpreted(model, "b200", recipe="mxfp8"), [21] * 3, "mxfp8", batched=True)
    assert kernels() == ["vendor"] * 3


def test_our_gemm_reads_the_same_mx_scales_when_the_vendors_fails(monkeypatch):
    sound, model = Vendor.mx_grouped_mm, Experts()
    monkeypatch.setattr(Vendor, "mx_grouped_mm", lambda *given: sound(*given).roll(1, 0))
    compiled = Interpreted(model, "b200", recipe="mxfp8", verify=True, debug_sqnr=True)
    with pytest.warns(Fp8Warning, match="mx swizzled in groups.*Our own GEMM"):
        check(model, compiled, [5, 0, 140, 6], "mxfp8", spare=9)
    assert kernels() == ["triton"] * 3
    assert all(22 < gemm.sqnr_db < 32 for gemm in fp8_compile.report().gemms)


@pytest.mark.parametrize("arrangement", ["N 16x32", "T 16x32 stacked"])
def test_a_stack_that_is_in_fp8_already_is_arranged_as_it_would_be_cast(arrangement):
    layout = Layout.parse(f"e4m3fn mx ceil {arrangement} swizzled even:3x128")
    stack = torch.randn(3, 144, 160).mul(4).exp()
    held = [Stored.of(matrix, layout.canonical()) for matrix in stack]
    data, grid = (torch.stack([getattr(x, name) for x in held]) for name in ("data", "descales"))
    assert grid.shape == Blocks.of(layout).grid_of(stack.shape)
    arranged = ops.arrange(data.view(torch.uint8), grid, str(layout))
    for ours, wanted in zip(
        arranged, ops.cast(stack.flatten(0, 1), [], str(layout), None), strict=True
    ):
        assert torch.equal(ours.view(torch.uint8), wanted.view(torch.uint8))


@thorough
@torch.no_grad()
def test_stored_mx_experts_are_read_in_place_at_a_width_that_is_no_multiple_of_128():
    model, ends = Experts(3, 160, 48), torch.tensor([5, 5, 24], dtype=torch.int32)
    x = torch.randn(24, 160, dtype=BF16)
    wanted = quick(model, recipe="mxfp8")(x, ends)
    fp8_compile.quantize_parameters(model, {"recipe": "mxfp8"})
    compiled = Interpreted(model, "b200", recipe="auto", policy="all")
    oracle.assert_matches(compiled(x, ends), wanted)
    assert [(g.kernel, g.storage) for g in fp8_compile.report().gemms] == [
        ("vendor", "used as stored")
    ]
    assert not re.search(r"empty_strided\w*\(\((144|3, 48), \d{3}\)", compiled.codes[0])


@pytest.mark.parametrize("transposed", [True, thorough(False)])
def test_experts_that_are_stored_by_default_serve_as_mx_in_both_directions(transposed):
    model = Experts(depth=160, width=48, transposed=transposed)
    model.is_transposed = transposed  # as transformers marks them
    plain, stored = copy.deepcopy(model), fp8_compile.quantize_parameters(model)
    plain.weight.data = stored.weight.dequantize()
    x, grad = torch.randn(40, 160, dtype=BF16), torch.randn(40, 48, dtype=BF16)
    ends = torch.tensor([5, 5, 30, 40], dtype=torch.int32)
    cast_again = quick(plain, recipe="mxfp8")
    wanted = step(plain, lambda x: cast_again(x, ends), x, grad)
    fp8_compile.reset()
    compiled = Interpreted(stored, "b200", recipe="auto", policy="all", verify=True)
    x = x.requires_grad_()
    output = compiled(x, ends)
    for result, exact in zip([output, *torch.autograd.grad(output, x, grad)], wanted, strict=False):
        oracle.assert_matches(result, exact)
    report = fp8_compile.report()
    assert [(g.kernel, g.storage) for g in report.gemms[:2]] == [("vendor", "used as stored")] * 2
    assert "unscaled exact T 16x32 stacked" in "".join(compiled.codes) and not report.kernel_notices


@pytest.mark.parametrize("family", ["gpt_oss", thorough("qwen3_moe")])
@pytest.mark.parametrize("target", ["b200", thorough("h100")])
def test_the_default_runs_transformers_experts_on_the_vendors_gemm(family, target):
    """gpt-oss's have biases and transposed weights. The routing is given, so that it cannot tip."""
    transformers = pytest.importorskip("transformers")
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 96, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, hidden_size=160, num_experts=4, **sizes)
    config._experts_implementation = "grouped_mm"
    classes = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    model = getattr(classes, type(config).__name__.replace("Config", "Experts"))(config).to(BF16)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    weights, chosen = torch.rand(40, 3, dtype=BF16).topk(2)  # the last expert gets no token
    x, grad = torch.randn(2, 40, 160, dtype=BF16)
    compiled = Interpreted(model, target, recipe="auto", policy="all")
    exact, results = (
        step(model, lambda x, run=run: run(x, chosen, weights), x, grad)
        for run in (model, compiled)
    )
    assert all(sqnr > 18 for sqnr in map(oracle.sqnr, exact, results))
    assert kernels() == ["vendor"] * 6
    assert {g.recipe == "mxfp8" for g in fp8_compile.report().gemms} == {target == "b200"}
    assert_stays_on_the_device(compiled)


@pytest.mark.core
@pytest.mark.parametrize(
    ("minor", "flags", "recipe"),
    [(0, "-DUSE_MSLK -O2", "mxfp8"), (0, "-O2 USE_MSLK=OFF", None), (3, "-DUSE_MSLK", None)],
)
def test_the_default_is_mx_only_where_the_build_has_the_kernel(monkeypatch, minor, flags, recipe):
    chip = SimpleNamespace(name="gpu", major=10, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: chip)
    monkeypatch.setattr(torch.__config__, "show", lambda: flags)
    target = detect(torch.device("cuda"))
    for each in (target, target.configured("ocp", emulate=True)):
        picked = auto.for_plain((8, 32, 32), takes_mx_stack(each, (8, 32, 32), BF16)).recipe
        assert picked.name == (recipe or auto.EXPERTS.recipe.name)
    assert not takes_mx_stack(target, (8, 32, 32), torch.float16)
    assert not takes_mx_stack(target, (1024, 32, 32), BF16)
    kernel = kernel_for(target, Recipe.named("mxfp8"), "output", BF16, experts=8)
    assert kernel == ("vendor" if recipe else "bf16")


def test_the_vendors_grouped_gemm_is_priced_alike_under_any_scales():
    works = (Work(1e12, 1, scales, is_grouped=True) for scales in ("row", "tensor", "1x128", "mx"))
    [seconds] = {PRESETS["b200"].computing(work, 0) for work in works}
    assert seconds > 1.5 * PRESETS["b200"].computing(Work(1e12, 1, "mx"), 0)


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="it cannot trace the call")
@pytest.mark.parametrize(
    ("recipe", "target", "wanted"),
    [
        ("tensorwise", "b200", ["vendor"] * 3),
        thorough("speculative", "h100", ["vendor"] * 3),
        thorough("blockwise", "h100", ["triton", "triton", "vendor"]),
    ],
)
def test_a_build_with_cublas_grouped_gemm(monkeypatch, recipe, target, wanted):
    monkeypatch.setattr(blas, "has_grouped_cublas", lambda: True)
    model = Experts()
    compiled = Interpreted(model, target, recipe=recipe, verify=recipe == "tensorwise")
    check(model, compiled, [0, 5, 140, 6], recipe, spare=9)
    assert kernels() == wanted and not fp8_compile.report().kernel_notices
    assert_stays_on_the_device(compiled)
