"""What Inductor emits for the `fp8` operators that the lower pass leaves in the graph."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer, aten, simplify
from fp8_compile.graph import gather_ops, ops, weight_ops
from fp8_compile.kernels.cast import FIRST_AMAX_PROGRAMS, cast_kernel, first_amax_kernel
from fp8_compile.kernels.gemm import gemm_kernel
from fp8_compile.kernels.template import Kernel
from fp8_compile.numerics.layouts import Layout, parse_layouts
from fp8_compile.targets import EMULATED, TRITON

for _op in (
    ops.eager_cast, ops.dequantize,
    gather_ops.rank, gather_ops.shard_amaxes, gather_ops.pack, gather_ops.unpack,
    weight_ops.stored_values, weight_ops.stored_operand,
    weight_ops.gathered_values, weight_ops.gathered_cast,
):  # fmt: skip
    lowering.register(_op)(functools.partial(lowering.call_eagerly, _op))


def _launch(kernel: Kernel, buffers: Mapping[str, Buffer]) -> None:
    programs = [kernel.programs(config) for config in kernel.configs]
    lowering.launch(
        kernel.name, kernel.source, kernel.configs, programs, {**buffers, **kernel.sizes}
    )


def _sizes(x: Buffer) -> list[Any]:
    return [simplify(size) for size in x.get_size()]


def _strides(x: Buffer) -> list[Any]:
    return [simplify(stride) for stride in x.get_stride()]


def _row_major(x: Buffer) -> Buffer:
    return lowering.with_strides(x, [x.get_size()[1], 1])


@lowering.register(ops.stored)
def _stored(x: Buffer) -> Buffer:
    return lowering.stored(x)


@lowering.register(ops.cast)
def _cast(x: Buffer, scales: Sequence[Buffer], layouts: str, with_amax: bool) -> list[Buffer]:
    x, parsed, given = lowering.stored(x), parse_layouts(layouts), iter(scales)
    buffers, results = {"X": x}, []
    # A scale is made for one format, so sharing it means sharing the bytes.
    is_one_scale = len(scales) == 2 and scales[0] is scales[1] and not scales[0].get_size()
    mirrored = is_one_scale and parsed[0].transposed != parsed[1].transposed
    for index, layout in enumerate(parsed):
        rows, columns = map(simplify, layout.shape(*_sizes(x)))
        data = lowering.empty(x, layout.format.dtype, [rows, columns], [columns, 1])
        buffers[f"data_{index}"] = data
        results.append(data)
        if layout.has_block_scales:
            descales = lowering.empty(
                x, layout.descale_dtype, [layout.scale_count(rows, columns)], [1]
            )
            buffers[f"descale_{index}"] = descales
            results.append(descales)
        elif not (mirrored and index):
            scale = next(given)
            buffers[f"scale_{index}"] = lowering.with_strides(scale, [1] * len(scale.get_size()))
    if with_amax:
        buffers["amax"] = lowering.zero_bits(x)
    kernel = cast_kernel(
        _sizes(x), _strides(x), parsed, simplify,
        with_amax=with_amax, mirrored=mirrored, truncates_to_float16=lowering.architecture(x) == 89,
    )  # fmt: skip
    _launch(kernel, buffers)
    if with_amax:
        results.append(lowering.call(aten.view.dtype, buffers["amax"], torch.float32))
    return results


@lowering.register(ops.as_float8)
def _as_float8(data: Buffer, dtype: torch.dtype) -> Buffer:
    if data.get_device().type == "cpu":
        copy = lowering.call(aten.clone.default, lowering.call(aten.view.dtype, data, dtype))
        return _row_major(copy)
    # Triton has no FP8 types for the GPUs that emulate, so kernels may only write the bytes.
    return lowering.call(aten.view.dtype, _row_major(data), dtype)


@lowering.register(ops.delayed_amax)
def _delayed_amax(x: Buffer, past: Buffer) -> Buffer:
    x = lowering.stored(x)
    partials = lowering.empty(x, torch.float32, [FIRST_AMAX_PROGRAMS], [1])
    buffers = {"X": x, "past": lowering.stored(past), "partials": partials}
    _launch(first_amax_kernel(_sizes(x), _strides(x)), buffers)
    return lowering.call(aten.amax.default, partials, [0])


@lowering.register(ops.scaled_mm)
def _scaled_mm(*arguments: Any) -> Buffer:
    a, b, a_descales, b_descales, layouts, _, out_dtype, fast_accum, kernel = arguments
    if kernel == EMULATED:
        return lowering.call_eagerly(ops.scaled_mm, *arguments)
    a, b, (a_layout, b_layout) = _row_major(a), _row_major(b), parse_layouts(layouts)
    a_descales, b_descales = _descales(a, a_descales, a_layout), _descales(b, b_descales, b_layout)
    if kernel == TRITON:
        (m, k), (n, _) = _sizes(a), _sizes(b)
        out = lowering.empty(a, out_dtype, [m, n], [n, 1])
        strides = [_strides(a_descales), _strides(b_descales)]
        buffers = {"A": a, "B": b, "a_descales": a_descales, "b_descales": b_descales, "OUT": out}
        _launch(gemm_kernel(m, n, k, [a_layout, b_layout], strides), buffers)
        return out
    if a_layout.granularity == "mx":
        a_descales, b_descales = (
            lowering.call(aten.view.dtype, descales, torch.float8_e8m0fnu)
            for descales in (a_descales, b_descales)
        )
    else:
        b_descales = lowering.call(aten.permute.default, b_descales, [1, 0])
    operands = [a, lowering.call(aten.permute.default, b, [1, 0]), a_descales, b_descales]
    return lowering.vendor_scaled_mm(operands, out_dtype, fast_accum)


def _descales(data: Buffer, descales: Buffer, layout: Layout) -> Buffer:
    if not layout.has_block_scales:
        return lowering.stored(descales)
    return lowering.reinterpret(descales, *layout.scale_geometry(*_sizes(data)))
