"""Running a function on several ranks: gloo on loopback, or NCCL if there are enough GPUs."""

import contextlib
import datetime
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.testing._internal.distributed.fake_pg import FakeStore

from fp8_compile._torch import collectives

_SLOW_IMPORTS = [
    "fp8_compile", "torch._inductor.compile_fx", "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
]  # fmt: skip


def _main(rank, function, world, directory, environment):
    # The fork server has the environment of whichever test started it.
    os.environ.clear()
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    on_gpus = torch.cuda.device_count() >= world
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        store=dist.FileStore(f"{directory}/store", world),
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(minutes=2),
    )
    function(rank, torch.device("cuda" if on_gpus else "cpu"))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(world, function):
    """Calls `function(rank, device)` in `world` processes, and raises if any of them does."""
    mp.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as directory:
        arguments = function, world, directory, dict(os.environ)
        mp.start_processes(_main, arguments, world, start_method="forkserver")


@contextlib.contextmanager
def fake_ranks(world):
    """One process that poses as the last of many. Graphs are right; values are not."""
    dist.init_process_group("fake", store=FakeStore(), rank=world - 1, world_size=world)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def collectives_in(module):
    """The name and the inputs of each collective in a partitioned graph."""
    return [
        (name, [each.meta["val"] for each in collectives.inputs(node)])
        for node in module.graph.nodes
        if (name := collectives.name(node)) not in (None, *collectives.WAITS)
    ]
