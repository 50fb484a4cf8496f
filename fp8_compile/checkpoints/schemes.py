"""Our layouts as the schemes of a `quantization_config`. `methods.py` reads those."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_compile.numerics.layouts import Layout

COMPRESSED_TENSORS, FP8 = "compressed-tensors", "fp8"
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = Layout.parse("e2m1 1x16 e4m3 N 1x1")  # as it is published
WEIGHT_ONLY = "weight only"  # in place of its granularity, where the input has no fixed scale
_FP4 = {
    "num_bits": 4, "strategy": "tensor_group", "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}  # fmt: skip
_FORMATS = {"mx": "mxfp8-quantized"} | dict.fromkeys(("1x16", WEIGHT_ONLY), "nvfp4-pack-quantized")
# By the weight's granularity: its recipe, and the scales of the weight and of the input.
SCHEMES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "tensor": ("tensorwise", {"strategy": "tensor"}, {"strategy": "tensor"}),
    "row": ("rowwise", {"strategy": "channel"}, {"strategy": "token"}),
    "128x128": (
        "blockwise",
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "mx": ("mxfp8", _MX, _MX),
    "1x16": ("nvfp4", _FP4, _FP4 | {"dynamic": "local", "observer": "static_minmax"}),
    WEIGHT_ONLY: ("nvfp4", _FP4, None),
}


def has_scheme(layout: Layout, method: str) -> bool:
    kinds = ["128x128"] if method == FP8 else SCHEMES
    return layout.format.name in ("e4m3fn", "e2m1") and layout.granularity in kinds


def recipe_of(layout: Layout) -> str:
    if layout.format == NVFP4.format:
        return "nvfp4"
    return "blockwise" if layout.granularity == "1x128" else SCHEMES[layout.granularity][0]


def global_scale(outer: Tensor, loaded: float | None = None) -> Tensor:
    """compressed-tensors' inverse of one `outer` descale: as it was `loaded`, if that is one.

    Otherwise one that inverts to `outer` again, or where float32 has none, to the next number.
    """
    outer = outer.reshape(1)
    nearest = torch.where(outer == 0, 1.0, 1 / outer)  # zeros are zeros under any
    beside = [torch.nextafter(nearest, each) for each in (0 * nearest, 2 * nearest)]
    for scale in (nearest if loaded is None else outer.new_tensor([loaded]), nearest, *beside):
        if 1 / scale == outer:
            return scale
    return nearest


def describe_fp8(
    not_converted: list[str], ignored: list[str], scale_fmt: str | None
) -> dict[str, Any]:
    """The plain layers are `not_converted` for transformers, and `ignored` for vLLM."""
    described = {"quant_method": FP8, "fmt": "e4m3", "activation_scheme": "dynamic"}
    plain = {"modules_to_not_convert": not_converted, "ignored_layers": ignored}
    scales = {"weight_block_size": [128, 128]} | ({"scale_fmt": scale_fmt} if scale_fmt else {})
    return described | scales | plain


def describe(targets: Mapping[str, list[str]], ignore: list[str], repeats: bool) -> dict[str, Any]:
    """For compressed-tensors, with the `targets` of each granularity.

    If it `repeats`, a tensor's one scale is written for each of its rows.
    """
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    groups: dict[str, dict[str, Any]] = {}
    for granularity, names in targets.items():
        _, weights, inputs = SCHEMES[granularity]
        weights = SCHEMES["row"][1] if repeats and granularity == "tensor" else weights
        groups[f"group_{len(groups)}"] = {
            "targets": names,
            "format": _FORMATS.get(granularity, "float-quantized"),
            "weights": common | weights | {"dynamic": False},
            "input_activations": inputs and common | {"dynamic": True} | inputs,
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
    }
