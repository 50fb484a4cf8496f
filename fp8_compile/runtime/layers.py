"""What we keep for each layer instance. It hangs on the weight, and is freed with it."""

import copy
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES
from fp8_compile.runtime.names import is_expert_stack, is_linear_weight, slots

_numbers = itertools.count()
_STATES: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
    "history": ((len(ROLES), MAX_HISTORY), torch.float32),
    "pending": ((len(ROLES),), torch.float32),
    "guesses": ((len(ROLES), 3), torch.int32),
}


@dataclass(eq=False)
class Layer:
    number: int = field(default_factory=lambda: next(_numbers))
    reported_by: object = None  # the graph instance whose records the report holds
    is_compiled: bool = False  # whether the backend has been given it
    plain_gather: str | None = None  # why FSDP2 gathers it in high precision, when asked not to
    slot: tuple[weakref.ref[nn.Module], str] | None = None  # where its weight was last seen
    # What graphs update in place, by the kinds of `Plan.state_inputs`.
    states: dict[str, Tensor] = field(default_factory=dict)
    counted_for: object = None  # the ledger whose casts and misses the guesses count
    moves: ClassVar[int] = 0  # how often any layer's state has been replaced

    def state(self, kind: str, device: torch.device, experts: int = 0) -> Tensor:
        """Starts as zeros. `numerics/history.py` and `ops.speculate` say what it holds."""
        shape, dtype = _STATES[kind.removeprefix("expert_")]
        shape += (experts,) * kind.startswith("expert_")
        old = self.states.get(kind)
        with torch.inference_mode(False):  # or a later training step could not save it
            fits = old is not None and old.shape == shape
            new = old.to(device) if fits else torch.zeros(shape, dtype=dtype, device=device)  # type: ignore[union-attr]
        Layer.moves += old is not None and new is not old
        self.states[kind] = new
        return new

    def all(self, kind: str) -> list[Tensor]:
        """Those of this kind that it has: its own, and its experts'."""
        return [state for name, state in self.states.items() if name.endswith(kind)]

    def misses(self, roles: Sequence[str]) -> dict[str, float]:
        """For each of these roles that it has cast, the share of wrong guesses."""
        totals = [x.view(len(ROLES), 3, -1).sum(2) for x in self.all("guesses")]
        counts = zip(ROLES, torch.stack(totals).sum(0).tolist() if totals else [], strict=False)
        return {
            role: wrong / casts for role, (_, casts, wrong) in counts if casts and role in roles
        }


class Attributes(dict[str, Any]):
    """Stands in for a weight's `__dict__`, to be referred to weakly in the weight's place.

    `swap_tensors` refuses a tensor that has a weak reference, and an entry would be pickled.
    """

    owner: int  # the weight's id: `swap_tensors` hands this to another tensor
    layer: Layer

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)  # which torch.load accepts, unlike `dict`


_by_slot: weakref.WeakKeyDictionary[nn.Module, dict[str, Layer]] = weakref.WeakKeyDictionary()
_by_id: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def layer_of(weight: Tensor, slot: tuple[nn.Module, str] | None = None) -> Layer:
    """The `Layer` of `weight`. Given its `slot`, it takes over that of a weight that it replaced.

    FSDP2 and `load_state_dict(assign=True)` both replace weights.
    """
    held = _by_slot.setdefault(slot[0], {}) if slot else {}
    attribute = slot[1] if slot else ""
    layer = held[attribute] = _own_layer(weight) or held.get(attribute) or Layer()
    if not isinstance(vars(weight), Attributes):
        weight.__dict__ = Attributes(vars(weight))
    attributes: Any = vars(weight)
    attributes.owner, attributes.layer = id(weight), layer
    if slot:
        layer.slot, _by_id[id(weight)] = (weakref.ref(slot[0]), attribute), layer
    return layer


def _own_layer(weight: Tensor) -> Layer | None:
    attributes = vars(weight)
    if isinstance(attributes, Attributes) and attributes.owner == id(weight):
        return attributes.layer
    layer = _by_id.get(id(weight))  # `swap_tensors` has taken its attributes away
    is_in_slot = layer and layer.slot and getattr(layer.slot[0](), layer.slot[1], None) is weight
    return layer if is_in_slot else None


def linear_layers(model: nn.Module) -> list[tuple[str, Layer]]:
    """The path and the `Layer` of each weight of a linear layer or of experts."""
    return [
        (path, layer_of(weight, (module, attribute)))
        for path, module, attribute, weight in slots(model)
        if is_linear_weight(module, attribute, weight) or is_expert_stack(path, module, weight)
    ]


def uncompiled_weights(model: nn.Module) -> list[str]:
    """The weights of linear layers and of experts that no graph has taken."""
    return [path for path, layer in linear_layers(model) if not layer.is_compiled]
