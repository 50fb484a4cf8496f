"""Letting `load_state_dict` take what transformers' `save_pretrained` writes.

That renames some models' tensors, and cuts a stack of experts into single ones. Trainer resumes by
giving those to `load_state_dict(strict=False)`, which would drop them, and their training too.
It does so file by file, and a stack's parts can lie in several. Each part is written as it comes.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.errors import StateError
from fp8_compile.storage import renaming
from fp8_compile.storage.renaming import Group
from fp8_compile.storage.weight import StoredWeight

_MARK = "_fp8_takes_saved_names"


class _Partial(NamedTuple):
    """Stacks as they were before rounding, so that their next parts do not round them twice."""

    exact: dict[str, Tensor]
    given: set[str]


# By the name of the first part, until all the parts have come.
_partial: weakref.WeakKeyDictionary[nn.Module, dict[str, _Partial]] = weakref.WeakKeyDictionary()


def accept_saved_names(model: nn.Module) -> None:
    if not renaming.is_from_transformers(model):
        for child in model.children():
            accept_saved_names(child)
    elif not hasattr(model, _MARK):
        setattr(model, _MARK, True)
        model.register_load_state_dict_pre_hook(_on_load)


def _on_load(model: nn.Module, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
    """Pickled models name this function, so it must stay in this module."""
    _metadata, _strict, missing, *_ = arguments
    own = model.state_dict(keep_vars=True)
    given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    foreign = {key: x for key, x in given.items() if key not in own and isinstance(x, Tensor)}
    incomplete: dict[str, Tensor] = {}
    for group in renaming.groups(model, foreign, own) if foreign else ():
        parts = {key: foreign[key] for key in group.keys}
        if _targets(group, parts, own):
            _replace(state, prefix, parts, group.convert(parts))
            _partial.get(model, {}).pop(group.keys[0], None)
        else:
            incomplete |= parts
    if incomplete:
        for parts, made, lacking in _stacks_around(model, incomplete, own):
            _replace(state, prefix, parts, made)
            missing += [prefix + key for key in lacking]


def _stacks_around(
    model: nn.Module, given: dict[str, Tensor], own: Mapping[str, Tensor]
) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor], list[str]]]:
    """Each stack's `given` parts, the stack with them written in, and its other parts' names."""
    # A model is saved in the form that it was loaded from, and that may have been whole stacks.
    built: Any = copy.copy(model)
    built._weight_conversions = None
    empty = {key: _like(x) for key, x in own.items() if isinstance(x, Tensor)}
    for saver in (model, built):
        saved = renaming.as_published(saver, empty) if given else {}
        for group in renaming.groups(model, saved, own):
            parts = {key: given.pop(key) for key in group.keys if key in given}
            targets = {key: own[key] for key in _targets(group, saved, own)} if parts else {}
            if targets and all(x.shape == saved[key].shape for key, x in parts.items()):
                made = _completed(_partial.setdefault(model, {}), saver, group, parts, targets)
                yield parts, made, [key for key in group.keys if key not in parts]


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _targets(group: Group, parts: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """The model's tensors that the `parts` make up, or nothing if they do not fill them."""
    try:
        like = group.convert({key: _like(parts[key]) for key in group.keys})
    except StateError:
        return []
    fits = all(key in own and own[key].shape == x.shape for key, x in like.items())
    return list(like) if fits else []


def _replace(
    state: dict[str, Any], prefix: str, parts: Mapping[str, Tensor], made: Mapping[str, Tensor]
) -> None:
    for key in parts:
        del state[prefix + key]
    state |= {prefix + key: x for key, x in made.items()}


@torch.no_grad()
def _completed(
    partial: dict[str, _Partial],
    model: nn.Module,
    group: Group,
    parts: dict[str, Tensor],
    own: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """The model's tensors `own`, with these `parts` in place of their present ones."""
    like = next(iter(parts.values()))
    exact, given = partial.pop(group.keys[0], _Partial({}, set()))
    present = {key: _values(x, exact.get(key), like) for key, x in own.items()}
    made = group.convert(renaming.as_published(model, present) | parts)
    given = given | parts.keys()
    if len(given) < len(group.keys):
        partial[group.keys[0]] = _Partial(made, given)
    return made


def _values(own: Tensor, exact: Tensor | None, like: Tensor) -> Tensor:
    """Those of `own`, from `exact` wherever that still rounds to them."""
    if own.is_meta:
        return like.new_zeros(own.shape)
    if fsdp.is_distributed(own):
        raise StateError(
            "A sharded model takes no single experts from load_state_dict(). Use "
            "load_safetensors(), or torch.distributed.checkpoint."
        )
    if not isinstance(own, StoredWeight):
        return own.to(like.device, torch.promote_types(own.dtype, like.dtype))
    values = own.held.values()
    if exact is not None:
        exact = exact.to(values)
        values = torch.where(own.held.rounds_from(exact), exact, values)
    return values.to(like)
