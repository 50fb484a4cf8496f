"""The memory behind a stored weight and all its views, and the ways of writing to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored, row_by_row
from fp8_compile.numerics.tiles import Tiling


@dataclass(eq=False)
class Store:
    held: Stored
    wanted: Layout  # `held` has it, or has descales for each row where it has been cut up
    is_agreed: bool = False  # whether other ranks' rows are known to share this one's scales
    writes: int = 0

    def replace(self, new: Stored, is_agreed: bool = False) -> None:
        """Rows beyond those of `new` are padding. Addresses stay, which CUDA graphs rely on."""
        new, old = new.padded(len(self.held.data)), self.held
        old.data.copy_(new.data)
        if new.layout == old.layout:
            old.descales.copy_(new.descales)
        else:
            with torch.inference_mode(old.data.is_inference()):
                self.held = Stored(
                    old.data, new.descales.to(old.data.device, copy=True), new.layout
                )
        self.is_agreed, self.writes = is_agreed, self.writes + 1

    def write(self, start: int, stop: int, source: Stored | Tensor) -> None:
        if self.held.data.is_meta or start == stop:
            return
        if isinstance(source, Stored) and row_by_row(source.layout) != row_by_row(self.wanted):
            source = source.values()
        if isinstance(source, Tensor):
            source = Stored.of(source.to(self.held.data.device), Tiling(self.wanted, start))
        if stop - start == len(self.held.data) and source.layout == self.wanted:
            self.replace(source)
            return
        whole, part = self.held.split(), source.split()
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
        whole = Stored(data, descales, row_by_row(self.wanted))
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
