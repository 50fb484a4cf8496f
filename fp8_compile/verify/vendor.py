"""Checking each kind of call to the vendor's GEMM once, on a small product."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import gpus, side_graphs
from fp8_compile.hardware.targets import VENDOR, alignments
from fp8_compile.ir import ops
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.kernels.gemm import plain_epilogue
from fp8_compile.numerics.layouts import join_layouts, round_up
from fp8_compile.numerics.products import product_shape
from fp8_compile.verify import verdicts
from fp8_compile.verify.trials import find_fault, first_line, is_lack_of_memory
from fp8_compile.verify.twins import Product
from fp8_compile.verify.twins.base import Arguments

# Before padding. They differ, and take several tiles and scale blocks each, the last a part.
_ROWS, _COLUMNS, _DEPTH = 197, 267, 650


class Library(NamedTuple):
    """The vendor's GEMMs."""

    multiply: Callable[..., Tensor] = ops.vendor_gemm  # takes the arguments of `ops.matmul`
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
        remedy = f"{'A bfloat16' if 'e2m1' in text else 'Our own'} GEMM now does its work."
        remedy = "It now gets transposed copies." if VendorCall.parse(text).has_views else remedy
        verdicts.note_fault(key, subject, device, fault, remedy)
    else:
        verdicts.note_pass(key, subject)
    return bool(fault)


class _Refused(Exception):
    """The library raised an error."""


def _fault(call: VendorCall, device: torch.device, library: Library) -> str | None:
    epilogue = plain_epilogue(call.out_dtype, 0 if call.has_bias else None)
    layouts = join_layouts([call.a, call.b])

    def run(given: Arguments) -> None:
        descales = (
            [x for name, x in given.items() if name.startswith(side)] for side in ("a_", "b_")
        )
        operands = given["A"], given["B"], *descales
        how = layouts, given.get("X0"), call.out_dtype, call.fast_accum, VENDOR
        try:
            product = library.multiply(*operands, given.get("ends"), *how)
        except Exception as error:
            if is_lack_of_memory(error):  # which says nothing of the call, and differs by rank
                raise
            raise _Refused(first_line(error)) from None
        if call.a.groups and not call.a.transposed:  # it need not write the rows of no group
            rows = torch.arange(len(product), device=device)[:, None]
            product = product.where(rows < given["ends"][-1], 0.0)
        given["OUT"].copy_(product)

    return find_fault(run, Product(str(epilogue), layouts=layouts), _arguments(call, device))


def _arguments(call: VendorCall, device: torch.device) -> Arguments:
    """Of the right shapes, with no values yet."""
    sizes = zip((_ROWS, _COLUMNS, _DEPTH), alignments(VENDOR, call.a, call.b), strict=True)
    rows, columns, depth = (round_up(size, multiple) for size, multiple in sizes)
    depth = (
        round_up(depth, call.a.groups.multiple) if call.a.groups and call.a.transposed else depth
    )
    rows = round_up(rows, 16) if call.a.is_viewed else rows  # as it is a stride
    count = call.a.groups.number if call.a.groups and not call.a.transposed else 1
    b_shape = (columns, depth * count) if call.b.transposed else (columns * count, depth)
    out_shape = product_shape((rows, depth), b_shape, (call.a, call.b))
    found = {"OUT": torch.empty(out_shape, dtype=call.out_dtype, device=device)}
    for side, shape, layout in (("a", (rows, depth), call.a), ("b", b_shape, call.b)):
        held = shape[0], shape[1] // layout.format.per_byte
        data = torch.empty(held, dtype=layout.format.dtype, device=device)
        found[side.upper()] = data.view(shape[::-1]).t() if layout.is_viewed else data
        for name, level in zip(("descales", "outer"), layout.levels, strict=False):
            found[f"{side}_{name}"] = data.new_empty(
                layout.descale_shape(level, *shape), dtype=level.dtype
            )
    if call.has_bias:
        found["X0"] = found["OUT"].new_empty(columns)
    if call.a.groups:
        number, multiple, _ = call.a.groups
        found["ends"] = torch.tensor([multiple] * number, dtype=torch.int32, device=device)
    return found
