"""Adding nodes to a graph, with the metadata that the partitioner and Inductor rely on."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.walks import depth_first

Traces = dict[Hashable, fx.Graph]


class Builder:
    """Inserts nodes before `anchor`.

    They take their direction and checkpointing tags from `like`, which is the anchor unless given.
    If it `pins`, they stay in the backward pass: the partitioner cannot run them early.
    """

    def __init__(
        self,
        anchor: fx.Node,
        traces: Traces | None = None,
        like: fx.Node | None = None,
        pins: bool = False,
    ) -> None:
        self.anchor, self.like, self.pins = anchor, like or anchor, pins
        self.traces = {} if traces is None else traces
        nearby = map(value, (self.like, *self.like.all_input_nodes))
        self.example = next(tensor for tensor in nearby if isinstance(tensor, torch.Tensor))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, args, kwargs)
        nodes.inherit(node, self.like)
        if self.pins:
            nodes.pin(node, backward=True)
        with nodes.faking(self.example):
            node.meta["val"] = target(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def unpack(self, node: fx.Node) -> list[fx.Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def transpose(self, x: fx.Node) -> fx.Node:
        """Swap the last two dimensions of a matrix, or of a stack of them."""
        order = [1, 0] if value(x).dim() == 2 else [0, 2, 1]
        return self.call(torch.ops.aten.permute.default, x, order)

    def inline(self, function: Callable[..., Any], *args: Any) -> Any:
        """Splice in the operators of a tensor function, and return the nodes of its result."""
        inputs: list[fx.Node] = []
        map_arg(args, inputs.append)

        def flat(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            return function(*map_arg(args, lambda _: next(given)))

        # Layers repeat, and tracing costs far more than replaying a trace.
        key = (function, str(map_arg(args, _geometry)))
        if key not in self.traces:
            self.traces[key] = nodes.trace(flat, [value(node) for node in inputs])
        traced = self.traces[key]
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        for node in traced.nodes:
            if node.op == "call_function":
                arguments, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call(node.target, *arguments, **keywords)
        return map_arg(traced.output_node().args[0], copies.__getitem__)


def _geometry(node: fx.Node) -> Any:
    tensor = value(node)
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def replace(node: fx.Node, result: Any) -> None:
    """Replace `node` with `result`: a node, or a node for each of its outputs."""
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for item in list(node.users):
            replace(item, result[item.args[1]])
    node.graph.erase_node(node)


def erase_unused(candidates: Iterable[fx.Node]) -> None:
    """Erase those that nothing uses, and then whatever only they used."""
    waiting, erased = list(candidates), set()
    while waiting:
        node = waiting.pop()
        if node not in erased and not node.users and not node.is_impure():
            waiting += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def added_inputs(graph: fx.Graph, plan: Plan) -> dict[str, fx.Node]:
    """The placeholder for each name in `plan.added_inputs`."""
    by_index = {nodes.input_index(node): node for node in graph.find_nodes(op="placeholder")}
    return {name: by_index[i] for i, name in enumerate(plan.added_inputs, plan.input_count)}


def end_of_computation(graph: fx.Graph) -> fx.Node:
    """The first of the writes to inputs, which the partitioner expects to come last."""
    node = graph.output_node()
    while node.prev.target is torch.ops.aten.copy_.default:
        node = node.prev
    return node


def write_input(graph: fx.Graph, destination: fx.Node, source: fx.Node, *, backward: bool) -> None:
    """Have the forward or the backward pass end by copying `source` into a graph input."""
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(torch.ops.aten.copy_.default, (destination, source))
    node.meta["val"] = value(destination)
    nodes.pin(node, backward=backward)


class Order:
    """The positions of a graph's nodes, as they were when this was made."""

    def __init__(self, graph: fx.Graph) -> None:
        self.positions = {node: index for index, node in enumerate(graph.nodes)}

    def __getitem__(self, node: fx.Node) -> int:
        return self.positions.get(node, -1)

    def hoist(self, node: fx.Node, before: fx.Node) -> None:
        """Move `node`, and what it is computed from, ahead of `before` if it comes later."""

        def later_inputs(each: fx.Node) -> list[fx.Node]:
            return [earlier for earlier in each.all_input_nodes if self[earlier] > self[before]]

        if self[node] > self[before]:
            for each in list(depth_first(node, later_inputs)):
                before.prepend(each)
                self.positions[each] = self[before] - 1
