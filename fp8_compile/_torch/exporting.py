"""What `torch.export` does to a model, as far as we must know it."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.export import _trace

from fp8_compile._torch.dynamo import backend_behind

CPU_GEMM_TAKES_ROW_SCALES = torch.__version__ >= "2.14"


def before_export(listener: Callable[[nn.Module], None]) -> None:
    """Show `listener` each model that is given to `torch.export`, which calls no backend."""
    export = _trace._export

    @functools.wraps(export)
    def announced(mod: nn.Module, *args: Any, **kwargs: Any) -> Any:
        listener(mod)
        return export(mod, *args, **kwargs)

    _trace._export = announced


def backend_of(module: nn.Module) -> Any:
    """The function that compiles a module which was given to `torch.compile`; otherwise None."""
    found: Any = None
    if isinstance(module, eval_frame.OptimizedModule):
        found = module.dynamo_ctx
    elif inspect.isfunction(call := module._compiled_call_impl or vars(module).get("forward")):
        with contextlib.suppress(ValueError):  # a variable of its closure is not bound
            found = inspect.getclosurevars(call).nonlocals.get("self")
    found = backend_behind(getattr(found, "callback", None))
    return getattr(found, "compiler_fn", found)
