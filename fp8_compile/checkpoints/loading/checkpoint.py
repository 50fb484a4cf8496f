"""An FP8 checkpoint as the tensors of one model: each weight with its scales, under its name."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints import companions, folders, schemes
from fp8_compile.checkpoints.loading import methods
from fp8_compile.checkpoints.loading.packed import Packed
from fp8_compile.checkpoints.loading.scaled import FP8_FORMATS, Scaled
from fp8_compile.checkpoints.rearranging import convert_stored
from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage import renaming
from fp8_compile.storage.renaming import Group

_FIXED = "input", "input_global", "activation", "output", ".q", ".k", ".v", ".kv", ".prob"
_FIXED_SCALES = (
    *(f"{name}_scale" for name in _FIXED),
    ".scale_input", ".qscale_act", ".input_scale_inv", ".input_scale_ub",
)  # fmt: skip
_INVERSE = "_global_scale"  # compressed-tensors divides by its own, and ModelOpt multiplies
_COMFY_NOTES = "scaled_fp8", "comfy_quant"  # tensors that only say what the others are
# Tensors that give a format away, whatever the config says.
_FOREIGN = {
    ".qweight": "AWQ's or GPTQ's integers",
    ".absmax": "bitsandbytes' NF4 or FP4",
    ".SCB": "bitsandbytes' INT8",
    ".weight_packed": "packed INT4 or FP4",
    "proj_blocks": "packed FP4 (MXFP4)",
    ".input_rotation": "rotated",
    ".pre_quant_scale": "smoothed by AWQ",
}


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
        place = folders.locate(source, "*config.json")  # to refuse it before any large download
        self.config = folders.read_config(place)
        self.described = folders.quantization_config(place, self.config)
        scheme = methods.read(self.described)
        place = folders.locate(source, "*.safetensors", "*.json", *companions.PATTERNS)
        self.tensors = folders.Tensors(place)
        self.scheme = scheme.with_metadata(self.tensors.metadata)
        saved_from = self.config.get("architectures")
        self.architectures: list[str] = saved_from if isinstance(saved_from, list) else []
        self.companions = None if place.is_file() else companions.Companions(place, model)
        like, endings = self.tensors.like, set(map(_ending, own))
        spare = {key for key in like if _ending(key) not in endings}  # under any prefix
        for ending, name in _FOREIGN.items():
            if found := min((key for key in spare if key.endswith(ending)), default=None):
                raise StateError(f"it has {found}, so its weights are {name}")
        self.scales = {
            key: scale for key in like for scale in _scale_keys(key) if scale in spare
            if like[key].dim() > 1 and like[key].itemsize == 1
        }  # fmt: skip
        self.outer_scales = {
            key: outer for key, scale in self.scales.items() if self.scheme.has_nvfp4
            for outer in (f"{scale}_2", key + _INVERSE) if outer in spare
        }  # fmt: skip
        fixed = {key for key in spare if key.endswith(_FIXED_SCALES)}
        zero_points = {key for key in spare if key.endswith("_zero_point")}
        for key, points in self.tensors.read(sorted(zero_points)).items():
            if "weight" in key.rpartition(".")[2] and points.float().any():
                raise StateError(f"{key} is not all zeros, and only symmetric FP8 can be held")
        notes = {key for key in spare if key.rpartition(".")[2] in _COMFY_NOTES}
        keys = like.keys() - fixed - zero_points - notes - set(self.scales.values())
        keys -= set(self.outer_scales.values())
        unscaled = sorted(k for k in keys - self.scales.keys() if like[k].dtype in FP8_FORMATS)
        is_only_cast = place.is_file() and not (self.scales or notes or fixed)
        if unscaled and not is_only_cast:
            raise StateError(f"{unscaled[0]} is FP8, and has no scale")
        self.fp8 = self.scales.keys() | {key for key in unscaled if like[key].dim() == 2}
        if not self.fp8:
            raise StateError("it has no FP8 weights")
        self.has_fixed_scales = bool(fixed)
        self.groups = renaming.groups(model, sorted(keys), own, stacks_any_experts=True)
        self.unused = sorted(keys.difference(*(group.keys for group in self.groups)))
        spare_by_layer = {_layer(key): key for key in self.unused}
        for group in self.groups:
            _require_no_gaps(group.keys)
            self._require_sound_parts(group.keys, spare_by_layer)
        self.is_flipped: dict[str, bool] = {}  # for each FP8 weight that has been read
        # The recipe for each weight that has been read as plain values, as no layout holds it.
        self.dequantized: dict[str, str] = {}

    def _require_sound_parts(self, keys: list[str], spare_by_layer: Mapping[str, str]) -> None:
        """Once tensors are joined, as experts are, nothing shows what was wrong with one."""
        like = self.tensors.like
        if len(keys) < 2 or not any(like[k].is_floating_point() or k in self.scales for k in keys):
            return
        for key in keys:
            if spare := spare_by_layer.get(_layer(key)):
                raise StateError(f"the model has no place for {spare}, beside {key}")
            if not (like[key].is_floating_point() or key in self.scales):
                raise StateError(f"{key} is {like[key].dtype}, and has no scale")

    def read(self, group: Group, is_dry: bool = False) -> Mapping[str, Tensor | Stored]:
        """Under the model's names. If it `is_dry`, all but scales are on the meta device."""
        given = self._given(group.keys, is_dry and not self._may_rearrange(group))
        scaled = {key: x for key, x in given.items() if not isinstance(x, Tensor)}
        if made := len(scaled) == len(given) and self._stored(group, scaled):
            return made
        plain = _converted(group, given)
        if scaled:
            has_blocks = any(x.blocks.height and x.blocks.width for x in scaled.values())
            self.dequantized |= dict.fromkeys(plain, "blockwise" if has_blocks else "rowwise")
        return plain

    def _may_rearrange(self, group: Group) -> bool:
        """Whether only its bytes can show what becomes of a weight, as of a transposed square."""
        key, *others = group.keys
        if others or key not in self.fp8:
            return False
        like = self.tensors.like[key]
        return any(
            x is not like and x.shape == like.shape for x in group.convert({key: like}).values()
        )

    def _given(self, keys: list[str], is_dry: bool = False) -> dict[str, Tensor | Scaled | Packed]:
        levels = self.scales, self.outer_scales
        scales = self.tensors.read(level[key] for level in levels for key in keys if key in level)
        given = {key: self.tensors.like[key] for key in keys} if is_dry else self.tensors.read(keys)
        one = torch.ones([], dtype=torch.float32, device="cpu")

        def with_scales(key: str, x: Tensor) -> Scaled | Packed:
            scale = scales[self.scales[key]] if key in self.scales else one
            if not (name := self.outer_scales.get(key)):
                return self.scheme.scaled(key, x, scale)
            outer = scales[name].float()
            return Packed.of(key, x, scale, 1 / outer if name.endswith(_INVERSE) else outer)

        return {key: with_scales(key, x) if key in self.fp8 else x for key, x in given.items()}

    def _stored(
        self, group: Group, scaled: Mapping[str, Scaled | Packed]
    ) -> dict[str, Stored] | None:
        """None if our layouts cannot hold what the group makes of these."""
        held = {key: stored for key, x in scaled.items() if (stored := x.stored())}
        if len(held) < len(scaled):
            return None
        try:
            made = convert_stored(group.convert, held)
        except StateError:  # if the parts do not fit together, their values will not either
            return None
        if group.is_transposed:
            if not all(x.layout.is_symmetric for x in made.values()):
                return None
            made = {key: Stored(x.data.mT, x.descales.mT, x.layout) for key, x in made.items()}
        for key, x in made.items():
            saved = held.get(key, x).data
            self.is_flipped[key] = saved.shape != x.data.shape == saved.mT.shape
        return {key: _with_its_rounding(x) for key, x in made.items()}

    def by_expert(self, group: Group) -> list[Callable[[], Tensor]]:
        """If the group stacks single FP8 experts, what reads each one; else nothing.

        That gives its bytes, or its values if `read` gives those.
        """
        parts = defaultdict(list)
        for key in group.keys:
            parts[tuple(filter(str.isdigit, key.split(".")))].append(key)
        if len(parts) < 2 or self.fp8.isdisjoint(group.keys):
            return []
        like, first = self.tensors.like, next(iter(parts.values()))
        try:
            [(target, whole)], [(_, one)] = (
                group.convert({k: like[k].float() for k in x}).items() for x in (group.keys, first)
            )
        except ValueError:  # it does more than stack them
            return []
        if whole.shape != (len(parts), *one.shape[1:]) or len(one) != 1:
            return []

        def read(keys: list[str]) -> Tensor:
            if target in self.dequantized:
                return _converted(group, self._given(keys))[target][0]
            data = {key: x.view(torch.uint8) for key, x in self.tensors.read(keys).items()}
            return _converted(group, data)[target][0]

        return [functools.partial(read, keys) for keys in parts.values()]

    def origin(self) -> dict[str, Any]:
        """What an export needs to write the same layout. Plain data, as models are pickled."""
        if not self.scales:
            return {}
        key, scale = min(self.scales.items(), key=lambda pair: pair[0] in self.outer_scales)
        return {
            "version": 1,
            "method": self.described["quant_method"],
            "scale_fmt": self.described.get("scale_fmt"),
            "scale_dtype": dtype_name(self.tensors.like[scale].dtype),
            "is_called_scale": scale == key.removesuffix("weight") + "scale",
            "is_export": folders.VERSION_KEY in self.config,
            "weights": list(self.is_flipped),
            "flipped": [key for key, is_flipped in self.is_flipped.items() if is_flipped],
            "global_scales": self._global_scales(),
        }

    def _global_scales(self) -> dict[str, float]:
        """Those of NVFP4 layers that a stored weight does not show, as compressed-tensors has them.

        They are the inputs', and the weights' where inverting twice could change the last bit.
        """
        wanted = {name: name for name in self.outer_scales.values() if name.endswith(_INVERSE)}
        for key in self.outer_scales:
            if key.endswith("weight") and not key.startswith(self.scheme.weight_only):
                inputs = key.removesuffix("weight") + "input"
                wanted |= dict.fromkeys((inputs + _INVERSE, f"{inputs}_scale"), inputs + _INVERSE)
        given = self.tensors.read(wanted.keys() & self.tensors.like.keys())
        found = {
            wanted[name]: float(x if name.endswith(_INVERSE) else schemes.global_scale(x.float()))
            for name, x in given.items()
            if x.numel() == 1
        }
        return {name: scale for name, scale in sorted(found.items()) if 0 < scale < math.inf}


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _ending(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])


def _converted(group: Group, given: Mapping[str, Tensor | Scaled | Packed]) -> dict[str, Tensor]:
    made = group.convert({k: x if isinstance(x, Tensor) else x.values() for k, x in given.items()})
    return {key: x.mT if group.is_transposed else x for key, x in made.items()}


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
    if not held.descales.is_floating_point() or ((mantissas == 0.5) | (mantissas == 0)).all():
        return held
    return replace(held, layout=replace(held.layout, rounding="exact"))
