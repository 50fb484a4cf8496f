"""The report says all that stays in high precision, and says it briefly."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_compile
from fp8_compile import Fp8Warning, GemmRecord, Report
from fp8_compile.cli.terminal import report_data
from fp8_compile.runtime import names
from tests.runtime.test_running import Block
from tests.support import oracle
from tests.support.backends import quick, quick_backend


def compiled_blocks(count, **options):
    model, backend = nn.Sequential(*(Block() for _ in range(count))), quick_backend(**options)
    fp8_compile.register(model)
    for block in model:
        block.compile(backend=backend)
    return model


def rows():
    return [
        line.split("  ")[0].strip()
        for line in str(fp8_compile.report()).splitlines()
        if " x 32" in line
    ]


@pytest.mark.core
@pytest.mark.parametrize("limit", ["recompile_limit", "accumulated_recompile_limit"])
@torch.no_grad()
def test_calls_past_the_recompile_limit_are_reported(limit):
    model, other = Block(), nn.ModuleDict({"other": Block()})
    compiled = quick(model, dynamic=False)
    with torch._dynamo.config.patch({limit: 2}):
        quick(lambda x: other["other"](x))(torch.randn(8, 32))
        for count in (8, 16):
            compiled(torch.randn(count, 32))
        assert "recompile" not in str(fp8_compile.report()), "it is at the limit, not past it"
        x = torch.randn(24, 32)
        with pytest.warns(fp8_compile.Fp8Warning, match=f"hit its {limit} in forward"):
            assert torch.equal(compiled(x), model(x))
    report = fp8_compile.report()
    assert [bool(record.past_recompile_limit) for record in report.gemms] == [False, True]
    for text in (str(report), report.to_html()):
        assert "only in the calls that were compiled" in text and "recompile_limit" in text


@torch.no_grad()
def test_blocks_that_never_reach_the_backend_are_named():
    model = nn.Sequential(Block(), Block(), Block())
    fp8_compile.register(model)
    for block in model[:2]:
        block.compile(backend=quick_backend())
    model[0](torch.randn(8, 32))
    assert {path[0] for path in fp8_compile.report().uncompiled} == {"1"}


def test_convolutions_are_listed_as_not_converted():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 8, 3), nn.Linear(16, 32))
    quick(model)(torch.randn(2, 3, 16, 16)).sum().backward()
    kept = [(x.parameter, x.reason[:13]) for x in fp8_compile.report().gemms if not x.converted]
    assert kept == [("0.weight", "a convolution"), ("1.weight", "a convolution")]


@torch.no_grad()
def test_repeated_layers_share_a_row_unless_they_fare_differently():
    compiled_blocks(4, skip="2")(torch.randn(8, 32))
    assert rows() == ["*.proj (3)", "2.proj"] and len(fp8_compile.report().gemms) == 4


def test_a_shared_row_shows_the_worst_sqnr():
    record = GemmRecord("", "output", (8, 32, 32), True, recipe="rowwise", kernel="emulated")
    for sqnrs, shown in [((30.0, 0.0, None), " 0.0 dB"), ((30.0, math.nan), "nan dB")]:
        records = [replace(record, fqn=f"{i}.up", sqnr_db=x) for i, x in enumerate(sqnrs)]
        assert shown in str(Report(records))


@torch.no_grad()
def test_several_weights_of_one_module_are_told_apart():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = (nn.Parameter(torch.randn(32, 32)) for _ in range(2))

        def forward(self, x):
            return F.linear(x, self.gate) * F.linear(x, self.up)

    quick(nn.Sequential(Gated(), nn.Linear(32, 32)))(torch.randn(8, 32))
    assert rows() == ["0.gate", "0.up", "1"]


@torch.no_grad()
def test_a_skip_that_matches_every_layer_warns_at_the_first_block():
    model = compiled_blocks(3, skip="proj")
    model.append(nn.Linear(32, 8))  # which no graph will take
    with pytest.warns(Fp8Warning, match="each of its 3 compiled layers matches a skip pattern"):
        model[0](torch.randn(8, 32))


@pytest.mark.core
@pytest.mark.parametrize("transform", ["grad", "vjp", "vmap of grad"])
def test_a_weight_is_known_inside_a_functional_transform(transform):
    weight, x = torch.randn(32, 32), torch.randn(16, 32)

    def loss(weight, x):
        output = F.linear(x, weight)
        return output.square().sum(), output

    grad = torch.func.grad(loss, has_aux=True)
    function = {
        "grad": grad,
        "vjp": lambda weight, x: torch.func.vjp(loss, weight, x)[0],
        "vmap of grad": torch.func.vmap(grad, (None, 0)),
    }[transform]
    first, output = quick(function)(weight, x)
    oracle.assert_matches(output, oracle.linear(x, weight, x)[0])
    assert oracle.sqnr(function(weight, x)[0], first) > 25
    assert fp8_compile.report().gemms[0].converted


@pytest.mark.parametrize("replaces_weights", [False, True])
@torch.no_grad()
def test_a_registered_model_is_listed_once_for_all_its_blocks(replaces_weights, monkeypatch):
    model, listed, real = compiled_blocks(20), [], names.Directory
    monkeypatch.setattr(names, "Directory", lambda module: listed.append(module) or real(module))
    for block in model:
        if replaces_weights:  # as FSDP2 does
            block.proj.weight = nn.Parameter(torch.randn(32, 32))
        block(torch.randn(8, 32))
    assert listed.count(model) == 1
    assert [x.fqn for x in fp8_compile.report().gemms] == [f"{i}.proj" for i in range(20)]


@torch.no_grad()
def test_names_follow_a_model_that_changes_after_it_has_run():
    model = compiled_blocks(3)
    model[0](torch.randn(8, 32))
    del model[1]
    model[1](torch.randn(8, 32))
    assert [x.fqn for x in fp8_compile.report().gemms] == ["0.proj", "1.proj"]


def test_the_headline_counts_only_gemms_that_have_a_weight():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.into, self.out = nn.Linear(16, 16), nn.Linear(16, 16)
            self.conv = nn.Conv1d(16, 16, 3, padding=1, groups=16)

        def forward(self, x):
            x = self.conv(self.into(x))
            return self.out(x @ x.mT)

    quick(Mixer(), skip="out")(torch.randn(2, 16, 16, requires_grad=True)).sum().backward()
    report = fp8_compile.report()
    expected = "3 of 6 GEMMs in FP8 (not counting 4 without a weight matrix)"
    assert str(report).startswith(expected) and f"<h1>{expected}</h1>" in report.to_html()
    assert report_data(report)["weight_gemms"] == {"converted": 3, "total": 6}
