"""The FP8 copies that a launch writes, each with the values that it was made from.

A fused producer's values are never in memory. So the interpreter runs the kernel with one more
store beside each copy's: that of the matrix before it is scaled, to the same places.
"""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import torch

from fp8_compile.kernels.program import parse_programs
from fp8_compile.kernels.steps import Value
from fp8_compile.numerics import groups, reference
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.slots import grid_slots
from tests.support import oracle

UNWRITTEN = -(2.0**127)  # what a buffer for an operand holds at first

_BLOCKS = {
    "tensor": (None, None),
    "row": (1, None),
    "1x128": (1, 128),
    "128x128": (128, 128),
    "mx": (1, 32),
}
_ROUNDINGS = {
    "exact": False,
    "pow2": True,
    "pow4": "pow4",
    "pow16": "coarse",
    "ceil": "ceil",
    "floor": "floor",
}


@dataclass(frozen=True)
class Store:
    """A Quantize step, by the names of the kernel's arguments."""

    data: str
    descales: str
    layout: Layout
    is_guessed: bool
    ends: str | None  # of its groups, unless they are even


def with_operands(source):
    """The kernel with a first argument `operand_<data>` for each of its `Store`s, and those."""
    lines, stores, steps, ends = [], {}, {}, None
    for line in source.splitlines():
        lines.append(line)
        if match := re.match(r"\s+# (\w+ = (GroupTiles|Quantize)\(.*)", line):
            [step] = parse_programs(match[1])[0].steps
            steps.setdefault(step.name, []).append(step)
            ends = str(step.ends) if match[2] == "GroupTiles" else ends
        elif match := re.match(r"\s+tl\.store\((data_(\w+?)(_j\d+|)) \+", line):
            data, name, job = match.groups()
            step = steps[name].pop(0)  # two steps write a copy that has two halves
            lines.append(
                re.sub(rf"\b{name}\b", step.matrix, line).replace("data_", "operand_data_")
            )
            is_guessed = isinstance(step.amax, Value)
            stores[data] = Store(data, step.results[-1] + job, step.layout, is_guessed, ends)
    arguments = "".join(f"operand_{data}, " for data in stores)
    changed = re.sub(r"(@triton\.jit\ndef fp8_\w+\()", rf"\1{arguments}", "\n".join(lines) + "\n")
    return changed, list(stores.values())


@dataclass
class Copy:
    layout: Layout
    operand: torch.Tensor  # float32, arranged and padded as `data` is
    data: torch.Tensor
    descales: torch.Tensor | None
    spans: list[slice] | None  # of each expert: rows, or if it is transposed columns
    is_exact: bool  # whether the interpreter's operand is bit for bit the machine code's

    @staticmethod
    def of(store, operand, arguments, is_exact):
        data, spans = arguments[store.data].clone(), None
        layout, descales = store.layout.as_operand(), arguments.get(store.descales)
        descales = descales.clone() if layout.levels and descales is not None else None
        if layout.groups:
            if layout.groups.is_even:
                ends = groups.even_ends(data, layout.groups.number, layout.transposed)
            elif layout.transposed:
                ends = groups.aligned_ends(arguments[store.ends], layout.groups.multiple)
            else:
                ends = arguments[store.ends]
            spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))
            if layout.swizzled:
                descales = descales[grid_slots(layout, data.shape, data, ends)].flatten()
                layout = replace(layout, swizzled=False)
        return Copy(layout, operand, data, descales, spans, is_exact)

    def _parts(self):
        """For each expert, or for the whole: the operand, the bytes, and each one's descale."""
        layout, descales = self.layout, self.descales
        if descales is not None and layout.has_block_scales:
            descales = reference.apply_descales(torch.ones(self.data.shape), descales, layout)
        for expert, span in enumerate(self.spans or [slice(None)]):
            place = (slice(None), span) if layout.transposed else (span,)
            if descales is None:
                own = None
            elif self.spans and layout.transposed and not layout.has_block_scales:
                own = descales[expert, :, None].expand_as(self.data[place])
            else:
                own = descales.expand_as(self.data)[place]
            yield self.operand[place], self.data[place], own

    def amaxes(self):
        return [_written(x).abs().max().item() if x.numel() else 0.0 for x, *_ in self._parts()]

    def assert_is_the_oracles(self, amaxes=None):
        """`amaxes` are those that delayed scaling is to use, as `amaxes()` gives them."""
        layout = self.layout
        if not layout.levels:  # bytes that are only moved
            moved = self.operand.to(layout.format.dtype).view(self.data.dtype)
            assert_same_fp8(self.data, moved, True, f"{layout}, against its source")
            return
        dtype = oracle.DTYPES["e5m2" if layout.format.is_wide else "e4m3", "ocp"]
        how = dtype, _BLOCKS[layout.granularity], _ROUNDINGS[layout.rounding]
        for index, (operand, data, descales) in enumerate(self._parts()):
            if not operand.numel():
                continue
            assert (operand != UNWRITTEN).all(), f"part of {layout} is not written"
            values, scales = oracle.quantize(operand, *how, amaxes and amaxes[index])
            wanted = torch.from_numpy(values.view(np.uint8)).view(data.dtype)
            assert_same_fp8(data, wanted, self.is_exact, f"{layout}, against the oracle")
            if descales is not None:
                matters = operand != 0  # padding may have any scale
                wanted = torch.from_numpy(np.float32(1) / scales)[matters]
                torch.testing.assert_close(descales[matters], wanted, rtol=0, atol=0)


def _written(operand):
    return operand.where(operand != UNWRITTEN, 0)


def assert_same_fp8(found, wanted, is_exact, label):
    """Unless `is_exact`, one value in 1000 may be a step away, as after a producer on a GPU."""
    differs = found.view(torch.uint8) != wanted.view(torch.uint8)
    if found.is_floating_point():
        differs &= ~(found.float().isnan() & wanted.float().isnan())
    message = f"{label}: {differs.sum()} of {differs.numel()} bytes differ"
    assert differs.sum() <= (0 if is_exact else differs.numel() / 1000), message
    if differs.any():
        steps = found.view(torch.uint8)[differs].int() - wanted.view(torch.uint8)[differs].int()
        # What is left of a cancellation, as in GELU's tail, has no right bits to begin with.
        error = (found.float() - wanted.float())[differs].abs()
        is_noise = error <= 1e-6 * wanted.float().nan_to_num().abs().max()
        assert ((steps.abs() == 1) | is_noise).all(), f"{message}, some by more than a step"
