"""Pointwise nodes as steps of a tile program, which computes in float32.

As in Inductor, a 16-bit intermediate is not rounded. But a comparison turns a last bit into a
different result, so whatever is compared is computed again, rounded at each step as ATen rounds.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.kernels import formulas
from fp8_compile.kernels.program import Constant, Pointwise, Round, Step
from fp8_compile.numerics.formats import dtype_name, round_number

_CONSTANTS = (aten.full, aten.scalar_tensor)


def is_expressible(node: fx.Node) -> bool:
    """Whether a tile program can compute `node` from its inputs."""
    op, dtype = family(node), getattr(value(node), "dtype", None)
    if dtype not in (*CONVERTIBLE, torch.bool) or nodes.must_round(node):
        return False
    if _keeps_values(node):
        return True
    if op in _CONSTANTS:
        return isinstance(node.args[op is aten.full], int | float)
    if getattr(node.target, "namespace", "") != "aten" or node.kwargs or not node.args:
        return False
    if not all(isinstance(value(each), torch.Tensor | int | float) for each in node.args):
        return False
    if dtype == torch.bool and op in (aten.add, aten.sub):  # on truth values `add` is a logical or
        return False
    operands = ["x" if isinstance(x, torch.Tensor) else x for x in map(value, node.args)]
    return formulas.expression(op.__name__, operands) is not None


def _keeps_values(node: fx.Node) -> bool:
    op = family(node)
    return op in (*RESHAPES, aten.expand) or (op is CONVERT and value(node).dtype != torch.bool)


class Expressions:
    """Collects the steps that compute expressible nodes from `leaves`, which have names already."""

    def __init__(self, leaves: dict[fx.Node, str]) -> None:
        self._names = {(leaf, how): name for leaf, name in leaves.items() for how in (False, True)}
        self._steps: dict[str, Step] = {}  # by their text, which tells 0.0 from -0.0

    def name(self, node: fx.Node, is_compared: bool = False) -> str:
        """The step that holds `node`, once those up to it have been added."""
        if (node, is_compared) not in self._names:
            dtype = value(node).dtype
            name = self._compute(node, is_compared or dtype == torch.bool)
            is_rounded = is_compared and family(node) not in RESHAPES
            self._names[node, is_compared] = self._rounded(name, dtype) if is_rounded else name
        return self._names[node, is_compared]

    def in_order(self) -> list[Step]:
        return list(self._steps.values())

    def _add(self, step: Step) -> str:
        return self._steps.setdefault(str(step), replace(step, name=f"v{len(self._steps)}")).name

    def _rounded(self, name: str, dtype: torch.dtype) -> str:
        is_narrow = dtype in (torch.bfloat16, torch.float16)
        return self._add(Round("", name, dtype_name(dtype))) if is_narrow else name

    def _compute(self, node: fx.Node, is_compared: bool) -> str:
        if _keeps_values(node):
            return self.name(argument(node), is_compared)
        if family(node) in _CONSTANTS:
            number: Any = node.args[family(node) is aten.full]
            return self._add(Constant("", str(round_number(number, value(node).dtype))))
        operands = tuple(self._operand(node, each, is_compared) for each in node.args)
        return self._add(Pointwise("", family(node).__name__, operands))

    def _operand(self, node: fx.Node, given: Any, is_compared: bool) -> str | float:
        """One argument of `node`, rounded if ATen rounds it to the operands' common dtype."""
        operator, operand = family(node).__name__, value(given)
        if isinstance(operand, torch.Tensor):
            name = self.name(given, is_compared)
            if operator not in formulas.ROUNDS_TENSORS:
                return name
            # Only a tensor of no dimensions can be wider than the common dtype.
            common = torch.result_type(*map(value, node.args[-2:]))
            return name if operand.dtype in (common, torch.bool) else self._rounded(name, common)
        if operator in formulas.ROUNDS_NUMBERS:
            operand = round_number(operand, torch.result_type(*map(value, node.args[-2:])))
        return operand if math.isfinite(operand) else self._add(Constant("", str(operand)))
