"""For convert_head="gradients": prepare the gradient of a cross-entropy for its FP8 GEMMs.

    dx = mm(dy, w)   ->   rest, picked = dy with each row's target zeroed, and what stood there
                          dx = mm(bounded(rest, limit), w) + picked * w[targets]

The target's entry outweighs all others, so it is added exactly. The rest is a probability times the
row's weight, which gives a `limit` to scale by with no pass for an amax. The cast checks that limit
and the split holds for any `dy`, so another loss on the same logits can only cost time.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import is_backward, known, value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.values import Values
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import RESHAPES, argument, aten, family, strip_transposes
from fp8_compile.ir.plan import EXACT_LOGITS, Plan
from fp8_compile.ir.sites import GemmNode, all_gemms, selected_linears
from fp8_compile.numerics.recipes import Cast

_LONGEST_PATH = 48  # in nodes, from the one-hot targets to the GEMM
_MOST_CLASSES = 2**24  # which float32 counts exactly
# In e4m3 the probabilities of a large vocabulary underflow beside one confident row.
_CAST = Cast("e5m2", power_of_two=True)


class CrossEntropy(NamedTuple):
    path: list[fx.Node]  # from the one-hot targets to the gradient of the logits
    row_weights: fx.Node  # what multiplies each row's probabilities
    factor: float  # the numbers that multiply them afterwards, as a temperature does


def run(graph: fx.Graph, plan: Plan) -> None:
    heads = {gemm.site.index for gemm in all_gemms(graph) if gemm.decision.reason == EXACT_LOGITS}
    values, traces, readers = Values(), Traces(), defaultdict(list)
    for gemm in (each for each in selected_linears(graph) if each.site.output in heads):
        gradient, is_transposed = strip_transposes(gemm.factor("grad_output"))
        is_right = gemm.site.roles[1] == "grad_output"
        has_a_row_per_token = (is_transposed != is_right) == (gemm.site.gemm == "grad_weight")
        if has_a_row_per_token and gemm.casts["grad_output"] and 0 not in gemm.site.shape:
            readers[values.canonical(gradient)].append(gemm)
    for gradient, group in readers.items():
        if loss := _cross_entropy(gradient):
            _split(Builder(group[0].node, traces, pins=True), loss, group)


def _cross_entropy(gradient: fx.Node) -> CrossEntropy | None:
    """The cross-entropy that `gradient` comes from, or that is one of its terms."""
    paths, seen = [[gradient]], {gradient}
    for path in paths:
        if _is_one_hot(path[0]):
            return _along(path)
        for each in _full_inputs(path[0]) if len(path) < _LONGEST_PATH else ():
            if each not in seen:
                seen.add(each)
                paths.append([each, *path])
    return None


def _full_inputs(node: fx.Node) -> list[fx.Node]:
    if family(node) in (*RESHAPES, aten.permute):
        return [argument(node)]
    if family(node) is aten.slice_scatter:
        return [argument(node, 1)]
    return pointwise.full_inputs(node) if pointwise.is_pointwise(node) else []


def _is_one_hot(node: fx.Node) -> bool:
    """As the gradient of `nll_loss` starts. Targets that the forward pass made are left alone."""
    if node.target is not aten.scatter.value or not is_backward(node):
        return False
    if family(argument(node)) is not aten.full:
        return False
    dim: Any = node.args[1]
    sizes, index = value(node).shape, value(argument(node, 2)).shape
    wanted = [1 if each == dim % len(sizes) else size for each, size in enumerate(sizes)]
    is_one_each = all(known(a == b) for a, b in zip(index, wanted, strict=True))
    return is_one_each and known(sizes[dim] <= _MOST_CLASSES)


def _along(path: list[fx.Node]) -> CrossEntropy | None:
    """None unless the gradient of a log-softmax lies on the path."""
    for position, node in enumerate(path[:-1]):
        sums = [user for user in node.users if user.target is aten.sum.dim_IntList]
        sums = [each for each in sums if each < path[position + 1]]  # a later one is not in it
        if sums and family(path[position + 1]) is aten.sub:
            factor = 1.0
            for later in path[position + 1 :]:
                number = later.args[-1]
                if family(later) in (aten.mul, aten.div) and isinstance(number, int | float):
                    factor *= abs(number or 1) ** (1 if family(later) is aten.mul else -1)
            return CrossEntropy(path, sums[0], factor)
    return None


def _split(builder: Builder, loss: CrossEntropy, group: list[GemmNode]) -> None:
    one_hot, gradient = loss.path[0], loss.path[-1]
    targets = builder.inline(_first_column, _carry_targets(builder, loss.path))
    rest, picked = builder.inline(_without_targets, gradient, targets)
    limit = builder.inline(_limit, loss.row_weights, loss.factor)
    bounded = builder.call(ops.bounded, rest, limit)
    for gemm in group:
        cast = gemm.casts["grad_output"]
        if cast and not cast.scheme.along:  # block scales need no amax pass as it is
            gemm.decide(gradient_cast=_CAST)
        _multiply_apart(gemm, bounded if gemm.decision.gradient_cast else rest, picked, targets)
    zeros, dim, index, hot = one_hot.args
    given = index, dim, hot, argument(one_hot).args[1]
    replace(one_hot, Builder(one_hot, builder.traces, pins=True).inline(_one_hot, zeros, *given))


def _carry_targets(builder: Builder, path: list[fx.Node]) -> fx.Node:
    """For each element of the last node on `path`, the target of its row. It is never written."""
    targets: fx.Node = builder.inline(_expanded, argument(path[0], 2), path[0].args[0])
    for node in path[1:]:
        if family(node) is aten.permute:
            targets = builder.call(node.target, targets, *node.args[1:])
        elif family(node) is aten.slice_scatter:
            zeros = builder.inline(_zeros_like, targets, node)
            targets = builder.call(node.target, zeros, targets, *node.args[2:], **node.kwargs)
        elif str(value(node).shape) != str(value(targets).shape):
            targets = builder.inline(_reshaped, targets, node)
    return targets


def _multiply_apart(gemm: GemmNode, rest: fx.Node, picked: fx.Node, targets: fx.Node) -> None:
    """Have `gemm` take `rest` as its gradient, and add the part of the `picked` entries."""
    node, side = gemm.node, gemm.site.roles.index("grad_output")
    is_transposed = strip_transposes(gemm.factor("grad_output"))[1]
    node.update_arg(side, Builder(node).transpose(rest) if is_transposed else rest)
    after, users = Builder(node.next, like=node, pins=True), list(node.users)
    add = _add_to_tokens if gemm.site.gemm == "grad_input" else _add_to_classes
    product, other = (after.transpose(x) if side else x for x in (node, argument(node, 1 - side)))
    result = after.inline(add, product, other, picked, targets)
    result = after.inline(_transposed, result) if side else result
    for user in users:
        user.replace_input_with(node, result)


def _expanded(targets: Tensor, like: Tensor) -> Tensor:
    return targets.expand(like.shape)


def _reshaped(targets: Tensor, like: Tensor) -> Tensor:
    return targets.reshape(like.shape)


def _zeros_like(targets: Tensor, like: Tensor) -> Tensor:
    return targets.new_zeros(like.shape)


def _transposed(x: Tensor) -> Tensor:
    return x.t().clone(memory_format=torch.contiguous_format)


def _first_column(targets: Tensor) -> Tensor:
    return targets[:, 0].clamp(0, targets.shape[1] - 1)


def _is_at(index: Tensor, dim: int, count: int) -> Tensor:
    """In float32, which is what a tile program computes in."""
    shape = [count if each == dim % index.dim() else 1 for each in range(index.dim())]
    return torch.arange(count, device=index.device).float().view(shape) == index.float()


def _one_hot(like: Tensor, index: Tensor, dim: int, hot: float, cold: float) -> Tensor:
    return torch.where(_is_at(index, dim, like.shape[dim]), hot, cold).to(like.dtype)


def _without_targets(gradient: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    is_target = _is_at(targets[:, None], 1, gradient.shape[1])
    return torch.where(is_target, 0.0, gradient), ops.pick(gradient, is_target)


def _limit(row_weights: Tensor, factor: float) -> Tensor:
    return row_weights.float().abs().amax() * (2 * factor)  # twice, to leave room for rounding


def _add_to_tokens(product: Tensor, weight: Tensor, picked: Tensor, targets: Tensor) -> Tensor:
    return (product + picked[:, None] * weight[targets]).to(product.dtype)


def _add_to_classes(product: Tensor, x: Tensor, picked: Tensor, targets: Tensor) -> Tensor:
    """Tokens of one class are summed in float32, in the row of one of them.

    That takes a float32 row for each token, rather than for each class. The last row stays zero.
    """
    count = x.shape[0]
    tokens = torch.arange(count, device=x.device)
    rows = targets.new_full(product.shape[:1], count).index_put((targets,), tokens)
    sums = picked.new_zeros(count + 1, x.shape[1])
    sums = sums.index_put((rows[targets],), picked[:, None] * x, accumulate=True)
    return (product + sums[rows]).to(product.dtype)
