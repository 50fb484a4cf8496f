"""Weights stored in NVFP4, at 4.5 bits."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8_compile
from fp8_compile import Fp8Error, quantize_parameters, with_master_weights
from fp8_compile.ir import ops
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage.parameters import store
from tests.passes.test_experts import Experts, check
from tests.storage.test_storage import mlp, saved_and_loaded
from tests.support import oracle
from tests.support.backends import Interpreted, quick, quick_backend, recipe, step
from tests.support.ranks import on_ranks

NVFP4, NEAREST, BF16 = {"recipe": "nvfp4"}, recipe("nvfp4_nearest"), torch.bfloat16


def rounded(weight, height=16):
    return oracle.nvfp4_rounded(weight, height)[:, : weight.shape[1]]


def uses():
    return [record.storage for record in fp8_compile.report().gemms]


def same_bytes(a, b):
    return a.layout == b.layout and all(map(torch.equal, a.parts, b.parts))


@pytest.mark.core
@pytest.mark.parametrize("width", [256, 75])
def test_a_weight_holds_the_oracles_values_and_survives_saving(width):
    layer = nn.Linear(width, 41)
    exact = layer.weight.detach().clone()
    weight = quantize_parameters(layer, NVFP4).weight
    assert sum(x.nbytes for x in weight.held.parts) == 41 * -(-width // 16) * 9 + 4
    oracle.assert_matches(weight.dequantize(), rounded(exact))
    assert torch.equal(weight[5:30].dequantize(), weight.dequantize()[5:30])
    with torch.device("meta"):
        empty = quantize_parameters(nn.Linear(width, 41), NVFP4)
    empty.to_empty(device="cpu").load_state_dict(saved_and_loaded(layer.state_dict()))
    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (empty, pickled, copy.deepcopy(layer).bfloat16()):
        assert other.weight.shape == exact.shape and same_bytes(other.weight.held, weight.held)
    for _ in range(4):  # what the values came from is no update that rounding loses
        weight.sum()
        layer.load_state_dict({"weight": exact}, strict=False)
    assert same_bytes(weight.held, pickled.weight.held)


@torch.no_grad()
def test_writes_keep_the_other_values_and_lost_updates_are_refused():
    weight = quantize_parameters(nn.Linear(75, 41), NVFP4).weight
    before, rows = weight.dequantize(), torch.randn(16, 75)
    weight[16:32] = rows
    assert torch.equal(weight[:16], before[:16]) and torch.equal(weight[32:], before[32:])
    assert oracle.sqnr(rows, weight[16:32]) > 17
    with pytest.raises(Fp8Error, match="rounded away"):
        for _ in range(3):
            weight.copy_(weight * (1 + 0.02 * torch.randn(41, 75)))


@pytest.mark.parametrize(
    "arrangement",
    [
        "N 16x16", "T 1x16", "N 128x64 swizzled", "T 128x64 swizzled", "N 16x16 even:3x16",
        "T 16x16 even:3x16", "T 16x16 stacked even:3x16", "T 16x32 swizzled stacked even:3x128",
    ],
)  # fmt: skip
def test_stored_bytes_are_arranged_as_they_would_be_cast(arrangement):
    layout = Layout.parse(f"e2m1 16x16 e4m3 {arrangement}")
    x = torch.randn(3, 48, 75) if layout.groups else torch.randn(41, 75)
    held, matrix = Stored.of(x, layout.canonical()), x.flatten(0, -2)
    amax = ops.amax(matrix, None, None, layout.amax_text)
    data, inner, outer = ops.cast(matrix, [amax], str(layout), None)
    ours = ops.arrange(held.data, held.descales, str(layout), held.outer, held.columns)
    assert torch.equal(ours[0], data) and torch.equal(ours[2], outer)
    assert ours[1].shape == inner.shape and (ours[1] != 0).sum() >= x.numel() / 16
    assert ((ours[1] == inner) | (ours[1] == 0)).all()  # only padding has zeros


@pytest.mark.parametrize("target", [None, "rtx5090"])
def test_both_gemms_take_the_stored_bytes(target):
    layer, graphs = nn.Linear(75, 41, bias=False, dtype=BF16), []
    x, grad = torch.randn(20, 75, dtype=BF16), torch.randn(20, 41, dtype=BF16)
    wanted = oracle.linear(x, layer.weight, grad, "nvfp4_nearest")
    quantize_parameters(layer, NVFP4)
    compiled = torch.compile(layer, backend=quick_backend(graphs, recipe=NEAREST))
    compiled = Interpreted(layer, target, recipe=NEAREST) if target else compiled
    for result, expected in zip(step(layer, compiled, x, grad), wanted, strict=True):
        oracle.assert_matches(result, expected)
    assert uses()[:2] == ["used as stored"] * 2
    assert not any("stored_values" in graph.code for graph in graphs)


@pytest.mark.parametrize("transposed", [False, True])
def test_stored_experts(transposed):
    plain = Experts(transposed=transposed)
    stored = nn.ModuleDict({"experts": copy.deepcopy(plain)})
    quantize_parameters(stored, NVFP4)
    assert stored.experts.weight.fp8_bytes.dtype == torch.uint8
    compiled = quick(stored.experts, recipe=NEAREST)
    check(stored.experts, compiled, [5, 0, 40, 15], "nvfp4_nearest", exact=plain.weight)
    assert uses()[:2] == ["used as stored"] * 2


@pytest.mark.filterwarnings("ignore:At these sizes")
def test_published_experts_are_cast_again_only_for_grad_input():
    model, layout = Experts(3, 80, 48), Layout.parse("e2m1 1x16 e4m3 N 1x1")
    store([(model, "weight")], Stored.of(model.weight.data, layout), layout, {})
    model.requires_grad_(False)
    x, grad = torch.randn(20, 80, dtype=BF16), torch.randn(20, 48, dtype=BF16)
    ends, results = torch.tensor([0, 19, 20], dtype=torch.int32), []
    for compiled in (quick(model, recipe=NEAREST), Interpreted(model, "b200", recipe=NEAREST)):
        output = compiled(x.requires_grad_(), ends)
        results.append([output, *torch.autograd.grad(output, x, grad)])
    for emulated, generated in zip(*results, strict=True):
        oracle.assert_matches(generated, emulated)
    again = "cast again: its stored scales run along the other axis"
    assert uses() == ["used as stored", again]


def train(model, steps=2):
    optimizer = with_master_weights(torch.optim.SGD(model.parameters(), lr=0.5))
    for x in torch.randn(steps, 8, 40, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return optimizer


def test_master_weights_train_it_under_the_default_recipe():
    model = quantize_parameters(mlp(), NVFP4)
    before = model[0].weight.dequantize()
    optimizer = train(quick(model, recipe="auto"))
    master = optimizer.state[model[0].weight]["master_weight"]
    assert not torch.equal(master, before) and model[0].weight.held.rounds_from(master).all()
    oracle.assert_matches(model[0].weight.dequantize(), rounded(master))
    assert {gemm.recipe for gemm in fp8_compile.report().gemms} == {"nvfp4"}


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_refuses_it_by_name(strict):
    with pytest.raises(Exception, match="stored in NVFP4"):
        torch.export.export(quantize_parameters(mlp(), NVFP4), (torch.randn(4, 40),), strict=strict)


def sharded_like_whole(folder, rank, device):
    whole, x = quantize_parameters(mlp(), NVFP4), torch.randn(8, 40)
    early = fully_shard(quantize_parameters(mlp(), NVFP4))
    late = quantize_parameters(fully_shard(mlp()), NVFP4)  # 75 rows each, which cuts a block
    for model in (whole, early, late):
        train(model)
    for model in (early, late):
        assert torch.equal(model(x), whole(x))
        model.unshard()
        assert same_bytes(model[0].weight.held, whole[0].weight.held)
        model.reshard()
    dcp.save(late.state_dict(), checkpoint_id=folder)
    dcp.load((fresh := quantize_parameters(mlp(), NVFP4)).state_dict(), checkpoint_id=folder)
    assert same_bytes(fresh[0].weight.held, whole[0].weight.held)


def test_fsdp_gathers_the_bytes_of_the_unsharded_weight(tmp_path):
    on_ranks(2, functools.partial(sharded_like_whole, tmp_path))
