"""Group the amaxes and casts of a partitioned graph into launches of the cast kernel.

    h = silu(g) * u                    a, b = launch(amax of silu(g) * u; amax of w)
    cast(h, scale(amax(h)))     ->     launch(cast of silu(g) * u by a; cast of w by b)
    cast(w, scale(amax(w)))

`h` is never written. A task joins the launch before it if its inputs are ready by then, as weights
always are, and shares a pass with a task that reads the same matrices.
"""

from collections.abc import Iterable

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named, value
from fp8_compile.analysis import pointwise, producers
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, Traces
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.passes.lower.programs import LaunchBuilder, Task

# More programs would hold many FP8 weights at once; more values in one would spill registers.
_MOST_PROGRAMS, _MOST_VALUES = 8, 2


def run(graph: fx.Graph, plan: Plan) -> None:
    if not (plan.target.native and plan.templates):
        return
    readers = [
        n
        for n in graph.nodes
        if n.target in producers.READERS and not n.meta.get(producers.BY_INDUCTOR)
    ]
    found = {
        source: producers.find_producer(source) for source in dict.fromkeys(map(argument, readers))
    }
    zeros: dict[torch.device, fx.Node] = {}
    taken: dict[torch.device, int] = {}
    traces: Traces = {}
    for tasks in _phases(found.values()):
        replacements = []  # made afterwards, because other tasks refer to the old nodes
        for anchor, groups in _batches(graph, tasks):
            builder, device = Builder(anchor, traces), value(argument(anchor)).device
            if device not in zeros:
                start = Builder(nodes.first_computation(graph), like=anchor)
                zeros[device] = start.call(
                    aten.full.default, [1], 0.0, dtype=torch.float32, device=device
                )
                taken[device] = 0
            launch = LaunchBuilder(builder, groups)
            taken[device] += launch.emit(zeros[device], taken[device])
            replacements += launch.replacements
        for old, new in replacements:
            old.replace_all_uses_with(new)
    for device, node in zeros.items():  # one fill for all the maxima of the graph
        node.update_arg(0, [max(taken[device], 1)])
        with nodes.faking(value(node)):
            node.meta["val"] = value(node).new_empty(node.args[0])
    nodes.sort_topologically(graph)  # a scale now comes with its cast, which may be later
    graph.eliminate_dead_code()


def _phases(found: Iterable[producers.Producer]) -> tuple[list[Task], ...]:
    first_amaxes, amaxes, casts = [], [], []
    for producer in found:
        users = list(producer.source.users)
        own = [Task(producer, cast=user) for user in users if user.target is ops.cast]
        first_amaxes += [Task(producer, amaxes=[u]) for u in users if u.target is ops.delayed_amax]
        waited_for = [user for user in users if user.target is ops.amax]
        if own:
            own[0].amaxes = [
                a for a in waited_for if named(a).dim is None and not producers.feeds_a_scale(a)
            ]
            own[0].sums = list(filter(producers.sums_rows, users))
            waited_for = [amax for amax in waited_for if amax not in own[0].amaxes]
        amaxes += [Task(producer, amaxes=waited_for)] if waited_for else []
        casts += own
    return first_amaxes, amaxes, casts


def _batches(graph: fx.Graph, tasks: list[Task]) -> Iterable[tuple[fx.Node, list[list[Task]]]]:
    order = Order(graph)

    def start(task: Task) -> fx.Node:
        return task.cast or min(task.amaxes, key=order.__getitem__)

    batches: list[tuple[fx.Node, list[list[Task]]]] = []
    for task in sorted(tasks, key=lambda task: order[start(task)]):
        anchor, groups = batches[-1] if batches else (start(task), [])
        is_ready = groups and _can_join(task, groups[0][0], order, anchor)
        shared = next((group for group in groups if _shares_a_pass(task, group)), None)
        if is_ready and shared:
            shared.append(task)
        elif is_ready and len(groups) < _MOST_PROGRAMS:
            groups.append([task])
        else:
            batches.append((start(task), [[task]]))
        for each in task.inputs():
            order.hoist(each, before=batches[-1][0])
    return batches


def _can_join(task: Task, first: Task, order: Order, anchor: fx.Node) -> bool:
    def is_ready(node: fx.Node) -> bool:
        is_free = pointwise.is_view(node) or isinstance(value(node), torch.SymInt)
        return order[node] < order[anchor] or (is_free and all(map(is_ready, node.all_input_nodes)))

    ours, theirs = (value(each.producer.source) for each in (task, first))
    return ours.device == theirs.device and all(map(is_ready, task.inputs()))


def _shares_a_pass(task: Task, group: list[Task]) -> bool:
    ours, theirs = task.producer, group[0].producer
    may_be_skipped = task.skip_if_history or group[0].skip_if_history
    if len(group) >= _MOST_VALUES or ours.source is theirs.source or may_be_skipped:
        return False
    smaller, larger = sorted((set(each.full_leaves) for each in (ours, theirs)), key=len)
    return smaller <= larger and str(value(ours.source).shape) == str(value(theirs.source).shape)
