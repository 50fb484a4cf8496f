"""What is wrong with the arguments of an FP8 product, by the rules of the kernel that runs it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known
from fp8_compile.hardware import targets
from fp8_compile.hardware.targets import BF16, EMULATED, VENDOR
from fp8_compile.ir.ops import Matmul
from fp8_compile.ir.plan import Plan
from fp8_compile.numerics.layouts import Layout, Size


def product_problems(plan: Plan, call: Matmul) -> Iterator[str]:
    """`call` holds fake tensors."""
    target, kernel, layouts = plan.target, call.kernel, (call.left, call.right)
    if kernel != BF16 and (kernel == EMULATED) == target.native:
        yield f"its kernel is {kernel}"
    if kernel == VENDOR and (why := targets.vendor_objection(target, *layouts, call.out_dtype)):
        yield why
    if call.ends is not None and (call.ends.dtype, call.ends.dim()) != (torch.int32, 1):
        yield f"its ends are {call.ends.dtype} in {call.ends.dim()} dimensions"
    # How many matrices the right operand has, below and beside each other.
    count = 1 if call.ends is None or call.left.transposed else len(call.ends)
    below, beside = (1, count) if call.right.transposed else (count, 1)
    a_rows, b_rows, step = targets.alignments(kernel, *layouts)
    wanted = (a_rows, step), (b_rows * below, step * beside)
    for side, operand, multiples in zip(("left", "right"), call.sides, wanted, strict=True):
        layout = operand[2]
        problems = list(_operand_problems(plan, *operand, multiples))
        if layout.has_groups_along and layout.multiples[1] % step:
            problems.append(f"has groups that are not padded to {step}")
        if layout.is_viewed and not targets.takes_views(target, kernel, *layouts):
            problems.append("is a transposed view")
        if layout.swizzled != targets.swizzles(target, kernel, layout):
            problems.append(f"has scales that are {'' if layout.swizzled else 'not '}swizzled")
        yield from (f"the {side} operand {problem}" for problem in problems)
    if _differ(depth := call.a.shape[1] * beside, call.b.shape[1]):
        yield f"the operands contract over {depth} and {call.b.shape[1]} elements"
    if (bias := call.bias) is None:
        return
    if bias.dtype != call.out_dtype or not targets.takes_bias(
        target, kernel, call.left, bias.dtype
    ):
        yield f"it adds a {bias.dtype} bias to a {call.out_dtype} result"
    if _differ(bias.shape[0], call.b.shape[0]):
        yield f"its bias has {bias.shape[0]} elements for {call.b.shape[0]} columns"


def _differ(size: Size, other: Size) -> bool:
    """Equal sizes can be spelled differently: after `view(3, -1)`, n rows are 3 * (n // 3)."""
    hints = nodes.size_hint(size), nodes.size_hint(other)
    return known(size != other) or (all(hints) and hints[0] != hints[1])


def _operand_problems(
    plan: Plan, data: Tensor, descales: Sequence[Tensor], layout: Layout, multiples: tuple[int, int]
) -> Iterator[str]:
    if data.dim() != 2:
        yield f"has {data.dim()} dimensions"
    is_of_the_flavor = layout.format.flavor == plan.flavor or layout.format.bits == 4
    if data.dtype != layout.format.dtype or not is_of_the_flavor:
        yield f"is {data.dtype}, where the flavour is {plan.flavor} and the layout {layout}"
    if not _is_dense(data.t() if layout.is_viewed else data):
        way = "across" if layout.is_viewed else "along"
        yield f"has strides {data.stride()}, and must be dense {way} the contraction"
    shape = data.shape[0], data.shape[1] * layout.format.per_byte
    multiples = (16, 16) if layout.is_viewed else multiples
    if not all(known(size % m == 0) for size, m in zip(shape, multiples, strict=True)):
        yield f"has shape {shape}, and must have multiples of {multiples}"
    for level, own in zip(layout.levels, descales, strict=True):
        wanted = layout.descale_shape(level, *shape)
        fits = (own.dtype, own.dim()) == (level.dtype, len(wanted)) and _is_dense(own)
        if not (fits and all(known(x == y) for x, y in zip(own.shape, wanted, strict=True))):
            yield f"has scales that are not laid out for {layout.granularity} scaling"


def _is_dense(x: Tensor) -> bool:
    dims = zip(x.shape, x.stride(), [*x.shape[1:], 1], strict=False)
    return all(known(size == 1) or known(stride == wanted) for size, stride, wanted in dims)
