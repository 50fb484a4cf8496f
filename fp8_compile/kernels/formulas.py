"""Pointwise ATen operators as Triton expressions on float32, spelled as Inductor spells them."""

import math
from collections.abc import Sequence

Argument = str | float  # the name of a value, or a constant

_MAXIMUM = "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"  # keeps a NaN
_MINIMUM = _MAXIMUM.replace(">", "<")
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "reciprocal": "1.0 / {0}",
    "exp": "libdevice.exp({0})",
    "log": "tl.log({0})",
    "erf": "libdevice.erf({0})",
    "tanh": "libdevice.tanh({0})",
    "sigmoid": "tl.sigmoid({0})",
    "rsqrt": "libdevice.rsqrt({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "maximum": _MAXIMUM,
    "clamp_min": _MAXIMUM,
    "minimum": _MINIMUM,
    "clamp_max": _MINIMUM,
    "where": "tl.where({0} != 0.0, {1}, {2})",
    # Truth values are 0.0 and 1.0, so that masks multiply as they do in torch.
    "gt": "({0} > {1}).to(tl.float32)",
    "ge": "({0} >= {1}).to(tl.float32)",
    "lt": "({0} < {1}).to(tl.float32)",
    "le": "({0} <= {1}).to(tl.float32)",
    "eq": "({0} == {1}).to(tl.float32)",
    "ne": "({0} != {1}).to(tl.float32)",
    "logical_and": "(({0} != 0.0) & ({1} != 0.0)).to(tl.float32)",
    "logical_not": "({0} == 0.0).to(tl.float32)",
}
_POWERS: dict[Argument, str] = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "tl.sqrt_rn({0})",
}


def constant(number: float) -> str:
    return f"tl.full((1, 1), {_literal(number)}, tl.float32)"


def expression(operator: str, arguments: Sequence[Argument]) -> str | None:
    """None if there is none, and the operator is left to Inductor."""
    template, last = _EXPRESSIONS.get(operator), arguments[-1]
    if operator == "pow":
        template = _POWERS.get(last)
    elif operator == "div" and not isinstance(last, str) and last:
        template, arguments = _EXPRESSIONS["mul"], [arguments[0], 1 / last]
    # An argument too many is `add`'s alpha.
    if template is None or (operator != "pow" and f"{{{len(arguments) - 1}}}" not in template):
        return None
    # Not bare literals: Triton would make a very small one a float64.
    return template.format(*(x if isinstance(x, str) else constant(x) for x in arguments))


def _literal(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'
