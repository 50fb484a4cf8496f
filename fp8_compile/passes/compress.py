"""For memory="lowest": the backward pass sees the inputs of norms and activations through FP8.

    h = f(g);  backward(g, h)   ->   q = cast(g);  g' = dequantize(q);  backward(g', f(g'))

Only what leads pointwise into a converted GEMM is touched, so attention and the loss are not.
"""

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.graph import gemms, ops, pointwise
from fp8_compile.graph.builder import Builder, Traces, replace
from fp8_compile.graph.matches import Match, conversions
from fp8_compile.graph.plan import CONVERTIBLE, Plan
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.layouts import Layout


def run(graph: fx.Graph, plan: Plan) -> None:
    if plan.memory != "lowest":
        return
    converted = dict(conversions(graph))
    roots: dict[fx.Node, None] = {}
    for gemm, match in converted.items():
        if match.roles and match.gemm == "output" and not nodes.is_recomputed(gemm):
            found = pointwise.region(gemms.factors(gemm)[match.roles.index("input")])[1]
            roots |= {root: None for root in found if _is_worth_it(root, converted)}
    parameters = plan.module_state
    roots = {root: None for root in roots if nodes.input_index(root) not in parameters}
    rewriter = _Rewriter(roots, plan)
    for node in [node for node in graph.nodes if nodes.is_backward(node)]:
        for each in node.all_input_nodes:
            if node.op == "call_function" and rewriter.follows_from_a_root(each):
                node.replace_input_with(each, rewriter.approximate(each, node))


def run_partitioned(graph: fx.Graph, plan: Plan) -> None:
    """As pointwise operators a dequantisation fuses into its readers.

    Only now, because the partitioner counts what a fusible operator reads at twice its size.
    """
    for node in graph.find_nodes(op="call_function", target=ops.dequantize):
        if plan.target.native and not Layout.parse(str(node.args[2])).has_block_scales:
            replace(node, Builder(node).inline(_dequantize, *node.args[:2]))


def _dequantize(data: Tensor, descales: Tensor) -> Tensor:
    return data.float() * descales


def _is_worth_it(root: fx.Node, converted: dict[fx.Node, Match]) -> bool:
    """Not if something that cannot recompute it, such as attention, has it saved anyway."""
    tensor = value(root)
    if tensor.dtype not in CONVERTIBLE or tensor.dim() < 2 or nodes.known(tensor.numel() == 0):
        return False
    readers = list(pointwise.readers(root))
    is_kept = any(
        nodes.is_backward(n) and not pointwise.is_fusible(n) and n not in converted for n in readers
    )
    return not is_kept and any(map(pointwise.is_fusible, readers))


class _Rewriter:
    def __init__(self, roots: dict[fx.Node, None], plan: Plan) -> None:
        self.roots = roots
        self.layout = Layout(format_for("e4m3", plan.flavor), "row", "exact")
        self.follows: dict[fx.Node, bool] = {}
        self.copies: dict[fx.Node, fx.Node] = {}
        self.traces: Traces = {}

    def follows_from_a_root(self, node: fx.Node) -> bool:
        if node not in self.follows:
            inputs = [gemms.argument(node)] if pointwise.is_view(node) else []
            if pointwise.is_pointwise(node) and not pointwise.is_residual_sum(node):
                inputs = pointwise.full_inputs(node)
            follows = node in self.roots or any(map(self.follows_from_a_root, inputs))
            self.follows[node] = follows and not nodes.is_backward(node)
        return self.follows[node]

    def approximate(self, node: fx.Node, user: fx.Node) -> fx.Node:
        if not self.follows_from_a_root(node):
            return node
        if node not in self.copies:
            late = Builder(user, self.traces)
            if node in self.roots:
                self.copies[node] = self._through_fp8(node, late)
            else:
                arguments = fx.node.map_arg(node.args, lambda each: self.approximate(each, user))
                self.copies[node] = late.call(node.target, *arguments, **node.kwargs)
            nodes.pin(self.copies[node], backward=True)
        return self.copies[node]

    def _through_fp8(self, root: fx.Node, late: Builder) -> fx.Node:
        first_use = next(user for user in root.users if not nodes.is_backward(user))
        anchor = first_use if root.op == "placeholder" else root.next
        early, layout = Builder(anchor, self.traces, like=first_use), self.layout
        x = early.inline(_as_rows, root)
        amax = early.call(ops.amax, x, 1)
        scale = early.call(ops.scale, amax, layout.format.name, layout.rounding, 0)
        [data] = early.unpack(early.call(ops.cast, x, [scale], str(layout)))
        descales = early.call(ops.descale, scale, amax, 1)
        values = late.call(ops.dequantize, data, descales, str(layout))
        nodes.pin(values, backward=True)
        narrow = late.call(gemms.CONVERT.default, values, value(root).dtype)
        result: fx.Node = late.inline(_shaped_like, narrow, root)
        return result


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _shaped_like(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.shape)
