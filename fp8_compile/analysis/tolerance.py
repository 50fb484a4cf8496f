"""Which values stay close to their exact ones when what they are computed from is rounded to FP8.

Rounding moves a value by up to a sixteenth, and a very small one to zero. Products, and functions
that level off, bear that. Anything not listed here may not: `log` and division blow up near zero,
a comparison flips, `exp` and `sin` magnify the error, and a difference cancels.
"""

from dataclasses import dataclass

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.analysis import pointwise
from fp8_compile.ir import gemms
from fp8_compile.ir.gemms import CONVERT, argument, aten, family

_SCALING = (CONVERT, aten.clone, aten.neg, aten.abs, aten.relu)
_LEVELLING_OFF = (aten.sigmoid, aten.tanh, aten.erf, aten.silu, aten.gelu)
_COMPARING = (aten.gt, aten.ge, aten.lt, aten.le)
_ADDING = (aten.add, aten.sub)


@dataclass(frozen=True)
class Origin:
    roots: frozenset[fx.Node]  # the nearest values that could be rounded
    inputs: tuple[fx.Node, ...] = ()  # those through which it follows from them; none for a root
    is_linear: bool = True  # in each root
    has_levelled_off: bool = False  # some part of it, so it is not a polynomial in the roots


class Origins:
    """The `Origin` of each tensor of a joint graph that does not depend on a gradient."""

    def __init__(self, graph: fx.Graph) -> None:
        self.of: dict[fx.Node, Origin] = {}
        self.gradients: set[fx.Node] = set()
        for node in graph.nodes:
            is_input = node.op == "placeholder" and nodes.is_backward(node)
            if is_input or not self.gradients.isdisjoint(node.all_input_nodes):
                self.gradients.add(node)
            elif isinstance(value(node), Tensor | list | tuple):
                self.of[node] = self._origin(node)

    def is_borne_by(self, reader: fx.Node, node: fx.Node) -> bool:
        """Whether `reader` may take `node` as it follows from rounded roots."""
        if reader in self.of:
            return node in self.of[reader].inputs
        if gemms.is_gemm(reader):
            return True
        if family(reader) is aten.div:
            return reader.args[1] is not node or _is_one_plus_exp(node)
        return family(reader) in (aten.mul, aten.where, *_ADDING)

    def _origin(self, node: fx.Node) -> Origin:
        inputs = [argument(node)] if pointwise.is_view(node) else []
        if pointwise.is_pointwise(node) and isinstance(value(node), Tensor):
            inputs = pointwise.full_inputs(node)
        if family(node) is aten.div and not _is_one_plus_exp(node.args[1]):
            inputs = [each for each in inputs if each is not node.args[1]]
        origins = [self.of[each] for each in inputs if each in self.of]
        is_linear = self._is_linear(node, origins) if origins else None
        if is_linear is None:
            return Origin(frozenset([node]))
        roots = frozenset[fx.Node]().union(*(origin.roots for origin in origins))
        levels_off = family(node) in (*_LEVELLING_OFF, aten.exp)
        return Origin(
            roots,
            tuple(inputs),
            is_linear and all(o.is_linear for o in origins),
            levels_off or any(o.has_levelled_off for o in origins),
        )

    def _is_linear(self, node: fx.Node, origins: list[Origin]) -> bool | None:
        """Whether the operator is linear in each root. None if it does not bear their rounding."""
        op = family(node)
        if pointwise.is_view(node):
            return True
        if op in _SCALING:
            return True if value(node).is_floating_point() else None
        if op in (aten.mul, aten.where):
            factors = [
                self.of[each].roots
                for each in node.args
                if isinstance(each, fx.Node) and each in self.of
            ]
            return op is aten.where or len(factors) < 2 or factors[0].isdisjoint(factors[1])
        if op is aten.div and "rounding_mode" not in node.kwargs:
            return not _is_one_plus_exp(node.args[1])
        if op is aten.pow and isinstance(node.args[1], int | float) and node.args[1] in (1, 2, 3):
            return node.args[1] == 1
        if op in _ADDING:
            return False if _cannot_cancel(node, origins) else None
        is_safe = (
            op in _LEVELLING_OFF
            or (op in _COMPARING and node.args[1] == 0)
            or (op is aten.reciprocal and _is_one_plus_exp(node.args[0]))
            or (op is aten.exp and (_is_in_a_sigmoid(node) or _is_a_bell_curve(node)))
        )
        return False if is_safe else None


def _cannot_cancel(addition: fx.Node, origins: list[Origin]) -> bool:
    """Whether it is part of one function of the roots, such as `1 + erf(x)` or `x + x**3`."""
    constants = [each for each in addition.args if isinstance(each, int | float)]
    is_difference = family(addition) is aten.sub or any(each < 0 for each in constants)
    if is_difference and not any(o.has_levelled_off for o in origins):  # such as `x * x - 1`
        return False
    if constants:
        return abs(constants[0]) <= 1 and not origins[0].is_linear
    are_alike = len(origins) == 2 and origins[0].roots == origins[1].roots
    return are_alike and len(origins[0].roots) == 1 and not all(o.is_linear for o in origins)


def _is_one_plus_exp(node: object) -> bool:
    if not isinstance(node, fx.Node) or family(node) is not aten.add or 1 not in node.args:
        return False
    return any(family(each) is aten.exp for each in node.all_input_nodes)


def _is_in_a_sigmoid(exp: fx.Node) -> bool:
    return all(
        _is_one_plus_exp(total)
        and all(
            family(x) in (aten.div, aten.reciprocal) and x.args[-1] is total for x in total.users
        )
        for total in exp.users
    )


def _is_a_bell_curve(exp: fx.Node) -> bool:
    """`exp(x * x * -c)`, as in the gradient of GELU."""
    product = argument(exp)
    if family(product) is not aten.mul or not isinstance(factor := product.args[1], float):
        return False
    square = argument(product)
    return factor < 0 and family(square) is aten.mul and square.args[0] is square.args[1]
