"""A pass that is missing, misplaced or idle stops the compile, and is never reported as FP8."""

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile import Fp8Error, pipeline
from fp8_compile.analysis.findings import findings
from fp8_compile.passes.stages import Pass, run_stages
from tests.passes.test_passes import changed, compile_with

STAGES = [*pipeline.JOINT, *pipeline.partitioned(None)]
PASSES = [each for stage in STAGES for each in stage.passes]
IDLE = {
    "match": "is undecided",
    "select": "is undecided",
    "flatten": "is still batched",
    "insert": "is not in FP8",
    "probe": "is not probed",
    "fuse": "is not merged",
    "inline": "is not lowered",
    "mark_kernels": "would run unchecked",
}


class Batched(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 16))

    def forward(self, x):
        return torch.bmm(x, self.weight.expand(2, -1, -1))


class Captured(Exception):
    pass


@pytest.fixture(scope="module")
def run():
    """Runs stages on a fresh copy of one joint graph, and gives that copy."""
    captured = []

    def capture(graph, plan):
        captured.extend([graph, plan])
        raise Captured

    stages = changed(pipeline.JOINT, "collectives", lambda _: [Pass("capture", capture)])
    with pytest.raises(Exception, match="Captured"):
        compile_with(stages, Batched(), torch.randn(2, 8, 32, requires_grad=True), debug_sqnr=True)
    graph, plan = captured

    def run(stages):
        copy = torch.fx.Graph()
        copy.output(copy.graph_copy(graph, {}))
        run_stages(stages, plan, copy)
        return copy

    return run


def test_all_the_stages_together_pass(run):
    assert [each.kernel for each in findings(run(pipeline.JOINT))] == ["vendor"] * 3
    assert any(node.target is torch.ops.aten._scaled_mm.default for node in run(STAGES).nodes)


@pytest.mark.parametrize("name", [each.name for each in PASSES])
def test_leaving_out_a_pass_fails(run, name):
    with pytest.raises(Fp8Error, match=f"after .*'{name}'|{IDLE.get(name, '$^')}"):
        run(changed(STAGES, name, lambda _: []))


@pytest.mark.parametrize(
    ("late", "early"), [(each, name) for each in PASSES for name in each.after], ids=lambda x: x[0]
)
def test_running_a_pass_too_early_fails(run, late, early):
    stages = changed(changed(STAGES, late.name, lambda _: []), early, lambda each: [late, each])
    with pytest.raises(Fp8Error, match=f"'{late.name}' must run after"):
        run(stages)


@pytest.mark.parametrize("name", IDLE)
def test_a_pass_that_does_nothing_breaks_its_stages_invariant(run, name):
    with pytest.raises(Fp8Error, match=IDLE[name]):
        run(changed(STAGES, name, lambda each: [each._replace(run=lambda graph, plan: None)]))


def test_the_report_claims_no_fp8_that_was_not_emitted():
    compile_with(pipeline.JOINT[:1], nn.Linear(32, 16), torch.randn(8, 32, requires_grad=True))
    records = fp8_compile.report().gemms
    assert [(each.converted, each.recipe, each.kernel) for each in records] == [
        (False, None, None)
    ] * 3
