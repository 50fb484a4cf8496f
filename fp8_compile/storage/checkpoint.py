"""An FP8 checkpoint as the tensors of one model: each weight with its scales, under its name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage import companions, folders, methods, renaming
from fp8_compile.storage.renaming import Group

ORIGIN = "_fp8_checkpoint"  # the attribute in which a model keeps `Checkpoint.origin`
_FIXED = "input", "activation", "output", ".q", ".k", ".v", ".kv", ".prob"
_FIXED_SCALES = (*(f"{name}_scale" for name in _FIXED), ".scale_input")
_COMFY_NOTES = "scaled_fp8", "comfy_quant"  # tensors that only say what the others are


def _scale_keys(key: str) -> list[str]:
    """What a weight's scales may be called."""
    beside = [
        key.removesuffix("weight") + name for name in ("scale", "qscale_weight", "scale_weight")
    ]
    own = [f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"]
    return own + beside * key.endswith(".weight")


class Checkpoint:
    def __init__(
        self, source: str | os.PathLike[str], model: nn.Module, own: Mapping[str, Tensor]
    ) -> None:
        """Only reads the config and the files' headers. `own` has the model's tensors."""
        self.described = folders.quantization_config(folders.locate(source, "*config.json"))
        self.scheme = methods.read(self.described)
        place = folders.locate(source, "*.safetensors", "*.json", *companions.PATTERNS)
        self.tensors = folders.Tensors(place)
        self.companions = None if place.is_file() else companions.Companions(place, model)
        like = self.tensors.like
        spare = like.keys() - own.keys()
        self.scales = {
            key: scale for key in like for scale in _scale_keys(key) if scale in spare
            if like[key].dim() > 1 and like[key].itemsize == 1
        }  # fmt: skip
        fixed = {key for key in spare if key.endswith(_FIXED_SCALES)}
        zero_points = {key for key in spare if key.endswith("_zero_point")}
        for key, points in self.tensors.read(sorted(zero_points)).items():
            if "weight" in key.rpartition(".")[2] and points.float().any():
                raise StateError(f"{key} is not all zeros, and only symmetric FP8 can be held")
        notes = {key for key in spare if key.rpartition(".")[2] in _COMFY_NOTES}
        keys = like.keys() - fixed - zero_points - notes - set(self.scales.values())
        for key in sorted(keys - self.scales.keys()):
            if like[key].is_floating_point() and like[key].itemsize == 1:
                raise StateError(f"{key} is FP8, and has no scale")
        self.has_fixed_scales = bool(fixed)
        self.groups = renaming.groups(model, sorted(keys), own)
        for group in self.groups:
            _require_no_gaps(group.keys)
        self.unused = sorted(keys.difference(*(group.keys for group in self.groups)))
        self.has_own_names = self.scales.keys() <= own.keys()
        self.is_flipped: dict[str, bool] = {}  # for each FP8 weight that has been read

    def read(self, group: Group, is_dry: bool = False) -> Mapping[str, Tensor | Stored]:
        """Under the model's names. If it `is_dry`, all but scales are on the meta device."""
        scales = self.tensors.read(self.scales[key] for key in group.keys if key in self.scales)
        like = self.tensors.like
        given = {key: like[key] for key in group.keys} if is_dry else self.tensors.read(group.keys)
        if not scales:
            return group.convert(given)
        if plain := [key for key in group.keys if key not in self.scales]:
            raise StateError(f"{plain[0]} is not FP8, but the model joins it with weights that are")
        held = {key: self.scheme.stored(key, given[key], scales[self.scales[key]]) for key in given}
        made = renaming.convert_stored(group.convert, held)
        for key, x in made.items():
            saved = held.get(key, x).data
            self.is_flipped[key] = saved.shape != x.data.shape == saved.mT.shape
        return {key: _with_its_rounding(x) for key, x in made.items()}

    def by_expert(self, group: Group) -> list[Callable[[], Tensor]]:
        """If the group stacks single FP8 experts, what reads each one's bytes; else nothing."""
        parts = defaultdict(list)
        for key in group.keys:
            parts[tuple(filter(str.isdigit, key.split(".")))].append(key)
        if len(parts) < 2 or group.keys[0] not in self.scales:
            return []

        def convert(tensors: Mapping[str, Tensor]) -> list[Tensor]:
            return list(
                group.convert({k: x.view(torch.uint8) for k, x in tensors.items()}).values()
            )

        first = next(iter(parts.values()))
        try:
            [whole], [one] = (
                convert({k: self.tensors.like[k] for k in x}) for x in (group.keys, first)
            )
        except ValueError:  # it does more than stack them
            return []
        if whole.shape != (len(parts), *one.shape[1:]) or len(one) != 1:
            return []
        return [lambda x=keys: convert(self.tensors.read(x))[0][0] for keys in parts.values()]  # type: ignore[misc]

    def origin(self) -> dict[str, Any]:
        """What an export needs to write the same layout. Plain data, as models are pickled."""
        key, scale = next(iter(self.scales.items()))
        return {
            "version": 1,
            "method": self.described["quant_method"],
            "scale_fmt": self.described.get("scale_fmt"),
            "scale_dtype": dtype_name(self.tensors.like[scale].dtype),
            "is_called_scale": scale == key.removesuffix("weight") + "scale",
            "has_own_names": self.has_own_names,
            "weights": list(self.is_flipped),
            "flipped": [key for key, is_flipped in self.is_flipped.items() if is_flipped],
        }


def _require_no_gaps(keys: list[str]) -> None:
    """Single experts are stacked in order, so a gap would give later ones to the wrong tokens."""
    families = defaultdict(list)
    for key in keys:
        if found := re.fullmatch(r"(.*expert\w*\.)(\d+)(\.\D*)", key):
            families[found[1], found[3]].append(int(found[2]))
    for (before, after), numbers in families.items():
        if len(numbers) > 1 and (missing := set(range(len(numbers))) - set(numbers)):
            last = f"{before}{max(numbers)}{after}"
            raise StateError(f"it has {last}, but lacks {before}{min(missing)}{after}")


def _with_its_rounding(held: Stored) -> Stored:
    """Training goes on with scales of the same kind. Other ones would round every value anew."""
    mantissas, _ = torch.frexp(reference.as_float32(held.descales))
    if held.layout.scheme.is_e8m0 or ((mantissas == 0.5) | (mantissas == 0)).all():
        return held
    return replace(held, layout=replace(held.layout, rounding="exact"))
