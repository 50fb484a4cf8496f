"""Each tool's `quantization_config` and scale tensors, to and from our layouts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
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

COMPRESSED_TENSORS, FP8 = "compressed-tensors", "fp8"
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# By the weight's granularity: its recipe, and the scales of the weight and of the input.
_SCHEMES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "tensor": ("tensorwise", {"strategy": "tensor"}, {"strategy": "tensor"}),
    "row": ("rowwise", {"strategy": "channel"}, {"strategy": "token"}),
    "128x128": (
        "blockwise",
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "mx": ("mxfp8", _MX, _MX),
}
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
    "MIXED_PRECISION": list(_SCHEMES),
}


def has_scheme(layout: Layout, method: str) -> bool:
    kinds = ["128x128"] if method == FP8 else _SCHEMES
    return layout.format.dtype == torch.float8_e4m3fn and layout.granularity in kinds


def recipe_of(layout: Layout) -> str:
    return "blockwise" if layout.granularity == "1x128" else _SCHEMES[layout.granularity][0]


def describe_fp8(plain: list[str], scale_fmt: str | None) -> dict[str, Any]:
    """`plain` names the layers that are not in FP8."""
    described = {"quant_method": FP8, "fmt": "e4m3", "activation_scheme": "dynamic"}
    blocks = {"weight_block_size": [128, 128], "modules_to_not_convert": plain}
    return described | blocks | ({"scale_fmt": scale_fmt} if scale_fmt else {})


def describe(layouts: Mapping[str, Layout], plain: list[str], repeats: bool) -> dict[str, Any]:
    """For compressed-tensors. `layouts` and `plain` name the linears that are FP8, and the others.

    If it `repeats`, a tensor's one scale is written for each of its rows.
    """
    targets = defaultdict(list)
    for name, layout in layouts.items():
        targets[layout.granularity].append(name)
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    groups: dict[str, dict[str, Any]] = {}
    for granularity, names in targets.items():
        _, weights, inputs = _SCHEMES[granularity]
        weights = _SCHEMES["row"][1] if repeats and granularity == "tensor" else weights
        groups[f"group_{len(groups)}"] = {
            "targets": names,
            "format": "mxfp8-quantized" if granularity == "mx" else "float-quantized",
            "weights": common | weights | {"dynamic": False},
            "input_activations": common | inputs | {"dynamic": True},
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": plain,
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
    recipe = Recipe.named(_SCHEMES[granularity][0])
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
        fitting = [g for g, (_, keys, _) in _SCHEMES.items() if keys.items() <= weights.items()]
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
