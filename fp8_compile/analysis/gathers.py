"""Finding the all-gather that a matrix or a stack came from, and how the shards lie in it."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from fp8_compile._torch import collectives
from fp8_compile._torch.nodes import known, value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family, strip_transposes
from fp8_compile.ir.ops.gathers import Sharding
from fp8_compile.numerics.layouts import Layout, round_up

_SPLITS = (aten.split, aten.split_with_sizes, operator.getitem)
_VIEWS = (*RESHAPES, *_SPLITS, aten.slice, aten.permute, aten.select, aten.expand)
_ON_THE_WAY = (*_VIEWS, CONVERT, aten.cat, aten.constant_pad_nd)
_IN_ORDER = (*RESHAPES, CONVERT, aten.expand)  # if they keep the number of elements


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


def sharding_of(gather: Gather, layout: Layout) -> Sharding | None:
    """How the shards lie in what is cast to `layout`: the matrix, or the stack of its groups.

    None unless, less end padding, they are slices along one axis.
    """
    shard, world = value(gather.shard), gather.collective.args[1]
    path = _to_stack(gather.path, layout) if layout.groups else gather.path
    if not (path and isinstance(world, int)) or sum(family(x) is CONVERT for x in path) > 1:
        return None
    path, transposed = _before_transposes(path)
    # Read in row-major order the value is [outer, total], and each rank has a run of `total`.
    outer, run, total = 1, shard.numel(), shard.numel() * world
    for node in path[1:]:
        op = family(node)
        if op is aten.cat and known(outer == 1) and _concatenates_ranks(node, world, run):
            piece = value(node.all_input_nodes[0])
            outer = math.prod(piece.shape[: dim_of(node, piece.dim())])
            run, total = run // outer, total // outer
        elif op is aten.slice and any(_joins_slices(user, world) for user in node.users):
            continue  # checked with that `cat`, as a split is
        elif op is aten.slice and (kept := _kept_by_slice(node, outer, total)) is not None:
            total = kept
        elif op in _SPLITS:
            continue  # checked with the `cat` that must follow
        elif op not in _IN_ORDER:
            return None
        if not known(value(node).numel() == outer * total):
            return None
    whole, first = value(path[-1]).shape, _prefix_length(shard.shape, outer)
    if first is None or not known(math.prod(whole) == outer * total):
        return None
    for axis in range(len(whole)):
        edges: Any = _edges(shard.shape, whole, axis)
        inner = math.prod(whole[axis + 1 :])
        if None not in edges and edges[axis] <= first < edges[axis + 1]:
            dropped = str((run * world - total) // inner)
            is_static = dropped.isdigit() and known(total % inner == 0)
            return Sharding(world, edges, first, int(dropped), transposed) if is_static else None
    return None


def _to_stack(path: list[fx.Node], layout: Layout) -> list[fx.Node] | None:
    """`path` as far as the stack whose matrices, padded as `arrange` would, are the groups."""
    assert layout.groups
    multiple, stack = layout.multiples[layout.transposed], path[-2]
    if family(path[-1]) not in RESHAPES or value(stack).dim() != 3:
        return None
    (count, height, columns), matrix = value(stack).shape, value(path[-1])
    if family(stack) is aten.constant_pad_nd:
        sides: Any = stack.args[1]
        is_below = list(sides[:3]) == [0, 0, 0] and len(sides) == 4 and not any(stack.args[2:])
        stack = argument(stack) if is_below else stack
    rows = value(stack).shape[1]
    fits = known(height == round_up(rows, multiple)) or (
        layout.transposed and known(height == rows)
    )
    is_flattened = known(count == layout.groups.number) and known(columns == matrix.shape[1])
    return path[: path.index(stack) + 1] if fits and is_flattened else None


def _before_transposes(path: list[fx.Node]) -> tuple[list[fx.Node], bool]:
    """`path` without the transposes that it ends in, and whether their number is odd."""
    node, transposed = strip_transposes(path[-1])
    while node is not path[0] and family(node) in _IN_ORDER:
        if str(value(node).shape) != str(value(argument(node)).shape):
            break
        node, again = strip_transposes(argument(node))
        transposed ^= again
    return path[: path.index(node) + 1], transposed


def _edges(shard: Any, whole: Any, axis: int) -> tuple[int | None, ...]:
    """The shard's dimensions at which the axes of the whole meet, if it is sharded on `axis`."""
    before = [_prefix_length(shard, math.prod(whole[:n])) for n in range(axis + 1)]
    sizes = (math.prod(whole[n + 1 :]) for n in range(axis, len(whole)))
    after = (_prefix_length(shard[::-1], size) for size in sizes)
    return *before, *(None if n is None else len(shard) - n for n in after)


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
