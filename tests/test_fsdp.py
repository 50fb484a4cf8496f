"""FSDP2 under the backend, against DDP."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8_compile
from tests.support.backends import quick_backend
from tests.support.ranks import on_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 49), nn.Linear(49, 32)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def train(rank, device, sharded, recipe):
    torch._dynamo.reset()
    fp8_compile.reset()
    torch.manual_seed(0)
    model, backend = (
        nn.Sequential(Block(), Block()).to(device),
        quick_backend(recipe=recipe, skip="1.up"),
    )
    for block in model:
        block.forward = torch.compile(block.forward, backend=backend)
    if sharded:
        mesh = init_device_mesh(device.type, (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    parallel = model if sharded else nn.parallel.DistributedDataParallel(model)
    fp8_compile.register(model)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
    torch.manual_seed(rank)
    for gain in (1, 3, 0.5):
        outputs.append(parallel(torch.randn(16, 32, device=device) * gain))
        outputs[-1].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [p.full_tensor() if sharded else p for p in model.parameters()]
    layers = {gemm.fqn for gemm in fp8_compile.report().gemms if gemm.converted}
    assert layers == {"0.up", "0.down", "1.down"}
    return outputs, weights, fp8_compile.state_dict(model)


def fsdp_against_ddp(rank, device):
    for recipe in ("delayed", "tensorwise", "mxfp8"):
        with torch._dynamo.config.patch(optimize_ddp=False):
            results = [train(rank, device, sharded, recipe) for sharded in (False, True)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert results[1][2]["0.up.weight"].count_nonzero() == 9 * (recipe == "delayed")


def test_fsdp2_is_bit_equal_to_ddp():
    on_ranks(2, fsdp_against_ddp)
