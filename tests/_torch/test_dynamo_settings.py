"""A program that asks for FP8 keeps it with no Dynamo flag, and other backends see no change."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import config
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile import Fp8Warning
from fp8_compile._torch import frames, recompiles
from tests.support.llama import tiny_llama, tokens

pytestmark = [
    pytest.mark.core,
    pytest.mark.usefixtures("without_code_generation"),
    pytest.mark.filterwarnings("error:Dynamo has|.* have not reached"),
]
FP8 = {"backend": "fp8", "options": {"emulate": True}}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.seen = nn.Linear(32, 32), []

    def forward(self, x):
        return self.proj(x)


class Checkpointed(Layer):
    def block(self, x):
        self.seen.append(1)
        return self.proj(x)

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=False)
        return x


@torch.no_grad()
def is_in_fp8(compiled, model, rows):
    x = torch.randn(rows, 32)
    error = (compiled(x) - model(x)).norm() / model(x).norm()
    assert error < 0.1
    return bool(error > 0.01)


def graphs_under_another_backend(function, count):
    graphs = []
    other = torch.compile(function, backend=lambda g, _: graphs.append(g) or g, dynamic=False)
    for rows in range(2, 2 + count):
        other(torch.randn(rows, 32))
    return len(graphs)


def test_more_than_eight_graphs_stay_in_fp8_in_any_thread(monkeypatch):
    monkeypatch.setattr(frames, "_MANY_GRAPHS", 9)
    model = Layer()
    compiled = torch.compile(model, dynamic=False, **FP8)
    assert all(is_in_fp8(compiled, model, rows) for rows in range(2, 10))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_in_fp8, compiled, model, 10).result()
    with pytest.warns(Fp8Warning, match=r"compiled forward \(.*\) 9 times"):
        assert is_in_fp8(compiled, model, 11)
    # Its graphs are not held against another backend, which would then stop the function for all.
    assert graphs_under_another_backend(Layer(), 1) == 1
    assert is_in_fp8(compiled, model, 12)
    assert config.recompile_limit == 8
    assert graphs_under_another_backend(lambda x: x + 1, 10) == 8


@pytest.mark.parametrize("given_to", ["config", "compile"])
def test_the_users_own_limit_holds_and_warns_when_it_is_hit(given_to):
    if given_to == "compile" and torch.__version__ < "2.14":
        pytest.skip("torch.compile does not take it yet")
    model, limit = Layer(), {"recompile_limit": 1}
    with config.patch(limit if given_to == "config" else {}):
        compiled = torch.compile(
            model, dynamic=False, **FP8, **limit if given_to == "compile" else {}
        )
        assert is_in_fp8(compiled, model, 2)
        with pytest.warns(Fp8Warning, match="hit its recompile_limit in forward") as said:
            assert not is_in_fp8(compiled, model, 3)
        assert is_in_fp8(compiled, model, 2) and not is_in_fp8(compiled, model, 4)
    assert any(name in str(said[0].message) for name in recompiles.functions_past_limit())
    torch.compiler.reset()
    assert all(gemm.past_recompile_limit for gemm in fp8_compile.report().gemms)
    assert is_in_fp8(torch.compile(model, **FP8), model, 3)
    assert not any(gemm.past_recompile_limit for gemm in fp8_compile.report().gemms)


def test_another_backends_limit_is_not_ours_to_warn_of():
    with config.patch(recompile_limit=1), warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        assert graphs_under_another_backend(Layer(), 2) == 1


@pytest.mark.parametrize("wrap", ["compile", "in place", "ddp"])
def test_a_checkpointed_block_may_have_side_effects(wrap, request):
    model = run = Checkpointed()
    if wrap == "ddp":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
        run = nn.parallel.DistributedDataParallel(model)
    run = (model.compile(**FP8) or model) if wrap == "in place" else torch.compile(run, **FP8)
    run(torch.randn(8, 32, requires_grad=True)).sum().backward()
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 3
    assert model.seen == [1, 1]
    assert not config.skip_fwd_side_effects_in_bwd_under_checkpoint
    with pytest.raises(Exception, match=r"side.effect"):
        torch.compile(Checkpointed(), backend="eager", fullgraph=True)(torch.randn(8, 32))


def test_a_checkpoint_that_dynamo_gives_up_on_is_warned_of_and_the_remedy_works():
    class Offloaded(Layer):
        def forward(self, x):
            with torch.autograd.graph.save_on_cpu():
                return checkpoint(self.proj, x, use_reentrant=False)

    model, x = Offloaded(), torch.randn(8, 32)
    exact = model(x)
    model.compile(**FP8)
    with pytest.warns(Fp8Warning, match="given up on .*forward.* whatever that checkpoints"):
        assert torch.equal(model(x), exact)
    model.proj.compile(**FP8)
    model(x).sum().backward()
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 2


def test_transformers_gradient_checkpointing_needs_no_flag():
    model, ids = tiny_llama().train(), tokens(2)
    model.gradient_checkpointing_enable()
    model.compile(**FP8)
    model(ids, labels=ids).loss.backward()
    report = fp8_compile.report()
    blocks = [gemm for gemm in report.gemms if gemm.parameter and "layers." in gemm.fqn]
    assert len(blocks) == 3 * 7 * len(model.model.layers) and not report.uncompiled
    assert all(gemm.converted for gemm in blocks)


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_switching_checkpointing_off_and_on_costs_no_graph(frozen):
    """TRL's GRPO does so at each step, and each time transformers adds a hook."""
    model, ids = tiny_llama().train(), tokens(2)
    embedding = model.get_input_embeddings().requires_grad_(not frozen)
    for _ in range(2):
        model.gradient_checkpointing_enable()
    model.compile(**FP8)
    first = model(ids).logits
    model.gradient_checkpointing_disable()
    model.gradient_checkpointing_enable()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(ids).logits, first)
    report = fp8_compile.report()
    assert not report.uncompiled and any(gemm.converted for gemm in report.gemms)
    embedding.register_forward_hook(lambda module, args, output: output * 0)
    assert not model(ids).logits.any(), "a hook of any other kind is noticed"
