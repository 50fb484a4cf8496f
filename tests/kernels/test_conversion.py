"""No code of ours is left with Triton's conversion to FP8, which ptxas 12 miscompiles.

tests/kernels/test_machine_code.py shows the fault itself.
"""

import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental.proxy_tensor import make_fx
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fp8_compile
from fp8_compile import compiler, files
from fp8_compile.deployment import gemms as deploy
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.hardware.targets import TARGETS, detect
from fp8_compile.ir.plan import Plan
from fp8_compile.kernels.formulas import conversion_ptx
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from tests.support import ahead_of_time, interpreter, oracle, sass
from tests.support.backends import TENSORWISE, Interpreted, real, step
from tests.support.sass import disassembling
from tests.support.sass.assembling import Binary, _tool, _using, find_ptxas
from tests.support.sass.launching import execute

PTX = conversion_ptx(FORMATS["e4m3fn"])
WITHOUT_THE_PRMT = PTX.replace("prmt.b32 $0, word, 0, 0x3210", "mov.b32 $0, word")
EVERY_BF16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


@triton.jit
def convert(values, data, PTX: tl.constexpr, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    x = tl.load(values + index)
    tl.store(data + index, tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [x], tl.uint8, True, 4))


def as_machine_code(ptx, values, architecture=90):
    """The bytes that one warp gets from `ptx`, by Triton's own assembler."""
    pointers, constants = {"values": "*fp32", "data": "*u8"}, {"PTX": ptx, "COUNT": len(values)}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1)}
    source = ASTSource(
        convert, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    with _using(_tool(find_ptxas("triton", architecture))):
        kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": 1})
    code = disassembling.section(kernel.asm["cubin"], b".text.")
    disassembling.announce(code, architecture)
    binary = Binary(
        code, b"", architecture, 32, shared_bytes=0, scratch_bytes=0, parameters=pointers
    )
    data = torch.zeros(len(values), dtype=torch.uint8)
    execute(binary, (1, 1, 1), {"values": values, "data": data})
    return data


def oracles_bytes(values):
    return torch.from_numpy(oracle.round_to(values.numpy(), ml_dtypes.float8_e4m3fn).view(np.uint8))


# On sm120 the unused values are converted in uniform registers, which the executor cannot do.
@pytest.mark.parametrize(
    ("each", "architecture"),
    [pytest.param(1, 90, marks=pytest.mark.core), (2, 89), (2, 90), (2, 100), (8, 89), (8, 120)],
)
def test_any_number_of_values_for_a_thread(each, architecture):
    # Just over a tie, which a conversion through float16 would round down.
    values = torch.cat([torch.tensor([17.0001, 1e9, -1e9, -0.0, 1e-3]), 100 * torch.randn(251)])
    values = values[: 32 * each]
    assert torch.equal(as_machine_code(PTX, values, architecture), oracles_bytes(values))


def with_halves_read_and_repacked(ptx):
    """The same bytes, by what a layout may do next: read each half, and then pack both again."""
    return (
        f"{{ .reg .b32 all, again, tops; .reg .b16 a, b, c, d; {ptx.replace('$0', 'all')} "
        "mov.b32 {a, b}, all; shr.s16 c, a, 8; shr.s16 d, b, 8; mov.b32 again, {a, b}; "
        "mov.b32 tops, {c, d}; prmt.b32 $0, again, tops, 0x6240; }"
    )


@pytest.mark.core
def test_the_result_may_be_taken_apart_and_packed_again():
    values = 100 * torch.randn(128)
    wanted = oracles_bytes(values)
    assert torch.equal(as_machine_code(with_halves_read_and_repacked(PTX), values), wanted)
    if sass.version("triton", 90) < (13, 0):
        exposed = with_halves_read_and_repacked(WITHOUT_THE_PRMT)
        assert not torch.equal(as_machine_code(exposed, values), wanted)


@pytest.mark.parametrize(
    ("ptx", "constraints", "dtype", "pack"),
    [
        (WITHOUT_THE_PRMT, "=r,r,r,r,r", np.float32, 4),
        (PTX.replace("$2, $1", "$1, $2"), "=r,r,r,r,r", np.float32, 4),
        (PTX.replace("e4m3", "e5m2", 1), "=r,r,r,r,r", np.float32, 4),
        (PTX, "=r,r,r", np.float32, 2),
        (PTX, "=r,r,r,r,r", np.float16, 4),
    ],
    ids=["no prmt", "swapped", "two formats", "two at a time", "float16"],
)
def test_the_interpreter_refuses_other_ptx(ptx, constraints, dtype, pack):
    with pytest.raises(NotImplementedError):
        interpreter.run_ptx(ptx, constraints, [np.ones(4, dtype)], pack)


@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        pytest.param("tensorwise", "l40s", marks=pytest.mark.core),
        pytest.param("blockwise", "h100", marks=pytest.mark.thorough),
        pytest.param("mxfp8", "b200", marks=pytest.mark.thorough),
    ],
)
def test_inductors_kernels_convert_as_ours_do(recipe, target):
    layer = nn.Linear(40, 24, bias=False).bfloat16()
    x, grad = torch.randn(21, 40).bfloat16(), torch.randn(21, 24).bfloat16()
    model = Interpreted(layer, target, recipe=recipe, templates=False)
    expected = oracle.linear(x, layer.weight, grad, recipe)
    for result, wanted in zip(step(layer, model, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)
    assert all("cvt.rn.satfinite" in code and ".to(tl.float8" not in code for code in model.codes)


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum()


@pytest.mark.parametrize("templates", [pytest.param(True, marks=pytest.mark.core), False])
def test_a_gradient_that_is_one_number_spread_out_compiles(templates):
    layer = nn.Linear(128, 128, bias=False, device="meta", dtype=torch.bfloat16)
    x = torch.empty(128, 128, device="meta", dtype=torch.bfloat16)
    explained = fp8_compile.explain(Summed(layer), x, options=TENSORWISE | {"templates": templates})
    casts = [each for each in ahead_of_time.kernels(explained.backward_code) if "e5m2x2" in each[1]]
    assert casts
    for kernel in casts:
        assert "e5m2x2" in next(ahead_of_time.compile_all(*kernel, CHIPS["h100"])).assembly


def test_inductor_stores_nothing_on_the_way_to_a_transposed_copy():
    layer = nn.Linear(4096, 4096, bias=False, device="meta", dtype=torch.bfloat16)
    x = torch.empty(8192, 4096, device="meta", dtype=torch.bfloat16, requires_grad=True)
    code = fp8_compile.explain(layer, x, options={"recipe": "rowwise", "templates": False})
    matrices = re.findall(r"empty_strided_cuda\(\(\d{4}, \d{4}\).*torch\.(\w+)", code.forward_code)
    assert sorted(matrices) == ["bfloat16"] + ["uint8"] * 4


def conversions_to_fp8(graph):
    """The operators that make FP8 from a wider float."""

    def size(node):
        return getattr(node.meta.get("val"), "itemsize", 0)

    narrow = [n for n in graph.nodes if size(n) == 1 and n.meta["val"].is_floating_point()]
    return [n for n in narrow if any(size(each) > 1 for each in n.all_input_nodes)]


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.filterwarnings("ignore::fp8_compile.Fp8Warning")
@torch.no_grad()
def test_an_exported_program_leaves_no_conversion_to_its_compiler(recipe, monkeypatch):
    monkeypatch.setattr(deploy, "detect", lambda device: TARGETS["h100"])
    layer = fp8_compile.quantize_parameters(nn.Linear(48, 32).bfloat16(), {"recipe": recipe})
    x = torch.randn(16, 48).bfloat16()
    program = torch.export.export(layer, (x,)).run_decompositions()
    assert not conversions_to_fp8(program.graph)
    for bad in (torch.nan, torch.inf):
        x[3, 5] = bad
        assert not program.module()(x)[3].isfinite().any()


@pytest.mark.parametrize("text", ["e4m3fn row exact N 1x1", "e4m3fn 1x128 pow2 N 1x128"])
def test_an_exported_cast_has_the_bytes_of_torchs_conversion(text):
    x, layout = EVERY_BF16.nan_to_num(0, 0, 0).view(256, 256), Layout.parse(text)
    assert torch.equal(deploy._cast(x, layout).data, Stored.of(x, layout).data)


def test_a_cast_for_storage_leaves_none_if_it_is_traced():
    def store(x):
        return Stored.of(x, Layout.parse("e4m3fn row pow2 N 1x1")).data

    x = torch.randn(8, 32)
    traced = make_fx(store, tracing_mode="fake")(x)
    assert not conversions_to_fp8(traced.graph) and torch.equal(traced(x), store(x))
    assert conversions_to_fp8(make_fx(lambda x: x.to(torch.float8_e5m2))(x).graph)


def cache_hits(work):
    """In AOTAutograd's cache and Inductor's, for a process that has not compiled `work` yet."""
    torch._dynamo.reset()
    counters.clear()
    work()
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    return sum(hits)


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """A function that puts a release in our place whose only change is in a template."""

    def install():
        package = shutil.copytree(Path(files.__file__).parent, tmp_path / "fp8_compile")
        with (package / "kernels/templates/quantize.py.jinja").open("a") as template:
            template.write("{# mended #}")
        monkeypatch.setattr(files, "__file__", str(package / "files.py"))
        files.source_digest.cache_clear()

    yield install
    files.source_digest.cache_clear()


@pytest.mark.core
def test_code_that_another_release_cached_is_not_used(upgrade):
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(8, 32)

    def train():
        real(layer, pattern_matcher=False)(x).sum().backward()

    with fresh_cache(), CacheArtifactManager.with_fresh_cache():
        assert not cache_hits(train) and cache_hits(train)
        bundle, _ = torch.compiler.save_cache_artifacts()
    with fresh_cache():  # as on another machine, which is given the bundle
        torch.compiler.load_cache_artifacts(bundle)
        assert cache_hits(train)
        upgrade()
        assert not cache_hits(train)


@pytest.mark.core
def test_a_side_graph_is_never_taken_from_a_cache():
    """FSDP2's casts are such graphs, and their key would not say which release made them."""
    x, plan = torch.randn(16, 16), Plan.for_operators(detect(torch.device("cpu")))

    def compile_one():
        graph = torch.fx.symbolic_trace(lambda x: (torch.mm(x, x),))
        compiler.compile_aside(graph, [x], plan)

    assert not cache_hits(compile_one) and not cache_hits(compile_one)
    assert counters["inductor"]["fxgraph_cache_bypass"]
