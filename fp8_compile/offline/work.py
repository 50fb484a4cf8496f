"""The arithmetic of a GEMM, attention or convolution launch, for the roofline model."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fp8_compile._torch.wrapper import named_arguments
from fp8_compile.roofline import Work
from fp8_compile.targets import TRITON


def triton_work(name: str, arguments: dict[str, Any]) -> Work | None:
    """For our GEMMs, and for Inductor's FlexAttention."""
    if name.startswith(("fp8_gemm", "fp8_grouped_gemm")):
        a, out = arguments["A"], arguments["OUT"]
        return Work(2 * a.numel() * out.shape[-1], a.element_size(), kernel=TRITON)
    if "arg_Q" in arguments:  # which blocks a mask skips is data, so all are priced
        return _attention_work(arguments["arg_Q"], arguments["arg_K"], "arg_DO" in arguments)
    return None


def _attention_work(
    query: torch.Tensor, key: torch.Tensor, is_backward: bool, is_causal: bool = False
) -> Work:
    # Two products forward and five backward, of which a causal mask skips half.
    products = (5 if is_backward else 2) / (2 if is_causal else 1)
    return Work(2 * products * query.numel() * key.shape[-2], query.element_size())


def library_work(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work | None:
    name, first = op.overloadpacket.__name__, args[0]
    if "attention" in name:
        query, key = args[1:3] if "backward" in name else args[:2]
        is_causal = named_arguments(op, args, kwargs).get("is_causal", False)
        return _attention_work(query, key, "backward" in name, is_causal)
    if name == "_scaled_mm":
        return Work(2 * first.numel() * args[1].shape[1], 1, _granularity(args[2]))
    if name.endswith("grouped_mm"):
        return Work(2 * first.numel() * result.shape[-1], first.element_size(), "row")
    if name == "mm":  # torch's formula knows no `out_dtype`
        return Work(2 * first.numel() * args[1].shape[1], first.element_size())
    count = flop_registry.get(op.overloadpacket)
    return count and Work(count(*args, out_val=result), first.element_size())


def _granularity(descales: torch.Tensor) -> str:
    if descales.element_size() == 1:
        return "mx"
    return "tensor" if descales.numel() == 1 else "row" if descales.shape[1] == 1 else "1x128"
