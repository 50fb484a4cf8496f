"""Stored weights under each placement: they stay in FP8, and equal the weights of one rank."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fp8_compile
from fp8_compile import quantize_parameters, with_master_weights
from fp8_compile._torch.fsdp import local
from fp8_compile.errors import ConfigError
from fp8_compile.storage.weight import StoredWeight
from tests.distributed.test_fsdp import CPU, build, compile_blocks, shard, train, whole
from tests.distributed.test_held_experts import BF16, ExpertParallel, Experts, qwen3_moe, storage
from tests.support.backends import AUTO, TENSORWISE, quick
from tests.support.ranks import fake_ranks, on_ranks

equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
AS_STORED = ["used as stored", "used as stored", None]


class Mixture(nn.Module):
    """Its halves differ in size along each axis, so a shard's own scale would show."""

    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(64, 64, bias=False), Experts(3, 64, 64)
        ramp = torch.logspace(-1, 0, 64)
        for weight in self.parameters():
            weight.data *= ramp * ramp[:, None]

    def forward(self, x):
        ends = torch.tensor([3, 9, 16], dtype=torch.int32, device=x.device)
        return x + self.experts(self.first(x), ends).tanh()


def along(model, device, dim):
    return shard(model, device, shard_placement_fn=lambda x: Shard(min(dim, x.dim() - 1)))


def weights(model):
    assert all(isinstance(local(x), StoredWeight) for x in model.parameters())
    return [whole(x) for x in model.parameters()]


def with_adam(model):
    return with_master_weights(torch.optim.Adam(model.parameters(), lr=0.01))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def trains_and_resumes(device, directory, options, dim):
    def mixture(*steps, on=device):
        model = build(on, Mixture, count=1)
        for step in steps:
            step(model)
        compile_blocks(model, **options)
        return model.to_empty(device=device) if on == "meta" else model

    store = functools.partial(quantize_parameters, options=options)
    cut = functools.partial(along, device=device, dim=dim)
    found = []
    for steps in ([store], [store, cut], [cut, store]):
        optimizer = with_adam(model := mixture(*steps))
        found.append([weights(model), train(model, device, 0, optimizer), weights(model)])
        uses = [x.storage for x in fp8_compile.report().gemms if "experts" in x.fqn]
        assert uses[0] == AS_STORED[0] and (uses == AS_STORED or options["recipe"] == "mxfp8")
    equal(found[1:], found[:1] * 2)

    dcp.save(state_of(model, optimizer), checkpoint_id=directory)
    saved, following = weights(model), train(model, device, 1, optimizer, gains=[2])
    for other in dict.fromkeys([dim, None, (dim + 1) % 3]):
        cuts = [] if other is None else [functools.partial(along, device=device, dim=other)]
        model = mixture(*cuts, store, on="meta" if cuts else device)
        dcp.load(state := state_of(model, optimizer := with_adam(model)), checkpoint_id=directory)
        equal(weights(model), saved)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        equal(train(model, device, 1, optimizer, gains=[2]), following)

    # From plain values, as a state dict; and in place, where each rank sees only its own.
    plain, model = mixture(cut), mixture(cut, store, on="meta")
    model.load_state_dict(plain.state_dict())
    equal(weights(model), found[0][0])
    dcp.save(plain.state_dict(), checkpoint_id=f"{directory}/plain")
    model = mixture(cut, store, on="meta")
    dcp.load(model.state_dict(), checkpoint_id=f"{directory}/plain")
    gathered = weights(model[0].unshard() or model)
    torch.testing.assert_close(gathered, list(map(whole, plain.parameters())), rtol=0.07, atol=1e-4)


def over_experts(rank, device):
    """On four ranks FSDP2 also cuts each expert in two, as torchtitan does with few experts."""
    mesh = init_device_mesh(
        device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "ep")
    )
    for stores_first in (True, False):
        torch.manual_seed(0)
        with device:
            one, ends = Experts(4, 32, 32).to(BF16), torch.arange(1, 5, dtype=torch.int32) * 24
            x, grad = torch.randn(2, 4, 2, 12, 32, dtype=BF16)  # by expert, rank and token
        many = ExpertParallel(quantize_parameters(one) if stores_first else one, mesh["ep"])
        many.forward, alone = quick(many.forward, **AUTO), quick(one, **AUTO)
        if mesh["dp"].size() > 1:
            fully_shard(many, mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(1))
        for model in () if stores_first else (one, many):
            quantize_parameters(model)
        optimizers = with_adam(one), with_adam(many)
        for _ in range(3):
            own = x[:, rank % 2].flatten(0, 1).requires_grad_()
            output, wanted = many(own, ends[:2].clone()), alone(x.flatten(0, 2), ends).view_as(x)
            equal(output, wanted[:, rank % 2].flatten(0, 1))
            torch.autograd.backward([output, wanted], [grad[:, rank % 2].flatten(0, 1), grad])
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
            equal(weights(many), weights(one))
        assert storage()[:3] == AS_STORED


def distributes(device):
    mesh = init_device_mesh(device.type, (2,))
    for options in (AUTO, TENSORWISE):
        model = quantize_parameters(build(device, Mixture, count=1).bfloat16(), options)
        for weight in model.parameters():
            for placement in (Replicate(), *map(Shard, range(weight.dim()))):
                for source in (0, None):
                    cut = distribute_tensor(weight, mesh, [placement], src_data_rank=source)
                    assert isinstance(local(nn.Parameter(cut)), StoredWeight)
                    equal(whole(cut), whole(weight))


def exports_and_loads(device, directory):
    def tiny(on):
        torch.manual_seed(0)
        with torch.device(on):
            return qwen3_moe(
                vocab_size=64, hidden_size=32, moe_intermediate_size=16, num_hidden_layers=1,
                num_experts=4, num_experts_per_tok=2, num_attention_heads=2, num_key_value_heads=2,
            )  # fmt: skip

    def cut(model, dim):
        along(nn.Sequential(model.model.layers[0]), device, dim)
        return model

    def exported(model):
        return {k: x.flatten().view(torch.uint8) for k, x in fp8_compile.export_weights(model)}

    plain, stored = exported(tiny(device)), exported(quantize_parameters(tiny(device)))
    for dim in (1, 2):
        equal(exported(model := cut(tiny(device), dim)), plain)
        equal(exported(quantize_parameters(model)), stored)
        fp8_compile.export_safetensors(model, f"{directory}/{dim}")
        fp8_compile.load_safetensors(loaded := cut(tiny("meta"), dim), f"{directory}/{dim}")
        equal(exported(loaded), stored)


def on_two(directory, cases, rank, device):
    for index, (recipe, dim) in enumerate(cases):
        trains_and_resumes(device, f"{directory}/{index}", {"recipe": recipe}, dim)


def placing(directory, rank, device):
    distributes(device)
    over_experts(rank, device)
    exports_and_loads(device, directory)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("auto", 1)], marks=pytest.mark.slow),
        pytest.param([("auto", 0), ("auto", 2), ("tensorwise", 1)], marks=pytest.mark.thorough),
        pytest.param([("tensorwise", 2), ("mxfp8", 2)], marks=pytest.mark.thorough),
    ],
)
def test_fsdp2_on_any_axis_trains_saves_and_loads_as_one_rank_does(tmp_path, cases):
    on_ranks(2, functools.partial(on_two, tmp_path, cases))


@pytest.mark.slow
def test_expert_parallelism_exporting_and_loading_keep_the_stored_values(tmp_path):
    on_ranks(2, functools.partial(placing, tmp_path))


@pytest.mark.thorough
def test_expert_parallelism_with_fsdp2_inside_each_expert():
    on_ranks(4, over_experts)


def test_shards_that_would_cut_scale_blocks_are_refused_in_either_order():
    store = functools.partial(quantize_parameters, options={"recipe": "blockwise"})
    with fake_ranks(2):
        with pytest.raises(ConfigError, match="32 along dimension 1 cut its scale blocks of 128"):
            along(store(build(CPU, Mixture)), CPU, 1)
        with pytest.raises(ConfigError, match=r"'0.first.weight' .* cut its scale blocks of 128"):
            store(along(build(CPU, Mixture), CPU, 1))


def test_new_zeros_of_a_stored_weight_is_plain_outside_sharding():
    weight = quantize_parameters(nn.Linear(8, 8)).weight
    assert type(weight.new_zeros(2, 8)) is torch.Tensor  # as a low-rank adapter starts
