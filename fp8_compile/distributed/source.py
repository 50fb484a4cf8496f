"""One weight's FP8 gathers under FSDP2.

FSDP2's gather is a prefetch of the casts that the weight's GEMMs are expected to ask for. A cast
that was not foreseen is gathered when it is asked for, and foreseen from then on. So a wrong guess
costs time once, and never changes a result.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fp8_compile._torch import dynamo, fsdp
from fp8_compile.distributed import amaxes, packing
from fp8_compile.distributed.gathered import GatheredWeight
from fp8_compile.distributed.packing import Need, Shard, Unpack
from fp8_compile.ir import ops
from fp8_compile.ir.plan import ALSO_READ_EXACTLY, NO_SMALLER, Plan
from fp8_compile.numerics.history import window
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Delayed, Recipe
from fp8_compile.runtime import together
from fp8_compile.runtime.layers import layer_of
from fp8_compile.runtime.together import Call


class Packed(NamedTuple):
    parts: Sequence[Tensor]  # that travel: the data, then any scales
    amaxes: Sequence[Tensor]  # if they are agreed: those used, then the current


class Source:
    def __init__(self, name: str, managed: fsdp.Managed, recipe: Recipe, plan: Plan) -> None:
        self.name, self.managed, self.place, self.plan = name, managed, managed.place, plan
        self.layer = layer_of(managed.sharded, managed.slot)
        self.shape = (self.place.total_rows, *self.own.shape[1:])
        group, rows = self.place.group, self.place.padded_rows
        self.shard = Shard(self.shape, group.size(), group.rank(), rows, managed.compute_dtype)
        self.batch = [self]  # the weights of its all-gather that share its launches
        # Keyed by whether the gather is the backward pass's.
        self.guessed = {
            backward: self._guess(recipe, plan.flavor, backward) for backward in (False, True)
        }
        self.asked: dict[bool, dict[Need, None]] = {False: {}, True: {}}
        self.agreed: dict[Need, Sequence[Tensor]] = {}
        self.to_send: dict[Need, Packed] | None = None
        self.received: dict[Need, Packed] = {}
        # Keyed by whether it was the backward pass that took them.
        self.unpackings: dict[bool, dict[Unpack, None]] = {False: {}, True: {}}
        self.unpacked: dict[bool, dict[Unpack, list[Tensor]]] = {}
        self.gathered_in_backward = False
        self.sent_sizes: list[tuple[int, torch.dtype]] = []
        self.is_in_step = False  # if not, nothing has said that `agreed` is still true
        self.was_read_exactly = False
        self.is_exact = False
        self.gathered_exactly: Tensor | None = None  # FSDP2's buffer, which it frees and refills
        ops.SOURCES[id(self)] = self

    @property
    def own(self) -> Tensor:
        return fsdp.local(self.managed.sharded).detach()

    def _guess(self, recipe: Recipe, flavor: str, backward: bool) -> list[Need]:
        cast = recipe.casts("grad_input" if backward else "output")["weight"]
        if cast is None:
            return []
        dtype, device = self.managed.compute_dtype, self.own.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        return [Need(Layout.of(cast, recipe, flavor, backward).canonical(), dtype, recipe.delayed)]

    def needs(self, backward: bool) -> list[Need]:
        found = list(self.asked[backward]) or self.guessed[backward]
        if not (backward or self.managed.reshards or self.asked[False]):
            found = found + self.guessed[True]
        return list(dict.fromkeys(found))

    def why_not_fp8(self) -> str | None:
        if self.was_read_exactly:
            return ALSO_READ_EXACTLY
        gathers = [self.needs(backward) for backward in (False, True)[: 1 + self.managed.reshards]]
        if not all(gathers):
            return "a GEMM takes it in high precision"
        if not all(need.layout.can_be_gathered for gather in gathers for need in gather):
            return "NVFP4 is gathered only in 16x16 blocks"
        sent = sum(sum(self.shard.packing(x).sent_bytes) for gather in gathers for x in gather)
        count = self.shard.padded_rows * torch.Size(self.shape[1:]).numel()
        exact = len(gathers) * count * self.managed.compute_dtype.itemsize
        return NO_SMALLER if sent >= exact else None

    def state(self, delayed: Delayed) -> list[Tensor]:
        """Delayed scaling's history and pending amaxes."""
        sizes = self.shape[0] if len(self.shape) == 3 else 0, window(delayed)
        return [self.layer.state(kind, self.own.device, *sizes) for kind in ("history", "pending")]

    def _packing(self, need: Need) -> Call:
        return Call(packing.Pack(self.shard, need), [self.own, *self.agreed.get(need, ())[:1]])

    def _gather_now(self, sent: Tensor) -> Tensor:
        gathered = sent.new_empty(self.shard.world * len(sent), *sent.shape[1:])
        dist.all_gather(list(gathered.chunk(self.shard.world)), sent, self.place.group)
        return gathered

    def _pack_batch(self, backward: bool) -> None:
        wanted = {each: each.needs(backward) for each in self.batch if not each.is_exact}
        for each in wanted:
            each.agreed, each.to_send = each.agreed if backward or each.is_in_step else {}, {}
        agree(wanted)
        pairs = [(each, need) for each, needs in wanted.items() for need in needs]
        packed = together.run([each._packing(need) for each, need in pairs], self.plan)
        for (each, need), parts in zip(pairs, packed, strict=True):
            assert each.to_send is not None
            each.to_send[need] = Packed(parts, each.agreed.get(need, ()))

    def before_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
        backward = dynamo.in_backward()
        if self.is_exact:
            sent, described = [self.shard.padded(self.own)], None
        else:
            if self.to_send is None:  # it is the first of its batch
                self._pack_batch(backward)
            packed, self.to_send = self.to_send or {}, None
            sent = [_as_bytes(part) for each in packed.values() for part in each.parts]
            described = backward, {need: (len(x.parts), x.amaxes) for need, x in packed.items()}
        sizes = [(each.numel(), each.dtype) for each in sent]
        if sizes != self.sent_sizes:
            self.sent_sizes = sizes
            self.managed.forget_buffers()
        return tuple(sent), described

    def after_gather(
        self, outputs: tuple[Tensor, ...], described: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        self.drop_unpacked()
        if described is None:
            contents, self.received = outputs[0][: self.shape[0]].detach(), {}
            # A graph that only reads its values, as a router's does, goes on reading them by key.
            if out is not None and self.layer.is_compiled and not any(self.asked.values()):
                self.gathered_exactly = contents
                return None
        else:
            (self.gathered_in_backward, packed), parts = described, iter(outputs)
            self.received = {
                need: Packed([next(parts) for _ in range(count)], agreed)
                for need, (count, agreed) in packed.items()
            }
            if out is not None:
                return None
            with torch.inference_mode(False):
                contents = torch.tensor([id(self)], device="cpu")
        if out is None:
            return GatheredWeight.holding(contents, self.shape, dtype, outputs[0].device), ()
        # The parameter itself stays: it may hold a gradient.
        if not fsdp.local(out).contents.is_floating_point():
            fsdp.local(out).contents, self.gathered_exactly = contents, None
        return None

    def values(self) -> Tensor:
        self.was_read_exactly = True
        if self.gathered_exactly is not None and self.gathered_exactly.untyped_storage().nbytes():
            return self.gathered_exactly.clone()
        return self._gather_now(self.shard.padded(self.own))[: self.shape[0]]

    def operand(self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None) -> list[Tensor]:
        need, backward = Need(layout.canonical(), dtype, delayed), dynamo.in_backward()
        unpacking = Unpack(self.shard, need, layout)
        self.asked[self.gathered_in_backward][need] = None
        if not self._has(need):
            agree({self: [need]})
            [parts] = together.run([self._packing(need)], None)
            gathered = [self._gather_now(_as_bytes(part)) for part in parts]
            call = _unpacking(unpacking, Packed(gathered, self.agreed.get(need, ())))
            [results] = together.run([call], None)
        else:
            if backward not in self.unpacked:
                self._unpack_batch(backward)
            # The first time, compiling for it alone would cost more than it saves.
            plan = self.plan if unpacking in self.unpackings[backward] else None
            results = self.unpacked[backward].pop(unpacking, [])
            results = results or together.run([_unpacking(unpacking, self.received[need])], plan)[0]
        self.unpackings[backward][unpacking] = None
        return [results[0].view(need.layout.format.dtype), *results[1:]]

    def drop_unpacked(self) -> None:
        """Free the operands that were made ahead and not taken, and stop making them."""
        for backward, left in self.unpacked.items():
            for unpacking in left:
                del self.unpackings[backward][unpacking]
        self.unpacked = {}

    def _has(self, need: Need) -> bool:
        copy = self.received.get(need)
        return bool(copy and copy.parts[0].untyped_storage().nbytes())

    def _unpack_batch(self, backward: bool) -> None:
        """Make the operands that the same pass took from these weights last time."""
        waiting = [each for each in self.batch if backward not in each.unpacked]
        pairs = [
            (each, x) for each in waiting for x in each.unpackings[backward] if each._has(x.need)
        ]
        calls = [_unpacking(x, each.received[x.need]) for each, x in pairs]
        for each in waiting:
            each.unpacked[backward] = {}
        for (each, unpacking), results in zip(pairs, together.run(calls, self.plan), strict=True):
            each.unpacked[backward][unpacking] = results


def _as_bytes(x: Tensor) -> Tensor:
    return x.flatten().view(torch.uint8)


def _unpacking(unpacking: Unpack, packed: Packed) -> Call:
    parts = unpacking.shard.packing(unpacking.need).parts
    dtypes = [unpacking.need.layout.format.dtype, *(part.dtype for part in parts[1:])]
    return Call(unpacking, [*map(Tensor.view, packed.parts, dtypes), *packed.amaxes])


def agree(wanted: Mapping[Source, Sequence[Need]]) -> None:
    """Give each source the amaxes that span ranks and that it lacks, by one all-reduce a group."""
    batches: dict[tuple[Source, Delayed | None], list[tuple[Source, Need]]] = defaultdict(list)
    for source, needs in wanted.items():
        for need in dict.fromkeys(needs):
            if source.shard.packing(need).needs_agreement and need not in source.agreed:
                batches[source.batch[0], need.delayed].append((source, need))
    parts: dict[Any, tuple[Any, Tensor]] = {}
    for (first, delayed), pairs in batches.items():
        calls = [Call(packing.OwnAmaxes(each.shard, need), [each.own]) for each, need in pairs]
        if delayed:
            states = [x for each, _ in pairs for x in each.state(delayed)]
            calls.append(Call(packing.Pasts(delayed), states))
        keys = [*pairs, (first, delayed)]
        for key, [own] in zip(keys, together.run(calls, first.plan), strict=False):
            parts[key] = first.place.group, own
    agreed = amaxes.agree(parts)
    for (first, delayed), pairs in batches.items():
        used = currents = [agreed[pair] for pair in pairs]
        if delayed:
            each_of = zip(pairs, currents, agreed[first, delayed], strict=True)
            calls = [Call(need.choose_amax, amaxes) for (_, need), *amaxes in each_of]
            used = [amax for [amax] in together.run(calls, first.plan)]
        for (source, need), *amaxes_of_it in zip(pairs, used, currents, strict=True):
            source.agreed[need] = amaxes_of_it
