"""Each Triton template on its own: every launch config, interpreted and compiled for every chip."""

import dataclasses
import functools
import re

import pytest
import torch
from torch import nn

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile._torch import absent_gpu, output_code
from fp8_compile._torch.sandbox import run_eagerly
from fp8_compile.compiler import Compiler, operator_backend
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import Layout, join_layouts
from tests.support import ahead_of_time, interpreter
from tests.support.ahead_of_time import our_kernels
from tests.support.backends import TENSORWISE, Interpreted, step
from tests.support.poison import poisoned
from tests.support.producers import (
    Around,
    cross_entropy,
    halves,
    layer_norms,
    rms_norms,
    rotary_keys,
)
from tests.support.turns import in_turns, thorough

ARCHITECTURES = ["l40s", "h100", "b200", "mi300x", "mi350x"]
SCALINGS = [
    ("tensor", "exact", (16, 16)),
    ("row", "pow2", (1, 16)),
    ("1x128", "pow2", (4, 128)),
    ("1x128", "exact", (1, 128)),
    ("128x128", "pow2", (16, 512)),
    ("mx", "ceil", (128, 128)),
    ("mx", "floor", (1, 32)),
]


def generated_cast(x, layouts, target):
    """Amaxes, casts and descales by their plain-torch twins, and under each launch config."""
    given = torch.tensor(606.1)

    def cast(x, given):
        rows = [ops.amax(x, own.amax_dim, None, "") for own in layouts if own.granularity == "row"]
        amaxes = rows or [given for own in layouts if own.takes_amax]
        results = ops.cast(x, amaxes, join_layouts(layouts), None)
        return *results, *rows, ops.amax(x, None, None, ""), given + 1

    codes = []

    def generate(module, examples, **options):
        codes.append(absent_gpu.generate(module, examples, CHIPS[target], **options)[0])
        return run_eagerly(module, examples)

    compiler = Compiler({"pattern_matcher": False}, generate)
    torch.compile(cast, backend=operator_backend(TARGETS[target], compiler))(x, given)
    counts = [
        len(interpreter.load_kernel(*kernel, CHIPS[target]).configs)
        for kernel in our_kernels(codes[0]).values()
    ]
    results = []
    for index in range(max(counts)):
        launcher = functools.partial(interpreter.launcher, chip=CHIPS[target], config_index=index)
        results.append(output_code.load(poisoned(codes[0]), "cpu", launcher)([x, given]))
    return cast(x, given), results


def both_orientations(format, granularity, rounding, multiples):
    layout = Layout(FORMATS[format], granularity, rounding, False, multiples, rounding == "ceil")
    return [layout, dataclasses.replace(layout, transposed=True)]


def assert_same_bits(expected, results):
    for result in results:
        for got, wanted in zip(result, expected, strict=True):
            assert got.dtype == wanted.dtype and got.stride() == wanted.stride()
            assert torch.equal(got.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


@pytest.mark.parametrize(
    ("format", "target", "scaling"),
    [
        *(pytest.param("e4m3fn", "l40s", x, marks=pytest.mark.core) for x in SCALINGS),
        *(
            (*chip, x) if x[0] in ("tensor", "128x128") or x[1] == "ceil" else thorough(*chip, x)
            for chip in (("e5m2", "l40s"), ("e4m3fnuz", "mi300x"), ("e5m2fnuz", "mi300x"))
            for x in SCALINGS
        ),
    ],
    ids=str,
)
def test_the_cast_kernel_over_every_finite_bfloat16_value(format, target, scaling):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).nan_to_num(0, 0, 0)
    layouts = both_orientations(format, *scaling)
    assert_same_bits(*generated_cast(x.reshape(256, 256), layouts, target))


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
@pytest.mark.parametrize("view", ["transposed", "sliced", "broadcast"])
def test_the_cast_kernel_on_odd_sizes_and_strides(view, scaling):
    x = {
        "transposed": torch.randn(139, 67).T,
        "sliced": torch.randn(135, 300, dtype=torch.float16)[3:, 5::2],
        "broadcast": torch.randn(1, 33).expand(7, 33),
    }[view]
    assert_same_bits(*generated_cast(x, both_orientations("e4m3fn", *scaling), "h100"))


def assert_fits(compiled, chip):
    assert compiled.spilled == 0, compiled.label
    assert compiled.shared_bytes <= chip.shared_memory_per_block_optin, compiled.label


def assert_vectorised(name, source, compiled):
    """Matrices go 16 bytes at a time. Narrower accesses are scales, one or two for each thread."""
    if "gemm" in name:
        if "make_tensor_descriptor" in source:
            assert "cp.async.bulk.tensor" in compiled.assembly, compiled.label
        else:
            assert min(max(compiled.load_widths), *compiled.store_widths) >= 8, compiled.label
        kinds = "e4m3|fp8|f8f6f4" if "descales" in source else "bf16|kind::f16"
        assert re.search(rf"(mma|v_mfma)\S*({kinds})", compiled.assembly)
    elif "TILE_ROWS" in source:
        vectors = source.count("[None, :]\n")  # a norm's weights, which are 16 bits each
        by_row = source.count("[:, None].to(")  # routing weights, for a thread's four rows
        assert 16 in compiled.load_widths
        assert compiled.load_widths.count(2) <= 2 * vectors + 4 * by_row
        copies, others = (len(re.findall(rf"tl.store\({n}", source)) for n in ("data", "(?!data)"))
        assert compiled.store_widths.count(16) >= copies, compiled.label
        assert sum(width < 16 for width in compiled.store_widths) <= 2 * others, compiled.label


def assert_compiles_well(code, target):
    assert our_kernels(code)
    for name, source in our_kernels(code).values():
        for compiled in ahead_of_time.compile_all(name, source, CHIPS[target]):
            assert_fits(compiled, CHIPS[target])
            assert_vectorised(name, source, compiled)
            conversions = re.findall(r"cvt\S*\.e[45]m[23]x2\.\w*f\d\d", compiled.assembly)
            assert all("satfinite" in each for each in conversions), "the kernel does not clamp"
            is_by_arithmetic = TARGETS[target].is_amd or "QuantizeNvfp4" in source
            assert conversions or "cast" not in name or is_by_arithmetic
            assert "cvt.rz.f16.f32" not in compiled.assembly, "it would round twice"


MODELS = {
    "linear": lambda: nn.Linear(4096, 4096, bias=False),
    "swiglu": lambda: FeedForward(4096, 14336),
    "gelu": lambda: nn.Sequential(
        nn.LayerNorm(4096), nn.Linear(4096, 8192), nn.GELU(), nn.Linear(8192, 4096)
    ),
}
RECIPES = ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "recipe", "target"),
    [
        pytest.param("linear", "tensorwise", "h100", marks=pytest.mark.core),
        pytest.param("linear", "delayed", "mi300x", marks=pytest.mark.core),
        ("linear", "rowwise", "mi350x"),
        ("linear", "blockwise", "l40s"),
        ("linear", "mxfp8", "b200"),
        *in_turns(
            [
                *(("gelu", r, "rtx5090") for r in ("blockwise", "speculative")),
                *(("swiglu", r, t) for r in RECIPES for t in ARCHITECTURES),
                *(("gelu", *p) for p in zip(RECIPES, ARCHITECTURES[::-1], strict=True)),
            ],
            always=[
                ("gelu", "speculative", "rtx5090"),
                ("gelu", "tensorwise", "mi350x"),
                ("gelu", "rowwise", "b200"),
                ("swiglu", "tensorwise", "h100"),
                ("swiglu", "delayed", "b200"),
                ("swiglu", "blockwise", "h100"),
            ],
            marks=slow,
        ),
    ],
)
def test_every_kernel_and_launch_config_compiles_well(model, recipe, target):
    with torch.device("meta"):
        x = torch.empty(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
        options = {"recipe": recipe, "flavor": TARGETS[target].flavor}
        layers = MODELS[model]().bfloat16()
    explained = fp8_compile.explain(layers, x, target=target, options=options)
    assert_compiles_well(explained.forward_code + explained.backward_code, target)
    if model == "linear":  # any kernel of Inductor's is then there for our casts
        for name, source in ahead_of_time.kernels(explained.forward_code):
            if not name.startswith("fp8_"):
                for compiled in ahead_of_time.compile_all(name, source, CHIPS[target]):
                    assert_fits(compiled, CHIPS[target])


@slow
@pytest.mark.parametrize(
    ("function", "width", "recipe", "target"),
    [
        (layer_norms, 8192, "rowwise", "h100"),
        thorough(layer_norms, 5120, "delayed", "mi300x"),
        (rms_norms, 4096, "speculative", "l40s"),
        thorough(rms_norms, 768, "tensorwise", "mi350x"),
        (rotary_keys, 1024, "speculative", "h100"),
        (halves, 4096, "mxfp8", "b200"),
        (cross_entropy, 32000, "tensorwise", "h100"),
        thorough(cross_entropy, 32000, "rowwise", "mi300x"),
    ],
)
def test_norms_slices_and_losses_compile_well(function, width, recipe, target):
    with torch.device("meta"):
        x, y = (torch.randn(2, 2048, width).bfloat16().requires_grad_() for _ in range(2))
        model = Around(function, width).bfloat16()
    options = {"recipe": recipe, "flavor": TARGETS[target].flavor, "convert_head": "gradients"}
    explained = fp8_compile.explain(model, x, y, target=target, options=options)
    code = explained.forward_code + explained.backward_code
    assert re.search(" = (RowSum|Within|Pick)|shift=", code)
    for name, source in our_kernels(code).values():
        for compiled in ahead_of_time.compile_all(name, source, CHIPS[target]):
            assert_fits(compiled, CHIPS[target])
            assert 16 in compiled.load_widths or "TILE_ROWS" not in source, compiled.label


@pytest.mark.parametrize(
    ("recipe", "target"),
    [("delayed", "h100"), ("rowwise", "mi350x"), thorough("blockwise", "l40s")],
)
def test_a_symbolic_token_count_keeps_accesses_wide(recipe, target):
    layer, x = nn.Linear(128, 128, bias=False).bfloat16(), torch.randn(21, 128).bfloat16()
    model = Interpreted(layer, target, dynamic=True, recipe=recipe)
    step(layer, model, x, x)
    assert_compiles_well("".join(model.codes), target)


def test_offsets_are_64_bit_only_where_they_must_be():
    layer = nn.Linear(4096, 16, bias=False, device="meta", dtype=torch.bfloat16)
    x = torch.empty(2**20, 4096, device="meta", dtype=torch.bfloat16)
    kernels = our_kernels(fp8_compile.explain(layer, x, options=TENSORWISE).forward_code)
    jobs = [job for body in kernels for job in re.split(r"across_j\d =", body)[1:]]
    assert {(str(2**20) in job, "tl.int64" in job) for job in jobs} == {
        (True, True),
        (False, False),
    }
    for name, source in kernels.values():
        for compiled in ahead_of_time.compile_all(name, source, CHIPS["h100"]):
            assert_fits(compiled, CHIPS["h100"])


@pytest.mark.core
def test_emulation_compiles_for_a_gpu_without_fp8(monkeypatch):
    a100 = dataclasses.replace(CHIPS["h100"], name="A100", major=8)
    monkeypatch.setitem(CHIPS, "h100", a100)
    layer, x = nn.Linear(40, 24).bfloat16(), torch.randn(21, 40).bfloat16().requires_grad_()
    explained = fp8_compile.explain(layer, x, options=TENSORWISE | {"emulate": True})
    kernels = ahead_of_time.kernels(explained.forward_code + explained.backward_code)
    assert kernels and "fp8.matmul" in explained.forward_code
    for name, source in kernels:
        assert_fits(next(ahead_of_time.compile_all(name, source, a100)), a100)
