"""A matrix that is computed from other tensors each time an operator reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8_compile._torch import no_memory

aten = torch.ops.aten
View = tuple[str, str, tuple[Any, ...]]  # an ATen operator, its overload and its arguments
NOT_HANDLED = object()
# Views, although their schemas do not say so.
_UNDECLARED_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
untraced = _disable_current_modes
# After a graph break, Dynamo would trace a function of ours as if it were the user's.
eager = torch._disable_dynamo


def replay(matrix: Tensor, views: Sequence[View]) -> Tensor:
    for name, overload, arguments in views:
        matrix = getattr(getattr(aten, name), overload)(matrix, *arguments)
    return matrix


def is_traced(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call changes. c10d's schemas do not say, so there it may be any."""
    if op.namespace == "c10d":
        return tree_leaves(args)
    given = named_arguments(op, args, kwargs)
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tree_leaves([given.get(name) for name in written])


def writes_to_out(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def finish_collective(result: Any) -> None:
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()


def assign_data(tensor: Tensor, new: Tensor) -> None:
    """`tensor.data = new`, for a subclass that overrides it."""
    descriptor: Any = torch._C.TensorBase.__dict__["data"]
    descriptor.__set__(tensor, new)


def swap_keeping_hooks(parameter: Tensor, new: Tensor) -> None:
    """`swap_tensors` leaves a parameter's hooks listed, but attached to its old contents."""
    torch.utils.swap_tensors(parameter, new)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)


def graph_break(op: Any) -> Exception:
    """Raised while Dynamo is tracing, it leaves `op` to eager mode."""
    return UnsupportedOperatorException(op)


class LazyMatrix(Tensor):
    """Views of it are lazy too, so autograd saves no copy of the matrix for the backward pass."""

    # Its `parts` are the tensors that the matrix is computed from. Its `form`, if it has one, is a
    # string that settles the views and all but the values of the parts.
    rows: Any
    views: tuple[View, ...]
    matrix_dtype: torch.dtype  # before the views, which may read its bits as another
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def wrap(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, views: tuple[View, ...]
    ) -> Any:
        with untraced():
            like = replay(torch.empty(shape, dtype=dtype, device="meta"), views)
        wrapper = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        wrapper.views, wrapper.matrix_dtype = views, dtype
        no_memory.seal(wrapper)
        return wrapper

    def matrix_from(self, *parts: Any) -> Tensor:
        """The matrix's values, from its parts or from a graph's proxies for them."""
        raise NotImplementedError

    def matrix(self) -> Tensor:
        return self.matrix_from(*self.rows.parts)

    def with_views(self, views: tuple[View, ...]) -> LazyMatrix:
        raise NotImplementedError

    @classmethod
    def handle(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that needs more than the values, else NOT_HANDLED."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        return replay(self.matrix(), self.views)

    # torch's own versions of these refuse a subclass, or follow its null pointer.
    storage = apply_ = map_ = map2_ = __dlpack__ = no_memory.refuse

    def data_ptr(self) -> Any:
        return no_memory.NullPointer()

    def const_data_ptr(self) -> Any:
        return self.data_ptr()

    @property
    def __cuda_array_interface__(self) -> Any:
        return no_memory.refuse() if self.is_cuda else super().__cuda_array_interface__

    @eager
    def tolist(self) -> Any:
        return self.dequantize().tolist()

    @eager
    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write would not reach the weight
        return array

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if self.dim() == 0 else super().__format__(spec)

    def _stable_hash_for_caching(self) -> str:
        """AOTAutograd's cache asks for this."""
        names, context = self.__tensor_flatten__()  # type: ignore[attr-defined]
        inner = [
            (x.shape, x.stride(), x.dtype, x.device) for x in map(self.__getattribute__, names)
        ]
        return repr((type(self), self.shape, self.requires_grad, context, inner))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "full_tensor") for kind in types):  # DTensor unwraps itself first
            return NotImplemented
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return op.decompose(*args, **kwargs)  # inference mode has not done so
        if op.overloadpacket is aten.set_ and not isinstance(args[0], LazyMatrix):
            no_memory.refuse()  # a plain tensor cannot share its memory
        op = _UNDECLARED_VIEWS.get(op, op)
        # A view must be an inference tensor exactly if its base is one.
        differs = op.is_view and args[0].is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(args[0].is_inference()) if differs else contextlib.nullcontext():
            result = cls.handle(op, args, kwargs)
            if result is NOT_HANDLED and op.is_view and not kwargs:
                result = _view(op, *args)
        if result is not NOT_HANDLED:
            return result
        return call_on_values(op, args, kwargs, LazyMatrix.dequantize)


def call_on_values(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], values: Callable[[Any], Tensor]
) -> Any:
    plain_args, plain_kwargs = tree_map_only(LazyMatrix, values, (args, kwargs))
    return op(*plain_args, **plain_kwargs)


def _view(op: Any, x: LazyMatrix, *arguments: Any) -> Any:
    if op in (aten.detach.default, aten.alias.default):
        return x.with_views(x.views)
    if any(isinstance(a, torch.SymInt) for a in tree_leaves(arguments)):
        return NOT_HANDLED
    if op in (aten.split.Tensor, aten.split_with_sizes.default):
        dim, pieces, start = arguments[1] if len(arguments) > 1 else 0, [], 0
        with untraced():
            sizes = [p.shape[dim] for p in op(torch.empty(x.shape, device="meta"), *arguments)]
        for size in sizes:
            pieces.append(
                x.__torch_dispatch__(aten.slice.Tensor, (), (x, dim, start, start + size))
            )
            start += size
        return pieces
    if op is aten.unbind.int:
        dim = arguments[0] if arguments else 0
        return [_view(aten.select.int, x, dim, index) for index in range(x.shape[dim])]
    frozen = tuple(tuple(a) if isinstance(a, list) else a for a in arguments)
    return x.with_views((*x.views, (op.overloadpacket.__name__, op._overloadname, frozen)))
