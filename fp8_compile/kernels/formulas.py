"""Pointwise ATen operators as Triton expressions on float32. Truth values are 0.0 and 1.0."""

import math
from collections.abc import Sequence
from typing import Literal

from fp8_compile._torch.lowering import triton_formula
from fp8_compile.numerics.formats import Format

Argument = str | float  # the name of a value, or a constant

# Inductor's own formulas, by ATen's name and the number of operands.
_INDUCTORS = dict.fromkeys(("abs", "log", "erf", "sigmoid", "rsqrt", "sqrt"), 1)
_INDUCTORS |= dict.fromkeys(("add", "sub", "mul", "div"), 2)
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
# Not Inductor's, which in torch 2.11 calls a helper that our kernels do not import.
_MAXIMUM = "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"
_MINIMUM = _MAXIMUM.replace(">", "<")
_OURS = {
    "neg": "{0} * -1.0",  # Triton's minus is 0 - x, which loses the sign of zero
    "exp": "tl.exp({0})",  # half the instructions of libdevice's, and shared with a sigmoid
    "reciprocal": "1.0 / {0}",
    "tanh": "libdevice.tanh({0})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "maximum": _MAXIMUM,
    "clamp_min": _MAXIMUM,
    "minimum": _MINIMUM,
    "clamp_max": _MINIMUM,
    "where": "tl.where({0} != 0.0, {1}, {2})",
    "logical_and": "(({0} != 0.0) & ({1} != 0.0)).to(tl.float32)",
    "logical_not": "({0} == 0.0).to(tl.float32)",
}
_POWERS: dict[Argument, str] = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "tl.sqrt_rn({0})",
}

OPERATORS = (*_INDUCTORS, *COMPARISONS, *_OURS, "pow")
# ATen first rounds the operands of these to their common dtype. On a GPU, arithmetic takes a
# Python number as it is.
ROUNDS_NUMBERS = (*COMPARISONS, "maximum", "minimum", "clamp_min", "clamp_max", "where")
ROUNDS_TENSORS = (*ROUNDS_NUMBERS, "add", "sub")


def constant(number: float | str) -> str:
    # Not a bare literal: Triton would make a very small one a float64.
    literal = repr(float(number)) if math.isfinite(float(number)) else f'float("{number}")'
    return f"tl.full((1, 1), {literal}, tl.float32)"


def as_on_a_gpu(operator: str, arguments: Sequence[Argument]) -> tuple[str, Sequence[Argument]]:
    """There ATen divides by a number by multiplying with its inverse."""
    last = arguments[-1]
    if operator == "div" and not isinstance(last, str) and last:
        return "mul", [arguments[0], 1 / last]
    return operator, arguments


def expression(operator: str, arguments: Sequence[Argument]) -> str | None:
    """`operator` applied to `arguments`. None if it has no formula, and is left to Inductor."""
    (operator, arguments), last = as_on_a_gpu(operator, arguments), arguments[-1]
    operands = [x if isinstance(x, str) else constant(x) for x in arguments]
    if operator == "pow":
        return _POWERS[last].format(*operands) if last in _POWERS else None
    if operator in COMPARISONS:
        return f"({triton_formula(operator, operands)}).to(tl.float32)"
    if operator in _OURS:
        return _OURS[operator].format(*operands)
    # An operand too many is `add`'s alpha.
    return triton_formula(operator, operands) if _INDUCTORS.get(operator) == len(operands) else None


def conversion_ptx(format: Format, count: Literal[1, 4] = 4) -> str:
    """PTX that saturates and rounds `count` float32 values, from $1 on, to the low bytes of $0.

    It stands in for Triton's conversion, which ptxas 12.8 and 12.9 miscompile (triton#11111). They
    fold a `cvt` into the `mov` that packs its 16-bit result, so whatever reads that result ahead of
    the `mov` gets an unwritten register. Here the `mov` is the only reader. The `prmt` changes no
    byte, but ptxas does not look through it. Without it, ptxas would hand `low` itself to code that
    unpacks $0, and could fold the `cvt` into a later `mov`.
    """
    convert = f"cvt.rn.satfinite.{'e5m2' if format.is_wide else 'e4m3'}x2.f32"
    halves = {
        1: f"{convert} low, 0f00000000, $1; mov.b16 high, 0;",
        4: f"{convert} low, $2, $1; {convert} high, $4, $3;",
    }
    return (
        f"{{ .reg .b16 low, high; .reg .b32 word; {halves[count]} "
        "mov.b32 word, {low, high}; prmt.b32 $0, word, 0, 0x3210; }"
    )
