"""The operator that stands for a GEMM which runs a tile program on its product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.products import bias_input, factors, processors
from fp8_compile.ir.ops.programs import allocate, as_inputs, launch
from fp8_compile.ir.ops.registry import define
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.gemm import Gemm, fused_epilogue, gemm_kernel
from fp8_compile.kernels.program import GuessScale, parse_programs
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics.formats import dtype_name


def _like(a: Tensor, b: Tensor, *rest: Any) -> list[Tensor]:
    out_dtype, _, inputs, zeros, first_zero, program, keeps_product = rest[4:]
    product = a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)
    results = launch([product if x is None else x for x in inputs], zeros, first_zero, program)
    return [*results, *[product] * keeps_product]


def _lower(*arguments: Any) -> Sequence[Buffer]:
    layouts, bias, out_dtype, fast_accum, given, zeros, first_zero, text, keeps = arguments[4:]
    operands, (left, right) = factors(arguments[:2], arguments[2:4], layouts)
    gemm, [program] = Gemm(left, right, fast_accum), parse_programs(text)
    products = {index for index, x in enumerate(given) if x is None}
    inputs, others = as_inputs({i: x for i, x in enumerate(given) if x is not None})
    product = Strided(gemm.shape, [gemm.shape[1], 1], out_dtype)
    described = [others.get(index, product) for index in range(len(given))]
    results = allocate(text, described, zeros, first_zero)
    kept = {"OUT_j0": lowering.empty(zeros, out_dtype, gemm.shape)} if keeps else {}
    biases, row = bias_input(bias, len(given))
    epilogue = fused_epilogue(
        program, products, dtype_name(out_dtype), len(given) if biases else None, keeps
    )
    kernel = gemm_kernel(gemm, epilogue, described + row, processors(zeros), "_j0")
    launches = [(kernel, operands | inputs | biases | kept | results)]
    if program.all(GuessScale):  # after a wrong one, the cast is repeated from the stored product
        _, check = cast_kernels(
            [program], described, lowering.simplify, lowering.architecture(zeros)
        )
        launches.append((check, inputs | {f"X{i}": kept["OUT_j0"] for i in products} | results))
    add_kernels(launches, "product", programs=str(epilogue), layouts=layouts, suffix="_j0")
    return [*results.values(), *kept.values()]


@define(_like, lower=_lower)
def launch_in_gemm(
    a: Tensor,
    b: Tensor,
    a_descales: Tensor,
    b_descales: Tensor,
    layouts: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    inputs: list[Tensor | None],
    zeros: Tensor,
    first_zero: int,
    program: str,
    keeps_product: bool,
) -> list[Tensor]:
    """`scaled_mm`, and a `launch` that takes the product where `inputs` has None.

    It gives that launch's results, and then the product if it keeps it.
    """
    raise NotImplementedError("This exists only as a kernel; its twins are the operators it fused.")
