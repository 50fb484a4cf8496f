"""Reading back what a GEMM really takes, from the operators that were emitted for it."""

from typing import NamedTuple

from torch import fx

from fp8_compile._torch.nodes import named
from fp8_compile.ir import ops
from fp8_compile.ir.gemms import CONVERT, argument, aten, factors, family, strip_transposes
from fp8_compile.ir.quantized import Quantized
from fp8_compile.ir.sites import GemmNode
from fp8_compile.numerics.layouts import Layout


class Operand(NamedTuple):
    """One side of a converted GEMM."""

    role: str
    quantized: Quantized | None  # None in high precision
    maker: fx.Node  # the operator that gives its FP8 data; otherwise the matrix itself

    @property
    def source(self) -> fx.Node | None:
        """The matrix in high precision, or this rank's shard of it. None if it is held in FP8."""
        if self.quantized is None:
            return self.maker
        given = vars(named(self.maker)) if self.maker.args else {}
        return given.get("x") or given.get("shard")


def operands(gemm: GemmNode) -> list[Operand]:
    """Both sides of `a @ b.T`. Empty unless one of them has been through FP8."""
    node, roles = gemm.node, gemm.site.roles
    if node.target is ops.matmul:
        call = ops.Matmul.of(node)
        roles = roles[::-1] if call.ends and roles[0] == "weight" else roles
        sides = zip(roles, call.sides, strict=True)
        return [Operand(role, Quantized(*side), _maker(side[0])) for role, side in sides]
    if not gemm.is_selected:
        return []
    found = [_widened(role, factor) for role, factor in zip(roles, factors(node), strict=True)]
    return found if any(operand.quantized for operand in found) else []


def bias_of(gemm: GemmNode) -> fx.Node | None:
    """The bias that a converted GEMM adds itself."""
    if gemm.node.target is ops.matmul:
        return named(gemm.node).bias
    return argument(gemm.node) if family(gemm.node) is aten.addmm else None


def _maker(data: fx.Node) -> fx.Node:
    data = strip_transposes(data)[0]
    return argument(data) if data.args else data  # a chunk of the head is given its weight in FP8


def _widened(role: str, factor: fx.Node) -> Operand:
    """One operand of an ATen GEMM: FP8 data that was widened again, or high precision."""
    matrix = strip_transposes(factor)[0]
    node = matrix = argument(matrix) if family(matrix) is CONVERT else matrix
    while family(node) in (aten.slice, aten.clone):  # which drop the padding
        node = argument(node)
    if node.target is not ops.dequantize:
        return Operand(role, None, strip_transposes(matrix)[0])
    given = named(node)
    quantized = Quantized(given.data, given.descales, Layout.parse(given.layout))
    return Operand(role, quantized, _maker(given.data))
