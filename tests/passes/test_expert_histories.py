"""Under `delayed` and `speculative`, each expert has a past of its own, as a linear does."""

import copy
import itertools
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.runtime.layers import layer_of
from tests.kernels.test_kernels import assert_compiles_well
from tests.passes.test_experts import BF16, Experts
from tests.runtime.test_state import amax
from tests.support import oracle
from tests.support.backends import Interpreted, delayed, quick
from tests.support.backends import step as dense_step
from tests.support.turns import thorough

slow = pytest.mark.slow
# Each step's tokens and gain for each expert: some saturate, some leave the bounds, one is idle.
# None grows by an amount that a linear would clip and an expert would not.
STEPS = [
    ([5, 0, 140], [1, 1, 1]),
    ([70, 30, 45], [4, 1e3, 1e-4]),
    ([0, 140, 5], [1, 0.5, 1.05]),
    ([60, 60, 20], [0.5, 1e3, 8]),
]


def inputs(sizes, gains, seed):
    torch.manual_seed(seed)
    gain = torch.tensor(gains).repeat_interleave(torch.tensor(sizes))[:, None]
    routed = (torch.randn(sum(sizes), n).clamp(-2, 2) * gain for n in (40, 136))
    x, grad = (F.pad(each, (0, 0, 0, 145 - len(each)), value=1).to(BF16) for each in routed)
    return x.requires_grad_(), torch.tensor(sizes).cumsum(0).int(), grad


def step(model, compiled, x, ends, grad):
    output = compiled(x, ends)
    return [output, *torch.autograd.grad(output, [x, model.weight], grad)]


def assert_like_linears(model, compiled, recipe, steps=STEPS):
    linears = [nn.Linear(40, 136, bias=False, dtype=BF16) for _ in model.weight]
    twins = [quick(each, dynamic=True, recipe=recipe) for each in linears]
    for seed, (sizes, gains) in enumerate(steps):
        x, ends, grad = inputs(sizes, gains, seed)
        model.weight.data *= torch.tensor([1.1, 3, 1.0])[:, None, None]
        output, grad_input, grad_weight = step(model, compiled, x, ends, grad)
        spans = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
        for expert, (span, linear, twin) in enumerate(zip(spans, linears, twins, strict=True)):
            linear.weight.data.copy_(model.weight[expert])
            idle = not sizes[expert]  # its weight's amax is recorded all the same
            rows = (torch.zeros_like(x[:2]) if idle else x[span]).detach().requires_grad_()
            own = torch.zeros_like(grad[:2]) if idle else grad[span]
            wanted = [y := twin(rows), *torch.autograd.grad(y, [rows, linear.weight], own)]
            ours = output[span], grad_input[span], grad_weight[expert]
            for result, expected in () if idle else zip(ours, wanted, strict=True):
                oracle.assert_matches(result, expected)


@pytest.mark.parametrize(
    ("way", "recipe", "options"),
    [
        pytest.param(quick, "delayed", {}, marks=pytest.mark.core),
        (quick, delayed(history=2, margin=1), {"memory": "low"}),
        (quick, "speculative", {}),
        (Interpreted, delayed(margin=1), {}),
        thorough(Interpreted, "speculative", {}, marks=slow),
        pytest.param(Interpreted, "delayed", {"templates": False}, marks=slow),
    ],
)
def test_each_expert_has_its_own_past(way, recipe, options):
    model = Experts(3)
    assert_like_linears(model, compiled := way(model, recipe=recipe, **options), recipe)
    names = {gemm.recipe for gemm in fp8_compile.report().gemms}
    assert names == {getattr(recipe, "name", recipe)}
    if way is Interpreted and not options:
        assert not re.search(r"fp8_amax\w*\.run", "".join(compiled.codes)), "a second pass"


def test_many_experts_of_a_few_tokens_are_as_exact_as_under_tensorwise():
    model = Experts(128, 32, 32, dtype=torch.float32)
    compiled, current = quick(model, recipe="delayed"), quick(model)
    for _ in range(12):  # tokens of very different sizes, as in a trained model
        x, grad = torch.randn(2, 128, 3, 32) * torch.randn(2, 128, 3, 1).exp()
        exact, ours, theirs = (dense_step(model, f, x, grad) for f in (model, compiled, current))
        for wanted, result, tensorwise in zip(exact, ours, theirs, strict=True):
            assert oracle.sqnr(wanted, result) > oracle.sqnr(wanted, tensorwise) - 3


def test_an_expert_keeps_its_past_scale_through_slow_drift():
    model, (x, grad) = Experts(2, 32, 32, dtype=torch.float32), torch.randn(2, 2, 8, 32)
    compiled = quick(model, recipe="delayed")
    dense_step(model, compiled, x, grad)
    results = dense_step(model, compiled, x * 1.05, grad * 1.05)
    for i, weight in enumerate(model.weight):
        pasts = [amax(x[i]), None, amax(grad[i])]
        wanted = oracle.linear(x[i] * 1.05, weight, grad[i] * 1.05, amaxes=pasts)
        for result, expected in zip(results, wanted, strict=True):
            oracle.assert_matches(result[i], expected)


@pytest.mark.parametrize("way", [quick, thorough(Interpreted, marks=slow)])
def test_under_checkpointing(way):
    model = Experts(3)

    def recomputed(x, ends):
        return checkpoint(model, x, ends, use_reentrant=False)

    assert_like_linears(model, way(recomputed, recipe="delayed"), "delayed", STEPS[:3])


@pytest.mark.parametrize("recipe", ["delayed", "speculative"])
@pytest.mark.parametrize("way", [quick, pytest.param(Interpreted, marks=slow)])
def test_an_infinity_reaches_its_own_experts_results_and_no_later_step(way, recipe):
    model = Experts(2)
    compiled, x = way(model, recipe=recipe), torch.randn(2, 16, 40, dtype=BF16)
    spoiled = x.clone()
    spoiled[1, 3, 5] = torch.inf
    for given, expected in ((x, [True, True]), (spoiled, [True, False]), (x, [True, True])):
        output = compiled(given)
        output.sum().backward()
        assert output.isfinite().flatten(1).all(1).tolist() == expected


def experts_history(model):
    return fp8_compile.state_dict(model)["weight"][1]


@pytest.mark.parametrize(
    ("way", "count", "settings"),
    [
        (quick, 128, {}),
        (Interpreted, 3, {"history": 300}),
        (quick, 3, {"algorithm": "most_recent"}),
    ],
)
def test_every_expert_keeps_the_steps_of_its_recipe(way, count, settings):
    model, x = Experts(count, 16, 16, dtype=torch.float32), torch.rand(count, 2, 16)
    nn.init.uniform_(model.weight)  # or the history would be too far above the smallest
    steps = 1 if "algorithm" in settings else settings.get("history", 1024)
    before, state = torch.rand(3, count, 1024) + 1, fp8_compile.state_dict(model)
    fp8_compile.load_state_dict(model, state | {"weight": (state["weight"], before)})
    compiled = way(model, recipe=delayed(**settings))
    dense_step(model, compiled, x, x), compiled(x)
    newest = torch.stack([each.abs().amax((1, 2)) for each in (x, model.weight.detach(), x)])
    assert torch.equal(
        experts_history(model), torch.cat([newest[..., None], before], 2)[..., :steps]
    )


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saver", ["torch", "dcp"])
def test_the_state_resumes_exactly_in_a_model_that_has_never_run(saver, tmp_path):
    model = Experts(3)
    twin, compiled = copy.deepcopy(model), quick(model, recipe="delayed")
    step(model, compiled, *inputs(*STEPS[0], 0))
    assert experts_history(model).count_nonzero() == 2 + 3 + 2
    if saver == "dcp":
        dcp.save({"fp8": fp8_compile.state_dict(model)}, checkpoint_id=tmp_path)
        dcp.load({"fp8": (state := fp8_compile.state_dict(twin))}, checkpoint_id=tmp_path)
    else:
        torch.save(fp8_compile.state_dict(model), tmp_path / "state.pt")
        state = torch.load(tmp_path / "state.pt", weights_only=True)
    fp8_compile.load_state_dict(twin, state)
    last = inputs(*STEPS[1], 1)
    resumed = step(twin, quick(twin, recipe="delayed"), *last)
    assert all(map(torch.equal, step(model, compiled, *last), resumed))
    assert torch.equal(experts_history(twin), experts_history(model))


def test_a_convolutions_channels_get_no_histories():
    model = nn.Sequential(nn.Conv1d(8, 64, 3), nn.Linear(14, 16))
    quick(model, recipe="delayed")(torch.randn(2, 8, 16))
    assert [each.shape for each in layer_of(model[0].weight).all("history")] == [(3, 1024)]


def test_misses_count_each_experts_casts():
    model = Experts(2)
    compiled, x = quick(model, recipe="speculative"), torch.randn(2, 16, 40, dtype=BF16)
    with torch.no_grad():
        compiled(x), compiled(x * torch.tensor([1, 16], dtype=BF16)[:, None, None])
    assert fp8_compile.report().gemms[0].misses == {"input": 3 / 4, "weight": 2 / 4}


def test_a_stack_that_is_also_multiplied_whole_keeps_the_linears_history():
    model, x = Experts(3, dtype=torch.float32), torch.randn(16, 40)

    def both(x):
        return torch.einsum("tk,enk->etn", x, model.weight) + model(x.expand(3, -1, -1))

    quick(both, recipe="delayed", debug_sqnr=True)(x)
    assert all(gemm.sqnr_db > 22 for gemm in fp8_compile.report().gemms if gemm.gemm == "output")


@slow
@pytest.mark.parametrize("recipe", ["delayed", thorough("speculative")])
def test_the_kernels_compile_well(recipe):
    with torch.device("meta"):
        model, ends = Experts(12, 2048, 1024), torch.empty(12, dtype=torch.int32)
        x = torch.empty(8192, 2048, dtype=BF16, requires_grad=True)
    explained = fp8_compile.explain(model, x, ends, options={"recipe": recipe})
    assert_compiles_well(explained.forward_code + explained.backward_code, "h100")
