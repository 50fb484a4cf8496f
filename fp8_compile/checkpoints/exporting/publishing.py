"""From a model's tensors to a checkpoint's: the names and arrangement that it is published in."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_compile.checkpoints.exporting.copies import shallow_copy
from fp8_compile.checkpoints.schemes import COMPRESSED_TENSORS
from fp8_compile.storage import renaming

# transformers can apply these to a weight's scales as it does to the weight.
_MOVES_OF_ROWS = {"Chunk", "Concatenate", "MergeModulelist"}


class Publisher:
    """Undoes the conversions with which transformers loaded `model`, as `save_pretrained` does.

    If it `cuts_stacks`, experts become single ones wherever transformers can stack them again.
    """

    def __init__(self, model: Any, method: str, cuts_stacks: bool) -> None:
        self._model, self._converters = model, list[tuple[Any, Any]]()
        if not renaming.is_from_transformers(model):
            return
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        usual = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
        rules = getattr(model, "_weight_conversions", None)
        if rules is None:  # only a checkpoint can tell whether it had a prefix
            rules = [x for x in usual if not isinstance(x, getattr(loading, "PrefixChange", ()))]
        if cuts_stacks and not any(map(_stacks_experts, rules)):
            rules = rules + list(filter(_stacks_experts, usual))
        if method == COMPRESSED_TENSORS:
            rules = rules + renaming.llama4_rules(model, transposes=True)
        self._model = shallow_copy(model, _weight_conversions=rules)
        converters = (x for x in reversed(rules) if isinstance(x, loading.WeightConverter))
        self._converters = [(x, x.reverse_transform()) for x in converters]

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` are whole `groups`."""
        return renaming.as_published(self._model, tensors)

    def groups(self, keys: Iterable[str]) -> list[list[str]]:
        """`keys`, with those together that the checkpoint has as one tensor."""
        found = defaultdict(list)
        for key in keys:
            found[self._match(key)[1]].append(key)
        return list(found.values())

    def shapes(self, group: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
        """The names and shapes of what `convert` would give."""
        empty = {key: torch.empty(x.shape, device="meta") for key, x in group.items()}
        return {name: tuple(x.shape) for name, x in self.convert(empty).items()}

    def carries_scales(self, key: str, published: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether transformers would bring the scales of the `published` weights to `key`."""
        rule, _ = self._match(key)
        if rule is None:
            scales = self.shapes({f"{key}_scale": torch.empty(0)})
            return list(scales) == [f"{name}_scale" for name in published]
        moves_rows = {type(each).__name__ for each in rule.operations} <= _MOVES_OF_ROWS
        return moves_rows and all(
            each.rstrip("$").endswith("weight") for each in rule.source_patterns
        )

    def _match(self, key: str) -> tuple[Any, str]:
        for rule, reverse in self._converters:
            name, pattern = reverse.rename_source_key(key)
            if pattern is not None:
                return rule, name
        return None, key


def _stacks_experts(rule: Any) -> bool:
    return any(type(each).__name__ == "MergeModulelist" for each in getattr(rule, "operations", ()))
