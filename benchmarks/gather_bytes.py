"""Count the bytes that FSDP2 hands to its process group in one training step, on two CPU ranks."""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8_compile
from benchmarks.models import FeedForward
from benchmarks.wire import Wire, counting
from fp8_compile.numerics.recipes import RECIPE_NAMES

# torchao goes last, because importing it changes Inductor for the whole process.
WAYS = ["bfloat16", *RECIPE_NAMES, "stored", "torchao", "torchao, precomputed"]
DIM, HIDDEN, BLOCKS = 1024, 3584, 2


def count(way: str) -> Wire:
    torch.compiler.reset()
    model = nn.Sequential(*(FeedForward(DIM, HIDDEN) for _ in range(BLOCKS)))
    if way.startswith("torchao"):
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model, config=config)
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if way in RECIPE_NAMES:
        options = {"recipe": way, "emulate": True}
        for block in model:
            block.compile(backend="fp8", options=options)
        fp8_compile.enable_fp8_all_gather(model, options)
    elif way == "stored":
        fp8_compile.quantize_parameters(model, {"recipe": "tensorwise"})
    optimizer = fp8_compile.with_master_weights(torch.optim.SGD(model.parameters()))
    for _ in range(2):
        with counting() as wire:
            model(torch.randn(16, DIM, requires_grad=True)).sum().backward()
            optimizer.step()
            if way == "torchao, precomputed":
                float8.precompute_float8_dynamic_scale_for_fsdp(model)
    return wire


def run(rank: int, directory: str, ways: list[str]) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{directory}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    baseline = sum(count("bfloat16").gathers)
    for way in ways:
        wire = count(way)
        if rank == 0:
            share = sum(wire.gathers) / baseline
            reductions = f"{len(wire.reductions)} ({sum(wire.reductions)} bytes)"
            print(f"| {way} | {share:.3f} | {len(wire.gathers)} | {reductions} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WAYS, action="append")
    ways = parser.parse_args().only or WAYS
    print("| | Gathered, of bfloat16's | All-gathers | Amax all-reduces |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(run, (directory, ways), nprocs=2)


if __name__ == "__main__":
    main()
