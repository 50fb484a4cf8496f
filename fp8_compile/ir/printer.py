"""The GEMMs of a graph and all that we inserted for them, as text.

Other operators are left out, because how torch decomposes them changes from version to version.
A value that they compute is named after the first GEMM that takes it, as in `mlp.up.input`.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import collectives
from fp8_compile._torch.nodes import named, value
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.held import find_held
from fp8_compile.ir.operands import Operand, bias_of, operands
from fp8_compile.ir.sites import GemmNode, by_index
from fp8_compile.numerics.amaxes import GUESS, AmaxSource
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Layout

_DTYPES = {"float8_": "", "bfloat": "bf", "float": "f", "uint": "u", "int": "i"}
_LEFT_OUT = ("group", "group_name", "config", "device", "key")
_OF_STORED_WEIGHTS = (ops.stored_values, ops.arrange)
_STATE = (gemms.aten.select.int, gemms.aten.maximum.default)


def format_graph(graph: fx.Graph, layer_name: Callable[[GemmNode], str]) -> str:
    printer = _Printer()
    for gemm in by_index(graph):
        printer.gemm(gemm, layer_name(gemm) or "model")
    return "\n".join(printer.lines)


def _type(tensor: Any) -> str:
    if isinstance(tensor, list | tuple):
        return ", ".join(map(_type, tensor))
    return f"{_dtype(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"


def _dtype(dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    long = next((prefix for prefix in _DTYPES if name.startswith(prefix)), "")
    return name.replace(long, _DTYPES[long]) if long else name


def _is_inserted(node: fx.Node) -> bool:
    if node.target is operator.getitem or node.target in _STATE:
        return _is_inserted(gemms.argument(node))
    if collectives.name(node):
        return all(map(_is_inserted, collectives.inputs(node)))
    return node.target in ops.OPERATORS and node.target not in (ops.matmul, ops.grouped_mm)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Hashable, str] = {}
        self.counts: Counter[str] = Counter()
        self.layer, self.is_grouped = "", False

    def gemm(self, gemm: GemmNode, layer: str) -> None:
        node, reason = gemm.node, gemm.decision.reason
        self.layer, self.is_grouped = layer, gemm.decision.is_grouped
        heading = f"# {layer} {gemm.site.gemm}"
        self.lines.append(f"{heading}: not converted ({reason})" if reason else heading)
        taken = [] if self.is_grouped else operands(gemm)
        for operand in taken:
            self._operand(operand, value(node).dtype)
        if bias := bias_of(gemm) if taken else None:
            self._outside(bias, "bias")
        if node.target is ops.matmul:
            call = ops.Matmul.of(node)
            tensors = call.a, call.b, *call.a_descales, *call.b_descales, call.ends, call.bias
            arguments = [*map(self._text, filter(None, tensors)), f"kernel={call.kernel!r}"]
            self._define(node, "matmul", arguments + ["fast_accum=True"] * call.fast_accum)
        elif gemms.is_gemm(node):
            self._define(node, "mm", [self._factor(each) for each in gemms.factors(node)])

    def _operand(self, operand: Operand, dtype: torch.dtype) -> None:
        """Declare an operand. A held weight has one name, whether or not it is cast again."""
        source = operand.source
        held = source and operand.role == "weight" and find_held(source)
        if source and not held:
            self._outside(source, operand.role)
            return
        if held:
            holder, transposed, type = held.holder, held.transposed, _type(value(source))
        else:  # no node has its values, so they are described from its bytes
            assert operand.quantized
            holder, given = operand.maker, named(operand.maker)
            own, taken = Layout.parse(given.layout), operand.quantized.layout
            transposed = own.transposed != taken.transposed
            shape = getattr(given, "shape", None) or value(given.data).shape
            shape = [*shape[:-1], getattr(given, "columns", None) or shape[-1]]
            dtype = getattr(given, "dtype", dtype)
            type = _type(SimpleNamespace(dtype=dtype, shape=shape[::-1] if transposed else shape))
        key = gemms.argument(holder), transposed, type
        self._outside(key, operand.role, type)
        self.names[source] = self.names[key]

    def _factor(self, factor: fx.Node) -> str:
        node = factor
        while node.all_input_nodes and not gemms.is_gemm(node) and node.target not in ops.OPERATORS:
            node = node.all_input_nodes[0]
        return self._text(node) if node.target is ops.dequantize else _type(value(factor))

    def _fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}"

    def _outside(self, node: Hashable, role: str, type: str = "") -> None:
        if node not in self.names:
            stem = f"{self.layer}.{role}"
            self.names[node] = self._fresh(stem).removesuffix("_0")
            self.lines.append(f"{self.names[node]}: {type or _type(value(node))}")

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
        base, is_transposed = gemms.strip_transposes(argument)
        if is_transposed and _is_inserted(base) and value(base).dtype.itemsize == 1:
            return f"{self._text(base)}.T"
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
        given = vars(named(node))
        if node.target is ops.choose_amax:  # a guess is only a cache
            is_guess = AmaxSource.parse(given["source"]).kind == GUESS
            given = given | {"layout": None, "earlier": None if is_guess else given["earlier"]}
        return [
            f"{name}={argument}" if isinstance(argument, int) else self._text(argument)
            for name, argument in given.items()
            if name not in _LEFT_OUT and argument not in (None, [], "")
        ]
