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
from fp8_compile.ir.builder import Builder, Order, Traces, replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.passes.lower.programs import LaunchBuilder, Task

# More programs would hold many FP8 weights at once; more values in one would spill registers.
_MOST_PROGRAMS, _MOST_VALUES = 8, 2


def run(graph: fx.Graph, plan: Plan) -> None:
    if not (plan.target.native and plan.templates):
        return
    _split_delayed_amaxes(graph)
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
        if replacements:  # a scale now comes with its cast, which may be later
            nodes.sort_topologically(graph)
    for device, node in zeros.items():  # one fill for all the maxima of the graph
        node.update_arg(0, [max(taken[device], 1)])
        with nodes.faking(value(node)):
            node.meta["val"] = value(node).new_empty(node.args[0])
    graph.eliminate_dead_code()


def _split_delayed_amaxes(graph: fx.Graph) -> None:
    """Choose between the past and the current amax apart from finding the latter."""
    for node in graph.find_nodes(op="call_function", target=ops.delayed_amax):
        given, builder = named(node), Builder(node)
        amaxes = (n for n in given.x.users if n.target is ops.amax and named(n).dim is None)
        current = next(amaxes, None) or builder.call(ops.amax, given.x, None)
        replace(node, builder.call(ops.past_or_current, given.past, current, given.role))


def _guessed_amax(cast: fx.Node) -> fx.Node | None:
    """The amax that `cast` need not wait for, as its one scale can be guessed."""
    scales, layouts = named(cast).scales, ops.layouts_of(cast)
    if len(scales) != len(layouts) or len(set(scales)) != 1 or scales[0].target is not ops.scale:
        return None
    used = named(scales[0]).amax
    return named(used).current if used.target in (ops.past_or_current, ops.speculate) else None


def _phases(found: Iterable[producers.Producer]) -> tuple[list[Task], ...]:
    """The amaxes that casts wait for; the casts; and those that wait for a guess to be checked."""
    amaxes, casts, after_guesses = list[Task](), list[Task](), list[Task]()
    for producer in found:
        users = list(producer.source.users)
        own = [Task(producer, cast=user) for user in users if user.target is ops.cast]
        waited_for = [user for user in users if user.target is ops.amax]
        if own:
            own[0].sums = list(filter(producers.sums_rows, users))
        for task in own:
            if task.cast and (amax := _guessed_amax(task.cast)) in waited_for:
                task.amaxes.append(waited_for.pop(waited_for.index(amax)))
                after_guesses += [other for other in own if other is not task]
                own = [task]
                break
        amaxes += [Task(producer, amaxes=waited_for)] if waited_for else []
        casts += own
    return amaxes, casts, after_guesses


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
    if len(group) >= _MOST_VALUES or ours.source is theirs.source:
        return False
    smaller, larger = sorted((set(each.full_leaves) for each in (ours, theirs)), key=len)
    return smaller <= larger and str(value(ours.source).shape) == str(value(theirs.source).shape)
