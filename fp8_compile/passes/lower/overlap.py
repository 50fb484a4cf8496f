"""Under async tensor parallelism, call torch's operators that overlap a GEMM with its collective.

    y = matmul(unpack(all_gather(x8)), w8)   ->   y = fused_all_gather_scaled_matmul(x8, w8)
    z = reduce_scatter(matmul(h8, w8))       ->   z = fused_scaled_matmul_reduce_scatter(h8, w8)

They are given plain matrices, with one rank's rows after another's.
"""

from collections import defaultdict

import torch
from torch import Tensor, fx

from fp8_compile._torch import collectives, nodes
from fp8_compile._torch.nodes import named, value
from fp8_compile.analysis.overlaps import GATHER, Overlap, overlaps_of
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, erase_unused
from fp8_compile.ir.gemms import argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics import reference
from fp8_compile.numerics.layouts import Layout, Size


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.overlaps:
        return
    by_collective = defaultdict(list)
    for gemm in graph.find_nodes(op="call_function", target=ops.matmul):
        for overlap in overlaps_of(gemm):
            if not overlap.objection:
                by_collective[overlap.collective].append((gemm, overlap))
    for fused in by_collective.values():
        gemm, overlap = fused[0]
        if overlap.kind == GATHER:
            _gather([gemm for gemm, _ in fused], overlap)
        else:
            _scatter(gemm, overlap)
        nodes.sort_topologically(graph)


def _gather(gemms: list[fx.Node], overlap: Overlap) -> None:
    gather = named(overlap.collective)
    packed, world, group = gather.input, gather.group_size, gather.group_name
    builder, given = Builder(gemms[0]), [named(gemm) for gemm in gemms]
    layout = ops.layouts_of(gemms[0])[0]
    unpack = named(argument(given[0].a))
    data, descales = builder.inline(
        _opened, packed, unpack.shard, unpack.amaxes, given[0].a, layout
    )
    call = collectives.fused(
        "all_gather_scaled_matmul",
        has_row_scales=not layout.has_one_scale,
        A=data,
        Bs=[builder.transpose(each.b) for each in given],
        A_scale=descales,
        B_scales=[builder.inline(_as_row, *each.b_descales) for each in given],
        gather_dim=0,
        group_name=group,
        biases=[each.bias for each in given],
        result_scales=[None] * len(given),
        out_dtypes=[each.out_dtype for each in given],
        use_fast_accum=[each.fast_accum for each in given],
    )
    fused = builder.call(*call)
    gathered, products = builder.unpack(fused)
    for gemm, product in zip(gemms, builder.unpack(products), strict=True):
        gemm.replace_all_uses_with(builder.inline(_swapped, product, world, overlap.outer))
    [finished] = collectives.results(overlap.collective)[0]
    if layout.has_one_scale:  # these are all the bytes, for a transposed copy to be made from
        finished.replace_all_uses_with(builder.inline(_as_bytes, gathered))
    erase_unused(gemms)
    if not finished.users:
        collectives.erase(overlap.collective)


def _scatter(gemm: fx.Node, overlap: Overlap) -> None:
    scatter = named(overlap.collective)
    operation, world, group = scatter.reduce_op, scatter.group_size, scatter.group_name
    builder, given = Builder(overlap.collective), named(gemm)
    data, descales = builder.inline(_by_rank, given.a, *given.a_descales, overlap.outer, world)
    call = collectives.fused(
        "scaled_matmul_reduce_scatter",
        has_row_scales=not ops.layouts_of(gemm)[0].has_one_scale,
        A=data,
        B=builder.transpose(given.b),
        A_scale=descales,
        B_scale=builder.inline(_as_row, *given.b_descales),
        reduce_op=operation,
        orig_scatter_dim=0,
        scatter_dim_after_maybe_reshape=0,
        group_name=group,
        output_shape=list(value(gemm).shape),
        bias=given.bias,
        result_scale=None,
        out_dtype=given.out_dtype,
        use_fast_accum=given.fast_accum,
    )
    result = builder.call(*call)
    scattered = argument(overlap.collective)
    for finished in collectives.results(overlap.collective)[0]:
        shape = list(value(finished).shape)
        finished.replace_all_uses_with(builder.call(aten.reshape.default, result, shape))
    collectives.erase(overlap.collective)
    erase_unused([scattered])


def _opened(
    packed: Tensor, shard: Tensor, amax: Tensor | None, whole: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """This rank's FP8 rows and their descales: of the agreed `amax`, or of those in the header."""
    header, data = packed.split_with_sizes([packed.numel() - shard.numel(), shard.numel()])
    data = ops.as_float8(data.view(-1, whole.shape[1]), layout.format.dtype)
    amaxes = header.view(torch.float32) if amax is None else amax
    return data, _as_column(reference.descales(amaxes, layout))


def _swapped(x: Tensor, first: Size, second: Size) -> Tensor:
    """With its rows, which are `first` times `second` runs, as `second` times `first`."""
    return x.view(first, second, -1, x.shape[1]).transpose(0, 1).reshape(x.shape)


def _by_rank(data: Tensor, descales: Tensor, outer: Size, world: int) -> tuple[Tensor, Tensor]:
    ordered = ops.as_float8(_swapped(data.view(torch.uint8), outer, world), data.dtype)
    return ordered, _swapped(descales, outer, world) if descales.dim() else _as_column(descales)


def _as_column(descales: Tensor) -> Tensor:
    return descales.reshape(-1, 1)


def _as_row(descales: Tensor) -> Tensor:
    return descales.reshape(1, -1)


def _as_bytes(gathered: Tensor) -> Tensor:
    return gathered.view(torch.uint8).flatten()
