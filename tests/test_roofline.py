"""The speed model, and what is decided by it."""

import dataclasses
import json
import statistics
import warnings

import pytest
import torch
from torch import nn

import fp8_compile
from benchmarks import fit
from benchmarks.roofline import points
from fp8_compile import Fp8Error, Fp8Warning, cli
from fp8_compile.hardware import roofline
from fp8_compile.hardware.calibrate import calibrate
from fp8_compile.hardware.calibration import calibration_file, roofline_for, save_calibration
from fp8_compile.hardware.targets import TARGETS, Target
from tests.support.backends import TENSORWISE, Interpreted, quick, quick_backend
from tests.test_experts import Experts

H100 = roofline.PRESETS["h100"]


def explained(tokens, depth, width, **options):
    with torch.device("meta"):
        layer = nn.Linear(depth, width, bias=False).bfloat16()
        x = torch.empty(tokens, depth, dtype=torch.bfloat16, requires_grad=True)
    return fp8_compile.explain(layer, x, options=TENSORWISE | options)


def test_a_large_linear_by_hand():
    explanation, n = explained(8192, 8192, 8192), 8192
    # Arithmetic is ten times the bytes' time in bfloat16, and five times in FP8.
    gemms = 3 * (2 * n**3 / H100.fp8_rate + 4.3e-6)
    casts = 3 * n * n * (2 + 2 + 1 + 1) / H100.bandwidth + 4 * 1.3e-6
    bf16 = 3 * (2 * n**3 / H100.bf16_rate + 3.2e-6)
    records = explanation.report.gemms
    assert sum(each.modelled_seconds for each in records) == pytest.approx(gemms + casts, rel=2e-3)
    assert explanation.report.modelled_speedup == pytest.approx(bf16 / (gemms + casts), rel=2e-3)
    assert explanation.modelled_seconds == pytest.approx(gemms + casts, rel=0.05)
    assert explanation.baseline.modelled_seconds == pytest.approx(bf16, rel=2e-3)
    assert "Modelled, not timed" in str(explanation) and "on h100" in str(explanation.report)


@pytest.mark.parametrize("chip", fit.CHIPS)
def test_the_median_error_on_shapes_that_were_not_fitted(chip):
    timings = fit.read()
    for scales in roofline.GemmCosts._fields:
        errors = fit.held_out_errors(roofline.PRESETS[chip], timings[chip, scales])
        assert len(errors) == 18 * 8
        if fit.kernel_of(chip, scales) == "vendor":
            assert statistics.median(errors) <= (0.15 if chip == "rtxpro6000" else 0.12), scales


@pytest.mark.thorough
def test_the_presets_are_the_fit_to_the_other_shapes():
    timings = {
        key: [x._replace(seconds=1.0) if x.is_held_out else x for x in each]
        for key, each in fit.read().items()
    }
    fitted, preset = fit.fit("b200", timings), roofline.PRESETS["b200"]
    for rate in roofline.RATES:
        assert getattr(fitted, rate) == pytest.approx(getattr(preset, rate), rel=0.01)
    for ours, theirs in zip(fitted.gemms, preset.gemms, strict=True):
        assert ours == pytest.approx(theirs, abs=0.051)


def test_the_error_on_others_training_steps():
    """Not torchao's with row scales, whose casts move half as much again as those priced."""
    unfitted = [point for point in points() if point.recipe != "rowwise"]
    assert len(unfitted) == 5
    for point in unfitted:
        assert abs(point.error) < 0.2 and (point.modelled > 1) == (point.timed > 1), point


@pytest.mark.parametrize(
    ("recipe", "experts", "tokens", "depth", "width", "gains"),
    [
        ("tensorwise", 128, 131072, 2048, 1536, False),
        ("rowwise", 8, 32768, 4096, 28672, True),
        ("rowwise", 64, 8192, 4096, 4096, False),
        ("blockwise", 8, 32768, 14336, 4096, False),
        ("mxfp8", 8, 32768, 4096, 14336, False),
        ("mxfp8", 1, 8192, 4096, 14336, False),
    ],
)
def test_the_report_and_explain_are_one_model(recipe, experts, tokens, depth, width, gains):
    with torch.device("meta"):
        x = torch.empty(tokens, depth, dtype=torch.bfloat16, requires_grad=True)
        model, inputs = Experts(experts, depth, width), [x, torch.empty(experts, dtype=torch.int32)]
        if experts == 1:
            model, inputs = nn.Linear(depth, width, bias=False).bfloat16(), [x]
    found = fp8_compile.explain(model, *inputs, options={"recipe": recipe})
    by_launches = found.baseline.modelled_seconds / found.modelled_seconds
    assert found.report.modelled_speedup == pytest.approx(by_launches, rel=0.1)
    assert (found.report.modelled_speedup > 1) == (by_launches > 1) == gains


def test_profitable_goes_by_the_token_count():
    assert all(g.converted for g in explained(8192, 4096, 4096, policy="profitable").report.gemms)
    records = explained(64, 4096, 4096, policy="profitable").report.gemms
    assert {g.reason for g in records} == {"modelled to be slower in FP8 on h100 at this size"}


@pytest.fixture
def calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_COMPILE_CALIBRATION", str(tmp_path / "new" / "rates.json"))
    return calibration_file()


@pytest.mark.core
def test_a_dynamic_graph_is_compiled_again_only_where_the_choice_changes(calibration):
    # A chip on which a 64-wide layer starts to pay at some hundreds of tokens.
    save_calibration(roofline.Roofline("h100", 1e9, 1e11, 1e12, 3e-3))
    layer, graphs, converted = nn.Linear(64, 64, bias=False).bfloat16(), [], []
    compiled = torch.compile(
        layer, backend=quick_backend(graphs, policy="profitable"), dynamic=True
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Fp8Warning)
        for tokens in (20, 100, 5000, 3000, 50):
            x = torch.randn(tokens, 64).bfloat16()
            converted.append(not torch.equal(compiled(x), layer(x)))
    assert converted == [False, False, True, True, False] and len(graphs) == 2


def test_a_gpu_run_that_would_lose_warns_once_and_emulation_does_not():
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(16, 32)
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        quick(layer)(x)
        assert not caught
        for _ in range(2):
            Interpreted(layer)(x)
    [message] = [str(each.message) for each in caught if each.category is Fp8Warning]
    assert "modelled" in message and "'policy': 'profitable'" in message


def test_calibration_replaces_one_devices_constants(calibration):
    measured = calibrate(torch.device("cpu"), size=64)
    assert all(value > 0 for value in dataclasses.astuple(measured)[1:5])
    other = dataclasses.replace(H100, name="RTX 9000", bandwidth=1e12)
    for each in (other, measured):
        save_calibration(each)
    assert roofline_for(Target("NVIDIA H100 PCIe", "sm90", "ocp")).rates() == measured.rates()
    assert roofline_for(TARGETS["h100"]).gemms == H100.gemms
    assert roofline_for(Target("RTX 9000", "sm89", "ocp")).rates() == other.rates()
    assert roofline_for(Target("RTX 4090", "sm89", "ocp")).name == "l40s"
    assert roofline_for(TARGETS["b200"]) == roofline.PRESETS["b200"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a calibration"),
        ('{"version": 1, "devices": [{"name": "h100"}]}', "not a calibration"),
        (json.dumps({"version": 2}), "format version 2"),
    ],
)
def test_a_bad_calibration_names_the_file(calibration, text, message):
    calibration.parent.mkdir()
    calibration.write_text(text)
    with pytest.raises(Fp8Error, match=rf"rates.json .*{message}"):
        roofline_for(TARGETS["h100"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_calibrate_refuses_a_cpu(calibration, capsys):
    assert cli.main(["calibrate"]) == 1
    assert "needs a GPU" in capsys.readouterr().err and not calibration.exists()
