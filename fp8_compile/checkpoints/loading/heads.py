"""A transformers model's task head, where the checkpoint was saved for another task."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.checkpoints.loading.materialize import INITIALIZED
from fp8_compile.errors import ConfigError
from fp8_compile.runtime import names
from fp8_compile.storage.renaming import is_from_transformers

_GENERATES = "CausalLM|ConditionalGeneration|LMHead"


def new_tensors(
    model: Any, missing: list[str], present: Collection[str], architectures: Collection[str]
) -> list[str]:
    """Those of the `missing` tensors that make up whole layers of a new head.

    A checkpoint that was saved from the model's own class must have its head.
    """
    is_own = any(each.__name__ in architectures for each in type(model).__mro__)
    if is_own or not (missing and is_from_transformers(model)):
        return []
    modules = {names.without_wrappers(path): x for path, x in model.named_modules()}
    backbones = [f"{path}." for path, x in modules.items() if path and _is_backbone(x, model)]
    if model.base_model is model and not (
        backbones and re.search("For[A-Z]", type(model).__name__)
    ):
        backbones.append("")
    # A checkpoint that could generate, or does not say, must have its language model's head.
    had_head = not architectures or re.search(_GENERATES, str(architectures))
    loaded = {key.rpartition(".")[0] for key in present}

    def is_new(layer: str) -> bool:
        if layer in loaded or (had_head and modules[layer] is model.get_output_embeddings()):
            return False
        inside = [f"{layer}.".removeprefix(x) for x in backbones if f"{layer}.".startswith(x)]
        return all(path.startswith("pooler.") for path in inside)  # which only a head reads

    return [key for key in missing if is_new(key.rpartition(".")[0])]


def _is_backbone(module: nn.Module, model: Any) -> bool:
    return module is model.base_model or is_from_transformers(module)


def initial_values(model: Any, head: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What transformers would give these tensors of the model: whole, and alike on all ranks.

    It may initialise the model's other tensors too.
    """
    if not head:
        return {}
    # Stand-ins, as the model's own may be shards, FP8 or on the meta device.
    blanks = {
        id(x): nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="cpu"), requires_grad=False)
        for x in head.values()
    }
    for blank in blanks.values():
        blank.fill_(math.nan if blank.is_floating_point() else 0)
    places = [
        (path, module, name, x)
        for path, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for name, x in members(recurse=False, remove_duplicate=False)
        if id(x) in blanks
    ]
    for path, module in model.named_modules():  # a layer's rule may lie with any of its owners
        if not path or any(f"{place[0]}.".startswith(f"{path}.") for place in places):
            vars(module).pop(INITIALIZED, None)
    try:
        for _, module, name, x in places:
            blank = blanks[id(x)]
            setattr(module, name, blank if isinstance(x, nn.Parameter) else blank.data)
        with torch.device("cpu"):
            model.initialize_weights()
    finally:
        for _, module, name, x in places:
            setattr(module, name, x)
    return {key: _finished(key, blanks[id(x)].data, x) for key, x in head.items()}


def _finished(key: str, values: Tensor, own: Any) -> Tensor:
    if values.isnan().any():  # only its constructor fills it
        if own.is_meta:
            raise ConfigError(
                f"The checkpoint lacks {key}, and the model's _init_weights() does not fill it. "
                "Build the model on a real device."
            )
        return own.full_tensor() if fsdp.is_distributed(own) else own.detach().clone()
    if not fsdp.is_distributed(own):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, own.device_mesh).to_local()  # the first rank's
