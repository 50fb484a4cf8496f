"""What each tool's `quantization_config` says of a checkpoint's weights."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fp8_compile.checkpoints.folders import NO_CONFIG, json_object
from fp8_compile.checkpoints.loading.scaled import COLUMN, MX, ROW, TENSOR, TILE, Scaled
from fp8_compile.checkpoints.schemes import COMPRESSED_TENSORS, FP8
from fp8_compile.errors import StateError
from fp8_compile.numerics import reference
from fp8_compile.numerics.blocks import Blocks

_BY_PRESET = {"FP8": TENSOR, "FP8_DYNAMIC": ROW, "FP8_BLOCK": TILE, "MXFP8": MX, "MXFP8A16": MX}
_BY_MODELOPT_ALGORITHM = {
    "FP8": [TENSOR],
    "W8A16_FP8": [TENSOR, ROW],
    "FP8_PER_CHANNEL_PER_TOKEN": [ROW],
    "FP8_PB_WO": [TILE],
    "MXFP8": [MX],
    "MIXED_PRECISION": [TENSOR, ROW, TILE, MX],
    "NVFP4": [TENSOR],  # for any FP8 weights beside those
    "W4A16_NVFP4": [TENSOR],
}
_NVFP4_PRESETS = "NVFP4", "NVFP4A16"


@dataclass(frozen=True)
class Scheme:
    """The `blocks` that may share a scale. For each weight, the shape of its scales tells which."""

    blocks: list[Blocks]
    repeats: bool = False  # whether all the rows of a weight may have one tensor's scale
    has_stacks_by_column: bool = False  # whichever shape their scales have
    by_weight: Mapping[str, Blocks] = field(default_factory=dict)  # where the files say so
    swizzled: frozenset[str] = frozenset()  # weights whose scales are in cuBLAS's tiles
    has_nvfp4: bool = False  # other tools have tensors of the same names, in other arrangements
    weight_only: tuple[str, ...] = ()  # the prefixes of layers whose input scales are left over

    def scaled(self, key: str, weight: Tensor, scale: Tensor) -> Scaled:
        named = [self.by_weight[key]] if key in self.by_weight else self.blocks
        if key in self.swizzled:
            scale = _unswizzled(key, scale, named[0].grid_of(weight.shape))
        if weight.dim() == 3 and self.has_stacks_by_column:
            named, scale = [COLUMN], scale.flatten()
            scale = scale.unflatten(0, (len(weight), -1)) if not len(scale) % len(weight) else scale
        elif weight.dim() == 3 and ROW in named:  # some stacks have a column for each channel
            named = [*named, COLUMN]
        found = Scaled.of(key, weight, scale, named)
        if self.repeats and found.blocks == ROW and len(found.descales.unique()) == 1:
            return Scaled(weight, found.descales[..., :1, :1], TENSOR)
        return found

    def with_metadata(self, metadata: Mapping[str, str]) -> "Scheme":
        """With what torchao writes of each weight into the headers of the files."""
        by_weight, swizzled = {}, set()
        for key in json.loads(metadata.get("tensor_names", "[]")):
            entry = json_object(json.loads(metadata[key]), f"header for {key}")
            kind, fields = entry.get("_type"), entry.get("_data", {})
            if kind == "Float8Tensor":
                by_weight[key] = _blocks(fields["block_size"][-2:], f"block_size for {key}")
            elif kind == "MXTensor" and "float8" in str(fields["elem_dtype"]):
                by_weight[key] = _blocks([1, fields["block_size"]], f"block_size for {key}")
                swizzled |= {key} if fields.get("is_swizzled_scales") else set()
            elif kind != "Tensor":
                kind = "MXFP4 or MXFP6" if kind == "MXTensor" else kind
                raise StateError(f"{key} is torchao's {kind}, not FP8")
        return replace(self, by_weight=by_weight, swizzled=frozenset(swizzled))


def _unswizzled(key: str, scale: Tensor, grid: tuple[int, ...]) -> Tensor:
    rows, columns = -(-grid[-2] // 128) * 128, -(-grid[-1] // 4) * 4
    if len(grid) != 2 or scale.numel() != rows * columns:
        raise StateError(f"the swizzled scales of {key} are not those of one matrix of its shape")
    return reference.unswizzle(scale.view(torch.uint8).view(rows, columns))[: grid[0], : grid[1]]


def read(described: Any) -> Scheme:
    """Of a `quantization_config`. It raises with any format other than FP8 and NVFP4."""
    method = described.get("quant_method") if isinstance(described, dict) else None
    if not method:
        raise StateError(
            "it has no compressed-tensors, fp8 or other quantization_config. If its weights are "
            "plain, load them as usual and call quantize_parameters()"
        )
    name = str(method).lower().replace("compressed_tensors", COMPRESSED_TENSORS)
    reader = _READERS.get("modelopt" if name.startswith("modelopt") else name)
    if not reader:
        raise StateError(f"its quant_method is {method!r}, which is not one with FP8 weights")
    return reader(described)


def _blocks(sides: Any, name: str) -> Blocks:
    is_pair = isinstance(sides, list) and len(sides) == 2
    if not (is_pair and all(type(n) in (int, float) and n >= 1 and n % 1 == 0 for n in sides)):
        raise StateError(f"its {name} is {sides!r}, not two positive whole numbers")
    return Blocks(int(sides[0]), int(sides[1]))


def _groups_of(size: Any, name: str) -> Blocks:
    """Tools spell a whole row as -1, and a whole tensor as 0 or as nothing."""
    if isinstance(size, list):
        return _blocks(size, name)
    return ROW if size == -1 else _blocks([1, size], name) if size else TENSOR


def _read_fp8(described: dict[str, Any]) -> Scheme:
    if sides := described.get("weight_block_size"):
        embeddings = [TENSOR] if described.get("modules_to_convert") else []
        return Scheme([_blocks(sides, "weight_block_size"), *embeddings])
    is_mx = described["quant_method"].lower() == "mxfp8"
    return Scheme([MX] if is_mx else [TENSOR, TILE, ROW])


def _read_modelopt(described: dict[str, Any]) -> Scheme:
    settings = json_object(described.get("quantization", described), "quantization")
    layers = json_object(settings.get("quantized_layers") or {}, "quantized_layers")
    algorithms = {}
    for name, each in [("", settings), *layers.items()]:
        algorithm = str(json_object(each, name).get("quant_algo")).upper()
        if algorithm not in _BY_MODELOPT_ALGORITHM:
            place = f" for {name}" if name else ""
            raise StateError(f"its quant_algo{place} is {algorithm}, which is not FP8 or NVFP4")
        algorithms[name and f"{name}."] = algorithm
    groups = json_object(described.get("config_groups") or {}, "config_groups")
    has_inputs = any(json_object(x, name).get("input_activations") for name, x in groups.items())
    weight_only = [name for name, algorithm in algorithms.items() if "A16" in algorithm]
    return Scheme(
        _BY_MODELOPT_ALGORITHM[algorithms[""]],
        has_nvfp4=any("NVFP4" in algorithm for algorithm in algorithms.values()),
        weight_only=("",) if groups and not has_inputs else tuple(weight_only),
    )


def _read_quark(described: dict[str, Any]) -> Scheme:
    configs = {"global_quant_config": described.get("global_quant_config") or {}}
    for kind in ("layer_quant_config", "layer_type_quant_config"):
        configs |= json_object(described.get(kind) or {}, kind)
    blocks = []
    for name, config in configs.items():
        given = json_object(config, name).get("weight") or []
        stages = [json_object(x, name) for x in (given if isinstance(given, list) else [given])]
        if not stages:
            continue
        weight, *later = stages
        scheme = weight.get("qscheme")
        if later or not str(weight.get("dtype")).startswith("fp8"):
            found = " and then ".join(f"{x.get('dtype')} {x.get('qscheme')}" for x in stages)
            raise StateError(f"its {name} is {found}, not FP8")
        is_by_column = weight.get("ch_axis") in (1, -1)
        if scheme == "per_block":
            blocks.append(_blocks(weight.get("block_size"), f"{name}'s block_size"))
        elif scheme == "per_group" and weight.get("ch_axis") in (None, 1, -1):
            blocks.append(_blocks([1, weight.get("group_size")], f"{name}'s group_size"))
        elif scheme in ("per_tensor", "per_channel"):
            blocks.append(TENSOR if scheme == "per_tensor" else COLUMN if is_by_column else ROW)
        else:
            raise StateError(f"its {name} has {scheme} scales along axis {weight.get('ch_axis')}")
    return Scheme(blocks)


def _read_auto_round(described: dict[str, Any]) -> Scheme:
    kind, bits = str(described.get("data_type", "int")), described.get("bits")
    if "fp" not in kind or bits != 8:
        raise StateError(f"its weights are AutoRound's {bits}-bit {kind}, not FP8")
    if described.get("rotation_config") or described.get("hadamard_config"):
        raise StateError("its weights are rotated by AutoRound")
    return Scheme([_groups_of(described.get("group_size"), "group_size")])


def _read_quanto(described: dict[str, Any]) -> Scheme:
    kind = str(described.get("weights") or described.get("weights_dtype"))  # diffusers' name
    if "float8" not in kind:
        raise StateError(f"its weights are Quanto's {kind}, not FP8")
    return Scheme([ROW, TENSOR])


def _read_compressed_tensors(described: dict[str, Any]) -> Scheme:
    if described.get("transform_config"):
        raise StateError("its weights are rotated by a transform_config")
    sparsity = json_object(described.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise StateError(f"its weights are packed as {sparsity['format']}")
    blocks, repeats, has_nvfp4 = [], False, False
    for name, group in json_object(described.get("config_groups"), "config_groups").items():
        if isinstance(group, list) and name.upper() in _BY_PRESET:  # only a preset's targets
            blocks.append(_BY_PRESET[name.upper()])
            continue
        if _is_nvfp4(name, group):
            has_nvfp4 = True
            continue
        if isinstance(group, list):
            raise StateError(f"it has the preset {name}, which is not FP8 or NVFP4")
        if not (weights := json_object(group, name).get("weights")):  # as attention's has none
            continue
        blocks.append(_compressed_blocks(json_object(weights, f"{name}.weights"), name))
        inputs = json_object(group.get("input_activations") or {}, f"{name}.input_activations")
        repeats |= inputs.get("strategy") == "tensor"
    return Scheme(blocks, repeats, has_nvfp4=has_nvfp4)


def _is_nvfp4(name: str, group: Any) -> bool:
    if isinstance(group, list):
        return name.upper() in _NVFP4_PRESETS
    weights = json_object(json_object(group, name).get("weights") or {}, f"{name}.weights")
    found = [
        str(weights.get(key)).lower() for key in ("num_bits", "type", "strategy", "group_size")
    ]
    return found == ["4", "float", "tensor_group", "16"]


def _compressed_blocks(weights: dict[str, Any], name: str) -> Blocks:
    is_float, bits = str(weights.get("type")).lower() == "float", weights.get("num_bits", 8)
    strategy = str(weights.get("strategy") or "").lower()
    if not (is_float and bits == 8):
        kind = "INT" if not is_float else "MXFP" if weights.get("group_size") == 32 else "FP"
        raise StateError(f"{name} is not FP8, but {kind}{bits}")
    if strategy in ("", "group"):
        return _groups_of(weights.get("group_size"), f"{name}'s group_size")
    if strategy == "block":
        sides = weights.get("block_structure")
        sides = list(map(int, sides.split("x"))) if isinstance(sides, str) else sides
        return _blocks(sides, f"{name}'s block_structure")
    if strategy not in ("tensor", "channel"):
        raise StateError(f"{name} has scales by {strategy}, not by tensor, channel, group or block")
    return TENSOR if strategy == "tensor" else ROW


_READERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    COMPRESSED_TENSORS: _read_compressed_tensors,
    FP8: _read_fp8,
    "mxfp8": _read_fp8,
    "deepseek_v4_fp8": _read_fp8,
    "ptpc_fp8": _read_fp8,
    "fbgemm_fp8": lambda described: Scheme([ROW], has_stacks_by_column=True),
    "modelopt": _read_modelopt,
    "quark": _read_quark,
    "auto-round": _read_auto_round,
    "inc": _read_auto_round,
    "quanto": _read_quanto,
    "torchao": lambda described: Scheme([TENSOR, ROW]),
    # No MX: ComfyUI swizzles those scales, and their shape does not show it.
    NO_CONFIG: lambda described: Scheme([TENSOR, ROW]),
}
