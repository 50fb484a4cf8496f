"""Counting the bytes that a process group is asked to send."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist


@dataclass
class Wire:
    """The size of this rank's input to each collective."""

    gathers: list[int] = field(default_factory=list)
    reductions: list[int] = field(default_factory=list)  # of maxima; gradients are summed


@contextmanager
def counting() -> Iterator[Wire]:
    """Sees torch.distributed's own calls, and the functional ones outside graphs."""
    wire = Wire()

    def spy(owner: Any, name: str, keyword: str, position: int, sizes: list[int]) -> Any:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            tensor = kwargs[keyword] if keyword in kwargs else args[position]
            operation = str((*args[1:2], kwargs.get("op"))).lower()
            if sizes is wire.gathers or "max" in operation:
                sizes.append(tensor.nbytes)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    single = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with (
        spy(dist, single, "input_tensor", 1, wire.gathers),
        spy(dist, "all_gather", "tensor", 1, wire.gathers),
        spy(dist, "all_reduce", "tensor", 0, wire.reductions),
        spy(torch.ops._c10d_functional, "all_reduce", "input", 0, wire.reductions),
    ):
        yield wire
