"""NVFP4 checkpoints as their publishers write and read them, without fp8_compile."""

import json
import re

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.published import quantized

_JOINED = "(q|k|v)_proj", "(gate|up)_proj"


def tensors(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def _amax(weights, key, fuses=True):
    """Of a weight, and of those that vLLM joins with it."""

    def family(name):
        return re.sub(_JOINED[0], "qkv", re.sub(_JOINED[1], "gate_up", name)) if fuses else name

    return max(x.abs().max() for name, x in weights.items() if family(name) == family(key)).float()


def write_compressed_tensors(model, folder, presets):
    """By its own code, with the scales that llm-compressor would give it."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = quantization.QuantizationConfig(config_groups=presets, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    weights = {name: x.weight.detach() for name, x in layers.items()}
    for name, layer in layers.items():
        how, outer = layer.quantization_scheme.weights, None
        if how.num_bits == 4:
            amax = _amax(weights, name)
            layer.weight_global_scale.data = outer = generate_gparam(-amax, amax)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = 100 / amax.reshape(1)
        blocks = weights[name].unflatten(1, (-1, how.group_size or layer.in_features))
        layer.weight_scale.data, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), how, outer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def write_modelopt(model, folder, algorithm, fuses=True):
    """As ModelOpt's `export_hf_checkpoint`. Under MIXED_PRECISION attention is in FP8."""
    model.save_pretrained(folder)
    weights, layers = {key: x.clone() for key, x in tensors(folder).items()}, {}
    state = dict(weights)
    for key, x in weights.items():
        if not key.endswith("_proj.weight"):
            continue
        layer = key.removesuffix(".weight")
        state[f"{layer}.input_scale"] = _amax(weights, key) / 7
        if algorithm == "MIXED_PRECISION" and "self_attn" in key:
            state[key], scale, _ = quantized(x, (None, None))
            state[f"{key}_scale"], layers[layer] = scale.squeeze(), {"quant_algo": "FP8"}
            continue
        outer, blocks = _amax(weights, key, fuses) / (6 * 448), x.unflatten(1, (-1, 16))
        inner = (blocks.abs().amax(2) / (6 * outer)).to(torch.float8_e4m3fn)
        scaled = (blocks / (inner.float() * outer)[..., None]).flatten(1).clamp(-6, 6).numpy()
        codes = torch.from_numpy(scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
        state[key] = codes[:, 1::2] << 4 | codes[:, 0::2]
        state[f"{key}_scale"], state[f"{key}_scale_2"] = inner, outer
        layers[layer] = {"quant_algo": "NVFP4", "group_size": 16}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_algo": algorithm, "group_size": 16, "exclude_modules": ["lm_head"]}
    settings |= {"quantized_layers": layers} if algorithm == "MIXED_PRECISION" else {}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))


def e2m1_values(pairs, inner):
    """Under their block scales."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).numpy()
    values = torch.from_numpy(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64))
    return values * inner.double().repeat_interleave(16, -1)


def decoded(folder):
    """The float32 values of a checkpoint of either tool."""
    state, found = tensors(folder), {}
    for name, x in state.items():
        key = name.removesuffix("_packed")
        if x.dtype == torch.uint8:
            outer = state[f"{key}_scale_2"] if key == name else 1 / state[f"{key}_global_scale"]
            found[key] = (e2m1_values(x, state[f"{key}_scale"]) * outer.double()).float()
        elif "_scale" not in name:
            found[key] = x.float() * state.get(f"{key}_scale", 1)
    return found
