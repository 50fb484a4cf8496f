"""Saving and loading delayed scaling's state."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp8_compile.errors import Fp8Warning, StateError, first_few
from fp8_compile.numerics.history import advance
from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES
from fp8_compile.runtime import session
from fp8_compile.runtime.layers import Layer, layer_of
from fp8_compile.runtime.names import require_module, slots
from fp8_compile.runtime.optimizers import AnyOptimizer, unwrap_optimizer

FORMAT_VERSION = 1
_VERSION, _SHAPES = "__version__", "__shapes__"
_IN_OPTIMIZER = "fp8_compile"
_HISTORY_SHAPE = (len(ROLES), MAX_HISTORY)


def state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A copy of the amax history of every weight, by parameter name.

    Keys and shapes depend on the model alone, not on the options or on how long it has run.
    """
    weights = _weights(require_module(model, "state_dict"))
    state = {_VERSION: torch.tensor(FORMAT_VERSION, device="cpu"), _SHAPES: _shapes(weights)}
    for name, (_, layer) in weights.items():
        history = layer.states.get("history", torch.zeros(_HISTORY_SHAPE, device="cpu").float())
        for pending in layer.all("pending"):
            history, _ = advance(
                history, pending.to(history.device), torch.tensor(True, device=history.device)
            )
        state[name] = history.to("cpu", copy=True)
    return state


def load_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Restore what `state_dict` gave. If it does not fit the model, nothing is changed."""
    weights = _weights(require_module(model, "load_state_dict"))
    _check(state, weights)
    for name, (weight, layer) in weights.items():
        if "history" in layer.states or state[name].any():
            device = torch.device("cpu") if weight.is_meta else weight.device
            # Through `data`, as a graph that awaits its backward pass has saved these tensors.
            layer.state("history", device).data.copy_(state[name])
            for pending in layer.all("pending"):
                pending.data.zero_()
    session.current.invalidate()


def with_scaling_state(optimizer: AnyOptimizer, model: nn.Module) -> AnyOptimizer:
    """Make the model's scaling state part of the optimizer's, which every trainer checkpoints.

    Changes `optimizer` in place, and returns it.
    """
    model = require_module(model, "with_scaling_state")
    inner = unwrap_optimizer(optimizer, "with_scaling_state")

    def save(_: Optimizer, saved: dict[str, Any]) -> None:
        saved[_IN_OPTIMIZER] = state_dict(model)

    def load(_: Optimizer, saved: dict[str, Any]) -> None:
        if _IN_OPTIMIZER in saved:
            load_state_dict(model, saved[_IN_OPTIMIZER])
        else:
            message = "This optimizer state has no FP8 scaling state, so no history was loaded."
            warnings.warn(message, Fp8Warning, stacklevel=3)

    inner.register_state_dict_post_hook(save)
    inner.register_load_state_dict_pre_hook(load)
    return optimizer


def _weights(model: nn.Module) -> dict[str, tuple[Tensor, Layer]]:
    return {
        path: (weight, layer_of(weight, (module, attribute)))
        for path, module, attribute, weight in slots(model)
    }


def _shapes(weights: Mapping[str, tuple[Tensor, Layer]]) -> Tensor:
    sizes = [[weights[name][0].shape[0], weights[name][0].numel()] for name in sorted(weights)]
    return torch.tensor(sizes, dtype=torch.int64, device="cpu").reshape(len(sizes), 2)


def _check(state: object, weights: Mapping[str, tuple[Tensor, Layer]]) -> None:
    remedy = "Pass all of what fp8_compile.state_dict() returned for this model."
    version = state.get(_VERSION) if isinstance(state, Mapping) else None
    if not isinstance(state, Mapping) or not isinstance(version, Tensor | int):
        raise StateError(f"This is not FP8 scaling state: it has no {_VERSION!r}. {remedy}")
    if torch.as_tensor(version).flatten().tolist() != [FORMAT_VERSION]:
        raise StateError(
            f"This scaling state has format version {torch.as_tensor(version).tolist()}, and this "
            f"release reads version {FORMAT_VERSION}. Upgrade fp8_compile."
        )
    expected = [_VERSION, _SHAPES, *weights]
    missing = [name for name in expected if name not in state]
    unexpected = [name for name in state if name not in weights and name not in expected[:2]]
    if missing or unexpected:
        cause = "is from another model" if unexpected else "is truncated, or from a smaller model"
        raise StateError(
            f"This scaling state {cause}: missing {first_few(missing)}, "
            f"unexpected {first_few(unexpected)}. {remedy}"
        )
    for name in weights:
        history = state[name]
        if not isinstance(history, Tensor) or tuple(history.shape) != _HISTORY_SHAPE:
            found = tuple(history.shape) if isinstance(history, Tensor) else type(history).__name__
            raise StateError(
                f"The history of {name!r} is truncated or damaged: it should have shape "
                f"{_HISTORY_SHAPE}, and is {found}. {remedy}"
            )
        if history.is_meta or not (history.isfinite() & (history >= 0)).all():
            raise StateError(f"The history of {name!r} holds values that are no amax. {remedy}")
    shapes = state[_SHAPES]
    if not isinstance(shapes, Tensor) or shapes.tolist() != _shapes(weights).tolist():
        raise StateError(
            f"This scaling state is from another model: its weights had other shapes. {remedy}"
        )
