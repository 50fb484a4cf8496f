"""What ranks send under FSDP2 unpacks to the cast of the whole weight, compiled or not."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8_compile import Delayed
from fp8_compile._torch import fsdp
from fp8_compile.compiler import Compiler
from fp8_compile.distributed import packing
from fp8_compile.distributed.packing import Need, Shard
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import history, reference
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.granularities import LEVELS, ScaleLevel
from fp8_compile.numerics.layouts import Groups, Layout
from fp8_compile.numerics.shards import Packing
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import together
from fp8_compile.runtime.together import Call
from tests.numerics.test_casts import cast
from tests.support.backends import Interpreted

WORLD = 2
LAYOUTS = [
    Layout.parse(f"e4m3fn {text}")
    for text in (
        "tensor exact N 16x16", "tensor exact T 16x16", "row pow2 N 16x16", "row pow2 T 16x16",
        "1x128 pow2 N 4x128", "1x128 pow2 T 4x128", "128x128 pow2 T 128x128",
        "mx ceil N 128x128 swizzled", "mx ceil T 1x32",
    )
]  # fmt: skip


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def run(request, monkeypatch):
    if request.param == "eager":
        yield functools.partial(together.run, plan=None)
        return
    compiler = Compiler({"pattern_matcher": False}, Interpreted(lambda: None)._generate)
    monkeypatch.setattr(together, "compile_aside", compiler.run)
    yield functools.partial(together.run, plan=Plan.for_operators(TARGETS["h100"]))
    together._compiled.cache_clear()


def shards_of(weight):
    rows = -(-len(weight) // WORLD)
    return [
        (Shard(tuple(weight.shape), WORLD, rank, rows, torch.bfloat16), own.clone())
        for rank, own in enumerate(weight.split(rows))
    ]


def gathered_operands(run, weight, layouts):
    ranks = shards_of(weight)
    needs = [Need(layout.canonical(), torch.bfloat16, None) for layout in layouts]
    spanning = [need for need in dict.fromkeys(needs) if ranks[0][0].packing(need).needs_agreement]
    own = [run([Call(packing.OwnAmaxes(at, n), [x]) for n in spanning]) for at, x in ranks]
    agreed = {n: [torch.maximum(a, b)] for n, [a], [b] in zip(spanning, *own, strict=True)}
    sent = [
        run([Call(packing.Pack(at, n), [x, *agreed.get(n, ())]) for n in needs]) for at, x in ranks
    ]
    calls = []
    for need, layout, *parts in zip(needs, layouts, *sent, strict=True):
        assert [x.nbytes for x in parts[0]] == ranks[0][0].packing(need).sent_bytes
        data, *scales = (
            torch.cat([x.flatten() for x in part]) for part in zip(*parts, strict=True)
        )
        given = [data.view(layout.format.dtype), *scales, *agreed.get(need, []) * 2]
        calls.append(Call(packing.Unpack(ranks[0][0], need, layout), given))
    return run(calls)


@pytest.mark.parametrize("shape", [(256, 256), (149, 200)], ids=["whole blocks", "uneven"])
def test_a_matrix(run, shape):
    weight = torch.randn(shape) * torch.logspace(-3, 1, shape[0])[:, None]
    for layout, (data, descales) in zip(
        LAYOUTS, gathered_operands(run, weight, LAYOUTS), strict=True
    ):
        expected = cast(weight.bfloat16(), layout)
        assert torch.equal(data.view(torch.uint8), expected[0].view(torch.uint8)), layout
        assert data.is_contiguous() and descales.shape == expected[1].shape, layout
        values = reference.dequantize(data.view(layout.format.dtype), descales, layout)
        assert torch.equal(values, reference.dequantize(*expected, layout)), layout


@pytest.mark.parametrize("shape", [(128, 256), (40, 136)], ids=["whole blocks", "uneven"])
def test_a_stack(run, shape):
    weight = torch.randn(3, *shape) * torch.logspace(-3, 1, 3)[:, None, None]
    layouts = [
        replace(LAYOUTS[i], multiples=(1, 128), groups=Groups(3, 128, True))
        for i in (1, 2, 3, 6, 8)
    ]
    layouts.append(Layout.parse("e4m3fn mx ceil T 16x32 swizzled stacked even:3x128"))
    for layout, results in zip(layouts, gathered_operands(run, weight, layouts), strict=True):
        held = Stored.of(weight.bfloat16(), layout.canonical())
        expected = ops.arrange(held.data, held.descales, str(layout))
        for ours, wanted in zip(results, expected, strict=True):
            assert torch.equal(ours.view(torch.uint8), wanted.view(torch.uint8)), layout


@pytest.mark.parametrize(
    "shape",
    [(64, 41), *(pytest.param(x, marks=pytest.mark.thorough) for x in [(43, 75), (3, 40, 75)])],
    ids=str,
)
def test_nvfp4(run, shape):
    weight = torch.randn(shape) * torch.logspace(-2, 1, shape[-2])[:, None]
    texts = ["N 16x16 even:3x16", "T 16x16 even:3x16"]
    texts = texts if len(shape) == 3 else ["N 16x16", "T 128x64 swizzled"]
    layouts = [Layout.parse(f"e2m1 16x16 e4m3 {text}") for text in texts]
    held = Stored.of(weight.bfloat16(), layouts[0].canonical())
    for layout, results in zip(layouts, gathered_operands(run, weight, layouts), strict=True):
        expected = ops.arrange(held.data, held.descales, str(layout), held.outer, held.columns)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "axis"), [((64, 96), -2), ((4, 64, 96), -3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_elements_under_two_levels_of_scales(monkeypatch, shape, axis, transposed):
    """A made-up format: it keeps every other value's integer part, and each block's first value."""
    monkeypatch.setitem(LEVELS, "two", (ScaleLevel(1, 16), ScaleLevel(None, None)))
    layout = Layout(replace(FORMATS["e4m3fn"], bits=4), "two", "exact", transposed)

    def amax(x, dim, groups):
        return ops.amax(x, dim, None, str(groups or ""))

    def cast(x, amaxes, layout):
        x = x.t() if transposed else x
        return x[:, ::2].to(torch.uint8).contiguous(), x[:, ::16].flatten(), None

    whole = torch.rand(shape) * 255
    shards = whole.chunk(WORLD)
    how = Packing(layout, tuple(shards[0].shape), WORLD, axis)
    owns = [how.own_amaxes(x, rank, amax) for rank, x in enumerate(shards)]
    agreed = torch.maximum(*owns) if how.needs_agreement else None
    sent = [how.pack(x, rank, agreed, amax, cast) for rank, x in enumerate(shards)]
    assert [x.nbytes for x in sent[0]] == how.sent_bytes
    gathered = [torch.cat([x.flatten() for x in part]) for part in zip(*sent, strict=True)]
    data, inner, outer = (x.mT if transposed else x for x in how.unpack(gathered, agreed))
    along = whole.mT if transposed else whole
    assert torch.equal(data, along[..., ::2].to(torch.uint8))
    assert torch.equal(inner, along[..., ::16])
    assert torch.equal(outer, reference.descales(whole.amax((-2, -1), keepdim=True), layout))


@pytest.mark.parametrize(("experts", "gains"), [((), [0, 1e-4, 2]), ((5,), [2])])
def test_past_amaxes_are_those_of_the_next_forward_pass(run, experts, gains):
    states = [(torch.rand(3, *experts, 1024), torch.rand(3, *experts) * gain) for gain in gains]
    [[pasts]] = run([Call(packing.Pasts(Delayed(16)), [x for state in states for x in state])])
    wanted = [history.advance(*state, torch.tensor(True), 16)[2][1] for state in states]
    assert torch.equal(pasts, torch.stack(wanted))


def test_amaxes_wait_for_the_optimizers_event_on_the_stream_that_gathers(monkeypatch):
    log = mock.MagicMock()
    root = SimpleNamespace(
        _is_root=True,
        _state_ctx=SimpleNamespace(post_optim_event="stepped"),
        _comm_ctx=SimpleNamespace(all_gather_copy_in_stream=log.copy_in),
        _device_handle=SimpleNamespace(stream=log.switch, current_stream=lambda: log.current),
    )
    monkeypatch.setattr(fsdp, "_states", lambda model: [root])
    with fsdp.ahead_of_the_gathers(None):
        log.amaxes()
    assert [(name, args[:1]) for name, args, _ in log.mock_calls] == [
        ("copy_in.wait_event", ("stepped",)), ("switch", (log.copy_in,)),
        ("switch().__enter__", ()), ("amaxes", ()), ("switch().__exit__", (None,)),
        ("current.wait_stream", (log.copy_in,)),
    ]  # fmt: skip
