"""The models that the benchmarks run, and torchao's conversion of them."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def options_of(way: str) -> dict[str, Any]:
    """For a recipe's name, with "+head" for the head's gradients and "+triton" for our GEMM."""
    recipe, *extras = way.split("+")
    known = {"head": ("convert_head", "gradients"), "triton": ("gemm", "triton")}
    return {"recipe": recipe} | dict(known[extra] for extra in extras)


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
        return normed.type_as(x) * self.weight


class FeedForward(nn.Module):
    """RMSNorm and a SwiGLU MLP."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm = RMSNorm(dim)
        self.gate = nn.Linear(dim, hidden, bias=False)
        self.up = nn.Linear(dim, hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """A transformer block without rotary embeddings, by default of Llama-3-8B's shape."""

    def __init__(
        self, dim: int = 4096, heads: int = 32, kv_heads: int = 8, hidden: int = 14336
    ) -> None:
        super().__init__()
        self.head_dim = dim // heads
        self.norm = RMSNorm(dim)
        self.q = nn.Linear(dim, dim, bias=False)
        self.k = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.v = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.o = nn.Linear(dim, dim, bias=False)
        self.mlp = FeedForward(dim, hidden)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def with_torchao(model: nn.Module, recipe: str, emulate: bool = False) -> nn.Module:
    """Importing torchao changes Inductor for the whole process, so give it one of its own."""
    import dataclasses

    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    # As its users do: not the vocabulary head, nor the one-row projections inside adaptive norms.
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: not re.search("lm_head|norm", name)
    )


def stock_model(name: str) -> tuple[nn.Module, Tensor]:
    """Two layers of a well-known Hugging Face model, without its head, and a batch."""
    import transformers as hf

    if name == "vit":
        config = hf.ViTConfig(
            hidden_size=1024,
            intermediate_size=4096,
            num_attention_heads=16,
            num_hidden_layers=2,
        )
        images = torch.zeros(64, 3, 224, 224, dtype=torch.bfloat16)
        return hf.ViTModel(config, add_pooling_layer=False).bfloat16(), images
    if name == "gpt2":
        config = hf.GPT2Config(n_embd=1600, n_head=25, n_layer=2, use_cache=False)
        return hf.GPT2Model(config).bfloat16().eval(), torch.zeros(8, 1024, dtype=torch.long)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = hf.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    return hf.LlamaModel(config).bfloat16(), torch.zeros(1, 8192, dtype=torch.long)
