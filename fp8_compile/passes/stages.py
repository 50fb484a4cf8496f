"""Running passes in stages, so that a missing or misplaced one fails loudly."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import fx

from fp8_compile._torch import inductor
from fp8_compile.errors import GraphError
from fp8_compile.ir.plan import Plan

log = logging.getLogger("fp8_compile")
OnGraph = Callable[[fx.Graph, Plan], None]


class Pass(NamedTuple):
    name: str
    run: OnGraph
    after: tuple[str, ...] = ()  # the passes whose work it relies on


class Stage(NamedTuple):
    name: str
    passes: list[Pass]
    invariant: OnGraph  # raises unless the stage has done its job


def run_stages(stages: Sequence[Stage], plan: Plan, graph: fx.Graph) -> None:
    done: set[str] = set()
    for stage in stages:
        for name, run, after in stage.passes:
            if missing := [each for each in after if each not in done]:
                raise GraphError(f"The pass {name!r} must run after {missing}. See pipeline.py.")
            with inductor.observed(graph, f"fp8_{name}"):
                run(graph, plan)
            done.add(name)
            if log.isEnabledFor(logging.DEBUG):
                log.debug("Graph after %s:\n%s", name, graph.python_code("self", verbose=True).src)
        stage.invariant(graph, plan)
    graph.lint()
