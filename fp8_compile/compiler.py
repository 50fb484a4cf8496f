"""Running Inductor with our stages in it, and keeping their findings beside its cache."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_compile import pipeline
from fp8_compile._torch import chunker, dynamo, inductor, nodes, patches, side_graphs
from fp8_compile.analysis.findings import Finding, findings
from fp8_compile.files import digest, source_digest, write_json
from fp8_compile.hardware.targets import Target
from fp8_compile.ir import ops
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import all_gemms
from fp8_compile.passes.lower.tune import Timer
from fp8_compile.passes.stages import Stage, log, run_stages


def compile_aside(module: fx.GraphModule, inputs: Sequence[Any], plan: Plan) -> Callable[..., Any]:
    """Compile a graph of our operators, untouched by the settings of one that is under way."""
    settings: dict[str, Any] = {"max_autotune": False, "triton.cudagraphs": False}
    settings |= dict.fromkeys(inductor.HOOKS)
    return Compiler(settings).run(module, inputs, plan)


def time_on_device(module: fx.GraphModule, plan: Plan) -> float:
    plan = dataclasses.replace(plan, verify=False)  # what wins is checked where it runs
    return side_graphs.time_graph(module, functools.partial(compile_aside, plan=plan))


@dataclass(frozen=True)
class Compiler:
    """How to run Inductor."""

    settings: dict[str, Any]
    inner_compile: Callable[..., Any] | None = None  # stands in for its code generation
    observe: Callable[[fx.Graph], None] | None = None  # is shown each rewritten joint graph
    timer: Timer | None = time_on_device
    joint: list[Stage] = dataclasses.field(default_factory=lambda: pipeline.JOINT)

    def run(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        plan: Plan,
        rewrite: inductor.GraphPass = lambda graph: None,
        cache_key: str | None = None,
    ) -> Callable[..., Any]:
        """Compile `module`, with `rewrite` on its joint graph, and lower our operators in it."""
        tunes = plan.target.native and inductor.setting(self.settings, "max_autotune")
        lower = functools.partial(
            run_stages, pipeline.partitioned(self.timer if tunes else None), plan
        )
        return inductor.compile_graph(
            module, inputs, self.settings, rewrite, lower, cache_key, self.inner_compile
        )


def operator_backend(
    target: Target, compiler: Compiler | None = None, verify: bool = False
) -> Callable[..., Any]:
    """A backend for a function that calls our operators itself, to test or time their kernels."""
    plan = dataclasses.replace(Plan.for_operators(target), verify=verify)
    return functools.partial((compiler or Compiler({})).run, plan=plan)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], plan: Plan, compiler: Compiler
) -> tuple[Callable[..., Any], list[Finding]]:
    """Compile a copy of Dynamo's graph that also takes `plan.added_inputs`."""
    overlaps = inductor.setting(compiler.settings, inductor.ASYNC_TP)
    plan = dataclasses.replace(plan, overlaps=overlaps)
    # One symbolic graph can be cached twice, with other GEMMs converted at other sizes.
    sizes = [x for x in inputs if isinstance(x, torch.SymInt) and plan.depends_on_sizes]
    key = digest(source_digest(), repr(plan), str(list(map(nodes.declared_maximum, sizes))))
    name = digest(key, dynamo.signature(module), str(list(map(nodes.size_hint, sizes))))
    findings_file = inductor.cache_directory() / "fp8_compile" / name
    # A cached graph passes through no pass, and so could not be logged.
    is_cached = not (compiler.inner_compile or log.isEnabledFor(logging.DEBUG))
    found: list[list[Finding]] = []

    def rewrite(graph: fx.Graph) -> None:
        if chunker.is_body(graph):  # its GEMMs were decided in the graph that it came from
            return
        is_outermost = nodes.is_outermost(graph)
        run_stages(compiler.joint if is_outermost else pipeline.NESTED, plan, graph)
        # The outermost graph's come first, because probes refer to them by position.
        found.insert(0 if is_outermost else len(found), findings(graph, plan.overlaps))
        if compiler.observe:
            compiler.observe(graph)
        for each in (graph, *(body.graph for body in chunker.bodies(graph))):
            for gemm in all_gemms(each):
                gemm.detach()

    @patches.costly_to_recompute([ops.matmul])
    def run_inductor() -> Callable[..., Any]:
        count = len(plan.state_inputs)
        added = [(f"fp8_{name}", i < count) for i, name in enumerate(plan.added_inputs)]
        copied = dynamo.copy_with_inputs(module, added)
        return compiler.run(copied, inputs, plan, rewrite, key if is_cached else None)

    compiled = run_inductor()
    if not found:  # AOTAutograd's cache had the graph
        if (kept := _load(findings_file)) is not None:
            return compiled, kept
        with inductor.without_autograd_cache():
            compiled = run_inductor()
    joined = [finding for group in found for finding in group]
    if is_cached:
        write_json(findings_file, [dataclasses.asdict(finding) for finding in joined])
    return compiled, joined


def _load(path: Path) -> list[Finding] | None:
    try:
        rows = json.loads(path.read_text(encoding="utf-8"))
        return [
            Finding(**row | {key: tuple(row[key]) for key in ("shape", "roles", "modelled")})
            for row in rows
        ]
    except (OSError, ValueError, TypeError, KeyError):
        return None
