"""The stages, and the passes of each in their order."""

import functools

from fp8_compile.analysis import invariants
from fp8_compile.passes import instrument
from fp8_compile.passes.decide import (
    chunks,
    collectives,
    convolutions,
    flatten,
    head,
    match,
    normalize,
    profit,
    select,
)
from fp8_compile.passes.lower import (
    epilogues,
    in_place,
    inline,
    launch,
    overlap,
    routed_amaxes,
    stored,
    tune,
    verify,
)
from fp8_compile.passes.memory import compress, recast, residuals, routing
from fp8_compile.passes.optimize import fuse, gather
from fp8_compile.passes.quantize import insert
from fp8_compile.passes.stages import Pass, Stage, run_stages

# fmt: off
# For each chunk of a head and its loss.
CHUNK = [Stage("chunk", [
    Pass("head", head.run),
    Pass("insert", insert.run, after=("head",)),
    Pass("simplify", fuse.simplify, after=("insert",)),
    Pass("fuse", fuse.run, after=("simplify",)),
], invariants.optimized)]
_on_a_chunk = functools.partial(run_stages, CHUNK)
# On the joint graph every spelling of a linear has become a GEMM and autocast has become casts.
# The partitioner runs afterwards, so what it saves for the backward pass is FP8.
JOINT = [
    Stage("decide", [
        Pass("collectives", collectives.run),
        Pass("normalize", normalize.run),
        Pass("convolutions", convolutions.run),
        Pass("match", match.run, after=("normalize", "convolutions")),
        Pass("select", select.run, after=("match",)),
        Pass("profit", profit.run, after=("select",)),
        Pass("flatten", flatten.run, after=("profit",)),
        Pass("chunks", functools.partial(chunks.run, convert=_on_a_chunk), after=("flatten",)),
        Pass("head", head.run, after=("chunks",)),
    ], invariants.decided),
    Stage("memory", [
        Pass("routing", routing.run, after=("flatten",)),
        Pass("residuals", residuals.run, after=("routing",)),
        Pass("compress", compress.run, after=("residuals",)),
        Pass("recast", recast.run, after=("compress",)),  # it counts what those two save
    ], invariants.dequantized_late),
    Stage("quantize", [
        Pass("insert", insert.run, after=("head", "recast")),
    ], invariants.quantized),
    Stage("instrument", [
        Pass("probe", instrument.probe, after=("insert",)),
    ], invariants.instrumented),
    Stage("optimize", [
        Pass("simplify", fuse.simplify, after=("probe",)),  # it drops the GEMMs that probes read
        Pass("gather", gather.run, after=("collectives", "simplify")),
        Pass("fuse", fuse.run, after=("gather",)),  # gather needs one layout in each cast
    ], invariants.optimized),
]
# For `advise`, which converts nothing.
SURVEY = [JOINT[0], Stage("instrument", [Pass("survey", instrument.survey)], invariants.quantized)]
# For the body of a control-flow operator.
NESTED = [
    Stage("decide", [JOINT[0].passes[0], Pass("match", match.run_nested)], invariants.decided),
]


def partitioned(timer: tune.Timer | None) -> list[Stage]:
    """The stage that runs after partitioning, on the forward and on the backward graph.

    Lowered earlier, casts would be recomputed in pieces. With a `timer`, our kernels are timed
    against their alternatives.
    """
    return [Stage("lower", [
        Pass("fuse_again", fuse.run_partitioned),
        Pass("expand", compress.expand),
        Pass("avoid_failed_calls", verify.avoid_failed_calls),
        Pass("overlap", overlap.run, after=("fuse_again", "expand", "avoid_failed_calls")),
        Pass("routed_amaxes", routed_amaxes.run, after=("fuse_again",)),
        Pass("stored", stored.run, after=("routed_amaxes",)),
        Pass("tune", functools.partial(tune.run, timer=timer), after=("overlap", "stored")),
        Pass("in_place", in_place.run),
        Pass("add_residuals", epilogues.add_residuals, after=("tune",)),
        Pass("launch", launch.run, after=("tune", "add_residuals")),
        Pass("epilogues", epilogues.run, after=("launch",)),
        Pass("widen", inline.widen, after=("epilogues",)),
        Pass("inline", inline.run, after=("in_place", "launch", "widen")),
        Pass("mark_kernels", verify.mark_kernels, after=("inline",)),
    ], invariants.lowered)]
# fmt: on
