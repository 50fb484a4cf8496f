"""Tiny models of transformers' classes that vLLM serves, each with its plain checkpoint."""

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

SIZES = {
    "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 320,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "max_position_embeddings": 512,
}  # fmt: skip
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 128}
MIXTURE = TEXT | {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
LATENT = SIZES | {
    "num_key_value_heads": 2, "moe_intermediate_size": 128, "num_experts_per_tok": 2,
    "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128,
    "v_head_dim": 128, "topk_method": "noaux_tc",
}  # fmt: skip
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 128}
GEMMA4 = TEXT | {
    "global_head_dim": 128,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 128,
}
TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 2, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 256}
QWEN_VL = SIZES | {
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]},
}
WHISPER = {"d_model": 128, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 256}.items()
}
WHISPER |= {key: x for key, x in SIZES.items() if "token" in key or "vocab" in key}


def both(text, vision, **others):
    return {"text_config": text, "vision_config": vision} | others


CONFIGS = {
    "LlamaForCausalLM": TEXT,
    "MistralForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT,
    "Qwen3ForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Qwen3ForSequenceClassification": TEXT | {"num_labels": 3},
    "Qwen3Model": TEXT,
    "Phi3ForCausalLM": SIZES,
    "GPTNeoXForCausalLM": SIZES,
    "BloomForCausalLM": {"hidden_size": 256, "n_layer": 2, "n_head": 2, "vocab_size": 320},
    "Gemma4ForCausalLM": GEMMA4,
    "MixtralForCausalLM": TEXT | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": MIXTURE | {"num_experts": 4},
    "Glm4MoeForCausalLM": MIXTURE | {"n_routed_experts": 4},
    "DeepseekV3ForCausalLM": LATENT,
    "GptOssForCausalLM": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Llama4ForCausalLM": TEXT | {"intermediate_size_mlp": 384, "num_local_experts": 4},
    "GraniteMoeForCausalLM": SIZES | {"num_local_experts": 4},
    "Qwen3NextForCausalLM": MIXTURE | LINEAR_ATTENTION | SHARED_EXPERT,
    "Qwen3_5ForConditionalGeneration": both(TEXT | LINEAR_ATTENTION, QWEN_TOWER),
    "Qwen3_5MoeForConditionalGeneration": both(
        MIXTURE | LINEAR_ATTENTION | SHARED_EXPERT, QWEN_TOWER
    ),
    "Qwen2_5_VLForConditionalGeneration": both(
        QWEN_VL, QWEN_TOWER | {"fullatt_block_indexes": [0]}
    ),
    "Qwen3VLForConditionalGeneration": both(
        QWEN_VL | {"head_dim": 128}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}
    ),
    "Gemma3ForConditionalGeneration": both(
        TEXT, TOWER | {"vision_use_head": False}, mm_tokens_per_image=4
    ),
    "LlavaForConditionalGeneration": both(
        TEXT | {"model_type": "llama"},
        TOWER | {"model_type": "clip_vision_model", "hidden_act": "gelu"},
    ),
    "Mistral3ForConditionalGeneration": both(
        TEXT | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 64}
    ),
    "WhisperForConditionalGeneration": WHISPER,
    "BertModel": SIZES,
    "BertForSequenceClassification": SIZES,
    "XLMRobertaForSequenceClassification": SIZES,
    "ModernBertModel": SIZES | {"cls_token_id": 1, "sep_token_id": 2},
}
_PUBLISHED_WITH_VISION_MODEL = "Gemma3", "Llava"


def opened(name, folder):
    """Writes a plain checkpoint of the class `name` as it is published, and opens that."""
    kind = getattr(hf, name)
    model = kind(kind.config_class(**CONFIGS[name])).bfloat16()
    for each in model.parameters():  # some start as zeros, which any loader gets right
        torch.nn.init.normal_(each, std=0.02)
    model.save_pretrained(folder)
    if name.startswith(_PUBLISHED_WITH_VISION_MODEL):
        file = folder / "model.safetensors"
        state = {
            key.replace("vision_tower.", "vision_tower.vision_model."): x.clone()
            for key, x in load_file(file).items()
        }
        save_file(state, file, {"format": "pt"})
    return kind.from_pretrained(folder)


def far_off(found, wanted):
    """The relative error of each tensor that differs by more than one rounding to e4m3 does."""
    errors = {}
    for key, x in wanted.items():
        is_set = x.isfinite()  # vLLM pads some
        x, other = x[is_set].float(), found[key][is_set].float()
        errors[key] = float((other - x).norm() / (x.norm() + 1e-9))
    return {key: error for key, error in errors.items() if not error < 0.035}
