"""Tile programs written by hand, in the cast kernel and as a GEMM's epilogue."""

import math

import numpy as np
import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from triton.runtime.interpreter import InterpretedFunction

import fp8_compile
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.gemm import Factor, Gemm, Processors, gemm_kernel
from fp8_compile.kernels.program import (
    PRODUCT,
    Amax,
    Constant,
    Load,
    Matrix,
    Pointwise,
    Program,
    Quantize,
    RowSum,
    Store,
    parse_programs,
)
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics.layouts import Layout
from tests.support import interpreter, oracle
from tests.support.backends import TENSORWISE

MX = Layout.parse("e4m3fn mx ceil N 1x32")


def described(inputs):
    return [Strided(x.shape, x.stride(), x.dtype) for x in inputs]


def run(kernel, inputs, outputs):
    results = [torch.zeros(each.shape, dtype=each.dtype) for each in outputs]
    function, config = getattr(PyCodeCache.load(kernel.source), kernel.name), kernel.configs[0]
    with interpreter.repaired(CHIPS["h100"]), np.errstate(all="ignore"):
        launch = InterpretedFunction(function.fn)[(kernel.grid(config),)]
        launch(*inputs, *results, **dict(config.blocks))
    return results


def run_cast(steps, *inputs):
    [program] = parse_programs(str(Program(steps)))
    [kernel] = cast_kernels([program], described(inputs), int, 90)
    return run(kernel, inputs, program.outputs([x.shape for x in inputs]))


def test_text_gives_the_same_program_back():
    program = Program(
        (
            Load("x", 0, at=("lookup", "column"), lookup=0),
            Constant("c", str(math.nan)),
            Pointwise("v", "mul", ("x", -1e-45)),
            Quantize("q", "v", MX, amax=0, writes_scale=True),
        )
    )
    assert parse_programs(str(program)) == [program]


def test_the_output_code_lists_the_program():
    code = fp8_compile.explain(
        torch.nn.Linear(32, 16), torch.randn(8, 32), options=TENSORWISE
    ).forward_code
    assert "# amax_0_0 = Amax(matrix='m0')" in code
    assert "# q0_0 = Quantize(matrix='m0', layout='e4m3fn tensor exact N 1x1', amax=" in code


@pytest.mark.parametrize("shape", [(70, 300), (128, 256)])
def test_a_layer_norm_of_gathered_rows(shape):
    rows, columns = shape
    table, picked, gain = (
        torch.randn(9, columns) + 3,
        torch.randint(-9, 9, [rows]),
        torch.randn(1, columns),
    )
    steps = (
        Load("x", 0, at=("lookup", "column"), shape=shape, lookup=1, lookup_size=9),
        Load("gain", 2),
        RowSum("total", "x"),
        Pointwise("mean", "div", ("total", columns)),
        Pointwise("centred", "sub", ("x", "mean")),
        Pointwise("square", "pow", ("centred", 2)),
        RowSum("squares", "square"),
        Pointwise("variance", "div", ("squares", columns)),
        Pointwise("inverse", "rsqrt", ("variance",)),
        Pointwise("normal", "mul", ("centred", "inverse")),
        Pointwise("scaled", "mul", ("normal", "gain")),
        Matrix("m", "scaled", "float32"),
        Store("values", "m", "float32"),
        Amax("amax", "m", 1),
    )
    values, amax = run_cast(steps, table, picked, gain)
    wanted = torch.nn.functional.layer_norm(table[picked], [columns], gain[0], eps=0)
    torch.testing.assert_close(values, wanted)
    assert torch.equal(amax, values.abs().amax(1))


def test_an_epilogue_can_end_in_a_cast():
    a, b = (torch.randint(-4, 5, [rows, 64]).bfloat16() for rows in (70, 96))
    up = torch.randn(70, 96)
    epilogue = Program(
        (
            Load("up", 0),
            Pointwise("gate", "relu", (PRODUCT,)),
            Pointwise("gated", "mul", ("gate", "up")),
            Matrix("m", "gated", "bfloat16"),
            Amax("amax", "m"),
            Quantize("q", "m", MX),
        )
    )
    kernel = gemm_kernel(
        Gemm(Factor(a.shape), Factor(b.shape)), epilogue, described([up]), Processors()
    )
    amax, data, descales = run(kernel, [a, b, up], epilogue.outputs([up.shape]))
    wanted = ((a.float() @ b.float().T).relu() * up).bfloat16()
    assert amax == wanted.abs().max()
    values = data.float() * (descales.float() - 127).exp2().view(70, 3).repeat_interleave(32, 1)
    assert 27 < oracle.sqnr(wanted, values) < 35
