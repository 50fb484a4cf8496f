"""The memory behind a stored weight and all its views, and the ways of writing to it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import conversions, dynamo, wrapper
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
    def __init__(self, held: Stored, wanted: Layout) -> None:
        self.wanted = wanted  # `held` has it, or has descales for each row where it has been cut up
        self._hold(held)
        self.is_agreed = False  # whether other ranks' rows are known to share this one's scales
        self.is_shard = False  # of a DTensor, as of the last `state_dict`
        self.writes = 0
        self.was_read = False  # since the last write, and not only by GEMMs
        self.lost_updates = 0
        self.is_trained = False  # through a master weight
        self.draft: Callable[[], Draft | None] = lambda: None
        self.master: Any = None  # what all optimizers share; see masters.py

    def _hold(self, held: Stored) -> None:
        """Take `held` as the contents, and cache the `parts` and `form` that each call reads."""
        self.held, self.parts, self.form = held, (held.data, held.descales), _form(held)

    def copied(self, held: Stored) -> Store:
        """A store for `held`, which is a copy of some or all of this one."""
        copy = Store(held, self.wanted)
        copy.lost_updates, self.was_read = self.lost_updates, True
        return copy

    def keep_draft(self, span: tuple[int, int], values: Tensor) -> None:
        """Until the initialiser that is running returns."""
        if (variables := conversions.running_initializer()) is not None:
            variables["fp8_compile_draft"] = draft = Draft(span, values)
            self.draft = weakref.ref(draft)

    def rounded(self, held: Stored, before: Tensor, values: Tensor, first_row: int) -> Stored:
        """`values` in FP8, to replace the rows `held`, whose values are `before`."""
        wanted = self.wanted
        is_loaded_apart = self.is_shard and not held.is_stack and conversions.is_in_dcp()
        if is_loaded_apart and wanted.rounding == "exact":
            # Each rank sees only its rows. Powers of two merge later with no second rounding.
            new = Stored.of(values, replace(wanted, rounding="pow2"), first_row)
            return replace(new, layout=replace(new.layout, rounding="exact"))
        return updates.edited(held, before, values) or Stored.of(values, wanted, first_row)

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
            raise updates.too_many_lost()
        return count

    def replace(self, new: Stored, is_agreed: bool = False) -> None:
        """Rows beyond those of `new` are padding. Addresses stay, which CUDA graphs rely on."""
        new, old = new.padded(len(self.held.data)), self.held
        if new.layout != old.layout:
            self._require_private()
        old.data.copy_(new.data)
        if new.layout == old.layout:
            old.descales.copy_(new.descales)
        else:
            with torch.inference_mode(old.data.is_inference()):
                descales = new.descales.to(old.data.device, copy=True)
            self._hold(Stored(old.data, descales, new.layout))
        # A compiled graph that awaits its backward pass has saved the bytes, not the weight.
        torch.autograd.graph.increment_version(old.data)
        self.is_agreed, self.writes, self.was_read = is_agreed, self.writes + 1, False

    @property
    def is_shared(self) -> bool:
        """Whether its memory is shared with other processes."""
        return self.held.data.is_cpu and self.held.data.is_shared()

    def _require_private(self) -> None:
        if self.is_shared:
            raise Fp8Error(
                "This write needs other scales than those that the FP8 weight shares with other "
                "processes. Make it before share_memory(), or copy_ in a whole matrix."
            )

    def write(self, start: int, stop: int, source: Stored | Tensor) -> None:
        if self.held.data.is_meta or start == stop:
            return
        is_by_row = self.wanted.granularity == "row"
        if isinstance(source, Stored) and is_by_row and not source.layout.has_block_scales:
            # Any scale serves for a row, so bytes with row or tensor scales are not rounded again.
            source = replace(source, layout=replace(source.layout, rounding=self.wanted.rounding))
        if isinstance(source, Stored) and row_by_row(source.layout) != row_by_row(self.wanted):
            source = source.values()
        if isinstance(source, Tensor):
            source = Stored.of(source.to(self.held.data.device), self.wanted, start)
        if stop - start == len(self.held.data) and source.layout == self.wanted:
            self.replace(source)
            return
        whole, part = self.held.split(), source.split()
        if self.is_shared:  # `replace` may refuse
            whole = whole.copy()
        whole.data[start:stop], whole.descales[start:stop] = part.data, part.descales
        if whole.layout != self.wanted:
            descales, loses_nothing = whole.merged_descales(self.wanted)
            whole = Stored(whole.data, descales, self.wanted) if loses_nothing else whole
        self.replace(whole)

    def send(self) -> tuple[Tensor, Tensor]:
        split = self.held.split()
        return split.data, split.descales

    def receive(self, data: Tensor, descales: Tensor, first_row: int, is_empty: bool) -> Stored:
        """The matrix that every rank's `send` makes up. It keeps `data`, which FSDP2 manages."""
        whole = Stored(
            data, descales, self.wanted if self.held.is_stack else row_by_row(self.wanted)
        )
        if whole.layout == self.wanted:
            return whole
        if self.is_agreed and not is_empty:  # nothing writes to a rank with no rows
            descales, agrees = whole.merged_descales(self.wanted)
            # Only a write on some ranks and not on others could break this.
            return Stored(data, torch.where(agrees, descales, torch.nan), self.wanted)
        merged = whole.merged(self.wanted)
        data.data.copy_(merged.data)
        self.replace(merged.rows(first_row, first_row + len(self.held.data)), is_agreed=True)
        return Stored(data, merged.descales, self.wanted)


class Rows:
    """Some rows of a store, or a view of them, with the attributes that it has for the whole."""

    def __init__(self, store: Store, span: tuple[int, int], views: tuple[View, ...]) -> None:
        self.store, self.span, self.views = store, span, views

    @property
    def held(self) -> Stored:
        with wrapper.untraced():  # the compiler asks for the parts of a real weight
            return self.store.held.rows(*self.span)

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        held = self.held
        return held.data, held.descales

    @property
    def form(self) -> str:
        return _form(self.held) + (str(self.views) if self.views else "")


def _form(held: Stored) -> str:
    parts = [(x.shape, x.stride(), x.dtype) for x in (held.data, held.descales)]
    return sys.intern(f"{held.layout} {parts}")  # equal strings are then compared by identity
