"""The ATen operators that multiply matrices, and those that only rearrange values."""

from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import known, named, value
from fp8_compile.ir import ops

aten, prims = torch.ops.aten, torch.ops.prims

PLAIN = (aten.mm, aten.bmm)
WITH_ADDEND = (aten.addmm, aten.baddbmm)
GROUPED = (aten._grouped_mm, ops.grouped_mm.overloadpacket)
WITHOUT_FP8_FORM = (aten.addbmm, aten._int_mm)
FUSED_ATTENTION_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_FUSED_LAYERS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_trilinear", "_scaled_mm")

# These keep the elements in row-major order.
RESHAPES = (
    aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze,
    aten.alias, aten.detach, aten.clone,
)  # fmt: skip
CONVERT = prims.convert_element_type


def family(node: fx.Node) -> Any:
    """The operator of a node, whatever its overload."""
    if node.target is aten.view.dtype:  # reinterprets bits, unlike every other view
        return node.target
    return getattr(node.target, "overloadpacket", node.target)


def is_gemm(node: fx.Node) -> bool:
    return family(node) in (*PLAIN, *WITH_ADDEND, *GROUPED, *WITHOUT_FP8_FORM)


def hides_gemms(node: fx.Node) -> bool:
    """Whether `node` might multiply matrices where no pass can see it, as a custom operator can."""
    namespace = getattr(node.target, "namespace", "aten")
    if namespace == "aten":
        return getattr(family(node), "__name__", "") in (*FUSED_ATTENTION_LAYERS, *_FUSED_LAYERS)
    return namespace not in ("prims", "higher_order", "_c10d_functional", "_dtensor", "fp8")


def factors(gemm: fx.Node) -> tuple[fx.Node, fx.Node]:
    first = 1 if family(gemm) in (*WITH_ADDEND, aten.addbmm) else 0
    return argument(gemm, first), argument(gemm, first + 1)


def group_ends(gemm: fx.Node) -> Any:
    """Where a grouped GEMM's groups end. None for any other."""
    if family(gemm) not in GROUPED:
        return None
    return gemm.args[2] if len(gemm.args) > 2 else gemm.kwargs.get("offs")


def picks_experts(node: fx.Node) -> bool:
    """Whether `node` is `stack[indices]`: whole matrices, chosen by a tensor."""
    indices = node.args[1] if node.target is aten.index.Tensor else None
    is_first = isinstance(indices, list | tuple) and len(indices) == 1
    return is_first and value(node.args[0]).dim() == 3


def group_count(gemm: fx.Node) -> Any:
    """How many matrices a batched or grouped GEMM runs over."""
    ends = value(group_ends(gemm))
    return (value(gemm) if ends is None else ends).shape[0]


def with_addend(product: Tensor, addend: Tensor, alpha: float, beta: float) -> Tensor:
    scaled = product if alpha == 1 else product * alpha
    return scaled if beta == 0 else torch.add(scaled, addend, alpha=beta)


def shape(gemm: fx.Node) -> tuple[int | str, ...]:
    """Rows, contraction and columns, with the name of each symbolic size."""
    left, right = map(value, factors(gemm))
    sizes = map(str, (*left.shape[-2:], right.shape[-1]))
    return tuple(int(size) if size.isdigit() else size for size in sizes)


def argument(node: fx.Node, position: int = 0) -> fx.Node:
    result = node.args[position]
    assert isinstance(result, fx.Node)
    return result


def strip_transposes(node: fx.Node) -> tuple[fx.Node, bool]:
    """What `node` is made from by swapping its last two dimensions, and whether it is swapped."""
    transposed = False
    while family(node) in (aten.permute, aten.alias, aten.detach):
        if family(node) is aten.permute:
            dims: Any = node.args[1]
            order = [dim % len(dims) for dim in dims]
            if order in ([1, 0], [0, 2, 1]):
                transposed = not transposed
            elif order != sorted(order):
                break
        node = argument(node)
    return node, transposed


def is_pointwise_convolution(node: fx.Node) -> bool:
    """Whether this convolution, or its backward operator, is one GEMM over the channels."""
    given = named(node)
    sides = [*value(given.weight).shape[2:], *given.stride, given.groups]
    return all(known(n == 1) for n in sides) and not (given.transposed or any(given.padding))
