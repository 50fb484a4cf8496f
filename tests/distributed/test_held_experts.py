"""Stacks of experts that are in FP8 before the graph sees them: stored so, or gathered so."""

import copy
import functools
import io
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fp8_compile
from fp8_compile import Cast, Fp8Warning, Gemm, quantize_parameters, with_master_weights
from fp8_compile.passes.lower import routed_amaxes
from tests.distributed.test_fsdp import BF16 as MIXED
from tests.distributed.test_fsdp import build, compile_blocks, gathers, shard, train
from tests.support import backends, oracle
from tests.support.backends import AUTO, TENSORWISE, Interpreted, quick
from tests.support.ranks import on_ranks

BF16 = torch.bfloat16
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
ENDS = torch.tensor([5, 5, 70], dtype=torch.int32)


class Experts(nn.Module):
    def __init__(self, count=3, depth=40, width=136, transposed=False):
        super().__init__()
        weight = torch.randn(count, width, depth) * torch.logspace(-2, 0, count)[:, None, None]
        self.weight = nn.Parameter(weight.mT.contiguous() if transposed else weight)
        self.depth, self.transposed = depth, transposed

    def forward(self, x, ends):
        weight = self.weight if self.transposed else self.weight.mT
        return torch._grouped_mm(x.bfloat16(), weight.bfloat16(), ends)


def results(model, compiled, signs=None):
    x = torch.randn(70, model.depth, generator=torch.Generator().manual_seed(0))
    x = x.bfloat16().requires_grad_()
    output = compiled(x, ENDS)
    grad = (output if signs is None else signs).detach().sign()
    return [output, *torch.autograd.grad(output, [x, model.weight], grad)]


def storage():
    return [gemm.storage for gemm in fp8_compile.report().gemms]


@pytest.mark.parametrize(
    ("recipe", "transposed", "way"),
    [
        pytest.param("tensorwise", False, quick, marks=pytest.mark.core),
        ("tensorwise", True, quick),
        ("blockwise", True, quick),
        ("blockwise", False, Interpreted),
        pytest.param("tensorwise", False, Interpreted, marks=pytest.mark.slow),
    ],
)
def test_stored_experts_give_the_results_of_plain_ones(recipe, transposed, way):
    plain = Experts(transposed=transposed).to(BF16)
    expected = results(plain, way(plain, recipe=recipe))
    fp8_compile.reset()
    stored = quantize_parameters(copy.deepcopy(plain), {"recipe": recipe})
    equal(results(stored, way(stored, recipe=recipe)), expected)
    assert storage() == ["used as stored", "used as stored", None]


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_scales_along_one_axis_are_cast_again_for_the_gradient(recipe):
    plain = Experts().to(BF16)
    output, grad_input, grad_weight = results(plain, quick(plain, recipe=recipe))
    fp8_compile.reset()
    stored = quantize_parameters(copy.deepcopy(plain), {"recipe": recipe})
    found = results(stored, quick(stored, recipe=recipe))
    equal(found[::2], [output, grad_weight])
    assert oracle.sqnr(grad_input, found[1]) > 30
    assert storage()[:2] == [
        "used as stored",
        "cast again: its stored scales run along the other axis",
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_by_default_a_step_only_transposes_the_stored_bytes(transposed):
    plain = Experts(depth=48, width=144, transposed=transposed).to(BF16)
    plain.is_transposed = transposed
    model = quantize_parameters(copy.deepcopy(plain))
    compiled = Interpreted(model, **AUTO, policy="all")
    found = results(model, compiled)
    assert storage() == ["used as stored", "used as stored", None]
    assert {gemm.kernel for gemm in fp8_compile.report().gemms} == {"vendor"}
    assert [code.count("unscaled") > 0 for code in compiled.codes] == [transposed, not transposed]
    output = results(plain, quick(plain, recipe="rowwise"))[0]
    gradients = results(plain, quick(plain, **AUTO), found[0])[1:]
    for wanted, result in zip([output, *gradients], found, strict=True):
        assert oracle.sqnr(wanted, result) > 40


class RoutedExperts(Experts):
    def forward(self, x, ends):
        return super().forward(x[torch.arange(70) * 7 % 9], ends)


def test_the_amaxes_of_routed_tokens_are_taken_before_they_are_routed(monkeypatch):
    model = RoutedExperts(depth=48, width=144).to(BF16)
    monkeypatch.setattr(routed_amaxes, "_LEAST_SAVED", 0)
    x = (torch.randn(9, 48) * torch.logspace(-2, 2, 9)[:, None]).bfloat16()
    recipe = fp8_compile.Recipe.named("rowwise", grad_weight=Gemm(*[Cast(power_of_two=True)] * 2))
    found = []
    for compiled in (quick(model, recipe=recipe), Interpreted(model, recipe=recipe, verify=True)):
        output = compiled(x, ENDS)
        found.append([output, *torch.autograd.grad(output, model.weight, torch.ones_like(output))])
    equal(*found)
    assert re.search(r"fp8_amax_\d+\.run\(.*\(70, 1\)", compiled.codes[0])


@pytest.mark.filterwarnings("ignore:At these sizes")
def test_an_amax_after_the_hadamard_transform_is_taken_of_the_routed_tokens(monkeypatch):
    model, x = RoutedExperts(depth=48, width=32).to(BF16), torch.randn(9, 48, dtype=BF16)
    monkeypatch.setattr(routed_amaxes, "_LEAST_SAVED", 0)
    recipe, grad = backends.recipe("nvfp4_nearest"), torch.randn(70, 32, dtype=BF16)
    runs = quick(model, recipe=recipe), Interpreted(model, "b200", recipe=recipe)
    found = (torch.autograd.grad(run(x, ENDS), model.weight, grad)[0] for run in runs)
    assert oracle.sqnr(*found) > 40


def test_by_default_a_stored_experts_token_does_not_depend_on_the_others():
    model, x = quantize_parameters(Experts().to(BF16)), torch.randn(70, 40, dtype=BF16)
    compiled = quick(model.requires_grad_(False), **AUTO)
    equal(compiled(x, ENDS)[:9], compiled(torch.cat([x[:9], 1e4 * x[9:]]), ENDS)[:9])


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_each_expert_is_stored_as_a_linear_layer_would_be(recipe):
    experts = Experts()
    layers = nn.ModuleList(nn.Linear(40, 136, bias=False) for _ in range(3))
    for layer, weight in zip(layers, experts.weight, strict=True):
        layer.weight.data = weight.detach().clone()
    quantize_parameters(nn.ModuleList([experts, layers]), {"recipe": recipe})
    wanted = torch.stack([layer.weight.dequantize() for layer in layers])
    torch.save(experts.state_dict(), file := io.BytesIO())
    loaded = quantize_parameters(Experts(), {"recipe": recipe})
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for weight in (experts.weight, loaded.weight, copy.deepcopy(experts).weight):
        equal(weight.dequantize(), wanted)
        equal(weight[1:].dequantize(), wanted[1:])
    with torch.no_grad():
        loaded.weight[1:2].copy_(wanted[:1])
    torch.testing.assert_close(loaded.weight.dequantize(), wanted[[0, 0, 2]])


def qwen3_moe(**sizes):
    config = transformers.Qwen3MoeConfig(use_cache=False, **sizes)
    return transformers.Qwen3MoeForCausalLM(config).to(BF16)


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8"])
def test_qwen3_30b_takes_about_a_byte_a_parameter(recipe):
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        model = qwen3_moe(num_hidden_layers=48, head_dim=128)
        quantize_parameters(model, {"recipe": recipe})
    sizes = [
        p.fp8_bytes.nbytes + p.descales.nbytes if hasattr(p, "descales") else p.nbytes
        for p in model.parameters()
    ]
    assert 30e9 < model.num_parameters() < sum(sizes) < 1.06 * model.num_parameters()


def test_a_stored_moe_trains_with_master_weights():
    model = qwen3_moe(
        vocab_size=64, hidden_size=32, moe_intermediate_size=16, num_hidden_layers=1, num_experts=4,
        num_experts_per_tok=2, num_attention_heads=2, num_key_value_heads=2,
    )  # fmt: skip
    quantize_parameters(model, TENSORWISE).requires_grad_(False).model.layers[
        0
    ].mlp.experts.requires_grad_()
    optimizer = with_master_weights(torch.optim.AdamW(model.parameters(), lr=0.02))
    compiled, tokens, losses = quick(model), torch.randint(64, [2, 12]), []
    for _ in range(8):
        losses.append(compiled(tokens, labels=tokens).loss)
        losses[-1].backward(), optimizer.step(), optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    records = [x for x in fp8_compile.report().gemms if "experts" in x.fqn and x.gemm == "output"]
    assert [gemm.storage for gemm in records] == ["used as stored"] * 2


def test_a_warning_says_what_stays_plain():
    model = nn.Sequential(
        nn.Linear(8, 8), nn.Conv1d(8, 8, 3), nn.Linear(8, 16), nn.Embedding(64, 2)
    )
    message = r"left 59% .* 35%, such as '1.weight': neither .* 24%, such as '2.weight': .*skip"
    with pytest.warns(Fp8Warning, match=message):
        quantize_parameters(model, TENSORWISE | {"skip": "2"})


def test_other_parameters_of_something_called_an_expert_stay_plain():
    expert = nn.ModuleDict({"conv": nn.Conv1d(8, 8, 3), "linear": nn.Linear(64, 64)})
    expert.pos_embedding, expert.gains = (nn.Parameter(torch.randn(2, n, 8)) for n in (5, 1))
    quantize_parameters(nn.ModuleDict({"action_expert": expert}), TENSORWISE)
    assert [n for n, x in expert.named_parameters() if hasattr(x, "descales")] == ["linear.weight"]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(32, 32), Experts(3, 32, 32)

    def forward(self, x):
        ends = torch.tensor([3, 9, 16], dtype=torch.int32, device=x.device)
        return x + self.experts(self.first(x), ends).tanh()


def under_fsdp2(rank, device, directory):
    for recipe in ("auto", "delayed", "rowwise", "blockwise"):
        options, found = {"recipe": recipe}, []
        for gathers_fp8 in (False, True):
            model = build(device, Mixture)
            compile_blocks(model, **options)
            shard(model, device, mp_policy=MIXED)
            if gathers_fp8:
                fp8_compile.enable_fp8_all_gather(model, options)
            found.append(train(model, device, rank))
        equal(*found)
        assert list(gathers().values()) == ["FP8"] * 8

    found = []
    for gathers_fp8 in (False, True):  # the first backward pass records before the second gathers
        model, options = build(device, Mixture), {"recipe": "delayed"}
        compile_blocks(model, **options)
        shard(model, device)
        if gathers_fp8:
            fp8_compile.enable_fp8_all_gather(model, options)
        twice = nn.ModuleList([model])
        twice.forward = lambda x, model=model: model(x) + model(2 * x)
        found.append(train(twice, device, rank))
    equal(*found)

    found = []
    for order in ("DDP", "stored first", "sharded first"):
        model = build(device, Mixture)
        if order != "sharded first":
            quantize_parameters(model, TENSORWISE)
        compile_blocks(model)
        run = nn.parallel.DistributedDataParallel(model) if order == "DDP" else shard(model, device)
        if order == "sharded first":
            quantize_parameters(model, TENSORWISE)
        with torch._dynamo.config.patch(optimize_ddp=False):
            found.append(train(run, device, rank))
        assert storage().count("used as stored") == 8
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=1e-6, rtol=5e-5)
    dcp.save(model.state_dict(), checkpoint_id=directory)
    state = quantize_parameters(build(device, Mixture), TENSORWISE).state_dict()
    dcp.load(state, checkpoint_id=directory)
    equal(state["1.experts.weight"].dequantize(), found[-1][-1][-1][-1])


class ExpertParallel(nn.Module):
    """Each rank sends 12 tokens to each of four experts, and has two of those experts."""

    def __init__(self, experts, mesh):
        super().__init__()
        weight = distribute_tensor(experts.weight.detach(), mesh, [Shard(0)])
        self.experts, self.mesh = nn.Parameter(weight), mesh

    def forward(self, x, ends):
        def exchange(x):
            return collectives.all_to_all_single_autograd(x, None, None, self.mesh.get_group())

        def swap(x):
            return x.unflatten(0, (2, 2, 12)).transpose(0, 1).flatten(0, 2)

        return exchange(
            swap(torch._grouped_mm(swap(exchange(x)), self.experts.to_local().mT, ends))
        )


def over_experts(rank, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for recipe, is_stored in (("tensorwise", False), ("rowwise", False), ("blockwise", True)):
        torch.manual_seed(0)
        with device:
            one, ends = Experts(4, 32, 32).to(BF16), torch.arange(1, 5, dtype=torch.int32) * 24
            x, grad = torch.randn(2, 4, 2, 12, 32, dtype=BF16)  # by expert, rank and token
        many = ExpertParallel(one, mesh)
        if is_stored:
            quantize_parameters(many, {"recipe": recipe})
        own = x[:, rank].flatten(0, 1).requires_grad_()
        output = quick(many, recipe=recipe)(own, ends[:2].clone())
        output.backward(grad[:, rank].flatten(0, 1))
        assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 3
        wanted = quick(one, recipe=recipe)(x.requires_grad_().flatten(0, 2), ends).view_as(x)
        wanted.backward(grad)
        equal([output, own.grad], [each[:, rank].flatten(0, 1) for each in (wanted, x.grad)])
        equal(many.experts.grad.full_tensor(), one.weight.grad)
        fp8_compile.reset()


@pytest.mark.slow
def test_fsdp2_gathers_them_in_fp8(tmp_path):
    on_ranks(2, functools.partial(under_fsdp2, directory=tmp_path))


def test_expert_parallelism_gives_the_results_of_one_rank():
    on_ranks(2, over_experts)
