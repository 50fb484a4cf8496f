"""The first-launch check: faults are injected into kernels, which then run on the CPU."""

import copy
import functools
import json
import math
import re
import uuid

import numpy as np
import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile import Fp8Error, Fp8Warning
from fp8_compile._torch import gpus
from fp8_compile.kernels.program import Program
from fp8_compile.kernels.windows import Piece, Tolerance
from fp8_compile.verify import first_launch, samples, verdicts
from fp8_compile.verify.compare import mismatch
from tests.support import gpu_cases, interpreter, oracle, producers, sass
from tests.support.backends import Interpreted, step
from tests.support.gpu_cases import CASES
from tests.support.sass.old_conversion import with_old_conversion
from tests.support.vendor import Vendor

pytestmark = pytest.mark.filterwarnings("error:.*(failed its check|unchecked)")
thorough = pytest.mark.thorough


def with_fault(model, pattern, replacement, kernel="fp8_cast", configs=None, **options):
    """`model`, whose `kernel` has its source changed in some of its launch `configs`, or all."""
    run = Interpreted(model, **{"verify": True} | options)
    sound, run.injected = run.kernel, 0

    def launcher(name, source, config_index=0):
        if name.startswith(kernel) and (configs is None or config_index in configs):
            source, count = re.subn(pattern, replacement, source)
            run.injected += count
        return sound(name, source, config_index=config_index)

    run.kernel = launcher
    return run


def linear(width=128, tokens=136):
    layer = nn.Linear(width, 144, bias=False, dtype=torch.bfloat16)
    return layer, torch.randn(tokens, width).bfloat16(), torch.randn(tokens, 144).bfloat16()


def assert_right(layer, run, x, grad, recipe="tensorwise"):
    expected = oracle.linear(x, layer.weight, grad, recipe)
    for result, wanted in zip(step(layer, run, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)


def notices():
    return fp8_compile.report().kernel_notices


TRANSPOSED_WRONGLY = r"tl\.trans\((\w+)\)", r"tl.reshape(\1, (TILE_COLUMNS, TILE_ROWS))"


@pytest.mark.core
def test_another_config_takes_over_though_the_first_step_is_all_zeros():
    layer, x, grad = linear()
    run = with_fault(layer, *TRANSPOSED_WRONGLY, configs=[0])
    with pytest.warns(Fp8Warning, match="fp8_cast_.* failed its check on cpu .torch 2") as warned:
        step(layer, run, x * 0, grad * 0)
    assert_right(layer, run, x, grad)  # and it warns no more
    assert len(notices()) == 2, "for the forward cast, and for the backward one"
    assert tuple(str(x.message) for x in warned if "check" in str(x.message)) == notices()
    assert all("values of data_q" in each and "with config 1" in each for each in notices())
    report = fp8_compile.report()
    assert notices()[0] in report.to_html().replace("&#39;", "'")
    assert "failed its check" in str(report)
    assert json.loads(report.to_jsonl().splitlines()[0])["kernel_notices"] == list(notices())


def test_verify_false_lets_the_fault_through():
    layer, x, grad = linear()
    run = with_fault(layer, *TRANSPOSED_WRONGLY, verify=False)
    with pytest.raises(AssertionError, match="dB"):
        assert_right(layer, run, x, grad)
    assert not verdicts.outcomes and "checked" not in "".join(run.codes)


@pytest.mark.slow
def test_the_real_miscompile_is_caught_in_machine_code():
    """Triton's own conversion, which the ptxas that it ships gets wrong (triton#11111)."""
    layer, x = nn.Linear(128, 128, bias=False).bfloat16(), torch.randn(128, 128).bfloat16()

    def miscompiled(verify):
        run = Interpreted(layer, verify=verify)
        run.kernel = lambda name, source, config_index=0: sass.launcher(
            name, with_old_conversion(source), run.chip, config_index
        )
        return run

    with pytest.raises(AssertionError, match="dB"):
        assert_right(layer, miscompiled(verify=False), x, x.flip(0))
    with pytest.warns(Fp8Warning, match="fp8_cast.* failed its check.* values of data_q"):
        assert_right(layer, miscompiled(verify=True), x, x.flip(0))


FAULTS = {
    "one byte in a tile": (
        "tensorwise",
        "fp8_cast",
        r"m0 \* q0_0_scale\[:, None\]",
        r"\g<0> * tl.where((row[:, None] == 5) & (column[None, :] == 9), 1.2, 1.0)",
    ),
    "no saturation": (
        "tensorwise",
        "fp8_cast",
        r"\[flat\]",
        '[tl.where(flat > 448, float("nan"), flat)]',
    ),
    "an amax of one tile": (
        "tensorwise",
        "fp8_amax",
        r"tl\.max\(magnitude_bits\(m0\)\)",
        r"\g<0> * (tile == 1)",
    ),
    "an unwritten edge": (
        "rowwise",
        "fp8_cast",
        r"mask=\(row\[:, None\] < 136\)",
        "mask=(row[:, None] < 135)",
    ),
    "a neighbour's row scale": (
        "rowwise",
        "fp8_cast",
        r"(amax = tl.load\(X\d \+ row)",
        r"\1 // 2 * 2",
    ),
    "misplaced block scales": (
        "blockwise",
        "fp8_cast",
        r"\((q0_\d_line) \* 1 \+",
        r"((\1 ^ 1) * 1 +",
    ),
    "a cast after a right guess": ("speculative", "fp8_cast", *TRANSPOSED_WRONGLY),
    "a cast after a wrong guess": ("speculative", "fp8_recast", *TRANSPOSED_WRONGLY),
    "a cast by the history": ("delayed", "fp8_cast", *TRANSPOSED_WRONGLY),
    "a history that never moves": (
        "delayed",
        "fp8_advance",
        r"age - moves.to\(tl.int32\)",
        "age - 0 * row",
    ),
    "an infinity in the history": ("delayed", "fp8_record", r'seen < float\("inf"\)', "expert < 1"),
}
EVERY_RUN = "one byte in a tile", "a cast after a right guess", "a history that never moves"


@pytest.mark.parametrize(
    "fault", [name if name in EVERY_RUN else pytest.param(name, marks=thorough) for name in FAULTS]
)
def test_plain_operators_take_over_when_every_config_is_wrong(fault):
    recipe, kernel, *change = FAULTS[fault]
    layer, x, grad = linear()
    twin = copy.deepcopy(layer)
    run, sound = with_fault(layer, *change, kernel, recipe=recipe), Interpreted(twin, recipe=recipe)
    with pytest.warns(Fp8Warning, match="Plain operators now do its work"):
        for gain in (1, 1, 0.7):
            results, expected = step(layer, run, gain * x, grad), step(twin, sound, gain * x, grad)
            assert all(map(torch.equal, results, expected))
    assert run.injected
    if recipe == "delayed":
        states = map(fp8_compile.state_dict, (layer, twin))
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    "ignored",
    [
        "column[None, :] % 2 == 0",
        *(
            pytest.param(x, marks=thorough)
            for x in (
                "column[None, :] % 2 == 1",
                "row[:, None] % 64 < 32",
                "row[:, None] % 64 >= 32",
            )
        ),
    ],
)
def test_an_amax_that_ignores_half_its_elements(ignored):
    """Wherever the largest of the made-up values happens to lie."""
    layer, x, _ = linear()
    change = (
        r"tl\.max\(magnitude_bits\(m0\)\)(?=.*\n(?!(?s:.*)tl\.max\(magnitude))",
        f"tl.max(tl.where({ignored}, 0, magnitude_bits(m0)))",
    )
    with pytest.warns(Fp8Warning, match="fp8_amax.* 1 of 1 values of amax"), torch.no_grad():
        with_fault(layer, *change, "fp8_amax", configs=[0])(x)


@pytest.mark.parametrize(
    ("recipe", "wrong"),
    [
        ("blockwise", "q0_0_descale * 2"),
        pytest.param("blockwise", "q0_0_descale * 0", marks=thorough),
        pytest.param("mxfp8", "q0_0_descale + 1", marks=thorough),
    ],
)
def test_one_wrong_block_scale_after_a_fused_producer(recipe, wrong):
    layer, x, _ = linear()
    change = (
        r"(descale_q0_0_j0 \+ (.*), )q0_0_descale",
        rf"\1tl.where(\2 == 7, {wrong}, q0_0_descale)",
    )
    run = with_fault(nn.Sequential(nn.SiLU(), layer), *change, recipe=recipe)
    with pytest.warns(Fp8Warning, match="1 of .* values of descale_q"), torch.no_grad():
        run(x)
    assert "Pointwise" in run.codes[0]


def test_a_gemm_that_skips_part_of_its_contraction():
    layer, x, grad = linear(width=256)
    change = r"for start in range\(0, 256,", "for start in range(0, 128,"
    run = with_fault(layer, *change, "fp8_gemm", gemm="triton")
    with pytest.warns(Fp8Warning, match="fp8_gemm.*values of OUT are wrong. Plain operators"):
        assert_right(layer, run, x, grad)
    assert len(notices()) == 1, "the gradients' GEMMs contract over other sizes"


def test_it_raises_only_if_nothing_passes(monkeypatch):
    """On this device the twin is wrong too, but not on the host."""
    real = first_launch.find_fault

    def with_a_wrong_twin(run, twin, arguments, on_host, **how):
        is_twin_on_device = run == twin.run or not on_host
        return "injected" if is_twin_on_device else real(run, twin, arguments, on_host)

    monkeypatch.setattr(first_launch, "find_fault", with_a_wrong_twin)
    layer, x, grad = linear()
    assert_right(layer, Interpreted(layer, verify=True), x, grad)
    assert not notices()
    with pytest.raises(Fp8Error, match=r"wrong in every launch config.*Use another GPU"):
        with_fault(layer, *TRANSPOSED_WRONGLY)(x)


@pytest.mark.parametrize(
    ("recipe", "target", "is_refused"),
    [
        ("tensorwise", "h100", True),
        ("blockwise", "h100", False),
        pytest.param("rowwise", "l40s", False, marks=thorough),
        pytest.param("mxfp8", "b200", False, marks=thorough),
    ],
)
def test_our_gemm_takes_over_from_the_vendors(monkeypatch, recipe, target, is_refused):
    """One that reads the left scales backwards, or that refuses e5m2."""
    sound = Vendor.scaled_mm

    def scaled_mm(self, a, b, scale_a, *rest, **options):
        if is_refused and a.dtype == torch.float8_e5m2:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        held = scale_a.view(torch.uint8) if scale_a.itemsize == 1 else scale_a
        backwards = torch.empty_like(held).copy_(held.flip(0)).view(scale_a.dtype)
        return sound(self, a, b, backwards, *rest, **options)

    monkeypatch.setattr(Vendor, "scaled_mm", scaled_mm)
    layer, x, grad = linear()
    run = Interpreted(layer, target, recipe=recipe, verify=True)
    why = "CUBLAS_STATUS_NOT_SUPPORTED" if is_refused else "values of OUT are wrong"
    with pytest.warns(Fp8Warning, match=f"vendor's GEMM for e.*{why}. Our own GEMM"):
        assert_right(layer, run, x, grad, recipe)
    kernels = [gemm.kernel for gemm in fp8_compile.report().gemms]
    assert kernels == ["vendor" if is_refused else "triton", "triton", "triton"]


@thorough
def test_our_grouped_gemm_takes_over_from_the_vendors(monkeypatch):
    model, [(x, ends)] = gpu_cases.grouped_experts()
    grad, sound = torch.randn(160, 48).bfloat16(), Vendor.scaled_grouped_mm

    def results(**options):
        run = Interpreted(model, recipe="rowwise", **options)
        return step(model, lambda x: run(x, ends), x, grad)

    expected = results()
    monkeypatch.setattr(Vendor, "scaled_grouped_mm", lambda *x, **k: sound(*x, **k).roll(1, 0))
    with pytest.warns(Fp8Warning, match="Our own GEMM"):
        for result, wanted in zip(results(verify=True), expected, strict=True):
            oracle.assert_matches(result, wanted)
    assert len(notices()) == 3


@pytest.mark.parametrize("recipe", ["delayed", pytest.param("speculative", marks=thorough)])
def test_it_changes_no_result_state_or_random_stream(recipe):
    layer, x, grad = linear()
    seen = []
    for verify in (False, True):
        fp8_compile.reset()
        torch.manual_seed(1)
        own = copy.deepcopy(layer)
        run = Interpreted(own, recipe=recipe, verify=verify)
        results = [step(own, run, gain * x, grad) for gain in (1, 3)]
        misses = fp8_compile.report().scalars()
        seen.append([results, fp8_compile.state_dict(own), misses, torch.rand(4)])
    assert len(verdicts.outcomes) >= 4
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_verdicts_are_kept_for_one_kernel_gpu_and_assembler(monkeypatch):
    layer, x, _ = linear()
    real, checks = first_launch.find_fault, []
    monkeypatch.setattr(first_launch, "find_fault", lambda *a: checks.append(1) or real(*a))

    def checks_by(assembler):
        checks.clear()
        torch._dynamo.reset()
        with torch.no_grad():
            run = Interpreted(layer, verify=True, identity=assembler)
            run(x), run(x)
        return len(checks)

    one, another = uuid.uuid4().hex, uuid.uuid4().hex
    assert [checks_by(one), checks_by(one), checks_by(another)] == [2, 0, 2]
    monkeypatch.setattr(gpus, "description", lambda device: "another GPU, or driver")
    assert checks_by(one) == 2


def test_a_kernel_that_has_passed_is_launched_directly():
    layer, x, _ = linear()
    run, launchers, kernels = Interpreted(layer, recipe="speculative", verify=True), [], []
    real = run.checked

    def noting(launcher):
        def checked(*work, **more):
            def adapt(kernel):
                kernels.append(real(launcher).keywords["adapt"](kernel))
                return kernels[-1]

            launchers.extend(own := first_launch.checked(*work, adapt=adapt, **more))
            return own

        return checked

    run.checked = noting
    with torch.no_grad():
        run(x)
    assert len(kernels) == 2 and [x.run for x in launchers] == [x.run for x in kernels]


def test_inputs_that_are_too_large_to_make_up_are_checked_once_they_would_show(monkeypatch):
    monkeypatch.setattr(samples, "MOST_BYTES", 0)
    layer, x, grad = linear()
    run = with_fault(layer, *TRANSPOSED_WRONGLY, configs=[0], gemm="triton")
    for _ in range(4):
        step(layer, run, torch.ones_like(x), grad * 0)
    assert notices() and all("ran unchecked: its values were zero" in each for each in notices())
    with pytest.warns(Fp8Warning, match="failed its check"):
        assert_right(layer, run, x, grad)
    assert not any("unchecked" in each for each in notices())


@pytest.mark.parametrize(
    ("first", "is_wrong"),
    [
        (5, "row[:, None] == 40"),
        pytest.param(256, "(row[:, None] == 130) & (rows_j0 < 256)", marks=thorough),
    ],
)
def test_neither_a_few_rows_nor_whole_tiles_vouch_for_all_sizes(first, is_wrong):
    layer, x, _ = linear()
    change = (
        r"m0 \* q0_0_scale\[:, None\](?=, data_q0_0_j0)",
        rf"\g<0> * tl.where({is_wrong}, 2.0, 1.0)",
    )
    run = with_fault(layer, *change, configs=[0], dynamic=True)
    layer.weight.data = layer.weight.data[:32].clone()
    with torch.no_grad():
        run(torch.randn(first, 128).bfloat16())
        assert not notices()
        with pytest.warns(Fp8Warning, match="failed its check"):
            result = run(x)
    oracle.assert_matches(result, oracle.linear(x, layer.weight, result)[0])
    assert len(run.codes) == 1


def test_a_check_that_cannot_run_says_so_and_ends_no_job(monkeypatch):
    def out_of_memory(self, *kind):
        raise torch.OutOfMemoryError

    layer, x, grad = linear()
    run = Interpreted(layer, recipe="speculative", gemm="triton", verify=True)
    monkeypatch.setattr(Program, "written", out_of_memory)
    with pytest.warns(Fp8Warning, match="ran unchecked: there was no memory for the check"):
        for _ in range(2):
            assert_right(layer, run, x, grad, "speculative")


@pytest.mark.parametrize(
    ("changed", "by", "is_allowed"),
    [(40, 1, True), (400, 1, False), (1, 3, False), (1, math.nan, False)],
)
def test_a_fused_producer_may_move_a_few_values_by_one_step(changed, by, is_allowed):
    expected = (torch.rand(100, 100) * 200 + 100).to(torch.float8_e4m3fn)
    written = expected.clone().view(torch.uint8)
    written.view(-1)[:changed] = 0x7F if math.isnan(by) else written.view(-1)[:changed] - by
    piece = Piece("data", written.view(expected.dtype), ..., expected, Tolerance(0.01), 2.0**-3)
    assert (mismatch([piece]) is None) == is_allowed
    assert (
        mismatch([piece._replace(tolerance=None)]) == f"{changed} of 10000 values of data are wrong"
    )


@pytest.fixture
def approximate_math(monkeypatch):
    """As on a GPU, these are wrong in their last bits."""

    def roughly(function):
        def apply(x):
            noise = np.random.default_rng(0).uniform(-(2.0**-21), 2.0**-21, np.shape(x))
            return (function(x) * (1 + noise)).astype(x.dtype)

        return apply

    for name in ("exp", "rsqrt", "tanh", "erf"):
        monkeypatch.setitem(interpreter.MATH, name, roughly(interpreter.MATH[name]))
    builder = interpreter.interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "create_exp", lambda s, x: s.unary_op(x, roughly(np.exp)))


def results_of(case, model, calls, target="h100", **options):
    """Of each call: the output, and then each gradient."""
    options |= {key: x for key, x in case.options.items() if key not in gpu_cases.TUNED}
    model, results = copy.deepcopy(model), []
    run = Interpreted(model, target, **options)
    for call in calls:
        with torch.set_grad_enabled(case.trains), torch.autocast("cpu", enabled=case.autocast):
            output = run(*call)
        leaves = [x for x in (*call, *model.parameters()) if x.requires_grad and case.trains]
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        grads = torch.autograd.grad(output, leaves, grad, allow_unused=True) if leaves else ()
        results += [output.detach(), *(each for each in grads if each is not None)]
    return results


def around(function, **options):
    return gpu_cases.Case(functools.partial(gpu_cases.around, function), options)


def mixtral_in_float32():
    """The interpreter has no atomic add for bfloat16, which Inductor's kernels use here."""
    model, [(x, chosen, weights)] = gpu_cases.mixtral_experts()
    return model.float(), [(x.detach().float().requires_grad_(), chosen, weights.float())]


# Their 1024 experts would take the interpreter half an hour. The stand-in runs their check.
ALL_CASES = {name: case for name, case in CASES.items() if not name.startswith("1024")} | {
    "mixtral's experts": gpu_cases.Case(mixtral_in_float32),
    "halves": around(producers.halves, recipe="blockwise"),
    "two streams": around(producers.two_streams, recipe="rowwise"),
    "modulated norm": around(producers.modulated_norm, recipe="delayed"),
    "norm of each head": around(producers.norm_of_each_head, recipe="mxfp8"),
}
EVERY_RUN_OF_CASES = "delayed experts", "layer norms", "the head's gradients"


@pytest.mark.slow
@pytest.mark.usefixtures("approximate_math")
@pytest.mark.parametrize(
    "name", [x if x in EVERY_RUN_OF_CASES else pytest.param(x, marks=thorough) for x in ALL_CASES]
)
def test_no_false_alarm(name):
    case = ALL_CASES[name]
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        results_of(case, *case.build(), verify=True)
    has_kernels = case.converts and not case.options.get("emulate")
    assert bool(verdicts.outcomes) == has_kernels and not notices()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("delayed experts", "h100"),
        pytest.param("mxfp8 experts", "rtx5090", marks=thorough),
        pytest.param("blockwise experts", "l40s", marks=thorough),
        pytest.param("mxfp8 on odd and dynamic shapes", "b200", marks=thorough),
        pytest.param("our GEMM with epilogues", "h100", marks=thorough),
        pytest.param("mixtral's experts", "h100", marks=thorough),
        pytest.param("the head's gradients", "h100", marks=thorough),
    ],
)
def test_the_twins_can_do_a_whole_step_without_waiting_for_the_device(monkeypatch, name, target):
    """As they must while a CUDA graph is captured."""
    case = ALL_CASES[name]
    model, calls = case.build()
    expected = results_of(case, model, calls, target)

    def settle_on_the_twin(self, call):
        self._settle(None)

    def run_twin(self, *given, run=first_launch._FirstLaunch._run_twin, **options):
        with monkeypatch.context() as capture:
            capture.setattr(gpus, "is_capturing", lambda device: True)
            for waiting in ("item", "tolist", "__bool__", "__int__", "nonzero"):
                capture.setattr(torch.Tensor, waiting, None)
            run(self, *given, **options)

    monkeypatch.setattr(first_launch._FirstLaunch, "_check", settle_on_the_twin)
    monkeypatch.setattr(first_launch._FirstLaunch, "_run_twin", run_twin)
    results = results_of(case, model, calls, target, verify=True)
    for result, wanted in zip(results, expected, strict=True):
        oracle.assert_matches(result, wanted)
