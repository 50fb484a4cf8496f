"""Telling which values Inductor computes on the fly, and which it keeps in memory."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from fp8_compile._torch.nodes import known, size_hint, value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.ir.walks import depth_first

_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.var_mean, aten.var, aten.any)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(argument(node))
    is_reshape = family(node) in RESHAPES and family(node) is not aten.clone
    return is_reshape or getattr(node.target, "is_view", False)


def is_pointwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return family(node) in (CONVERT, aten.clone) or torch.Tag.pointwise in tags


def is_fusible(node: fx.Node) -> bool:
    """Whether it can take an input that is not in memory."""
    return is_pointwise(node) or is_reduction(node)


def is_reduction(node: fx.Node) -> bool:
    return family(node) in _REDUCTIONS


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = argument(node)
    return node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users of `node` and of its views, but for those that take only a size."""
    waiting = list(node.users)[::-1]
    while waiting:
        if is_view(user := waiting.pop()):
            waiting += list(user.users)[::-1]
        elif user.op == "output" or not isinstance(value(user), torch.SymInt):
            yield user


def full_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs of a pointwise node that are not broadcast."""
    tensors = [each for each in node.all_input_nodes if isinstance(value(each), torch.Tensor)]
    return [each for each in tensors if known(elements(each) == value(node).numel())]


def elements(node: fx.Node) -> int | torch.SymInt:
    """How many it has in memory: an expanded dimension has one."""
    tensor, count = value(node), 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count = count if known(stride == 0) else count * size
    return count


def bytes_of(node: fx.Node) -> int:
    return size_hint(elements(node)) * value(node).element_size()


def is_residual_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and len(set(map(base_of, full_inputs(node)))) == 2


def region(node: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The full-size pointwise nodes and views behind `node`, in order, and what they start from."""
    inner: list[fx.Node] = []
    roots: list[fx.Node] = []
    for each in depth_first(node, region_inputs):
        (inner if region_inputs(each) else roots).append(each)
    return inner, roots


def region_inputs(node: fx.Node) -> list[fx.Node]:
    """The full-size inputs of a pointwise node or a view. Anything else has none."""
    if is_pointwise(node):
        return full_inputs(node)
    return [argument(node)] if is_view(node) else []
