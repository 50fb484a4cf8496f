"""What each timed job needs. Jobs compile side by side, and take turns on the GPU."""

import atexit
import contextlib
import fcntl
import functools
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from tests.support import stand_in

DEVICE = torch.device("cuda")
SHRINK = 8 if stand_in.IS_ACTIVE else 1  # a rehearsal divides every size by this


@functools.cache
def _lock() -> IO[str]:
    return open(__file__)  # so that runs started side by side take turns too


def _wait_for_the_gpu() -> None:
    torch.cuda.synchronize()  # makes the context, which is slow and needs no turn
    fcntl.flock(_lock(), fcntl.LOCK_EX)


@functools.cache
def keep_the_gpu() -> None:
    """Wait until no other job uses the GPU, and keep it until this process ends."""
    _wait_for_the_gpu()
    atexit.register(fcntl.flock, _lock(), fcntl.LOCK_UN)  # Python takes seconds more to exit


@contextlib.contextmanager
def borrowing_the_gpu() -> Iterator[None]:
    """For making a job's inputs, which would disturb another job's timing."""
    if stand_in.IS_ACTIVE:
        from tests.support.stand_in.process import replace_cudnn

        replace_cudnn()
    _wait_for_the_gpu()
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    fcntl.flock(_lock(), fcntl.LOCK_UN)


def compiled(model: Any, backend: Callable[..., Any], **options: Any) -> Any:
    """`torch.compile`, which compiles both directions first and only then waits for the GPU.

    So autotuning, which happens at a kernel's first launch, has the GPU to itself too.
    """
    torch._functorch.config.force_non_lazy_backward_lowering = True

    def compile_graph(module: torch.fx.GraphModule, examples: Any) -> Callable[..., Any]:
        run = backend(module, examples, **options)

        def in_turn(*arguments: Any) -> Any:
            keep_the_gpu()
            return run(*arguments)

        return in_turn

    return torch.compile(model, backend=compile_graph, dynamic=False)


def publish(**figures: Any) -> None:
    """Add to this job's row. What is published survives a later crash or the deadline."""
    print(json.dumps(figures), flush=True)
