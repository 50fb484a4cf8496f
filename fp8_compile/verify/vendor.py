"""Checking each kind of call to the vendor's GEMM once, on a small product."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import gpus, side_graphs
from fp8_compile.hardware.targets import VENDOR, alignments
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.kernels.gemm import plain_epilogue
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.groups import SIDE_BY_SIDE, STACKED, SUMMED
from fp8_compile.numerics.layouts import Layout, join_layouts, round_up
from fp8_compile.verify import verdicts
from fp8_compile.verify.trials import find_fault, first_line, is_lack_of_memory
from fp8_compile.verify.twins import Product
from fp8_compile.verify.twins.base import Arguments

# Before padding. They differ, and take several tiles and scale blocks each, the last a part.
_ROWS, _COLUMNS, _DEPTH, _GROUPS = 197, 267, 650, 3


class Library(NamedTuple):
    """The vendor's GEMMs."""

    multiply: Callable[..., Tensor] = VendorCall.run
    version: Callable[[], str] = gpus.blas_version


def failing(calls: Iterable[str], device: torch.device, library: Library) -> tuple[str, ...]:
    """Those of the `calls`, as text, that give a wrong result or an error on this device."""
    return tuple(text for text in sorted(set(calls)) if _fails(text, device, library))


def _fails(text: str, device: torch.device, library: Library) -> bool:
    subject, key = f"The vendor's GEMM for {text}", (text, device, library)
    if key in verdicts.outcomes and not verdicts.outcomes[key].notice:
        return False
    if gpus.is_capturing(device):
        verdicts.note_unchecked(key, subject, "it was compiled while a CUDA graph was captured")
        return False

    def check() -> str | None:
        return side_graphs.aside(lambda: _fault(VendorCall.parse(text), device, library), device)

    try:
        fault = verdicts.verdict(f"{text} {library.version()}", device, check)
    except _Refused as error:  # not kept, as its cause may pass
        fault = str(error)
    except Exception as error:
        verdicts.note_unchecked(key, subject, first_line(error))
        return False
    if fault:
        remedy = "Our own GEMM now does its work."
        remedy = "It now gets transposed copies." if VendorCall.parse(text).has_views else remedy
        verdicts.note_fault(key, subject, device, fault, remedy)
    else:
        verdicts.note_pass(key, subject)
    return bool(fault)


class _Refused(Exception):
    """The library raised an error."""


def _fault(call: VendorCall, device: torch.device, library: Library) -> str | None:
    epilogue = plain_epilogue(dtype_name(call.out_dtype), 0 if call.has_bias else None)
    twin = Product(str(epilogue), layouts=join_layouts([call.a, call.b]), form=call.form)

    def run(given: Arguments) -> None:
        operands = (given[name] for name in ("A", "B", "a_descales", "b_descales"))
        try:
            product = library.multiply(call, *operands, given.get("X0"), given.get("ends"))
        except Exception as error:
            if is_lack_of_memory(error):  # which says nothing of the call, and differs by rank
                raise
            raise _Refused(first_line(error)) from None
        if call.form in (STACKED, SIDE_BY_SIDE):  # it need not write the rows of no group
            rows = torch.arange(len(product), device=device)[:, None]
            product = product.where(rows < given["ends"][-1], 0.0)
        given["OUT"].copy_(product)

    return find_fault(run, twin, _arguments(call, device))


def _arguments(call: VendorCall, device: torch.device) -> Arguments:
    """Of the right shapes, with no values yet."""
    sizes = zip((_ROWS, _COLUMNS, _DEPTH), alignments(VENDOR, call.a, call.b), strict=True)
    rows, columns, depth = (round_up(size, multiple) for size, multiple in sizes)
    if call.form == SUMMED or call.a.is_viewed:  # the width of a weight, or a stride
        rows = round_up(rows, 16)

    def empty(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def descales(data: Tensor, layout: Layout, has_groups_along: bool) -> Tensor:
        shape: list[int] = [] if layout.has_one_scale and not call.form else [len(data), 1]
        shape = [layout.scale_count(*data.shape)] if layout.has_block_scales else shape
        shape = [_GROUPS, len(data)] if has_groups_along else shape
        return empty(*shape, dtype=layout.descale_dtype)

    a = empty(rows, depth, dtype=call.a.format.dtype)
    b_rows, b_depth = (_GROUPS if call.form == form else 1 for form in (STACKED, SIDE_BY_SIDE))
    b = empty(b_rows * columns, b_depth * depth, dtype=call.b.format.dtype)
    a, b = (
        x.view(x.shape[::-1]).t() if own.is_viewed else x for x, own in ((a, call.a), (b, call.b))
    )
    found = {
        "A": a,
        "B": b,
        "a_descales": descales(a, call.a, call.form == SUMMED),
        "b_descales": descales(b, call.b, call.form in (SUMMED, SIDE_BY_SIDE)),
        "OUT": empty(*[_GROUPS] * (call.form == SUMMED), rows, columns, dtype=call.out_dtype),
    }
    if call.has_bias:
        found["X0"] = empty(columns, dtype=call.out_dtype)
    if call.form:
        found["ends"] = torch.tensor([16] * _GROUPS, dtype=torch.int32, device=device)
    return found
