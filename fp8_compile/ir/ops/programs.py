"""The operator that stands for one launch of the cast kernel. It appears after partitioning."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile._torch.nodes import fake_size
from fp8_compile.ir.ops.launching import add_kernels
from fp8_compile.ir.ops.registry import define
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.program import ParseSize, Shapes, parse_programs
from fp8_compile.kernels.steps import Output
from fp8_compile.kernels.template import SCALAR_STRIDE, SCALARS
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics.layouts import Size, round_up


def launch_outputs(programs: str, shapes: Shapes, parse: ParseSize) -> list[tuple[int, Output]]:
    """Each result of a launch on inputs of these `shapes`, with the position of its program."""
    return [
        (index, each)
        for index, program in enumerate(parse_programs(programs))
        for each in program.outputs(program.shape(shapes, parse), parse)
    ]


def zeros_taken(output: Output) -> Size:
    """How many zeros it starts from: whole 16 bytes, the alignment that kernels expect."""
    count = output.shape[0] if output.shape else 1
    return round_up(count, SCALAR_STRIDE) if output.starts_at_zero else 0


def _launched_like(inputs: list[Tensor], zeros: Tensor, _: int, programs: str) -> Any:
    outputs = launch_outputs(programs, [x.shape for x in inputs], lambda n: fake_size(n, zeros))
    return [zeros.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for _, x in outputs]


def as_inputs(given: Mapping[int, Buffer]) -> tuple[dict[str, Buffer], dict[int, Strided]]:
    """A program's inputs in memory, by their names in the kernel; and how each lies."""
    inputs = {
        i: lowering.with_strides(x, [1]) if len(x.get_size()) == 1 else lowering.realize(x)
        for i, x in given.items()
    }
    return {f"X{i}": x for i, x in inputs.items()}, {
        i: Strided(lowering.sizes(x), lowering.strides(x), x.get_dtype()) for i, x in inputs.items()
    }


def allocate(
    programs: str, inputs: Sequence[Strided], zeros: Buffer, first_zero: int
) -> dict[str, Buffer]:
    """The results of a launch, by their names in the kernel. Its scalars take the first zeros."""
    outputs, results = _named_outputs(programs, inputs), {}
    for name, output in sorted(outputs.items(), key=lambda item: bool(item[1].shape)):
        count = lowering.simplify(zeros_taken(output))
        if not isinstance(count, int):
            results[name] = lowering.zeros(zeros, output.shape)
        elif count:
            results[name] = lowering.reinterpret(zeros, output.shape, output.strides, first_zero)
            first_zero += count
        else:
            results[name] = lowering.empty(zeros, output.dtype, output.shape)
    return {name: results[name] for name in outputs}


def _named_outputs(programs: str, inputs: Sequence[Strided]) -> dict[str, Output]:
    outputs = launch_outputs(programs, [x.shape for x in inputs], lowering.simplify)
    return {f"{output.name}_j{index}": output for index, output in outputs}


def _lower(given: Sequence[Buffer], zeros: Buffer, first_zero: int, text: str) -> Any:
    inputs, by_position = as_inputs(dict(enumerate(given)))
    described, architecture = list(by_position.values()), lowering.architecture(zeros)
    results = allocate(text, described, zeros, first_zero)
    kernels = cast_kernels(parse_programs(text), described, lowering.simplify, architecture)
    outputs, buffers = _named_outputs(text, described), inputs | results
    scalars = [name for name, x in outputs.items() if x.starts_at_zero and not x.shape]
    if scalars:
        kernels = [replace(kernel, scalars=scalars) for kernel in kernels]
        buffers = {name: x for name, x in buffers.items() if name not in scalars}
        buffers[SCALARS] = lowering.reinterpret(zeros, [len(scalars)], [SCALAR_STRIDE], first_zero)
    add_kernels([(kernel, buffers) for kernel in kernels], "casts", programs=text, scalars=scalars)
    return list(results.values())


@define(_launched_like, lower=_lower)
def launch(inputs: list[Tensor], zeros: Tensor, first_zero: int, programs: str) -> list[Tensor]:
    """Runs tile programs. Maxima of a static size are taken in `zeros`, from `first_zero` on."""
    raise NotImplementedError("This exists only as a kernel; its twins are the operators it fused.")
