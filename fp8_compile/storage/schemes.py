"""The `quantization_config` of compressed-tensors, to and from our layouts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe
from fp8_compile.numerics.stored import Stored

_METHOD = "compressed-tensors"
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


def has_scheme(layout: Layout) -> bool:
    return layout.format.dtype == torch.float8_e4m3fn and layout.granularity in _SCHEMES


def recipe_of(layout: Layout) -> str:
    return _SCHEMES[layout.granularity][0]


def describe(layouts: Mapping[str, Layout], plain: list[str]) -> dict[str, Any]:
    """`layouts` and `plain` name the linear layers that are in FP8, and those that are not."""
    targets = defaultdict(list)
    for name, layout in layouts.items():
        targets[layout.granularity].append(name)
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    groups: dict[str, dict[str, Any]] = {}
    for granularity, names in targets.items():
        _, weights, inputs = _SCHEMES[granularity]
        groups[f"group_{len(groups)}"] = {
            "targets": names,
            "format": "mxfp8-quantized" if granularity == "mx" else "float-quantized",
            "weights": common | weights | {"dynamic": False},
            "input_activations": common | inputs | {"dynamic": True},
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": _METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": plain,
    }


def json_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StateError(f"its {name} is missing, or is not a JSON object")
    return value


def layouts_in(described: Any) -> list[Layout]:
    """The layouts that a checkpoint with this `quantization_config` may hold."""
    if not isinstance(described, dict) or described.get("quant_method") != _METHOD:
        raise StateError(f"it has no {_METHOD} quantization_config")
    if described.get("transform_config"):
        raise StateError("its weights are rotated by a transform_config")
    layouts = []
    for name, group in json_object(described.get("config_groups"), "config_groups").items():
        weights = json_object(json_object(group, name).get("weights") or {}, f"{name}.weights")
        is_fp8 = (weights.get("type"), weights.get("num_bits")) == ("float", 8)
        fitting = [r for r, keys, _ in _SCHEMES.values() if keys.items() <= weights.items()]
        if not (is_fp8 and weights.get("symmetric", True) and fitting):
            raise StateError(f"{name} is not FP8 with tensor, channel, 128x128 or MX scales")
        recipe = Recipe.named(fitting[0])
        assert recipe.output and recipe.output.second
        layouts.append(Layout.of(recipe.output.second, recipe, "ocp"))
    return layouts


def tensors_of(held: Stored) -> tuple[Tensor, Tensor]:
    """A layer's `weight` and `weight_scale`."""
    scale = held.descales.reshape(1) if held.layout.has_one_scale else held.descales
    return held.data.view(torch.float8_e4m3fn), scale.contiguous()


def stored_from(name: str, weight: Tensor, scale: Tensor, layouts: list[Layout]) -> Stored:
    descales = scale.reshape(1, 1) if scale.numel() == 1 else scale
    descales = descales.float() if descales.is_floating_point() else descales
    for layout in layouts if weight.dtype == torch.float8_e4m3fn and weight.dim() == 2 else ():
        grid = Blocks.of(layout).grid(*weight.shape)
        if (descales.shape, descales.dtype) == (grid, layout.descale_dtype):
            factors = reference.as_float32(descales)
            if not (factors.isfinite() & (factors >= 0)).all():
                raise StateError(f"the scales of {name} are NaN, infinite or negative")
            return Stored(weight.view(torch.uint8), descales, layout)
    raise StateError(
        f"{name} is {weight.dtype} {tuple(weight.shape)} with {tuple(scale.shape)} scales, "
        "which fits none of its config_groups"
    )
