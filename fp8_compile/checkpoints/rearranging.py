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
from fp8_compile.numerics.stored import Stored, part_shapes, row_by_row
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
        by_level = zip(*(x.lines() for x in given.values()), strict=True)
        levels = [convert(dict(zip(given, lines, strict=True))) for lines in by_level]
        split = {k: _by_row(x, [lines[k] for lines in levels], first) for k, x in made.items()}
        if all(split.values()):
            return {key: regrouped(x, first.layout) for key, x in split.items() if x}
    is_flipped = is_one_to_one and all(_is_same(data, first.data.mT) for data in made.values())
    if is_flipped and first.layout.is_symmetric and first.columns is None:
        return {key: Stored(x, first.descales.mT, first.layout) for key, x in made.items()}
    raise StateError(f"this architecture rearranges the columns of {name}, across its scales")


def _by_row(data: Tensor, levels: list[Tensor], like: Stored) -> Stored | None:
    """`data` in the format of `like`, if each of the `levels` has a line for each of its rows."""
    layout = row_by_row(like.layout)
    width = like.columns if like.columns is not None else data.shape[-1]
    shape, *grids = part_shapes((*data.shape[:-1], width), layout)
    pairs = list(zip(levels, grids, strict=True))
    # Some conversions squeeze a single column of scales away.
    if data.shape != shape or any(x.shape not in (grid, _squeezed(grid)) for x, grid in pairs):
        return None
    return like.with_parts(data, *(x.reshape(grid) for x, grid in pairs), layout=layout)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _is_same(x: Tensor, other: Tensor) -> bool:
    return x is other or (x.shape == other.shape and (x.is_meta or torch.equal(x, other)))


def regrouped(split: Stored, layout: Layout) -> Stored:
    """`split` has descales for each row. It is put in `layout` if those agree, and else stays."""
    levels = zip(Blocks.of_levels(layout), split.parts[1:], strict=True)
    grids = (lines[..., :: blocks.height or split.shape[-2], :] for blocks, lines in levels)
    held = split.with_parts(split.data, *grids, layout=layout)
    return held if all(map(torch.equal, held.lines(), split.parts[1:])) else split
