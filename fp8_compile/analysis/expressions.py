"""A producer's nodes as steps of a tile program, which computes in float32.

As in Inductor, a 16-bit intermediate is not rounded. But a comparison turns a last bit into a
different result, so whatever is compared is computed again, rounded at each step as ATen rounds.
"""

import functools
import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import uses
from fp8_compile.analysis.indices import Shape, for_a_step
from fp8_compile.analysis.uses import Guard, RowStatistic, Use
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, RESHAPES, argument, aten, family
from fp8_compile.ir.plan import CONVERTIBLE
from fp8_compile.kernels import formulas
from fp8_compile.kernels.indices import Index, Symbolic
from fp8_compile.kernels.steps import (
    Constant,
    Extent,
    Pointwise,
    Round,
    RowSum,
    Step,
    Value,
    Within,
)
from fp8_compile.numerics.formats import round_number

_CONSTANTS = (aten.full, aten.scalar_tensor)
_LOADABLE = (*CONVERTIBLE, torch.bool, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def operands(use: Use, takes_rows: bool) -> list[Use] | None:
    """What a tile program computes `use` from, or None if it cannot.

    Only one that `takes_rows` can take their sums.
    """
    node, result = use.node, value(use.node)
    if getattr(result, "dtype", None) not in (*CONVERTIBLE, torch.bool) or nodes.must_round(node):
        return None
    found: list[Use] | None
    if shown := uses.viewed(use):
        found = [shown]
    elif _is_pointwise(node):
        found = [use.broadcast(each) for each in node.all_input_nodes if _is_tensor(each)]
    elif result.dtype == torch.bool:
        return None
    elif takes_rows and (statistic := uses.row_statistic(use)):
        found = [statistic.of]
    else:
        pieces = None if use.lookup else uses.joined(use)  # only a load can read the lookup
        found = pieces or (uses.summed(use) if use.is_full else None)
    tensors = (value(each.node) for each in found or ())
    is_loadable = all(x.dtype in _LOADABLE and x.device == result.device for x in tensors)
    return found if is_loadable else None


def guard_of_a_step(guard: Guard, axes: Shape) -> tuple[Index, Extent]:
    return for_a_step(guard.at, axes), Symbolic.of(guard.size)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), torch.Tensor)


def _is_pointwise(node: fx.Node) -> bool:
    op, dtype = family(node), value(node).dtype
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
    arguments = ["x" if isinstance(x, torch.Tensor) else x for x in map(value, node.args)]
    return formulas.expression(op.__name__, arguments) is not None


def _keeps_values(node: fx.Node) -> bool:
    is_conversion = family(node) is CONVERT and value(node).dtype != torch.bool
    return is_conversion or node.target is ops.rounded


class Expressions:
    """Collects the steps that compute uses from `leaves`, which have names already.

    What is `stored` is rounded, so that this kernel sees what later ones will load.
    """

    def __init__(self, leaves: dict[Use, Value], stored: Container[Use] = ()) -> None:
        self._names = {(leaf, how): name for leaf, name in leaves.items() for how in (False, True)}
        self._stored = stored
        self._steps: dict[str, Step] = {}  # by their text, which tells 0.0 from -0.0

    def name(self, use: Use, is_compared: bool = False) -> Value:
        """The step that holds `use`, once those up to it have been added."""
        is_stored = use in self._stored
        is_compared = is_compared and not is_stored  # it has one value, whoever reads it
        if (use, is_compared) not in self._names:
            dtype = value(use.node).dtype
            name = self._compute(use, is_compared or dtype == torch.bool)
            is_rounded = is_stored or (is_compared and family(use.node) not in RESHAPES)
            self._names[use, is_compared] = self._rounded(name, dtype) if is_rounded else name
        return self._names[use, is_compared]

    def in_order(self) -> list[Step]:
        return list(self._steps.values())

    def _add(self, step: Step) -> Value:
        named = replace(step, name=f"v{len(self._steps)}")
        return Value(self._steps.setdefault(str(step), named).name)

    def _rounded(self, name: Value, dtype: torch.dtype) -> Value:
        is_narrow = dtype in (torch.bfloat16, torch.float16)
        return self._add(Round("", name, dtype)) if is_narrow else name

    def _apply(self, operator: str, *arguments: Value | float) -> Value:
        return self._add(Pointwise("", operator, arguments))

    def _compute(self, use: Use, is_compared: bool) -> Value:
        node = use.node
        if shown := uses.viewed(use):
            return self.name(shown, is_compared)
        if _keeps_values(node):
            return self.name(use.broadcast(argument(node)), is_compared)
        if family(node) in _CONSTANTS:
            number: Any = node.args[family(node) is aten.full]
            return self._add(Constant("", str(round_number(number, value(node).dtype))))
        if statistic := uses.row_statistic(use):
            return self._of_rows(statistic, is_compared)
        if pieces := uses.joined(use):
            result = self.name(pieces[0], is_compared)
            for piece in pieces[1:]:
                is_picked = self._add(Within("", *guard_of_a_step(piece.guards[-1], use.matrix)))
                result = self._apply("where", is_picked, self.name(piece, is_compared), result)
            return result
        if terms := uses.summed(use):
            names = [self.name(term, is_compared) for term in terms]
            return functools.reduce(functools.partial(self._apply, "add"), names)
        arguments = (self._operand(use, each, is_compared) for each in node.args)
        return self._apply(family(node).__name__, *arguments)

    def _of_rows(self, statistic: RowStatistic, is_compared: bool) -> Value:
        x, count = self.name(statistic.of, is_compared), statistic.of.matrix[1]
        total = self._add(RowSum("", x))
        if statistic.kind == "sum":
            return total
        mean = self._apply("div", total, count)
        if statistic.kind == "mean":
            return mean
        squares = self._add(RowSum("", self._apply("pow", self._apply("sub", x, mean), 2)))
        return self._apply("div", squares, max(count - statistic.correction, 0))

    def _operand(self, use: Use, given: Any, is_compared: bool) -> Value | float:
        """One argument of a node, rounded if ATen rounds it to the operands' common dtype."""
        node = use.node
        operator, operand = family(node).__name__, value(given)
        if isinstance(operand, torch.Tensor):
            name = self.name(use.broadcast(given), is_compared)
            if operator not in formulas.ROUNDS_TENSORS:
                return name
            # Only a tensor of no dimensions can be wider than the common dtype.
            common = torch.result_type(*map(value, node.args[-2:]))
            return name if operand.dtype in (common, torch.bool) else self._rounded(name, common)
        if operator in formulas.ROUNDS_NUMBERS:
            operand = round_number(operand, torch.result_type(*map(value, node.args[-2:])))
        return operand if math.isfinite(operand) else self._add(Constant("", str(operand)))
