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
from fp8_compile.distributed import packing, together
from fp8_compile.distributed.packing import Need, Shard
from fp8_compile.distributed.together import Call
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import history, reference
from fp8_compile.numerics.layouts import Groups, Layout
from fp8_compile.numerics.stored import Stored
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
        (Shard(tuple(weight.shape), WORLD, rank * rows, rows, torch.bfloat16), own.clone())
        for rank, own in enumerate(weight.split(rows))
    ]


def gathered_operands(run, weight, layouts):
    ranks = shards_of(weight)
    needs = [Need(layout.canonical(), torch.bfloat16, None) for layout in layouts]
    spanning = [need for need in dict.fromkeys(needs) if ranks[0][0].spans_ranks(need.layout)]
    own = [run([Call(packing.OwnAmaxes(at, n), [x]) for n in spanning]) for at, x in ranks]
    agreed = {n: [torch.maximum(a, b)] for n, [a], [b] in zip(spanning, *own, strict=True)}
    pack = packing.PackStack if weight.dim() == 3 else packing.Pack
    sent = [run([Call(pack(at, n), [x, *agreed.get(n, ())]) for n in needs]) for at, x in ranks]
    calls = []
    for need, layout, *parts in zip(needs, layouts, *sent, strict=True):
        assert sum(x.nbytes for x in parts[0]) == ranks[0][0].sent_bytes(need.layout)
        data, *descales = map(torch.cat, zip(*parts, strict=True))
        if weight.dim() == 3:
            step = packing.UnpackStack(ranks[0][0], need, layout)
        else:
            step, data = packing.Unpack(ranks[0][0], need, layout), data.view(layout.format.dtype)
        calls.append(Call(step, [data, *(descales or agreed[need] * 2)]))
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


def test_a_stack(run):
    weight = torch.randn(3, 128, 256) * torch.logspace(-3, 1, 3)[:, None, None]
    layouts = [
        replace(LAYOUTS[i], multiples=(1, 128), groups=Groups(3, 128, True)) for i in (1, 2, 6)
    ]
    layouts.append(Layout.parse("e4m3fn mx ceil T 16x32 swizzled stacked even:3x128"))
    for layout, results in zip(layouts, gathered_operands(run, weight, layouts), strict=True):
        held = Stored.of(weight.bfloat16(), layout.canonical())
        expected = ops.arrange(held.data, held.descales, str(layout))
        for ours, wanted in zip(results, expected, strict=True):
            assert torch.equal(ours.view(torch.uint8), wanted.view(torch.uint8)), layout


@pytest.mark.parametrize(("experts", "gains"), [((), [0, 1e-4, 2]), ((5,), [2])])
def test_past_amaxes_are_those_of_the_next_forward_pass(run, experts, gains):
    states = [(torch.rand(3, *experts, 1024), torch.rand(3, *experts) * gain) for gain in gains]
    [[pasts]] = run([Call(packing.Pasts(Delayed(16)), [x for state in states for x in state])])
    wanted = [history.advance(*state, torch.tensor(True), 16)[2][1] for state in states]
    assert torch.equal(pasts, torch.stack(wanted).flatten())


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
