"""Rewrite each GEMM that is to be converted as `mm`, or as `addmm` with a plain bias.

bmm(x[1, M, K], w[1, K, N])             ->  mm(x[0], w[0])[None]
bmm(x[B, M, K], w[K, N].expand(B, ..))  ->  mm(x.flatten(0, 1), w).unflatten(0, (B, M))
addmm(c[M, N], x, w, alpha=a)           ->  c + a * mm(x, w)
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile._torch.nodes import known, value
from fp8_compile.ir import gemms
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import argument, aten, family
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.sites import GemmNode, selected_linears


def run(graph: fx.Graph, plan: Plan) -> None:
    traces: Traces = {}
    for gemm in selected_linears(graph):
        node = gemm.node
        if family(node) is aten.mm or _has_plain_bias(node):
            continue
        builder = Builder(node, traces)
        left, right = gemms.factors(node)
        if value(node).dim() == 2:
            result = _mm(builder, gemm, left, right)
        elif known(value(node).shape[0] == 1):
            product = _mm(builder, gemm, _first(builder, left), _first(builder, right))
            result = builder.call(aten.unsqueeze.default, product, 0)
        else:
            result = _fold_batch(builder, gemm, left, right)
        if family(node) in gemms.WITH_ADDEND:
            alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
            result = builder.inline(gemms.with_addend, result, argument(node), alpha, beta)
        replace(node, result)
    for gemm in selected_linears(graph):
        if 0 in gemm.site.shape:
            replace(gemm.node, _without_empty_sizes(Builder(gemm.node, traces), gemm))


def _without_empty_sizes(builder: Builder, gemm: GemmNode) -> fx.Node:
    """Pad each empty size to one. A rank with no tokens must still join the others' collectives."""
    node = gemm.node
    left, right = (
        builder.inline(_at_least_one, factor) if known(value(factor).numel() == 0) else factor
        for factor in gemms.factors(node)
    )
    product = _mm(builder, gemm, left, right, shape=gemm.site.shape)
    result = builder.inline(_shrink, product, *gemms.factors(node))
    is_addmm = family(node) is aten.addmm
    return builder.call(aten.add.Tensor, result, argument(node)) if is_addmm else result


def _at_least_one(empty: Tensor) -> Tensor:
    # Padded rather than made anew: what depended on a gradient must stay in the backward pass.
    rows, columns = (int(known(size == 0)) for size in empty.shape)
    return F.pad(empty, (0, columns, 0, rows))


def _shrink(product: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return product[: left.shape[0], : right.shape[1]]


def _has_plain_bias(node: fx.Node) -> bool:
    if node.target is not aten.addmm.default or any(v != 1 for v in node.kwargs.values()):
        return False
    bias = value(argument(node))
    return bool(bias.dim() == 1 and known(bias.shape[0] == value(node).shape[1]))


def _mm(builder: Builder, gemm: GemmNode, left: fx.Node, right: fx.Node, **site: Any) -> fx.Node:
    """The `mm` that takes over the records of `gemm`, with any changes to its `site`."""
    dtype = value(builder.anchor).dtype
    if dtype == value(left).dtype:
        product = builder.call(aten.mm.default, left, right)
    else:
        product = builder.call(aten.mm.dtype, left, right, dtype)
    gemm.move_to(product, **{"shape": gemms.shape(product)} | site)
    return product


def _first(builder: Builder, batch: fx.Node) -> fx.Node:
    # The transpose goes last, where the insert pass sees through it.
    base, transposed = gemms.strip_transposes(batch)
    matrix = builder.call(aten.select.int, base, 0, 0)
    return builder.transpose(matrix) if transposed else matrix


def _tokens(builder: Builder, batch: fx.Node, *, transposed: bool) -> fx.Node:
    """All the batch's tokens as the rows of one matrix."""
    base, is_transposed = gemms.strip_transposes(batch)
    result: fx.Node = builder.inline(_stack_rows, base, transposed != is_transposed)
    return result


def _fold_batch(builder: Builder, gemm: GemmNode, left: fx.Node, right: fx.Node) -> fx.Node:
    roles = gemm.site.roles
    if gemm.site.gemm == "grad_weight":
        columns = builder.transpose(_tokens(builder, left, transposed=True))
        total = _mm(builder, gemm, columns, _tokens(builder, right, transposed=False))
        return builder.inline(_as_first_of_batch, total, left)
    weight_is_left = roles[0] == "weight"
    if weight_is_left:
        roles = roles[::-1]
        batch, weight = right, builder.transpose(_first(builder, left))
    else:
        batch, weight = left, _first(builder, right)
    tokens = _tokens(builder, batch, transposed=weight_is_left)
    product = _mm(builder, gemm, tokens, weight, roles=roles)
    return builder.inline(_unstack_rows, product, batch, weight_is_left)


def _stack_rows(batch: Tensor, transpose: bool) -> Tensor:
    return (batch.mT if transpose else batch).flatten(0, 1)


def _unstack_rows(rows: Tensor, batch: Tensor, transpose: bool) -> Tensor:
    stacked = rows.view(batch.shape[0], batch.shape[2 if transpose else 1], rows.shape[1])
    return stacked.mT.contiguous() if transpose else stacked


def _as_first_of_batch(total: Tensor, batch: Tensor) -> Tensor:
    """A batch of `total` and then zeros. Only its sum is used, as `select` has checked."""
    return F.pad(total[None], (0, 0, 0, 0, 0, batch.shape[0] - 1))
