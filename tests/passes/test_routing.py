"""Putting routed tokens back in order: the right values, with no copy of them and no atomics."""

import re

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

import fp8_compile
from tests.passes.test_expert_producers import assert_same_step, expert_by_expert, stock_experts
from tests.passes.test_producers import OracleLinear
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick

WIDTH, TOP = 16, 2
SCATTERS = re.compile("index_put|index_add|index_copy|scatter")


@pytest.fixture(scope="module", autouse=True)
def titans_operator():
    if hasattr(torch.ops.torchtitan, "deterministic_scatter_add"):
        return

    @torch.library.custom_op("torchtitan::deterministic_scatter_add", mutates_args=())
    def add(out: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return out.scatter_add(0, index, src)

    add.register_fake(lambda out, index, src: torch.empty_like(out))
    add.register_autograd(
        lambda ctx, grad: (grad, None, grad.gather(0, *ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )


def weighted(rows, weights):
    return (rows.view(-1, TOP, WIDTH) * weights[..., None]).sum(1)


def scored(rows, weights, order):
    return rows * weights.flatten()[order, None]


def across(indices):
    return indices.reshape(-1, 1).expand(-1, WIDTH)


def counted_back(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.shape[0])
    return inverse


def as_transformers(x, rows, weights, order):
    return weighted(torch.empty_like(rows).index_copy_(0, order, rows), weights)


def as_torchtitan(x, rows, weights, order):
    add = torch.ops.torchtitan.deterministic_scatter_add
    return add(torch.zeros_like(x), across(order // TOP), scored(rows, weights, order))


PROVABLE = {
    "transformers": as_transformers,
    "torchtitan": as_torchtitan,
    "inverse by a scatter": lambda x, rows, w, order: weighted(rows[counted_back(order)], w),
    "inverse by a sort": lambda x, rows, w, order: weighted(rows[order.argsort()], w),
    "descending": lambda x, rows, w, order: weighted(rows[order.argsort(descending=True)], w),
    "onto a residual": lambda x, rows, w, order: x.index_add(
        0, order.int() // TOP, scored(rows, w, order)
    ),
    "scatter_add": lambda x, rows, w, order: x.scatter_add(
        0, across(order.div(TOP, rounding_mode="trunc")), scored(rows, w, order)
    ),
}
# Each leaves some rows as they were, or adds to some more often than to others.
UNEVEN = {
    "a part": lambda x, rows, w, order: weighted(rows.index_put((order[:5],), rows[:5] * 2), w),
    "another divisor": lambda x, rows, w, order: x.index_add(0, order // 3, rows * w.sum()),
    "a number divided": lambda x, rows, w, order: x.index_add(
        0, torch.floor_divide(5, order + 1), rows * w.sum()
    ),
    "sorted values": lambda x, rows, w, order: x.index_add(
        0, (order % 5).sort().values // TOP, rows * w.sum()
    ),
    "a sort of each row": lambda x, rows, w, order: x.index_add(
        0, order.view(2, -1).argsort().flatten() // TOP, rows * w.sum()
    ),
    "some columns": lambda x, rows, w, order: x.scatter_add(
        0, (order // TOP)[:, None].expand(-1, 3), rows[:, :3] * w.sum()
    ),
    "scaled": lambda x, rows, w, order: x.index_add(0, order // TOP, rows * w.sum(), alpha=3)
    + x.index_add(0, order // 4, rows),
}  # fmt: skip


class Mixture(nn.Module):
    """Two experts that each take half of the sorted rows, and a way to `combine` their results."""

    def __init__(self, combine):
        super().__init__()
        self.weight, self.combine = nn.Parameter(torch.randn(2, WIDTH, WIDTH)), combine

    def forward(self, x, chosen, weights, by_oracle=False):
        for routing in (chosen, weights):  # as a router makes them
            torch._check(routing.shape[0] == x.shape[0])
        order = chosen.flatten().argsort(stable=True)
        halves = x[order // TOP].view(2, -1, WIDTH)
        if by_oracle:
            pairs = zip(halves, self.weight, strict=True)
            rows = torch.cat([OracleLinear.apply(*pair, "tensorwise") for pair in pairs])
        else:
            rows = torch.bmm(halves, self.weight.mT).flatten(0, 1)
        return self.combine(x, rows, weights, order)


def check(model, compiled, tokens=24):
    weights, chosen = torch.rand(tokens, 5).topk(TOP)
    x, weights = torch.randn(tokens, WIDTH, requires_grad=True), weights.requires_grad_()
    wanted = model(x, chosen, weights, by_oracle=True)
    assert_same_step(compiled(x, chosen, weights), wanted, [x, weights, model.weight])


def float_scatters(graphs):
    found = (x for module in graphs for x in module.graph.nodes if SCATTERS.search(str(x.target)))
    return [node for node in found if node.meta["val"].is_floating_point()]


@pytest.mark.parametrize("spelling", PROVABLE)
def test_a_scatter_by_a_sorts_indices_becomes_a_gather(spelling):
    model, graphs = Mixture(PROVABLE[spelling]), []
    check(model, quick(model, graphs=graphs))
    assert len(graphs) == 2 and not float_scatters(graphs)


@pytest.mark.parametrize("spelling", UNEVEN)
def test_any_other_scatter_is_kept(spelling):
    model, graphs = Mixture(UNEVEN[spelling]), []
    check(model, quick(model, graphs=graphs))
    assert float_scatters(graphs[:1])


def test_a_graph_whose_experts_are_skipped_is_left_alone():
    model, graphs = Mixture(as_transformers), []
    weights, chosen = torch.rand(24, 5).topk(TOP)
    quick(model, graphs=graphs, skip=["*"])(torch.randn(24, WIDTH), chosen, weights)
    assert float_scatters(graphs)


@pytest.mark.parametrize(
    ("combine", "dynamic", "count"),
    # Under `dynamic=True` the number of experts for each token is symbolic too.
    [(as_torchtitan, None, 4), pytest.param(as_transformers, True, 2, marks=pytest.mark.thorough)],
)
def test_any_token_count_under_checkpointing(combine, dynamic, count):
    model, graphs = Mixture(combine), []
    compiled = quick(
        lambda *given: checkpoint(model, *given, use_reentrant=False), dynamic, graphs=graphs
    )
    for tokens in (24, 7, 50):
        check(model, compiled, tokens)
    assert len(graphs) == count and not float_scatters(graphs)


def test_a_token_count_that_depends_on_data():
    stack, graphs = nn.Parameter(torch.randn(2, WIDTH, WIDTH)), []

    def of_some_tokens(x, chosen, weights, is_kept):
        [kept] = torch.where(is_kept)
        order, taken = chosen[kept].flatten().argsort(stable=True), x[kept]
        combined = as_torchtitan(taken, taken[order // TOP], weights[kept], order)
        return combined, torch.bmm(x.expand(2, -1, -1), stack.mT)

    weights, chosen = torch.rand(24, 5).topk(TOP)
    x, compiled = torch.randn(24, WIDTH), quick(of_some_tokens, graphs=graphs)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        for count in (9, 1, 0):
            combined, _ = compiled(x, chosen, weights, torch.arange(24) < count)
            torch.testing.assert_close(combined, (x * weights.sum(1, keepdim=True))[:count])
    assert len(graphs) == 1 and not float_scatters(graphs)


@pytest.mark.slow
def test_rows_for_other_ranks_experts_add_nothing():
    model, (weights, chosen) = stock_experts(), torch.rand(21, 5).topk(2)
    model._is_expert_parallel, is_here = True, chosen < 3
    x, weights = torch.randn(21, 48, requires_grad=True), weights.requires_grad_()
    wanted = torch.zeros_like(x)
    for expert in range(3):
        tokens, slots = torch.where(chosen == expert)
        routing = chosen[tokens, slots, None], weights[tokens, slots, None]
        wanted = wanted.index_add(
            0, tokens, expert_by_expert(model, "rowwise", x[tokens], *routing)
        )
    compiled = Interpreted(model, recipe="rowwise")  # whose buffers start as NaN
    ours = compiled(x, chosen.where(is_here, 3), weights)
    assert_same_step(ours, wanted, [x, weights, *model.parameters()])
    assert not any("tl.atomic_add" in code for code in compiled.codes)


@pytest.mark.slow
def test_experts_that_would_not_gain_have_their_rows_scattered_to_them():
    model, (weights, chosen) = stock_experts().bfloat16(), torch.rand(21, 3).bfloat16().topk(2)
    x, weights = torch.randn(21, 48).bfloat16().requires_grad_(), weights.requires_grad_()
    compiled, grad = Interpreted(model, recipe="auto"), torch.randn_like(x)
    wanted, ours = (
        [
            y := call(x, chosen, weights),
            *torch.autograd.grad(y, [x, weights, model.down_proj], grad),
        ]
        for call in (model, compiled)
    )
    assert min(map(oracle.sqnr, wanted, ours)) > 40  # bfloat16 has about 50 dB
    assert not any("tl.atomic_add" in code or "fp8_cast" in code for code in compiled.codes)


def with_biases():
    config = gpt_oss.GptOssConfig(hidden_size=1024, intermediate_size=256, num_local_experts=16)
    config._experts_implementation = "grouped_mm"
    return gpt_oss.GptOssExperts(config)


def with_other_ranks():
    model = stock_experts(1024, 256, 16)
    model._is_expert_parallel = True
    return model


class ThenALayer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts, self.norm, self.linear = experts, nn.RMSNorm(1024), nn.Linear(1024, 512)

    def forward(self, x, *routing):
        return self.linear(self.norm(x + self.experts(x, *routing)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "top"),
    [(with_other_ranks, 8), pytest.param(with_biases, 4, marks=pytest.mark.thorough)],
)
def test_only_the_gemm_writes_the_routed_tokens_in_high_precision(experts, top):
    with torch.device("meta"):
        model = ThenALayer(experts()).bfloat16()
        x, weights = (torch.empty(640, n).bfloat16().requires_grad_() for n in (1024, top))
        chosen = torch.empty(640, top, dtype=torch.long)
    found = fp8_compile.explain(model, x, chosen, weights, options=TENSORWISE)
    kernels = re.findall(r"def triton_.*?'''", found.forward_code, re.DOTALL)
    writers = [kernel for kernel in kernels if f"xnumel = {640 * top * 1024}\n" in kernel]
    assert kernels and not writers
