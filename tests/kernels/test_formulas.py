"""Every operator that the cast kernel computes itself, against ATen, in the interpreter."""

import math
import random
import re

import pytest
import torch
from torch import nn

from fp8_compile._torch import absent_gpu, output_code
from fp8_compile._torch.sandbox import boxed
from fp8_compile.compiler import Compiler, operator_backend
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.kernels import formulas
from tests.support import ahead_of_time, interpreter, oracle
from tests.support.backends import Interpreted
from tests.support.poison import poisoned
from tests.support.turns import thorough

DTYPES = [pytest.param(torch.bfloat16, marks=pytest.mark.core), torch.float16, torch.float32]
# Few of these are exact in 16 bits, and some are beyond float16.
NUMBERS = [-9999.0, 0.1, 0.3, 1 / 3, 6.1, 257, 2049, 65505, 1e10, 1e-9, 0, 1, -1, math.inf]
SPECIAL = [0.0, -0.0, math.nan, math.inf, -math.inf]
UNARY = [
    "abs",
    "neg",
    "reciprocal",
    "exp",
    "log",
    "erf",
    "tanh",
    "sigmoid",
    "rsqrt",
    "sqrt",
    "relu",
]
COMPARISONS = ["gt", "ge", "lt", "le", "eq", "ne"]
ARITHMETIC = ["add", "sub", "mul", "div"]
OPS = vars(torch)


def operands(dtype, generator):
    """Two columns of numbers and their neighbours, equal in half of the rows."""
    exact = torch.tensor(NUMBERS).to(dtype)
    nearby = [torch.nextafter(exact, torch.full_like(exact, end)) for end in (-math.inf, math.inf)]
    usual = torch.tensor([generator.gauss(0, 3) for _ in range(17)] + SPECIAL).to(dtype)
    x = torch.cat([exact, *nearby, usual])
    shuffled = x[generator.sample(range(len(x)), len(x))]
    return [torch.cat(pair)[:, None].repeat(1, 2) for pair in ((x, x), (x, shuffled))]


def fused(functions, *inputs):
    """The value of each function as the cast kernel sees it, from the amax and the FP8 sign."""

    def observe(*inputs):
        found = []
        for function in functions:
            value = function(*inputs)
            amax = ops.amax(value, 1, None, "")
            found.append((amax, ops.cast(value, [amax], "e4m3fn row pow2 N 1x1", None)[0]))
        return found

    def generate(module, examples, **options):
        code, _ = absent_gpu.generate(module, examples, CHIPS["h100"], **options)
        for name, source in ahead_of_time.kernels(code):
            assert name.startswith("fp8_") or "tl.load" not in source, f"not fused: {name}"

        def launcher(name, source):
            return interpreter.launcher(name, source, CHIPS["h100"], 0)

        return boxed(output_code.load(poisoned(code), "cpu", launcher))

    compiler = Compiler({"pattern_matcher": False}, generate)
    backend = operator_backend(TARGETS["h100"], compiler)
    results = torch.compile(observe, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return [(amax, data[:, 0].float()) for amax, data in results]


def assert_as_aten(cases, inputs, roundings=0):
    """`cases` has a function for each name, or a function and its reference."""
    pairs = [case if isinstance(case, tuple) else (case, case) for case in cases.values()]
    results = fused([function for function, _ in pairs], *inputs)
    for name, (_, reference), (size, data) in zip(cases, pairs, results, strict=True):
        wanted = reference(*inputs)[:, 0]
        limits = torch.finfo(wanted.dtype)
        torch.testing.assert_close(
            size, wanted.abs().float(), equal_nan=True, msg=f"{name}: {{}}".format,
            rtol=roundings * limits.eps, atol=limits.tiny if roundings else 0,
        )  # fmt: skip
        shows_sign = wanted.isfinite() & (wanted.float().abs() > 1e-12)
        assert torch.equal(data.sign()[shows_sign], wanted.float().sign()[shows_sign]), name


def chosen_by(condition):
    return lambda x, y, *rest: torch.where(condition(x, y, *rest), torch.full_like(x, 0.1), y)


def test_no_operator_is_left_out_here():
    text = open(__file__).read()  # noqa: SIM115
    assert [name for name in formulas.OPERATORS if not re.search(rf'[".]{name}["(]', text)] == []


@pytest.mark.parametrize("dtype", [DTYPES[0], *map(thorough, DTYPES[1:])])
def test_comparisons_and_selections_are_exact(dtype):
    generator, cases = random.Random(str(dtype)), {}
    in_range = [n for n in NUMBERS if n <= torch.finfo(dtype).max]
    for name in COMPARISONS:
        op = getattr(torch, name)
        cases[f"{name} of tensors"] = chosen_by(lambda x, y, wide, op=op: op(x, y))
        cases[f"{name} to a float32 scalar"] = chosen_by(lambda x, y, wide, op=op: op(x, wide))
        for n in (-9999.0, *generator.sample(NUMBERS, 2)):
            cases[f"{name} {n}"] = chosen_by(lambda x, y, wide, op=op, n=n: op(x, n))
    for n in generator.sample(in_range, 2):
        cases[f"at least {n}"] = chosen_by(lambda x, y, wide, n=n: x.clamp_min(n) == n)
        cases[f"at most {n}"] = lambda x, y, wide, n=n: x.clamp_max(n)
        cases[f"constant {n}"] = lambda x, y, wide, n=n: x - torch.full_like(x, n)
    cases |= {
        "maximum": lambda x, y, wide: torch.maximum(x, y),
        "minimum": lambda x, y, wide: torch.minimum(x, y),
        "less a float32 scalar": lambda x, y, wide: x - wide,
        "logic": chosen_by(lambda x, y, wide: torch.logical_and(x, torch.logical_not(y > 0.1))),
        "a mask as a factor": lambda x, y, wide: (x > 0.3) * y,
        "the sign of zero": chosen_by(lambda x, y, wide: (-x).reciprocal() > 0),
    }
    assert_as_aten(cases, [*operands(dtype, generator), torch.tensor(-9999.0)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_is_within_a_rounding(dtype):
    generator = random.Random(str(dtype))
    cases = {
        name: (
            lambda x, y, op=OPS[name]: op(x),
            # A CPU's vectorised erf is coarse near zero.
            lambda x, y, op=OPS[name]: op(x.double()).to(x.dtype),
        )
        for name in UNARY
    }
    cases |= {name: lambda x, y, op=OPS[name]: op(x, y) for name in ARITHMETIC}
    cases |= {f"power {n}": lambda x, y, n=n: x.abs().pow(n) for n in (0.5, 1, 2, 3)}
    for name in ARITHMETIC:
        for n in (-9999.0, *generator.sample(NUMBERS, 2)):
            # On a GPU ATen keeps the number in float32. On a CPU its add and sub round it first.
            cases[f"{name} {n}"] = (
                lambda x, y, op=OPS[name], n=n: op(x, n),
                lambda x, y, op=OPS[name], n=n: op(x.float(), n).to(x.dtype),
            )
    assert_as_aten(cases, operands(dtype, generator), roundings=2 if dtype == torch.float32 else 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_is_compared_is_rounded_at_each_step(dtype):
    generator = random.Random(str(dtype))
    steps = [
        lambda h, y: h * 0.3, lambda h, y: h + y, lambda h, y: h * y, lambda h, y: y - h,
        lambda h, y: h.clamp_max(6.1), lambda h, y: h.bfloat16().to(h.dtype),
        lambda h, y: h.half().to(h.dtype),
    ]  # fmt: skip

    def chain(chosen, op):
        def condition(x, y):
            h = x
            for step in chosen:
                h = step(h, y)
            return op(h, y)

        return chosen_by(condition)

    cases = {
        f"chain {n}": chain(generator.sample(steps, 3), getattr(torch, COMPARISONS[n % 6]))
        for n in range(16)
    }
    assert_as_aten(cases, operands(dtype, generator))


@torch.no_grad()
def test_a_marker_for_missing_values_in_front_of_a_linear():
    layer, x = nn.Linear(32, 32, bias=False).bfloat16(), torch.randn(16, 32).bfloat16()
    x[:, ::4] = -9999.0
    model = Interpreted(lambda x: layer(torch.where(x == -9999.0, 0.0, x)))
    output, exact = model(x), torch.where(x == -9999.0, 0.0, x)
    oracle.assert_matches(output, oracle.linear(exact, layer.weight, output)[0])
    assert "==" in model.codes[0].split("def fp8_cast", 1)[1]
