"""GEMMs over stacked weights. Each expert must come out as a linear layer of its own would."""

import itertools
import re

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile.hardware.targets import TARGETS
from tests.kernels.test_kernels import ARCHITECTURES, RECIPES, assert_compiles_well
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick, real
from tests.support.turns import in_turns, thorough

BF16 = torch.bfloat16
core, slow = pytest.mark.core, pytest.mark.slow


class Experts(nn.Module):
    def __init__(self, count=4, depth=40, width=136, transposed=False, dtype=BF16):
        super().__init__()
        # Of very different sizes, so that a scale shared between two would show.
        weight = torch.randn(count, width, depth) * torch.logspace(-4, 4, count)[:, None, None]
        self.weight = nn.Parameter((weight.mT.contiguous() if transposed else weight).to(dtype))
        self.transposed = transposed

    def forward(self, x, ends=None):
        weight = self.weight if self.transposed else self.weight.mT
        return torch.bmm(x, weight) if ends is None else torch._grouped_mm(x, weight, ends)


def check(model, compiled, sizes, recipe, flavor="ocp", spare=0, batched=False, exact=None):
    edges = [0, *itertools.accumulate(sizes)]
    weights = model.weight if exact is None else exact
    weights = weights.mT if model.transposed else weights
    gains = torch.logspace(3, -3, len(sizes)).repeat_interleave(torch.tensor(sizes))[:, None]
    x, grad = (
        torch.cat([torch.randn(edges[-1], n) * gains, torch.full([spare, n], torch.nan)]).to(
            weights.dtype
        )
        for n in weights.shape[:0:-1]
    )
    x.requires_grad_()
    if batched:
        output = compiled(x.view(len(sizes), sizes[0], -1)).flatten(0, 1)
    else:
        output = compiled(x, torch.tensor(edges[1:], dtype=torch.int32))
    grad_input, grad_weight = torch.autograd.grad(output, [x, model.weight], grad)
    grad_weight = grad_weight.mT if model.transposed else grad_weight
    for expert, span in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
        if not sizes[expert]:
            assert not grad_weight[expert].any()
            continue
        expected = oracle.linear(x[span], weights[expert], grad[span], recipe, flavor)
        results = output[span], grad_input[span], grad_weight[expert]
        for result, wanted in zip(results, expected, strict=True):
            oracle.assert_matches(result, wanted)


@pytest.mark.parametrize("recipe", [*RECIPES, "rowwise_with_gw_hp"])
@pytest.mark.parametrize("transposed", [pytest.param(False, marks=core), True])
def test_one_graph_serves_empty_and_unaligned_groups(recipe, transposed):
    model = Experts(transposed=transposed)
    compiled, no_history = quick(model, recipe=recipe), fp8_compile.state_dict(model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(model, compiled, [5, 0, 140, 15], recipe)
        fp8_compile.load_state_dict(model, no_history)  # the oracle knows only a first step
        check(model, compiled, [0, 150, 1, 0], recipe, spare=9)
    converted = [gemm.converted for gemm in fp8_compile.report().gemms]
    assert converted == [True, True, recipe != "rowwise_with_gw_hp"]


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_bmm_with_stacked_weights_and_their_sqnr(recipe):
    model = Experts(3, 17, 33, dtype=torch.float32)
    check(model, quick(model, recipe=recipe, debug_sqnr=True), [21] * 3, recipe, batched=True)
    assert [22 < gemm.sqnr_db < 31 for gemm in fp8_compile.report().gemms] == [True] * 3


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "delayed"])
@pytest.mark.parametrize("transposed", [False, True])
def test_underflow_and_saturation_are_counted_as_for_a_linear(recipe, transposed):
    model, linear = Experts(2, transposed=transposed), nn.Linear(40, 136, bias=False, dtype=BF16)
    linear.weight.data.normal_().mul_(torch.randn(136, 40).mul(4).exp())
    model.weight.data[:] = linear.weight.T if transposed else linear.weight
    x, grad = (torch.randn(24, n).mul(torch.randn(24, n).mul(4).exp()).to(BF16) for n in (40, 136))
    ends, found = torch.tensor([24, 48], dtype=torch.int32), []
    for call, copies in ((lambda x: linear(x), 1), (lambda x: model(x, ends), 2)):
        compiled = quick(call, recipe=recipe, debug_sqnr=1)
        for gain in (1, 1.05):
            compiled((x * gain).repeat(copies, 1).requires_grad_()).backward(grad.repeat(copies, 1))
        found.append([(g.underflow, g.saturation) for g in fp8_compile.report().gemms[-3:]])
    assert found[0] == found[1] and found[0][0][0]["input"] > 0
    assert (found[0][0][1]["input"] > 0) == (recipe == "delayed")


@core
def test_the_sqnr_of_linear_layers_and_experts_that_feed_each_other_directly():
    first, last = nn.Linear(16, 40, bias=False, dtype=BF16), nn.Linear(136, 8, dtype=BF16)
    experts, ends = Experts(1), torch.tensor([24], dtype=torch.int32)
    nn.init.normal_(experts.weight)  # a tiny product would be rounded away beside the bias
    compiled = quick(lambda x: last(experts(first(x), ends)), debug_sqnr=True)
    output = compiled(torch.randn(24, 16, dtype=BF16, requires_grad=True))
    output.backward(torch.randn_like(output))
    assert [gemm.sqnr_db > 22 for gemm in fp8_compile.report().gemms] == [True] * 9


@pytest.mark.parametrize(
    ("recipe", "target", "kernel"),
    [
        ("rowwise", "h100", "vendor"),
        pytest.param("tensorwise", "mi300x", "triton", marks=slow),
        ("blockwise", "h100", "triton"),
        ("tensorwise", "b200", "triton"),
        ("mxfp8", "h100", "bf16"),
        thorough("mxfp8", "mi300x", "bf16", marks=slow),
    ],
)
def test_generated_code(recipe, target, kernel):
    model = Experts()
    compiled = Interpreted(model, target, recipe=recipe)
    check(model, compiled, [5, 0, 140, 6], recipe, TARGETS[target].flavor, spare=9)
    assert {gemm.kernel for gemm in fp8_compile.report().gemms} == {kernel}
    assert not re.search(r"\.item\(\)|= torch\.ops\.fp8\.", "".join(compiled.codes)), "on the host"


@slow
@pytest.mark.parametrize(
    ("recipe", "target"),
    in_turns(
        [*zip(RECIPES, ARCHITECTURES, strict=True), ("mxfp8", "b200")],
        always=[("delayed", "h100"), ("rowwise", "b200")],
    ),
)
def test_the_kernels_compile_well(recipe, target):
    with torch.device("meta"):
        model, ends = Experts(8, 2048, 1024), torch.empty(8, dtype=torch.int32)
        x = torch.empty(8192, 2048, dtype=BF16, requires_grad=True)
    options = {"recipe": recipe, "flavor": TARGETS[target].flavor}
    explained = fp8_compile.explain(model, x, ends, target=target, options=options)
    assert "matmul(" in explained.graph
    assert_compiles_well(explained.forward_code + explained.backward_code, target)


@slow
def test_through_inductor_with_any_number_of_tokens():
    model = Experts()
    compiled = real(model, recipe="mxfp8")
    for sizes in ([5, 0, 20, 7], [9, 30, 1, 8], [0, 50, 6, 0]):
        check(model, compiled, sizes, "mxfp8")


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_every_expert_of_a_mixtral_block_is_converted_and_its_router_is_not(dtype):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(hidden_size=32, intermediate_size=48, num_local_experts=4)
    config._experts_implementation = "grouped_mm"
    block, x = mixtral.MixtralSparseMoeBlock(config).to(dtype), torch.randn(2, 24, 32, dtype=dtype)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.2)
    exact, results = (
        [
            output := model(x.requires_grad_()),
            *torch.autograd.grad(output, list(block.experts.parameters()), x),
        ]
        for model in (block, quick(block))
    )
    assert all(17 < sqnr < 32 for sqnr in map(oracle.sqnr, exact, results))
    records = fp8_compile.report().gemms
    outcomes = {(record.parameter, record.converted) for record in records}
    assert outcomes == {
        ("gate.weight", False),
        ("experts.gate_up_proj", True),
        ("experts.down_proj", True),
    }


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("way", [quick, pytest.param(Interpreted, marks=slow)])
def test_a_python_loop_over_experts_with_sizes_that_depend_on_data(way):
    model = Experts(3, dtype=torch.float32)

    def loop(x, ends):
        groups = (torch.arange(len(x))[:, None] >= ends).sum(1)
        output = x.new_zeros(len(x), 136)
        for expert in range(3):
            [rows] = torch.where(groups == expert)
            output = output.index_add(0, rows, x[rows] @ model.weight[expert].T)
        return output

    compiled = way(loop)
    with torch._dynamo.error_on_graph_break(True):
        for sizes in ([5, 0, 20], [9, 15, 1]):
            check(model, compiled, sizes, "tensorwise")


def test_one_value_under_two_routings_that_depend_on_each_other():
    model, x = Experts(2, dtype=BF16), torch.randn(24, 40, dtype=BF16, requires_grad=True)

    def twice(x, ends):
        first = model(x := x.sigmoid(), ends)
        return first + model(x, ends - (first[0, :2] > 1e9).int())

    ends = torch.tensor([8, 24], dtype=torch.int32)
    low, balanced = (
        torch.autograd.grad(quick(twice, memory=memory)(x, ends).sum(), [x, model.weight])
        for memory in ("low", "balanced")
    )
    assert all(map(torch.equal, low, balanced))


@pytest.mark.parametrize(
    "cut",
    [
        pytest.param(lambda w: [w[expert] for expert in range(3)], id="select", marks=core),
        pytest.param(lambda w: (w * 1).unbind(), id="unbind"),
        pytest.param(lambda w: w.flatten(0, 1).chunk(3), id="chunk"),
        pytest.param(lambda w: [w[i][0] for i in torch.arange(3).split(1)], id="index"),
    ],
)
def test_no_delayed_history_spans_experts(cut):
    model = Experts(3, dtype=torch.float32)

    def loop(x):
        return torch.stack([rows @ w.T for rows, w in zip(x, cut(model.weight), strict=True)])

    compiled = quick(loop, recipe="delayed")
    for _ in range(2):
        check(model, compiled, [16] * 3, "tensorwise", batched=True)
    assert {gemm.recipe for gemm in fp8_compile.report().gemms} == {"tensorwise"}


@torch.no_grad()
def test_experts_that_are_copied_for_each_token_stay_in_high_precision():
    model, chosen = Experts(dtype=torch.float32), torch.randint(4, [24])

    def picked(x):
        return torch.bmm(x, model.weight[chosen].mT)

    x = torch.randn(24, 1, 40)
    with pytest.warns(fp8_compile.Fp8Warning, match="each token has its own copy of an expert"):
        assert torch.equal(quick(picked)(x), picked(x))
    x = torch.randn(24, 16, 40)
    for output, rows, expert in zip(quick(picked, dynamic=False)(x), x, chosen, strict=True):
        oracle.assert_matches(output, oracle.linear(rows, model.weight[expert], output)[0])


def test_a_stack_that_is_multiplied_whole_is_one_layer_unless_the_input_is_expanded():
    model, x = Experts(3, dtype=torch.float32), torch.randn(16, 40)
    whole = quick(lambda x: torch.einsum("tk,enk->ten", x, model.weight), recipe="delayed")(x)
    assert {gemm.recipe for gemm in fp8_compile.report().gemms} == {"delayed"}
    expected = oracle.linear(x, model.weight.flatten(0, 1), whole.flatten(1))[0]
    oracle.assert_matches(whole.flatten(1), expected)
    apart = quick(lambda x: model(x.expand(3, -1, -1)))(x)
    for result, weight in zip(apart, model.weight, strict=True):
        oracle.assert_matches(result, oracle.linear(x, weight, result)[0])


def test_low_rank_adapters_stay_in_high_precision_over_a_stored_base():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base_layer = nn.Linear(32, 48, bias=False).requires_grad_(False)
            self.lora_A, self.lora_B = nn.Linear(32, 4, bias=False), nn.Linear(4, 48, bias=False)

        def forward(self, x):
            return self.base_layer(x) + self.lora_B(self.lora_A(x))

    model = fp8_compile.quantize_parameters(Adapted(), TENSORWISE)
    quick(model)(torch.randn(16, 32, requires_grad=True)).sum().backward()
    records = fp8_compile.report().gemms
    assert [(r.gemm, r.storage) for r in records if r.converted] == [
        ("output", "used as stored"),
        ("grad_input", "used as stored"),
    ]
    assert all("low-rank adapter" in r.reason for r in records if "lora" in r.fqn)
    assert type(model.lora_A.weight) is nn.Parameter
