"""Tile programs: random ones against their own meaning in torch, and a few written by hand."""

import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from triton.runtime.interpreter import InterpretedFunction

import fp8_compile
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.kernels import steps
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.gemm import Factor, Gemm, Processors, gemm_kernel
from fp8_compile.kernels.indices import Index, Symbolic
from fp8_compile.kernels.program import Program, parse_programs
from fp8_compile.kernels.steps import Input, Step, Value
from fp8_compile.kernels.tile import Strided
from fp8_compile.kernels.windows import Launch, Tolerance
from fp8_compile.numerics.amaxes import GUESS, HISTORY, AmaxSource
from fp8_compile.numerics.layouts import Groups, Layout, amax_shape
from fp8_compile.verify import samples
from fp8_compile.verify.compare import mismatch
from tests.support import interpreter, oracle
from tests.support.backends import TENSORWISE

MX = Layout.parse("e4m3fn mx ceil N 1x32")
SCALINGS = [
    "e4m3fn tensor exact", "e5m2 tensor pow16", "e4m3fn row pow2", "e5m2 row exact",
    "e4m3fn 1x128 pow2", "e4m3fn 128x128 exact", "e4m3fn mx ceil", "e5m2 mx floor",
]  # fmt: skip
# Those that give the same bits in torch and in the interpreter, so that no tolerance is needed.
EXACT = {"add": 2, "sub": 2, "mul": 2, "maximum": 2, "gt": 2, "where": 3, "neg": 1, "relu": 1}


def described(inputs):
    return [Strided(x.shape, x.stride(), x.dtype) for x in inputs]


def run(kernels, inputs, outputs, config_index=0):
    results = [torch.zeros(each.shape, dtype=each.dtype) for each in outputs]
    for result, output in zip(results, outputs, strict=True):
        result if output.starts_at_zero else samples.poison(result)
    for kernel in kernels:
        function = getattr(PyCodeCache.load(kernel.source), kernel.name)
        config = kernel.configs[config_index % len(kernel.configs)]
        given = zip(kernel.pointers, [*inputs, *results], strict=True)
        only_read = [(x, x.clone()) for name, x in given if name not in kernel.writes]
        with interpreter.repaired(CHIPS["h100"]), np.errstate(all="ignore"):
            launch = InterpretedFunction(function.fn)[(kernel.grid(config),)]
            launch(*inputs, *results, **dict(config.blocks))
        assert all(x.float().allclose(old.float(), 0, 0, equal_nan=True) for x, old in only_read)
    return results


class RandomProgram:
    """A program of any kinds of step, with inputs for it."""

    def __init__(self, seed, layout=None):
        self.random, self.steps, self.inputs = random.Random(seed), [], []
        torch.manual_seed(seed)
        choice = self.random.choice
        self.rows, self.columns = choice([3, 66, 129]), choice([1, 40, 128, 161])
        self.groups = choice([None, None, Groups(3, 128, False), Groups(3, 128, True)])
        self.groups, self.layout = layout.groups if layout else self.groups, layout
        self.has_whole_rows = not self.groups and self.random.random() < 0.3
        if self.groups:
            ends = torch.randint(self.rows + 1, [3]).sort().values.int()
            self.add(
                steps.GroupTiles, self.groups, None if self.groups.is_even else self.given(ends)
            )
        values = [self.add(steps.Load, self.given(self.normal(self.rows, self.columns)))]
        values += [self.load() for _ in range(self.random.randint(1, 3))]
        for _ in range(self.random.randint(1, 5)):
            values.append(self.compute(values))
        value = self.add(steps.Pointwise, "add", (values[0], values[-1]))
        value = self.add(steps.Round, value, torch.bfloat16) if seed % 2 else value
        self.write(value, self.add(steps.Matrix, value, choice([torch.bfloat16, torch.float32])))

    def normal(self, *shape):
        dtype = self.random.choice([torch.bfloat16, torch.float16, torch.float32])
        return torch.randn(shape).to(dtype)

    def given(self, tensor):
        self.inputs.append(tensor)
        return Input(len(self.inputs) - 1)

    def add(self, kind, *operands, **named):
        self.steps.append(kind(f"s{len(self.steps)}", *operands, **named))
        return Value(self.steps[-1].name)

    def load(self):
        rows, columns = self.rows, self.columns
        match self.random.choice(["broadcast", "transposed", "lookup", "digits", "piece"]):
            case "broadcast":
                shape = self.random.choice([(1, 1), (rows, 1), (1, columns)])
                return self.add(steps.Load, self.given(self.normal(*shape)))
            case "transposed":
                return self.add(steps.Load, self.given(self.normal(columns, rows).T))
            case "lookup":
                table, at, guards = self.normal(9, columns), ["lookup", "column"], ()
            case "digits":
                table, guards = self.normal(rows, columns // 4 + 1, 9), ()
                at = ["row", "column // 4", "column % 4 * 2 + 1"]
            case "piece":
                table, at = self.normal(rows, 20), ["row", "column + -7"]
                guards = ((Index.parse(at[1]), 20),)
        lookup = self.given(torch.randint(-9, 9, [rows])) if "lookup" in at else None
        at = tuple(map(Index.parse, at))
        return self.add(steps.Gather, self.given(table), (), at, guards, lookup, 9)

    def compute(self, values):
        choice = self.random.choice
        match choice(["Pointwise"] * 3 + ["Round", "Constant", "Within"]):
            case "Round":
                return self.add(steps.Round, choice(values), torch.bfloat16)
            case "Constant":
                return self.add(steps.Constant, "0.3")
            case "Within":
                return self.add(steps.Within, Index.parse(choice(["row + -2", "column"])), 30)
        operator = choice(list(EXACT))
        rest = (choice([*values, 1.5]) for _ in range(EXACT[operator] - 1))
        return self.add(steps.Pointwise, operator, (values[-1], *rest))

    def write(self, value, matrix):
        choice, groups = self.random.choice, self.groups
        self.add(steps.Amax, matrix, choice([None, 0, 1]))
        self.add(steps.Store, value, torch.bfloat16)
        if self.has_whole_rows:
            self.add(steps.Store, self.add(steps.RowSum, value), torch.float32, (self.rows,), True)
        elif not groups:
            self.add(steps.ColumnSums, matrix)
            self.add(steps.Pick, value, self.add(steps.Within, Index.parse("column"), 1))
        scaling = choice([x for x in SCALINGS if not (self.has_whole_rows and "128x" in x)])
        if groups:  # whose rows are padded to whole blocks first, which these are not
            scaling = scaling.replace("128x128", "1x128")
        is_transposed = not self.has_whole_rows and choice([False, True])
        layout = Layout.parse(f"{scaling} {'NT'[is_transposed]} {16 if is_transposed else 1}x128")
        layout, amax = dataclasses.replace(layout, groups=groups), None
        layout = self.layout or layout
        if layout.takes_amax:
            amaxes = torch.rand(amax_shape(self.rows, self.columns, layout.amax_dim, groups)) * 8
            amax = self.guess(matrix, layout) if layout.has_one_scale else self.given(amaxes)
        self.add(steps.Quantize, matrix, layout, amax)
        if not self.has_whole_rows and self.random.random() < 0.4:
            self.write_four_bits(matrix, layout)

    def write_four_bits(self, matrix, like):
        choice, arrangement = self.random.choice, f"{'NT'[like.transposed]} {like.multiples[0]}x128"
        flags = choice(["", "stochastic", "stochastic hadamard" * like.transposed])
        blocks = "1x16" if flags or self.groups else choice(["1x16", "16x16"])
        layout = Layout.parse(f"e2m1 {blocks} e4m3 {arrangement} {flags} {self.groups or ''}")
        self.add(steps.Amax, matrix, None, 0 if layout.hadamard else None)
        amaxes = self.given(torch.rand(amax_shape(self.rows, self.columns, None, self.groups)) * 8)
        seeds = self.given(torch.randint(2**31, [4], dtype=torch.int32)) if flags else None
        self.add(steps.QuantizeNvfp4, matrix, layout, amaxes, seeds=seeds)

    def guess(self, matrix, layout):
        count = [self.groups.number] if self.groups else []
        if self.random.random() < 0.5:
            source, earlier = AmaxSource(GUESS), torch.zeros(3, 3, *count, dtype=torch.int32)
        else:
            delayed = fp8_compile.Delayed(margin=self.random.choice([0, 2]))
            source, earlier = AmaxSource(HISTORY, "input", delayed), torch.rand(count) * 8
        current = str(self.add(steps.Amax, matrix))
        return self.add(
            steps.GuessAmax, current, layout.canonical(), source, (self.given(earlier),)
        )


SEEDS = [*range(24), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(24, 200))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_programs_kernel_writes_what_its_steps_evaluate_to(seed):
    assert_writes_what_it_evaluates_to(RandomProgram(seed), seed)


@pytest.mark.parametrize(
    "seed", [0, 5, *(pytest.param(n, marks=pytest.mark.thorough) for n in (6, 9, 10, 11))]
)
@pytest.mark.parametrize(
    "arrangement",
    [
        "N 1x32 ragged", "N 4x32 ragged", "N 1x32 even",
        "T 16x128 ragged", "T 16x128 even", "T 16x32 stacked even",
    ],
)  # fmt: skip
def test_and_where_each_group_has_swizzled_scales_of_its_own(arrangement, seed):
    layout = Layout.parse(f"e4m3fn mx ceil {arrangement}:3x128 swizzled")
    assert_writes_what_it_evaluates_to(RandomProgram(seed, layout), seed)


def assert_writes_what_it_evaluates_to(made, seed):
    program, shape = Program(tuple(made.steps)), (made.rows, made.columns)
    assert parse_programs(str(program)) == [program]
    outputs, kernels = (
        program.outputs(shape),
        cast_kernels([program], described(made.inputs), int, 90),
    )
    results = run(kernels, made.inputs, outputs, config_index=seed)
    arguments = dict(zip(kernels[0].pointers, [*made.inputs, *results], strict=True))
    launch = Launch(program.steps, arguments, shape, {}, torch.device("cpu"), "_j0")
    pieces = list(program.written(launch))
    assert {x.name for x in pieces} >= {f"{x.name}_j0" for x in outputs if "guess" not in x.name}
    sums = [f"{step.name}_j0" for step in program.all(steps.Store) if step.by_row]
    pieces = [x._replace(tolerance=Tolerance(0.0)) if x.name in sums else x for x in pieces]
    assert mismatch(pieces) is None, program


def test_the_random_programs_have_every_kind_of_step():
    made = [Program(tuple(RandomProgram(seed).steps)) for seed in SEEDS if isinstance(seed, int)]
    made += [program.for_recasting() for program in made]
    assert {type(step) for program in made for step in program.steps} == set(Step.kinds.values())


def test_text_keeps_symbolic_sizes_and_odd_numbers():
    at = Index.parse("row // {s0 + 1} % 4 * {2*s0} + {-s0}"), Index(offset=3)
    gather = steps.Gather("x", Input(0), (Symbolic("s1"), 4), at)
    product = steps.Pointwise("v", "mul", (Value("x"), -1e-45))
    program = Program((gather, steps.Constant("c", str(math.nan)), product))
    [parsed] = parse_programs(str(program))
    assert parsed == program and parsed.inputs == {0} and parsed.steps[2].operands(Value) == ["x"]
    assert parsed.steps[0].operands(Symbolic) == ["s1", "s0 + 1", "2*s0", "-s0"]


def test_the_output_code_lists_the_program_and_the_functions_that_it_calls():
    layer, x = torch.nn.Linear(32, 16), torch.randn(8, 32)
    code = fp8_compile.explain(layer, x, options=TENSORWISE).forward_code
    assert "# amax_0_0 = Amax(matrix=m0)" in code
    assert "q0_0_scale = exact_scale(q0_0_amax, 448.0)" in code and "def exact_scale(amax" in code


@pytest.mark.parametrize("shape", [(70, 300), (128, 256)])
def test_a_layer_norm_of_gathered_rows(shape):
    rows, columns = shape
    inputs = torch.randn(9, columns) + 3, torch.randint(-9, 9, [rows]), torch.randn(1, columns)
    at = "(Index('lookup'), Index('column'))"
    [program] = parse_programs(f"""
x = Gather(input=X0, shape={shape}, at={at}, lookup=X1, lookup_size=9)
gain = Load(input=X2)
total = RowSum(value=x)
mean = Pointwise(operator='div', arguments=(total, {columns}))
centred = Pointwise(operator='sub', arguments=(x, mean))
square = Pointwise(operator='pow', arguments=(centred, 2))
squares = RowSum(value=square)
variance = Pointwise(operator='div', arguments=(squares, {columns}))
inverse = Pointwise(operator='rsqrt', arguments=(variance,))
normal = Pointwise(operator='mul', arguments=(centred, inverse))
scaled = Pointwise(operator='mul', arguments=(normal, gain))
m = Matrix(value=scaled, dtype=torch.float32)
values = Store(value=m, dtype=torch.float32)
amax = Amax(matrix=m, dim=1)
""")
    kernels = cast_kernels([program], described(inputs), int, 90)
    values, amax = run(kernels, inputs, program.outputs(shape))
    table, picked, gain = inputs
    wanted = torch.nn.functional.layer_norm(table[picked], [columns], gain[0], eps=0)
    torch.testing.assert_close(values, wanted)
    assert torch.equal(amax, values.abs().amax(1))


def test_an_epilogue_can_end_in_a_cast():
    a, b = (torch.randint(-4, 5, [rows, 64]).bfloat16() for rows in (70, 96))
    up = torch.randn(70, 96)
    [epilogue] = parse_programs(f"""
up = Load(input=X0)
gate = Pointwise(operator='relu', arguments=(product,))
gated = Pointwise(operator='mul', arguments=(gate, up))
m = Matrix(value=gated, dtype=torch.bfloat16)
amax = Amax(matrix=m)
q = Quantize(matrix=m, layout=Layout('{MX}'))
""")
    gemm = Gemm(Factor(a.shape, MX.unscaled()), Factor(b.shape, MX.unscaled()))
    kernel = gemm_kernel(gemm, epilogue, described([up]), Processors())
    amax, data, descales = run([kernel], [a, b, up], epilogue.outputs(up.shape))
    wanted = ((a.float() @ b.float().T).relu() * up).bfloat16()
    assert amax == wanted.abs().max()
    values = data.float() * (descales.float() - 127).exp2().view(70, 3).repeat_interleave(32, 1)
    assert 27 < oracle.sqnr(wanted, values) < 35
