"""Pointwise nodes as lines of the cast kernel, which computes in float32.

As in Inductor, a 16-bit intermediate is not rounded. But a comparison turns a last bit into a
different result, so whatever is compared is computed again, rounded at each step as ATen rounds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.kernels import formulas
from fp8_compile.numerics.formats import round_number


class Steps:
    """The lines that compute some nodes from `leaves`, which have names already."""

    def __init__(self, leaves: dict[fx.Node, str]) -> None:
        self._names = {(leaf, how): name for leaf, name in leaves.items() for how in (False, True)}
        self._by_text: dict[str, str] = {}

    def name(self, node: fx.Node, is_compared: bool = False) -> str:
        """The variable that holds `node`, once the lines up to it have been added."""
        if (node, is_compared) not in self._names:
            dtype = value(node).dtype
            compares = is_compared or dtype == torch.bool
            text = expression(node, lambda each: self.name(each, compares))
            assert text
            if is_compared and dtype != torch.bool and family(node) not in RESHAPES:
                text = formulas.rounded(text, dtype_name(dtype))
            if not text.isidentifier():
                text = self._by_text.setdefault(text, f"v{len(self._by_text)}")
            self._names[node, is_compared] = text
        return self._names[node, is_compared]

    def in_order(self) -> list[tuple[str, str]]:
        return [(name, text) for text, name in self._by_text.items()]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def expression(node: fx.Node, name: Callable[[fx.Node], str]) -> str | None:
    """`node` in terms of the `name` of each input. None if the kernel cannot compute it."""
    op, dtype = family(node), getattr(value(node), "dtype", None)
    if dtype not in (*CONVERTIBLE, torch.bool) or nodes.must_round(node):
        return None
    if op in (*RESHAPES, aten.expand) or (op is CONVERT and dtype != torch.bool):
        return name(argument(node))
    if op in (aten.full, aten.scalar_tensor):
        number: Any = node.args[op is aten.full]
        is_number = isinstance(number, int | float)
        return formulas.constant(round_number(number, dtype)) if is_number else None
    if getattr(node.target, "namespace", "") != "aten" or node.kwargs or not node.args:
        return None
    if not all(isinstance(value(each), torch.Tensor | int | float) for each in node.args):
        return None
    if dtype == torch.bool and op in (aten.add, aten.sub):  # on truth values `add` is a logical or
        return None
    return formulas.expression(op.__name__, [_operand(node, each, name) for each in node.args])


def _operand(node: fx.Node, given: Any, name: Callable[[fx.Node], str]) -> formulas.Argument:
    """One argument of `node`, rounded if ATen rounds it to the operands' common dtype."""
    operator, operand = family(node).__name__, value(given)
    is_number = not isinstance(operand, torch.Tensor)
    result = operand if is_number else name(given)
    if operator not in (formulas.ROUNDS_NUMBERS if is_number else formulas.ROUNDS_TENSORS):
        return result
    common = torch.result_type(*map(value, node.args[-2:]))
    if is_number:
        return round_number(operand, common)
    # Only a tensor of no dimensions can be wider than the common dtype.
    is_narrowed = common in CONVERTIBLE and operand.dtype not in (common, torch.bool)
    return formulas.rounded(result, dtype_name(common)) if is_narrowed else result
