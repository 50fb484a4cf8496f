"""debug_sqnr: its numbers, its log and its exports."""

import json
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.ir import ops
from fp8_compile.ir.ops import probes
from fp8_compile.numerics import accuracy
from tests.support import oracle
from tests.support.backends import quick, quick_backend, real, step

pytestmark = pytest.mark.core


@pytest.fixture
def log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fp8_compile").addHandler(handler)
    logging.getLogger("fp8_compile.sqnr").setLevel(logging.INFO)
    yield lines
    logging.getLogger("fp8_compile").removeHandler(handler)


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_sqnr_is_that_of_each_gemm(name, log):
    layer = nn.Linear(70, 40, bias=False)
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Identity(), layer))
    compiled = torch.compile(
        model, backend=quick_backend(recipe=name, debug_sqnr=True), fullgraph=True
    )
    expected = []
    for _ in range(3):
        x, grad = torch.rand(50, 70), torch.randn(50, 40)
        step(model, compiled, x, grad)
        pairs = zip(
            step(layer, layer, x, grad), oracle.linear(x, layer.weight, grad, name), strict=True
        )
        expected.append([oracle.sqnr(*pair) for pair in pairs])
    for record, values in zip(fp8_compile.report().gemms, zip(*expected, strict=True), strict=True):
        got = record.sqnr_db, record.mean_sqnr_db, record.worst_sqnr_db
        assert got == pytest.approx((values[-1], sum(values) / 3, min(values)), abs=1e-3)
        assert f"fqn: 1.1, gemm_name: {record.gemm}, sqnr: {values[-1]:.1f}" in log[-3:]
    assert len(log) == 9


def test_shares_that_underflow_and_saturate():
    layer, x, grad = nn.Linear(32, 16, bias=False), torch.ones(8, 32), torch.ones(8, 16)
    layer.weight.data.fill_(0.3)
    compiled = quick(layer, recipe="delayed", debug_sqnr=True)
    step(layer, compiled, x, grad)
    fp8_compile.reset()
    x[0], x[1], x[2], x[3] = 1e-9, -1e-9, 1.5, 0
    step(layer, compiled, x, grad)
    output, _, grad_weight = fp8_compile.report().gemms
    assert output.underflow == {"input": 0.25, "weight": 0}
    assert output.saturation == {"input": 0.125, "weight": 0}
    assert grad_weight.saturation == {"input": 0.125, "grad_output": 0}


def test_turning_it_on_changes_no_result():
    model, x = FeedForward(32, 64).bfloat16(), torch.randn(16, 32).bfloat16()
    plain = step(model, real(model, recipe="mxfp8"), x, x)
    assert all(
        map(torch.equal, step(model, real(model, recipe="mxfp8", debug_sqnr=True), x, x), plain)
    )
    assert [record.sqnr_db > 20 for record in fp8_compile.report().gemms] == [True] * 9


def test_off_it_adds_no_node():
    layer, graphs = nn.Linear(32, 32), []
    quick(layer, graphs=graphs)(torch.randn(8, 32)).sum().backward()
    targets = {node.target for graph in graphs for node in graph.graph.nodes}
    assert ops.matmul in targets
    assert not targets & {probes.probe, probes.keep_for_probe, torch.ops.aten.mm.default}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_third_step_runs_the_reference(reentrant, monkeypatch):
    measured = []
    monkeypatch.setattr(
        probes, "measure", lambda *args: measured.append(1) or accuracy.measure(*args)
    )
    model, counts = nn.Sequential(nn.Tanh(), nn.Linear(32, 32)), []
    compiled = quick(model, debug_sqnr=3)
    for _ in range(7):
        x = torch.randn(8, 32, requires_grad=True)
        y = compiled(x) if reentrant is None else checkpoint(compiled, x, use_reentrant=reentrant)
        y.backward(x.detach())
        counts.append(len(measured))
    assert counts == [3, 3, 3, 6, 6, 6, 9]
    assert all(record.worst_sqnr_db > 20 for record in fp8_compile.report().gemms)


def test_each_block_has_its_own_records():
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(32, 32)) for name in ("a", "b")})
    model["b"][0].weight.data[0, 0] = 1e6
    backend, x = quick_backend(debug_sqnr=True), torch.randn(8, 32) * (torch.arange(32) > 0)
    fp8_compile.register(model)
    with torch.no_grad():
        for block in model.values():
            torch.compile(block, backend=backend)(x)
    healthy, outlier = fp8_compile.report().gemms
    assert (healthy.fqn, outlier.fqn) == ("a.0", "b.0")
    assert healthy.sqnr_db > 25 and outlier.sqnr_db < 1 and outlier.underflow["weight"] > 0.99


def test_exports():
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(8, 32)
    compiled = quick(model, debug_sqnr=True)
    step(model, compiled, x, x)
    step(model, compiled, x, x * torch.nan)
    report = fp8_compile.report()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in report.to_jsonl().splitlines()]
    assert [(row["version"], row["gemm"], row["samples"]) for row in rows] == [
        (1, "output", 2),
        (1, "grad_input", 1),
        (1, "grad_weight", 1),
    ]
    assert rows[1]["sqnr_db"] is None and rows[1]["mean_sqnr_db"] > 20
    assert report.to_dicts()[0]["sqnr_db"] == report.scalars()["fp8/sqnr_db/0.weight/output"] > 25
    assert f"{report.gemms[0].sqnr_db:.1f} dB" in str(report)


def test_a_step_is_counted_once_however_often_a_layer_runs_in_it():
    layer, other = (
        nn.Sequential(nn.Linear(32, 32)),
        nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)),
    )
    first, second = quick(layer, debug_sqnr=2), quick(other, debug_sqnr=2)
    x, measured = torch.randn(8, 32, requires_grad=True), []
    for _ in range(5):
        fp8_compile.reset()
        second(first(first(x))).sum().backward()
        measured.append([g.samples for g in fp8_compile.report().gemms if g.gemm == "grad_weight"])
    assert measured[1:] == [[0, 0, 0], [2, 1, 1]] * 2
    assert sum("sqnr_db" in name for name in fp8_compile.report().scalars()) == 9
