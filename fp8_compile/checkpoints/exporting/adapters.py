"""A PEFT model as the plain one that merging its adapters would give, without changing it."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints.exporting import whole
from fp8_compile.checkpoints.exporting.copies import shallow_copy
from fp8_compile.errors import ConfigError
from fp8_compile.runtime import names
from fp8_compile.storage.renaming import is_from_transformers


@dataclass
class Unwrapped:
    """`model` shares the original's tensors, and has each adapted layer's base in its place."""

    model: nn.Module
    adapted: dict[str, nn.Module] = field(default_factory=dict)  # PEFT's layers, by their paths

    def adapted_layer(self, key: str) -> str | None:
        """The path of the adapted layer that holds the tensor `key`, if one does."""
        while key and key not in self.adapted:
            key = key.rpartition(".")[0]
        return key or None

    @torch.no_grad()
    def merged(self, path: str) -> dict[str, Tensor]:
        """That layer's tensors with its active adapters, in float32. All ranks must call it."""
        layer: Any = _copy(self.adapted[path], _in_float32)
        try:
            if layer.disable_adapters and getattr(layer, "merged", False):
                layer.unmerge()  # as its next forward pass would
            base = _unload(layer, merge=not layer.disable_adapters)
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"PEFT cannot merge the adapters of {path}: {error} Export the base model, and "
                "serve the adapters beside it."
            ) from error
        return {f"{path}.{key}": x for key, x in base.state_dict().items()}


def unwrap(model: nn.Module) -> Unwrapped:
    if "peft" not in sys.modules:
        return Unwrapped(model)
    import peft
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    config = model.active_peft_config if isinstance(model, peft.PeftModel) else None
    if config and (config.is_prompt_learning or config.peft_type in ("ADAPTION_PROMPT", "XLORA")):
        kind = "An X-LoRA mixture" if config.peft_type == "XLORA" else "A learned prompt"
        raise ConfigError(
            f"{kind} cannot be merged into weights. Export a copy of the base model, and save the "
            "adapter with save_pretrained()."
        )
    while isinstance(model, peft.PeftModel | peft.PeftMixedModel | BaseTuner):
        inner = model.model if isinstance(model, BaseTuner) else model.base_model
        model = names.require_module(inner, "export")
    found = Unwrapped(model)

    wrappers: tuple[type, ...] = BaseTunerLayer, AuxiliaryTrainingWrapper

    def plain(module: nn.Module, path: str) -> nn.Module:
        if isinstance(module, wrappers):
            found.adapted[names.without_wrappers(path)] = module
            return _unload(_copy(module, lambda x: x), merge=False)
        twin = shallow_copy(module)
        for name, child in module._modules.items():
            if child is not None:
                twin._modules[name] = plain(child, f"{path}.{name}".lstrip("."))
        return twin

    unwrapped = plain(model, "")
    if found.adapted:
        found.model = unwrapped
        _untie_adapted_embeddings(found)
    return found


def _untie_adapted_embeddings(found: Unwrapped) -> None:
    """An adapter on a tied head or embedding changes only that one."""
    model: Any = found.model
    if not is_from_transformers(model):
        return
    model._hf_peft_config_loaded = False  # or it would save adapters
    tied = model.all_tied_weights_keys
    if any(map(found.adapted_layer, (*tied, *tied.values()))):
        model.config, model.all_tied_weights_keys = copy.deepcopy(model.config), {}
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _unload(layer: Any, merge: bool) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge, False, None)
    if merge and not layer.merged:
        layer.merge()
    return layer.get_base_layer()


def _in_float32(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    values = whole.in_high_precision(tensor, dtype if tensor.is_floating_point() else tensor.dtype)
    values = values.clone() if values.dtype == tensor.dtype else values  # merging writes to it
    return nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values


def _copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    twin = shallow_copy(module)
    for tensors in (twin._parameters, twin._buffers):
        tensors.update({name: convert(x) for name, x in tensors.items() if x is not None})
    twin._modules.update({k: _copy(x, convert) for k, x in twin._modules.items() if x is not None})
    return twin
