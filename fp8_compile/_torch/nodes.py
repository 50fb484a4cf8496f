"""Reading and making the nodes of AOTAutograd's graphs."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true
from torch.utils import _pytree
from torch.utils._sympy.functions import FloorDiv
from torch.utils.checkpoint import CheckpointPolicy

known = statically_known_true
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map

_INHERITED = (
    "partitioner_tag", "recompute", "ac_graph_id", "seq_nr",
    "stack_trace", "nn_module_stack", "custom",
)  # fmt: skip


def value(node: Any) -> Any:
    """The fake tensor that a node stands for; anything else as it is."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def inherit(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _INHERITED if key in source.meta})


@contextlib.contextmanager
def faking(example: Any) -> Iterator[None]:
    with example.fake_mode, enable_python_dispatcher():
        yield


def trace(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> fx.Graph:
    """The ATen graph of `function`, in the operators that Inductor lowers."""
    from torch._inductor.decomposition import select_decomp_table

    with faking(tensors[0]):
        # Fresh tensors, because the tracer would merge a tensor that is passed twice.
        distinct = [tensor.detach() for tensor in tensors]
        graph: fx.Graph = make_fx(function, select_decomp_table())(*distinct).graph
    graph.eliminate_dead_code()
    return graph


def first_computation(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def is_gradient_input(node: fx.Node) -> bool:
    """Whether a backward graph's input is a gradient, rather than a saved value."""
    return node.name.startswith("tangents")


def input_index(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph a placeholder comes from. None for a gradient."""
    description = placeholder.meta.get("desc")
    while hasattr(description, "base"):  # a field of a tensor subclass, such as DTensor
        description = description.base  # type: ignore[union-attr]
    return getattr(description, "idx", None)


def is_outermost(graph: fx.Graph) -> bool:
    """Whether it is the whole joint graph. Joint passes also visit the body of a torch.cond."""
    return all("desc" in node.meta for node in graph.find_nodes(op="placeholder"))


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_pinned_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "must_be_in_backward"


def tag_backward(graph: fx.Graph) -> None:
    """Tag the nodes of an autograd.Function's backward, which torch leaves with no direction."""
    for node in graph.nodes:
        if node.op == "call_function" and any(map(is_backward, node.all_input_nodes)):
            node.meta.setdefault("partitioner_tag", "is_backward")


def autograd_node(node: fx.Node) -> int | None:
    """A number that an operator shares with the operators of its backward formula."""
    return node.meta.get("seq_nr")


def pin(node: fx.Node, *, backward: bool) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward" if backward else "must_be_in_forward"
    node.meta.pop("recompute", None)


def must_round(node: fx.Node) -> bool:
    """Whether Inductor's `emulate_precision_casts` has asked for eager mode's rounding here."""
    return bool(node.meta.get("low_precision_pointwise_barrier"))


def is_checkpointed(node: fx.Node) -> bool:
    return "ac_graph_id" in node.meta and "recompute" in node.meta


def is_recomputed(node: fx.Node) -> bool:
    policies = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return node.meta.get("recompute") in policies


def recompute(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def recompute_with(node: fx.Node, other: fx.Node) -> None:
    """Put `node` in the same checkpointed region as `other`, unless it is in one."""
    if not is_recomputed(node):
        node.meta.update(
            {k: other.meta[k] for k in ("recompute", "ac_graph_id") if k in other.meta}
        )


def save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def module_path(source: str) -> str:
    """Dynamo's "L['self']._modules['mlp'].layers[0]" as "mlp.layers.0"."""
    source = re.sub(r"^.*?[LG]\['\w+'\]|slice\(.*?\)", "", source)
    parts = re.findall(r"[\w-]+", source)
    return ".".join(p for p in parts if p not in ("_modules", "_parameters", "_buffers"))


def calling_module(node: fx.Node) -> str:
    """The path of the innermost module that was running, relative to the traced frame."""
    stack = node.meta.get("nn_module_stack")
    return module_path(next(reversed(stack.values()))[0]) if stack else ""


def is_from_a_linear(node: fx.Node) -> bool:
    """Whether the user's code called a linear or an attention layer, rather than a bare product."""
    stack = node.meta.get("source_fn_stack")
    called = stack[-1][1] if stack else None
    if isinstance(called, type):
        return issubclass(called, torch.nn.Linear | torch.nn.MultiheadAttention)
    return called in (torch.nn.functional.linear, torch.nn.functional.multi_head_attention_forward)


def size_hint(size: int | torch.SymInt) -> int:
    """The size at compile time, without a guard on it; 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def declared_maximum(size: Any) -> float | None:
    """Its upper bound, if the user has declared a range for it, which no guard may narrow."""
    shapes, expression = size.node.shape_env, size.node.expr
    declared = [
        size_expression(tracked.fake.shape[dim])
        for tracked in getattr(shapes, "tracked_fakes", None) or ()
        for dim, limit in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", ()))
        if isinstance(limit, StrictMinMaxConstraint) and not limit.warn_only
    ]
    if any(sympy.sympify(each).free_symbols & expression.free_symbols for each in declared):
        return float(shapes.bound_sympy(expression).upper)
    return None


def size_expression(size: Any) -> Any:
    """An int, or the sympy expression of a symbolic size."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if getattr(expression, "is_number", True) else sympy.expand(expression)


def same_size(expression: Any, other: Any) -> bool:
    difference = expression - other
    return bool((difference if isinstance(difference, int) else sympy.expand(difference)) == 0)


def can_be_spelled(node: fx.Node) -> bool:
    """Whether `parse_size` reads its sizes back. They must follow from the inputs' sizes."""
    return all(re.fullmatch(r"[s\d*+\-/() ]+", str(size)) for size in value(node).shape)


def parse_size(text: str, shapes: Any) -> Any:
    """The sympy expression that prints as `text`, over the symbols of the ShapeEnv `shapes`."""
    expression = sympy.sympify(text, {str(symbol): symbol for symbol in shapes.var_to_range})
    return with_floor_divisions(expression)


def with_floor_divisions(expression: Any) -> Any:
    """With torch's FloorDiv, which it can print and analyse, in place of sympy's floor."""
    return sympy.sympify(expression).replace(
        sympy.floor, lambda quotient: FloorDiv(*sympy.fraction(sympy.together(quotient)))
    )


def fake_size(text: str, example: Any) -> Any:
    """`parse_size`, as a size for tensors of the same fake mode as `example`."""
    shapes = example.fake_mode.shape_env
    return shapes.create_symintnode(parse_size(text, shapes), hint=None)


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether it is known to be, without a guard on its sizes."""
    dims = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return all(
        known(size == 1) or known(stride == math.prod(tensor.shape[dim + 1 :]))
        for dim, (size, stride) in dims
    )


def sort_topologically(graph: fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def user_line(node: fx.Node) -> str:
    """The innermost line of the user's code that a node came from."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((outside or frames or [("an unknown line",)])[-1])


@functools.cache
def parameter_names(op: Any) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments]


def named(node: fx.Node) -> Any:
    """The arguments of `node` as attributes, under the names in its operator's schema.

    One that was left out is None.
    """
    names = parameter_names(node.target)
    return SimpleNamespace(**dict.fromkeys(names) | dict(zip(names, node.args, strict=False)))


def set_argument(node: fx.Node, name: str, argument: Any) -> None:
    node.update_arg(parameter_names(node.target).index(name), argument)
