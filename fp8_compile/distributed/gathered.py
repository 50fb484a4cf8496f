"""What a module sees in place of a weight that FSDP2 has gathered as FP8."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch.wrapper import NOT_HANDLED, LazyMatrix, View, aten, written_by
from fp8_compile.errors import Fp8Error
from fp8_compile.ir import ops


class GatheredWeight(LazyMatrix):
    """`contents` is a key into `ops.SOURCES`, or the matrix once it is gathered exactly."""

    contents: Tensor
    matrix_shape: tuple[int, ...]

    @staticmethod
    def holding(
        contents: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        views: tuple[View, ...] = (),
    ) -> GatheredWeight:
        weight: GatheredWeight = GatheredWeight.wrap(shape, dtype, device, views)
        weight.contents, weight.matrix_shape = contents, shape
        return weight

    @property
    def rows(self) -> SimpleNamespace:
        return SimpleNamespace(parts=(self.contents,))

    def matrix_from(self, *parts: Any) -> Tensor:
        if self.contents.is_floating_point():
            return parts[0]
        return ops.gathered_values(*parts, self.matrix_shape, self.matrix_dtype, self.device)

    def with_views(self, views: tuple[View, ...]) -> GatheredWeight:
        return self.holding(self.contents, self.matrix_shape, self.matrix_dtype, self.device, views)

    @classmethod
    def handle(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.as_strided.default and _changes_nothing(*args):
            return args[0].with_views(args[0].views)
        if op.namespace != "c10d" and any(isinstance(x, cls) for x in written_by(op, args, kwargs)):
            raise Fp8Error(
                f"{op} would change a weight that is gathered in FP8, and be lost. Change the "
                "sharded parameter, after module.reshard()."
            )
        if op in (aten.zeros_like.default, aten.empty_like.default, aten.new_empty_strided.default):
            like = torch.empty((), dtype=args[0].dtype, device=args[0].device)
            return op(like.expand(args[0].shape), *args[1:], **kwargs)  # they need no values
        return NOT_HANDLED

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["contents"], (self.matrix_shape, self.matrix_dtype, self.device, self.views)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *outer: Any) -> GatheredWeight:
        return GatheredWeight.holding(inner["contents"], *context)


def _changes_nothing(x: Tensor, shape: Any, strides: Any, offset: int | None = None) -> bool:
    return (tuple(shape), tuple(strides)) == (x.shape, x.stride()) and not offset
