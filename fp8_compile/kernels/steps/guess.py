"""The step that takes an amax from earlier calls, so that a cast need not wait for its own."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fp8_compile.kernels.steps.base import Input, Lines, Output, Step
from fp8_compile.kernels.steps.quantize import scale_of
from fp8_compile.kernels.tile import Scope
from fp8_compile.kernels.windows import Launch, Piece
from fp8_compile.numerics.amaxes import GUESS, AmaxSource
from fp8_compile.numerics.layouts import Groups, Layout, Size, amax_shape
from fp8_compile.numerics.recipes import ROLES


@dataclass(frozen=True)
class GuessAmax(Step):
    """Of the matrix, or of the tile's group.

    A second launch works out the right amaxes and writes them. It casts again only the groups
    for which they give another scale.
    """

    current: str  # the output of an `Amax`
    layout: Layout
    source: AmaxSource
    earlier: tuple[Input, ...]  # each layer's past amaxes, which belong to this call; or the cache

    @property
    def is_cached(self) -> bool:
        return self.source.kind == GUESS

    def outputs(self, rows: Size, columns: Size, groups: Groups | None) -> list[Output]:
        kinds, shape = (
            ["used", *["guess"] * self.is_cached],
            amax_shape(rows, columns, None, groups),
        )
        return [Output(f"{kind}_{self.name}", shape, torch.float32, True) for kind in kinds]

    def read_cache(self, scope: Scope) -> Lines:
        """Another stream may write the cache at any time, so all programs take the first reading.

        It is kept negated, as zero means none yet. Atomics on one number give all threads the same.
        """
        groups, group = scope.tile.groups, " + group" * bool(scope.tile.groups)
        agreed = f"guess_{self.name}{scope.suffix}.to(tl.pointer_type(tl.int32)){group}"
        mask = f", mask=group < {groups.number}, other=0" if groups else ""
        yield f"cached = tl.load({self._cache(scope, 0)}{group}{mask})"
        yield f'tl.atomic_cas({agreed}, 0, cached | -0x80000000, sem="relaxed")'
        yield f'{self.name}_bits = tl.atomic_add({agreed}, 0, sem="relaxed") & 0x7FFFFFFF'

    def triton(self, scope: Scope) -> Lines:
        if scope.recasts:
            if scope.tile.groups:  # or else `check_all_groups` has defined it
                yield from self._right_amaxes(scope, self.name, scope.tile.own_group)
        elif self.is_cached:
            bits = f"tl.full((1,), {self.name}_bits, tl.int32)"
            yield f"{self.name} = {bits}.to(tl.float32, bitcast=True)"
        else:
            yield f"{self.name} = {self._with_margin(self._earlier(scope, scope.tile.own_group))}"

    def check_all_groups(self, scope: Scope) -> Lines:
        """For each program of the second launch, once. It marks groups in `wrong`."""
        groups = scope.tile.groups
        count, name = (groups.number, f"{self.name}_all") if groups else (1, self.name)
        line = f"{name}_line"
        yield f"{line} = tl.arange(0, {2 ** count.bit_length() if groups else 1})"
        yield from self._right_amaxes(scope, name, line)
        guess = self._with_margin(f"{name}_earlier")
        sides = (f"{amax}, {scale_of(amax, self.layout)}" for amax in (guess, name))
        yield f"{name}_is_wrong = is_wrong_guess({', '.join(sides)})"
        yield f"wrong |= {name}_is_wrong"
        mask = f"mask=({line} <= {count}) & (program == 0)"
        yield f"tl.store(used_{self.name}{scope.suffix} + {line}, {name}, {mask})"
        if self.is_cached:
            mask = f"mask=({line} < {count}) & (program == 0)"
            amaxes, casts, misses = (f"{self._cache(scope, row)} + {line}" for row in range(3))
            yield f"tl.store({amaxes}, {name}.to(tl.int32, bitcast=True), {mask})"
            yield f'tl.atomic_add({casts}, {line} * 0 + 1, {mask}, sem="relaxed")'
            yield f'tl.atomic_add({misses}, {name}_is_wrong, {mask}, sem="relaxed")'

    def _right_amaxes(self, scope: Scope, name: str, line: str) -> Lines:
        """Defines `name`, the amaxes that stand for the groups `line`."""
        groups, current, earlier = scope.tile.groups, f"{name}_current", f"{name}_earlier"
        mask = f", mask={line} <= {groups.number}, other=0.0" if groups else ""
        yield f"{current} = tl.load({self.current}{scope.suffix} + {line}{mask})"
        yield f"{earlier} = {self._earlier(scope, line)}"
        least, most = self.source.bounds
        chosen = self._with_margin(f"earlier_unless_far({current}, {earlier}, {least}, {most})")
        finite = f'tl.where({current} < float("inf"), {chosen}, {current})'
        yield f"{name} = {current if self.is_cached else finite}"

    def _earlier(self, scope: Scope, line: str) -> str:
        """The largest past amax, or the one that the first launch agreed on."""
        groups = scope.tile.groups
        mask = f", mask={line} < {groups.number}, other=0.0" if groups else ""
        if self.is_cached:
            return f"tl.abs(tl.load(guess_{self.name}{scope.suffix} + {line}{mask}))"
        loads = (f"tl.load({past} + {line}{mask})" for past in self.earlier)
        return functools.reduce("tl.maximum({}, {})".format, loads)

    def _with_margin(self, amax: str) -> str:
        return f"with_margin({amax}, {self.source.margin})" if self.source.margin else amax

    def _cache(self, scope: Scope, row: int) -> str:
        """See `ops.choose_amax` for its rows."""
        count = scope.tile.groups.number if scope.tile.groups else 1
        return f"{self.earlier[0]} + {(3 * ROLES.index(self.source.role) + row) * count}"

    def written(self, launch: Launch) -> Iterator[Piece]:
        """The amaxes that stand in the end. A guess, and its cache, change only the speed."""
        earlier = functools.reduce(torch.maximum, map(launch.input, self.earlier))
        used = self.source.choose(launch.buffer(self.current), earlier)
        yield launch.piece(f"used_{self.name}", used)
