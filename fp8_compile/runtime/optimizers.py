"""Finding the torch optimizer inside a trainer's."""

from typing import TypeVar

from torch.optim import Optimizer

from fp8_compile.errors import ConfigError

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def unwrap_optimizer(optimizer: object, function: str) -> Optimizer:
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{function}() takes a torch optimizer, not {type(optimizer).__name__}.")
    return optimizer
