"""Running one small function for each of several weights, in a few launches.

FSDP2's hooks and the optimizer lie outside every graph. In eager mode they would take dozens of
launches a weight.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_compile._torch import side_graphs
from fp8_compile.compiler import compile_aside
from fp8_compile.errors import Fp8Warning
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan

_launched: set[Hashable] = set()


@dataclass(frozen=True)
class Copied:
    """A result that is pointwise work or a view. One launch writes all of these, row-major."""

    tensor: Tensor


class Call(NamedTuple):
    """`function(*tensors)`. Equal functions share their compiled code."""

    function: Callable[..., Sequence[Tensor | Copied]]
    tensors: Sequence[Tensor]


def run(calls: Sequence[Call], plan: Plan | None) -> list[list[Tensor]]:
    """Each call's results. They are compiled as one graph if `plan` is for a chip with FP8."""
    if not (calls and plan and plan.target.native):
        return _eagerly(calls)
    specs = tuple(tuple(map(side_graphs.Spec.of, call.tensors)) for call in calls)
    key = tuple(call.function for call in calls), specs, plan
    if key not in _launched:
        # Compiling and autotuning wait for the device, which a capture forbids.
        if specs[0][0].device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            warnings.warn(
                "A CUDA graph is being captured before the casts of gathered or stored weights "
                "have compiled, so it holds uncompiled ones: the same results, in more launches. "
                "Run two steps before the capture, or train without that CUDA graph.",
                Fp8Warning,
                stacklevel=1,
            )
            return _eagerly(calls)
        _launched.add(key)
    compiled, counts = _compiled(*key)
    results = iter(compiled(*(tensor for call in calls for tensor in call.tensors)))
    return [[next(results) for _ in range(count)] for count in counts]


def _eagerly(calls: Sequence[Call]) -> list[list[Tensor]]:
    return [[_alone(each) for each in call.function(*call.tensors)] for call in calls]


def _alone(result: Tensor | Copied) -> Tensor:
    if isinstance(result, Copied):
        return result.tensor.clone(memory_format=torch.contiguous_format)
    return result


@functools.cache
def _compiled(
    functions: Sequence[Any], specs: Sequence[Sequence[Hashable]], plan: Plan
) -> tuple[Callable[..., Any], list[int]]:
    counts: list[int] = []

    def all_calls(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        by_call = [f(*(next(given) for _ in own)) for f, own in zip(functions, specs, strict=True)]
        counts[:] = map(len, by_call)
        results = [each for own in by_call for each in own]
        sources = [each.tensor for each in results if isinstance(each, Copied)]
        blanks = [each.new_empty(each.shape) for each in sources]
        copies = iter(aten._foreach_copy(blanks, sources) if sources else ())
        return [next(copies) if isinstance(each, Copied) else each for each in results]

    inputs: list[Any] = [spec for own in specs for spec in own]
    compile = functools.partial(compile_aside, plan=plan)
    return side_graphs.trace_and_compile(all_calls, inputs, compile), counts
