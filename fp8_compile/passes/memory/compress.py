"""For memory="lowest": the backward pass sees the inputs of norms and activations through FP8.

    h = f(g);  backward(g, h)   ->   q = cast(g);  g' = dequantize(q);  backward(g', f(g'))

Only what leads pointwise into a converted GEMM is touched, so attention and the loss are not,
and only through operators that are known to bear the rounding; see `analysis/tolerance.py`.
"""

import operator
from collections.abc import Container
from typing import Any

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import pointwise
from fp8_compile.analysis.tolerance import Origins
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.plan import CONVERTIBLE, Plan
from fp8_compile.ir.quantized import Request, quantize
from fp8_compile.ir.sites import selected
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.layouts import Layout


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.memory != "lowest":
        return
    converted = {gemm.node: gemm for gemm in selected(graph)}
    _share_centred(graph)
    origins = Origins(graph)
    roots: set[fx.Node] = set()
    for node, gemm in converted.items():
        if gemm.site.gemm == "output" and not nodes.is_recomputed(node):
            roots |= origins.of[gemm.factor("input")].roots
    reads = [
        (reader, each)
        for reader in graph.nodes
        if nodes.is_backward(reader) and reader.op == "call_function"
        if isinstance(value(reader), Tensor | list | tuple)
        for each in reader.all_input_nodes
        if each in origins.of
    ]
    # What only GEMMs read is saved in FP8 as it is.
    roots &= {
        x
        for reader, each in reads
        if reader not in converted and not pointwise.is_view(reader)
        for x in origins.of[each].roots
    }
    for reader, each in reads:
        if not origins.is_borne_by(reader, each):  # so its exact value is saved anyway
            roots -= origins.of[each].roots
    roots -= _sums_that_may_hold_a_mask(graph)
    state = plan.module_state
    roots = {x for x in roots if nodes.input_index(x) not in state and _is_worth_it(x, converted)}
    rewriter = _Rewriter(roots, origins, plan)
    for reader, each in reads:
        if not nodes.is_backward(each):
            reader.replace_input_with(each, rewriter.approximate(each, reader))


def expand(graph: fx.Graph, plan: Plan) -> None:
    """Write each dequantisation as pointwise operators, which fuse into its readers.

    Not before partitioning, because the partitioner counts what those read at twice its size.
    """
    for node in graph.find_nodes(op="call_function", target=ops.dequantize):
        if plan.target.native and not Layout.parse(nodes.named(node).layout).has_block_scales:
            replace(node, Builder(node).inline(_dequantize, *node.args[:2]))


def _share_centred(graph: fx.Graph) -> None:
    """LayerNorm's backward subtracts the mean again. Only the difference bears rounding."""
    forward: dict[object, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=gemms.aten.sub.Tensor):
        x, mean = map(_unconverted, node.args)
        if getattr(mean, "target", None) is not operator.getitem:
            continue
        if gemms.family(gemms.argument(mean)) is gemms.aten.var_mean:
            key = x, mean, value(node).dtype, str([value(each).shape for each in node.args])
            if not nodes.is_backward(node):
                forward[key] = node
            elif key in forward:
                replace(node, forward[key])


def _sums_that_may_hold_a_mask(graph: fx.Graph) -> set[fx.Node]:
    """A row with `-inf` or `-1e9` in it has no scale that keeps its other values.

    A sum is known to have none if a norm takes it, or if it is made of GEMMs and biases alone.
    """
    aten = gemms.aten
    sums, of_layers, normalized = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        if node.op == "output" or nodes.is_backward(node):
            continue
        op, inputs = gemms.family(node), node.all_input_nodes
        is_linear = op in (aten.add, aten.sub, aten.mul, gemms.CONVERT) or pointwise.is_view(node)
        is_bias = not isinstance(value(node), list | tuple) and getattr(value(node), "ndim", 0) < 2
        if gemms.is_gemm(node) or is_bias or (is_linear and of_layers.issuperset(inputs)):
            of_layers.add(node)
        elif op in (aten.add, aten.sub):
            sums.add(node)
        if op in (aten.mean, aten.var_mean, aten.var, aten.sum):
            x = _unconverted(node.args[0])
            is_square = gemms.family(x) in (aten.pow, aten.mul) and len(x.all_input_nodes) == 1
            normalized.add(_unconverted(x.args[0]) if is_square else x)
    differences = (x for x in sums if gemms.family(x) is aten.sub)
    return sums - normalized - {x for x in differences if _unconverted(x.args[0]) in normalized}


def _unconverted(node: Any) -> Any:
    while isinstance(node, fx.Node) and gemms.family(node) in (*gemms.RESHAPES, gemms.CONVERT):
        node = node.args[0]
    return node


def _dequantize(data: Tensor, descales: list[Tensor]) -> Tensor:
    return data.float() * descales[0]


def _is_worth_it(root: fx.Node, converted: Container[fx.Node]) -> bool:
    """Whether compressing `root` saves memory: not if attention, say, has it saved anyway."""
    tensor = value(root)
    if not isinstance(tensor, Tensor) or tensor.dtype not in CONVERTIBLE:
        return False
    if tensor.dim() < 2 or nodes.known(tensor.numel() == 0):
        return False
    if pointwise.is_pointwise(root) and gemms.family(root) not in (gemms.aten.add, gemms.aten.sub):
        return False  # it can be computed again from its input, which is saved
    readers = list(pointwise.readers(root))
    is_kept = any(
        nodes.is_backward(n) and not pointwise.is_fusible(n) and n not in converted for n in readers
    )
    return not is_kept and any(map(pointwise.is_fusible, readers))


class _Rewriter:
    def __init__(self, roots: set[fx.Node], origins: Origins, plan: Plan) -> None:
        self.roots, self.origins = roots, origins
        self.layout = Layout(format_for("e4m3", plan.flavor), "row", "exact")
        self.copies: dict[fx.Node, fx.Node] = {}
        self.traces: Traces = {}

    def approximate(self, node: fx.Node, user: fx.Node) -> fx.Node:
        """`node` as it follows from the rounded roots, computed again ahead of `user`."""
        missing, waiting = set(), [node]
        while waiting:
            origin = self.origins.of[each := waiting.pop()]
            if not (each in self.copies or each in missing or self.roots.isdisjoint(origin.roots)):
                missing.add(each)
                waiting += origin.inputs
        for each in sorted(missing):  # nodes compare by their place in the graph
            self.copies[each] = self._copy(each, Builder(user, self.traces))
            nodes.pin(self.copies[each], backward=True)
        return self.copies.get(node, node)

    def _copy(self, node: fx.Node, late: Builder) -> fx.Node:
        if node in self.roots:
            return self._through_fp8(node, late)
        rounded = {each: self.copies.get(each, each) for each in self.origins.of[node].inputs}
        arguments = fx.node.map_arg(node.args, lambda each: rounded.get(each, each))
        return late.call(node.target, *arguments, **node.kwargs)

    def _through_fp8(self, root: fx.Node, late: Builder) -> fx.Node:
        first_use = next(user for user in root.users if not nodes.is_backward(user))
        anchor = first_use if root.op == "placeholder" else root.next
        early, layout = Builder(anchor, self.traces, like=first_use), self.layout
        x = early.inline(_as_rows, root)
        rows = quantize(early, Request("input", x, layout))
        values = late.call(ops.dequantize, rows.data, rows.descales, str(layout))
        nodes.pin(values, backward=True)
        narrow = late.call(gemms.CONVERT.default, values, value(root).dtype)
        result: fx.Node = late.inline(_shaped_like, narrow, root)
        return result


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _shaped_like(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.shape)
