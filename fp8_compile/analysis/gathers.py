"""Finding the all-gather that a matrix came from, and how the shards lie in that matrix."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from fp8_compile._torch import collectives
from fp8_compile._torch.nodes import known, value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.numerics.shards import Sharding

_SPLITS = (aten.split, aten.split_with_sizes, operator.getitem)
_VIEWS = (*RESHAPES, *_SPLITS, aten.slice, aten.permute, aten.select, aten.expand)
_ON_THE_WAY = (*_VIEWS, CONVERT, aten.cat)


@dataclass(frozen=True)
class Gather:
    collective: fx.Node
    index: int  # among the tensors of a coalesced one
    path: list[fx.Node]  # from its finished result to the matrix

    @property
    def shard(self) -> fx.Node:
        return collectives.inputs(self.collective)[self.index]

    @property
    def matrix(self) -> fx.Node:
        return self.path[-1]


def find_gather(matrix: fx.Node) -> Gather | None:
    """The all-gather whose result `matrix` only rearranges."""
    path = [matrix]
    while (source := collectives.awaited(path[-1])) is None:
        node = path[-1]
        if family(node) not in _ON_THE_WAY:
            return None
        path.append(node.all_input_nodes[0])
    is_gather = str(collectives.name(source[0])).startswith("all_gather")
    return Gather(*source, path[::-1]) if is_gather else None


def readers(gather: Gather) -> set[fx.Node]:
    """Every node that reads the gathered values, however they are rearranged on the way."""
    found, seen = set(), set()
    waiting = list(collectives.results(gather.collective)[gather.index])
    while waiting:
        for user in waiting.pop().users:
            if family(user) in _ON_THE_WAY:
                waiting += [user] if user not in seen else []
                seen.add(user)
            elif family(user) not in (aten.sym_size, aten.sym_numel):
                found.add(user)
    return found


def sharding_of(gather: Gather) -> Sharding | None:
    """How the shards lie in the matrix. None unless, less end padding, they are rows or columns."""
    shard, world = value(gather.shard), gather.collective.args[1]
    if not isinstance(world, int):
        return None
    # Read in row-major order the value is [outer, total], and each rank has a run of `total`.
    outer, run, total = 1, shard.numel(), shard.numel() * world
    conversions = 0
    for node in gather.path[1:]:
        op = family(node)
        if op is aten.cat and known(outer == 1) and _concatenates_ranks(node, world, run):
            piece = value(node.all_input_nodes[0])
            outer = math.prod(piece.shape[: dim_of(node, piece.dim())])
            run, total = run // outer, total // outer
        elif op is aten.slice and any(_joins_slices(user, world) for user in node.users):
            continue  # checked with that `cat`, as a split is
        elif op is aten.slice and (kept := _kept_by_slice(node, outer, total)) is not None:
            total = kept
        elif op is CONVERT and not conversions:
            conversions += 1
        elif op in _SPLITS:
            continue  # checked with the `cat` that must follow
        elif op not in RESHAPES:
            return None
        if not known(value(node).numel() == outer * total):
            return None
    rows, columns = value(gather.matrix).shape
    if not known(rows * columns == outer * total):
        return None
    first = _prefix_length(shard.shape, outer)
    inner = _prefix_length(shard.shape[::-1], columns)
    if first is not None and inner is not None and first + inner < shard.dim():
        sharding = (first, shard.dim() - inner, (run * world - total) // columns, False)
    elif first is not None and known(rows == outer):
        sharding = (first, shard.dim(), run * world - total, True)
    else:
        return None
    first, last, dropped, by_columns = sharding
    is_static = str(dropped).isdigit() and (by_columns or known(total % columns == 0))
    return Sharding(world, first, last, int(str(dropped)), by_columns) if is_static else None


def dim_of(node: fx.Node, dimensions: int) -> int:
    dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return dim % dimensions


def _concatenates_ranks(cat: fx.Node, world: int, run: Any) -> bool:
    """`cat(chunk(gathered, world), dim)` is how a gather along `dim` is written."""
    split = joins_pieces(cat, world)
    is_along_first = split is not None and (len(split.args) < 3 or bool(split.args[2] == 0))
    is_by_rank = is_along_first or _joins_slices(cat, world)
    return is_by_rank and known(value(cat.all_input_nodes[0]).numel() == run)


def _joins_slices(cat: fx.Node, count: int) -> bool:
    """The same for autograd's spelling: `count` equal slices along the first dimension."""
    pieces: Any = cat.args[0] if family(cat) is aten.cat else ()
    if len(pieces) != count or family(pieces[0]) is not aten.slice:
        return False
    whole, size = argument(pieces[0]), value(pieces[0]).shape[0]
    return isinstance(size, int) and all(
        family(x) is aten.slice and x.args == (whole, 0, i * size, (i + 1) * size)
        for i, x in enumerate(pieces)
    )


def joins_pieces(cat: fx.Node, count: Any) -> Any:
    """The split whose `count` equal pieces `cat` joins in their order, if there is one."""
    pieces: Any = cat.args[0]
    if len(pieces) != count or any(piece.target is not operator.getitem for piece in pieces):
        return None
    split, size = argument(pieces[0]), value(pieces[0]).numel()
    is_whole = family(split) in _SPLITS and len(value(split)) == count
    in_order = (
        x.args == (split, i) and known(value(x).numel() == size) for i, x in enumerate(pieces)
    )
    return split if is_whole and all(in_order) else None


def _kept_by_slice(node: fx.Node, outer: Any, total: Any) -> Any:
    """What is left of `total`, if the slice takes nothing but the end of the gathered dimension."""
    before, after = value(argument(node)), value(node)
    if known(before.numel() == after.numel()):
        return total
    start = node.args[2] if len(node.args) > 2 else 0
    step = node.args[4] if len(node.args) > 4 else 1
    dim = dim_of(node, before.dim())
    if start in (0, None) and step == 1 and known(math.prod(before.shape[:dim]) == outer):
        return math.prod(after.shape[dim:])
    return None


def _prefix_length(shape: Any, product: Any) -> int | None:
    lengths = range(len(shape) + 1)
    return next((n for n in lengths if known(math.prod(shape[:n]) == product)), None)
