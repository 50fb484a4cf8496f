"""The memory behind a stored weight and all its views, and the ways of writing to it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import callers, dynamo, wrapper
from fp8_compile._torch.wrapper import View
from fp8_compile.errors import Fp8Error
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored, row_by_row
from fp8_compile.storage import updates


@dataclass(eq=False)
class Draft:
    """Exact values, between the steps of an initialiser such as `trunc_normal_`."""

    span: tuple[int, int]
    values: Tensor


class Store:
    def __init__(self, held: Stored, wanted: Layout, shard_dim: int = 0) -> None:
        self.wanted = wanted  # `held` has it, or has descales for each row where it has been cut up
        self._hold(held)
        self.shard_dim = shard_dim  # along which FSDP2 deals it out, if it does
        self.is_agreed = False  # whether other ranks' rows are known to share this one's scales
        self.is_shard = False  # of a DTensor, as of the last `state_dict`
        self.writes = 0
        self.was_read = False  # since the last write, and not only by GEMMs
        self.lost_updates = 0
        self.is_trained = False  # through a master weight
        self.draft: Callable[[], Draft | None] = lambda: None
        self.master: Any = None  # what all optimizers share; see masters.py

    def new_zeros(self, shape: Sequence[int], device: torch.device) -> Store:
        return Store(Stored.zeros(shape, self.wanted, device), self.wanted, self.shard_dim)

    def _hold(self, held: Stored) -> None:
        """Take `held` as the contents, and cache the `parts` and `form` that each call reads."""
        self.held, self.parts, self.form = held, held.parts, _form(held)

    def copied(self, held: Stored) -> Store:
        """A store for `held`, which is a copy of some or all of this one."""
        copy = Store(held, self.wanted, self.shard_dim)
        copy.lost_updates, self.was_read = self.lost_updates, True
        return copy

    def initialize(self, span: tuple[int, int], values: Tensor) -> Draft:
        """Write one step of an initialiser. Reads give the exact `values` while the draft lives."""
        self.write(*span, values)
        draft = Draft(span, values)
        self.draft, self.lost_updates = weakref.ref(draft), 0
        return draft

    def update(self, span: tuple[int, int], before: Tensor, values: Tensor) -> None:
        """Write `values` over the rows whose values are `before`. Raises at too many lost ones."""
        held, wanted = self.held.rows(*span), self.wanted
        shares_scales = self.is_shard and (self.shard_dim or not held.is_stack)
        is_exact_shard = shares_scales and wanted.rounding == "exact"
        if is_exact_shard and callers.running(callers.DCP) is not None:
            # Each rank sees only its rows. Powers of two merge later with no second rounding.
            new = Stored.of(values, replace(wanted, rounding="pow2"), span[0])
            new = replace(new, layout=replace(new.layout, rounding="exact"))
        else:
            new = updates.edited(held, before, values) or Stored.of(values, wanted, span[0])
        self.lost_updates = self.lost_updates_after(held, values, new)
        self.write(*span, new)

    def lost_updates_after(self, old: Stored, exact: Tensor, new: Stored) -> int:
        """The count once `new`, which is `exact` rounded, replaces `old`. Raises at too many."""
        was_read = self.was_read or dynamo.compiled_code() is not None  # a graph reads unseen
        if not was_read or old.data.is_meta or exact.is_meta:
            return self.lost_updates
        device = old.data.device
        exact, new = exact.to(device), new.copy(device)
        count = updates.count_lost(self.lost_updates, old, exact, new, self.is_trained)
        if count > updates.MOST_LOST_UPDATES:
            self.lost_updates = 0
            raise Fp8Error(
                "Small changes to a weight that is stored in FP8 have been rounded away "
                f"{updates.MOST_LOST_UPDATES} times, and this one would be too. {updates.REMEDY}"
            )
        return count

    def replace(self, new: Stored, is_agreed: bool = False) -> None:
        """Rows beyond those of `new` are padding. Addresses stay, which CUDA graphs rely on."""
        new, old = new.padded(len(self.held.data)), self.held
        if new.layout != old.layout and self.is_shared:
            raise Fp8Error(
                "This write needs other scales than those that the FP8 weight shares with other "
                "processes. Make it before share_memory(), or copy_ in a whole matrix."
            )
        old.data.copy_(new.data)
        if new.layout == old.layout:
            for own, descales in zip(old.parts[1:], new.parts[1:], strict=True):
                own.copy_(descales)
        else:
            with torch.inference_mode(old.data.is_inference()):
                levels = [each.to(old.data.device, copy=True) for each in new.parts[1:]]
            self._hold(new.with_parts(old.data, *levels))
        # A compiled graph that awaits its backward pass has saved the bytes, not the weight.
        torch.autograd.graph.increment_version(old.data)
        self.is_agreed, self.writes, self.was_read = is_agreed, self.writes + 1, False

    @property
    def is_shared(self) -> bool:
        """Whether its memory is shared with other processes."""
        return self.held.data.is_cpu and self.held.data.is_shared()

    def write(self, start: int, stop: int, source: Stored | Tensor) -> None:
        if self.held.data.is_meta:
            return
        if isinstance(source, Stored) and source.is_stack and self.wanted.has_one_scale:
            self._admit_scales_of(source)  # an empty shard too, or the ranks would differ
        if start == stop:
            return
        is_by_row = self.wanted.granularity == "row"
        if isinstance(source, Stored) and is_by_row and not source.layout.has_block_scales:
            # Any scale serves for a row, so bytes with row or tensor scales are not rounded again.
            source = replace(source, layout=replace(source.layout, rounding=self.wanted.rounding))
        if isinstance(source, Stored) and not self._takes_bytes_of(source):
            source = source.values()
        if isinstance(source, Tensor):
            source = Stored.of(source.to(self.held.data.device), self.wanted, start)
        if stop - start == len(self.held.data) and source.layout == self.wanted:
            self.replace(source)
            return
        whole, part = self.held.split(), source.split()
        if self.is_shared:  # `replace` may refuse
            whole = whole.copy()
        for own, new in zip(whole.parts, part.parts, strict=True):
            own[start:stop] = new
        if whole.layout != self.wanted:
            joined, loses_nothing = whole.unsplit(self.wanted)
            whole = joined if loses_nothing else whole
        self.replace(whole)

    def _admit_scales_of(self, source: Stored) -> None:
        """Give up powers of two, if only they keep a stack from taking the bytes of `source`."""
        if self.wanted != source.layout == replace(self.wanted, rounding="exact"):
            self.replace(replace(self.held, layout=replace(self.held.layout, rounding="exact")))
            self.wanted = source.layout

    def _takes_bytes_of(self, source: Stored) -> bool:
        """A matrix can be split into rows to take them. A stack's matrices cannot."""
        finest = row_by_row(self.wanted)
        if source.is_stack and finest != self.wanted:
            return source.layout == self.wanted
        return row_by_row(source.layout) == finest


class Rows:
    """Some rows of a store, or a view of them, with the attributes that it has for the whole."""

    def __init__(self, store: Store, span: tuple[int, int], views: tuple[View, ...]) -> None:
        self.store, self.span, self.views = store, span, views

    @property
    def held(self) -> Stored:
        with wrapper.untraced():  # the compiler asks for the parts of a real weight
            return self.store.held.rows(*self.span)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.held.parts

    @property
    def form(self) -> str:
        return _form(self.held) + (str(self.views) if self.views else "")


def _form(held: Stored) -> str:
    parts = [(x.shape, x.stride(), x.dtype) for x in held.parts]
    return sys.intern(f"{held.layout} {held.columns} {parts}")  # to be compared by identity
