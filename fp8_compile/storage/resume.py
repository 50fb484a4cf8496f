"""Letting `load_state_dict` take what transformers' `save_pretrained` writes.

That renames some models' tensors, and cuts a stack of experts into single ones. Trainer resumes by
giving those to `load_state_dict(strict=False)`, which would drop them, and their training too.
"""

import weakref
from typing import Any

from torch import Tensor, nn

from fp8_compile.errors import StateError
from fp8_compile.storage import renaming

_MARK = "_fp8_takes_saved_names"
# A checkpoint in several files is loaded file by file, and a stack's parts can lie in two.
_waiting: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def accept_saved_names(model: nn.Module) -> None:
    if not renaming.is_from_transformers(model):
        for child in model.children():
            accept_saved_names(child)
    elif not hasattr(model, _MARK):
        setattr(model, _MARK, True)
        model.register_load_state_dict_pre_hook(_on_load)


def _on_load(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Pickled models name this function, so it must stay in this module."""
    own = model.state_dict(keep_vars=True)
    given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    foreign = _waiting.pop(model, {}) | {key: x for key, x in given.items() if key not in own}
    for group in renaming.groups(model, foreign, own) if foreign else ():
        try:
            like = group.convert({key: foreign[key].to("meta") for key in group.keys})
        except (StateError, AttributeError):
            like = {}
        if like and all(key in own and own[key].shape == x.shape for key, x in like.items()):
            state |= {prefix + key: x for key, x in group.convert(foreign).items()}
            for key in group.keys:
                state.pop(prefix + key, None)
        elif like.keys() <= own.keys():
            _waiting.setdefault(model, {}).update({key: foreign[key] for key in group.keys})
