"""The ways that people run a model."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8_compile
from benchmarks.models import FeedForward, RMSNorm
from fp8_compile.ir import ops
from fp8_compile.runtime.layers import layer_of
from tests.support import oracle
from tests.support.backends import TENSORWISE, quick, quick_backend, real, step

pytestmark = pytest.mark.core


def count(graph, op):
    return len(graph.graph.find_nodes(op="call_function", target=op))


def test_train_then_inference_mode_then_train():
    layer, x, grad = nn.Linear(32, 16, bias=False), torch.randn(8, 32), torch.randn(8, 16)
    compiled, expected = real(layer), oracle.linear(x, layer.weight, grad)
    for _ in range(2):
        for result, wanted in zip(step(layer, compiled, x, grad), expected, strict=True):
            oracle.assert_matches(result, wanted)
        with torch.inference_mode():
            oracle.assert_matches(compiled(x), expected[0])
    assert len(fp8_compile.report().gemms) == 3


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_add_up_over_a_weight_used_twice(tied):
    first = nn.Linear(32, 32, bias=False)
    second = nn.Linear(32, 32, bias=False) if tied else first
    second.weight = first.weight
    model, x, grad = nn.Sequential(first, second), torch.randn(8, 32), torch.randn(8, 32)
    hidden = step(first, quick(first), x, grad)[0]
    _, grad_hidden, later = step(first, quick(first), hidden, grad)
    fp8_compile.reset()
    _, _, total = step(model, quick(model), x, grad)
    oracle.assert_matches(total, later + oracle.linear(x, first.weight, grad_hidden)[2])
    assert model[0].weight is model[1].weight
    assert converted_layers() == {"0": "tensorwise", "1": "tensorwise"}


@pytest.mark.parametrize("missing", ["grad_weight", "grad_input"])
def test_no_work_for_a_gradient_that_nobody_needs(missing):
    layer, graphs = nn.Linear(32, 16).requires_grad_(missing != "grad_weight"), []
    x = torch.randn(8, 32, requires_grad=missing != "grad_input")
    quick(layer, graphs=graphs)(x).sum().backward()
    casts = [
        n.args[2] for g in graphs for n in g.graph.find_nodes(op="call_function", target=ops.cast)
    ]
    assert sum(len(layouts.split(",")) for layouts in casts) == 4
    assert [count(graph, ops.matmul) for graph in graphs] == [1, 1]
    assert missing not in [record.gemm for record in fp8_compile.report().gemms]


def save_gemms(context, op, *args, **kwargs):
    is_gemm = op is torch.ops.aten.mm.default
    return CheckpointPolicy.MUST_SAVE if is_gemm else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_saves_the_amax_and_no_fp8_copy(selective):
    model, x, graphs = FeedForward(32, 64), torch.randn(16, 32), []
    policy = functools.partial(create_selective_checkpoint_contexts, save_gemms)
    extra = {"context_fn": policy} if selective else {}
    wrapped = quick(lambda x: checkpoint(model, x, use_reentrant=False, **extra), graphs=graphs)
    for result, plain in zip(
        step(model, wrapped, x, x), step(model, quick(model), x, x), strict=True
    ):
        assert torch.equal(result, plain)
    forward, backward = graphs
    assert count(forward, ops.amax) == 5  # two activations and three weights
    assert count(backward, ops.amax) == 3  # the three gradients alone
    assert count(backward, ops.matmul) == (6 if selective else 8)
    saved = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    assert {tensor.dtype for tensor in saved} == {torch.float32}


def test_norm_then_rowwise_linear_in_bfloat16_under_checkpointing():
    model = nn.Sequential(RMSNorm(64), nn.Linear(64, 32, bias=False)).bfloat16()
    model[0].weight.data.uniform_(0.5, 1.5)
    x, grad = torch.randn(48, 64).bfloat16(), torch.randn(48, 32).bfloat16()
    wrapped = real(lambda x: checkpoint(model, x, use_reentrant=False), recipe="rowwise")
    plain = step(model, real(model, recipe="rowwise"), x, grad)
    for result, wanted in zip(step(model, wrapped, x, grad), plain, strict=True):
        assert result.isfinite().all() and torch.equal(result, wanted)


def converted_layers():
    return {record.fqn: record.recipe for record in fp8_compile.report().gemms if record.converted}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return self.proj(x)


class BreakingBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x


@pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning")
def test_full_paths_survive_graph_breaks():
    quick(BreakingBlocks(), skip=["layers.0.*"])(torch.randn(8, 32))
    assert converted_layers() == {"layers.1.proj": "tensorwise", "layers.2.proj": "tensorwise"}


@pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_that_share_a_graph_follow_their_own_options(dynamic):
    model, graphs = nn.Sequential(*(Block() for _ in range(4))), []
    backend = quick_backend(graphs, skip="1.proj", layer_recipes={"2": "rowwise"})
    for block in model:
        block.compile(backend=backend, dynamic=dynamic)
    fp8_compile.register(model)
    for rows in (8, 21) if dynamic else (8,):
        x = torch.randn(rows, 32, requires_grad=True)
        for block, name in zip(model, ["tensorwise", None, "rowwise", "tensorwise"], strict=True):
            weight = block.proj.weight
            expected = oracle.linear(x, weight, x, name) if name else step(block, block.proj, x, x)
            for result, wanted in zip(step(block, block, x, x), expected, strict=True):
                oracle.assert_matches(result, wanted)
    assert len(graphs) == 6  # three variants, forward and backward
    assert converted_layers() == {
        "0.proj": "tensorwise",
        "2.proj": "rowwise",
        "3.proj": "tensorwise",
    }


def test_variants_through_inductor_with_a_late_register():
    model, x = nn.Sequential(Block(), Block()), torch.randn(8, 32)
    for block in model:
        block.compile(
            backend="fp8", options=TENSORWISE | {"skip": ["1.*"], "emulate": True}, dynamic=True
        )
    with torch.no_grad():
        with pytest.warns(
            fp8_compile.Fp8Warning, match=r"'1\.\*' matches no layer.*register\(model\)"
        ):
            model(x)
        fp8_compile.register(model)
        for rows in (8, 40):
            x = torch.randn(rows, 32)
            oracle.assert_matches(model[0](x), oracle.linear(x, model[0].proj.weight, x)[0])
            oracle.assert_matches(model[1](x), model[1].proj(x))
    records = [(record.fqn, record.converted) for record in fp8_compile.report().gemms]
    assert records == [("0.proj", True), ("1.proj", False)]


def test_two_models_with_different_options():
    first, x = Block(), torch.randn(8, 32)
    second = copy.deepcopy(first)
    runs = {"tensorwise": real(first), "rowwise": real(second, recipe="rowwise")}
    with torch.no_grad():
        for name in [*runs, *runs]:
            oracle.assert_matches(runs[name](x), oracle.linear(x, first.proj.weight, x, name)[0])
    assert [record.recipe for record in fp8_compile.report().gemms] == list(runs)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Sequential(nn.LayerNorm(32), nn.ReLU()), {}, "no matrix multiplications"),
        (BreakingBlocks(), {"skip": "*"}, "skip pattern"),
    ],
)
def test_nothing_to_convert_warns_once(model, options, reason):
    compiled, x = quick(model, **options), torch.randn(8, 32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(compiled(x), model(x))
        assert any(reason in str(each.message) for each in caught)
        compiled(x)
    assert sum(each.category is fp8_compile.Fp8Warning for each in caught) == 1


@pytest.mark.filterwarnings("ignore:Nothing in this model")
def test_a_gemm_inside_control_flow_is_reported():
    layer, x = nn.Linear(32, 32), torch.randn(8, 32)
    compiled = quick(lambda x: torch.cond(x.sum() > 0, layer, lambda x: -layer(x), (x,)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x.abs()), layer(x.abs()))
    assert {record.reason for record in fp8_compile.report().gemms} == {
        "inside a control-flow operator or nested region"
    }


def test_a_model_and_its_state_are_freed():
    model = Block()
    quick(model, recipe="delayed", debug_sqnr=2)(torch.randn(8, 32)).sum().backward()
    weight = weakref.ref(model.proj.weight)
    references = [weight, weakref.ref(layer_of(weight()).all("history")[0])]
    del model
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning")
def test_no_warning_before_the_whole_function_has_run():
    first, second = Block(), nn.ModuleDict({"late": Block()})

    def prepare(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x

    def run(x):
        x = first(prepare(x) + prepare(x * 2))
        torch._dynamo.graph_break()
        return second["late"](x)

    compiled = quick(run, skip="late")
    for _ in range(2):
        compiled(torch.randn(8, 32))
    assert [
        record.converted for record in fp8_compile.report().gemms if record.gemm == "output"
    ] == [True, False]


def test_the_report_follows_the_graph_that_ran_last():
    model, x = Block(), torch.randn(8, 32)
    compiled, converted = quick(model), []
    for dtype in (torch.float32, torch.float64, torch.float32):
        model.to(dtype)
        compiled(x.to(dtype))
        converted.append(fp8_compile.report().gemms[0].converted)
    assert converted == [True, False, True]
