"""Between the names in a checkpoint and in a model, where transformers renames or joins tensors."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8_compile.errors import StateError

Convert = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Group(NamedTuple):
    """Tensors of a checkpoint that `convert` turns into one or a few of the model's."""

    keys: list[str]
    convert: Convert
    is_transposed: bool = False  # the model holds the transposes of what `convert` gives


def is_from_transformers(model: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(model, loaded.PreTrainedModel)


def groups(
    model: Any, keys: Collection[str], own: Mapping[str, Tensor], stacks_any_experts: bool = False
) -> list[Group]:
    """How `keys` become the model's tensors `own`, less those of layers that it lacks.

    If it `stacks_any_experts`, that goes for Llama 4's too, which only quantisers save singly.
    """
    if not is_from_transformers(model):
        return [Group([key], dict) for key in keys]
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in rules if isinstance(x, loading.WeightConverter)]
    transposing = llama4_rules(model, transposes=False) if stacks_any_experts else []
    converters += transposing
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    def layer_of(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.").rpartition(".")[0]

    layers = set(map(layer_of, own))
    found: dict[str, dict[str, Any]] = {}
    place = model.base_model_prefix, dict(own)
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, *place)
        if target not in own and key in own:
            target, pattern = key, None
        has_layer = layer_of(target) in layers  # then its lack is a mismatch
        if target in own or (has_layer and not any(re.search(each, target) for each in unused)):
            found.setdefault(target, {})[key] = pattern

    def convert(target: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        (first, pattern), *others = found[target].items()
        if pattern is None and not others:
            return {target: tensors[first]}
        if None in found[target].values():
            raise StateError(f"it has {target} twice, as {first} and as {others[-1][0]}")
        converter: Any = copy.deepcopy(by_pattern[pattern])
        for key, pattern in found[target].items():
            if key in tensors:
                converter.add_tensor(target, key, pattern, tensors[key])
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise StateError(f"its parts of {target} do not fit together ({error})") from error
        return {key: x[0] if isinstance(x, list) else x for key, x in made.items()}

    flipped = {pattern for x in transposing for pattern in x.source_patterns}
    return [
        Group(list(parts), functools.partial(convert, target), set(parts.values()) <= flipped)
        for target, parts in found.items()
    ]


def llama4_rules(model: Any, transposes: bool) -> list[Any]:
    """From the single experts that quantisers save to Llama 4's stacks, or to their transposes."""
    from transformers import core_model_loading as loading

    if not any(type(each).__name__.endswith("Llama4TextExperts") for each in model.modules()):
        return []
    stack, join = loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)
    flip = [loading.Transpose(1, 2)] * transposes
    gate, up, down = (f"feed_forward.experts.*.{x}_proj.weight" for x in ("gate", "up", "down"))
    return [
        loading.WeightConverter(
            [gate, up], "feed_forward.experts.gate_up_proj", [stack, join, *flip]
        ),
        loading.WeightConverter([down], "feed_forward.experts.down_proj", [stack, *flip]),
    ]


def as_published(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, as this architecture's first checkpoints had them."""
    if not is_from_transformers(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def remember_names(model: Any, keys: Collection[str]) -> None:
    """Have the model saved under the names that `keys` have, as `from_pretrained` does."""
    if not is_from_transformers(model):
        return
    from transformers import conversion_mapping

    rules = conversion_mapping.get_model_conversion_mapping(model)
    used = set()
    for key in keys:
        for rule in sorted(rules, key=lambda rule: hasattr(rule, "operations")):  # renamings first
            key, pattern = rule.rename_source_key(key)
            used |= set() if pattern is None else {id(rule)}
    model._weight_conversions = [rule for rule in rules if id(rule) in used]
