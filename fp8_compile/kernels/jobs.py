"""What one launch of the cast kernel does, as data. Integers are positions among its inputs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8_compile.numerics.layouts import Layout, Size, round_up

SUMMED_ROWS = 64  # for each partial column sum; every tile's height is a multiple of it


class Copy(NamedTuple):
    """One FP8 copy of a value. With neither `scale` nor `amax`, it finds its own block scales."""

    text: str  # of its layout
    scale: int | None = None
    amax: int | None = None
    pasts: Sequence[int] = ()  # delayed scaling's; `amax` stands in while they are all zero
    margin: int = 0
    writes_scale: bool = False
    writes_descale: bool = False
    mirrors: bool = False  # it is the copy before it, transposed

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.text)


class Value(NamedTuple):
    """A matrix that the kernel holds tile by tile, and what it makes of it."""

    name: str  # of a leaf or a step
    dtype: str  # that it is rounded to
    copies: Sequence[Copy] = ()
    amaxes: Sequence[int | None] = ()  # the dimension of each, or None for both
    sums_rows: bool = False


class Output(NamedTuple):
    name: str
    shape: Sequence[Size]
    dtype: torch.dtype
    is_maximum: bool = False  # taken with atomics, so it must start at zero

    @property
    def strides(self) -> list[Size]:
        return [*self.shape[1:], 1][: len(self.shape)]


class Job(NamedTuple):
    """One pass over some matrices of one shape."""

    leaves: Sequence[int]  # the first has that shape, and the rest broadcast to it
    steps: Sequence[tuple[str, str]]  # a name and its Triton expression; leaf i is `x{i}`
    values: Sequence[Value]
    unless: Sequence[int] = ()  # it is skipped if any of these is above zero

    def outputs(self, rows: Size, columns: Size) -> list[Output]:
        found = []
        for v, value in enumerate(self.values):
            for c, copy in enumerate(value.copies):
                found += _outputs_of(copy, f"{v}_{c}", rows, columns)
            for a, dim in enumerate(value.amaxes):
                shape = [] if dim is None else [(columns, rows)[dim]]
                found.append(Output(f"amax_{v}_{a}", shape, torch.float32, is_maximum=True))
            if value.sums_rows:
                # In pairs: a symbolic count that could be 1 would cost a recompile.
                count = 2 * (round_up(rows, 2 * SUMMED_ROWS) // (2 * SUMMED_ROWS))
                found.append(Output(f"sums_{v}", [count, columns], torch.float32))
        return found


def _outputs_of(copy: Copy, suffix: str, rows: Size, columns: Size) -> list[Output]:
    layout = copy.layout
    shape = layout.shape(rows, columns)
    found = [Output(f"data_{suffix}", shape, layout.format.dtype)]
    if layout.has_block_scales:
        count = layout.scale_count(*shape)
        return [*found, Output(f"descale_{suffix}", [count], layout.descale_dtype)]
    by_row = layout.granularity == "row"
    if copy.writes_scale:
        lines = columns if layout.transposed else rows
        found.append(Output(f"scale_{suffix}", [lines] if by_row else [], torch.float32))
    if copy.writes_descale:
        size = [shape[0], 1] if by_row else []
        found.append(Output(f"descale_{suffix}", size, torch.float32, bool(copy.pasts)))
    return found


def to_text(jobs: Sequence[Job]) -> str:
    return json.dumps(jobs)


def from_text(text: str) -> list[Job]:
    return [
        Job(
            leaves,
            steps,
            [
                Value(n, dtype, [Copy(*c) for c in copies], *rest)
                for n, dtype, copies, *rest in values
            ],
            unless,
        )
        for leaves, steps, values, unless in json.loads(text)
    ]
