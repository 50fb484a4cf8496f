"""The arithmetic of a GEMM, attention or convolution launch, for the roofline model."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fp8_compile._torch.wrapper import named_arguments
from fp8_compile.roofline import Work
from fp8_compile.targets import TRITON


def triton_work(name: str, arguments: dict[str, Any]) -> Work | None:
    if not name.startswith(("fp8_gemm", "fp8_grouped_gemm")):
        return None
    return Work(2 * arguments["A"].numel() * arguments["OUT"].shape[-1], 1, kernel=TRITON)


def library_work(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work | None:
    name, first = op.overloadpacket.__name__, args[0]
    if "attention" in name:
        query, key = args[1:3] if "backward" in name else args[:2]
        given = named_arguments(op, args, kwargs)
        # Two products forward and five backward, of which a causal mask skips half.
        products = (5 if "backward" in name else 2) / (2 if given.get("is_causal") else 1)
        return Work(2 * products * query.numel() * key.shape[-2], query.element_size())
    if name == "_scaled_mm":
        return Work(2 * first.numel() * args[1].shape[1], 1, _granularity(args[2]))
    if name.endswith("grouped_mm"):
        return Work(2 * first.numel() * result.shape[-1], first.element_size(), "row")
    count = flop_registry.get(op.overloadpacket)
    return count and Work(count(*args, out_val=result), first.element_size())


def _granularity(descales: torch.Tensor) -> str:
    if descales.element_size() == 1:
        return "mx"
    return "tensor" if descales.numel() == 1 else "row" if descales.shape[1] == 1 else "1x128"
