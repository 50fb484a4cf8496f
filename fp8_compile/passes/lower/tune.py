"""Under max-autotune, time each of our choices against the alternative, on the device.

Our casts run against Inductor's, and our GEMM against the vendor's.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import named, set_argument, size_hint, value
from fp8_compile.analysis.casts import BY_INDUCTOR, READERS
from fp8_compile.analysis.producers import find_producer
from fp8_compile.hardware.targets import TRITON, VENDOR
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan

Timer = Callable[[fx.GraphModule, Plan], float]
_DERIVED = (*READERS, ops.choose_amax)


def run(graph: fx.Graph, plan: Plan, timer: Timer | None) -> None:
    if timer is None:
        return
    timed: dict[str, float] = {}

    def seconds(members: Iterable[fx.Node], plan: Plan) -> float:
        module = _extract(graph, set(members))
        inputs = [value(node) for node in module.graph.find_nodes(op="placeholder")]
        strides = [each.stride() for each in inputs if isinstance(each, Tensor)]
        key = f"{module.code} {inputs} {strides} {plan.templates}"
        if key not in timed:  # layers repeat
            timed[key] = timer(module, plan)
        return timed[key]

    without_templates = dataclasses.replace(plan, templates=False)
    for source in dict.fromkeys(argument(n) for n in graph.nodes if n.target in READERS):
        readers = [user for user in source.users if user.target in READERS]
        members = {step.node for step in find_producer(source).steps} | _with_derived(readers)
        members |= {argument(node) for node in members if node.target is operator.getitem}
        if plan.templates and seconds(members, without_templates) < seconds(members, plan):
            for reader in readers:
                reader.meta[BY_INDUCTOR] = True
    for gemm in (x for x in graph.nodes if x.target is ops.matmul and named(x).kernel == VENDOR):
        if any(layout.is_viewed or layout.format.bits == 4 for layout in ops.layouts_of(gemm)):
            continue  # ours takes neither
        vendor = seconds([gemm], plan)
        set_argument(gemm, "kernel", TRITON)
        if seconds([gemm], plan) >= vendor:
            set_argument(gemm, "kernel", VENDOR)


def _even_ends(part: fx.Graph, node: fx.Node) -> fx.Node:
    """For timing a GEMM or a cast of groups, whose ends cannot be made up like other inputs."""
    ends, left = value(named(node).ends), node.target is ops.matmul and ops.Matmul.of(node).left
    (count,), is_along = ends.shape, bool(left and left.transposed)
    multiple = left.multiples[1] if left and is_along else 1
    size = size_hint(value(argument(node)).shape[is_along]) // count // multiple * multiple
    like = {"dtype": torch.int32, "device": ends.device}
    numbers = part.call_function(aten.arange.start, (1, count + 1), like)
    return part.call_function(aten.mul.Tensor, (numbers, size))


def _with_derived(readers: list[fx.Node]) -> set[fx.Node]:
    found = set(readers)
    for node in readers:
        is_cast = node.target is ops.cast
        users = [user for user in node.users if is_cast or user.target is ops.choose_amax]
        found |= set(users) if is_cast else _with_derived(users)
    return found


def _extract(graph: fx.Graph, members: set[fx.Node]) -> fx.GraphModule:
    """A graph of `members` alone, with names that do not depend on where they stood."""
    part = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    ordered = [node for node in graph.nodes if node in members]
    for outside in dict.fromkeys(
        n for each in ordered for n in each.all_input_nodes if n not in members
    ):
        copies[outside] = part.placeholder(f"input_{len(copies)}")
        copies[outside].meta["val"] = value(outside)
    # Readers of the same groups must keep one node for them, to share a pass.
    grouped = {named(x).ends: x for x in ordered if x.target in (*READERS, ops.matmul)}
    copies |= {ends: _even_ends(part, node) for ends, node in grouped.items() if ends}
    for node in ordered:
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = part.create_node("call_function", node.target, arguments, keywords)
    ours = [n for n in ordered if n.target in (*_DERIVED, ops.matmul) or _unpacks_a_cast(n)]
    part.output(tuple(copies[node] for node in ours if not set(node.users) <= members))
    return fx.GraphModule({}, part)


def _unpacks_a_cast(node: fx.Node) -> bool:
    return any(each.target is ops.cast for each in node.all_input_nodes)
