"""FP8 checkpoints as their publishers write them, made without fp8_compile."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}


def moe_config(width=128, hidden=128, **changes):
    sizes = {"vocab_size": 96, "num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    return transformers.Qwen3MoeConfig(
        hidden_size=width, moe_intermediate_size=hidden, num_attention_heads=1,
        num_key_value_heads=1, head_dim=128, use_cache=False, **sizes | changes,
    )  # fmt: skip


def fresh(config, device="cpu", dtype=torch.float32):
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def quantized(weight, block, scale_dtype=torch.float32, powers=False, dtype=torch.float8_e4m3fn):
    """Bytes, scales and the values that they stand for."""
    (rows, columns), weight = weight.shape[-2:], weight.float()
    height, width = block[0] or rows, block[1] or columns
    padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scale = tiles.abs().amax((-3, -1), keepdim=True) / (largest := torch.finfo(dtype).max)
    scale = (scale.log2().ceil().exp2() if powers else scale).to(scale_dtype)
    data = (tiles / scale.float()).clamp(-largest, largest).to(dtype)
    data, values = (
        x.flatten(-2).flatten(-3, -2)[..., :rows, :columns].contiguous()
        for x in (data, data.float() * scale.float())
    )
    return data, scale.squeeze((-3, -1)), values


def publish(folder, config, described=BLOCKS, block=(128, 128), suffix="_scale_inv", **how):
    """Write a checkpoint in two files. Returns the plain model that has the same values."""
    stacked, shape = how.pop("stacked", False), how.pop("shape", lambda scale: scale)
    model = fresh(config)
    model.save_pretrained(plain := folder.with_name("plain"), save_original_format=not stacked)
    values, state = load_file(plain / "model.safetensors"), {}
    for key, weight in values.items():
        state[key] = weight.clone()
        if "_proj" in key and weight.dim() > 1:
            gains = torch.rand(weight.shape[-2], 1) + 0.2
            state[key], scale, values[key] = quantized(weight * gains, block, **how)
            state[key + suffix] = shape(scale).contiguous()
    folder.mkdir()
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(state)}
    for file in set(places.values()):
        save_file({k: x for k, x in state.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    settings = json.loads((plain / "config.json").read_text()) | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(settings))
    return type(model).from_pretrained(None, config=config, state_dict=values)


def files(folder):
    """Each tensor's dtype, shape and bytes."""
    state = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    return {k: (x.dtype, x.shape, x.flatten().view(torch.uint8).tolist()) for k, x in state.items()}
