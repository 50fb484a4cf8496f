"""Small random Hugging Face models of many architectures."""

from typing import Any

import torch
import transformers as hf
from torch import nn

from fp8_compile.cli.hugging_face import random_batch

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
_ENCODER = _SIZES | {"num_hidden_layers": 2}
_TEXT = _ENCODER | {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VISION = _ENCODER | {"image_size": 32, "patch_size": 8}
_SEQ2SEQ = {"vocab_size": 320, "d_model": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 128))
}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_DIFFUSION = {
    "in_channels": 16,
    "num_layers": 2,
    "attention_head_dim": 16,
    "num_attention_heads": 4,
}

ARCHITECTURES: dict[str, tuple[str, str, dict[str, object]]] = {
    "llama": ("dense", "LlamaForCausalLM", _DECODER),
    "qwen3": ("dense", "Qwen3ForCausalLM", _DECODER),
    "gemma2": ("dense", "Gemma2ForCausalLM", _DECODER),
    "phi3": ("dense", "Phi3ForCausalLM", _TEXT),
    "gpt2": ("dense", "GPT2LMHeadModel", _TEXT),
    "gpt_neox": ("dense", "GPTNeoXForCausalLM", _TEXT),
    "falcon": ("dense", "FalconForCausalLM", _TEXT),
    "opt": ("dense", "OPTForCausalLM", _TEXT | {"ffn_dim": 128, "word_embed_proj_dim": 32}),
    "mixtral": ("MoE", "MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "qwen2_moe": (
        "MoE",
        "Qwen2MoeForCausalLM",
        _DECODER | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "deepseek_v3": (
        "MoE",
        "DeepseekV3ForCausalLM",
        _TEXT | _EXPERTS | _LATENT
        | {"num_key_value_heads": 4, "v_head_dim": 16, "first_k_dense_replace": 1}
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    ),
    "gpt_oss": ("MoE", "GptOssForCausalLM", _DECODER | _EXPERTS | {"num_local_experts": 4}),
    "llama4": (
        "MoE",
        "Llama4ForCausalLM",
        _DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    ),
    "bert": ("encoder", "BertForMaskedLM", _TEXT),
    "modernbert": (
        "encoder",
        "ModernBertForMaskedLM",
        _TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    "deberta_v2": (
        "encoder",
        "DebertaV2Model",
        _TEXT | {"relative_attention": True, "position_buckets": 16}
        | {"pos_att_type": ["p2c", "c2p"]},
    ),
    "t5": (
        "encoder-decoder",
        "T5ForConditionalGeneration",
        {"vocab_size": 320, "d_model": 64, "d_kv": 16, "d_ff": 128}
        | {"num_layers": 1, "num_heads": 4},
    ),
    "bart": ("encoder-decoder", "BartForConditionalGeneration", _SEQ2SEQ),
    "vit": ("vision", "ViTForImageClassification", _VISION),
    "swin": (
        "vision",
        "SwinModel",
        {"image_size": 32, "embed_dim": 32, "depths": [1, 1]}
        | {"num_heads": [2, 4], "window_size": 4},
    ),
    "convnext": (
        "vision",
        "ConvNextModel",
        {"image_size": 32, "num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1]}
        | {"layer_scale_init_value": 1.0},
    ),
    "siglip": ("vision", "SiglipVisionModel", _VISION),
    "whisper": (
        "speech",
        "WhisperForConditionalGeneration",
        _SEQ2SEQ | {"max_source_positions": 32, "num_mel_bins": 16}
        | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
    ),
    "wav2vec2": (
        "speech",
        "Wav2Vec2ForCTC",
        _ENCODER | {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16},
    ),
    "flux": (
        "diffusion",
        "FluxTransformer2DModel",
        _DIFFUSION | {"num_single_layers": 1, "axes_dims_rope": [4, 4, 8]}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 32},
    ),
    "sd3": (
        "diffusion",
        "SD3Transformer2DModel",
        _DIFFUSION | {"sample_size": 8, "out_channels": 16, "caption_projection_dim": 64}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 32, "pos_embed_max_size": 8},
    ),
    "wan": (
        "diffusion",
        "WanTransformer3DModel",
        _DIFFUSION | {"out_channels": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
        | {"rope_max_seq_len": 32},
    ),
}  # fmt: skip


def build(name: str) -> nn.Module:
    """In `eval` mode, which turns dropout off, so that two runs differ in precision alone."""
    family, class_name, sizes = ARCHITECTURES[name]
    if family == "diffusion":
        import diffusers

        return getattr(diffusers, class_name)(**sizes).eval()
    kind = getattr(hf, class_name)
    config = kind.config_class(**sizes)
    config.use_cache = False
    return kind(config).eval()


def batch_for(name: str, model: nn.Module) -> dict[str, Any]:
    if ARCHITECTURES[name][0] != "diffusion":
        return random_batch(model, 2, 32)
    latents = {"flux": (2, 32, 16), "sd3": (2, 16, 8, 8), "wan": (2, 16, 2, 8, 8)}[name]
    batch = {"hidden_states": torch.randn(latents), "encoder_hidden_states": torch.randn(2, 16, 32)}
    batch["timestep"] = torch.tensor([0.3, 0.7]) * (1 if name == "flux" else 1000)
    if name != "wan":
        batch["pooled_projections"] = torch.randn(2, 32)
    if name == "flux":
        batch |= {"img_ids": torch.rand(32, 3) * 8, "txt_ids": torch.zeros(16, 3)}
    return batch
