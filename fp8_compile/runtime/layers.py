"""What we keep for each layer instance. It hangs on the weight, and is freed with it."""

import copy
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8_compile.numerics.recipes import MAX_HISTORY, ROLES
from fp8_compile.runtime.names import is_expert_stack, is_linear_weight, slots

_numbers = itertools.count()


@dataclass(eq=False)
class Layer:
    number: int = field(default_factory=lambda: next(_numbers))
    reported_by: object = None  # the graph instance whose records the report holds
    is_compiled: bool = False  # whether the backend has been given it
    plain_gather: str | None = None  # why FSDP2 gathers it in high precision, when asked not to
    slot: tuple[weakref.ref[nn.Module], str] | None = None  # where its weight was last seen
    # What graphs update in place, by kind and by whether it has a part for each expert.
    states: dict[tuple[str, bool], Tensor] = field(default_factory=dict)
    counted_for: object = None  # the ledger whose casts and misses the guesses count
    moves: ClassVar[int] = 0  # how often any layer's state has been replaced

    def state(self, kind: str, device: torch.device, experts: int = 0, steps: int = 0) -> Tensor:
        """Its "history", "pending" or "guesses": the matrix's, or those of each of its `experts`.

        Each expert keeps `steps` amaxes. A matrix keeps the most that any recipe takes, which is
        little. `numerics/history.py` and `ops.choose_amax` say what the tensors hold.
        """
        each = [experts] if experts else []
        ages = steps if experts else MAX_HISTORY
        sizes = {"history": [*each, ages], "pending": each, "guesses": [3, *each]}[kind]
        shape, old = (len(ROLES), *sizes), self.states.get((kind, bool(experts)))
        with torch.inference_mode(False):  # or a later training step could not save it
            if old is not None and old.shape == shape:
                new = old.to(device)
            elif kind == "history" and experts:
                if old is not None and old.shape[1] == experts:
                    new = _with_steps(old, steps).to(device)
                else:
                    new = _with_steps(_shared_out(self.state(kind, device), experts), steps)
            else:
                dtype = torch.int32 if kind == "guesses" else torch.float32
                new = torch.zeros(shape, dtype=dtype, device=device)
        Layer.moves += old is not None and new is not old
        self.states[kind, bool(experts)] = new
        return new

    def restore(self, device: torch.device, whole: Tensor, by_expert: Tensor | None = None) -> None:
        """Take over stored histories: in place if they fit, as CUDA graphs hold addresses."""
        # Through `data`, as a graph that awaits its backward pass has saved these tensors.
        self.state("history", device).data.copy_(whole)
        for pending in self.all("pending"):
            pending.data.zero_()
        if by_expert is None and (old := self.states.get(("history", True))) is not None:
            by_expert = _with_steps(_shared_out(whole, old.shape[1]), old.shape[2])
        if by_expert is not None:
            self.state("history", device, *by_expert.shape[1:]).data.copy_(by_expert)

    def all(self, kind: str) -> list[Tensor]:
        """Those of this kind that it has: its own, and its experts'."""
        return [state for (name, _), state in self.states.items() if name == kind]

    def misses(self, roles: Sequence[str]) -> dict[str, float]:
        """For each of these roles that it has cast, the share of wrong guesses."""
        totals = [x.view(len(ROLES), 3, -1).sum(2) for x in self.all("guesses")]
        counts = zip(ROLES, torch.stack(totals).sum(0).tolist() if totals else [], strict=False)
        return {
            role: wrong / casts for role, (_, casts, wrong) in counts if casts and role in roles
        }


def _with_steps(history: Tensor, steps: int) -> Tensor:
    """A copy that is cut to its newest `steps`, or is padded to that many."""
    return F.pad(history, (0, steps - history.shape[-1])).contiguous()


def _shared_out(history: Tensor, experts: int) -> Tensor:
    """Each expert's run of a matrix's history, which is how stored state of version 1 has them.

    It is cut only here because a sharded weight does not show how many experts a graph will get.
    """
    runs = 1 << (experts - 1).bit_length()
    return history.unflatten(-1, (runs, -1))[:, :experts]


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
