"""The GEMMs of a graph and all that we inserted for them, as text.

Other operators are left out, because how torch decomposes them changes from version to version.
A value that they compute is named after the first GEMM that takes it, as in `mlp.up.input`.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import collectives, nodes
from fp8_compile._torch.nodes import value
from fp8_compile.ir import gemms, group_ops, ops, weight_ops
from fp8_compile.ir.matches import Match, matches

_DTYPES = {"float8_": "", "bfloat": "bf", "float": "f", "uint": "u", "int": "i"}
_IMPLIED = {("dim", None), ("margin", 0), ("multiple", 1), ("amaxes", None)}
_MACHINE_SPECIFIC = ("group", "group_name", "device", "key")
_OF_STORED_WEIGHTS = (weight_ops.stored_values, weight_ops.stored_operand)
_PRODUCTS = (ops.scaled_mm, group_ops.scaled_grouped_mm, group_ops.grouped_mm)
_STATE = (gemms.aten.select.int, gemms.aten.maximum.default)


def format_graph(graph: fx.Graph, layer_name: Callable[[Match], str]) -> str:
    printer = _Printer()
    for node, match in sorted(matches(graph), key=lambda pair: pair[1].index):
        printer.gemm(node, match, layer_name(match) or "model")
    return "\n".join(printer.lines)


def _type(tensor: Any) -> str:
    if isinstance(tensor, list | tuple):
        return ", ".join(map(_type, tensor))
    return f"{_dtype(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"


def _dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    long = next((prefix for prefix in _DTYPES if name.startswith(prefix)), "")
    return name.replace(long, _DTYPES[long]) if long else name


def _is_inserted(node: fx.Node) -> bool:
    if node.target is operator.getitem or node.target in _STATE:
        return _is_inserted(gemms.argument(node))
    if collectives.name(node):
        return all(map(_is_inserted, collectives.inputs(node)))
    return node.target in ops.BODIES and node.target not in _PRODUCTS


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[fx.Node, str] = {}
        self.counts: Counter[str] = Counter()
        self.layer, self.is_grouped = "", False

    def gemm(self, node: fx.Node, match: Match, layer: str) -> None:
        self.layer, self.is_grouped = layer, match.is_grouped
        heading = f"# {layer} {match.gemm}"
        self.lines.append(f"{heading}: not converted ({match.reason})" if match.reason else heading)
        for operand in match.operands:
            self._outside(operand.source, operand.role)
        if match.bias:
            self._outside(match.bias, "bias")
        if node.target is ops.scaled_mm:
            *operands, _, bias, _, fast_accum, kernel = node.args
            arguments = [self._text(each) for each in (*operands, *([bias] if bias else []))]
            arguments += [f"{kernel=}", *["fast_accum=True"] * bool(fast_accum)]
            self._define(node, "scaled_mm", arguments)
        elif node.target is group_ops.scaled_grouped_mm:
            *operands, _, form, _, _, kernel = node.args
            self._define(
                node, "scaled_grouped_mm", [*map(self._text, (*operands, form)), f"{kernel=}"]
            )
        elif gemms.is_gemm(node):
            self._define(node, "mm", [self._factor(each) for each in gemms.factors(node)])

    def _factor(self, factor: fx.Node) -> str:
        node = factor
        while node.all_input_nodes and not gemms.is_gemm(node) and node.target not in ops.BODIES:
            node = node.all_input_nodes[0]
        return self._text(node) if node.target is ops.dequantize else _type(value(factor))

    def _fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}"

    def _outside(self, node: fx.Node, role: str) -> None:
        if node not in self.names:
            stem = f"{self.layer}.{role}"
            self.names[node] = self._fresh(stem).removesuffix("_0")
            self.lines.append(f"{self.names[node]}: {_type(value(node))}")

    def _define(self, node: fx.Node, op: str, arguments: list[str]) -> None:
        self.names[node] = self._fresh(op)
        self.lines.append(
            f"{self.names[node]}: {_type(value(node))} = {op}({', '.join(arguments)})"
        )

    def _text(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._text, argument))}]"
        if not isinstance(argument, fx.Node):
            return repr(argument)
        if argument.target in (operator.getitem, gemms.aten.select.int) and _is_inserted(argument):
            return f"{self._text(argument.args[0])}[{argument.args[-1]}]"
        if argument not in self.names:
            if any(user.target in _OF_STORED_WEIGHTS for user in argument.users):
                self._outside(argument, "stored")
            elif not _is_inserted(argument) and self.is_grouped:
                self._outside(argument, "ends" if value(argument).dim() == 1 else "operand")
            elif not _is_inserted(argument):  # delayed scaling's inputs
                self._outside(argument, ("new_step", "pending", "history")[value(argument).dim()])
            else:
                self._define(argument, gemms.family(argument).__name__, self._arguments(argument))
        return self.names[argument]

    def _arguments(self, node: fx.Node) -> list[str]:
        arguments = []
        for name, argument in zip(nodes.parameter_names(node), node.args, strict=True):
            if name in _MACHINE_SPECIFIC:
                continue
            if argument is not None and not isinstance(argument, int):
                arguments += [self._text(argument)] if argument != [] else []
            elif (name, argument) not in _IMPLIED:
                arguments.append(f"{name}={argument}")
        return arguments
