"""Emitting our own kernels from inside Inductor's lowering."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)
from torch._inductor import config, ir, lowering
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

Buffer = Any  # Inductor's handle on a tensor
aten = torch.ops.aten


def register(op: Any) -> Callable[[Callable[..., Any]], Any]:
    return lowering.register_lowering(op, type_promotion_kind=None)


def call(op: Any, *args: Any) -> Buffer:
    return lowering.lowerings[op](*args)


def call_eagerly(op: Any, *args: Any) -> Any:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)


def triton_formula(operator: str, operands: Sequence[str]) -> str:
    """How Inductor writes an ATen operator on float32 values in Triton."""
    from torch._inductor.codegen.triton import TritonOverrides

    return str(getattr(TritonOverrides, "truediv" if operator == "div" else operator)(*operands))


def simplify(size: Any) -> int | sympy.Expr:
    """An int where the size is static, else an expression that Inductor can print and analyse."""

    def floor_divide(quotient: sympy.Expr) -> sympy.Expr:
        return FloorDiv(*sympy.fraction(sympy.together(quotient)))

    expression = V.graph.sizevars.simplify(sympy.sympify(size).replace(sympy.floor, floor_divide))
    return int(expression) if expression.is_number else expression


def stored(x: Buffer) -> Buffer:
    """`x` in memory, with its strides decided."""
    view = ir.ExternKernel.realize_input(x)
    if not ir.is_storage_and_layout(view):
        view = ir.ExternKernel.copy_input(view)
    ir.as_storage_and_layout(view, freeze=True)
    return view if isinstance(view, ir.TensorBox) else ir.TensorBox(view)


def with_strides(x: Buffer, strides: Sequence[Any]) -> Buffer:
    return stored(ir.ExternKernel.require_exact_strides(x, _expressions(strides)))


def _expressions(sizes: Sequence[Any]) -> list[sympy.Expr]:
    return [sympy.sympify(simplify(size)) for size in sizes]


def reinterpret(
    flat: Buffer, shape: Sequence[Any], strides: Sequence[Any], offset: int = 0
) -> Buffer:
    storage, old = ir.as_storage_and_layout(with_strides(stored(flat), [1]))
    sizes = _expressions(shape), _expressions(strides)
    layout = ir.FixedLayout(old.device, old.dtype, *sizes, old.offset + offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


def empty(like: Buffer, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Buffer:
    if not shape:  # Inductor would launch a kernel to fill it
        return reinterpret(empty(like, dtype, [1], [1]), [], [])
    return lowering.empty_strided(
        _expressions(shape), _expressions(strides), dtype=dtype, device=like.get_device()
    )


def view_as_dtype(x: Buffer, dtype: torch.dtype) -> Buffer:
    """The same memory, for a GEMM to read as `dtype`."""
    # Inductor's GEMM templates take the dtype of a view's storage, so they need a real tensor.
    may_use_templates = config.max_autotune or config.max_autotune_gemm
    return (call_eagerly if may_use_templates else call)(aten.view.dtype, x, dtype)


def architecture(x: Buffer) -> int | str:
    """Such as 89 or "gfx942"."""
    return DeviceProperties.create(x.get_device()).cc


def zeros(like: Buffer, shape: Sequence[Any]) -> Buffer:
    filled = lowering.full(_expressions(shape), 0, dtype=torch.float32, device=like.get_device())
    return stored(filled)


@functools.cache
def _load(name: str, source: str, configs: tuple[Any, ...]) -> Any:
    import triton

    function = getattr(PyCodeCache.load(source), name)
    choices = [
        triton.Config(dict(c.blocks), num_warps=c.warps, num_stages=c.stages) for c in configs
    ]
    return triton.autotune(choices, key=[])(function)


_analyses: dict[str, Any] = {}


def _analysed_once(source: str) -> contextlib.AbstractContextManager[Any]:
    """To see what a kernel writes, Inductor runs Triton's front end on it for every layer."""
    names = ("identify_accessed_tensors", "identify_mutated_tensors")
    name = next(each for each in names if hasattr(triton_kernel_wrap, each))
    analyse = getattr(triton_kernel_wrap, name)

    def remembered(*arguments: Any) -> Any:
        if source not in _analyses:
            _analyses[source] = analyse(*arguments)
        return _analyses[source]

    return mock.patch.object(triton_kernel_wrap, name, remembered)


def launch(
    name: str,
    source: str,
    configs: Sequence[Any],
    programs: Sequence[Any],
    arguments: Mapping[str, Any],
) -> None:
    """Add a kernel to the output code. Inductor times the `configs` at its first launch."""
    with _analysed_once(source):
        lowering.lowerings[triton_kernel_wrapper_mutation](
            kernel_idx=kernel_side_table.add_kernel(_load(name, source, tuple(configs))),
            constant_args_idx=kernel_side_table.add_constant_args({}),
            grid=[[simplify(count), 1, 1] for count in programs],
            tma_descriptor_metadata={},
            kwargs=dict(arguments),
        )


def vendor_scaled_mm(operands: Sequence[Buffer], out_dtype: torch.dtype, fast: bool) -> Buffer:
    """torch._scaled_mm, never replaced by Inductor's templates, which lay scales out otherwise."""
    from torch._inductor.kernel.mm import aten__fp8_mm

    a, b = operands[:2]
    shape = [a.get_size()[0], b.get_size()[1]]
    layout = ir.FixedLayout(a.get_device(), out_dtype, shape, [shape[1], sympy.S.One])
    inputs = [ir.ExternKernel.realize_input(operand) for operand in operands]
    choice = aten__fp8_mm.bind(inputs, layout, out_dtype=out_dtype, use_fast_accum=fast)
    return choice.output_node()
