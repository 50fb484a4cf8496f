"""The operator that stands for one launch of the cast kernel. It appears after partitioning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile._torch.nodes import fake_size
from fp8_compile.ir.ops.registry import define
from fp8_compile.kernels.cast import cast_kernels
from fp8_compile.kernels.program import Output, ParseSize, Shapes, parse_programs
from fp8_compile.kernels.tile import Strided
from fp8_compile.numerics.layouts import Size, round_up


def launch_outputs(programs: str, shapes: Shapes, parse: ParseSize) -> list[tuple[int, Output]]:
    """Each result of a launch on inputs of these `shapes`, with the position of its program."""
    parsed = enumerate(parse_programs(programs))
    return [(index, each) for index, program in parsed for each in program.outputs(shapes, parse)]


def zeros_taken(output: Output) -> Size:
    """How many zeros it starts from: whole 16 bytes, the alignment that kernels expect."""
    return round_up(output.shape[0] if output.shape else 1, 4) if output.starts_at_zero else 0


def _launched_like(inputs: list[Tensor], zeros: Tensor, _: int, programs: str) -> Any:
    outputs = launch_outputs(programs, [x.shape for x in inputs], lambda n: fake_size(n, zeros))
    return [zeros.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for _, x in outputs]


def _lower(inputs: Sequence[Buffer], zeros: Buffer, first_zero: int, text: str) -> Any:
    inputs = [
        lowering.with_strides(x, [1]) if len(x.get_size()) == 1 else lowering.realize(x)
        for x in inputs
    ]
    described = [Strided(lowering.sizes(x), lowering.strides(x), x.get_dtype()) for x in inputs]
    results = {}
    for index, output in launch_outputs(text, [x.shape for x in described], lowering.simplify):
        count = lowering.simplify(zeros_taken(output))
        if not isinstance(count, int):
            result = lowering.zeros(zeros, output.shape)
        elif count:
            result = lowering.reinterpret(zeros, output.shape, output.strides, first_zero)
            first_zero += count
        else:
            result = lowering.empty(zeros, output.dtype, output.shape)
        results[f"{output.name}_j{index}"] = result
    programs = parse_programs(text)
    for kernel in cast_kernels(
        programs, described, lowering.simplify, lowering.architecture(zeros)
    ):
        lowering.launch(kernel, {f"X{index}": x for index, x in enumerate(inputs)} | results)
    return list(results.values())


@define(_launched_like, lower=_lower)
def launch(inputs: list[Tensor], zeros: Tensor, first_zero: int, programs: str) -> list[Tensor]:
    """Runs tile programs. Maxima of a static size are taken in `zeros`, from `first_zero` on."""
    raise NotImplementedError("This exists only as a kernel; its twins are the operators it fused.")
