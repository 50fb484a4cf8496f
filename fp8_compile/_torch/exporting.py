"""What `torch.export` does to a model, as far as we must know it."""

import contextlib
import inspect
import sys
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame

from fp8_compile._torch.dynamo import backend_behind

CPU_GEMM_TAKES_ROW_SCALES = torch.__version__ >= "2.14"


def is_unwrapping() -> bool:
    """Whether our caller was called by the code that turns a subclass's parts into parameters."""
    return sys._getframe(2).f_code.co_filename.endswith("subclass_parametrization.py")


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
