"""The stock models on which speed is judged: other people's code, at its published width."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

Step = tuple[nn.Module, dict[str, Tensor]]  # a model, and its keyword arguments


@dataclass(frozen=True)
class Workload:
    """`build(shrink)` divides widths and token counts by `shrink`, for rehearsals."""

    build: Callable[[int], Step]
    package: str
    others: tuple[str, ...] = ("tensorwise",)  # the ways that are counted beside the default
    trains: bool = True
    is_stored: bool = False  # whether fp8_compile is given its weights stored in FP8

    def on(self, device: str | torch.device, shrink: int = 1) -> Step:
        with torch.device(device):
            model, inputs = self.build(shrink)
        return model.bfloat16().train(self.trains), inputs


def _tokens(rows: int, length: int) -> Tensor:
    return torch.randint(1024, (rows, length))


def _llama_config(shrink: int, width: int, hidden: int, layers: int, **rest: Any) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        hidden_size=width // shrink, intermediate_size=hidden // shrink, num_hidden_layers=layers,
        num_attention_heads=32 // shrink, num_key_value_heads=8 // shrink, use_cache=False, **rest,
    )  # fmt: skip


def llama(shrink: int) -> Step:
    """Two layers of Llama-3-8B, without the head."""
    from transformers import LlamaModel

    model = LlamaModel(_llama_config(shrink, 4096, 14336, layers=2))
    return model, {"input_ids": _tokens(1, 8192 // shrink)}


def checkpointed(shrink: int, **how: Any) -> Step:
    """The same, with each layer recomputed."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    model, inputs = llama(shrink)
    model.gradient_checkpointing_enable({"use_reentrant": False} | how)
    return model, inputs


def _keep_attention_and_every_other_gemm() -> Any:
    gemms = (torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default)
    turns = {is_recompute: itertools.cycle([True, False]) for is_recompute in (False, True)}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_kept = next(turns[context.is_recompute]) if op in gemms else "attention" in str(op)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def selective(shrink: int) -> Step:
    """The same, with the selective checkpointing of pre-training."""
    return checkpointed(shrink, context_fn=_keep_attention_and_every_other_gemm)


def head(shrink: int) -> Step:
    """One layer of Llama-3.2-1B, with its tied head and the loss."""
    from transformers import LlamaForCausalLM

    config = _llama_config(
        shrink, 2048, 8192, layers=1, vocab_size=128256 // shrink, tie_word_embeddings=True
    )
    tokens = _tokens(4, 2048 // shrink)
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def _one_layer_of_experts(name: str, shrink: int, rows: int = 4, **given: Any) -> Step:
    import transformers

    config = transformers.AutoConfig.for_model(
        name, num_hidden_layers=1, vocab_size=1024, use_cache=False, **given
    )
    for size in ("hidden_size", "intermediate_size", "moe_intermediate_size"):
        if hasattr(config, size):
            setattr(config, size, getattr(config, size) // shrink)
    model = transformers.MODEL_MAPPING[type(config)](config)
    return model, {"input_ids": _tokens(rows, 4096 // shrink)}


def qwen3_moe(shrink: int) -> Step:
    """One layer of Qwen3-30B-A3B: 128 experts, 8 for each token."""
    return _one_layer_of_experts("qwen3_moe", shrink, head_dim=128)


def mixtral(shrink: int) -> Step:
    """One layer of Mixtral-8x7B: 8 experts, 2 for each token."""
    return _one_layer_of_experts("mixtral", shrink)


def deepseek_v3(shrink: int) -> Step:
    """One layer of DeepSeek-V3, with all of its 256 experts."""
    return _one_layer_of_experts("deepseek_v3", shrink, rows=2, first_k_dense_replace=0)


def deepseek_v3_rank(shrink: int) -> Step:
    """One rank's layer of DeepSeek-V3 under 32-way expert parallelism: 8 of its 256 experts.

    Under balanced routing a rank receives as many rows as it sends. So routing its own tokens
    among its own experts gives its GEMMs their real sizes. The all-to-all is left out.
    """
    share = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
    return _one_layer_of_experts("deepseek_v3", shrink, rows=2, first_k_dense_replace=0, **share)


def qwen3_235b_rank(shrink: int) -> Step:
    """The same for Qwen3-235B-A22B under 8-way expert parallelism: 16 of its 128 experts."""
    return _one_layer_of_experts(
        "qwen3_moe", shrink, rows=2, hidden_size=4096, moe_intermediate_size=1536,
        num_attention_heads=64, head_dim=128, num_experts=16,
    )  # fmt: skip


def qwen3_next(shrink: int) -> Step:
    """A full-attention layer of Qwen3-Next-80B: 512 experts, and a gate with one output."""
    return _one_layer_of_experts("qwen3_next", shrink, rows=1, layer_types=["full_attention"])


def gpt_oss(shrink: int) -> Step:
    """One layer of gpt-oss-20b: 32 experts with biases, 4 for each token."""
    return _one_layer_of_experts("gpt_oss", shrink, rows=2, num_local_experts=32)


def small(shrink: int) -> Step:
    """Two layers of Qwen2.5-0.5B, on few tokens."""
    from transformers import Qwen2Config, Qwen2Model

    config = Qwen2Config(
        hidden_size=896, intermediate_size=4864 // shrink, num_hidden_layers=2, vocab_size=1024,
        num_attention_heads=14, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return Qwen2Model(config), {"input_ids": _tokens(1, 1024 // shrink)}


def decoding(rows: int, shrink: int) -> Step:
    """Llama's two layers on one token for each row. No cache is read."""
    return llama(shrink)[0], {"input_ids": _tokens(rows, 1)}


def flux(shrink: int) -> Step:
    """One double-stream block of Flux."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    width = 3072 // shrink
    shapes = {
        "hidden_states": (2, 4096 // shrink, width),
        "encoder_hidden_states": (2, 512 // shrink, width),
        "temb": (2, width),
    }
    inputs = {
        name: torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        for name, shape in shapes.items()
    }
    return FluxTransformerBlock(width, 24 // shrink, 128), inputs


def _decoding(rows: int, is_stored: bool) -> Workload:
    return Workload(functools.partial(decoding, rows), "transformers", (), False, is_stored)


WORKLOADS = {
    "llama": Workload(llama, "transformers", ("tensorwise", "delayed", "speculative+triton")),
    "checkpointed": Workload(checkpointed, "transformers"),
    "selective": Workload(selective, "transformers"),
    "flux": Workload(flux, "diffusers"),
    "qwen3_moe": Workload(qwen3_moe, "transformers", ("tensorwise", "speculative")),
    "mixtral": Workload(mixtral, "transformers", ("tensorwise", "blockwise")),
    "head": Workload(head, "transformers", ("auto+head",)),
    "deepseek_v3": Workload(deepseek_v3, "transformers"),
    "deepseek_v3_rank": Workload(deepseek_v3_rank, "transformers"),
    "qwen3_235b_rank": Workload(qwen3_235b_rank, "transformers"),
    "qwen3_moe_stored": Workload(qwen3_moe, "transformers", (), is_stored=True),
    "qwen3_next": Workload(qwen3_next, "transformers"),
    "gpt_oss": Workload(gpt_oss, "transformers"),
    "small": Workload(small, "transformers"),
    "decode_1": _decoding(1, is_stored=False),
} | {f"decode_{rows}_stored": _decoding(rows, is_stored=True) for rows in (1, 16, 64)}
