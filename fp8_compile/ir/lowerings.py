"""What Inductor emits for the `fp8` operators that the lower pass leaves in the graph."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer, aten, simplify
from fp8_compile.hardware.targets import BF16, EMULATED, TRITON
from fp8_compile.ir import gather_ops, group_ops, kernel_ops, ops, weight_ops
from fp8_compile.kernels import jobs
from fp8_compile.kernels.cast import Strided, cast_kernel
from fp8_compile.kernels.gemm import gemm_kernel, grouped_gemm_kernel
from fp8_compile.kernels.history import advance_kernel, record_kernel
from fp8_compile.kernels.template import Kernel
from fp8_compile.numerics.layouts import Layout, parse_layouts

for _op in (
    ops.amax, ops.copy_as, ops.delayed_amax, ops.scale, ops.descale, ops.dequantize,
    ops.past_or_current, ops.advance, ops.past_amaxes, ops.record,
    gather_ops.rank, gather_ops.shard_amaxes, gather_ops.join, gather_ops.separate,
    gather_ops.pack, gather_ops.unpack,
    group_ops.grouped_mm, group_ops.group_amax, group_ops.align, group_ops.group_cast,
    group_ops.emulated_grouped_mm,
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


def _empty(like: Buffer, output: jobs.Output) -> Buffer:
    return lowering.empty(like, output.dtype, output.shape, output.strides)


@lowering.register(ops.cast)
def _emulated_cast(x: Buffer, scales: Sequence[Buffer], layouts: str) -> list[Buffer]:
    copies = [jobs.Copy(str(layout)) for layout in parse_layouts(layouts)]
    outputs = jobs.Job([0], [], [jobs.Value("x0", "", copies)]).outputs(*_sizes(x))
    results = [_empty(x, output) for output in outputs]
    lowering.call_eagerly(kernel_ops.cast_into, x, scales, layouts, results)
    return results


@lowering.register(kernel_ops.launch)
def _fused(inputs: Sequence[Buffer], zeros: Buffer, first_zero: int, text: str) -> list[Buffer]:
    inputs = [
        lowering.with_strides(x, [1]) if len(x.get_size()) == 1 else lowering.stored(x)
        for x in inputs
    ]
    described = [Strided(_sizes(x), _strides(x), x.get_dtype()) for x in inputs]
    results = {}
    for job, output in kernel_ops.outputs_of(text, [each.shape for each in described]):
        count, shape = simplify(kernel_ops.zeros_taken(output)), output.shape
        if not isinstance(count, int):
            result = lowering.zeros(zeros, shape)
        elif count:
            result = lowering.reinterpret(zeros, shape, output.strides, first_zero)
            first_zero += count
        else:
            result = _empty(zeros, output)
        results[f"{output.name}_j{job}"] = result
    kernel = cast_kernel(jobs.from_text(text), described, simplify, lowering.architecture(zeros))
    _launch(kernel, {f"X{index}": x for index, x in enumerate(inputs)} | results)
    return list(results.values())


@lowering.register(ops.as_float8)
def _as_float8(data: Buffer, dtype: torch.dtype) -> Buffer:
    return lowering.view_as_dtype(_row_major(data), dtype)


def _has_triton(x: Buffer) -> bool:
    return bool(x.get_device().type == "cuda")


@lowering.register(kernel_ops.advance_all)
def _advance_all(*arguments: Any) -> Any:
    histories, pendings, new_step, windows = arguments
    pasts = [lowering.empty(each, torch.float32, _sizes(each), [1]) for each in pendings]
    if _has_triton(new_step):
        buffers = _numbered(history=histories, pending=pendings, past=pasts)
        _launch(advance_kernel(windows), buffers | {"new_step": new_step})
    else:
        lowering.call_eagerly(kernel_ops.advance_into, *arguments, pasts)
    return pasts


@lowering.register(kernel_ops.record_all)
def _record_all(pendings: Sequence[Buffer], amaxes: Sequence[Buffer], slots: list[int]) -> None:
    if _has_triton(pendings[0]):
        buffers = _numbered(pending=pendings, amax=[lowering.stored(each) for each in amaxes])
        _launch(record_kernel(len(pendings), slots), buffers)
    else:
        lowering.call_eagerly(kernel_ops.record_all, pendings, amaxes, slots)


def _numbered(**lists: Sequence[Buffer]) -> dict[str, Buffer]:
    return {f"{name}_{i}": each for name, items in lists.items() for i, each in enumerate(items)}


@lowering.register(ops.scaled_mm)
def _scaled_mm(*arguments: Any) -> Buffer:
    a, b, a_descales, b_descales, layouts, bias, out_dtype, fast_accum, kernel = arguments
    if kernel in (EMULATED, BF16):  # on a chip with FP8, the lower pass has inlined the latter
        return lowering.call_eagerly(ops.scaled_mm, *arguments)
    a, b, (a_layout, b_layout) = _row_major(a), _row_major(b), parse_layouts(layouts)
    a_descales, b_descales = _descales(a, a_descales, a_layout), _descales(b, b_descales, b_layout)
    if kernel == TRITON:
        (m, k), (n, _) = _sizes(a), _sizes(b)
        out = lowering.empty(a, out_dtype, [m, n], [n, 1])
        strides = [_strides(a_descales), _strides(b_descales)]
        buffers = {"A": a, "B": b, "a_descales": a_descales, "b_descales": b_descales, "OUT": out}
        buffers |= {} if bias is None else {"bias": lowering.with_strides(bias, [1])}
        _launch(gemm_kernel(m, n, k, [a_layout, b_layout], strides, bias is not None), buffers)
        return out
    if a_layout.granularity == "mx":
        a_descales, b_descales = (
            lowering.call(aten.view.dtype, descales, torch.float8_e8m0fnu)
            for descales in (a_descales, b_descales)
        )
    else:
        b_descales = lowering.call(aten.permute.default, b_descales, [1, 0])
    operands = [a, lowering.call(aten.permute.default, b, [1, 0]), a_descales, b_descales]
    operands += [] if bias is None else [lowering.with_strides(bias, [1])]
    return lowering.vendor_scaled_mm(operands, out_dtype, fast_accum)


@lowering.register(group_ops.scaled_grouped_mm)
def _scaled_grouped_mm(*arguments: Any) -> Buffer:
    a, b, a_descales, b_descales, ends, texts, form, out_dtype, _, _ = arguments
    layouts = parse_layouts(texts)
    descales = _descales(a, a_descales, layouts[0]), _descales(b, b_descales, layouts[1])
    return _grouped_mm(a, b, ends, form, out_dtype, layouts, descales)


@lowering.register(group_ops.widened_grouped_mm)
def _grouped_mm(
    a: Buffer,
    b: Buffer,
    ends: Buffer,
    form: str,
    out_dtype: torch.dtype,
    layouts: Sequence[Layout] = (),
    descales: Sequence[Buffer] = (),
) -> Buffer:
    a, b, [count] = _row_major(a), _row_major(b), _sizes(ends)
    shape = group_ops.result_shape(_sizes(a), _sizes(b), count, form)
    strides = [shape[-2] * shape[-1], shape[-1], 1][-len(shape) :]
    out = lowering.empty(a, out_dtype, shape, strides)
    buffers = {"A": a, "B": b, "ends": lowering.with_strides(ends, [1]), "OUT": out}
    buffers |= dict(zip(("a_descales", "b_descales"), descales, strict=False))
    scale_strides = [_strides(each) for each in descales]
    _launch(
        grouped_gemm_kernel(_sizes(a), _sizes(b), shape[-1], count, form, layouts, scale_strides),
        buffers,
    )
    return out


def _descales(data: Buffer, descales: Buffer, layout: Layout) -> Buffer:
    if not layout.has_block_scales:
        return lowering.stored(descales)
    return lowering.reinterpret(descales, *layout.scale_geometry(*_sizes(data)))
