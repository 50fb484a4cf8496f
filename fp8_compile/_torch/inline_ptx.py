"""Inline PTX in the kernels that Inductor writes."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from fp8_compile._torch.lowering import Buffer


def low_bytes(x: Buffer, ptx: str) -> Buffer:
    """For each element of `x` as $1, the low byte of $0. It fuses as a pointwise operator does."""
    load = x.make_loader()

    def apply(index: Any) -> Any:
        # Inductor flattens the loops of a transpose that has only one load, and then cannot share
        # the loop that computes `x`. In the kernel, the two loads are one.
        load(index)
        word = ops.inline_asm_elementwise(
            load(index), asm=ptx, constraints="=r,r", dtype=torch.int32
        )
        return ops.to_dtype(word, torch.uint8)

    return ir.Pointwise.create(
        device=x.get_device(), dtype=torch.uint8, inner_fn=apply, ranges=list(x.get_size())
    )
