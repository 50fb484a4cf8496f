"""Producers rendered into the cast kernel, against Inductor's own kernels, in the interpreter."""

import hashlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile._torch import side_graphs
from fp8_compile.compiler import time_on_device
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.ir.plan import Plan
from fp8_compile.kernels import formulas
from fp8_compile.passes.lower import tune
from tests.support import ahead_of_time, oracle
from tests.support.backends import Interpreted, quick, step
from tests.support.turns import thorough

BF16 = torch.bfloat16
slow = pytest.mark.slow


class Encoder(nn.Module):
    """Two residual blocks with layer norms, biases and both GELUs."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(kind), nn.Linear(48, 32))
            for kind in ("none", "tanh")
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def operands(model):
    """In no particular order: Inductor schedules the GEMMs."""
    pairs = (
        [call[side].view(torch.uint8).numpy().tobytes() for side in "ab"] for call in model.gemms
    )
    return sorted(hashlib.sha1(b"".join(pair)).hexdigest() for pair in pairs)


def kernel_sources(model):
    """Those of our kernels as one text, and those of Inductor's."""
    sources = {True: "", False: ""}
    for name, source in ahead_of_time.kernels("".join(model.codes)):
        is_ours = name.startswith("fp8_")  # our helpers follow a kernel, and Inductor's precede it
        sources[is_ours] += source.split("@triton.jit")[1 if is_ours else -1]
    return sources[True], sources[False]


def assert_fused_equals_unfused(model, x, target="h100", **options):
    gains = (1, 2) if options["recipe"] == "delayed" else (1,)
    blank, runs = fp8_compile.state_dict(model), []
    for templates in (True, False):
        fp8_compile.load_state_dict(model, blank)
        compiled = Interpreted(model, target, templates=templates, **options)
        results = [step(model, compiled, gain * x, x) for gain in gains]
        assert ("fp8_cast" in "".join(compiled.codes)) == templates
        runs.append((compiled, results[-1]))
    (fused, results), (unfused, expected) = runs
    assert len(fused.gemms) >= 9
    assert operands(fused) == operands(unfused)
    for result, wanted in zip(results, expected, strict=True):
        oracle.assert_matches(result, wanted)
    return fused


@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        pytest.param("tensorwise", "h100", marks=pytest.mark.core),
        thorough("delayed", "mi300x", marks=slow),
        thorough("rowwise", "l40s", marks=slow),
        pytest.param("blockwise", "h100", marks=slow),
        thorough("mxfp8", "b200", marks=slow),
    ],
)
def test_rms_norm_and_swiglu(recipe, target):
    model, x = FeedForward(32, 80).to(BF16), torch.randn(2, 35, 32, dtype=BF16)
    nn.init.normal_(model.norm.weight, 1, 0.2)
    fused = assert_fused_equals_unfused(model, x, target, recipe=recipe)
    ours, inductors = kernel_sources(fused)
    assert "exp(" in ours and "exp(" not in inductors and "sigmoid(" not in inductors


@pytest.mark.parametrize("recipe", [thorough("tensorwise", marks=slow), "delayed"])
def test_layer_norm_gelu_bias_and_residual(recipe):
    fused = assert_fused_equals_unfused(
        Encoder().to(BF16), torch.randn(70, 32, dtype=BF16), recipe=recipe
    )
    assert "libdevice.erf" in fused.codes[0].split("def fp8_cast", 1)[1]
    assert "tl.store(sums_" in fused.codes[1], "the bias gradient is added up in the cast"


def every_formula(x, y, gain, mask):
    size = x.abs() + 1
    smooth = size.log() + size.rsqrt() - size.sqrt() * size.reciprocal() + (-size).exp() / 3
    curved = x.erf() * y.tanh() + x.sigmoid() / size + x**2 - y**3 + size**0.5 + F.relu(y)
    cut = torch.maximum(x, y).clamp(-0.5, 0.7) + torch.minimum(x, gain) + (x * mask)
    chosen = torch.where(torch.logical_and(x > y, torch.logical_not(x <= 0)), x, 0.25)
    return smooth, curved, cut + chosen + (x >= 1) * y + (y < x) * (x != 0) * x + (x == y) * x


@pytest.mark.parametrize("part", range(3))
def test_each_formula_gives_what_torch_gives(part):
    layer = nn.Linear(32, 16, bias=False)
    inputs = torch.randn(20, 32), torch.randn(20, 32), torch.randn(32), torch.rand(20, 1) > 0.5
    model = Interpreted(lambda *args: layer(every_formula(*args)[part]), recipe="delayed")
    with torch.no_grad():
        output = model(*inputs)
    exact = every_formula(*inputs)[part]
    oracle.assert_matches(output, oracle.linear(exact, layer.weight, output)[0])
    ours, inductors = kernel_sources(model)
    assert "v8 = " in ours and "tl.load" not in inductors, "Inductor only fills in zeros"


def test_what_has_no_formula_is_left_to_inductor():
    assert formulas.expression("sin", ["x"]) is formulas.expression("pow", ["x", 1.5]) is None
    assert formulas.expression("add", ["x", 1, 2]) is None
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(20, 32)
    model = Interpreted(lambda x: layer(2 * x.sin()))
    output, exact = model(x), 2 * x.sin()
    ours, inductors = kernel_sources(model)
    assert "v0 = " not in ours and "tl.load" in inductors
    oracle.assert_matches(output, oracle.linear(exact, layer.weight, output)[0])


@torch.no_grad()
def test_a_column_sum_that_another_cast_needs_is_not_fused():
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(20, 32)
    model = Interpreted(lambda x: (lambda y: (layer(x), layer(y)))(x - x.sum(0)))
    first, second = model(x)
    ours, inductors = kernel_sources(model)
    assert "tl.store(sums_" not in ours and "tl.sum(" in inductors
    oracle.assert_matches(first, oracle.linear(x, layer.weight, first)[0])
    oracle.assert_matches(second, oracle.linear(x - x.sum(0), layer.weight, second)[0])


@pytest.mark.parametrize("recipe", ["rowwise", thorough("delayed", marks=slow)])
def test_a_fused_mlp_serves_every_token_count(recipe):
    model = Encoder().blocks[0].to(BF16)
    dynamic = Interpreted(model, dynamic=True, recipe=recipe)
    unfused = Interpreted(model, dynamic=True, recipe=recipe, templates=False)
    blank = fp8_compile.state_dict(model)
    for shape in ((3, 7, 32), (2, 67, 32)):
        x, results = torch.randn(shape, dtype=BF16), []
        for compiled in (dynamic, unfused):
            fp8_compile.load_state_dict(model, blank)
            results.append(step(model, compiled, x, x))
        for result, wanted in zip(*results, strict=True):
            oracle.assert_matches(result, wanted)
    assert len(dynamic.codes) == 2


@pytest.mark.parametrize("winner", ["ours", "theirs"])
def test_max_autotune_keeps_whichever_was_timed_faster(winner):
    timed = []

    def timer(module, plan):
        gemms = module.graph.find_nodes(op="call_function", target=ops.matmul)
        is_ours = gemms[0].args[-1] == "triton" if gemms else plan.templates
        timed.append(module)
        # What would be timed must compile, and take only its own inputs.
        fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        with fakes[0].fake_mode:
            assert module(*fakes)
        return 1.0 if is_ours == (winner == "ours") else 2.0

    layer, x = nn.Linear(40, 24, bias=False).to(BF16), torch.randn(21, 40, dtype=BF16)
    model = Interpreted(
        lambda x: layer(x * 2), "b200", timer=timer, recipe="mxfp8", max_autotune=True
    )
    with torch.no_grad():
        output = model(x)
    oracle.assert_matches(output, oracle.linear(x * 2, layer.weight, output, "mxfp8")[0])
    assert len(timed) == 6
    assert ("fp8_cast" in model.codes[0]) == ("fp8_gemm" in model.codes[0]) == (winner == "ours")


@pytest.mark.parametrize("is_grouped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_max_autotune_can_pick_our_gemm_over_the_vendors(is_grouped):
    def timer(module, plan):
        fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        with fakes[0].fake_mode:
            assert module(*fakes)
        return 1.0 if "'triton'" in module.code else 2.0

    weight, x = nn.Parameter(torch.randn(2, 32, 48, dtype=BF16)), torch.randn(2, 21, 48, dtype=BF16)
    layer = (lambda x: torch.bmm(x, weight.mT)[1]) if is_grouped else lambda x: x[1] @ weight[1].T
    model = Interpreted(layer, timer=timer, recipe="rowwise", max_autotune=True)
    with torch.no_grad():
        output = model(x)
    oracle.assert_matches(output, oracle.linear(x[1], weight[1], output, "rowwise")[0])
    assert "gemm" in model.codes[0] and not model.gemms


@pytest.mark.parametrize("tokens", [2, 40])
def test_what_max_autotune_times_has_valid_indices_and_even_groups(tokens):
    weight, graphs, seen = nn.Parameter(torch.randn(8, 16, 32, dtype=BF16)), [], []
    x, ids = torch.randn(tokens, 32, dtype=BF16), torch.arange(4 * tokens) % tokens
    ends = torch.full([8], 4 * tokens, dtype=torch.int32)

    class Watched(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is ops.cast and args[3] is not None:
                seen.append(args[3].tolist())
            return super().call_function(target, args, kwargs)

    def timer(module, plan):
        return side_graphs.time_graph(module, lambda module, _: Watched(module).run)

    with torch.no_grad():
        quick(lambda: torch._grouped_mm(x[ids] * 2, weight.mT, ends), graphs=graphs)()
    tune.run(graphs[0].graph, Plan.for_operators(TARGETS["h100"]), timer)
    assert seen and all(each == [n * tokens // 2 for n in range(1, 9)] for each in seen)


@pytest.mark.core
def test_the_timer_runs_in_the_middle_of_a_compile():
    seconds = []

    def measure(graph):
        module = torch.fx.symbolic_trace(lambda x: (ops.amax(x, 1, None, ""),))
        [placeholder] = module.graph.find_nodes(op="placeholder")
        placeholder.meta["val"] = graph.find_nodes(op="placeholder")[-1].meta["val"]
        plan = Plan.for_operators(TARGETS["h100"].configured("ocp", emulate=True))
        seconds.append(time_on_device(module, plan))

    x, state = torch.randn(8, 32), torch.get_rng_state()
    options = {"post_grad_custom_pre_pass": measure, "fx_graph_cache": False}
    assert torch.equal(torch.compile(lambda x: x @ x.T, options=options, dynamic=True)(x), x @ x.T)
    assert len(seconds) == 1 and seconds[0] > 0 and torch.equal(state, torch.get_rng_state())
