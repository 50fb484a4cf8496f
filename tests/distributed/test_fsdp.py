"""FSDP2: against DDP, with FP8 gathers against without, and with weights stored in FP8.

Starting ranks is slow, so each test runs several checks on them.
"""

import dataclasses
import functools
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.wire import counting
from fp8_compile import Fp8Error, Fp8Warning, quantize_parameters, with_master_weights
from tests.support import oracle
from tests.support.backends import TENSORWISE, quick_backend
from tests.support.ranks import fake_ranks, on_ranks

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self, dim=32, hidden=49, bias=True):
        super().__init__()
        self.up, self.down = nn.Linear(dim, hidden, bias), nn.Linear(hidden, dim, bias)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).tanh()


class Regularised(Block):
    def forward(self, x):
        return super().forward(x) * self.up.weight.norm()


class Routed(Block):
    def forward(self, x):
        return x + self.down(self.up(x).topk(49).values.tanh())


def build(device, block=Block, count=2, **sizes):
    torch._dynamo.reset()
    fp8_compile.reset()
    torch.manual_seed(0)
    with torch.device(device):
        return nn.Sequential(*(block(**sizes) for _ in range(count)))


def compile_blocks(model, graphs=None, inductor=False, **options):
    backend = quick_backend(graphs, **options)
    for block in model:
        if inductor:
            block.compile(backend="fp8", options={"emulate": True} | options)
        else:
            block.forward = torch.compile(block.forward, backend=backend)
    fp8_compile.register(model)


def shard(model, device, mesh=None, **settings):
    mesh = mesh or init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **settings)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach() * 1


def train(model, device, seed, optimizer=None, gains=(1, 3, 0.5)):
    """Each step's output, gradients and updated weights."""
    optimizer = optimizer or with_master_weights(torch.optim.SGD(model.parameters(), lr=0.1))
    dim, results = next(model.parameters()).shape[1], []
    for gain in gains:
        torch.manual_seed(int(seed * 100 + gain * 10))
        output = model(gain * torch.randn(16, dim, device=device).requires_grad_())
        output.float().square().mean().backward()
        gradients = [whole(p.grad) for p in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
        results.append([output.detach(), gradients, [whole(p) for p in model.parameters()]])
    return results


def gathers():
    records = fp8_compile.report().gemms
    return {(r.fqn, r.gemm): r.gathers["weight"] for r in records if "weight" in r.gathers}


def ten_cases(rank, device):
    cases = itertools.product(["delayed", "auto", "mxfp8"], ["compute", "storage", "both"])
    for recipe, fp8 in [*cases, ("auto", "nothing")]:
        results, options = [], {"recipe": recipe}
        for sharded in (False, True):
            model = build(device)
            if fp8 in ("storage", "both"):
                quantize_parameters(model, options)
            if fp8 in ("compute", "both"):
                compile_blocks(model, **options)
            parallel = (
                shard(model, device) if sharded else nn.parallel.DistributedDataParallel(model)
            )
            if sharded and fp8 == "compute":
                fp8_compile.enable_fp8_all_gather(model, options)
            with torch._dynamo.config.patch(optimize_ddp=False):
                results.append([train(parallel, device, rank), fp8_compile.state_dict(model)])
        if fp8 == "compute":
            equal(*results)
            assert list(gathers().values()) == ["FP8"] * 8
            assert results[1][1]["0.up.weight"].count_nonzero() == 9 * (recipe == "delayed")
        torch.testing.assert_close(*results, atol=1e-6, rtol=5e-5)
        assert not torch.equal(results[1][0][0][2][0], results[1][0][2][2][0]), "it did not train"


@pytest.mark.slow
def test_fsdp2_equals_ddp():
    on_ranks(2, ten_cases)


def assert_unchanged_by_fp8_gather(device, seed, prepare, options=None):
    results = []
    for enabled in (False, True):
        model = prepare()
        if enabled:
            fp8_compile.enable_fp8_all_gather(model, TENSORWISE | (options or {}))
        results.append(train(model, device, seed))
    equal(*results)
    assert all(type(p.to_local()) is torch.Tensor for p in model.state_dict().values())
    return gathers()


def in_nvfp4(rank, device):
    def prepare(recipe):
        model = build(device, count=1)  # one weight's shards are whole blocks, and one's are not
        compile_blocks(model, recipe=recipe)
        return shard(model, device, mp_policy=BF16)

    named = fp8_compile.Recipe.named("nvfp4")
    by_row = dataclasses.replace(named.output, second=named.output.first)
    by_row = dataclasses.replace(named, output=by_row)
    for compiled, foreseen, how in (
        (named, named, "NVFP4"),
        (named, "tensorwise", "NVFP4"),
        (by_row, by_row, "high precision: NVFP4 is gathered only in 16x16 blocks"),
    ):
        prepared = functools.partial(prepare, compiled)
        found = assert_unchanged_by_fp8_gather(device, rank, prepared, {"recipe": foreseen})
        assert list(found.values()) == [how] * 4


@pytest.mark.slow
def test_nvfp4_weights_are_gathered_at_four_bits():
    on_ranks(2, in_nvfp4)


def three_ranks(rank, device):
    def compare(options, told=None, model=None, **settings):
        def prepare():
            built = build(device, **model or {})
            compile_blocks(built, **options)
            return shard(built, device, **settings)

        return set(assert_unchanged_by_fp8_gather(device, rank, prepare, told or options).values())

    # 32 rows on 3 ranks; with no bias, a group holds only bytes.
    for recipe, model in [
        ("tensorwise", {"bias": False}),
        ("rowwise_with_gw_hp", {"dim": 64, "hidden": 2}),  # one rank has no rows
        ("blockwise", {"hidden": 300}),
        ("mxfp8", {"block": Checkpointed, "hidden": 96}),
    ]:
        found = compare({"recipe": recipe}, model=model, mp_policy=BF16)
        assert "FP8" in found, (recipe, found)
    assert compare({"recipe": "rowwise"}, reshard_after_forward=False) == {"FP8"}
    found = compare({"recipe": "rowwise"}, reshard_after_forward=False, mp_policy=BF16)
    assert found == {"high precision: its FP8 copies together are no smaller"}
    # Told the wrong recipe, of the wrong layers, about a weight that is also read as it is.
    options = {"recipe": "mxfp8", "skip": "down"}
    found = compare(options, {"recipe": "delayed"}, {"block": Regularised})
    assert found == {"high precision: another consumer needs the gathered value"}
    assert compare({"recipe": "mxfp8"}, {"recipe": "delayed"}) == {"FP8"}
    assert "FP8" in compare({}, model={"block": Routed}, mp_policy=BF16)


def test_fp8_gather_changes_no_result_on_three_ranks():
    on_ranks(3, three_ranks)


def accumulating(rank, device):
    def gradients(options, enabled):
        model = build(device)
        compile_blocks(model, **options)
        shard(model, device)
        if enabled:
            fp8_compile.enable_fp8_all_gather(model, TENSORWISE | options)
        optimizer, found = torch.optim.SGD(model.parameters(), lr=1.0), []
        for step in range(6):
            model.set_reshard_after_backward(is_last := step % 2 == 1)
            torch.manual_seed(10 * step + rank)
            model(torch.randn(16, 32, device=device)).square().mean().backward()
            if is_last:
                found += [whole(p.grad) for p in model.parameters()]
                optimizer.step()
                optimizer.zero_grad()
        return found

    for recipe in ("tensorwise", "speculative", "delayed"):
        results = [gradients({"recipe": recipe}, enabled) for enabled in (False, True)]
        if recipe != "delayed":
            equal(*results)
        # Under delayed scaling a weight keeps the scale that it was gathered with.
        assert min(map(oracle.sqnr, *results)) > 20


def test_weights_that_stay_gathered_between_micro_batches():
    on_ranks(2, accumulating)


def two_by_two(rank, device):
    def hybrid():
        model = build(device)
        compile_blocks(model)
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
        return shard(model, device, mesh)

    def tensor_parallel(stored=False):
        model = build(device, hidden=64)
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
        for block in model:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor"], plan)
        compile_blocks(model)
        shard(model, device, mesh["data"])
        return quantize_parameters(model, TENSORWISE) if stored else model

    for prepare, seed in ((hybrid, rank), (tensor_parallel, rank // 2)):
        assert list(assert_unchanged_by_fp8_gather(device, seed, prepare).values()) == ["FP8"] * 8
    plain, stored = (train(tensor_parallel(each), device, rank // 2) for each in (False, True))
    equal(plain[0][:2], stored[0][:2])
    assert {record.storage for record in fp8_compile.report().gemms} == {"used as stored", None}
    # After the same update, a stored weight differs by two roundings of 31 dB each.
    assert min(map(oracle.sqnr, plain[0][2], stored[0][2])) > 27


@pytest.mark.slow
def test_hybrid_sharding_and_tensor_parallelism():
    on_ranks(4, two_by_two)


def from_meta(device, options=None):
    model = shard(build("meta"), device)
    model = quantize_parameters(model, options) if options else model
    return model.to_empty(device=device)


def save_on_three(directory, rank, device):
    for recipe in ("tensorwise", "blockwise", "mxfp8"):
        options, exact = {"recipe": recipe}, build(device, hidden=49)
        expected = [whole(p) for p in quantize_parameters(build(device), options).parameters()]
        before = shard(quantize_parameters(build(device), options), device)
        after = quantize_parameters(shard(build(device), device), options)
        model = from_meta(device, options)
        mesh, placements = model[0].up.weight.device_mesh, model[0].up.weight.placements
        state = {k: distribute_tensor(v, mesh, placements) for k, v in exact.state_dict().items()}
        model.load_state_dict(state)
        for each in (before, after, model):
            equal([whole(p) for p in each.parameters()], expected)
            local = each[0].down.weight.to_local()
            assert local.fp8_bytes.untyped_storage().nbytes() == 11 * 49
            assert local.descales.nbytes <= 11 * 4
        optimizer = with_master_weights(torch.optim.AdamW(model.parameters(), fused=True))
        with counting() as wire:
            train(model, device, 0, optimizer, gains=[1])
        assert len(wire.reductions) == (recipe != "mxfp8")
        assert isinstance(optimizer.state[model[0].up.weight]["master_weight"], DTensor)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=f"{directory}/{recipe}")
        weights = [whole(p) for p in model.parameters()]
        following = train(model, device, 1, optimizer, gains=[2])
        if rank == 0:
            torch.save([weights, following], f"{directory}/{recipe}.pt")


def load_on_two(directory, rank, device):
    for recipe in ("tensorwise", "blockwise", "mxfp8"):
        weights, following = torch.load(f"{directory}/{recipe}.pt", map_location=device)
        model = from_meta(device, {"recipe": recipe})
        optimizer = with_master_weights(torch.optim.AdamW(model.parameters(), fused=True))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=f"{directory}/{recipe}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        equal([whole(p) for p in model.parameters()], weights)
        resumed = train(model, device, 1, optimizer, gains=[2])
        torch.testing.assert_close(resumed, following, atol=1e-6, rtol=5e-5)
        plain = from_meta(device)
        dcp.load({"model": plain.state_dict()}, checkpoint_id=f"{directory}/{recipe}")
        equal([whole(p) for p in plain.parameters()], weights)

    # Loaded in place from a plain checkpoint, each rank has scales of its own until it gathers.
    plain = shard(build(device), device)
    dcp.save(plain.state_dict(), checkpoint_id=f"{directory}/plain")
    model, x = from_meta(device, {"recipe": "tensorwise"}), torch.randn(16, 32, device=device)
    dcp.load(model.state_dict(), checkpoint_id=f"{directory}/plain")
    compile_blocks(model)
    assert torch.equal(model(x), model(x))
    for ours, exact in zip(
        *(map(whole, each.parameters()) for each in (model, plain)), strict=True
    ):
        if exact.dim() == 2:  # rounded once, whatever the other ranks hold
            once = oracle.rounded(exact, oracle.DTYPES["e4m3", "ocp"], (None, None), True)
            assert oracle.sqnr(once, ours) > 80
    assert {record.storage for record in fp8_compile.report().gemms} == {"used as stored", None}


def through_inductor(rank, device):
    def prepare():
        model = build("meta", count=1)
        compile_blocks(model, inductor=True)
        return shard(model, device, mp_policy=BF16)

    results = []
    for enabled in (False, True):
        model = prepare()
        if enabled:
            fp8_compile.enable_fp8_all_gather(model)
        model.to_empty(device=device)
        for parameter in model.parameters():
            nn.init.normal_(parameter.detach().to_local(), std=0.1 + rank)
        results.append(train(model, device, rank))
        model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True)
        results[-1] += train(model, device, rank)
    equal(*results)
    assert list(gathers().values()) == ["FP8"] * 4


def on_two(directory, rank, device):
    load_on_two(directory, rank, device)
    through_inductor(rank, device)


@pytest.mark.slow
def test_stored_weights_reshard_and_inductor_gathers_exactly(tmp_path):
    on_ranks(3, functools.partial(save_on_three, tmp_path))
    on_ranks(2, functools.partial(on_two, tmp_path))


CPU = torch.device("cpu")


def step_on_wire(model, dim):
    for _ in range(2):
        with counting() as wire:
            model(torch.randn(16, dim, requires_grad=True)).sum().backward()
    return wire


@pytest.mark.core
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_bytes_and_collectives_on_8_and_512_ranks(recipe):
    counts = []
    for world in (8, 512):
        with fake_ranks(world):
            model, graphs = build(CPU, dim=1024, hidden=1024, bias=False), []
            compile_blocks(model, graphs, recipe=recipe)
            fp8_compile.enable_fp8_all_gather(shard(model, CPU, mp_policy=BF16), {"recipe": recipe})
            wire = step_on_wire(model, 1024)
        bf16_bytes = 2 * sum(2 * p.numel() for p in model.parameters()) / world
        assert sum(wire.gathers) <= 0.52 * bf16_bytes
        counts.append((len(wire.gathers), len(wire.reductions)))
        saved = [node.meta["val"] for node in graphs[-1].graph.find_nodes(op="placeholder")]
        assert max(x.numel() for x in saved) < 1024 * 1024
    assert counts == [(4, recipe not in ("blockwise", "mxfp8")), (4, 1)]


@pytest.mark.core
def test_without_fp8_gather_no_copy_of_a_weight_is_held_for_backward():
    with fake_ranks(2):
        model, graphs = build(CPU, count=1, dim=64, hidden=64), []
        compile_blocks(model, graphs, recipe="rowwise")
        with torch.autocast("cpu"):
            step_on_wire(shard(model, CPU), 64)
    inputs = graphs[1].graph.find_nodes(op="placeholder")
    names = [node.name for node in inputs if math.prod(node.meta["val"].shape) == 64 * 64]
    assert len(names) == 2 and all(name.startswith("primals") for name in names)


@pytest.mark.core
def test_linears_that_escape_compilation_warn_once_and_stay_exact():
    with fake_ranks(2):
        x, outputs = torch.randn(4, 32), []
        for enabled in (False, True):
            model = shard(build(CPU, hidden=48), CPU)
            if enabled:
                fp8_compile.enable_fp8_all_gather(model, TENSORWISE)
                with pytest.warns(Fp8Warning, match=r"4 weights, such as '0.up.weight'"):
                    model(x).sum().backward()
            with warnings.catch_warnings():
                warnings.simplefilter("error", Fp8Warning)
                outputs.append(model(x))
        equal(*outputs)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(50, 32), Block(hidden=48)
        self.output = nn.Linear(32, 50)

    def forward(self, tokens):
        return F.cross_entropy(self.output(self.block(self.embed(tokens))), tokens)


def test_a_model_compiled_whole_gathers_only_what_it_converts():
    with fake_ranks(2):
        model, options = Language(), {"recipe": "delayed", "skip": "block.down"}
        for module in (model.block, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        fp8_compile.enable_fp8_all_gather(model, options)
        compiled = torch.compile(model, backend=quick_backend(**options))
        for _ in range(2):
            with counting() as wire:
                compiled(torch.arange(16)).backward()
        assert fp8_compile.state_dict(model)["block.up.weight"].count_nonzero() == 6
    assert gathers() == {("block.up", "output"): "FP8", ("block.up", "grad_input"): "FP8"}
    block = 24 * 32 + 4 * (24 + 16 * 48 + 16)
    assert wire.gathers == [4 * (25 * 32 * 2 + 25), block, block] and len(wire.reductions) == 1


@pytest.mark.core
def test_a_router_that_only_the_graph_shows_costs_no_second_compile():
    with fake_ranks(2):
        model, graphs = build(CPU, Routed), []
        compile_blocks(model, graphs)
        fp8_compile.enable_fp8_all_gather(shard(model, CPU), TENSORWISE)
        wire = step_on_wire(model, 32)
    assert len(graphs) == 2 and len(wire.gathers) == 4  # each block, forward and backward


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(Fp8Error, match="after fully_shard"):
        fp8_compile.enable_fp8_all_gather(nn.Linear(4, 4))
