"""Giving memory to a model that is on the meta device, for a checkpoint to be loaded into."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.errors import ConfigError
from fp8_compile.runtime import names
from fp8_compile.storage.renaming import is_from_transformers

_ROUTER_BIAS = "e_score_correction_bias"  # its last bits decide which experts a token gets
INITIALIZED = "_is_hf_initialized"  # transformers sets it on each module that it initialises


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            yield f"{path}.{name}".lstrip("."), module, name, buffer


def tie_empty_weights(model: Any) -> None:
    """`to_empty` and Accelerate's `init_empty_weights` untie them. Shards must stay as they are."""
    is_empty = all(x.is_meta for x in model.parameters()) or not hasattr(model, INITIALIZED)
    is_sharded = any(map(fsdp.is_distributed, model.parameters()))
    if is_empty and not is_sharded and is_from_transformers(model):
        model.tie_weights()


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill the empty buffers that no checkpoint holds, such as a rotary embedding's frequencies.

    It may change the parameters too. If the model cannot fill one, they all stay as they were.
    """
    saved = model.state_dict(keep_vars=True).values()
    known = set(map(id, saved))
    empty = [
        (path, module, name, old)
        for path, module, name, old in _buffers(model)
        if id(old) not in known
        # After `to_empty`, only this shows that a buffer holds nothing yet.
        if old.is_meta or (is_from_transformers(model) and not hasattr(module, INITIALIZED))
    ]
    for _, module, name, old in empty:
        place = device if old.is_meta else old.device
        setattr(module, name, torch.full_like(old, _mark(old), device=place))
    if empty and hasattr(model, "init_weights"):
        with torch.device("cpu"):  # under the meta device, transformers initialises nothing
            model.init_weights()
    for path, module, name, old in empty:
        new = getattr(module, name)
        is_unfilled = new.is_meta or (new.numel() and (new == _mark(old)).all())
        if is_unfilled and not old.is_meta:
            setattr(module, name, old)
        elif is_unfilled:
            for _, owner, attribute, buffer in empty:
                setattr(owner, attribute, buffer)
            raise ConfigError(
                f"The buffer {path!r} is on the meta device, no checkpoint holds it, and the model "
                "has no init_weights() that computes it. Build the model under "
                "accelerate.init_empty_weights(), which keeps buffers real."
            )


def _mark(like: Tensor) -> Any:
    """A value that no buffer is likely to be filled with."""
    if like.is_floating_point() or like.is_complex():
        return math.inf
    return False if like.dtype == torch.bool else torch.iinfo(like.dtype).max


def needing_float32(model: Any, keys: Iterable[str]) -> list[str]:
    """Those that `from_pretrained` keeps in float32 in a 16-bit model, and any router's bias."""
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), _ROUTER_BIAS]
    return [key for key in keys if any(fnmatchcase(key, f"*{each}*") for each in patterns)]


def widen_buffers(model: nn.Module, keys: Collection[str]) -> None:
    """To float32. Parameters keep their dtype, as FSDP2 needs one for all."""
    for path, module, name, buffer in list(_buffers(model)):
        if names.without_wrappers(path) in keys:
            setattr(module, name, buffer.float())


def device_for(model: nn.Module) -> torch.device:
    """Where its weights belong: beside any real ones, on its mesh, or on the default device."""
    weights: Any = list(model.parameters())
    places = [x.device for x in weights if not x.is_meta]
    places += [torch.device(x.device_mesh.device_type) for x in weights if fsdp.is_distributed(x)]
    default = torch.get_default_device()
    return next(iter(places), torch.device("cpu") if default.type == "meta" else default)


def allocate(model: nn.Module, device: torch.device) -> None:
    """`to_empty`, but tied weights stay tied and real buffers keep their values."""
    tied = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            tied[id(weight)].append((module, name))
    real = [(module, name, x) for _, module, name, x in _buffers(model) if not x.is_meta]
    model.to_empty(device=device)
    for first, *others in tied.values():
        for module, name in others:
            setattr(module, name, getattr(*first))
    for module, name, buffer in real:
        setattr(module, name, buffer.to(device))
