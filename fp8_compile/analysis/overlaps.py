"""Which collectives async tensor parallelism can overlap with an FP8 GEMM, and why not the rest."""

import math
import operator
from typing import NamedTuple

from torch import fx

from fp8_compile._torch import collectives
from fp8_compile._torch.nodes import known, named, value
from fp8_compile.analysis.gathers import dim_of, find_gather, joins_pieces
from fp8_compile.hardware.targets import VENDOR
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.ir.ops.gathers import Sharding
from fp8_compile.ir.walks import depth_first
from fp8_compile.numerics.layouts import Layout, Size

GATHER, SCATTER = "all-gather", "reduce-scatter"
_BETWEEN = (*RESHAPES, aten.slice, aten.cat, aten.split, aten.split_with_sizes, operator.getitem)


class Overlap(NamedTuple):
    """A collective beside a GEMM, whose rows are `outer` times a run from each rank in turn."""

    kind: str
    collective: fx.Node
    outer: Size = 1
    objection: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} " + (f"not fused: {self.objection}" if self.objection else "fused")


def overlaps_of(gemm: fx.Node) -> list[Overlap]:
    """The gather of its left operand and the scatter of its result, on symmetric memory."""
    if gemm.target is not ops.matmul or named(gemm).ends:
        return []
    found: list[Overlap] = []
    for each in (_gather(gemm), _scatter(gemm)):
        if each and collectives.has_symmetric_memory(each.collective):
            is_taken = any(not earlier.objection for earlier in found)
            objection = _no_form(gemm) or each.objection
            found.append(each._replace(objection="its gather is fused" if is_taken else objection))
    return found


def _no_form(gemm: fx.Node) -> str | None:
    kinds = {layout.granularity for layout in ops.layouts_of(gemm)}
    if kinds not in ({"tensor"}, {"row"}):
        return "torch has fused forms only for two tensor scales, or two row scales"
    if not all(isinstance(size, int) for size in value(gemm).shape):
        return "its sizes are symbolic"
    return None if named(gemm).kernel == VENDOR else "torch's fused forms use the vendor's GEMM"


def _gather(gemm: fx.Node) -> Overlap | None:
    data = named(gemm).a
    maker = argument(data) if data.args else data
    if maker.target is ops.cast and not ops.layouts_of(gemm)[0].transposed:
        exact = find_gather(argument(maker))
        why = "it gathers in high precision"
        return Overlap(GATHER, exact.collective, 1, why) if exact else None
    if maker.target is not ops.unpack or Layout.parse(named(maker).layout).transposed:
        return None
    given = named(maker)
    if (source := collectives.awaited(given.gathered)) is None:
        return None
    sharding, objection = Sharding.parse(given.sharding), None
    packing = sharding.packing(value(given.shard), Layout.parse(given.layout))
    is_by_rows = packing.axis == -2 and known(packing.shape[1] == value(data).shape[1])
    others = (x for x in gemm.all_input_nodes if x not in (data, *named(gemm).a_descales))
    if collectives.name(source[0]) != "all_gather_into_tensor":
        objection = "it is coalesced with others"
    elif packing.dropped or not is_by_rows:
        objection = "its shards are not equal runs of unpadded rows"
    elif any(maker in depth_first(x, lambda node: node.all_input_nodes) for x in others):
        objection = "the other operand needs it first"
    return Overlap(GATHER, source[0], packing.outer, objection)


def _scatter(gemm: fx.Node) -> Overlap | None:
    def onward(node: fx.Node) -> list[fx.Node]:
        is_passed = node is gemm or family(node) in (*_BETWEEN, aten.add, aten.clone, CONVERT)
        return list(node.users) if is_passed else []

    reached = list(depth_first(gemm, onward))
    scatter = next((x for x in reached if collectives.name(x) == "reduce_scatter_tensor"), None)
    if scatter is None:
        return None
    outer: Size = 1
    node, world = argument(scatter), scatter.args[2]
    passed = {scatter}
    is_joined = family(node) is aten.cat and dim_of(node, value(node).dim()) == 0
    if is_joined and (split := joins_pieces(node, world)):  # a scatter along another dimension
        dim = (split.args[2] if len(split.args) > 2 else 0) % value(node).dim()
        passed |= {node, split, *node.all_input_nodes}
        node = argument(split)
        outer = None if dim == value(node).dim() - 1 else math.prod(value(node).shape[:dim])
    is_by_rows = outer is not None and value(node).dim() > 1
    is_by_rows = is_by_rows and known(value(node).shape[-1] == value(gemm).shape[1])
    while family(node) in RESHAPES:
        passed.add(node)
        node = argument(node)
    if node is not gemm:
        return Overlap(SCATTER, scatter, 1, "the product is added to, converted or unpadded first")
    if not is_by_rows:
        return Overlap(SCATTER, scatter, 1, "it does not scatter whole rows of the product")
    is_alone = all(x in passed or x is gemm for x in reached)
    return Overlap(SCATTER, scatter, outer, None if is_alone else "the product has another reader")
