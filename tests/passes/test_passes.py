"""Golden graphs for each pass. Run with EXPECTTEST_ACCEPT=1 to update them."""

import dataclasses
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.models import FeedForward
from fp8_compile import Fp8Error, pipeline
from fp8_compile._torch import blas
from fp8_compile._torch.sandbox import run_eagerly
from fp8_compile.analysis.invariants import verify_products
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.ir.printer import format_graph
from fp8_compile.ir.sites import by_index
from fp8_compile.passes.stages import Pass, run_stages
from tests.support.backends import backend_for

pytestmark = pytest.mark.core


def text(graph):
    return format_graph(graph, lambda gemm: gemm.site.caller)


def changed(stages, name, change):
    """`stages`, with the passes that `change` gives in place of the one of this name."""
    return [
        stage._replace(
            passes=[q for p in stage.passes for q in (change(p) if p.name == name else [p])]
        )
        for stage in stages
    ]


def compile_with(stages, model, x, target="h100", **options):
    with mock.patch.object(pipeline, "JOINT", stages):
        torch._dynamo.reset()
        torch.compile(model, backend=backend_for(run_eagerly, options, TARGETS[target]))(x)


@pytest.fixture
def after():
    """Compiles a model for a target, and gives what `look` makes of the graph after one pass."""

    def compile(name, model, x, look=text, **options):
        seen = []

        def watch(graph, plan):
            seen.append(look(graph, plan) if look.__code__.co_argcount == 2 else look(graph))

        stages = changed(pipeline.JOINT, name, lambda each: [each, Pass("watch", watch)])
        compile_with(stages, model, x, **options)
        return seen[0]

    return compile


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(32, 16, bias=False), nn.Linear(32, 16, bias=False)

    def forward(self, x):
        return self.q(x) @ self.k(x).T


def one_layer(*sizes, **options):
    model = nn.Sequential()
    model.fc = nn.Linear(*sizes, **options)
    return model


def describe(graph):
    return "\n".join(
        f"{s.caller or '-'} {s.gemm} {s.shape} {s.roles or None}: {d.reason or (d.recipe and d.recipe.name)}"
        for s, d in ((gemm.site, gemm.decision) for gemm in by_index(graph))
    )


def test_match(after):
    assert_expected_inline(
        after("match", Attention(), torch.randn(8, 32), describe),
        """\
q output (8, 32, 16) ('input', 'weight'): None
q grad_weight (16, 8, 32) ('grad_output', 'input'): None
k output (8, 32, 16) ('input', 'weight'): None
k grad_weight (16, 8, 32) ('grad_output', 'input'): None
- output (8, 16, 8) None: a product of two activations: neither operand is a weight matrix
- grad_input (8, 8, 16) None: a product of two activations: neither operand is a weight matrix
- grad_input (8, 8, 16) None: a product of two activations: neither operand is a weight matrix""",
    )


def test_select(after):
    options = {"skip": "k", "recipe": "rowwise_with_gw_hp"}
    x = torch.randn(8, 32, requires_grad=True)
    assert_expected_inline(
        after("select", Attention(), x, describe, **options),
        """\
q output (8, 32, 16) ('input', 'weight'): rowwise_with_gw_hp
q grad_input (8, 16, 32) ('grad_output', 'weight'): rowwise_with_gw_hp
q grad_weight (16, 8, 32) ('grad_output', 'input'): the recipe keeps grad_weight in high precision
k output (8, 32, 16) ('input', 'weight'): matches the skip pattern 'k'
k grad_input (8, 16, 32) ('grad_output', 'weight'): matches the skip pattern 'k'
k grad_weight (16, 8, 32) ('grad_output', 'input'): matches the skip pattern 'k'
- output (8, 16, 8) None: a product of two activations: neither operand is a weight matrix
- grad_input (8, 8, 16) None: a product of two activations: neither operand is a weight matrix
- grad_input (8, 8, 16) None: a product of two activations: neither operand is a weight matrix""",
    )


def test_flatten(after):
    class Broadcast(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(32, 16))

        def forward(self, x):
            return torch.bmm(x, self.weight.expand(3, -1, -1))

    x = torch.randn(3, 8, 32, requires_grad=True)
    assert_expected_inline(
        after("select", Broadcast(), x),
        """\
# model output
mm_0: f32[3, 8, 16] = mm(f32[3, 8, 32], f32[3, 32, 16])
# model grad_input
mm_1: f32[3, 8, 32] = mm(f32[3, 8, 16], f32[3, 16, 32])
# model grad_weight
mm_2: f32[3, 32, 16] = mm(f32[3, 32, 8], f32[3, 8, 16])""",
    )
    assert_expected_inline(
        after("flatten", Broadcast(), x),
        """\
# model output
mm_0: f32[24, 16] = mm(f32[24, 32], f32[32, 16])
# model grad_input
mm_1: f32[24, 32] = mm(f32[24, 16], f32[16, 32])
# model grad_weight
mm_2: f32[32, 16] = mm(f32[32, 24], f32[24, 16])""",
    )


@torch.no_grad()
def test_insert_then_simplify(after):
    x = torch.randn(8, 32)
    assert_expected_inline(
        after("insert", Attention(), x),
        """\
# q output
q.input: f32[8, 32]
q.weight: f32[16, 32]
amax_0: f32[] = amax(q.input)
cast_0: e4m3fn[8, 32], f32[] = cast(q.input, [amax_0], 'e4m3fn tensor exact N 1x1')
amax_1: f32[] = amax(q.weight)
cast_1: e4m3fn[16, 32], f32[] = cast(q.weight, [amax_1], 'e4m3fn tensor exact N 1x1')
matmul_0: f32[8, 16] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], kernel='vendor', fast_accum=True)
# k output
k.weight: f32[16, 32]
amax_2: f32[] = amax(q.input)
cast_2: e4m3fn[8, 32], f32[] = cast(q.input, [amax_2], 'e4m3fn tensor exact N 1x1')
amax_3: f32[] = amax(k.weight)
cast_3: e4m3fn[16, 32], f32[] = cast(k.weight, [amax_3], 'e4m3fn tensor exact N 1x1')
matmul_1: f32[8, 16] = matmul(cast_2[0], cast_3[0], cast_2[1], cast_3[1], kernel='vendor', fast_accum=True)
# model output: not converted (a product of two activations: neither operand is a weight matrix)
mm_0: f32[8, 8] = mm(f32[8, 16], f32[16, 8])""",
    )
    assert_expected_inline(
        after("simplify", Attention(), x),
        """\
# q output
q.input: f32[8, 32]
q.weight: f32[16, 32]
amax_0: f32[] = amax(q.input)
cast_0: e4m3fn[8, 32], f32[] = cast(q.input, [amax_0], 'e4m3fn tensor exact N 1x1')
amax_1: f32[] = amax(q.weight)
cast_1: e4m3fn[16, 32], f32[] = cast(q.weight, [amax_1], 'e4m3fn tensor exact N 1x1')
matmul_0: f32[8, 16] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], kernel='vendor', fast_accum=True)
# k output
k.weight: f32[16, 32]
amax_2: f32[] = amax(k.weight)
cast_2: e4m3fn[16, 32], f32[] = cast(k.weight, [amax_2], 'e4m3fn tensor exact N 1x1')
matmul_1: f32[8, 16] = matmul(cast_0[0], cast_2[0], cast_0[1], cast_2[1], kernel='vendor', fast_accum=True)
# model output: not converted (a product of two activations: neither operand is a weight matrix)
mm_0: f32[8, 8] = mm(f32[8, 16], f32[16, 8])""",
    )


def test_fuse_and_padding(after):
    x = torch.randn(21, 17, dtype=torch.bfloat16, requires_grad=True)
    model = one_layer(17, 48, dtype=torch.bfloat16)
    assert after("simplify", model, x).count("= cast(") == 6
    assert_expected_inline(
        after("fuse", model, x),
        """\
# fc output
fc.input: bf16[21, 17]
fc.weight: bf16[48, 17]
fc.bias: bf16[48]
amax_0: f32[] = amax(fc.input)
cast_0: e4m3fn[21, 32], f32[], e4m3fn[32, 32], f32[] = cast(fc.input, [amax_0, amax_0], 'e4m3fn tensor exact N 1x16, e4m3fn tensor exact T 16x16')
amax_1: f32[] = amax(fc.weight)
cast_1: e4m3fn[48, 32], f32[] = cast(fc.weight, [amax_1], 'e4m3fn tensor exact N 1x16')
matmul_0: bf16[21, 48] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], fc.bias, kernel='vendor', fast_accum=True)
# fc grad_input
fc.grad_output: bf16[21, 48]
amax_2: f32[] = amax(fc.grad_output)
cast_2: e5m2[21, 48], f32[], e5m2[48, 32], f32[] = cast(fc.grad_output, [amax_2, amax_2], 'e5m2 tensor exact N 1x1, e5m2 tensor exact T 1x16')
cast_3: e4m3fn[32, 48], f32[] = cast(fc.weight, [amax_1], 'e4m3fn tensor exact T 16x1')
matmul_1: bf16[21, 32] = matmul(cast_2[0], cast_3[0], cast_2[1], cast_3[1], kernel='vendor')
# fc grad_weight
matmul_2: bf16[48, 32] = matmul(cast_2[2], cast_0[2], cast_2[3], cast_0[3], kernel='vendor')""",
    )


def test_fuse_leaves_recomputed_casts_for_after_partitioning(after):
    model, x = one_layer(32, 16, bias=False), torch.randn(16, 32, requires_grad=True)
    graph = after(
        "fuse",
        lambda x: checkpoint(model, x, use_reentrant=False),
        x,
        recipe="mxfp8",
        target="b200",
    )
    assert_expected_inline(
        graph,
        """\
# fc output
fc.input: f32[16, 32]
fc.weight: f32[16, 32]
cast_0: e4m3fn[128, 128], u8[512] = cast(fc.input, 'e4m3fn mx ceil N 128x128 swizzled')
cast_1: e4m3fn[128, 128], u8[512] = cast(fc.weight, 'e4m3fn mx ceil N 128x128 swizzled')
matmul_0: f32[128, 128] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], kernel='vendor')
# fc grad_input
fc.grad_output: f32[16, 16]
cast_2: e4m3fn[128, 128], u8[512], e4m3fn[128, 128], u8[512] = cast(fc.grad_output, 'e4m3fn mx ceil T 128x128 swizzled, e4m3fn mx ceil N 128x128 swizzled')
cast_3: e4m3fn[128, 128], u8[512] = cast(fc.weight, 'e4m3fn mx ceil T 128x128 swizzled')
matmul_1: f32[128, 128] = matmul(cast_2[2], cast_3[0], cast_2[3], cast_3[1], kernel='vendor')
# fc grad_weight
cast_4: e4m3fn[128, 128], u8[512] = cast(fc.input, 'e4m3fn mx ceil T 128x128 swizzled')
matmul_2: f32[128, 128] = matmul(cast_2[0], cast_4[0], cast_2[1], cast_4[1], kernel='vendor')""",
    )


@torch.no_grad()
def test_delayed_scaling(after):
    graph = after("fuse", Attention(), torch.randn(8, 32), recipe="delayed")
    assert_expected_inline(
        graph,
        """\
# q output
q.input: f32[8, 32]
q.weight: f32[16, 32]
amax_0: f32[] = amax(q.input)
q.history: f32[3, 1024]
q.pending: f32[3]
q.new_step: bool[]
advance_0: f32[3, 1024], f32[3], f32[3] = advance(q.history, q.pending, q.new_step, window=1024)
q.history_1: f32[3, 1024]
q.pending_1: f32[3]
advance_1: f32[3, 1024], f32[3], f32[3] = advance(q.history_1, q.pending_1, q.new_step, window=1024)
maximum_0: f32[] = maximum(advance_0[2][0], advance_1[2][0])
choose_amax_0: f32[] = choose_amax(amax_0, maximum_0, 'history input 1024 max 0 tight')
cast_0: e4m3fn[8, 32], f32[] = cast(q.input, [choose_amax_0], 'e4m3fn tensor exact N 1x1')
amax_1: f32[] = amax(q.weight)
choose_amax_1: f32[] = choose_amax(amax_1, advance_0[2][1], 'history weight 1024 max 0 tight')
cast_1: e4m3fn[16, 32], f32[] = cast(q.weight, [choose_amax_1], 'e4m3fn tensor exact N 1x1')
matmul_0: f32[8, 16] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], kernel='vendor', fast_accum=True)
# k output
k.weight: f32[16, 32]
amax_2: f32[] = amax(k.weight)
choose_amax_2: f32[] = choose_amax(amax_2, advance_1[2][1], 'history weight 1024 max 0 tight')
cast_2: e4m3fn[16, 32], f32[] = cast(k.weight, [choose_amax_2], 'e4m3fn tensor exact N 1x1')
matmul_1: f32[8, 16] = matmul(cast_0[0], cast_2[0], cast_0[1], cast_2[1], kernel='vendor', fast_accum=True)
# model output: not converted (a product of two activations: neither operand is a weight matrix)
mm_0: f32[8, 8] = mm(f32[8, 16], f32[16, 8])""",
    )


def test_probe(after):
    def placed(graph):
        found = [n for n in graph.nodes if n.target in (ops.probe, ops.keep_for_probe)]
        return "\n".join(
            f"{n.target.__name__} {n.meta['partitioner_tag']} {n.args[-3] if len(n.args) > 2 else ''}".strip()
            for n in found
        )

    model = nn.Sequential(nn.Tanh(), nn.Linear(32, 16))
    assert_expected_inline(
        after("probe", model, torch.randn(16, 32), placed, debug_sqnr=True),
        """\
keep_for_probe.default is_forward
probe.default must_be_in_forward e4m3fn tensor exact N 1x1,e4m3fn tensor exact N 1x1
probe.default must_be_in_backward e5m2 tensor exact T 1x1,e4m3fn tensor exact T 1x1""",
    )


def lowered(graph, plan):
    """The operators of ours, and the GEMMs, that Inductor is left with."""
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    run_stages(pipeline.partitioned(None), plan, copy)
    names = [str(node.target).removesuffix(".default") for node in copy.nodes]
    return " ".join(name for name in names if "fp8" in name or "mm" in name)


@torch.no_grad()
def test_launch_and_lower(after, monkeypatch):
    monkeypatch.setattr(blas, "bfloat16_linear", lambda a, b: a @ b.t())  # a CPU has no such GEMM
    model, x = one_layer(32, 16, bias=False), torch.randn(8, 32)
    gemm, inductors_cast = "aten._scaled_mm", "fp8.realize fp8.to_bytes fp8.as_float8"
    for options, expected in [
        ({}, f"fp8.launch fp8.launch {gemm}"),
        ({"recipe": "delayed"}, f"fp8.advance_all fp8.launch {gemm}"),
        ({"recipe": "blockwise"}, "fp8.launch fp8.matmul"),
        ({"recipe": "mxfp8"}, "fp8.launch aten.mm"),
        ({"templates": False}, f"{inductors_cast} {inductors_cast} {gemm}"),
        ({"emulate": True, "recipe": "mxfp8"}, "fp8.cast fp8.cast fp8.matmul"),
    ]:
        assert after("fuse", model, x, lowered, **options) == expected


def ours_by_direction(graph):
    return "\n".join(
        f"{node.target.__name__} {list(node.args[0].meta['val'].shape)} {node.meta['partitioner_tag']}"
        for node in graph.nodes
        if node.target in (ops.rounded, ops.cast, ops.dequantize)
    )


def test_residuals_memory_and_compress(after):
    model, x = FeedForward(16, 48), torch.randn(64, 16, requires_grad=True)
    model.gate.weight.requires_grad = model.up.weight.requires_grad = False

    def call(x):
        return model(x + x.roll(1))

    text = "\n\n".join(
        after("fuse", call, x, ours_by_direction, memory=memory) for memory in ("low", "lowest")
    )
    assert_expected_inline(
        text,
        """\
rounded.default [64, 16] is_forward
cast.default [64, 16] is_forward
cast.default [48, 16] is_forward
cast.default [48, 16] is_forward
cast.default [64, 48] is_forward
cast.default [16, 48] is_forward
cast.default [64, 48] must_be_in_backward
cast.default [64, 16] is_backward
cast.default [16, 48] must_be_in_backward
cast.default [48, 16] must_be_in_backward
cast.default [64, 48] is_backward
cast.default [48, 16] must_be_in_backward
cast.default [64, 48] is_backward

rounded.default [64, 16] is_forward
cast.default [64, 16] is_forward
cast.default [64, 16] is_forward
cast.default [48, 16] is_forward
cast.default [64, 48] is_forward
cast.default [48, 16] is_forward
cast.default [64, 48] is_forward
cast.default [64, 48] is_forward
cast.default [16, 48] is_forward
dequantize.default [64, 48] must_be_in_backward
dequantize.default [64, 48] must_be_in_backward
cast.default [64, 16] is_backward
cast.default [64, 48] is_backward
cast.default [16, 48] must_be_in_backward
cast.default [48, 16] must_be_in_backward
cast.default [64, 48] is_backward
cast.default [48, 16] must_be_in_backward
cast.default [64, 48] is_backward
dequantize.default [64, 16] must_be_in_backward""",
    )


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({0: torch.empty(32, 8, dtype=E4M3).T}, "left operand has strides"),
        ({1: torch.empty(15, 32, dtype=E4M3)}, r"right operand has shape \(15, 32\)"),
        ({1: torch.empty(16, 48, dtype=E4M3)}, "contract over 32 and 48"),
        ({0: torch.empty(8, 32, dtype=torch.float8_e4m3fnuz)}, "flavour is ocp"),
        ({2: [torch.empty(8, 1)]}, "scales that are not laid out for tensor"),
        ({6: torch.empty(16)}, "bias to a torch.float32 result"),
        ({9: "emulated"}, "its kernel is emulated"),
        (
            {
                0: torch.empty(8, 32, dtype=E5M2),
                1: torch.empty(16, 32, dtype=E5M2),
                5: "e5m2 tensor exact N 1x1, e5m2 tensor exact N 1x1",
            },
            "no e5m2 x e5m2",
        ),
    ],
)
@torch.no_grad()
def test_verify_names_the_rule_and_the_line(after, changes, message):
    def damage(graph, plan):
        [node] = graph.find_nodes(op="call_function", target=ops.matmul)
        sound = node.args
        node.args = tuple(changes.get(index, each) for index, each in enumerate(sound))
        with pytest.raises(Fp8Error, match=rf"test_passes.py:\d+ cannot run on h100: .*{message}"):
            verify_products(graph, plan)
        node.args = sound
        with pytest.raises(Fp8Error, match="flavour is fnuz"):
            verify_products(graph, dataclasses.replace(plan, flavor="fnuz"))

    layer = nn.Linear(32, 16, bias=False)
    after("fuse", lambda x: layer(x), torch.randn(8, 32), damage)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({1: torch.empty(24, 128, dtype=E4M3)}, r"right operand has shape \(24, 128\)"),
        ({1: torch.empty(32, 64, dtype=E4M3)}, "contract over 128 and 64"),
        ({2: [torch.empty([])]}, "left operand has scales that are not laid out"),
        ({4: torch.empty(2, dtype=torch.int64)}, "its ends are torch.int64"),
        ({7: torch.float32}, "torch has no grouped GEMM"),
    ],
)
@torch.no_grad()
def test_verify_checks_experts_too(after, changes, message):
    def damage(graph, plan):
        [node] = graph.find_nodes(op="call_function", target=ops.matmul)
        sound = node.args
        node.args = tuple(changes.get(index, each) for index, each in enumerate(sound))
        with pytest.raises(Fp8Error, match=f"cannot run on h100: .*{message}"):
            verify_products(graph, plan)
        node.args = sound

    weight = nn.Parameter(torch.randn(2, 16, 128).bfloat16())
    after("fuse", lambda x: torch.bmm(x, weight.mT), torch.randn(2, 8, 128).bfloat16(), damage)
