"""Turning the parameters that Dynamo has made constants of a graph back into its inputs.

It does that to an optimizer's parameters, under freezing, and for modules that it does not inline.
Our passes know a weight by its place among the inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import exc
from torch._guards import CompileContext

from fp8_compile._torch import dynamo
from fp8_compile._torch.nodes import first_computation

_MARK = "_dynamo_static_input_type"


def has_parameters(module: fx.GraphModule) -> bool:
    return next(module.parameters(), None) is not None


def retrace_if_only_marked(module: fx.GraphModule) -> None:
    """Have Dynamo trace again if it made constants of parameters for their fixed addresses alone.

    It marks all of an optimizer's so, and identical blocks would then need a graph each. A frame
    that reads the optimizer marks them again, so each frame is traced again only once.
    """
    fixed = [each for each in module.parameters() if getattr(each, _MARK, None) == "guarded"]
    context = CompileContext.try_get()
    if not fixed or not context or torch._inductor.config.freezing:
        return
    if not vars(context).get("fp8_has_retraced"):
        vars(context)["fp8_has_retraced"] = True
        for parameter in fixed:
            setattr(parameter, _MARK, "unguarded")
        raise exc.TensorifyScalarRestartAnalysis()  # the one restart that a backend may ask for


def as_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """A copy that takes the parameters and buffers after its own inputs, and those tensors."""
    copied = dynamo.copy_with_inputs(module, [])
    graph, sources = copied.graph, getattr(module, "_param_name_to_source", {})
    held = dict(module.named_parameters(remove_duplicate=False))
    tensors = held | dict(module.named_buffers(remove_duplicate=False))
    inputs: dict[Tensor, fx.Node] = {}

    def input_for(name: str) -> fx.Node:
        tensor = tensors[name]
        if tensor not in inputs:
            with graph.inserting_before(first_computation(graph)):
                node: Any = graph.placeholder(f"fp8_constant_{len(inputs)}")
            node._dynamo_source = sources.get(name)
            [node.meta["example_value"]] = dynamo.fake_constant_shapes([tensor])
            node.meta["tensor_dict"] = {_MARK: "unguarded"}
            inputs[tensor] = node
        return inputs[tensor]

    for node in list(graph.nodes):
        if node.op == "get_attr" and node.target in tensors:
            node.replace_all_uses_with(input_for(node.target))
            graph.erase_node(node)
        elif node.op == "call_module":
            prefix = f"{node.target}."
            own = {k.removeprefix(prefix): input_for(k) for k in tensors if k.startswith(prefix)}
            if own:
                with graph.inserting_before(node):
                    layer = _functional(module.get_submodule(node.target))
                    call = graph.call_function(layer, (own, node.args, node.kwargs))
                call.meta = node.meta
                node.replace_all_uses_with(call)
                graph.erase_node(node)
    # Copying again leaves behind the attributes that the graph no longer reads.
    return dynamo.copy_with_inputs(copied, []), list(inputs)


def _functional(layer: nn.Module) -> Callable[..., Any]:
    def call_layer(tensors: dict[str, Tensor], args: tuple[Any, ...], kwargs: Any) -> Any:
        return torch.func.functional_call(layer, dict(tensors), tuple(args), dict(kwargs))

    return call_layer
