"""The tickets that tell probes when to measure, and that keep them in the graph."""

from typing import Any

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile.ir.builder import Builder, added_inputs, write_input
from fp8_compile.ir.plan import Plan


class Tickets:
    """Each direction's probes hand a ticket on. Writing the last one back keeps them all alive."""

    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.first = added_inputs(graph, plan)["ticket"]
        self.last = {False: self.first, True: self.first}  # by whether it is the backward pass's

    def append(self, builder: Builder, op: Any, index: int, backward: bool, *rest: Any) -> None:
        self.last[backward] = builder.call(op, self.last[backward], index, backward, *rest)
        nodes.pin(self.last[backward], backward=backward)

    def write_back(self) -> None:
        for backward, final in self.last.items():
            if final is not self.first:
                write_input(final.graph, self.first, final, backward=backward)
