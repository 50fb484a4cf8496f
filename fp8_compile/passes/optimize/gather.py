"""Cast each shard before it is gathered, and gather bytes.

    x = all_gather(shard)        amax = all_reduce(shard_amaxes(shard))
    q = cast(x, amax(x))         ->   q = unpack(all_gather(pack(shard, amax)))

The bytes and scales are those of casting after the gather. The amaxes of all the weights that a
process group gathers share one all-reduce.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx

from fp8_compile._torch import collectives, nodes
from fp8_compile._torch.nodes import first_computation, named, value
from fp8_compile.analysis.gathers import Gather, find_gather, readers, sharding_of
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, replace
from fp8_compile.ir.gemms import CONVERT, argument, aten, family
from fp8_compile.ir.operands import operands
from fp8_compile.ir.ops.gathers import Sharding
from fp8_compile.ir.plan import ALSO_READ_EXACTLY, GATHER_IS_OFF, NO_SMALLER, Plan
from fp8_compile.ir.sites import GemmNode, selected
from fp8_compile.ir.walks import between
from fp8_compile.numerics.amaxes import GUESS, AmaxSource
from fp8_compile.numerics.layouts import Layout

_ROUTED = "its tokens are routed after they are gathered"


class Use(NamedTuple):
    gemm: GemmNode
    role: str
    cast: fx.Node
    gather: Gather


@dataclass(eq=False)
class ByteGather:
    """One all-gather of FP8 data. It serves both orientations if they have the same scales."""

    layout: Layout
    casts: dict[fx.Node, Layout] = field(default_factory=dict)
    passes: set[str] = field(default_factory=set)  # that need it, if the gather is repeated
    amaxes: fx.Node | None = None  # agreed between the ranks


@dataclass(eq=False)
class Rewrite:
    gather: Gather
    sharding: Sharding
    payloads: list[ByteGather]
    uses: list[Use]
    shard: Any = None
    rank: Any = None


def run(graph: fx.Graph, plan: Plan) -> None:
    by_gather: dict[Hashable, list[Use]] = defaultdict(list)
    for gemm in selected(graph):
        for operand in operands(gemm):
            if not (operand.quantized and (source := operand.source)):
                continue
            if gather := find_gather(source):
                use = Use(gemm, operand.role, operand.maker, gather)
                by_gather[gather.collective, gather.index].append(use)
            elif gemm.decision.is_grouped and _picks_gathered_rows(source):
                _explain(gemm, operand.role, _ROUTED)
    rewrites = []
    for uses in by_gather.values():
        for use in uses:
            _keep_resharding(use)
        outcome = _consider(uses) if plan.all_gather else GATHER_IS_OFF
        if isinstance(outcome, Rewrite):
            rewrites.append(outcome)
            continue
        for use in uses:
            _explain(use.gemm, use.role, outcome)
    if rewrites:
        _rewrite(graph, rewrites)


def _explain(gemm: GemmNode, role: str, reason: str) -> None:
    gemm.decide(exact_gathers=(*gemm.decision.exact_gathers, (role, reason)))


def _picks_gathered_rows(matrix: fx.Node) -> bool:
    picks = aten.index, aten.index_select, aten.gather
    return family(matrix) in picks and find_gather(argument(matrix)) is not None


def _casts(gather: Gather) -> list[fx.Node]:
    return [user for user in gather.matrix.users if user.target is ops.cast]


def _keep_resharding(use: Use) -> None:
    """The user has the backward pass gather again, so no full-size FP8 copy may be saved for it."""
    path, is_stack = use.gather.path, use.role == "weight" and use.gemm.decision.is_grouped
    if nodes.is_recomputed(path[0]) and not is_stack:  # of which none ever is
        for node in [*path, *(n for cast in _casts(use.gather) for n in (cast, *cast.users))]:
            nodes.recompute_with(node, path[0])


def _consider(uses: list[Use]) -> Rewrite | str:
    """The rewrite, or the reason to leave the gather alone."""
    # A stack is two matrices if one of its GEMMs needs the experts padded.
    gather, by_matrix = uses[0].gather, {use.gather.matrix: use.gather for use in uses}
    movable = ops.amax, ops.cast
    is_read = any(n.target not in movable or argument(n) not in by_matrix for n in readers(gather))
    if is_read or len({value(matrix).dtype for matrix in by_matrix}) > 1:
        return ALSO_READ_EXACTLY
    payloads: dict[Any, ByteGather] = {}
    shardings = set()
    for cast in (cast for each in by_matrix.values() for cast in _casts(each)):
        [layout] = ops.layouts_of(cast)
        if layout.format.bits == 4:
            return "only FSDP2 gathers 4-bit values"
        if layout.groups and not layout.groups.is_even:
            # Ranks may have different groups, so only what does not depend on them can be sent.
            if layout.transposed or any(level.across != 1 for level in layout.levels):
                return _ROUTED
            layout = layout.ungrouped()
        shardings.add(sharding_of(by_matrix[argument(cast)], layout))
        _, chosen = _amax_nodes(cast)
        key = layout.canonical(), chosen and chosen.args[1:]
        payload = payloads.setdefault(key, ByteGather(layout))
        payload.casts[cast] = layout
        payload.passes |= _passes(gather, [use.gemm.node for use in uses if use.cast is cast])
    sharding = shardings.pop()
    if shardings or sharding is None or not isinstance(named(gather.collective).group_name, str):
        return "its shards are not whole rows or columns of the operand"
    sent = sum(len(payload.passes) for payload in payloads.values())
    repeats = len(set().union(*(payload.passes for payload in payloads.values())))
    if sent >= repeats * value(gather.shard).element_size():
        return NO_SMALLER
    return Rewrite(gather, sharding, list(payloads.values()), uses)


def _passes(gather: Gather, gemms: list[fx.Node]) -> set[str]:
    if not nodes.is_recomputed(gather.path[0]):
        return {"once"}
    directions = {"backward" if nodes.is_backward(gemm) else "forward" for gemm in gemms}
    return directions | {"backward" for gemm in gemms if nodes.is_recomputed(gemm)}


def _rewrite(graph: fx.Graph, rewrites: list[Rewrite]) -> None:
    order = Order(graph)
    rewrites.sort(key=lambda rewrite: order[rewrite.gather.collective])
    ranks: dict[Any, fx.Node] = {}
    together, by_collective = defaultdict(list), defaultdict(list)
    first = first_computation(graph)
    for rewrite in rewrites:
        gather, group = rewrite.gather, named(rewrite.gather.collective).group_name
        if group not in ranks:
            like = next(n for n in graph.nodes if isinstance(value(n), Tensor))
            device = value(gather.shard).device
            ranks[group] = Builder(first, like=like).call(ops.rank, group, device)
        rewrite.rank, rewrite.shard = ranks[group], gather.shard
        if (dtype := value(gather.matrix).dtype) != value(gather.shard).dtype:
            rewrite.shard = Builder(gather.collective).call(CONVERT.default, gather.shard, dtype)
        is_weight = all(use.role == "weight" for use in rewrite.uses)
        together[group, is_weight or gather.collective].append(rewrite)
        by_collective[gather.collective].append(rewrite)
    order = Order(graph)
    for each in together.values():
        _agree_on_amaxes(each, order)
    for collective, each in by_collective.items():
        _gather_bytes(collective, each)
    nodes.sort_topologically(graph)
    graph.eliminate_dead_code()


def _amax_nodes(cast: fx.Node) -> tuple[fx.Node | None, fx.Node | None]:
    """Any current amax behind a cast's scale, and any node that chooses another."""
    used = next(iter(named(cast).amaxes), None)
    if used and used.target is ops.choose_amax:
        return named(used).current, used
    return used, None


def _agree_on_amaxes(rewrites: list[Rewrite], order: Order) -> None:
    anchor = rewrites[0].gather.collective
    group = named(anchor).group_name
    for rewrite in rewrites:
        order.hoist(rewrite.shard, before=anchor)
    builder, before = Builder(anchor), anchor.prev
    local: dict[Any, fx.Node] = {}  # by the payload, or the choice of an amax, that it is for
    choices: dict[ByteGather, fx.Node | None] = {}
    for rewrite in rewrites:
        for payload in rewrite.payloads:
            _, chosen = _amax_nodes(next(iter(payload.casts)))
            shard, layout = rewrite.shard, payload.layout
            if rewrite.sharding.packing(value(shard), layout, bool(chosen)).needs_agreement:
                texts, choices[payload] = (str(rewrite.sharding), str(layout)), chosen
                local[payload] = builder.call(ops.shard_amaxes, shard, rewrite.rank, *texts)
            # A history is equal on all ranks, unless they loaded different states.
            if chosen and AmaxSource.parse(named(chosen).source).kind != GUESS:
                order.hoist(named(chosen).earlier, before=anchor)
                local[chosen] = named(chosen).earlier
    agreed: dict[Any, fx.Node] = {}
    for dtype in dict.fromkeys(value(node).dtype for node in local.values()):
        part = {key: node for key, node in local.items() if value(node).dtype == dtype}
        joined = builder.call(ops.join, list(part.values()))
        reduced = builder.call(collectives.op("all_reduce"), joined, "max", group)
        finished = builder.call(collectives.op("wait_tensor"), reduced)
        parts = builder.unpack(builder.call(ops.separate, finished, list(part.values())))
        agreed |= dict(zip(part, parts, strict=True))
    replacements: dict[Any, fx.Node] = {}
    for payload, chosen in choices.items():
        payload.amaxes = current = agreed[payload]
        if chosen:
            earlier = agreed.get(chosen, named(chosen).earlier)
            payload.amaxes = builder.call(ops.choose_amax, current, earlier, *chosen.args[2:])
            for cast in payload.casts:  # the history records the current one
                replacements |= dict(zip(_amax_nodes(cast), (current, payload.amaxes), strict=True))
    for old, new in replacements.items():
        replace(old, new)
    for node in between(before, anchor):
        nodes.save(node)  # so that gathering again needs no second all-reduce


def _start(builder: Builder, tensors: list[fx.Node]) -> list[fx.Node]:
    """Gather `tensors` in one collective, in the anchor's process group."""
    group = builder.anchor.args[1:]
    if len(tensors) == 1:
        return [builder.call(collectives.op("all_gather_into_tensor"), tensors[0], *group)]
    return builder.unpack(
        builder.call(collectives.op("all_gather_into_tensor_coalesced"), tensors, *group)
    )


def _gather_bytes(collective: fx.Node, rewrites: list[Rewrite]) -> None:
    builder, wait = Builder(collective), collectives.op("wait_tensor")
    batches = defaultdict(list)
    for rewrite in rewrites:
        for payload in rewrite.payloads:
            batches[frozenset(payload.passes)].append((rewrite, payload))
    for passes, batch in batches.items():
        packed = [_pack(builder, rewrite, payload) for rewrite, payload in batch]
        if passes == {"backward"}:  # or the forward pass would send it too, and drop it
            for node in packed:
                nodes.pin(node, backward=True)
        for (rewrite, payload), started in zip(batch, _start(builder, packed), strict=True):
            late = Builder(rewrite.gather.path[0])  # keeps any overlap that the old wait allowed
            _unpack(late, late.call(wait, started), rewrite, payload)

    finished = collectives.results(collective)
    for rewrite in rewrites:
        for old in finished.pop(rewrite.gather.index):  # read for its sizes at most
            stand_in = Builder(old).inline(
                _shaped_as_gathered, rewrite.gather.shard, rewrite.sharding.world
            )
            old.replace_all_uses_with(stand_in)
    others = [collectives.inputs(collective)[index] for index in finished]
    for olds, started in zip(
        finished.values(), _start(builder, others) if others else [], strict=True
    ):
        for old in olds:
            old.replace_all_uses_with(Builder(old).call(wait, started))
    collectives.erase(collective)


def _pack(builder: Builder, rewrite: Rewrite, payload: ByteGather) -> fx.Node:
    texts = str(rewrite.sharding), str(payload.layout)
    return builder.call(ops.pack, rewrite.shard, rewrite.rank, payload.amaxes, *texts)


def _unpack(builder: Builder, gathered: fx.Node, rewrite: Rewrite, payload: ByteGather) -> None:
    for cast, layout in payload.casts.items():
        texts = str(rewrite.sharding), str(layout)
        node = builder.call(ops.unpack, gathered, rewrite.shard, payload.amaxes, *texts)
        replace(cast, builder.unpack(node))


def _shaped_as_gathered(shard: Tensor, world: int) -> Tensor:
    return shard.new_empty(world * shard.shape[0], *shard.shape[1:])
