"""A second module over the same tensors, for code that would otherwise change the user's."""

import copy
from typing import Any

from torch import nn


def shallow_copy(module: nn.Module, **changed: Any) -> Any:
    """With containers of its own. `copy.copy` would share them, and FSDP2's classes refuse it."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    vars(twin).update(changed)
    return twin
