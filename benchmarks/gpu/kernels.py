"""Time one of our kernels against a plain copy or the vendor's GEMM: `NAME`, one of `KERNELS`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import machine_code
from benchmarks.gpu import job
from benchmarks.gpu.job import DEVICE
from fp8_compile.compiler import operator_backend
from fp8_compile.hardware.calibrate import seconds
from fp8_compile.hardware.targets import BF16, TRITON, detect
from fp8_compile.ir import ops
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.granularities import GRANULARITIES
from fp8_compile.numerics.layouts import Groups, Layout, join_layouts
from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES

TOKENS, DEPTH, WIDTH = (size // job.SHRINK for size in (8192, 4096, 14336))
EXPERTS = 8


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    run = job.compiled(lambda *given: function(*given), operator_backend(detect(DEVICE)))
    return seconds(partial(run, *arguments), DEVICE)


def _matrices(count: int, *shape: int) -> list[Tensor]:
    with job.borrowing_the_gpu():
        return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for _ in range(count)]


def _layout(granularity: str) -> Layout:
    format = format_for("e4m3", detect(DEVICE).usual_flavor)
    return Layout(format, granularity, "ceil" if granularity == "mx" else "pow2")


def _against_a_copy(taken: float, x: Tensor, bytes_an_element: float) -> None:
    copy = torch.empty_like(x)
    copy_rate = 2 * x.nbytes / seconds(lambda: copy.copy_(x), DEVICE)
    rate = bytes_an_element * x.numel() / taken
    job.publish(us=1e6 * taken, against="a copy's bandwidth", share=rate / copy_rate)


def cast(granularity: str) -> None:
    """Both layouts from one read."""
    [x], layout = _matrices(1, WIDTH, WIDTH), _layout(granularity)
    amaxes = [torch.ones([WIDTH] if granularity == "row" else [], device=DEVICE)] * 2
    layouts = join_layouts([layout, replace(layout, transposed=True)])
    _against_a_copy(_seconds(ops.cast, x, amaxes * layout.takes_amax, layouts, None), x, 2 + 2)


def amax(*dims: int | None) -> None:
    [x] = _matrices(1, WIDTH, WIDTH)
    _against_a_copy(_seconds(lambda x: [ops.amax(x, dim, None, "") for dim in dims], x), x, 2)


def swiglu(function: Callable[..., Any], operands: int, copies: int) -> None:
    """The amax and the cast, each of which reads the operands."""
    matrices = _matrices(3, TOKENS, WIDTH)
    _against_a_copy(_seconds(function, *matrices), matrices[0], 2 * 2 * operands + copies)


def history() -> None:
    """Of eight layers. It moves next to nothing, so this is the cost of a call."""
    histories = [torch.zeros(len(ROLES), MAX_HISTORY, device=DEVICE) for _ in range(8)]
    pendings = [torch.ones(len(ROLES), device=DEVICE) for _ in histories]
    flag = torch.ones([], dtype=torch.bool, device=DEVICE)

    def both(histories: list[Tensor], pendings: list[Tensor], flag: Tensor) -> list[Tensor]:
        advanced = [
            ops.advance(*pair, flag, MAX_HISTORY) for pair in zip(histories, pendings, strict=True)
        ]
        for old, pending, new in zip(histories, pendings, advanced, strict=True):
            old.copy_(new[0]), pending.copy_(new[1])
        return [past for _, _, past in advanced]

    job.publish(us=1e6 * _seconds(both, histories, pendings, flag))


def _operand(rows: int, granularity: str) -> tuple[Tensor, list[Tensor]]:
    layout, [x] = _layout(granularity), _matrices(1, rows, DEPTH)
    _, (shape, dtype) = layout.results(rows, DEPTH)
    descales = torch.full(shape, 127 if layout.scheme.is_e8m0 else 1, dtype=dtype, device=DEVICE)
    return x.to(layout.format.dtype), [descales]


def gemm(granularities: tuple[str, str], kernel: str, is_fast: bool = False) -> None:
    """Against the vendor's fastest FP8 GEMM, that with tensor scales, accumulating alike."""
    (a, a_descales), (b, b_descales) = map(_operand, (TOKENS, WIDTH), granularities)
    layouts, one = join_layouts(list(map(_layout, granularities))), torch.ones([], device=DEVICE)
    how = layouts, None, torch.bfloat16, is_fast, kernel
    taken = _seconds(ops.matmul, a, b, a_descales, b_descales, None, *how)
    theirs = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
    vendor = seconds(lambda: theirs(a, b.t(), one, one), DEVICE)
    job.publish(us=1e6 * taken, against="the vendor's FP8 GEMM", share=vendor / taken)


def grouped_gemm(granularities: tuple[str, str]) -> None:
    """Against torch's grouped GEMM in bfloat16, which FP8 experts must beat."""
    (a, a_descales), (b, b_descales) = map(_operand, (TOKENS, EXPERTS * WIDTH), granularities)
    ends = (torch.arange(1, EXPERTS + 1, dtype=torch.int32) * (TOKENS // EXPERTS)).to(DEVICE)
    groups = [Groups(EXPERTS, 128, is_even) for is_even in (False, True)]
    layouts = [
        replace(_layout(x), groups=own) for x, own in zip(granularities, groups, strict=True)
    ]
    how = join_layouts(layouts), None, torch.bfloat16, False, TRITON
    taken = _seconds(ops.matmul, a, b, a_descales, b_descales, ends, *how)
    x, stack = a.bfloat16(), b.bfloat16().view(EXPERTS, WIDTH, DEPTH).mT
    vendor = seconds(lambda: torch._grouped_mm(x, stack, ends), DEVICE)
    job.publish(us=1e6 * taken, against="torch's bfloat16 grouped GEMM", share=vendor / taken)


KERNELS: dict[str, Callable[[], None]] = {
    "SwiGLU forward, amax and cast": partial(swiglu, machine_code.forward, 2, 2),
    "SwiGLU backward, amax and cast": partial(swiglu, machine_code.backward, 3, 4),
    **{f"cast, {granularity} scales": partial(cast, granularity) for granularity in GRANULARITIES},
    "amax of the tensor": partial(amax, None),
    "amax of rows and columns": partial(amax, 0, 1),
    "GEMM, tensor scales, fast": partial(gemm, ("tensor", "tensor"), TRITON, True),
    "GEMM, tensor scales": partial(gemm, ("tensor", "tensor"), TRITON),
    "GEMM, row scales": partial(gemm, ("row", "row"), TRITON),
    "GEMM, 128-block scales": partial(gemm, ("1x128", "128x128"), TRITON),
    "GEMM, MX scales in bfloat16": partial(gemm, ("mx", "mx"), BF16),
    "grouped GEMM, row scales": partial(grouped_gemm, ("row", "row")),
    "grouped GEMM, 128-block scales": partial(grouped_gemm, ("1x128", "128x128")),
    "advancing the history": history,
}

if __name__ == "__main__":
    KERNELS[sys.argv[1]]()
