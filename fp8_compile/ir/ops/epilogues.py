"""The operator that stands for a GEMM which runs a tile program on its product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.products import Matmul, bias_input, matmul, our_gemm, processors
from fp8_compile.ir.ops.programs import allocate, as_inputs, launch
from fp8_compile.ir.ops.registry import define
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.gemm import fused_epilogue, gemm_kernel
from fp8_compile.kernels.program import parse_programs
from fp8_compile.kernels.steps import GuessAmax
from fp8_compile.kernels.tile import Strided


def _like(*arguments: Any) -> list[Tensor]:
    *call, inputs, zeros, first_zero, program, keeps_product = arguments
    product = matmul(*call)
    results = launch([product if x is None else x for x in inputs], zeros, first_zero, program)
    return [*results, *[product] * keeps_product]


def _lower(*arguments: Any) -> Sequence[Buffer]:
    *of_the_gemm, given, zeros, first_zero, text, keeps = arguments
    call, [program] = Matmul(*of_the_gemm), parse_programs(text)
    (gemm, operands), out_dtype = our_gemm(call), call.out_dtype
    products = {index for index, x in enumerate(given) if x is None}
    inputs, others = as_inputs({i: x for i, x in enumerate(given) if x is not None})
    product = Strided(gemm.shape, [gemm.shape[1], 1], out_dtype)
    described = [others.get(index, product) for index in range(len(given))]
    results = allocate(text, described, zeros, first_zero)
    kept = {"OUT_j0": lowering.empty(zeros, out_dtype, gemm.shape)} if keeps else {}
    biases, row = bias_input(call.bias, len(given))
    epilogue = fused_epilogue(program, products, out_dtype, len(given) if biases else None, keeps)
    kernel = gemm_kernel(gemm, epilogue, described + row, processors(zeros), "_j0")
    launches = [(kernel, operands | inputs | biases | kept | results)]
    if program.all(GuessAmax):  # after a wrong one, the cast is repeated from the stored product
        _, check = cast_kernels(
            [program], described, lowering.simplify, lowering.architecture(zeros)
        )
        launches.append((check, inputs | {f"X{i}": kept["OUT_j0"] for i in products} | results))
    add_kernels(launches, "product", programs=str(epilogue), layouts=call.layouts, suffix="_j0")
    return [*results.values(), *kept.values()]


@define(_like, lower=_lower)
def launch_in_gemm(
    a: Tensor,
    b: Tensor,
    a_descales: list[Tensor],
    b_descales: list[Tensor],
    ends: Tensor | None,
    layouts: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    kernel: str,
    inputs: list[Tensor | None],
    zeros: Tensor,
    first_zero: int,
    program: str,
    keeps_product: bool,
) -> list[Tensor]:
    """`matmul`, and a `launch` that takes the product where `inputs` has None.

    It gives that launch's results, and then the product if it keeps it.
    """
    raise NotImplementedError("This exists only as a kernel; its twins are the operators it fused.")
