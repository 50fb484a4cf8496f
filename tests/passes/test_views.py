"""Under tensor scales, sm100's GEMM takes transposed views, and no transposed copy is made."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile import Fp8Warning
from fp8_compile._torch import fsdp
from tests.passes import test_gather, test_head
from tests.support import oracle
from tests.support.backends import Interpreted, step
from tests.support.ranks import fake_ranks
from tests.support.vendor import Vendor

BF16 = torch.bfloat16
thorough = pytest.mark.thorough


def problem(tokens=32, depth=64, width=48):
    layer = nn.Linear(depth, width, bias=False, dtype=BF16)
    return layer, torch.randn(tokens, depth, dtype=BF16), torch.randn(tokens, width, dtype=BF16)


def views(run):
    """How many of the operands that the vendor's GEMMs got lay by columns."""
    return sum(call[side].stride(1) != 1 for call in run.gemms for side in "ab")


def assert_right(layer, run, x, grad, recipe="tensorwise"):
    expected = oracle.linear(x, layer.weight, grad, recipe)
    for result, wanted in zip(step(layer, run, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)


def assert_as_with_copies(results, count):
    """`results(target)` gives tensors and the run. An H100 multiplies the same bytes."""
    wanted, with_copies = results("h100")
    torch._dynamo.reset()
    found, run = results("b200")
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert (views(with_copies), views(run)) == (0, count)


@pytest.mark.parametrize(
    ("recipe", "target", "sizes", "count"),
    [
        pytest.param("tensorwise", "b200", (32, 64, 48), 3, marks=pytest.mark.core),
        ("speculative", "b200", (30, 64, 48), 1),  # only the weight needs no padding
        ("tensorwise", "rtx5090", (32, 64, 48), 0),
        pytest.param("delayed", "b200", (32, 64, 40), 1, marks=thorough),
        pytest.param("rowwise_with_gw_hp", "b200", (32, 64, 48), 0, marks=thorough),
    ],
)
def test_views_go_only_where_they_are_taken(recipe, target, sizes, count):
    layer, x, grad = problem(*sizes)
    run = Interpreted(layer, target, recipe=recipe)
    assert_right(layer, run, x, grad, recipe)
    assert views(run) == count


def test_an_mlp_writes_each_operand_once():
    with torch.device("meta"):
        model, x = FeedForward(4096, 14336).bfloat16(), torch.empty(8192, 4096, dtype=BF16)
    viewed, copied = (
        fp8_compile.explain(model, x.requires_grad_(), target=target, options={"recipe": "current"})
        for target in ("b200", "rtx5090")
    )
    assert " T " in copied.graph and " T " not in viewed.graph
    assert re.search(r"matmul\(cast_\d+\[0\]\.T, cast_\d+\[0\]\.T", viewed.graph)
    # Of three weights, three gradients and the activation. The norm's result is cast again.
    copies = 3 * 4096 * 14336 + 8192 * 4096 + 3 * 8192 * 14336
    assert viewed.traffic_bytes == copied.traffic_bytes - copies
    assert viewed.saved_bytes <= copied.saved_bytes


@pytest.mark.parametrize(
    "way",
    ["stored", *(pytest.param(x, marks=thorough) for x in ("low", "lowest", "checkpoint", "sqnr"))],
)
def test_casts_in_the_backward_pass_serve_as_views(way):
    layer, x, grad = problem()
    model = nn.Sequential(nn.Tanh(), layer)
    options = {"recipe": "tensorwise", "debug_sqnr": way == "sqnr"}
    options |= {"memory": way} if way.startswith("low") else {}

    def results(target):
        own = copy.deepcopy(model)
        if way == "stored":
            fp8_compile.quantize_parameters(own, options)
        call = (lambda x: checkpoint(own, x, use_reentrant=False)) if way == "checkpoint" else own
        fp8_compile.reset()
        run = Interpreted(call, target, **options)
        return [step(own, run, x, grad), [gemm.sqnr_db for gemm in fp8_compile.report().gemms]], run

    assert_as_with_copies(results, 3)


@thorough
def test_the_heads_gradients():
    model, arguments = test_head.Head(test_head.plain, vocabulary=320), test_head.batch()

    def results(target):
        run = Interpreted(model, target, recipe="tensorwise", convert_head="gradients")
        return test_head.results(model, run, *arguments), run

    assert_as_with_copies(results, 3)


@pytest.mark.parametrize("way", ["in the graph", pytest.param("FSDP2", marks=thorough)])
def test_gathered_weights_serve_as_views(way):
    layer, x, grad = problem(depth=32)

    def results(target):
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2,))
        if way == "FSDP2":
            model = nn.Sequential(copy.deepcopy(layer))
            run = model.forward = Interpreted(model.forward, target, recipe="tensorwise")
            call = fully_shard(model, mesh=mesh)
            fp8_compile.enable_fp8_all_gather(model, {"recipe": "tensorwise"})
        else:
            model = test_gather.Gathering(rows=24)
            call = run = Interpreted(model, target, recipe="tensorwise")
        fp8_compile.reset()
        output = call(own := x.clone().requires_grad_())
        output.backward(grad)
        assert fp8_compile.report().gemms[0].gathers == {"weight": "FP8"}
        return [output, own.grad, fsdp.local(next(model.parameters()).grad)], run

    with fake_ranks(2):  # each rank seems to have this one's shard
        assert_as_with_copies(results, 3)


@pytest.mark.parametrize("fault", ["refused", pytest.param("misread", marks=thorough)])
def test_copies_come_back_if_the_library_fails_on_views(monkeypatch, fault):
    sound = Vendor.scaled_mm

    def scaled_mm(self, a, b, *rest, **options):
        if b.stride(0) != 1 and fault == "refused":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return sound(self, a, b.as_strided(b.shape, (1, len(b))), *rest, **options)

    monkeypatch.setattr(Vendor, "scaled_mm", scaled_mm)
    layer, x, grad = problem()
    run = Interpreted(layer, "b200", recipe="tensorwise", verify=True)
    with pytest.warns(Fp8Warning, match="vendor's GEMM for .* viewed.* gets transposed copies"):
        assert_right(layer, run, x, grad)
    assert [gemm.kernel for gemm in fp8_compile.report().gemms] == ["vendor"] * 3
    assert views(run) == 0


def test_views_pass_the_check_of_a_sound_library():
    layer, x, grad = problem()
    run = Interpreted(layer, "b200", recipe="tensorwise", verify=True)
    assert_right(layer, run, x, grad)
    assert views(run) == 3 and not fp8_compile.report().kernel_notices
