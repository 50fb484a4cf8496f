"""How an export's config tells loaders which layers are in FP8.

Each loader, and each class that can open the checkpoint, gives the layers other prefixes, and may
add a head. So every linear layer counts as FP8, less those that are named in all their spellings.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from fp8_compile.checkpoints.exporting.servable import Weight, is_in_block

_ANY_NUMBER = r"\d+"
_OUTSIDE_BLOCKS = r"(?!(.*\.)?\d+\.).+"
# vLLM matches the config's lists against names of its own: by model type, ours and vLLM's.
_IN_VLLM = (
    (".*", r"\.gate_proj$", ".gate_up_proj"),
    (".*", r"\.(q_proj|qkv)$", ".qkv_proj"),
    (".*", r"\.mamba\.", ".mixer."),
    (".*", r"\.attention\.self\.", ".attention.output."),
    (".*roberta", r"^roberta\.", "bert."),
    (".*pali.*", r"^.*language_model\.(model\.)?", "model."),
    ("ergo", r"\.mlp\.shared_experts\.", ".feed_forward.shared_expert."),
    ("gemma4.*", r"\.experts$", ".moe.experts"),
    ("minicpm3", r".*\.q_a_proj$", ""),
    ("modernbert", r"^(model\.)?layers\.", "modernbert.encoder_layer.layers."),
    ("whisper", r"\.(fc[12])$", r".mlp.\1"),
    ("whisper", r"^(?:model\.)?(\w+\.layers\.\d+)\.", r"model.\1.layers."),
)


class Layers:
    """The names of a model's layers, of which those with the `fp8` weights are in FP8."""

    def __init__(self, model: Any, weights: Mapping[str, Weight], fp8: Collection[str]) -> None:
        self.weights, self.fp8 = weights, fp8
        self.plain = [
            key for key, weight in weights.items()
            if key not in fp8 and not isinstance(weight.module, nn.Embedding)
        ]  # fmt: skip
        self.base: str | None = getattr(model, "base_model_prefix", None)
        self.model_type = "" if self.base is None else model.config.model_type

    def targets(self, kinds: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """compressed-tensors' targets for the weights of each kind. The commonest is "Linear"."""
        usual = max(kinds, key=lambda kind: sum(not self.weights[k].is_stack for k in kinds[kind]))
        heads = [key for key in kinds[usual] if self.model_type and not is_in_block(key)]
        others = {kind: self._entries(keys) for kind, keys in kinds.items() if kind != usual}
        return {usual: ["Linear", *self._entries(heads)]} | others

    def ignore(self) -> list[str]:
        """compressed-tensors' names and patterns for the plain layers."""
        return self._entries(self.plain) + [f"re:{each}" for each in self._new_heads()]

    def not_converted(self) -> list[str]:
        """The plain layers for transformers' `fp8` loader, which takes each entry as a pattern."""
        names = self._free(self._spellings(self.plain, of_vllm=False), self.fp8)
        return names + self._patterns(self.plain) + self._new_heads()

    def ignored(self) -> list[str]:
        """The plain layers for vLLM's `fp8` loader, which wants their exact names."""
        names = self._spellings(self.plain)
        if self.model_type:
            bare = [name.removeprefix(f"{self.base}.") for name in names if name]
            rootless = [name[name.find(".") :] for name in names if "." in name]
            prefixes = "", ".", "model.", f"{self.base}."
            names += [prefix + name for prefix in prefixes for name in bare] + rootless
        taken = set(self._spellings(self.fp8))
        return [name for name in dict.fromkeys(names) if name not in taken]

    def _new_heads(self) -> list[str]:
        is_plain_outside = self.model_type and all(map(is_in_block, self.fp8))
        return [_OUTSIDE_BLOCKS] if is_plain_outside else []

    def _entries(self, keys: list[str]) -> list[str]:
        names = self._free(self._spellings(keys), set(self.fp8).difference(keys))
        return names + [f"re:{each}" for each in self._patterns(keys)]

    def _free(self, names: list[str], others: Iterable[str]) -> list[str]:
        """Those `names` that are no spelling of the `others`, and none of their parents."""
        split = (name.split(".") for name in self._spellings(others))
        taken = {".".join(parts[: stop + 1]) for parts in split for stop in range(len(parts))}
        return [name for name in names if name not in taken]

    def _patterns(self, keys: list[str]) -> list[str]:
        """A few that match these layers under any prefix, and no other layer in FP8."""
        if not self.model_type:
            return []
        others = (name.split(".") for name in self._spellings(set(self.fp8).difference(keys)))
        taken = {run for parts in others for run in _runs(parts)}
        found: list[tuple[str, ...] | None] = []
        for parts in (name.split(".") for name in self._spellings(keys) if is_in_block(name)):
            number = next(i for i, part in enumerate(parts) if part.isdigit())
            # vLLM may rename what is around a layer, or in a tower, so both get a pattern.
            endings = (_forms(parts[start:]) for start in range(max(number - 1, 0), -1, -1))
            found.append(next((x for forms in endings for x in forms if x not in taken), None))
            found.append(
                next(((x,) for x in parts[: max(number - 1, 0)] if (x,) not in taken), None)
            )
        if any(self.weights[key].is_stack for key in keys) and ("experts",) not in taken:
            found.append(("experts",))
        runs = dict.fromkeys(filter(None, found))
        return [r"(.*\.)?" + r"\.".join(map(_escaped, run)) + r"(\..*)?$" for run in runs]

    def _spellings(self, keys: Iterable[str], of_vllm: bool = True) -> list[str]:
        """Of the modules that hold these weights: in the model, the checkpoint and vLLM."""
        found = []
        for key in keys:
            for name in (key, *self.weights[key].published):
                layer = name.removesuffix(".weight")
                if self.weights[key].is_stack:  # its module, without an expert's number
                    parent = re.sub(r"(\.experts(\.\d+)?)?\.[^.]+$", "", layer)
                    found += [f"{parent}.experts", *[layer] * (".experts." not in layer)]
                else:
                    found.append(layer)
        found = list(dict.fromkeys(found))
        for kinds, old, new in _IN_VLLM if of_vllm and self.model_type else ():
            if re.fullmatch(kinds, self.model_type):
                found += [re.sub(old, new, name) for name in found if re.search(old, name)]
        return list(dict.fromkeys(found))


def _forms(parts: list[str]) -> list[tuple[str, ...]]:
    """A run of a name's parts for any layer's number, and for its own."""
    return [tuple(_ANY_NUMBER if part.isdigit() else part for part in parts), tuple(parts)]


def _runs(parts: list[str]) -> Iterator[tuple[str, ...]]:
    for stop in range(len(parts)):
        for start in range(stop + 1):
            yield from _forms(parts[start : stop + 1])


def _escaped(part: str) -> str:
    return part if part == _ANY_NUMBER else re.escape(part)
