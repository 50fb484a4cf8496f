"""Training stored weights: the optimizer updates float32 copies, which are then quantised.

The copies live in the optimizer's state, and stand in for the parameters only while it steps or
loads. So gradient scalers, clipping and distributed checkpoints see the model's own parameters.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp8_compile._torch import fsdp
from fp8_compile.runtime.optimizers import AnyOptimizer, unwrap_optimizer
from fp8_compile.storage.quantize import quantize_each
from fp8_compile.storage.weight import StoredWeight

MASTER = "master_weight"


def with_master_weights(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Let `optimizer` train weights that are stored in FP8. Changes it in place, and returns it."""
    inner = unwrap_optimizer(optimizer, "with_master_weights")
    if hasattr(inner.step, "_fp8_masters"):
        return optimizer
    masters, step, load = _Masters(inner), inner.step, inner.load_state_dict

    @functools.wraps(getattr(step, "__func__", step))
    def stepping(self: Optimizer, closure: Any = None, **options: Any) -> Any:
        return masters.step(functools.partial(step, **options), closure)

    def loading(self: Optimizer, state_dict: dict[str, Any]) -> None:
        masters.load(functools.partial(load, state_dict))

    stepping._fp8_masters = True  # type: ignore[attr-defined]
    # Bound methods, because learning-rate schedulers take `step` apart.
    vars(inner).update(
        step=types.MethodType(stepping, inner),
        load_state_dict=types.MethodType(loading, inner),
    )
    return optimizer


class _Masters:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.writes_seen: dict[Tensor, tuple[Any, int]] = {}

    def _stored(self) -> list[Tensor]:
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return [p for p in parameters if isinstance(fsdp.local(p), StoredWeight)]

    def step(self, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        masters = {p: self._master(p) for p in self._stored() if p.requires_grad}
        evaluations = 0

        def evaluate() -> Any:
            nonlocal evaluations
            assert closure
            if evaluations:  # L-BFGS has moved the masters since
                self._quantize(masters)
            evaluations += 1
            with self._swapped({master: p for p, master in masters.items()}):
                loss = closure()
            _share_gradients(masters)
            return loss

        _share_gradients(masters)
        try:
            with self._swapped(masters):
                loss = step(evaluate) if closure else step()
        finally:
            for parameter, master in masters.items():
                master.grad, self.optimizer.state[parameter][MASTER] = None, master
        self._quantize(
            {p: master for p, master in masters.items() if closure or p.grad is not None}
        )
        return loss

    def load(self, load: Callable[[], None]) -> None:
        # torch casts loaded state to its parameter's dtype, and takes nothing else from it.
        stand_ins = {
            p: torch.empty(0, dtype=torch.float32, device=p.device) for p in self._stored()
        }
        with self._swapped(stand_ins):
            load()
        self.writes_seen.clear()

    @torch.no_grad()
    def _master(self, parameter: Tensor) -> Tensor:
        """Takes it out of the state, which optimizers expect to be empty on their first step."""
        stored, state = fsdp.local(parameter), self.optimizer.state[parameter]
        master: Tensor | None = state.pop(MASTER, None)
        if master is None:
            for name, each in state.items():  # Adagrad makes its state before any step
                if isinstance(each, Tensor) and each.shape == parameter.shape:
                    state[name] = each.float()
            master = fsdp.with_local(parameter, stored.held.values().contiguous())
        elif self.writes_seen.get(parameter) != (stored.store, stored.store.writes):
            # A checkpoint was loaded into the model, the optimizer or both. The model's wins.
            exact = fsdp.local(master)
            exact.copy_(torch.where(stored.held.rounds_from(exact), exact, stored.held.values()))
        self.writes_seen[parameter] = stored.store, stored.store.writes
        return master

    @torch.no_grad()
    def _quantize(self, masters: dict[Tensor, Tensor]) -> None:
        stores = [fsdp.local(parameter).store for parameter in masters]
        wanted = [(m, store.wanted) for m, store in zip(masters.values(), stores, strict=True)]
        for parameter, store, new in zip(masters, stores, quantize_each(wanted), strict=True):
            store.replace(new, is_agreed=True)
            self.writes_seen[parameter] = store, store.writes
            torch.autograd.graph.increment_version(parameter)

    @contextlib.contextmanager
    def _swapped(self, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        self._swap(stand_ins)
        try:
            yield
        finally:
            self._swap({new: old for old, new in stand_ins.items()})

    def _swap(self, stand_ins: dict[Tensor, Tensor]) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            group["params"][:] = [stand_ins.get(p, p) for p in group["params"]]
        for old, new in stand_ins.items():
            if old in state:
                state[new] = state.pop(old)


def _share_gradients(masters: dict[Tensor, Tensor]) -> None:
    for parameter, master in masters.items():
        master.grad = None if parameter.grad is None else parameter.grad.float()
