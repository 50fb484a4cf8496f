"""Storing a model's weights in FP8, loading into them, and getting plain ones back."""

import functools
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp, wrapper
from fp8_compile.config import Config, parse_options
from fp8_compile.errors import ConfigError, Fp8Warning
from fp8_compile.ir.plan import HEAD
from fp8_compile.numerics import auto
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import layers, names, session
from fp8_compile.runtime.planning import predict_choice
from fp8_compile.storage import sharding
from fp8_compile.storage.quantize import quantize_each
from fp8_compile.storage.replaced import retire
from fp8_compile.storage.resume import accept_saved_names
from fp8_compile.storage.store import Store
from fp8_compile.storage.weight import StoredWeight

Slots = list[tuple[nn.Module, str]]  # all the places that hold one weight
Managed = dict[tuple[nn.Module, str], fsdp.Managed]  # FSDP2's parameters, by their places
_TRANSPOSED = ("Conv1D", "GptOssExperts", "Llama4TextExperts")
_MUCH = 0.25  # of a model's parameters


def quantize_parameters(
    model: nn.Module, options: Mapping[str, Any] | Config | None = None
) -> nn.Module:
    """Store the weights of the model's linear layers and experts in FP8, in place, and return it.

    Each is stored as the recipe's output GEMM takes it; under `auto`, with a scale for each
    output of a linear layer, and for each expert. On a sharded model, call it on all ranks.
    """
    root = names.require_module(model, "quantize_parameters")
    config, _ = parse_options(options)
    managed = reshard(root)
    chosen, reasons = choose_weights(root, config)
    if not chosen:
        why = "; ".join(dict.fromkeys(reasons.values())) or "the model has no linear layers"
        warnings.warn(f"quantize_parameters() changed nothing: {why}.", Fp8Warning, stacklevel=2)
    for slots, layout in chosen:
        if (each := managed.get(slots[0])) and (reason := sharding.objection(each, layout)):
            raise ConfigError(
                f"{names.Directory(root)[each.sharded][0].parameter!r} cannot be stored in FP8 "
                f"under FSDP2: {reason}. Shard it by default, or list it in the skip option."
            )
    weights = [(getattr(*slots[0]), layout, _shard_dim(slots, managed)) for slots, layout in chosen]
    quantized = quantize_each(weights)
    for index, (slots, layout) in enumerate(chosen):
        new = store(slots, next(quantized), layout, managed)
        weights[index] = new, layout, 0  # frees the old values
    session.current.invalidate()
    if chosen:
        accept_saved_names(root)
        _warn_of_plain_parameters(root, reasons)
    return model


def _warn_of_plain_parameters(model: nn.Module, reasons: dict[int, str]) -> None:
    """If they are much of the model. Embeddings and a head are what everyone expects to stay."""
    tables = {
        id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    }
    sizes, plain = Counter[str](), dict[str, str]()
    for name, weight in model.named_parameters():
        reason = reasons.get(id(weight), "neither a linear layer's weight nor a stack of experts")
        is_expected = id(weight) in tables or reason == HEAD or weight.dim() < 2
        if not (is_expected or isinstance(fsdp.local(weight), StoredWeight)):
            sizes[reason] += weight.numel()
            plain.setdefault(reason, name)
    total = sum(weight.numel() for weight in model.parameters())
    if sizes.total() > _MUCH * total:
        parts = (
            f"{n / total:.0%}, such as {plain[why]!r}: {why}" for why, n in sizes.most_common(3)
        )
        warnings.warn(
            f"quantize_parameters() left {sizes.total() / total:.0%} of this model's parameters in "
            f"high precision, besides its embeddings and head. {'; '.join(parts)}.",
            Fp8Warning,
            stacklevel=3,
        )


def reshard(model: nn.Module) -> Managed:
    """Have FSDP2 put back the shard of each parameter that it has gathered."""
    managed = {each.slot: each for each in fsdp.managed_parameters(model)}
    for each in managed.values():
        each.reshard()
    return managed


def _shard_dim(slots: Slots, managed: Managed) -> int:
    return managed[slots[0]].shard_dim if slots[0] in managed else 0


def store(slots: Slots, held: Stored, wanted: Layout, managed: Managed) -> nn.Parameter:
    """Make the weight in `slots` a stored one, with these bytes."""
    old = getattr(*slots[0])
    was_plain = not isinstance(fsdp.local(old), StoredWeight)
    layers.layer_of(old, slots[0])  # the slot hands it on to the new weight
    memory = Store(held, wanted, _shard_dim(slots, managed))
    new = _install(old, StoredWeight.over(memory, old.dtype))
    for module, attribute in slots:
        setattr(module, attribute, new)
        if was_plain:
            module.register_load_state_dict_pre_hook(functools.partial(_on_load, attribute))
            module.register_state_dict_pre_hook(functools.partial(_on_state_dict, attribute))
    if slots[0] in managed:
        managed[slots[0]].adopt_shard()
    return new


def choose_weights(
    model: nn.Module, config: Config, is_for_export: bool = False
) -> tuple[list[tuple[Slots, Layout]], dict[int, str]]:
    """The weights to be stored; and by the id of each other linear weight, why it is not.

    An export has no backward pass to serve, so its experts are scaled as linear layers are.
    """
    directory = names.Directory(model)
    chosen: dict[int, tuple[Slots, Layout]] = {}
    reasons: dict[int, str] = {}
    for path, module, attribute, weight in names.slots(model):
        is_stack = names.is_expert_stack(path, module, weight)
        if not (is_stack or names.is_linear_weight(module, attribute, weight)):
            continue
        if isinstance(fsdp.local(weight), StoredWeight):
            reasons[id(weight)] = "stored in FP8 already"
            continue
        if "modules_to_save" in path.split("."):
            reasons[id(weight)] = "PEFT's trainable copy, for an ordinary optimizer to update"
            continue
        choice = predict_choice(directory, weight, config)
        recipe = choice.recipe
        if choice.chosen_because:
            recipe = auto.to_store(_is_transposed(module), is_stack and not is_for_export)
        cast = recipe.casts("output")["weight"]
        if choice.reason or cast is None:
            reasons[id(weight)] = choice.reason or "the recipe keeps the weight in high precision"
            continue
        layout = Layout.of(cast, recipe, config.flavor)
        slots, _ = chosen.setdefault(id(weight), ([], layout))
        slots += [(module, attribute)] if (module, attribute) not in slots else []
    return list(chosen.values()), reasons


def _is_transposed(module: nn.Module) -> bool:
    """Whether it holds its matrices as [inputs, outputs], as some of transformers' layers do."""
    is_known = any(kind.__name__ in _TRANSPOSED for kind in type(module).__mro__)
    return is_known or bool(getattr(module, "is_transposed", False))


def _install(old: nn.Parameter, stored: StoredWeight) -> nn.Parameter:
    """Keeps the parameter's identity where it can, for optimizers that hold it already."""
    if fsdp.is_distributed(old):
        fsdp.set_local(old, stored)
        return old
    new = nn.Parameter(stored, old.requires_grad)
    new.grad = old.grad
    vars(new).update(vars(old) | vars(new))
    try:
        wrapper.swap_keeping_hooks(old, new)
    except RuntimeError:  # DDP, a view or autograd refers to it
        if old.requires_grad:
            retire(old, new)
            warnings.warn(
                "This model has been run or wrapped, so its FP8 weights are new parameters. An "
                "optimizer or DDP wrapper that exists already would not see them: make it again.",
                Fp8Warning,
                stacklevel=1,
            )
        return new
    return old


def _on_state_dict(attribute: str, module: nn.Module, *_: Any) -> None:
    """`dcp.load` writes to the shards of a state dict, which do not know that they are such."""
    weight = getattr(module, attribute, None)
    if isinstance(stored := fsdp.local(weight), StoredWeight):
        stored.store.is_shard = stored.shape != weight.shape  # type: ignore[union-attr]


def _on_load(
    attribute: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Quantise a plain weight before torch copies it, while the ranks can agree on its scales.

    Pickled models name this function, so it must stay in this module.
    """
    weight: Any = getattr(module, attribute, None)
    given, stored = state.get(prefix + attribute), fsdp.local(weight)
    if not (isinstance(stored, StoredWeight) and isinstance(given, Tensor)) or stored.views:
        return
    if given.shape == weight.shape and not isinstance(fsdp.local(given), StoredWeight):
        layout = stored.store.wanted
        [held] = quantize_each([(given, layout, stored.store.shard_dim)])
        if not fsdp.is_distributed(weight) and _has_values(stored, given):
            held = stored.held.copy(given.device)  # saved in 16 bits, they would give other scales
        shard = StoredWeight.over(Store(held, layout), given.dtype)
        if not fsdp.is_distributed(weight):  # the ranks would not all raise
            shard.store.lost_updates = stored.store.lost_updates_after(stored.held, given, held)
        state[prefix + attribute] = given = fsdp.with_local(given, shard)
    if fsdp.is_distributed(given) and isinstance(shard := fsdp.local(given), StoredWeight):
        shard.store.shard_dim = stored.store.shard_dim  # under `assign`, it becomes the parameter


def _has_values(stored: StoredWeight, given: Tensor) -> bool:
    if stored.is_meta or given.is_meta or not given.is_floating_point():
        return False
    return torch.equal(stored.held.values().to(given.device, given.dtype), given)


def dequantize_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with plain tensors for its FP8 weights, which opens without fp8_compile."""
    if not isinstance(state, Mapping):
        raise ConfigError(
            f"dequantize_state_dict() takes model.state_dict(), not {type(state).__name__}."
        )
    return {name: _plain(value) for name, value in state.items()}


def _plain(value: Any) -> Any:
    if isinstance(shard := fsdp.local(value), StoredWeight):
        return fsdp.with_local(value, shard.dequantize())
    return dequantize_state_dict(value) if isinstance(value, Mapping) else value
