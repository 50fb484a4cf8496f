"""Training stored weights: the optimizer updates float32 copies, which are then quantised.

The copies live in the optimizer's state, and stand in for the parameters only while it steps or
loads. So gradient scalers, clipping, step hooks and checkpoints see the model's own parameters.
"""

import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp8_compile._torch import fsdp
from fp8_compile._torch.optimizers import within_step_hooks
from fp8_compile._torch.wrapper import eager
from fp8_compile.errors import StateError
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import session
from fp8_compile.runtime.optimizers import AnyOptimizer, unwrap_optimizer
from fp8_compile.storage.quantize import quantize_each
from fp8_compile.storage.store import Store
from fp8_compile.storage.updates import STEPS_TO_FORGIVE
from fp8_compile.storage.weight import StoredWeight

MASTER = "master_weight"
_SAVED_ROUNDING = 2.0**-7  # of bfloat16, and far below a step of FP8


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


@dataclass(eq=False)
class _Master:
    """The one exact copy of a weight, which all the optimizers that train it update."""

    values: Tensor
    writes: int  # of the store, when the two last agreed


class _Masters:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.used: dict[Tensor, _Master] = {}
        self.put_in_state: dict[Tensor, Tensor] = {}  # any other that is there has been loaded
        self.steps = 0

    def _stored(self) -> list[Tensor]:
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return [p for p in parameters if isinstance(fsdp.local(p), StoredWeight)]

    def step(self, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        masters: dict[Tensor, Tensor] = {}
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

        @contextlib.contextmanager
        def on_masters() -> Iterator[None]:
            trained = [p for p in self._stored() if p.requires_grad]
            for parameter in trained:
                self._check(parameter)
            if any(
                isinstance(fsdp.local(p).store.master, weakref.ref)
                for p in trained
                if p not in self.used
            ):
                gc.collect()  # or the result would depend on when a dropped optimizer is collected
            masters.update({p: self._master(p) for p in trained})
            _share_gradients(masters)
            try:
                with self._swapped(masters):
                    yield
            finally:
                for parameter, master in masters.items():
                    master.grad, self.optimizer.state[parameter][MASTER] = None, master
            self._quantize({p: x for p, x in masters.items() if closure or p.grad is not None})

        with within_step_hooks(self.optimizer, on_masters()):
            return step(evaluate) if closure else step()

    @torch.no_grad()
    def load(self, load: Callable[[], None]) -> None:
        # torch casts loaded state to its parameter's dtype, and takes nothing else from it.
        stand_ins = {
            p: torch.empty(0, dtype=torch.float32, device=p.device) for p in self._stored()
        }
        with self._swapped(stand_ins):
            load()
        for parameter in stand_ins:
            store, state = fsdp.local(parameter).store, self.optimizer.state.get(parameter, {})
            master = store.master and store.master()
            if master and MASTER in state and state[MASTER].shape == master.values.shape:
                # At once, as another optimizer may step before this one does.
                self.put_in_state[parameter] = state[MASTER] = master.values.copy_(state[MASTER])
                master.writes = -1
            else:
                self.put_in_state.pop(parameter, None)
        self._restore_scales()

    @eager
    def _restore_scales(self) -> None:
        """Undo the rounding of a model that was saved as plain values beside these masters."""
        state = self.optimizer.state
        found = {p: state[p][MASTER] for p in self._stored() if MASTER in state.get(p, ())}
        masters = {
            p: x for p, x in found.items() if x.shape == p.shape and not (x.is_meta or p.is_meta)
        }
        for parameter, saved in zip(masters, _quantized(masters), strict=True):
            stored = fsdp.local(parameter)
            if stored.views or stored.span[0] or stored.store.is_shared:
                continue
            now, then = stored.held.values(), saved.values()
            if not torch.equal(now, then) and torch.allclose(now, then, _SAVED_ROUNDING, 0):
                stored.store.replace(saved)

    def _check(self, parameter: Tensor) -> None:
        stored = fsdp.local(parameter)
        is_padded = fsdp.is_distributed(parameter) and not (stored.span[0] and stored.numel())
        if stored.views or not (stored.rows is stored.store or is_padded):
            raise StateError(
                "This parameter is a slice or another view of a weight that is stored in FP8. To "
                "train it, give it its own memory: parameter.data = parameter.data.clone()."
            )
        master = self.optimizer.state[parameter].get(MASTER)
        if master is not None and master.element_size() < 4:
            raise StateError(
                f"This optimizer's master weights were rounded to {master.dtype} as they were "
                "loaded. Call with_master_weights(optimizer) first, then load_state_dict."
            )

    @eager
    @torch.no_grad()
    def _master(self, parameter: Tensor) -> Tensor:
        """Takes it out of the state, which optimizers expect to be empty on their first step."""
        stored, state = fsdp.local(parameter), self.optimizer.state[parameter]
        store = stored.store
        own: Tensor | None = state.pop(MASTER, None)
        if own is not None and (own.shape != parameter.shape or own.is_meta):
            own = None
        # Adagrad makes its state before any step, and a plain optimizer's may have been loaded.
        for name, each in state.items():
            if isinstance(each, Tensor) and each.is_floating_point() and name != "step":
                state[name] = each.float()
        master: _Master | None = store.master and store.master()
        is_loaded = own is not None and own is not self.put_in_state.get(parameter)
        if master is None or is_loaded:
            values = own
            if values is None:
                values = fsdp.with_local(parameter, stored.held.values().contiguous())
            values = values.to(parameter.device, torch.float32)
            master = master or _Master(values, -1)
            master.values, master.writes = values, store.writes if own is None else -1
        if self.used.get(parameter) is not master:
            _share(master, store)
        if master.writes != store.writes or store.is_shared:
            # A checkpoint was loaded into the model, the optimizer or both. The model's wins.
            exact = fsdp.local(master.values)
            exact.copy_(torch.where(stored.held.rounds_from(exact), exact, stored.held.values()))
        master.writes, self.used[parameter] = store.writes, master
        self.put_in_state[parameter] = master.values
        return master.values

    @eager
    @torch.no_grad()
    def _quantize(self, masters: dict[Tensor, Tensor]) -> None:
        stores = [fsdp.local(parameter).store for parameter in masters]
        self.steps += 1
        # A model that only runs eagerly may have no compiler.
        quantized = _quantized(masters, compiles=session.current.has_converted)
        for parameter, store, new in zip(masters, stores, quantized, strict=True):
            store.replace(new, is_agreed=True)
            self.used[parameter].writes, store.is_trained = store.writes, True
            if self.steps % STEPS_TO_FORGIVE == 0:
                store.lost_updates = 0
            torch.autograd.graph.increment_version(parameter)

    @contextlib.contextmanager
    def _swapped(self, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        self._swap(stand_ins)
        try:
            yield
        finally:
            self._swap({new: old for old, new in stand_ins.items()})

    @eager
    def _swap(self, stand_ins: dict[Tensor, Tensor]) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            group["params"][:] = [stand_ins.get(p, p) for p in group["params"]]
        for old, new in stand_ins.items():
            if old in state:
                state[new] = state.pop(old)


def _quantized(masters: dict[Tensor, Tensor], compiles: bool = False) -> Iterator[Stored]:
    """Each master as its parameter stores it."""
    stores = ((master, fsdp.local(parameter).store) for parameter, master in masters.items())
    return quantize_each([(x, store.wanted, store.shard_dim) for x, store in stores], compiles)


def _share(master: _Master, store: Store) -> None:
    """A master is freed with the first optimizer, and once there is a second, with the weight.

    An optimizer may be made for each step, and would lose what the others had added up.
    """
    store.master = weakref.ref(master) if store.master is None else lambda: master


@eager
def _share_gradients(masters: dict[Tensor, Tensor]) -> None:
    for parameter, master in masters.items():
        master.grad = None if parameter.grad is None else parameter.grad.float()
