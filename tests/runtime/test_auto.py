"""recipe="auto", the default: what it picks, what it leaves alone, and what it tells."""

import copy
import itertools
import json
import warnings

import pytest
import torch
import transformers
from torch import nn

import fp8_compile
from benchmarks.batch_dependence import changes
from benchmarks.finetune import MODEL
from fp8_compile import Config, Fp8Error, Fp8Warning, Recipe, quantize_parameters
from fp8_compile._torch.sandbox import run_eagerly
from fp8_compile.cli.paths import read_options
from fp8_compile.config import parse_options
from fp8_compile.hardware.calibration import save_calibration
from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import TARGETS
from tests.distributed import test_fsdp
from tests.passes import test_gather
from tests.passes.test_experts import Experts, check
from tests.support import oracle
from tests.support.backends import AUTO, Interpreted, backend_for, quick, quick_backend, step
from tests.support.ranks import collectives_in, fake_ranks, on_ranks

BF16 = torch.bfloat16
core, slow = pytest.mark.core, pytest.mark.slow


def on_h100(model, dynamic=None, **options):
    """With the choices that the GPU would make, and operators that run here."""
    backend = backend_for(run_eagerly, AUTO | {"verify": False} | options, TARGETS["h100"])
    return torch.compile(model, backend=backend, dynamic=dynamic)


def outcomes():
    return {(gemm.fqn, gemm.gemm): gemm.recipe for gemm in fp8_compile.report().gemms}


@pytest.fixture
def small_chip(tmp_path, monkeypatch):
    """An "h100" on which a 64-wide layer starts to gain at some hundreds of tokens."""
    monkeypatch.setenv("FP8_COMPILE_CALIBRATION", str(tmp_path / "rates.json"))
    save_calibration(Roofline("h100", 1e9, 1e11, 1e12, 3e-3))
    return tmp_path / "rates.json"


def test_it_is_the_default_but_not_of_a_stored_config(tmp_path):
    assert parse_options(None)[0] == Config(**AUTO) == Config.from_json(Config().to_json())
    (path := tmp_path / "old.json").write_text('{"version": 1, "skip": ["a"]}')
    old = Config(recipe="tensorwise", skip="a", policy="all")
    assert Config.from_json(path.read_text()) == old
    assert parse_options(json.loads(path.read_text()))[0] == old
    assert parse_options(read_options(path))[0] == old
    assert Config(**dict(Config()) | {"recipe": "rowwise"}).policy == "all"
    with pytest.raises(Fp8Error, match="Did you mean 'auto'"):
        Config(layer_recipes={"a": "atuo"})


@core
def test_a_linear_gets_speculative_scales_in_training_and_evaluation():
    layer, x, grad = nn.Linear(40, 24, bias=False), torch.randn(9, 40), torch.randn(9, 24)
    compiled, expected = quick(layer, **AUTO), oracle.linear(x, layer.weight, grad, "speculative")
    for result, wanted in zip(step(layer, compiled, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)
    with torch.no_grad():
        oracle.assert_matches(compiled(x), expected[0])
    report = fp8_compile.report()
    assert "auto chose speculative for 1 weight: the fastest" in str(report)
    assert "auto chose speculative" in report.to_html()


def test_experts_get_guessed_scales_in_e4m3():
    model = Experts()
    check(model, quick(model, **AUTO), [5, 0, 140, 15], "speculative_e4m3")
    assert fp8_compile.report().options["recipe"] == "speculative_e4m3"


@torch.no_grad()
@pytest.mark.parametrize(
    ("stored_under", "scales_of_the_input"),
    [("auto", "rowwise"), ("tensorwise", "rowwise"), ("blockwise",) * 2, ("mxfp8",) * 2],
)
def test_a_stored_weight_is_used_as_it_is_and_rows_do_not_affect_each_other(
    stored_under, scales_of_the_input
):
    layer = quantize_parameters(nn.Linear(256, 48, bias=False), {"recipe": stored_under})
    compiled, x = on_h100(layer), torch.randn(4, 256)
    output = compiled(x)
    assert torch.equal(compiled(torch.cat([x[:1], 1e5 * x[1:]]))[0], output[0])
    [gemm] = fp8_compile.report().gemms
    assert gemm.storage == "used as stored" and "no scale spans tokens" in gemm.chosen_because
    _, block, rounding = oracle.RECIPES[scales_of_the_input]
    data, scales = oracle.quantize(x, oracle.DTYPES["e4m3", "ocp"], block, rounding)
    rounded = torch.from_numpy(data.astype("float64") / scales)
    oracle.assert_matches(output, rounded @ layer.weight.dequantize().double().T)


@pytest.mark.parametrize(("trains", "backward"), [(True, "speculative"), (False, "rowwise")])
def test_a_stored_weight_that_trains_gets_the_gradients_of_a_plain_one(trains, backward):
    layer = quantize_parameters(nn.Linear(48, 32, bias=False)).requires_grad_(trains)
    x, grad, weight = torch.randn(16, 48, requires_grad=True), torch.randn(16, 32), layer.weight
    output = quick(layer, **AUTO)(x)
    found = torch.autograd.grad(output, [x, weight][: 1 + trains], grad)
    given = x.detach(), weight.detach().dequantize(), grad
    oracle.assert_matches(output.detach(), oracle.linear(*given, "rowwise")[0])
    for result, wanted in zip(found, oracle.linear(*given, backward)[1:], strict=False):
        oracle.assert_matches(result, wanted)


@torch.no_grad()
def test_a_transposed_weight_is_stored_so_that_it_is_not_cast_again():
    model = quantize_parameters(nn.Sequential(transformers.Conv1D(32, 48), nn.Linear(32, 16)))
    quick(model, **AUTO)(torch.randn(4, 48))
    assert [gemm.storage for gemm in fp8_compile.report().gemms] == ["used as stored"] * 2
    assert [layer.weight.descales.numel() for layer in model] == [1, 16]


@pytest.mark.parametrize("target", ["h100", pytest.param("b200", marks=pytest.mark.thorough)])
def test_transposed_experts_take_one_scale_each_beside_the_tokens_own(target):
    model = Experts(depth=32, width=48, transposed=True)
    model.is_transposed = True  # as transformers marks them
    quantize_parameters(model)
    x, ends = torch.randn(40, 32, dtype=BF16), torch.tensor([5, 5, 30, 40], dtype=torch.int32)
    with torch.no_grad():
        output = Interpreted(model, target, **AUTO)(x, ends)
    assert [gemm.storage for gemm in fp8_compile.report().gemms] == ["used as stored"]
    assert fp8_compile.report().gemms[0].kernel == "vendor"
    _, block, rounding = oracle.RECIPES["mxfp8" if target == "b200" else "rowwise"]
    data, scales = oracle.quantize(x, oracle.DTYPES["e4m3", "ocp"], block, rounding)
    rounded = torch.from_numpy(data.astype("float64") / scales).split([5, 0, 25, 10])
    weights = model.weight.held.values().double()
    for found, rows, weight in zip(output.split([5, 0, 25, 10]), rounded, weights, strict=True):
        if len(rows):
            oracle.assert_matches(found, rows @ weight)


@torch.no_grad()
@pytest.mark.parametrize("rows", [1, 64])
def test_decoding_with_stored_weights_gains_and_copies_no_weight(rows):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 14336, False), nn.Linear(14336, 4096, False))
        model, x = model.bfloat16(), torch.empty(rows, 4096, dtype=BF16)
    plain = fp8_compile.explain(model, x, backend="inductor")
    ours = fp8_compile.explain(quantize_parameters(model), x)
    assert ours.traffic_bytes < 0.25 * 4096 * 14336
    assert plain.modelled_seconds > 1.4 * ours.modelled_seconds


@torch.no_grad()
def test_a_toy_model_on_a_gpu_warns_once_and_the_option_that_it_names_converts_it():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(16, 32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = on_h100(model)
        assert all(torch.equal(compiled(x[:n]), model(x[:n])) for n in (16, 16, 9))
        assert torch.equal(on_h100(model, policy="all")(x), quick(model, **AUTO)(x))
    [message] = [str(each.message) for each in caught if each.category is Fp8Warning]
    assert "modelled to be slower" in message and "{'policy': 'all'}" in message
    assert set(outcomes().values()) == {"speculative"}


@torch.no_grad()
def test_a_named_recipe_is_converted_at_any_size_beside_auto():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.warns(Fp8Warning, match="modelled to run the linear layers at 0"):
        on_h100(model, layer_recipes={"1": "tensorwise"})(torch.randn(16, 32))
    assert list(outcomes().values()) == [None, "tensorwise"]


@torch.no_grad()
def test_the_reports_options_are_a_config_and_keep_what_a_recipe_left_alone():
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(16, 32)
    output = quick(model, layer_recipes={"1": Recipe(None, None, None)}, **AUTO)(x)
    config = Config.from_json(json.dumps(fp8_compile.report().options))
    assert torch.equal(quick(model, **config)(x), output)
    assert list(outcomes().values()) == ["speculative", None, "speculative"]


def test_the_reports_options_repeat_a_gpus_choices_in_emulation(small_chip):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2))
    quantize_parameters(model[1], {"recipe": "tensorwise"})
    x, grad, twin = torch.randn(4096, 64), torch.randn(4096, 2), copy.deepcopy(model)
    results, chosen = step(model, on_h100(model, emulate=False), x, grad), outcomes()
    assert [chosen[name, "output"] for name in "012"] == ["speculative", "custom", None]
    text = json.dumps(fp8_compile.report().options)
    assert "auto" not in text
    fp8_compile.reset()
    small_chip.unlink()
    with pytest.warns(Fp8Warning, match="emulates"):
        again = step(twin, quick(twin, **json.loads(text)), x, grad)
    assert outcomes() == chosen
    torch.testing.assert_close(again, results, rtol=0, atol=0)


@core
@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Nothing in this model")
def test_token_counts_share_two_graphs_whatever_the_layers(small_chip):
    widths = 16, 32, 64, 128, 256, 512
    model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths))).bfloat16()
    compiled, converted = on_h100(model, dynamic=True), []
    torch._dynamo.utils.counters.clear()
    for tokens in (2**n + 1 for n in range(1, 15)):
        x = torch.randn(tokens, 16, dtype=BF16)
        converted.append(oracle.sqnr(model(x).float(), compiled(x).float()) < 40)
        assert fp8_compile.report().modelled_speedup >= 1
    assert converted == sorted(converted) and converted[-1] and not converted[0]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Nothing in this model")
def test_the_report_follows_the_token_count_after_a_block_that_is_skipped(small_chip):
    """Dynamo then has no guard on the count, and the second block has two variants."""
    model = nn.Sequential(nn.Sequential(nn.Linear(64, 64)), nn.Sequential(nn.Linear(64, 64)))
    backend = backend_for(run_eagerly, AUTO | {"verify": False, "skip": "a"}, TARGETS["h100"])
    fp8_compile.register(blocks := nn.ModuleDict(dict(zip("ab", model, strict=True))))
    first, second = (torch.compile(x, backend=backend, dynamic=True) for x in blocks.values())
    for tokens in (5, 9001, 7, 8001):
        x = first(torch.randn(tokens, 64))
        is_converted = not torch.equal(second(x), model[1](x))
        assert is_converted == (tokens > 1000) == bool(outcomes()["b.0", "output"])


def test_a_dynamic_token_count_is_priced_with_the_transposed_copies_that_it_gets():
    def seconds(dynamic):
        layer, x = nn.Linear(64, 48, bias=False), torch.randn(4096, 64, requires_grad=True)
        backend = backend_for(run_eagerly, {"verify": False}, TARGETS["b200"])
        fp8_compile.reset()
        torch._dynamo.reset()
        with pytest.warns(Fp8Warning, match="modelled to run"):
            torch.compile(layer, backend=backend, dynamic=dynamic)(x)
        return sum(gemm.modelled_seconds for gemm in fp8_compile.report().gemms)

    assert seconds(dynamic=True) > seconds(dynamic=False)


@core
@torch.no_grad()
def test_a_declared_range_of_sizes_is_not_split(small_chip):
    compiled = on_h100(nn.Linear(64, 64))
    for tokens in (8, 8000):
        x = torch.randn(tokens, 64)
        torch._dynamo.mark_dynamic(x, 0, min=4, max=8192)
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(x)
        assert list(outcomes().values()) == ["speculative"]


def with_other_token_counts(rank, device):
    """Alone, rank 0 would convert nothing and rank 1 everything."""

    def train(options, gathers_fp8, counts):
        """Whether each step's first layer was converted, and the last step's gradients."""
        model, converted = test_fsdp.build(device, dim=64, hidden=64), []
        test_fsdp.compile_blocks(model, **options)
        test_fsdp.shard(model, device)
        if gathers_fp8:
            fp8_compile.enable_fp8_all_gather(model, options)
        for tokens in counts:
            model.zero_grad()
            torch.manual_seed(rank)
            x = torch.randn(tokens[rank], 64, device=device, requires_grad=True)
            model(x).square().mean().backward()
            converted.append(outcomes()["0.up", "output"] is not None)
        return converted, [test_fsdp.whole(each.grad) for each in model.parameters()]

    options = AUTO | {"policy": "profitable", "emulate": True}
    counts = [(4, 4096), (4096, 5), (6, 4000)]
    converted, _ = train(options, False, counts)
    assert converted == [rank != first for first in (0, 1, 0)], converted
    converted, gradients = train(options, True, counts)
    assert all(converted) and set(test_fsdp.gathers().values()) == {"FP8"}
    # The same choices on each rank, with plain gathers.
    _, expected = train(fp8_compile.report().options, False, counts[-1:])
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@slow
def test_ranks_with_other_token_counts_agree_on_fsdp2s_gathers(small_chip):
    on_ranks(2, with_other_token_counts)


@torch.no_grad()
def test_a_gather_in_the_graph_is_the_same_at_any_token_count(small_chip):
    found = []
    with fake_ranks(2):
        for tokens in (2, 2**15):
            backend = quick_backend(graphs := [], policy="profitable", **AUTO)
            model = torch.compile(test_gather.Gathering(rows=32), backend=backend, dynamic=False)
            model(torch.randn(tokens, 32, dtype=BF16))
            found.append([(name, x.shape, x.dtype) for name, [x] in collectives_in(graphs[0])])
    assert found[0] == found[1] and found[0][-1][2] == torch.uint8


@slow
def test_on_smollm2_a_row_is_bit_equal_whatever_the_other_rows_hold():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=1)
    compiled = quick(quantize_parameters(model), **AUTO)
    assert changes(compiled) == (0, 0)
    assert sum(gemm.storage == "used as stored" for gemm in fp8_compile.report().gemms) == 7
    assert min(changes(quick(model, recipe="tensorwise"))) > 0
