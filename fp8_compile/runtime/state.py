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

FORMAT_VERSION = 2  # version 1 had no pairs
_VERSION, _SHAPES = "__version__", "__shapes__"
_IN_OPTIMIZER = "fp8_compile"
_HISTORY_SHAPE = (len(ROLES), MAX_HISTORY)


def state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the amax history of every weight, by parameter name.

    Each is a [role, age] tensor, whose shape does not depend on the options or on how long the
    model has run. Experts that have histories make it a pair with their [role, expert, age] one.
    torch.distributed.checkpoint stores a pair as one object, and loads that in place of a tensor.
    """
    weights = _weights(require_module(model, "state_dict"))
    state: dict[str, Any] = {_VERSION: torch.tensor(FORMAT_VERSION, device="cpu")}
    state[_SHAPES] = _shapes(weights)
    for name, (_, layer) in weights.items():
        whole, experts = _history(layer, by_expert=False), _history(layer, by_expert=True)
        state[name] = (whole, experts) if experts.any() else whole
    return state


def _history(layer: Layer, by_expert: bool) -> Tensor:
    """With the pending amaxes in it."""
    history, pending = (layer.states.get((kind, by_expert)) for kind in ("history", "pending"))
    if history is None:
        return torch.zeros(_HISTORY_SHAPE, dtype=torch.float32, device="cpu")
    if pending is not None and pending.shape == history.shape[:-1]:
        history, *_ = advance(history.cpu(), pending.cpu(), torch.tensor(True, device="cpu"), 1)
    return history.to("cpu", copy=True)


def load_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Restore what `state_dict` gave. If it does not fit the model, nothing is changed."""
    weights = _weights(require_module(model, "load_state_dict"))
    _check(state, weights)
    for name, (weight, layer) in weights.items():
        whole, *experts = _parts(state[name])
        if layer.all("history") or experts or whole.any():
            layer.restore(torch.device("cpu") if weight.is_meta else weight.device, whole, *experts)
    session.current.invalidate()


def _parts(entry: Any) -> list[Any]:
    return list(entry) if isinstance(entry, tuple | list) and len(entry) == 2 else [entry]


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


def _fits_experts(history: object, weight: Tensor) -> bool:
    """A rank may have only some of the experts."""
    if not (isinstance(history, Tensor) and history.dim() == weight.dim() == 3):
        return False
    roles, experts, steps = history.shape
    return roles == len(ROLES) and 0 < experts <= weight.shape[0] and 0 < steps <= MAX_HISTORY


def _check(state: object, weights: Mapping[str, tuple[Tensor, Layer]]) -> None:
    remedy = "Pass all of what fp8_compile.state_dict() returned for this model."
    version = state.get(_VERSION) if isinstance(state, Mapping) else None
    if not isinstance(state, Mapping) or not isinstance(version, Tensor | int):
        raise StateError(f"This is not FP8 scaling state: it has no {_VERSION!r}. {remedy}")
    if torch.as_tensor(version).flatten().tolist() not in ([1], [FORMAT_VERSION]):
        raise StateError(
            f"This scaling state has format version {torch.as_tensor(version).tolist()}, and this "
            f"release reads up to version {FORMAT_VERSION}. Upgrade fp8_compile."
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
    for name, (weight, _) in weights.items():
        parts = _parts(state[name])
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
        if found[0] != _HISTORY_SHAPE or not all(_fits_experts(x, weight) for x in parts[1:]):
            raise StateError(
                f"The history of {name!r} is truncated or damaged: it should have shape "
                f"{_HISTORY_SHAPE}, and any of its experts (3, experts, steps), and is "
                f"{' and '.join(map(str, found))}. {remedy}"
            )
        if any(x.is_meta or not (x.isfinite() & (x >= 0)).all() for x in parts):
            raise StateError(f"The history of {name!r} holds values that are no amax. {remedy}")
    shapes = state[_SHAPES]
    if not isinstance(shapes, Tensor) or shapes.tolist() != _shapes(weights).tolist():
        raise StateError(
            f"This scaling state is from another model: its weights had other shapes. {remedy}"
        )
