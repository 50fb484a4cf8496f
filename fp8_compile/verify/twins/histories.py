"""The twins of the kernels that update delayed scaling's state."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.kernels.windows import Piece
from fp8_compile.numerics import history as rules
from fp8_compile.numerics.recipes import ROLES
from fp8_compile.verify import samples
from fp8_compile.verify.samples import Samples
from fp8_compile.verify.twins.base import Arguments, Trial, Twin, device_of

_STATE = ("history_", "pending_")


class _InPlace(Twin):
    def harmless(self, arguments: Arguments) -> Arguments:
        return arguments | {k: x.clone() for k, x in arguments.items() if k.startswith(_STATE)}


def _made_up(arguments: Arguments, made: Samples, prefixes: tuple[str, ...]) -> Arguments:
    """Amaxes so far apart that some histories are stale, with zeros among them."""
    found = {}
    for name in (name for name in arguments if name.startswith(prefixes)):
        amaxes = made.log_uniform(arguments[name], 2**-12, 2**4 if "history" in name else 2**12)
        found[name] = amaxes.where(amaxes > 2**-9, 0.0)
    return arguments | found


@dataclass(frozen=True)
class Advance(_InPlace):
    windows: Sequence[int]

    def pieces(self, before: Arguments, after: Arguments) -> Iterator[Piece]:
        for i, window in enumerate(self.windows):
            old = before[f"history_{i}"], before[f"pending_{i}"]
            results = rules.advance(*old, before["new_step"], window)
            for kind, values in zip(("history", "pending", "past"), results, strict=True):
                yield Piece(f"{kind}_{i}", after[f"{kind}_{i}"], ..., values)

    def trials(self, arguments: Arguments, makes_up: bool = True) -> Iterator[Trial]:
        made = Samples(device_of(arguments))
        for starts_a_step in (True, False):
            before = _made_up(arguments, made, _STATE)
            before["new_step"] = torch.full_like(arguments["new_step"], starts_a_step)
            for i in range(len(self.windows)):
                samples.poison(before[f"past_{i}"])
            yield Trial(before, self.harmless(before), self.pieces)


@dataclass(frozen=True)
class Record(_InPlace):
    slots: Sequence[int]

    def pieces(self, before: Arguments, after: Arguments) -> Iterator[Piece]:
        pendings: dict[str, Tensor] = {}
        for j, slot in enumerate(self.slots):
            layer, role = divmod(slot, len(ROLES))
            name = f"pending_{layer}"
            row = pendings.setdefault(name, before[name].clone()).view(len(ROLES), -1)[role]
            row.copy_(rules.record(row, before[f"amax_{j}"].flatten()[: len(row)]))
        return (Piece(name, after[name], ..., values) for name, values in pendings.items())

    def trials(self, arguments: Arguments, makes_up: bool = True) -> Iterator[Trial]:
        """Amaxes above the pending ones, of any size, and not finite."""
        made = Samples(device_of(arguments))
        for factor in (2.0**24, 1.0, math.inf):
            before = _made_up(arguments, made, ("pending_", "amax_"))
            for j in range(len(self.slots)):
                before[f"amax_{j}"] *= factor
            yield Trial(before, self.harmless(before), self.pieces)
