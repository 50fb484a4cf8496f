"""The arithmetic of a GEMM, attention or convolution launch, for the roofline model."""

import math
import re
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fp8_compile._torch.wrapper import named_arguments
from fp8_compile.hardware.roofline import Work
from fp8_compile.hardware.targets import TRITON

_DESCALES = ("a_descales", "b_descales")


def is_flex_attention(arguments: dict[str, Any]) -> bool:
    return "arg_KV_NUM_BLKS" in arguments


def triton_work(name: str, source: str, arguments: dict[str, Any]) -> Work | None:
    """The arithmetic of one of our GEMMs or of FlexAttention; None for any other kernel."""
    if name.startswith(("fp8_gemm", "fp8_grouped_gemm")):
        a, columns = (
            arguments["A"],
            arguments["OUT"].shape[-1] if "ends" in arguments else len(arguments["B"]),
        )
        is_grouped = "ends" in arguments
        scales = sum(x.numel() for name, x in arguments.items() if name in _DESCALES)
        has_blocks = "for turn in range(" in source  # its main loop then counts them
        granularity = "1x128" if has_blocks else "row" if scales > 2 else "tensor"
        depth = 0 if is_grouped else a.shape[-1]
        operations = 2 * a.numel() * columns
        return Work(operations, a.element_size(), granularity, TRITON, depth, is_grouped)
    if not (is_flex_attention(arguments) and "arg_LSE" in arguments):  # decoding is bound by bytes
        return None
    # From the source: where Q, K and V are views of one tensor, that is the only argument.
    sizes = dict(re.findall(r"^ +(\w+)(?: : tl.constexpr)? = (\d+)$", source, re.MULTILINE))
    volume = math.prod(int(sizes[n]) for n in ("ZQ", "HQ", "Q_LEN", "KV_LEN", "QK_HEAD_DIM"))
    itemsize = next(iter(arguments.values())).element_size()
    # Which blocks a mask skips is data, so all are priced.
    return _attention_work(volume, itemsize, is_backward="arg_DO" in arguments)


def _attention_work(volume: float, itemsize: int, is_backward: bool) -> Work:
    """Two products forward and five backward, each of `volume` multiplications."""
    return Work(2 * (5 if is_backward else 2) * volume, itemsize)


def library_work(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work | None:
    name, first = op.overloadpacket.__name__, args[0]
    if "attention" in name:
        query, key = args[1:3] if "backward" in name else args[:2]
        is_causal = named_arguments(op, args, kwargs).get("is_causal", False)
        volume = query.numel() * key.shape[-2] / (2 if is_causal else 1)
        return _attention_work(volume, query.element_size(), "backward" in name)
    if name.endswith("grouped_mm_v2") and first.dtype == torch.float4_e2m1fn_x2:
        return Work(4 * first.numel() * result.shape[-1], 1, "1x16", is_grouped=True)
    if name.endswith(("grouped_mm", "grouped_mm_v2")):
        operations = 2 * first.numel() * result.shape[-1]
        return Work(operations, first.element_size(), "row", is_grouped=True)
    if name == "_scaled_mm_v2":  # NVFP4, with two elements in a byte
        return Work(4 * first.numel() * result.shape[1], 1, "1x16", depth=2 * first.shape[1])
    if name in ("mm", "addmm", "_scaled_mm"):  # torch's formula knows no `out_dtype`
        a = args[name == "addmm"]
        granularity = _granularity(args[2], args[3]) if name == "_scaled_mm" else "tensor"
        return Work(
            2 * a.numel() * result.shape[1], a.element_size(), granularity, depth=a.shape[1]
        )
    count = flop_registry.get(op.overloadpacket) if op.namespace == "aten" else None
    return count and Work(count(*args, out_val=result), first.element_size())


def _granularity(a_descales: torch.Tensor, b_descales: torch.Tensor) -> str:
    """Of `torch._scaled_mm`'s scales. One row has one scale, so the other operand must tell."""
    if a_descales.element_size() == 1:
        return "mx"
    if a_descales.numel() == b_descales.numel() == 1:
        return "tensor"
    return "row" if a_descales.shape[1] == 1 else "1x128"
