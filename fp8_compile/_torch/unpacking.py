"""Giving AOTAutograd the plain tensors inside a graph's FP8 weights, in place of the weights.

A graph that takes a tensor subclass may not return two views of one value, and AOTAutograd takes
some microseconds to unwrap each one at each call.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from fp8_compile._torch import dynamo
from fp8_compile._torch.nodes import first_computation
from fp8_compile._torch.wrapper import LazyMatrix, View, replay


class _GradientTo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, port: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


# An operator, as AOTAutograd's cache takes no other calls. It leaves nothing in the joint graph.
_library = torch.library.Library("fp8", "FRAGMENT")
_library.define("gradient_to(Tensor values, Tensor port) -> Tensor")
_library.impl("gradient_to", torch.enable_grad()(_GradientTo.apply), "CompositeImplicitAutograd")


def _port(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


_lasting_port = functools.cache(_port)  # CUDA graphs need not copy what keeps its address


class _Ports(torch.autograd.Function):
    """For each weight a plain tensor that is never read, and whose gradient is the weight's."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        make = _port if dynamo.is_tracing() else _lasting_port
        return tuple([make(x.shape, x.dtype, x.device).detach() for x in weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick `[items[index] for index in indices]`."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Unpacked:
    """A copy of Dynamo's graph, and the way from the original's arguments to its own.

    Each weight's first part takes the weight's position. Other parts, then ports, come last.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = dynamo.copy_with_inputs(module, [])
        placeholders = self.module.graph.find_nodes(op="placeholder")
        self.positions = _static_weights(placeholders, examples)
        self.weights = picker(self.positions)
        others = [index for index in self.positions for _ in examples[index].rows.parts[1:]]
        # Where each input is, in the arguments followed by all the parts.
        order, end = list(range(len(examples))), len(examples)
        for index in self.positions:
            order[index], count = end, len(examples[index].rows.parts)
            order += range(end + 1, end + count)
            end += count
        self.arrange = picker(order)
        trains = _may_record_gradients(module)
        self.trained = [i for i in self.positions if trains and examples[i].requires_grad]
        self.returned = self._take_out_returned_views(placeholders)
        self.added_count = len(others) + len(self.trained)
        _guard_by_form({placeholders[index]: examples[index] for index in self.positions})
        for node in placeholders:
            node.meta.pop("grapharg", None)  # it refers to the argument, weakly
        self._rewrite(list(placeholders), examples, [*others, *self.trained])

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not self.positions:
            return arguments
        if not self.trained:
            return self._with_parts(arguments)
        with torch.enable_grad():
            ports = _Ports.apply(*[arguments[index] for index in self.trained])
        return [*self._with_parts(arguments), *ports]

    def results(self, results: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        """What the original graph returns, from what the copy has returned."""
        if not self.returned:
            return results
        results = list(results)
        for position, (index, views, requires_grad) in self.returned.items():
            weight = arguments[index]
            results[position] = replay(weight if requires_grad else weight.detach(), views)
        return tuple(results)

    def _take_out_returned_views(
        self, placeholders: Sequence[fx.Node]
    ) -> dict[int, tuple[int, tuple[View, ...], bool]]:
        """Views of a weight are made outside the graph, where they stay views of the weight."""
        output = self.module.graph.output_node()
        results: Any = output.args[0]
        weights = {i: placeholders[i].meta["example_value"] for i in self.positions}
        returned = {}
        for position, node in enumerate(results):
            if not _is_lazy(node):
                continue
            view = node.meta["example_value"]
            while node.op != "placeholder":
                node = next(filter(_is_lazy, node.all_input_nodes), node.all_input_nodes[0])
            if (index := placeholders.index(node)) in weights:
                views = view.views[len(weights[index].views) :]
                returned[position] = index, views, view.requires_grad
        if returned:
            output.args = (tuple(None if i in returned else x for i, x in enumerate(results)),)
        return returned

    def _with_parts(self, arguments: Sequence[Any]) -> Sequence[Any]:
        both = list(arguments)
        for weight in self.weights(arguments):
            both += weight.rows.parts
        return self.arrange(both)

    def examples(self, examples: Sequence[Any]) -> list[Any]:
        """To compile with. Dynamo has not seen the new inputs, so their sizes are made static."""
        unpacked = list(self._with_parts(examples))
        for index in self.trained:
            weight = examples[index]
            unpacked.append(_port(weight.shape, weight.dtype, weight.device).requires_grad_())
        for index in (*self.positions, *range(len(examples), len(unpacked))):
            if not isinstance(unpacked[index], FakeTensor):
                # Detached, or it would be given Dynamo's fake tensor, whose sizes may be symbols.
                new = unpacked[index].detach().requires_grad_(unpacked[index].requires_grad)
                [unpacked[index]] = dynamo.fake_constant_shapes([new])
        return unpacked

    def _spell_out_dequantize(self) -> None:
        """A plain tensor has a method of that name, which does something else."""
        for module in self.module.modules():
            if isinstance(module, fx.GraphModule):
                for node in module.graph.find_nodes(op="call_method"):
                    if node.target == "dequantize" and _is_lazy(node.args[0]):
                        with module.graph.inserting_before(node):
                            node.args = (module.graph.call_method("detach", node.args),)
                        node.target = "clone"
                        module.recompile()

    def _rewrite(self, placeholders: list[Any], examples: Sequence[Any], owners: list[int]) -> None:
        self._spell_out_dequantize()
        graph = self.module.graph
        tracer = fx.proxy.GraphAppendingTracer(graph)
        inputs = {index: [placeholders[index]] for index in self.positions}
        with graph.inserting_before(first_computation(graph)):
            for number, index in enumerate(owners):
                node = graph.placeholder(f"fp8_part_{number}")
                node.meta["tensor_dict"] = placeholders[index].meta.get("tensor_dict", {})
                inputs[index].append(node)
                placeholders.append(node)
            for index, nodes in inputs.items():
                weight, users = examples[index], list(nodes[0].users)
                proxies = [fx.Proxy(node, tracer) for node in nodes]
                values: Any = replay(
                    weight.matrix_from(*proxies[: len(weight.rows.parts)]), weight.views
                )
                if index in self.trained:
                    values = torch.ops.fp8.gradient_to.default(values, proxies[-1])
                for user in users:
                    user.replace_input_with(nodes[0], values.node)
        unpacked = dict(zip(placeholders, self.examples(examples), strict=True))
        for node in (node for nodes in inputs.values() for node in nodes):
            node._dynamo_source, node.type, node.meta["example_value"] = None, None, unpacked[node]
        self.module.recompile()


def _guard_by_form(weights: dict[fx.Node, Any]) -> None:
    """Have Dynamo compare one string for each, rather than call Python and check each part."""
    sources: dict[Any, Any] = {
        source: weight
        for node, weight in weights.items()
        if (source := getattr(node.meta.get("grapharg"), "source", None))
        and hasattr(weight.rows, "form")
        and isinstance(weight, nn.Parameter)
    }
    if not sources or not (context := TracingContext.try_get()):
        return
    inner: set[Any] = set(map(SubclassAttrListSource, sources))
    for source, weight in sources.items():
        inner.update(AttrSource(source, name) for name in weight.__tensor_flatten__()[0])
    guards = context.guards_context.dynamo_guards.inner
    for guard in list(guards):
        is_metadata = guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH
        if guard.originating_source in (sources if is_metadata else inner):
            guards.discard(guard)
    for source in sources:
        form = AttrSource(AttrSource(source, "rows"), "form")
        install_guard(form.make_guard(GuardBuilder.EQUALS_MATCH))


def _static_weights(placeholders: Sequence[fx.Node], examples: Sequence[Any]) -> list[int]:
    return [
        index
        for index, node in enumerate(placeholders)
        if isinstance(examples[index], LazyMatrix)
        and all(type(size) is int for size in node.meta["example_value"].shape)
    ]


def _is_lazy(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("example_value"), LazyMatrix)


def _may_record_gradients(module: fx.GraphModule) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return torch.is_grad_enabled() or any(node.args[0] for node in switches)
