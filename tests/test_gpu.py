"""Torch's real CUDA path: on a GPU, or on the stand-in for one (`make test-stand-in`).

On either, a step must not wait for the device or skip a CUDA graph. A GPU's values are held to the
CPU's emulation, which the other tests vouch for. The stand-in has no values, but it shows each
launch, and those are held to `explain`'s.
"""

import contextlib
import copy
import functools
import itertools
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import fresh_cache

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.backend import fp8
from fp8_compile.cli import checks
from fp8_compile.cli.checks import SAME_FP8_VALUES_DB
from fp8_compile.hardware.targets import TARGETS, detect
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.recipes import RECIPE_NAMES
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import session
from fp8_compile.verify import first_launch, verdicts
from tests.support import gpu_cases, stand_in
from tests.support.backends import TENSORWISE, quick
from tests.support.gpu_cases import CASES
from tests.support.llama import tiny_llama, tokens
from tests.support.stand_in import process
from tests.support.turns import in_turns, thorough

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
]
THOROUGH = pytest.mark.thorough
HAS_VALUES = not stand_in.IS_ACTIVE
core = pytest.mark.core
CORE_CASES = ("delayed in a CUDA graph", "delayed experts", "our GEMM with epilogues")
EVERY_RUN = (
    "blockwise on odd and dynamic shapes",
    "speculative on odd and dynamic shapes",
    "our GEMM on odd and dynamic shapes",
    "speculative_e4m3 experts",
    "nvfp4 in a CUDA graph",
    "blockwise experts",
    "1024 rowwise experts",
    "decoding experts",
    "mixtral's experts",
    "rotary embeddings",
    "the head's gradients",
    "autocast",
    "emulation",
    "llama",
    "causal attention",
    "stored weights",
    "lora",
    "max-autotune on stored weights",
)
WARM_UP_STEPS = 3  # a CUDA graph is warmed up, recorded and then replayed


@pytest.fixture(autouse=True)
def settings():
    counters.clear()
    with (
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        # One launch config for each of Inductor's own kernels, unless under max-autotune.
        torch._inductor.config.patch({"triton.autotune_pointwise": False}),
    ):
        yield
    # A kernel that failed has been replaced, so no value would show it.
    assert not fp8_compile.report().kernel_notices


def flavor_of(device):
    return {"flavor": detect(device).flavor}


def moved(call, device):
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in call]


def step(case, model, run, call):
    """The output, and then each gradient."""
    torch.compiler.cudagraph_mark_step_begin()
    autocast = torch.autocast(call[0].device.type, torch.bfloat16, enabled=case.autocast)
    with torch.set_grad_enabled(case.trains), autocast:
        output = run(*call)
    if not case.trains:
        return [output]
    leaves = [x for x in (*call, *model.parameters()) if x.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient_for(output))]


def gradient_for(output):
    return _gradient(output.shape, output.dtype, output.device)


@functools.cache
def _gradient(shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@contextlib.contextmanager
def steady_state():
    """Fails if the block compiles or waits for the device. Yields what the stand-in saw of it."""
    watch = process.observed() if stand_in.IS_ACTIVE else contextlib.nullcontext()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        with watch as seen, torch.compiler.set_stance("fail_on_recompile"):
            yield seen
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not (seen and seen.journal["wait"])
    assert not counters["inductor"]["cudagraph_skips"]


def run_on_device(case, model, calls, device):
    """For each call once it is warm, its results and what the stand-in saw of it.

    A second call has other sizes, for which Dynamo compiles a dynamic graph.
    """
    model, results, observations = copy.deepcopy(model).to(device), [], []
    compiled = torch.compile(model, backend=fp8, options=case.options | flavor_of(device))
    for call in (moved(each, device) for each in calls):
        for _ in range(WARM_UP_STEPS):
            step(case, model, compiled, call)
        with steady_state() as seen:
            last = step(case, model, compiled, call)
        results.append([x.cpu() for x in last])
        observations.append(seen)
        del last
    assert any(gemm.converted for gemm in fp8_compile.report().gemms) == case.converts
    if seen and "mode" in case.options:
        assert len(seen.journal["replay"]) == 1 + case.trains, "one CUDA graph for each direction"
        assert not (seen.compiled_only().launches or seen.journal["gemm"]), "outside the graphs"
    return results, observations


def untimed_options(case):
    return {key: given for key, given in case.options.items() if key != "mode"}


def assert_as_explained(case, model, call, seen, is_dynamic=False):
    arch = detect(torch.device("cuda")).arch
    target = next(name for name, each in TARGETS.items() if each.arch == arch)
    with torch.set_grad_enabled(case.trains), torch.autocast("cpu", enabled=case.autocast):
        explained = fp8_compile.explain(model, *call, target=target, options=untimed_options(case))
    assert seen.attention == process.attention_in(explained.forward_code + explained.backward_code)
    assert seen.traffic_bytes == pytest.approx(explained.traffic_bytes, rel=0.05)
    # `explain` has static shapes. Row amaxes of a symbolic length take one more fill.
    if not is_dynamic:
        # A histogram is one call. Before torch 2.16, a second kernel zeroes its bins.
        fills = sum("Fill" in a and "Histogram" in b for a, b in itertools.pairwise(seen.launches))
        launches = len(seen.launches) - fills
        assert launches == pytest.approx(explained.launches, rel=0.05), seen.launches


def shortfalls_db(case, model, calls, results, flavor):
    """How far each result is below what it must reach, so nothing should be above zero.

    After one layer the GEMMs have had the same FP8 values. Deeper down a last bit changes some,
    and a result must only be as near to high precision as the emulation's is, to 3 dB.
    """
    options = untimed_options(case) | flavor
    twin, found = copy.deepcopy(model), []
    emulation = quick(twin, **options)
    for call, ours in zip(calls, results, strict=True):
        for _ in range(1 + WARM_UP_STEPS * (options.get("recipe") == "delayed")):
            emulated = step(case, twin, emulation, call)
        for result, wanted, exact in zip(
            ours, emulated, step(case, model, model, call), strict=True
        ):
            result, wanted, exact = result.float(), wanted.float(), exact.float()
            if case.is_one_layer:
                found.append(SAME_FP8_VALUES_DB - sqnr_db(wanted, result))
            else:
                needed = min(sqnr_db(exact, wanted) - 3, SAME_FP8_VALUES_DB)
                found.append(needed - sqnr_db(exact, result))
    return found


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=core) for name in CORE_CASES),
        *in_turns([x for x in CASES if x not in CORE_CASES], always=EVERY_RUN),
    ],
)
def test_a_step(device, name):
    case = CASES[name]
    pytest.importorskip(case.needs)
    model, calls = case.build()
    results, observations = run_on_device(case, model, calls, device)
    shortfalls = shortfalls_db(case, model, calls, results, flavor_of(device))
    if HAS_VALUES:
        assert all(each <= 0 for each in shortfalls), shortfalls
    elif not case.options.get("emulate"):  # `explain` counts an emulated operator as one launch
        for index, (call, seen) in enumerate(zip(calls, observations, strict=True)):
            assert_as_explained(case, model, call, seen, is_dynamic=index > 0)


def test_the_default_converts_a_layer_once_it_gains(device):
    layer = nn.Linear(4096, 8192, bias=False, device=device, dtype=torch.bfloat16)
    compiled = torch.no_grad()(torch.compile(layer, backend=fp8, options=flavor_of(device)))
    x = torch.randn(12000, 4096, device=device, dtype=torch.bfloat16)
    with pytest.warns(fp8_compile.Fp8Warning, match="modelled to be slower.*'policy': 'all'"):
        compiled(x[:4])
    compiled(x)
    with steady_state() as seen:
        output = compiled(x[:9000])
    [gemm] = fp8_compile.report().gemms
    assert (gemm.recipe, gemm.kernel) == ("speculative", "vendor")
    assert not HAS_VALUES or 26 < sqnr_db(layer(x[:9000]).float(), output.float()) < 31
    assert HAS_VALUES or any(name.startswith("fp8_") for name in seen.launches)


def test_flex_attention(device):
    model, calls = gpu_cases.FLEX.build()
    results, [seen] = run_on_device(gpu_cases.FLEX, model, calls, device)
    if not HAS_VALUES:
        assert_as_explained(gpu_cases.FLEX, model, calls[0], seen)
    model.attend = nn.functional.scaled_dot_product_attention
    shortfalls = shortfalls_db(gpu_cases.FLEX, model, calls, results, flavor_of(device))
    assert not HAS_VALUES or all(each <= 0 for each in shortfalls), shortfalls


def test_emulated_experts_run_outside_the_cuda_graph(device):
    """Their loop reads the routing on the host, which a capture would refuse."""
    case = CASES["rowwise experts"]
    model, [call] = case.build()
    twin, on_device = copy.deepcopy(model).to(device), moved(call, device)
    options = case.options | {"emulate": True}
    compiled = torch.compile(twin, backend=fp8, options=options)
    for _ in range(WARM_UP_STEPS + 1):
        results = [x.cpu() for x in step(case, twin, compiled, on_device)]
    assert {gemm.kernel for gemm in fp8_compile.report().gemms} == {"bf16"}
    assert not HAS_VALUES or max(shortfalls_db(case, model, [call], [results], {})) <= 0


@core
def test_our_gemm_runs_in_a_thread_that_has_launched_nothing(device):
    layer, x = (
        nn.Linear(256, 256).to(device).bfloat16(),
        torch.randn(256, 256).bfloat16().to(device),
    )
    options = TENSORWISE | {"gemm": "triton"} | flavor_of(device)
    run = torch.no_grad()(torch.compile(layer, backend=fp8, options=options))
    first = run(x)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(run, x).result()
    assert [gemm.kernel for gemm in fp8_compile.report().gemms] == ["triton"]
    assert not HAS_VALUES or torch.equal(first, second)


@core
def test_generate_from_stored_weights(device):
    model = fp8_compile.quantize_parameters(tiny_llama().to(device, torch.bfloat16).eval())
    options, steps = gpu_cases.GRAPHED | flavor_of(device), []
    eager, compiled = model.forward, torch.compile(model.forward, backend=fp8, options=options)

    @functools.wraps(eager)
    def forward(**given):
        if given["input_ids"].shape[1] > 1:  # the prompt, which also allocates the cache
            return eager(**given)
        with steady_state() if len(steps) > WARM_UP_STEPS else contextlib.nullcontext() as seen:
            output = compiled(**given)
        steps.append(seen)
        return output

    model.forward = forward
    if not HAS_VALUES:  # whether it has finished is a value too
        model._has_unfinished_sequences = lambda *args, **kwargs: len(steps) < 7
    prompt = tokens(2).to(device)
    generated = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8,
        cache_implementation="static", disable_compile=True, return_dict_in_generate=True,
        output_logits=True,
    )  # fmt: skip
    assert len(steps) == 7 and sum(gemm.converted for gemm in fp8_compile.report().gemms) == 7
    if HAS_VALUES:
        with torch.no_grad():
            exact = eager(generated.sequences[:, :-1]).logits[:, -1]
        assert sqnr_db(exact.float(), generated.logits[-1]) > 20
    else:
        assert steps[-1].journal["replay"] == ["graph"]


@pytest.mark.parametrize(
    ("recipe", "shape", "bytes_each"),
    [
        pytest.param("auto", (8, 512, 1024), 9, marks=core),
        ("auto", (4096, 1024), 5),
        *(thorough(name, (1000, 1000), 9) for name in ("tensorwise", "blockwise", "mxfp8")),
        thorough("nvfp4", (1024, 1024), 13),
    ],
)
def test_the_optimizers_cast_is_fused(device, monkeypatch, recipe, shape, bytes_each):
    monkeypatch.setattr(session.current, "_had_converted", True)
    model = gpu_cases.Experts(1, None) if len(shape) == 3 else nn.Linear(1, 1, bias=False)
    model.weight = nn.Parameter(torch.randn(shape))
    options = {"recipe": recipe} | flavor_of(device)
    model = fp8_compile.quantize_parameters(nn.Sequential(model).to(device), options)
    [weight] = model.parameters()
    optimizer = fp8_compile.with_master_weights(torch.optim.SGD([weight], 0.1))
    weight.grad = gradient_for(weight)
    optimizer.step()
    with steady_state() as seen:
        optimizer.step()
    if HAS_VALUES:
        wanted = Stored.of(optimizer.state[weight]["master_weight"].cpu(), weight.held.layout)
        assert all(map(torch.equal, weight.held.copy("cpu").parts, wanted.parts))
    else:
        assert 4 < seen.traffic_bytes / weight.numel() < bytes_each + 0.1, seen.traffic_bytes


@pytest.fixture
def fake_ranks():
    """Eight ranks whose collectives hand back this rank's own data."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield init_device_mesh("cuda", (8,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("recipe", [pytest.param("delayed", marks=core), thorough("blockwise")])
def test_fsdp2(device, fake_ranks, recipe):
    from torch.distributed.fsdp import fully_shard

    case = gpu_cases.Case(None, {"recipe": recipe})
    block, call = FeedForward(1024, 1024).bfloat16(), (gpu_cases.normal(128, 1024),)
    [x], outputs, launches = moved(call, device), [], []
    for gathers_fp8 in (False, True):
        model = nn.Sequential(copy.deepcopy(block)).to(device)
        model[0].compile(backend=fp8, options=case.options | flavor_of(device))
        for module in (model[0], model):
            fully_shard(module, mesh=fake_ranks)
        if gathers_fp8:
            fp8_compile.enable_fp8_all_gather(model, case.options | flavor_of(device))
        for is_warm in [False] * WARM_UP_STEPS + [True]:
            with steady_state() if is_warm else contextlib.nullcontext() as seen:
                output = model(x)
                output.backward(gradient_for(output))
        outputs.append(output.detach().float().cpu())
        launches.append(seen and len(seen.launches))
        if seen and not gathers_fp8:  # `explain` knows nothing of FSDP2's own kernels
            assert_as_explained(case, block, call, seen.compiled_only())
    assert any(gemm.gathers == {"weight": "FP8"} for gemm in fp8_compile.report().gemms)
    assert not HAS_VALUES or sqnr_db(*outputs) > SAME_FP8_VALUES_DB
    assert HAS_VALUES or launches[1] <= launches[0] + 12, seen.launches


def test_fp8_gathers_in_a_cuda_graph_that_is_captured_after_one_step(device, fake_ranks):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(FeedForward(256, 256)).to(device).bfloat16()
    options = flavor_of(device)  # what is gathered in FP8 is converted at any size
    [x] = moved([gpu_cases.normal(128, 256)], device)
    model[0].compile(backend=fp8, options=options)
    for module in (model[0], model):
        fully_shard(module, mesh=fake_ranks)
    fp8_compile.enable_fp8_all_gather(model, options)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(x)
        with pytest.warns(fp8_compile.Fp8Warning, match="captured before"), torch.cuda.graph(graph):
            output = model(x)
    graph.replay()
    assert any(gemm.gathers == {"weight": "FP8"} for gemm in fp8_compile.report().gemms)
    assert not HAS_VALUES or torch.equal(output, expected)


def test_the_doctors_checks(device):
    *results, first_launches = checks.run(device)
    assert len(results) == 2 + len(RECIPE_NAMES), results
    assert first_launches.passed and first_launches.name == "first launches"
    assert not HAS_VALUES or all(each.passed for each in results), results


class TestFirstLaunch:
    """Through Inductor's real autotuner, caches and CUDA graphs. test_verify.py has the values."""

    @pytest.fixture(autouse=True)
    def unchecked_kernels(self):
        with fresh_cache():
            yield

    @staticmethod
    def failing(monkeypatch, is_faulty):
        """Fails each check of a kernel for which `is_faulty(twin, checks of that twin so far)`."""
        real, counts = first_launch.find_fault, Counter()

        def find_fault(run, twin, arguments, on_host, **how):
            fault = real(run, twin, arguments, on_host, **how)
            counts[repr(twin)] += 1
            if run == twin.run:  # against the host, which finds the stand-in's results missing
                return fault if HAS_VALUES else None
            return "injected" if is_faulty(twin, counts[repr(twin)]) else fault

        monkeypatch.setattr(first_launch, "find_fault", find_fault)
        return counts

    @staticmethod
    def replaced(case, device):
        model, calls = case.build()
        with pytest.warns(fp8_compile.Fp8Warning, match="injected"):
            results, [seen] = run_on_device(case, model, calls, device)
        notices = fp8_compile.report().kernel_notices
        verdicts.outcomes.clear()
        assert not HAS_VALUES or max(shortfalls_db(case, model, calls, results, {})) <= 0
        return notices, seen

    @pytest.mark.core
    def test_another_config_takes_over_in_code_from_the_cache(self, device, monkeypatch):
        case = gpu_cases.Case(gpu_cases.linear, gpu_cases.GRAPHED, is_one_layer=True, trains=False)
        run_on_device(case, *case.build(), device)
        torch._dynamo.reset()
        PyCodeCache.cache_clear()
        counts = self.failing(monkeypatch, lambda twin, count: count == 1)
        run_on_device(case, *case.build(), device)
        assert counters["inductor"]["fxgraph_cache_hit"] and not counts, "verdicts are kept"
        torch._dynamo.reset()
        PyCodeCache.cache_clear()
        with verdicts.afresh():
            notices, _ = self.replaced(case, device)
        assert len(notices) == 2 and all("It now runs with TILE_COLUMNS" in x for x in notices)
        assert all(torch.cuda.get_device_name() in x and "Triton 3." in x for x in notices)

    @pytest.mark.parametrize(
        "name", ["delayed experts", pytest.param("our GEMM with epilogues", marks=THOROUGH)]
    )
    def test_plain_operators_take_over_in_a_cuda_graph(self, device, monkeypatch, name):
        self.failing(monkeypatch, lambda twin, count: True)
        notices, seen = self.replaced(CASES[name], device)
        assert all("Plain operators" in notice for notice in notices)
        assert HAS_VALUES or not [x for x in seen.launches if x.startswith("fp8_")]

    @pytest.mark.parametrize("tokens", [28672, pytest.param(131072, marks=THOROUGH)])
    def test_it_adds_at_most_512_mib(self, device, tokens):
        """With inputs that can only just be made up, and with larger ones."""
        layer = nn.Linear(4096, 4096, bias=False, device=device, dtype=torch.bfloat16)
        x, peaks = torch.randn(tokens, 4096, device=device, dtype=torch.bfloat16), []
        for verify in (False, True):
            options = TENSORWISE | {"verify": verify, "gemm": "triton"} | flavor_of(device)
            torch.cuda.reset_peak_memory_stats()
            with torch.no_grad():
                torch.compile(layer, backend=fp8, options=options)(x)
            peaks.append(torch.cuda.max_memory_allocated())
            assert len(verdicts.outcomes) == 3 * verify
        assert 0 < peaks[1] - peaks[0] <= 512 * 2**20


@pytest.mark.skipif(not HAS_VALUES, reason="is about values alone")
class TestValues:
    @pytest.mark.parametrize("recipe", RECIPE_NAMES)
    def test_infinity_reaches_the_result(self, device, recipe):
        layer, [call] = gpu_cases.odd_linear(150)
        x = call[0].detach().to(device)
        x[3, 5] = torch.inf
        options = {"recipe": recipe} | flavor_of(device)
        with torch.no_grad():
            output = torch.compile(layer.to(device), backend=fp8, options=options)(x)
        assert not output.isfinite().all()

    def test_delayed_scaling_keeps_the_emulations_state_under_cuda_graphs(self, device):
        case = gpu_cases.one_layer(None, recipe="delayed", **flavor_of(device))
        layer = nn.Linear(64, 32, bias=False)
        twin = copy.deepcopy(layer).to(device)
        emulation = quick(layer, **case.options)
        compiled = torch.compile(twin, backend=fp8, options=case.options | gpu_cases.GRAPHED)
        for gain in (1, 4, 0.5, 2, 0.1):
            call = [(torch.randn(32, 64) * gain).requires_grad_()]
            results = [x.cpu() for x in step(case, twin, compiled, moved(call, device))]
            expected = step(case, layer, emulation, call)
            assert min(map(sqnr_db, expected, results)) > SAME_FP8_VALUES_DB
        torch.testing.assert_close(
            fp8_compile.state_dict(twin), fp8_compile.state_dict(layer), rtol=0, atol=0
        )

    def test_sqnr_of_an_mlp(self, device):
        case = gpu_cases.Case(None, {"recipe": "blockwise", "debug_sqnr": True} | flavor_of(device))
        model, [call] = gpu_cases.swiglu()
        compiled = torch.compile(model.to(device), backend=fp8, options=case.options)
        step(case, model, compiled, moved(call, device))
        assert [26 < gemm.sqnr_db < 31 for gemm in fp8_compile.report().gemms] == [True] * 9
