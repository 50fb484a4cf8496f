"""In-graph all-gathers of experts, and of their tokens, travel as FP8 and change no result."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8_compile
from tests.passes.test_gather import assert_gather_changes_nothing, gathered, regather
from tests.support.backends import Interpreted, quick
from tests.support.ranks import collectives_in, fake_ranks, on_ranks

BF16 = torch.bfloat16
RECIPES = ["tensorwise", "delayed", "speculative", "rowwise", "blockwise", "mxfp8"]
COUNT, DEPTH, WIDTH = 4, 64, 72
ROUTED = "high precision: its tokens are routed after they are gathered"


class ShardedExperts(nn.Module):
    """As SimpleFSDP holds them. The stack is [experts, out, in], or else `transposed`."""

    def __init__(self, mesh, dim, transposed=False, reshard=True, count=COUNT, dtype=BF16):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(count, WIDTH, DEPTH) * torch.logspace(-2, 0, count)[:, None, None]
        weight = (weight.mT.contiguous() if transposed else weight).to(mesh.device_type, dtype)
        self.experts = nn.Parameter(
            distribute_tensor(weight, mesh, [Shard(dim)], src_data_rank=None)
        )
        ends = torch.tensor([5, 5, 17, 24][-count:], dtype=torch.int32, device=mesh.device_type)
        self.ends, self.transposed, self.reshard = ends, transposed, reshard

    def forward(self, x):
        if self.reshard:
            policy = functools.partial(create_selective_checkpoint_contexts, regather)
            stack = checkpoint(gathered, self.experts, use_reentrant=False, context_fn=policy)
        else:
            stack = gathered(self.experts)
        stack = (stack if self.transposed else stack.mT).bfloat16()
        return torch.bmm(x, stack) if x.dim() == 3 else torch._grouped_mm(x, stack, self.ends)


def saved_bytes(backward):
    saved = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    return sum(x.nbytes for x in saved if torch.is_tensor(x))


def sent(make_model, inputs, recipe):
    """The bytes of each gather of a step, in high precision and in FP8. Results must be equal."""
    graphs = {False: [], True: []}

    def compile(model, all_gather, **options):
        return quick(model, graphs=graphs[all_gather], all_gather=all_gather, **options)

    assert_gather_changes_nothing(make_model, inputs, compile, {"weight"}, recipe=recipe)
    plain, fp8 = (saved_bytes(found[-1]) for found in graphs.values())
    assert fp8 < plain + WIDTH * DEPTH  # no copy of the stack, only amaxes
    return [
        [x.nbytes for g in found for name, xs in collectives_in(g) if "gather" in name for x in xs]
        for found in graphs.values()
    ]


def stacks_on_two_ranks(cases, rank, device):
    mesh = init_device_mesh(device.type, (2,))
    for recipe, dim, settings in cases:
        settings, shape = dict(settings), (24, DEPTH)
        shape = (COUNT, 6, DEPTH) if settings.pop("batched", False) else shape
        torch.manual_seed(rank)
        inputs = [(torch.randn(shape, device=device) * gain).to(BF16) for gain in (1, 4)]
        model = functools.partial(ShardedExperts, mesh, dim, **settings)
        plain, fp8 = sent(model, inputs, recipe)
        assert len(plain) == len(fp8) == 1 + settings.get("reshard", True), (recipe, dim, fp8)
        elements = plain[0] // settings.get("dtype", BF16).itemsize
        assert all(elements <= size <= 1.07 * elements for size in fp8), (recipe, dim, plain, fp8)
        # Histories are kept for the experts that a rank's parameter has.
        assert fp8_compile.report().gemms[0].recipe == recipe or (recipe, dim) == ("delayed", 0)


def test_a_stack_travels_in_fp8_with_the_same_results():
    cases = [
        ("tensorwise", 0, {"reshard": False, "count": 3}),
        ("delayed", 1, {}),
        ("speculative", 2, {"transposed": True, "batched": True}),
        ("rowwise", 0, {"dtype": torch.float32}),
        ("blockwise", 1, {"transposed": True}),
        ("mxfp8", 2, {}),
    ]
    on_ranks(2, functools.partial(stacks_on_two_ranks, cases))


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", RECIPES)
def test_on_every_axis_stored_either_way(recipe):
    ways = itertools.product(range(3), (False, True))
    cases = [(recipe, dim, {"transposed": transposed}) for dim, transposed in ways]
    on_ranks(2, functools.partial(stacks_on_two_ranks, cases))


@pytest.mark.parametrize(
    ("recipe", "dim"), [("delayed", 0), pytest.param("rowwise", 1, marks=pytest.mark.thorough)]
)
@torch.no_grad()
def test_gpu_code_gives_the_same_results(recipe, dim):
    with fake_ranks(1):  # the only size at which the fake group's values are right
        model, x = Routed(lambda x: x, gathers_stack=dim), torch.randn(24, DEPTH, dtype=BF16)
        runs = [Interpreted(model, recipe=recipe, all_gather=flag) for flag in (False, True)]
        assert torch.equal(*(run(x) for run in runs))
    assert fp8_compile.report().gemms[0].gathers == {"weight": "FP8"}


@pytest.mark.filterwarnings("ignore:Nothing in this model was converted")
@torch.no_grad()
def test_the_token_count_does_not_decide_what_is_sent():
    """Ranks with few tokens would otherwise gather bfloat16 while the others gather bytes."""
    converted = []
    for dim in (None, 1):
        with fake_ranks(1):
            model = Routed(lambda x: x, gathers_stack=dim)
            quick(model, policy="profitable")(torch.randn(24, DEPTH, dtype=BF16))
        converted.append(fp8_compile.report().gemms[-1].converted)
    assert converted == [False, True]


def gather(x, dim=0):
    return funcol.all_gather_tensor(x, dim, dist.group.WORLD)


class Routed(nn.Module):
    def __init__(self, route, gathers_stack=None):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.Parameter(torch.randn(COUNT, WIDTH, DEPTH, dtype=BF16))
        self.route, self.dim = route, gathers_stack

    def forward(self, x):
        stack = self.experts if self.dim is None else gather(self.experts, self.dim)
        if (x := self.route(x)).dim() == 3:
            return torch.bmm(x, stack.mT)
        ends = torch.tensor([5, 5, 17, 24], dtype=torch.int32, device=x.device)
        return torch._grouped_mm(x, stack.mT, ends)


@torch.no_grad()
def tokens_on_two_ranks(rank, device):
    def in_batches(x):
        return gather(x.view(COUNT, 3, DEPTH), 1)

    def sorted_by_expert(x):
        return gather(x)[torch.arange(24, device=x.device).flip(0)]

    def by_columns(x):
        return gather(x.view(COUNT, DEPTH // 2, 6), 1).mT.contiguous()

    torch.manual_seed(rank)
    x = torch.randn(12, DEPTH, dtype=BF16, device=device)
    for recipe, route, expected in [
        ("rowwise", gather, "FP8"),
        ("tensorwise", in_batches, "FP8"),
        ("rowwise", by_columns, "FP8"),
        ("tensorwise", gather, ROUTED),
        ("rowwise", sorted_by_expert, ROUTED),
    ]:
        results = []
        for all_gather in (False, True):
            torch._dynamo.reset()
            fp8_compile.reset()
            results.append(quick(Routed(route).to(device), recipe=recipe, all_gather=all_gather)(x))
        assert torch.equal(*results)
        assert fp8_compile.report().gemms[0].gathers == {"input": expected}, (recipe, route)


def test_tokens_travel_in_fp8_unless_that_depends_on_their_routing():
    on_ranks(2, tokens_on_two_ranks)
