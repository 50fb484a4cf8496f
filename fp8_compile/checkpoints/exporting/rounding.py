"""Rounding a stored weight with its merged adapters, so that what they learned is kept.

The base's values are exact in its format. So rounding to nearest takes any change of less than half
a step back to them, and most of an adapter's changes are that small.
"""

import zlib
from dataclasses import replace

import torch
from torch import Tensor

from fp8_compile.checkpoints.exporting import whole
from fp8_compile.numerics import nvfp4
from fp8_compile.numerics.formats import encode, pack, round_stochastically
from fp8_compile.numerics.stored import Stored

_MOST_LOST = 0.05  # of the adapters' change, along its own direction


def keeping_change(key: str, merged: Tensor, nearest: Stored, base: Stored) -> Stored:
    """`nearest`, which is `merged` rounded, unless that loses its change from `base`.

    Then it rounds stochastically, which keeps the change on average. The draws depend only on the
    weight's `key`, so all ranks and all exports agree.
    """
    spans, lost, squares = whole.slices(len(merged), 1), 0.0, 0.0
    for rows in spans:
        change = merged[rows] - base.rows(rows.start, rows.stop).values()
        error = merged[rows] - nearest.rows(rows.start, rows.stop).values()
        lost, squares = lost + float((error * change).sum()), squares + float(change.square().sum())
    if not squares:
        return base
    if not abs(lost) > _MOST_LOST * squares:
        return nearest
    # Under a smaller scale than its own, all of a block's values would move.
    held = replace(nearest, descales=torch.maximum(nearest.descales, base.descales))
    format, seed = held.layout.format, torch.tensor(zlib.crc32(key.encode()) >> 1).int()
    lines = torch.arange(merged[..., 0].numel(), device=merged.device).view(*merged.shape[:-1], 1)
    columns = torch.arange(merged.shape[-1], device=merged.device)
    for rows in spans:
        scaled = held.rows(rows.start, rows.stop).scaled(merged[rows])
        noise = nvfp4.noise(seed, lines[rows], columns)
        codes = encode(round_stochastically(scaled, noise, format), format)
        held.data[rows] = codes if format.per_byte == 1 else pack(codes)
    return held
