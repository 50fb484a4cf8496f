"""Emitting our own kernels from inside Inductor's lowering."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)
from torch._inductor import config, ir, lowering
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from fp8_compile._torch import fp_fusion
from fp8_compile._torch.nodes import parse_size, with_floor_divisions
from fp8_compile._torch.patches import known_to_write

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
    """An int where the size is static, else an expression that Inductor can print and analyse.

    A symbolic size may be given as text.
    """
    if isinstance(size, str):
        size = parse_size(size, V.graph.sizevars.shape_env)
    expression = V.graph.sizevars.simplify(with_floor_divisions(size))
    return int(expression) if expression.is_number else expression


def realize(x: Buffer) -> Buffer:
    """`x` in memory, with its strides decided."""
    view = ir.ExternKernel.realize_input(x)
    if not ir.is_storage_and_layout(view):
        view = ir.ExternKernel.copy_input(view)
    ir.as_storage_and_layout(view, freeze=True)
    return view if isinstance(view, ir.TensorBox) else ir.TensorBox(view)


def with_strides(x: Buffer, strides: Sequence[Any]) -> Buffer:
    return realize(ir.ExternKernel.require_exact_strides(x, _expressions(strides)))


def row_major(x: Buffer) -> Buffer:
    return with_strides(x, [x.get_size()[1], 1])


def sizes(x: Buffer) -> list[Any]:
    return list(map(simplify, x.get_size()))


def strides(x: Buffer) -> list[Any]:
    return list(map(simplify, x.get_stride()))


def has_triton(x: Buffer) -> bool:
    return bool(x.get_device().type == "cuda")


def _expressions(sizes: Sequence[Any]) -> list[sympy.Expr]:
    return [sympy.sympify(simplify(size)) for size in sizes]


def reinterpret(
    flat: Buffer, shape: Sequence[Any], strides: Sequence[Any], offset: int = 0
) -> Buffer:
    storage, old = ir.as_storage_and_layout(with_strides(realize(flat), [1]))
    sizes = _expressions(shape), _expressions(strides)
    layout = ir.FixedLayout(old.device, old.dtype, *sizes, old.offset + offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


def empty(like: Buffer, dtype: torch.dtype, shape: Sequence[Any]) -> Buffer:
    """A row-major tensor on the device of `like`."""
    if not shape:  # Inductor would launch a kernel to fill it
        return reinterpret(empty(like, dtype, [1]), [], [])
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return lowering.empty_strided(
        _expressions(shape), _expressions(steps), dtype=dtype, device=like.get_device()
    )


def view_as_dtype(x: Buffer, dtype: torch.dtype) -> Buffer:
    """The same memory, for a GEMM to read as `dtype`."""
    # Inductor's GEMM templates take the dtype of a view's storage, so they need a real tensor.
    may_use_templates = config.max_autotune or config.max_autotune_gemm
    return (call_eagerly if may_use_templates else call)(aten.view.dtype, x, dtype)


def architecture(x: Buffer) -> int | str:
    """The architecture of the device of `x`, such as 89 or "gfx942"."""
    return DeviceProperties.create(x.get_device()).cc


def processor_count(x: Buffer) -> int:
    return int(DeviceProperties.create(x.get_device()).multi_processor_count)


def zeros(like: Buffer, shape: Sequence[Any]) -> Buffer:
    filled = lowering.full(_expressions(shape), 0, dtype=torch.float32, device=like.get_device())
    return realize(filled)


@functools.cache
def _load(name: str, source: str, configs: tuple[Any, ...]) -> Any:
    import triton

    function = getattr(PyCodeCache.load(source), name)
    choices = [
        triton.Config(dict(c.blocks), num_warps=c.warps, num_stages=c.stages) for c in configs
    ]
    return triton.autotune(choices, key=[])(function)


def current_meta() -> dict[str, Any]:
    """Of the node that is being lowered."""
    return dict(V.graph.current_node.meta)


def launch(
    launches: Sequence[tuple[Any, Mapping[str, Buffer]]],
    closing_lines: Callable[[str], list[str]] | None = None,
) -> None:
    """Add each `Kernel` to the output code. Inductor times its configs at the first launch.

    Output code in Python ends in the `closing_lines` for the list of their names, as text.
    """
    added = [_launch(kernel, buffers) for kernel, buffers in launches]
    if closing_lines and not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
        _close_with(added, [kernel for kernel, _ in launches], closing_lines)


def _launch(kernel: Any, buffers: Mapping[str, Buffer]) -> Any:
    function = _load(kernel.name, kernel.source, kernel.configs)
    with known_to_write(kernel.writes, list(buffers)):
        lowering.lowerings[triton_kernel_wrapper_mutation](
            kernel_idx=kernel_side_table.add_kernel(function),
            constant_args_idx=kernel_side_table.add_constant_args({}),
            grid=[[simplify(kernel.grid(config)), 1, 1] for config in kernel.configs],
            tma_descriptor_metadata={},
            **fp_fusion.launch_arguments({**buffers, **kernel.sizes}),
        )
    if "tl.make_tensor_descriptor" in kernel.source and not V.graph.cpp_wrapper:
        _provide_scratch(V.graph.operations[-1])
    return V.graph.operations[-1]


def _close_with(
    launches: list[Any], kernels: list[Any], closing_lines: Callable[[str], list[str]]
) -> None:
    """A kernel has no name until its launch is written, and then shares it with its equals."""
    names: list[str] = []

    def codegen(launch: Any, kernel: Any, generate: Callable[[Any], None], wrapper: Any) -> None:
        if launch is launches[0]:
            names.clear()
        else:  # it must share its name only with those that follow the same kernel
            source = f"# After {names[0]}.\n{kernel.source}"
            function = _load(kernel.name, source, kernel.configs)
            launch.kernel_idx = kernel_side_table.add_kernel(function)
        call = wrapper.generate_kernel_call
        with mock.patch.object(wrapper, "generate_kernel_call", wraps=call) as calls:
            generate(wrapper)
        names.append(calls.call_args.args[0])
        if launch is launches[-1]:
            _append_once(wrapper, closing_lines(f"[{', '.join(names)}]"))

    for launch, kernel in zip(launches, kernels, strict=True):
        launch.codegen = functools.partial(codegen, launch, kernel, launch.codegen)


def _append_once(wrapper: Any, lines: list[str]) -> None:
    """At the end of the module. Lines count as one if they assign to the same names."""
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    written = vars(wrapper).setdefault("fp8_closing_lines", set())
    for line in lines:
        if (start := line.partition(" = ")[0]) not in written:
            written.add(start)
            wrapper.suffix.writeline(line)


def _provide_scratch(launch: Any) -> None:
    """Triton keeps an allocator for each thread, and Inductor sets it only at a first launch."""
    generate = launch.codegen

    def codegen(wrapper: Any) -> None:
        scratch = 'torch.empty(size, dtype=torch.int8, device="cuda")'
        wrapper.writeline(f"triton.set_allocator(lambda size, *_: {scratch})")
        generate(wrapper)

    launch.codegen = codegen


def vendor_scaled_mm(operands: Sequence[Buffer], out_dtype: torch.dtype, fast: bool) -> Buffer:
    """torch._scaled_mm, never replaced by Inductor's templates, which lay scales out otherwise."""
    from torch._inductor.kernel.mm import aten__fp8_mm

    a, b = operands[:2]
    shape = [a.get_size()[0], b.get_size()[1]]
    layout = ir.FixedLayout(a.get_device(), out_dtype, shape, [shape[1], sympy.S.One])
    inputs = [ir.ExternKernel.realize_input(operand) for operand in operands]
    choice = aten__fp8_mm.bind(inputs, layout, out_dtype=out_dtype, use_fast_accum=fast)
    return choice.output_node()
