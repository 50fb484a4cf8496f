"""`torch.export` and AOTInductor."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import fp8_compile
from benchmarks.architectures import build
from fp8_compile import Fp8Warning, quantize_parameters
from fp8_compile.deployment import gemms as deploy
from fp8_compile.hardware.targets import TARGETS
from tests.support import oracle
from tests.support.backends import TENSORWISE, quick
from tests.support.turns import thorough
from tests.support.vendor import Vendor

ANY_ROWS = ({0: torch.export.Dim.DYNAMIC},)


def mlp(recipe, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(40, 72), nn.ReLU(), nn.Linear(72, 9, bias=False)).to(dtype)
    return quantize_parameters(model, {"recipe": recipe})


def operators(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    "recipe",
    [
        *(pytest.param(x, marks=pytest.mark.core) for x in ("tensorwise", "rowwise")),
        "blockwise",
        "mxfp8",
    ],
)
@torch.no_grad()
def test_a_decomposed_program_gives_the_backends_results_in_aten_alone(recipe):
    model, has_gemm = mlp(recipe, torch.bfloat16), recipe == "tensorwise"
    has_gemm |= recipe == "rowwise" and torch.__version__ >= "2.14"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = torch.export.export(
            model, (torch.randn(16, 40).bfloat16(),), dynamic_shapes=ANY_ROWS
        )
        program = program.run_decompositions()
    assert any("multiplied in high precision" in str(x.message) for x in caught) != has_gemm
    assert operators(program).count("aten._scaled_mm.default") == 2 * has_gemm
    assert not any(name.startswith("fp8.") for name in operators(program))
    assert sum(x.nbytes for x in program.state_dict.values()) < 1.3 * (40 + 9) * 72
    x = torch.randn(21, 40).bfloat16()
    assert oracle.sqnr(quick(model, recipe=recipe)(x), program.module()(x)) > 40


@pytest.mark.parametrize(("recipe", "target"), [("blockwise", "h100"), ("mxfp8", "rtx5090")])
@torch.no_grad()
def test_block_scales_reach_a_gpus_gemm_as_it_wants_them(recipe, target, monkeypatch):
    monkeypatch.setattr(deploy, "_chip_for", lambda x, layout: TARGETS[target])
    layer, x, gemms = mlp(recipe, torch.bfloat16)[0], torch.randn(21, 40).bfloat16(), []
    with Vendor(TARGETS[target], gemms):
        output = deploy._linear(x, layer.weight.held, layer.bias)
    assert len(gemms) == 1 and oracle.sqnr(quick(layer, recipe=recipe)(x), output) > 45


@pytest.mark.parametrize("is_in_place", [False, pytest.param(True, marks=pytest.mark.core)])
def test_exporting_a_compiled_model_says_that_it_is_not_fp8(is_in_place):
    def export(model, backend):
        if is_in_place:
            model[0].compile(backend=backend)
        model = model if is_in_place else nn.Sequential(torch.compile(model, backend=backend))
        return torch.export.export(model, (torch.randn(4, 40),))

    with pytest.warns(Fp8Warning, match=r"ignores backend.*quantize_parameters"):
        export(nn.Sequential(nn.Linear(40, 8)), "fp8")
    with warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        export(nn.Sequential(nn.Linear(40, 8)), "eager"), export(mlp("tensorwise"), "fp8")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [thorough("gpt2", 8), ("mixtral", 8)])
@torch.no_grad()
def test_stock_models(name, count):
    model, tokens = (
        quantize_parameters(build(name).bfloat16(), TENSORWISE),
        torch.arange(24).view(2, 12),
    )
    model.set_attn_implementation("eager")  # torch cannot decompose GPT-2's SDPA on a CPU
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = torch.export.export(model, (tokens,)).run_decompositions()
    assert any("experts" in str(x.message) for x in caught) == (name == "mixtral")
    assert operators(program).count("aten._scaled_mm.default") == count
    assert oracle.sqnr(model(tokens).logits, program.module()(tokens).logits) > 15


@pytest.mark.slow
@torch.no_grad()
def test_an_aoti_package_runs_without_this_package(tmp_path):
    model, x = mlp("tensorwise"), torch.randn(16, 40)
    program = torch.export.export(model, (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save(x, tmp_path / "x.pt")
    serve = (
        "import sys, torch; sys.modules['fp8_compile'] = None; "
        "torch.save(torch._inductor.aoti_load_package('model.pt2')(torch.load('x.pt')), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", serve], cwd=tmp_path, check=True)
    assert oracle.sqnr(quick(model)(x), torch.load(tmp_path / "y.pt")) > 80
    assert fp8_compile.report().gemms[0].converted


@torch.no_grad()
def test_under_autocast_and_for_as_many_rows_as_the_weight_has_columns():
    model, x = mlp("tensorwise"), torch.randn(40, 40)
    with torch.autocast("cpu"):
        rows = ({0: torch.export.Dim("rows", max=1000)},)
        program = torch.export.export(model, (x[:16],), dynamic_shapes=rows).run_decompositions()
        assert oracle.sqnr(model(x), program.module()(x)) > 20
    assert operators(program).count("aten._scaled_mm.default") == 2
