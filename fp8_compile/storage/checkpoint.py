"""An FP8 checkpoint as the tensors of one model: each weight with its scales, under its name."""

import os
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
from fp8_compile.storage import folders, renaming, schemes
from fp8_compile.storage.renaming import Group

ORIGIN = "_fp8_checkpoint"  # the attribute in which a model keeps `Checkpoint.origin`
_FIXED_SCALES = tuple(
    f"{name}_scale" for name in ("input", "activation", "output", ".q", ".k", ".v", ".kv", ".prob")
)


def _scale_keys(key: str) -> list[str]:
    """What a weight's scales may be called."""
    beside = [key.removesuffix("weight") + name for name in ("scale", "qscale_weight")]
    own = [f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"]
    return own + beside * key.endswith(".weight")


class Checkpoint:
    def __init__(
        self, source: str | os.PathLike[str], model: nn.Module, own: Mapping[str, Tensor]
    ) -> None:
        """Only reads the config and the files' headers. `own` has the model's tensors."""
        self.described = folders.quantization_config(folders.locate(source, "*config.json"))
        self.scheme = schemes.read(self.described)
        self.tensors = folders.Tensors(folders.locate(source, "*.safetensors", "*.json"))
        like = self.tensors.like
        spare = like.keys() - own.keys()
        self.scales = {
            key: scale for key in like for scale in _scale_keys(key) if scale in spare
            if like[key].dim() > 1 and like[key].itemsize == 1
        }  # fmt: skip
        fixed = {key for key in spare if key.endswith(_FIXED_SCALES)}
        keys = like.keys() - fixed - set(self.scales.values())
        for key in sorted(keys - self.scales.keys()):
            if like[key].is_floating_point() and like[key].itemsize == 1:
                raise StateError(f"{key} is FP8, and has no scale")
        self.has_fixed_scales = bool(fixed)
        self.groups = renaming.groups(model, sorted(keys), own)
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


def _with_its_rounding(held: Stored) -> Stored:
    """Training goes on with scales of the same kind. Other ones would round every value anew."""
    mantissas, _ = torch.frexp(reference.as_float32(held.descales))
    if held.layout.scheme.is_e8m0 or ((mantissas == 0.5) | (mantissas == 0)).all():
        return held
    return replace(held, layout=replace(held.layout, rounding="exact"))
