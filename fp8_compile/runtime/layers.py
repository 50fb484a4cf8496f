"""What we keep for each layer instance. It hangs on the weight, and is freed with it."""

import itertools
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES
from fp8_compile.runtime.names import is_linear_weight, slots

_numbers = itertools.count()


@dataclass(eq=False)
class Layer:
    number: int = field(default_factory=lambda: next(_numbers))
    reported_by: object = None  # the graph instance whose records the report holds
    is_compiled: bool = False  # whether the backend has been given it
    plain_gather: str | None = None  # why FSDP2 gathers it in high precision, when asked not to
    history: Tensor | None = None
    pending: Tensor | None = None

    def state(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Delayed scaling's history and pending amaxes, which graphs update in place."""
        with torch.inference_mode(False):  # or a later training step could not save them
            if self.history is None or self.pending is None:
                self.history = torch.zeros(
                    len(ROLES), MAX_HISTORY, dtype=torch.float32, device=device
                )
                self.pending = torch.zeros(len(ROLES), dtype=torch.float32, device=device)
            self.history, self.pending = self.history.to(device), self.pending.to(device)
        return self.history, self.pending


_by_weight = WeakIdKeyDictionary()
_by_slot: weakref.WeakKeyDictionary[nn.Module, dict[str, Layer]] = weakref.WeakKeyDictionary()


def layer_of(weight: Tensor, slot: tuple[nn.Module, str] | None = None) -> Layer:
    """With its `slot`, a weight that has replaced another takes over that one's layer.

    FSDP2 and `load_state_dict(assign=True)` both replace weights.
    """
    held = _by_slot.setdefault(slot[0], {}) if slot else {}
    attribute = slot[1] if slot else ""
    layer: Layer = _by_weight.get(weight) or held.get(attribute) or Layer()
    _by_weight[weight] = held[attribute] = layer
    return layer


def release(weight: Tensor, slot: tuple[nn.Module, str]) -> None:
    """Leave the layer with its slot alone: a weak reference would make `swap_tensors` refuse."""
    layer_of(weight, slot)
    del _by_weight[weight]


def uncompiled_weights(model: nn.Module) -> list[str]:
    """The weights of linear layers and of experts that no graph has taken."""
    return [
        path
        for path, module, attribute, weight in slots(model)
        if is_linear_weight(module, attribute, weight) or (weight.dim() == 3 and "expert" in path)
        if not layer_of(weight, (module, attribute)).is_compiled
    ]
