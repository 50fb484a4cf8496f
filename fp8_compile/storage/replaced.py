"""Refusing the step of an optimizer whose parameters the model no longer has.

Such a parameter gets no gradient, so the optimizer would skip it, and its layer would never train.
"""

import functools
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fp8_compile._torch.wrapper import eager
from fp8_compile.errors import StateError

_successors: dict[int, int] = {}  # by id, for as long as each old parameter lives


def retire(old: nn.Parameter, new: nn.Parameter) -> None:
    """From now on, an optimizer that has `old` and not `new` raises at its step."""
    old.grad, _successors[id(old)] = None, id(new)
    weakref.finalize(old, _successors.pop, id(old), None)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _successors:
        _check(optimizer)


@eager
def _check(optimizer: Optimizer) -> None:
    held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    # One that has a gradient is still in use, by another model.
    if any(p.grad is None and _successors.get(i, i) not in held for i, p in held.items()):
        raise StateError(
            "This optimizer holds parameters that were replaced when the model's weights were "
            "stored in FP8, so it would not train them. Make it again from model.parameters()."
        )
