"""The passes in their order, and Inductor around them."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from fp8_compile._torch import dynamo, inductor, nodes, timing
from fp8_compile.files import write_json
from fp8_compile.hardware.targets import Target
from fp8_compile.ir import lowerings, matches  # noqa: F401
from fp8_compile.ir.matches import Finding
from fp8_compile.ir.plan import Plan
from fp8_compile.passes.decide import collectives, flatten, match, normalize, profit, select
from fp8_compile.passes.instrument import probe, survey
from fp8_compile.passes.lower import histories, inline, launch, tune
from fp8_compile.passes.memory import compress, recast, residuals
from fp8_compile.passes.optimize import fuse, gather, simplify, verify
from fp8_compile.passes.quantize import experts, insert

log = logging.getLogger("fp8_compile")
Pass = Callable[[fx.Graph, Plan], None]

# On the joint graph every spelling of a linear has become a GEMM and autocast has become casts.
# The partitioner runs afterwards, so what it saves for the backward pass is FP8.
JOINT_PASSES: dict[str, Pass] = {
    "collectives": collectives.run,  # first, so that it sees only the user's own
    "normalize": normalize.run,
    "match": match.run,
    "select": select.run,
    "profit": profit.run,
    "flatten": flatten.run,
    "residuals": residuals.run,
    "compress": compress.run,
    "memory": recast.run,  # after those two, which change what the backward pass has
    "insert": insert.run,
    "experts": experts.run,
    "probe": probe.run,  # before simplify, which replaces the nodes that matches point to
    "simplify": simplify.run,
    "gather": gather.run,  # before fuse, while each cast has one layout
    "fuse": fuse.run,
    "verify": verify.run,
}
NESTED_PASSES = {name: JOINT_PASSES[name] for name in ("collectives", "match")}
SURVEY_PASSES = {
    name: JOINT_PASSES[name] for name in ("collectives", "normalize", "match", "select", "flatten")
} | {"survey": survey.run}
# Lowering waits until after partitioning, or the partitioner would recompute pieces of casts.
PREPARING_PASSES: dict[str, Pass] = {
    "fuse again": fuse.run_partitioned,
    "expand": compress.run_partitioned,
}
LOWERING_PASSES: dict[str, Pass] = {
    "histories": histories.run,
    "launch": launch.run,
    "lower": inline.run,
}


def time_on_device(module: fx.GraphModule, plan: Plan) -> float:
    settings: dict[str, Any] = {"max_autotune": False, "triton.cudagraphs": False}
    settings |= dict.fromkeys(inductor.HOOKS)  # or they would be those of the graph under way
    return timing.time_graph(
        module, functools.partial(compile_operators, plan=plan, compiler=Compiler(settings))
    )


@dataclass(frozen=True)
class Compiler:
    """How to run Inductor."""

    settings: dict[str, Any]
    inner_compile: Callable[..., Any] | None = None  # stands in for its code generation
    observe: Callable[[fx.Graph], None] | None = None  # is shown each rewritten joint graph
    timer: tune.Timer | None = time_on_device
    joint: dict[str, Pass] = dataclasses.field(default_factory=lambda: JOINT_PASSES)

    def partitioned_passes(self, plan: Plan) -> dict[str, Pass]:
        tuning: dict[str, Pass] = {}
        if self.timer and plan.target.native and inductor.setting(self.settings, "max_autotune"):
            tuning["tune"] = functools.partial(tune.run, timer=self.timer)
        return PREPARING_PASSES | tuning | LOWERING_PASSES


def compile_operators(
    module: fx.GraphModule, inputs: Sequence[Any], plan: Plan, compiler: Compiler
) -> Callable[..., Any]:
    """Compile a graph that calls our operators itself, to test or time their kernels."""
    return inductor.compile_graph(
        module,
        inputs,
        compiler.settings,
        joint_pass=lambda graph: None,
        partitioned_pass=functools.partial(_run, compiler.partitioned_passes(plan), plan),
        cache_key=None,
        inner_compile=compiler.inner_compile,
    )


def operator_backend(target: Target, compiler: Compiler | None = None) -> Callable[..., Any]:
    plan = Plan.for_operators(target)
    return functools.partial(compile_operators, plan=plan, compiler=compiler or Compiler({}))


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], plan: Plan, compiler: Compiler
) -> tuple[Callable[..., Any], list[Finding]]:
    """Compile a copy of Dynamo's graph that also takes `plan.added_inputs`."""
    key = _digest(_source_digest(), repr(plan))
    findings_file = (
        inductor.cache_directory() / "fp8_compile" / _digest(key, dynamo.signature(module))
    )
    # A cached graph passes through no pass, and so could not be logged.
    is_cached = not (compiler.inner_compile or log.isEnabledFor(logging.DEBUG))
    found: list[list[Finding]] = []

    def rewrite(graph: fx.Graph) -> None:
        is_outermost = nodes.is_outermost(graph)
        _run(compiler.joint if is_outermost else NESTED_PASSES, plan, graph)
        ordered = sorted((m for _, m in matches.matches(graph)), key=lambda m: m.index)
        # The outermost graph's come first, because probes refer to them by position.
        found.insert(0 if is_outermost else len(found), [matches.finding(m) for m in ordered])
        if compiler.observe:
            compiler.observe(graph)
        matches.detach_all(graph)

    def run_inductor() -> Callable[..., Any]:
        state = set(plan.state_inputs)
        added = [(f"fp8_{name}", name in state) for name in plan.added_inputs]
        return inductor.compile_graph(
            dynamo.copy_with_inputs(module, added),
            inputs,
            compiler.settings,
            joint_pass=rewrite,
            partitioned_pass=functools.partial(_run, compiler.partitioned_passes(plan), plan),
            cache_key=key if is_cached else None,
            inner_compile=compiler.inner_compile,
        )

    compiled = run_inductor()
    if not found:  # AOTAutograd's cache had the graph
        if (findings := _load(findings_file)) is not None:
            return compiled, findings
        with inductor.without_autograd_cache():
            compiled = run_inductor()
    findings = [finding for group in found for finding in group]
    if is_cached:
        write_json(findings_file, [dataclasses.asdict(finding) for finding in findings])
    return compiled, findings


def _run(passes: dict[str, Pass], plan: Plan, graph: fx.Graph) -> None:
    for name, run in passes.items():
        run(graph, plan)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("Graph after %s:\n%s", name, graph.python_code("self", verbose=True).src)
    graph.lint()


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])
    return _digest(*(path.read_text(encoding="utf-8") for path in sources))


def _load(path: Path) -> list[Finding] | None:
    try:
        rows = json.loads(path.read_text(encoding="utf-8"))
        return [
            Finding(**row | {key: tuple(row[key]) for key in ("shape", "roles", "modelled")})
            for row in rows
        ]
    except (OSError, ValueError, TypeError, KeyError):
        return None
