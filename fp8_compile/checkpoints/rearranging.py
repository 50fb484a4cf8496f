"""Applying transformers' conversions to FP8 weights.

They move whole rows. So they can be applied to a weight's bytes, and then to a copy of its scales
for each row, and no value changes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fp8_compile.errors import StateError
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored, row_by_row
from fp8_compile.storage.renaming import Convert


def convert_stored(convert: Convert, given: Mapping[str, Stored]) -> dict[str, Stored]:
    """`convert` for FP8 weights. Rows that no longer share their block's scale keep their own."""
    (name, first), *others = given.items()
    if any(row_by_row(x.layout) != row_by_row(first.layout) for _, x in others):
        raise StateError(f"{name} is joined with weights that have another kind of scale")
    made = convert({key: x.data for key, x in given.items()})
    is_one_to_one = len(made) == len(given) == 1
    if is_one_to_one and all(_is_same(data, first.data) for data in made.values()):
        return dict.fromkeys(made, first)
    if {data.shape[-1] for data in made.values()} <= {x.data.shape[-1] for x in given.values()}:
        lines = convert({key: _lines(x) for key, x in given.items()})
        grids = {k: Blocks.of(row_by_row(first.layout)).grid_of(x.shape) for k, x in made.items()}
        # Some conversions squeeze a single column of scales away.
        if all(tuple(lines[k].shape) in (grid, _squeezed(grid)) for k, grid in grids.items()):
            return {
                k: regrouped(x, lines[k].reshape(grids[k]), first.layout) for k, x in made.items()
            }
    is_flipped = is_one_to_one and all(_is_same(data, first.data.mT) for data in made.values())
    if is_flipped and first.layout.is_symmetric:
        return {key: Stored(x, first.descales.mT, first.layout) for key, x in made.items()}
    raise StateError(f"this architecture rearranges the columns of {name}, across its scales")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _is_same(x: Tensor, other: Tensor) -> bool:
    return x is other or (x.shape == other.shape and (x.is_meta or torch.equal(x, other)))


def _lines(held: Stored) -> Tensor:
    rows = held.data.shape[-2]
    height = Blocks.of(held.layout).height or rows
    return held.descales.repeat_interleave(height, -2)[..., :rows, :]


def regrouped(data: Tensor, lines: Tensor, layout: Layout) -> Stored:
    """With descales for each row in `lines`: in `layout` if they agree, else row by row."""
    height = Blocks.of(layout).height or data.shape[-2]
    held = Stored(data, lines[..., ::height, :], layout)
    return held if torch.equal(_lines(held), lines) else Stored(data, lines, row_by_row(layout))
