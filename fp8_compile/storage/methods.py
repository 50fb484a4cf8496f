"""Reading each tool's `quantization_config`, and its scale tensors as our layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe
from fp8_compile.numerics.stored import Stored
from fp8_compile.storage.folders import NO_CONFIG, json_object
from fp8_compile.storage.schemes import COMPRESSED_TENSORS, FP8, SCHEMES

# Where the config names no block, the shape of the scales tells.
_BY_BLOCK_SIZE = {(): ["tensor", "128x128"], (128, 128): ["128x128"], (1, 32): ["mx"]}
_BY_PRESET = {"FP8": "tensor", "FP8_DYNAMIC": "row", "FP8_BLOCK": "128x128", "MXFP8": "mx"}
_BY_QUARK_SCHEME: dict[Any, str] = {("per_tensor", None): "tensor", ("per_channel", 0): "row"}
_BY_MODELOPT_ALGORITHM = {
    "FP8": ["tensor"],
    "W8A16_FP8": ["tensor", "row"],
    "FP8_PER_CHANNEL_PER_TOKEN": ["row"],
    "FP8_PB_WO": ["128x128"],
    "MXFP8": ["mx"],
    "MIXED_PRECISION": list(SCHEMES),
}


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint's config says of its weights."""

    granularities: list[str]
    repeated: frozenset[str] = frozenset()  # layers whose rows may all have one tensor's scale

    def stored(self, key: str, weight: Tensor, scale: Tensor) -> Stored:
        if weight.dtype != torch.float8_e4m3fn:
            packed = ", as packed 4-bit weights such as FP4 are" * (weight.dtype == torch.uint8)
            raise StateError(f"{key} is {weight.dtype}{packed}, and only float8_e4m3fn can be held")
        # One byte is an exponent, whichever dtype it has.
        scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale.float()
        factors = reference.as_float32(scale)
        if not (factors.isfinite() & (factors >= 0)).all():
            raise StateError(f"the scales of {key} are NaN, infinite or negative")
        granularities = self.granularities
        if key.removesuffix(".weight") in self.repeated and len(factors.unique()) == 1:
            granularities, factors = ["tensor"], factors.flatten()[0]
        for layout in map(_layout, granularities if weight.dim() in (2, 3) else ()):
            grid = Blocks.of(layout).grid_of(weight.shape)
            descales = scale if layout.scheme.is_e8m0 else factors
            is_shared = layout.has_one_scale and descales.numel() == 1  # also by a whole stack
            descales = descales.reshape([]).expand(grid) if is_shared else descales
            sizes = ([n for n in shape if n != 1] for shape in (grid, descales.shape))
            if next(sizes) == next(sizes) and descales.dtype == layout.descale_dtype:
                return Stored(weight.view(torch.uint8), descales.reshape(grid), layout)
        raise StateError(
            f"{key} is {tuple(weight.shape)} with {tuple(scale.shape)} scales, which are not the "
            f"{' or '.join(granularities)} scales that its config names"
        )


def _layout(granularity: str) -> Layout:
    recipe = Recipe.named(SCHEMES[granularity][0])
    assert recipe.output and recipe.output.second
    return Layout.of(recipe.output.second, recipe, "ocp")


def read(described: Any) -> Scheme:
    """Of a `quantization_config`. It raises if the weights are not FP8 as we can hold it."""
    method = described.get("quant_method") if isinstance(described, dict) else None
    if str(method) not in _READERS:
        found = f", but one for {method!r}" if method else ""
        raise StateError(
            "it has no compressed-tensors, fp8, mxfp8, modelopt or quark "
            f"quantization_config{found}"
        )
    return _READERS[str(method)](described)


def _read_fp8(described: dict[str, Any]) -> Scheme:
    usual = (1, 32) if described["quant_method"] == "mxfp8" else ()
    block = tuple(described.get("weight_block_size") or usual)
    if block not in _BY_BLOCK_SIZE:
        raise StateError(f"its weight_block_size is {list(block)}, not [128, 128] or [1, 32]")
    return Scheme(_BY_BLOCK_SIZE[block])


def _read_modelopt(described: dict[str, Any]) -> Scheme:
    algorithm = str(described.get("quantization", described).get("quant_algo")).upper()
    if algorithm not in _BY_MODELOPT_ALGORITHM:
        raise StateError(f"its quant_algo is {algorithm}, which is not FP8")
    return Scheme(_BY_MODELOPT_ALGORITHM[algorithm])


def _read_quark(described: dict[str, Any]) -> Scheme:
    configs = {"global_quant_config": described.get("global_quant_config")}
    for kind in ("layer_quant_config", "layer_type_quant_config"):
        configs |= json_object(described.get(kind) or {}, kind)
    granularities = []
    for name, config in configs.items():
        if not (weight := json_object(config, name).get("weight")):
            continue
        dtype, scheme = (json_object(weight, f"{name}.weight").get(k) for k in ("dtype", "qscheme"))
        axis = None if scheme == "per_tensor" else weight.get("ch_axis")
        if dtype != "fp8_e4m3" or (scheme, axis) not in _BY_QUARK_SCHEME:
            raise StateError(f"its {name} is {dtype} {scheme}, not fp8_e4m3 by tensor or by row")
        granularities.append(_BY_QUARK_SCHEME[scheme, axis])
    return Scheme(granularities)


def _read_compressed_tensors(described: dict[str, Any]) -> Scheme:
    if described.get("transform_config"):
        raise StateError("its weights are rotated by a transform_config")
    granularities, repeated = [], set[str]()
    for name, group in json_object(described.get("config_groups"), "config_groups").items():
        if isinstance(group, list) and name.upper() in _BY_PRESET:  # only a preset's targets
            granularities.append(_BY_PRESET[name.upper()])
            continue
        if isinstance(group, list):
            raise StateError(f"it has the preset {name}, which is not FP8")
        if not (weights := json_object(group, name).get("weights")):  # as attention's has none
            continue
        kind = json_object(weights, f"{name}.weights").get("type"), weights.get("num_bits")
        fitting = [g for g, (_, keys, _) in SCHEMES.items() if keys.items() <= weights.items()]
        if not (kind == ("float", 8) and weights.get("symmetric", True) and fitting):
            found = f"{'FP' if kind[0] == 'float' else 'INT'}{kind[1]} by {weights.get('strategy')}"
            raise StateError(
                f"{name} is not FP8 with tensor, channel, 128x128 or MX scales, but {found}"
            )
        granularities.append(fitting[0])
        inputs = json_object(group.get("input_activations") or {}, f"{name}.input_activations")
        if inputs.get("strategy") == "tensor":
            repeated.update(group.get("targets") or ())
    return Scheme(granularities, frozenset(repeated))


_READERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    COMPRESSED_TENSORS: _read_compressed_tensors,
    FP8: _read_fp8,
    "mxfp8": _read_fp8,
    "modelopt": _read_modelopt,
    "quark": _read_quark,
    NO_CONFIG: lambda described: Scheme(["tensor"]),
}
