"""Building a Hugging Face model with only some of its blocks, and telling which are alike."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from fp8_compile.cli.hugging_face import without_weights
from fp8_compile.errors import ConfigError

_DEPTHS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")
_TEXT, _VISION = "text", "vision"


class Block(NamedTuple):
    tower: str
    number: int


class _Picked(nn.ModuleList):
    """Blocks that keep their paths in the whole model, though some between them are missing."""

    def __getitem__(self, position: Any) -> Any:
        return list(self)[position]


def depth(config: Any) -> int:
    """The number of text blocks, or zero if the config does not say."""
    text = config.get_text_config()
    return _depth(text) if hasattr(text, "num_hidden_layers") else 0


def cut(config: Any, layers: int, further: Block | None = None) -> nn.Module:
    """The model with the first `layers` of each tower, and then the block `further`."""
    kept = _kept(config, layers)
    short = without_weights(_with_depths(config, kept))
    if further is None:
        return short
    position, number = kept[further.tower], further.number
    config = _with_depths(config, kept | {further.tower: number + 1})
    model, lengths = (
        without_weights(config),
        {name: len(each) for name, each in _lists(short).items()},
    )
    for name, blocks in _lists(model).items():
        if lengths.get(name) == position and len(blocks) > position:
            picked = _Picked(list(blocks)[:position])
            if len(blocks) > number:  # an encoder may be shallower than its decoder
                picked.add_module(str(number), blocks[number])
            model.set_submodule(name, picked)
    if layer_types := getattr(_towers(config)[further.tower], "layer_types", None):
        layer_types[position] = layer_types[number]  # models choose a block's mask by its position
    return model


def further_kinds(
    config: Any, layers: int, treatment: Callable[[str], Hashable]
) -> dict[Block, int]:
    """The first block of each kind that `cut` leaves out, and how many there are of that kind.

    Blocks are alike if they are built alike, and their weights' paths have the same `treatment`.
    """
    kept, found = _kept(config, layers), dict[Block, int]()
    listed = dict(without_weights(_with_depths(config, kept)).named_parameters())
    for name, tower in _towers(config).items():
        types = getattr(tower, "layer_types", None)
        kinds = {n: [types[n] if types else None] for n in range(kept[name], _depth(tower))}
        whole = without_weights(_with_depths(config, kept | {name: _depth(tower)}))
        for path, weight in whole.named_parameters():
            number = re.search(r"\.(\d+)\.", f".{path}")
            if path not in listed and number and int(number[1]) in kinds:
                general = f".{path}".replace(number[0], ".*.", 1)
                kinds[int(number[1])].append((general, weight.shape, treatment(path)))
        first = {tuple(kind): number for number, kind in reversed(kinds.items())}
        found |= Counter(Block(name, first[tuple(kind)]) for kind in kinds.values())
    return found


def _lists(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: x for name, x in model.named_modules() if isinstance(x, nn.ModuleList)}


def _depth(tower: Any) -> int:
    return max(n for name in _DEPTHS if isinstance(n := getattr(tower, name, None), int))


def _towers(config: Any) -> dict[str, Any]:
    """The configs of the stacks that can be cut. One whose blocks are read by number cannot."""
    if not depth(config):
        raise ConfigError("This model's config has no num_hidden_layers. Leave out --layers.")
    towers, vision = {_TEXT: config.get_text_config()}, getattr(config, "vision_config", None)
    is_numbered = max(_feature_layers(config)) >= 0 or hasattr(
        vision, "intermediate_layers_indices"
    )
    if isinstance(getattr(vision, "num_hidden_layers", None), int) and not is_numbered:
        towers[_VISION] = vision
    return towers


def _feature_layers(config: Any) -> list[int]:
    """Which of the vision tower's hidden states the model reads."""
    given = getattr(config, "vision_feature_layer", None)
    return [given] if isinstance(given, int) else list(given or [-1])


def _kept(config: Any, layers: int) -> dict[str, int]:
    # LLaVA reads the last block but one, so nothing would need the only block of a tower.
    wanted = {_TEXT: layers, _VISION: layers - 1 - min(_feature_layers(config))}
    return {name: min(wanted[name], _depth(tower)) for name, tower in _towers(config).items()}


def _with_depths(config: Any, depths: dict[str, int]) -> Any:
    config = copy.deepcopy(config)
    for name, tower in _towers(config).items():
        for field in _DEPTHS:
            if isinstance(whole := getattr(tower, field, None), int):
                setattr(tower, field, min(whole, depths[name]))
    return config
