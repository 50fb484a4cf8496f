"""Group the amaxes and casts of a partitioned graph into launches of the cast kernel.

    h = silu(g) * u                    a, b = launch(amax of silu(g) * u; amax of w)
    cast(h, amax(h))            ->     launch(cast of silu(g) * u by a; cast of w by b)
    cast(w, amax(w))

`h` is never written. A task joins the launch before it if its inputs are ready by then, as weights
always are, and shares a pass with a task that reads the same matrices.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named, value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.casts import BY_INDUCTOR, READERS, chosen_amax, passes_over, sums_rows
from fp8_compile.analysis.producers import Producer, extent_of, find_producer
from fp8_compile.analysis.products import own_product, takes_epilogues
from fp8_compile.analysis.writers import find_writer
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, Traces, erase_unused, replace
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout, hadamard_dim
from fp8_compile.passes.lower.programs import LaunchBuilder, Task

# More programs would hold many FP8 weights at once; more values in one would spill registers.
_MOST_PROGRAMS, _MOST_VALUES = 8, 2


def run(graph: fx.Graph, plan: Plan) -> None:
    if not (plan.target.native and plan.templates):
        return
    launcher = _Launcher(graph)
    _launch_writers(graph, launcher)
    sources = dict.fromkeys(map(argument, _readers(graph)))
    for tasks in _phases(map(find_producer, sources)):
        replacements = []  # made afterwards, because other tasks refer to the old nodes
        for anchor, groups in _batches(graph, tasks, takes_epilogues(plan)):
            replacements += launcher.add(anchor, groups)
        for old, new in replacements:
            old.replace_all_uses_with(new)
        if replacements:  # a chosen amax now comes with its cast, which may be later
            nodes.sort_topologically(graph)
    launcher.size_zeros()
    graph.eliminate_dead_code()


class _Launcher:
    """Adds launches. One fill on each device gives the zeros that all their maxima start from."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.traces = graph, Traces()
        self.zeros: dict[torch.device, fx.Node] = {}
        self.taken: Counter[torch.device] = Counter()

    def add(self, anchor: fx.Node, groups: list[list[Task]]) -> list[tuple[fx.Node, fx.Node]]:
        """Put a launch before `anchor`. Returns each old node with the one that replaces it."""
        device = value(argument(anchor)).device
        if device not in self.zeros:
            start = Builder(nodes.first_computation(self.graph), like=anchor)
            self.zeros[device] = start.call(
                aten.full.default, [1], 0.0, dtype=torch.float32, device=device
            )
        launch = LaunchBuilder(Builder(anchor, self.traces), groups)
        self.taken[device] += launch.emit(self.zeros[device], self.taken[device])
        return launch.replacements

    def size_zeros(self) -> None:
        for device, node in self.zeros.items():
            node.update_arg(0, [max(self.taken[device], 1)])
            with nodes.faking(value(node)):
                node.meta["val"] = value(node).new_empty(node.args[0])


def _readers(graph: fx.Graph) -> list[fx.Node]:
    return [n for n in graph.nodes if n.target in READERS and not n.meta.get(BY_INDUCTOR)]


def _launch_writers(graph: fx.Graph, launcher: _Launcher) -> None:
    """Give a launch of its own to each first pass that also does work of Inductor's.

    One at a time, since later passes then load what it has written.
    """
    order, latest, has_launched = Order(graph), 0, False
    firsts = {argument(reader): reader for reader in reversed(_readers(graph))}
    for reader in sorted(firsts.values(), key=order.__getitem__):
        source = argument(reader)
        task = next(task for tasks in _phases([Producer.whole(source)]) for task in tasks)
        if task.groups:
            continue
        anchor = task.cast or min(task.amaxes, key=order.__getitem__)
        latest = max(latest, order[anchor])
        layouts = ops.layouts_of(task.cast) if task.cast else []
        takes_rows = all(map(_suits_whole_rows, layouts)) or _can_transpose_later(task.cast)
        takes_rows &= all(hadamard_dim(named(amax).text) is None for amax in task.amaxes)
        writer = find_writer(source, takes_rows, list(task.inputs())[1:], order, latest)
        if writer is None:
            continue
        task.producer, has_launched = writer, True
        task.sums = [] if writer.holds_rows else task.sums  # or else the writer has them
        if task.cast and writer.holds_rows and not all(map(_suits_whole_rows, layouts)):
            anchor = task.cast = _transpose_later(task.cast)
        replacements = launcher.add(anchor, [[task]])
        for old, new in replacements:
            old.replace_all_uses_with(new)
        erase_unused(old for old, _ in replacements)
    if has_launched:
        nodes.sort_topologically(graph)


def _suits_whole_rows(layout: Layout) -> bool:
    return not layout.transposed and (layout.scheme.across or 1) * layout.scheme.pooled_rows == 1


def _can_transpose_later(cast: fx.Node | None) -> bool:
    """Whether `cast` makes a plain copy, and another that is only its transpose."""
    assert cast
    layouts = sorted(ops.layouts_of(cast), key=lambda layout: layout.transposed)
    if [(x.has_one_scale, x.transposed) for x in layouts] != [(True, False), (True, True)]:
        return False
    (plain, other), shape = layouts, value(argument(cast)).shape
    sizes = zip(other.shape(*plain.shape(*shape)), other.shape(*shape), strict=True)
    return len(set(named(cast).amaxes)) == 1 and all(nodes.known(a == b) for a, b in sizes)


def _transpose_later(cast: fx.Node) -> fx.Node:
    """Make the transposed copy from the plain one, and return the cast that makes only that.

    A few whole rows would scatter their transpose byte by byte.
    """
    builder, given, layouts = Builder(cast), named(cast), ops.layouts_of(cast)
    plain, other = sorted(layouts, key=lambda layout: layout.transposed)
    first = builder.call(ops.cast, given.x, given.amaxes[:1], str(plain), None)
    data, descales = builder.unpack(first)
    [transposed] = builder.unpack(builder.call(ops.cast, data, [], str(other.unscaled()), None))
    replace(
        cast, [x for own in layouts for x in (transposed if own.transposed else data, descales)]
    )
    return first


def _guessed_amax(cast: fx.Node) -> fx.Node | None:
    """The amax that `cast` need not wait for, as it can start from an earlier one."""
    chosen = chosen_amax(cast)
    return named(chosen).current if chosen else None


def _phases(found: Iterable[Producer]) -> tuple[list[Task], ...]:
    """The amaxes that casts wait for; the casts; and those that wait for a guess to be checked."""
    amaxes, casts, after_guesses = list[Task](), list[Task](), list[Task]()
    for producer in found:
        users = list(producer.source.users)
        own = [Task(producer, cast=user) for user in users if user.target is ops.cast]
        waited_for = [user for user in users if user.target is ops.amax]
        if whole := next((task for task in own if not task.groups), None):
            whole.sums, whole.picks = list(filter(sums_rows, users)), True
        for task in own:
            if task.cast and (amax := _guessed_amax(task.cast)) in waited_for:
                task.amaxes.append(waited_for.pop(waited_for.index(amax)))
                after_guesses += [other for other in own if other is not task]
                own = [task]
                break
        for groups in dict.fromkeys(map(ops.groups_of, waited_for)):
            amaxes.append(
                Task(producer, amaxes=[x for x in waited_for if ops.groups_of(x) == groups])
            )
        casts += own
    return amaxes, casts, after_guesses


def _batches(
    graph: fx.Graph, tasks: list[Task], has_epilogues: bool
) -> Iterable[tuple[fx.Node, list[list[Task]]]]:
    order = Order(graph)

    def start(task: Task) -> fx.Node:
        return task.cast or min(task.amaxes, key=order.__getitem__)

    def stays_apart(task: Task) -> bool:
        """So that a GEMM can take its launch as an epilogue."""
        is_first = not task.cast or passes_over(task.producer.source) == 1
        return has_epilogues and is_first and any(map(own_product, task.producer.full_leaves))

    batches: list[tuple[fx.Node, list[list[Task]]]] = []
    for task in sorted(tasks, key=lambda task: order[start(task)]):
        anchor, groups = batches[-1] if batches else (start(task), [])
        is_ready = groups and _can_join(task, groups[0][0], order, anchor)
        shared = next((group for group in groups if _shares_a_pass(task, group)), None)
        if is_ready and shared:
            shared.append(task)
        elif (
            is_ready
            and len(groups) < _MOST_PROGRAMS
            and not any(map(stays_apart, (task, groups[0][0])))
        ):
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
    if len(group) >= _MOST_VALUES or ours.source is theirs.source or task.ends != group[0].ends:
        return False
    if ours.halves or theirs.halves or task.groups != group[0].groups:
        return False
    if any(leaf.is_full and not extent_of(leaf) for leaf in (*ours.leaves, *theirs.leaves)):
        return False  # each would load other elements of the same tensors
    smaller, larger = sorted((each.full_leaves for each in (ours, theirs)), key=len)
    return smaller <= larger and str(value(ours.source).shape) == str(value(theirs.source).shape)
