"""In-graph all-gathers travel as FP8, and change no result."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8_compile
from fp8_compile.ir import ops
from fp8_compile.ir.ops.gathers import Sharding
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import Groups, Layout
from fp8_compile.numerics.stored import Stored
from tests.numerics.test_casts import cast
from tests.support.backends import TENSORWISE, Interpreted, quick, real
from tests.support.ranks import collectives_in, fake_ranks, on_ranks
from tests.support.turns import in_turns

core = pytest.mark.core
BF16 = torch.bfloat16
RECIPES = ["tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
SCALINGS = [
    ("tensor", "exact"),
    ("row", "pow2"),
    ("1x128", "pow2"),
    ("128x128", "pow2"),
    ("mx", "ceil"),
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim", "world"),
    [((32, 40), 0, 3), ((500, 140), 0, 4), ((256, 40), 0, 2), ((40, 300), 1, 3), ((2, 130, 40), 1, 3), ((2, 256, 40), 1, 2), ((2, 40), 0, 4)],
    ids=str,
)  # fmt: skip
def test_shards_cast_to_the_bytes_of_the_whole(shape, dim, world, scaling):
    whole = (torch.randn(shape) * torch.randn(shape).mul(3).exp()).to(BF16)
    for transposed in (False, True):
        layout = Layout(FORMATS["e4m3fn"], *scaling, transposed, (128, 512), scaling[0] == "mx")
        got = through_shards(whole, dim, world, (0, len(shape) - 1, len(shape)), layout)
        expected = cast(whole.flatten(0, -2), layout)
        assert torch.equal(got[0].view(torch.uint8), expected[0].view(torch.uint8))
        # The descales of blocks that are all padding do not count.
        assert got[1].shape == expected[1].shape
        assert torch.equal(*(reference.dequantize(*each, layout) for each in (got, expected)))


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize(("shape", "world"), [((2, 256, 256), 2), ((5, 140, 40), 3)], ids=str)
def test_shards_of_a_stack_cast_to_the_bytes_of_the_whole(shape, world, dim, scaling):
    whole = (torch.randn(shape) * torch.randn(shape).mul(3).exp()).to(BF16)
    groups = Groups(shape[0], 128, is_even=True)
    for transposed in (False, True):
        layout = Layout(FORMATS["e4m3fn"], *scaling, transposed, (128, 128), groups=groups)
        got = through_shards(whole, dim, world, (0, 1, 2, 3), layout)
        matrix = F.pad(whole, (0, 0, 0, -shape[1] % 128)).flatten(0, 1)
        amaxes = [ops.amax(matrix, layout.amax_dim, None, str(groups))] if layout.takes_amax else []
        expected = ops.cast(matrix, amaxes, str(layout), None)
        assert torch.equal(got[0].view(torch.uint8), expected[0].view(torch.uint8))
        held = Stored.of(whole, layout.canonical())  # its padding has descales of zero
        assert torch.equal(got[1], ops.arrange(held.data, held.descales, str(layout))[1])


def through_shards(whole, dim, world, edges, layout):
    run = -(-whole.shape[dim] // world)
    # Padding must not count, whatever it holds.
    padding = [0, 0] * (whole.dim() - 1 - dim) + [0, run * world - whole.shape[dim]]
    shards = F.pad(whole, padding, value=1e30).split(run, dim)
    sharding, ranks = Sharding(world, edges, dim, padding[-1]), torch.arange(world)
    texts, amaxes, pairs = (str(sharding), str(layout)), None, list(zip(shards, ranks, strict=True))
    if sharding.packing(shards[0], layout).needs_agreement:
        amaxes = torch.stack([ops.shard_amaxes(*each, *texts) for each in pairs]).amax(0)
    gathered = torch.cat([ops.pack(*each, amaxes, *texts) for each in pairs])
    return ops.unpack(gathered, shards[0], amaxes, *texts)


def regather(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE


class ShardedLinear(nn.Module):
    """As SimpleFSDP does it: gathered in the graph, and again for the backward pass if resharded."""

    def __init__(self, mesh, depth, width, dim=0, reshard=True, dtype=BF16):
        super().__init__()
        weight = (torch.randn(width, depth) / depth**0.5).to(dtype)
        self.weight = nn.Parameter(
            distribute_tensor(weight, mesh, [Shard(dim)], src_data_rank=None)
        )
        self.reshard = reshard

    def forward(self, x):
        if not self.reshard:
            return F.linear(x, gathered(self.weight))
        policy = functools.partial(create_selective_checkpoint_contexts, regather)
        return F.linear(
            x, checkpoint(gathered, self.weight, use_reentrant=False, context_fn=policy)
        )


def gathered(weight):
    return weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def sharded_mlp(mesh, size=32, hidden=200, **options):
    torch.manual_seed(0)
    return nn.Sequential(
        ShardedLinear(mesh, size, hidden, **options),
        nn.Tanh(),
        ShardedLinear(mesh, hidden, size, dim=1, **options),
    )


def tensor_parallel_mlp(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32, bias=False))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model.to(mesh.device_type), mesh, plan)


def assert_gather_changes_nothing(make_model, inputs, compile, roles, **options):
    results = []
    for all_gather in (False, True):
        torch._dynamo.reset()
        fp8_compile.reset()
        model = make_model()
        compiled, outputs = compile(model, all_gather=all_gather, **options), []
        for x in inputs:
            x = x.clone().requires_grad_()
            y = compiled(x)
            grads = torch.autograd.grad(y, [x, *model.parameters()], y.detach().sin())
            outputs += [getattr(each, "to_local", each.clone)() for each in (y, *grads)]
        results.append([outputs, fp8_compile.state_dict(model)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    gathers = [item for gemm in fp8_compile.report().gemms for item in gemm.gathers.items()]
    assert {role for role, how in gathers if how == "FP8"} == roles, gathers


def gathers_on_three_ranks(rank, device):
    mesh = init_device_mesh(device.type, (3,))
    torch.manual_seed(rank)
    tokens = [torch.randn(2, 7, 32, device=device) * gain for gain in (1, 4)]
    poisoned = tokens[0].clone()
    poisoned[0, 0, 0] = torch.nan if rank == 1 else 0
    for recipe in RECIPES:
        weights = functools.partial(sharded_mlp, mesh)
        assert_gather_changes_nothing(
            weights, [x.to(BF16) for x in tokens], quick, {"weight"}, recipe=recipe
        )
        roles = set() if recipe == "rowwise_with_gw_hp" else {"input", "grad_output"}
        parallel = functools.partial(tensor_parallel_mlp, mesh)
        assert_gather_changes_nothing(parallel, tokens, quick, roles, recipe=recipe)
    model = tensor_parallel_mlp(mesh)
    assert quick(model)(poisoned).isnan().all()
    assert_gather_changes_nothing(weights, [tokens[0].to(BF16)], real, {"weight"}, recipe="mxfp8")
    assert_gather_changes_nothing(
        parallel, tokens, real, {"input", "grad_output"}, recipe="delayed"
    )


@pytest.mark.slow
def test_bit_equal_on_three_ranks():
    on_ranks(3, gathers_on_three_ranks)


class Coalesced(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = (
            nn.Parameter(torch.randn(*s)) for s in ((24, 32), (16, 48), (1, 32))
        )

    def forward(self, x):
        shards = [each.detach() for each in (self.up, self.gain, self.down)]
        up, gain, down = funcol.all_gather_into_tensor_coalesced(shards, dist.group.WORLD)
        return (
            F.linear(F.linear(x * gain.sum(0), up), down)
            + self.up.sum()
            + self.down.sum()
            + self.gain.sum()
        )


def collectives_on_two_ranks(rank, device):
    group, mesh = dist.group.WORLD, init_device_mesh(device.type, (2,))

    def coalesced():
        torch.manual_seed(rank)
        return Coalesced().to(device)

    assert_gather_changes_nothing(coalesced, [torch.randn(8, 32, device=device)], quick, {"weight"})

    # A rank with no tokens must still take part in the same collectives.
    x = torch.randn(8 * rank, 32, device=device, dtype=BF16)
    assert_gather_changes_nothing(functools.partial(sharded_mlp, mesh), [x], quick, {"weight"})

    def move(*tensors):
        return [
            result
            for x in tensors
            for result in (
                funcol.all_gather_tensor(x, 0, group),
                funcol.broadcast(x, 1, group),
                funcol.all_to_all_single(x, None, None, group),
            )
        ]

    sent = [torch.arange(4, dtype=torch.uint8, device=device) + 10 * each for each in range(2)]
    dtypes = [*(format.dtype for format in FORMATS.values()), torch.float8_e8m0fnu]
    results = real(move)(*(sent[rank].view(dtype) for dtype in dtypes))
    expected = [torch.cat(sent), sent[1], torch.cat([each.chunk(2)[rank] for each in sent])]
    for result, (dtype, wanted) in zip(results, itertools.product(dtypes, expected), strict=True):
        assert result.dtype == dtype and torch.equal(result.view(torch.uint8), wanted)
    assert torch.equal(real(lambda x: funcol.all_reduce(x, "sum", group))(sent[rank]), sum(sent))


@core
def test_coalesced_gathers_empty_ranks_and_fp8_collectives():
    on_ranks(2, collectives_on_two_ranks)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda q, group: funcol.all_reduce(q, "sum", group),
        lambda q, group: funcol.all_reduce(q.view(torch.uint8).T.contiguous()[1:], "max", group),
        lambda q, group: funcol.reduce_scatter_tensor(
            funcol.all_gather_tensor(q.view(torch.uint8), 0, group), "sum", 0, group
        ),
    ],
)
@core
def test_a_reduction_of_fp8_bytes_is_refused(reduce):
    with fake_ranks(2) as group:
        compiled = real(lambda x: reduce(x.to(torch.float8_e4m3fn), group))
        with pytest.raises(fp8_compile.Fp8Error, match=r"test_gather.py:\d+ would reduce FP8 data"):
            compiled(torch.randn(4, 4))


def traffic(world, wrap=lambda model: model, size=1024, reshard=True, **options):
    """Bytes gathered, the collectives' names, and the partitioned graphs, for one step."""
    torch._dynamo.reset()
    fp8_compile.reset()
    with fake_ranks(world):
        model, graphs = (
            sharded_mlp(init_device_mesh("cpu", (world,)), size, 1024, reshard=reshard),
            [],
        )
        x = torch.randn(16, size, dtype=BF16, requires_grad=True)
        quick(wrap(model), graphs=graphs, **options)(x).sum().backward()
    found = [each for graph in graphs for each in collectives_in(graph)]
    gathers = [x.nbytes for name, inputs in found if "gather" in name for x in inputs]
    return sum(gathers), [name for name, _ in found if name != "reduce_scatter_tensor"], graphs


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(RECIPES[0], marks=core), *in_turns(RECIPES[1:], always=["rowwise", "blockwise"])],
)
def test_half_the_bytes_with_one_reduction_and_nothing_full_size_saved(recipe):
    plain, _, _ = traffic(8, all_gather=False, recipe=recipe)
    sent, names, (_, backward) = traffic(8, recipe=recipe)
    assert sent <= 0.52 * plain
    assert names.count("all_gather_into_tensor") == 4
    assert names.count("all_reduce") == (recipe not in ("blockwise", "mxfp8"))
    saved = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    assert max(x.numel() for x in saved if torch.is_tensor(x)) <= 1024 * 1024 / 8
    _, at_scale, _ = traffic(512, recipe=recipe)
    assert sorted(at_scale) == ["all_gather_into_tensor"] * 4 + ["all_reduce"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"recipe": "mxfp8", "reshard": False}, "its FP8 copies together are no smaller"),
        ({"debug_sqnr": True}, "another consumer needs the gathered value"),
        ({"all_gather": False}, "all_gather is False"),
    ],
)
def test_a_gather_that_is_left_alone_says_why(arguments, reason):
    _, _, graphs = traffic(2, size=32, **arguments)
    assert {x.dtype for graph in graphs for _, inputs in collectives_in(graph) for x in inputs} == {
        BF16
    }
    assert fp8_compile.report().gemms[0].gathers == {"weight": f"high precision: {reason}"}
    assert reason in str(fp8_compile.report())


class Gathering(nn.Module):
    def __init__(self, rearrange=lambda weight: weight, rows=8):
        super().__init__()
        self.weight, self.rearrange = nn.Parameter(torch.randn(rows, 32, dtype=BF16)), rearrange

    def forward(self, x):
        return F.linear(
            x, self.rearrange(funcol.all_gather_tensor(self.weight, 0, dist.group.WORLD))
        )


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda w: w[4:],
        lambda w: w[::2],
        lambda w: w.chunk(2)[0],
        lambda w: torch.cat(w.chunk(2)[::-1]),
        lambda w: w.view(2, 8, 32).transpose(0, 1).flatten(0, 1),
    ],
)
@torch.no_grad()
def test_other_rearrangements_are_left_alone(rearrange):
    with fake_ranks(2):
        quick(Gathering(rearrange))(torch.randn(4, 32, dtype=BF16))
    assert "not whole rows or columns" in fp8_compile.report().gemms[0].gathers["weight"]


@core
@torch.no_grad()
def test_golden_graphs():
    with fake_ranks(2):
        model, x = Gathering(rows=32), torch.randn(16, 32, dtype=BF16)
        assert_expected_inline(
            fp8_compile.explain(model, x, options=TENSORWISE).graph,
            """\
# model output
model.input: bf16[16, 32]
model.weight: bf16[32, 32]
amax_0: f32[] = amax(model.input)
cast_0: e4m3fn[16, 32], f32[] = cast(model.input, [amax_0], 'e4m3fn tensor exact N 1x1')
rank_0: i64[] = rank()
shard_amaxes_0: f32[] = shard_amaxes(model.weight, rank_0, 'world=2 edges=(0,1,2) gathered=0', 'e4m3fn tensor exact N 1x1')
join_0: i32[1] = join([shard_amaxes_0])
all_reduce_0: i32[1] = all_reduce(join_0, 'max')
wait_tensor_0: i32[1] = wait_tensor(all_reduce_0)
separate_0: f32[] = separate(wait_tensor_0, [shard_amaxes_0])
pack_0: u8[1024] = pack(model.weight, rank_0, separate_0[0], 'world=2 edges=(0,1,2) gathered=0', 'e4m3fn tensor exact N 1x1')
all_gather_into_tensor_0: u8[2048] = all_gather_into_tensor(pack_0, group_size=2)
wait_tensor_1: u8[2048] = wait_tensor(all_gather_into_tensor_0)
unpack_0: e4m3fn[64, 32], f32[] = unpack(wait_tensor_1, model.weight, separate_0[0], 'world=2 edges=(0,1,2) gathered=0', 'e4m3fn tensor exact N 1x1')
matmul_0: bf16[16, 64] = matmul(cast_0[0], unpack_0[0], cast_0[1], unpack_0[1], kernel='vendor', fast_accum=True)""",
        )
        assert_expected_inline(
            fp8_compile.explain(model, x, options={"recipe": "mxfp8"}).graph,
            """\
# model output
model.input: bf16[16, 32]
model.weight: bf16[32, 32]
cast_0: e4m3fn[16, 32], u8[16] = cast(model.input, 'e4m3fn mx ceil N 1x1')
rank_0: i64[] = rank()
pack_0: u8[1056] = pack(model.weight, rank_0, 'world=2 edges=(0,1,2) gathered=0', 'e4m3fn mx ceil N 1x1')
all_gather_into_tensor_0: u8[2112] = all_gather_into_tensor(pack_0, group_size=2)
wait_tensor_0: u8[2112] = wait_tensor(all_gather_into_tensor_0)
unpack_0: e4m3fn[64, 32], u8[64] = unpack(wait_tensor_0, model.weight, 'world=2 edges=(0,1,2) gathered=0', 'e4m3fn mx ceil N 1x1')
matmul_0: bf16[16, 64] = matmul(cast_0[0], unpack_0[0], cast_0[1], unpack_0[1], kernel='bf16')""",
        )


@pytest.mark.parametrize(
    ("recipe", "target"),
    [("delayed", "h100"), ("rowwise", "h100"), ("mxfp8", "b200"), ("blockwise", "h100")],
)
def test_gpu_code_gives_the_same_results(recipe, target):
    with fake_ranks(1):  # the only size at which the fake group's values are right
        model, x = Gathering(rows=40), torch.randn(16, 32, dtype=BF16)
        with torch.no_grad():
            runs = [
                Interpreted(model, target, recipe=recipe, all_gather=flag) for flag in (False, True)
            ]
            assert torch.equal(*(run(x) for run in runs))
    assert (
        "fp8_cast" in runs[1].codes[0]
        and "fp8.pack.default(" not in runs[1].codes[0].split("def call")[1]
    )
    assert fp8_compile.report().gemms[0].gathers == {"weight": "FP8"}


class SequenceParallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(32, 24, bias=False)

    def forward(self, x):
        return self.proj(funcol.all_gather_tensor_autograd(x, 1, dist.group.WORLD))


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_a_symbolic_sequence_length(recipe):
    # The fake group gives every rank this one's shard, so use tokens that are all alike.
    def make_model():
        torch.manual_seed(0)
        return SequenceParallel()

    token = torch.randn(32)
    inputs = [token.repeat(2, length, 1) for length in (5, 40)]
    with fake_ranks(2), torch.no_grad():
        for all_gather in (False, True):
            compiled = quick(make_model(), dynamic=True, recipe=recipe, all_gather=all_gather)
            results = [compiled(x) for x in inputs]
            if not all_gather:
                expected = results
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert fp8_compile.report().gemms[-1].gathers == {"input": "FP8"}


@pytest.mark.parametrize(("recipe", "share"), [("tensorwise", 0.52), ("rowwise", 0.77)])
def test_a_checkpointed_block_sends_whichever_is_smaller(recipe, share):
    def wrap(model):
        return lambda x: checkpoint(model, x, use_reentrant=False)

    plain, _, _ = traffic(4, wrap, reshard=False, recipe=recipe, all_gather=False)
    sent, names, _ = traffic(4, wrap, reshard=False, recipe=recipe)
    assert sent <= share * plain and names.count("all_reduce") == 1
