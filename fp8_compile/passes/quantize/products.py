"""What a GEMM asks to have quantised, and how it then multiplies. `insert.py` runs these."""

from typing import NamedTuple, Protocol

from torch import fx

from fp8_compile.ir.quantized import Groups, Quantized
from fp8_compile.ir.sites import GemmNode
from fp8_compile.numerics.layouts import Layout


class Request(NamedTuple):
    """One side of `a @ b.T`: the matrix `source` in `layout`, or with none in high precision."""

    role: str
    source: fx.Node
    layout: Layout | None
    groups: Groups | None = None


class Product(Protocol):
    gemm: GemmNode
    requests: list[Request]

    def multiply(self, a: Quantized | None, b: Quantized | None) -> tuple[fx.Node, fx.Node]:
        """Emit the new GEMM. Returns its node, and what takes the place of the old one's result."""
