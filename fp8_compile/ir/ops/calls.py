"""The arguments of a `matmul`, by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.numerics.layouts import Layout, parse_layouts


class Matmul(NamedTuple):
    """The arguments of `matmul`. Its tensors may be real ones, nodes, or Inductor's buffers."""

    a: Any
    b: Any
    a_descales: Sequence[Any]
    b_descales: Sequence[Any]
    ends: Any
    layouts: str
    bias: Any
    out_dtype: torch.dtype
    fast_accum: bool
    kernel: str

    @staticmethod
    def of(node: fx.Node) -> "Matmul":
        return Matmul._make(node.args)

    @property
    def left(self) -> Layout:
        return parse_layouts(self.layouts)[0]

    @property
    def right(self) -> Layout:
        return parse_layouts(self.layouts)[1]

    @property
    def sides(self) -> list[tuple[Any, Sequence[Any], Layout]]:
        return [(self.a, self.a_descales, self.left), (self.b, self.b_descales, self.right)]
