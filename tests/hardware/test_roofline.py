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
from benchmarks.models import FeedForward
from benchmarks.roofline import points
from fp8_compile import Fp8Error, Fp8Warning, cli
from fp8_compile.diagnostics.records import modelled_totals
from fp8_compile.hardware import roofline
from fp8_compile.hardware.calibrate import calibrate
from fp8_compile.hardware.calibration import calibration_file, roofline_for, save_calibration
from fp8_compile.hardware.linears import Linear, Operand, Priced
from fp8_compile.hardware.targets import TARGETS, Target
from fp8_compile.numerics import auto
from fp8_compile.numerics.recipes import GEMMS
from tests.passes.test_expert_producers import stock_experts
from tests.passes.test_experts import Experts
from tests.support.backends import TENSORWISE, Interpreted, quick, quick_backend

H100, ALL = roofline.PRESETS["h100"], {"policy": "all"}
thorough = pytest.mark.thorough


def explained(tokens, depth, width, **options):
    with torch.device("meta"):
        layer = nn.Linear(depth, width, bias=False).bfloat16()
        x = torch.empty(tokens, depth, dtype=torch.bfloat16, requires_grad=True)
    return fp8_compile.explain(layer, x, options=TENSORWISE | options)


def test_a_large_linear_by_hand():
    explanation, n = explained(8192, 8192, 8192), 8192
    # Arithmetic is ten times the bytes' time in bfloat16, and five times in FP8.
    gemms = 3 * (2 * n**3 / H100.fp8_rate + 4.3e-6)
    casts = 3 * n * n * (2 + 2 + 1 + 1) / H100.bandwidth + 6 * 1.3e-6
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
    for scales in roofline.GemmCosts._fields[: 5 if TARGETS[chip].has_nvfp4_units else 4]:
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


@pytest.mark.parametrize(
    ("target", "gains", "runs"),
    [
        ("b200", True, "vendor"),
        pytest.param("h100", False, "bf16 GEMM on the NVFP4 values", marks=pytest.mark.thorough),
    ],
)
def test_nvfp4_gains_only_on_its_own_units_and_the_report_says_which_run(target, gains, runs):
    layer = nn.Linear(8192, 8192, False, "meta", torch.bfloat16)
    options = {"recipe": "nvfp4"}
    found = fp8_compile.explain(layer, on_meta(8192, 8192), target=target, options=options)
    assert (assert_they_save_the_same(found) > 1) == gains
    assert "3 of 3 GEMMs in NVFP4" in str(found) and f"nvfp4 ({runs})" in str(found)
    assert "FP8" not in str(found) and ">NVFP4</td>" in found.report.to_html()


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def assert_they_save_the_same(found):
    """The report's estimate, against the generated code. Returns the latter's speed."""
    ours, bf16 = modelled_totals(found.report.gemms)
    saved = found.baseline.modelled_seconds - found.modelled_seconds
    assert bf16 - ours == pytest.approx(saved, abs=0.05 * bf16)
    assert (bf16 > ours) == (saved > 0)
    return found.baseline.modelled_seconds / found.modelled_seconds


@pytest.mark.parametrize(
    ("target", "recipe", "tokens", "gains"),
    [
        ("h100", "speculative", 4096, True),
        pytest.param("h100", "tensorwise", 256, False, marks=thorough),
        pytest.param("b200", "speculative", 4096, True, marks=thorough),
    ],
)
def test_the_report_allows_for_fused_and_shared_casts(target, recipe, tokens, gains):
    with torch.device("meta"):
        model = FeedForward(896, 4864).bfloat16()
    found = fp8_compile.explain(
        model, on_meta(tokens, 896), target=target, options={"recipe": recipe}
    )
    assert (assert_they_save_the_same(found) > 1) == gains


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"recipe": "rowwise", "policy": "profitable"}, 1.5, 2),  # one byte in place of two
        ({"recipe": "tensorwise"}, 0.45, 0.5),  # it is cast again in two passes, which moves four
    ],
)
def test_decoding_with_a_stored_weight_is_compared_with_bfloat16(options, least, most):
    with torch.device("meta"):
        layer = nn.Linear(4096, 14336, bias=False).bfloat16()
    fp8_compile.quantize_parameters(layer, {"recipe": "rowwise"})
    with torch.no_grad():
        found = fp8_compile.explain(layer, on_meta(8, 4096), options=options)
    assert least < assert_they_save_the_same(found) < most and found.report.gemms[0].converted
    assert found.baseline.launches == 0


def test_a_float32_layer_that_is_left_alone_neither_gains_nor_loses():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))
    with torch.no_grad():
        quick(lambda x: model(x).topk(2).values, recipe="tensorwise")(torch.randn(16, 32))
    router = fp8_compile.report().gemms[1]
    assert not router.converted and router.modelled_seconds == router.modelled_bf16_seconds > 0


class Gathering(nn.Linear):
    def forward(self, x, rows):
        return super().forward(x[rows])


def test_a_gather_counts_the_rows_that_it_loads_and_a_miss_loads_them_again():
    with torch.device("meta"):
        layer = Gathering(2048, 1024, bias=False).bfloat16()
    inputs, gathered = (on_meta(1024, 2048), on_meta(8192, dtype=torch.int64)), 8192 * 2048
    with torch.no_grad():
        found = fp8_compile.explain(layer, *inputs, options={"recipe": "speculative"})
    weight = layer.weight.numel()
    assert found.baseline.traffic_bytes == (2 + 2) * gathered + 8 * 8192
    assert found.traffic_bytes == pytest.approx((2 + 1) * (gathered + weight), rel=0.01)
    missed = 3 * (roofline.MISSES["input"] * gathered + roofline.MISSES["weight"] * weight)
    wanted = H100.moving(found.traffic_bytes + missed, found.launches)
    assert found.modelled_parts.rest == pytest.approx(wanted, rel=0.01)
    assert_they_save_the_same(found)


def test_wrong_guesses_cost_the_share_of_the_experts_rows_that_they_repeat():
    with torch.device("meta"):
        model, ends = Experts(128, 2048, 1536), torch.empty(128, dtype=torch.int32)
    with torch.no_grad():
        found = fp8_compile.explain(model, on_meta(131072, 2048), ends, options=ALL)
    missed = (2 + 1) * 131072 * 2048 * roofline.EXPERT_MISSES["input"]["pow4"]
    wanted = H100.moving(found.traffic_bytes + missed, found.launches)
    assert found.modelled_parts.rest == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Nothing in this model was converted")
@pytest.mark.parametrize(("count", "gains"), [(32, True), pytest.param(256, False, marks=thorough)])
def test_the_report_prices_a_mixture_as_its_code_is(count, gains):
    with torch.device("meta"):
        model = stock_experts(2048, 768, count).bfloat16()
    given = on_meta(8192, 2048), on_meta(8192, 8, dtype=torch.long), on_meta(8192, 8)
    ours, plain = (
        fp8_compile.explain(model, *given, options=options)
        for options in (ALL, {"recipe": "mxfp8", "policy": "profitable"})
    )
    assert not any(gemm.converted for gemm in plain.report.gemms)
    fp8, bf16 = modelled_totals(ours.report.gemms)
    saved = plain.modelled_seconds - ours.modelled_seconds
    assert bf16 - fp8 == pytest.approx(saved, abs=0.05 * bf16)
    assert (bf16 > fp8) == (saved > 0) == gains


def test_converting_only_some_gemms_of_experts_still_costs_the_slower_gather():
    routed = Operand(is_computed=True, producer_bytes=2.0, spared_bytes=1.75)
    layer = Linear(131072, 2048, 1536, GEMMS, experts=128, input=routed)
    priced = Priced.on(TARGETS["h100"], H100, layer, auto.EXPERTS.recipe, GEMMS)
    for gemms in (GEMMS, GEMMS[1:]):
        ours = priced.converting(gemms)
        extra = ours.total() - ours.changed(input=routed._replace(spared_bytes=0.0)).total()
        assert extra == pytest.approx(1.75 * 131072 * 2048 / H100.bandwidth)


@pytest.mark.parametrize(("width", "gains"), [(256, False), (2048, True)])
def test_advise_gives_the_speed_of_the_models_own_widths(width, gains):
    model = nn.Sequential(nn.GELU(), nn.Linear(width, width, bias=False)).bfloat16()
    with torch.no_grad():
        x, options = torch.randn(4, width).bfloat16(), {"recipe": "speculative"}
        advice = fp8_compile.advise(model, x, options=options)
        found = fp8_compile.explain(model, on_meta(16384, width), options=advice.options)
    seconds = advice.modelled_seconds
    said = seconds["advised"], seconds["high precision"]
    assert said == pytest.approx(modelled_totals(found.report.gemms))
    assert (assert_they_save_the_same(found) > 1) == gains == ("too narrow" not in str(advice))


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
