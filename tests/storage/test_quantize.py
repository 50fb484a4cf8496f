"""The optimizer's compiled cast gives the bytes of the eager one."""

import ast
import math
import re
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import fp8_compile
from fp8_compile import compiler
from fp8_compile._torch.fsdp import RowShard
from fp8_compile.compiler import Compiler
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import session, together
from fp8_compile.storage import quantize
from tests.support.backends import Interpreted, quick
from tests.support.turns import in_turns

LAYOUTS = {
    "tensor": "e4m3fn tensor pow2 N 1x1",
    "row": "e4m3fn row pow2 N 1x1",
    "exact row": "e5m2 row exact N 1x1",
    "tiles": "e4m3fn 128x128 pow2 N 1x1",
    "mx": "e4m3fn mx ceil N 1x1",
    "nvfp4": "e2m1 16x16 e4m3 N 1x1",
}
MATRIX, STACK = (150, 200), (3, 40, 136)


@pytest.fixture
def codes(monkeypatch):
    """Has casts compiled for an H100 and interpreted. Yields their output code."""
    harness = Interpreted(lambda: None)
    monkeypatch.setattr(
        compiler, "Compiler", lambda settings: Compiler(settings, harness._generate)
    )
    with FakeTensorMode():  # without a GPU, torch 2.11 crashes if a brief thread enters the first
        pass
    monkeypatch.setattr(quantize, "detect", lambda device: TARGETS["h100"])
    yield harness.codes
    together._compiled.cache_clear()


def assert_same(found, wanted):
    assert (found.layout, found.columns) == (wanted.layout, wanted.columns)
    torch.testing.assert_close(found.parts[1:], wanted.parts[1:], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found.values(), wanted.values(), rtol=0, atol=0, equal_nan=True)
    assert not wanted.values().isfinite().all() or torch.equal(found.data, wanted.data)


@pytest.mark.parametrize(
    ("name", "shape"),
    in_turns(
        [(name, shape) for name in LAYOUTS for shape in (MATRIX, STACK)],
        always=[("tensor", STACK), ("row", MATRIX), ("nvfp4", MATRIX)],
    ),
    ids=str,
)
def test_each_layout(codes, name, shape):
    layout = Layout.parse(LAYOUTS[name])
    weight = torch.randn(shape) * torch.logspace(-6, 2, shape[-2])[:, None]
    for special in (0.0, torch.inf, torch.nan):
        weight[1, 5] = special
        [found] = quantize.quantize_each([(weight, layout, 0)], compiles=True)
        assert_same(found, Stored.of(weight, layout))
    assert len(codes) == 1


@pytest.mark.core
def test_exact_scales_are_rounded_before_they_are_inverted(codes):
    weight, layout = torch.randn(MATRIX), Layout.parse("e4m3fn row exact N 1x1")
    [found] = quantize.quantize_each([(weight, layout, 0)], compiles=True)
    assert_same(found, Stored.of(weight, layout))


@pytest.mark.parametrize(("name", "width"), [("tiles", 256), ("tiles", 320), ("nvfp4", 320)])
def test_a_stack_is_not_copied_at_four_bytes_an_element(codes, name, width):
    weight = torch.randn(2, 320, width)
    layout = Layout.parse(LAYOUTS[name])
    [found] = quantize.quantize_each([(weight, layout, 0)], compiles=True)
    assert_same(found, Stored.of(weight, layout))
    wide = re.findall(r"empty_strided_\w+\((\(.*?\)), \(.*?\), torch.\w+32\)", codes[0])
    assert 0 < max(math.prod(ast.literal_eval(shape)) for shape in wide) <= weight.numel() / 8


@pytest.mark.parametrize("name", in_turns(["tensor", "tiles", "nvfp4"], always=["tiles"]))
def test_a_shard_that_starts_inside_a_block(codes, monkeypatch, name):
    layout, whole = Layout.parse(LAYOUTS[name]), torch.randn(MATRIX)
    place = RowShard(Mock(size=lambda: 2, rank=lambda: 1), len(whole))
    monkeypatch.setattr(quantize, "_rows_of", lambda weight, dim: place)
    # The other rank's amaxes are larger, as their bits show.
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda amaxes, *_: amaxes.add_(2**22))
    eager, compiled = (
        next(quantize.quantize_each([(whole[75:].clone(), layout, 0)], compiles))
        for compiles in (False, True)
    )
    assert_same(compiled, eager)
    assert len(codes) == 1


def test_an_optimizer_compiles_once_for_each_shape_if_the_model_is_compiled(codes, monkeypatch):
    monkeypatch.setattr(session, "current", session.Session())
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2)))
    fp8_compile.quantize_parameters(model)
    optimizer = fp8_compile.with_master_weights(torch.optim.SGD(model.parameters(), 0.1))
    for run, compiles in [(model, 0), (quick(model, recipe="auto"), 1)]:
        for _ in range(2):
            run(torch.randn(16, 32)).square().mean().backward()
            optimizer.step()
        assert len(codes) == compiles
        for weight in model.parameters():
            master = optimizer.state[weight]["master_weight"]
            assert_same(weight.held, Stored.of(master, weight.held.layout))
