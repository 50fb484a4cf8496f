"""One weight's FP8 gathers under FSDP2.

FSDP2's gather is a prefetch of the casts that the weight's GEMMs are expected to ask for. A cast
that was not foreseen is gathered when it is asked for, and foreseen from then on. So a wrong guess
costs time once, and never changes a result.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch import dynamo, fsdp
from fp8_compile.distributed import amaxes
from fp8_compile.distributed.gathered import GatheredWeight
from fp8_compile.ir import ops
from fp8_compile.ir.plan import ALSO_READ_EXACTLY, NO_SMALLER
from fp8_compile.numerics import history, shards
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import ROLES, Delayed, Recipe
from fp8_compile.runtime.layers import layer_of

_WEIGHT = ROLES.index("weight")


@dataclass(frozen=True)
class Need:
    """One set of bytes and scales."""

    layout: Layout
    dtype: torch.dtype  # that the weight is rounded to first
    delayed: Delayed | None


@dataclass(frozen=True)
class Received:
    gathered: Tensor
    amaxes: Tensor | None  # if they did not travel with the bytes: those used, then the current


class Source:
    def __init__(self, name: str, managed: fsdp.Managed, recipe: Recipe, flavor: str) -> None:
        self.name, self.managed, self.place = name, managed, managed.place
        self.layer = layer_of(managed.sharded, managed.slot)
        self.shape = (self.place.total_rows, *self.shard.shape[1:])
        self.like_shard = torch.empty(self.place.padded_rows, *self.shape[1:], device="meta")
        world = self.place.group.size()
        dropped = world * self.place.padded_rows - self.shape[0]
        self.sharding = shards.Sharding(world, 0, 1, dropped, by_columns=False)
        # Keyed by whether the gather is the backward pass's.
        self.guessed = {
            backward: self._guess(recipe, flavor, backward) for backward in (False, True)
        }
        self.asked: dict[bool, dict[Need, None]] = {False: {}, True: {}}
        self.agreed: dict[Need, Tensor] = {}
        self.received: dict[Need, Received] = {}
        self.gathered_in_backward = False
        self.sent_sizes: list[tuple[int, torch.dtype]] = []
        self.is_in_step = False  # if not, nothing has said that `agreed` is still true
        self.was_read_exactly = False
        self.is_exact = False
        self.gathered_exactly: Tensor | None = None  # FSDP2's buffer, which it frees and refills
        ops.SOURCES[id(self)] = self

    @property
    def shard(self) -> Tensor:
        return fsdp.local(self.managed.sharded).detach()

    def _guess(self, recipe: Recipe, flavor: str, backward: bool) -> list[Need]:
        cast = recipe.casts("grad_input" if backward else "output")["weight"]
        if cast is None:
            return []
        dtype, device = self.managed.compute_dtype, self.shard.device.type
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
        sizes = [self._packed_size(need.layout) for gather in gathers for need in gather]
        exact = len(gathers) * self.like_shard.numel() * self.managed.compute_dtype.itemsize
        return NO_SMALLER if sum(sizes) >= exact else None

    def _packed_size(self, layout: Layout) -> int:
        return shards.packed_size(self.like_shard, self.sharding, layout)

    def _spans_ranks(self, layout: Layout) -> bool:
        return amaxes.spans_ranks(layout, self.place)

    def own_amaxes(self, needs: list[Need]) -> dict[tuple[Any, Need], tuple[Any, Tensor]]:
        """What this rank brings to the all-reduce, for those of `needs` that span ranks."""
        parts = {}
        for need in needs:
            if self._spans_ranks(need.layout):
                dtypes = self.managed.compute_dtype, need.dtype
                own = amaxes.own_part(self.shard, need.layout, self.place, *dtypes)
                past = [self._past(need.delayed, own)] if need.delayed else []
                parts[self, need] = self.place.group, torch.stack([*past, own])
        return parts

    def _past(self, delayed: Delayed, like: Tensor) -> Tensor:
        """The weight's past amax, as the next forward graph will find it."""
        new_step = torch.ones((), dtype=torch.bool, device=like.device)
        advanced, _ = history.advance(*self.layer.state(like.device), new_step)
        return history.past_amaxes(advanced, delayed)[_WEIGHT].view_as(like)

    def _agree(self, needs: list[Need]) -> None:
        missing = [need for need in needs if need not in self.agreed]
        for (_, need), agreed in amaxes.agree(self.own_amaxes(missing)).items():
            self.agreed[need] = agreed

    def _pack(self, need: Need) -> tuple[Tensor, Tensor | None]:
        values, blocks = self._padded().to(need.dtype), Blocks.of(need.layout, self.place.first_row)
        if need not in self.agreed:
            return shards.pack(values, blocks, need.layout, None, 0), None
        past, current = self.agreed[need][0], self.agreed[need][-1]
        used = history.past_or_current(past, current, _WEIGHT) if need.delayed else current
        margin = need.delayed.margin if need.delayed else 0
        sent = shards.pack(values, blocks, need.layout, blocks.within(used, len(values)), margin)
        return sent, torch.stack([used, current])

    def _padded(self) -> Tensor:
        shard = self.shard.to(self.managed.compute_dtype)
        missing = self.place.padded_rows - len(shard)
        return F.pad(shard, (0, 0) * (shard.dim() - 1) + (0, missing)) if missing else shard

    def _gather_now(self, sent: Tensor) -> Tensor:
        gathered = sent.new_empty(self.sharding.world * len(sent), *sent.shape[1:])
        dist.all_gather(list(gathered.chunk(self.sharding.world)), sent, self.place.group)
        return gathered

    def before_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
        backward = dynamo.in_backward()
        if self.is_exact:
            sent, described = [self._padded()], None
        else:
            if not (backward or self.is_in_step):
                self.agreed = {}
            needs = self.needs(backward)
            self._agree(needs)
            packed = {need: self._pack(need) for need in needs}
            sent = [data for data, _ in packed.values()]
            described = backward, {need: agreed for need, (_, agreed) in packed.items()}
        sizes = [(each.numel(), each.dtype) for each in sent]
        if sizes != self.sent_sizes:
            self.sent_sizes = sizes
            self.managed.forget_buffers()
        return tuple(sent), described

    def after_gather(
        self, outputs: tuple[Tensor, ...], described: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        if described is None:
            contents, self.received = outputs[0][: self.shape[0]].detach(), {}
            # A graph that only reads its values, as a router's does, goes on reading them by key.
            if out is not None and self.layer.is_compiled and not any(self.asked.values()):
                self.gathered_exactly = contents
                return None
        else:
            self.gathered_in_backward, agreed = described
            self.received = {
                need: Received(data, agreed[need])
                for need, data in zip(agreed, outputs, strict=True)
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
        return self._gather_now(self._padded())[: self.shape[0]]

    def _received(self, need: Need) -> Received:
        self.asked[self.gathered_in_backward][need] = None
        copy = self.received.get(need)
        if copy is None or not copy.gathered.untyped_storage().nbytes():
            self._agree([need])
            sent, agreed = self._pack(need)
            copy = Received(self._gather_now(sent), agreed)
        return copy

    def cast(self, layout: Layout, dtype: torch.dtype, delayed: Delayed | None) -> list[Tensor]:
        copy = self._received(Need(layout.canonical(), dtype, delayed))
        used = current = None
        if copy.amaxes is not None:
            used, current = copy.amaxes[:, : Blocks.of(layout).grid(*self.shape)[0]]
        data, scales = shards.unpack(copy.gathered, self.like_shard, used, self.sharding, layout)
        data = ops.as_float8(data, layout.format.dtype)
        if layout.has_block_scales:
            return [data, scales.clone()]
        shape = [] if layout.has_one_scale else [-1]
        current = scales if current is None else current
        return [data, scales.reshape(shape), current.reshape(shape).clone()]
