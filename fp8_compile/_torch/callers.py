"""Which library is using a stored weight, read from the call stack.

Each of these does to a parameter what looks like ordinary use, needs another answer than ordinary
use gets, and has no hook.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils import _python_dispatch

SAFETENSORS = ("safetensors.torch",)  # reads a tensor through its pointer
DCP = ("torch.distributed.checkpoint.",)  # loads each shard apart, where no ranks can agree
STAGER = ("torch.distributed.checkpoint._state_dict_stager",)  # copies by way of `new_empty`
FSDP = ("torch.distributed.fsdp._fully_shard._fsdp_param",)  # shards by way of `new_zeros`
PEFT_COPIES = ("peft.utils.other", "peft.tuners.ln_tuning.")  # train a layer's deep copy


def running(modules: tuple[str, ...]) -> dict[str, Any] | None:
    """The locals of the outermost call into these modules, if any. They last until it returns."""
    return _outermost(lambda frame: frame.f_globals.get("__name__", "").startswith(modules))


def running_initializer() -> dict[str, Any] | None:
    """The same for `nn.init`, and for other libraries' copies of its `trunc_normal_`."""
    return _outermost(
        lambda frame: (
            frame.f_globals is vars(nn.init) or frame.f_code.co_name.endswith("trunc_normal_")
        )
    )


def is_distributing() -> bool:
    """Whether `distribute_tensor` is running, whose scratch space becomes the new weight."""
    return _outermost(lambda frame: frame.f_code.co_name == "distribute_tensor") is not None


def _outermost(is_wanted: Callable[[FrameType], bool]) -> dict[str, Any] | None:
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        found, frame = frame if is_wanted(frame) else found, frame.f_back
    return None if found is None else found.f_locals


def is_export_unwrapping() -> bool:
    """Whether our caller was called by the code that turns a subclass's parts into parameters."""
    return sys._getframe(2).f_code.co_filename.endswith("subclass_parametrization.py")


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
