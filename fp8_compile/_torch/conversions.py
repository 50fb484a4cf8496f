"""How code that replaces, initialises or saves a parameter treats a tensor subclass."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils import _python_dispatch

_library = torch.library.Library("aten", "IMPL")


class HiddenFromModuleApply:
    """Wraps `__tensor_unflatten__`, so that `Module.to` and its kin assign to `.data`.

    They do so for a plain parameter. A subclass with that method is given to `swap_tensors`, which
    drops the parameter's hooks and attributes, and refuses one that DDP or a view refers to.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, tensor: Tensor | None, kind: type) -> Callable[..., Any]:
        frame = sys._getframe(1)
        while frame.f_code.co_filename == _python_dispatch.__file__ and frame.f_back:
            frame = frame.f_back
        if frame.f_code is nn.Module._apply.__code__ and not _is_best_swapped(frame.f_locals):
            raise AttributeError("__tensor_unflatten__")
        return self.function


def _is_best_swapped(variables: dict[str, Any]) -> bool:
    """Leaving the meta device, where `.data` cannot be assigned, a swap keeps weights tied."""
    weight = variables["param"]
    hooks = weight._backward_hooks, weight._post_accumulate_grad_hooks
    return weight.is_meta and not variables["p_should_use_set_data"] and hooks == (None, None)


def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(old, new)` ahead of each `old.data = new` that involves a tensor subclass."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    @torch._disable_dynamo
    def checked(old: Tensor, new: Tensor) -> bool:
        check(old, new)
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, old, new)

    _library.impl(op, checked, "PythonTLSSnapshot")  # the only key of theirs ahead of autograd's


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


def running_initializer() -> dict[str, Any] | None:
    """The locals of the call into `nn.init`, or of a library's copy of `trunc_normal_`."""
    return _outermost_call(
        lambda frame: (
            frame.f_code.co_filename == nn.init.__file__
            or frame.f_code.co_name.endswith("trunc_normal_")
        )
    )


def running_safetensors() -> dict[str, Any] | None:
    """The locals of the call into safetensors, which reads a tensor through `data_ptr`."""
    return _outermost_call(lambda frame: frame.f_globals.get("__name__") == "safetensors.torch")


def is_staging_checkpoint() -> bool:
    """Whether `dcp.async_save` is copying a state dict."""
    stager = "torch.distributed.checkpoint._state_dict_stager"
    return _outermost_call(lambda frame: frame.f_globals.get("__name__") == stager) is not None


def is_in_dcp() -> bool:
    """Whether the caller is torch.distributed.checkpoint, on any of its threads."""
    package = "torch.distributed.checkpoint."
    found = _outermost_call(lambda frame: frame.f_globals.get("__name__", "").startswith(package))
    return found is not None


def _outermost_call(is_wanted: Callable[[FrameType], bool]) -> dict[str, Any] | None:
    """The locals of the outermost wanted frame, if any. They last until that call returns."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        found, frame = frame if is_wanted(frame) else found, frame.f_back
    return None if found is None else found.f_locals


def graph_break(op: Any) -> Exception:
    """Raised while Dynamo is tracing, it leaves `op` to eager mode."""
    return UnsupportedOperatorException(op)
