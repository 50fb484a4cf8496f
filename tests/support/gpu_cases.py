"""One small step for each feature, to put through a GPU or its stand-in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.numerics.recipes import RECIPE_NAMES
from tests.support.backends import TENSORWISE, recipe
from tests.support.llama import tiny_llama, tokens
from tests.support.producers import Around, layer_norms, rotary_keys

BF16 = torch.bfloat16
AUTO = {"recipe": "auto", "policy": "all"}  # the default's kernels, at sizes too small to gain
# A GPU draws other random numbers than the CPU. The first-launch check sees stochastic rounding.
WITHOUT_CHANCE = {name: name for name in RECIPE_NAMES} | {"nvfp4": recipe("nvfp4_nearest")}
GRAPHED = {"mode": "reduce-overhead"}
# Of Inductor's hundreds of GEMM templates, which take a second each to compile, only a few.
TUNED = {
    "mode": "max-autotune",
    "test_configs.autotune_choice_desc_regex": "^$|BLOCK_K=(32|128), BLOCK_M=64, BLOCK_N=64",
}


@dataclass(frozen=True)
class Case:
    build: Callable  # gives a model on the CPU, and a list with the arguments of each call
    options: dict = field(default_factory=dict)
    is_one_layer: bool = False  # so that no rounding of one GEMM's result reaches another
    trains: bool = True
    autocast: bool = False
    converts: bool = True
    needs: str = "torch"

    def __post_init__(self):
        object.__setattr__(self, "options", TENSORWISE | self.options)


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def odd_linear(*token_counts, dtype=BF16, width=141):
    def rows_of_many_sizes(count):
        return (torch.randn(count, 267) * torch.logspace(-1, 1, count)[:, None]).to(dtype)

    calls = [(rows_of_many_sizes(count).requires_grad_(),) for count in token_counts]
    return nn.Linear(267, width, dtype=dtype), calls


def linear():
    return nn.Linear(128, 128, bias=False, dtype=BF16), [(normal(128, 128),)]


def swiglu(dtype=BF16):
    return FeedForward(128, 256).to(dtype), [(normal(256, 128, dtype=dtype),)]


def stored(build, **options):
    model, calls = build()
    return fp8_compile.quantize_parameters(model, TENSORWISE | options), calls


class Experts(nn.Module):
    def __init__(self, count, multiply):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(count, 48, 32, dtype=BF16)), multiply

    def forward(self, x, *routing):
        return self.multiply(x, self.weight, *routing)


def grouped_experts():
    model = Experts(4, lambda x, weight, ends: torch._grouped_mm(x, weight.mT, ends))
    return model, [(normal(160, 32), torch.tensor([8, 8, 144, 160], dtype=torch.int32))]


def odd_experts():
    """As gpt-oss has them: transposed, and of widths that fill no tile of MX scales."""
    model = Experts(8, torch._grouped_mm)
    model.weight = nn.Parameter(torch.randn(8, 160, 96, dtype=BF16))
    ends = torch.tensor([0, 5, 5, 145, 146, 146, 150, 150], dtype=torch.int32)
    return model, [(normal(150, 160), ends), (normal(5, 160), ends.clamp(max=5))]


def many_experts():
    """One more than torch's grouped GEMMs take."""
    return Experts(1024, lambda x, weight: torch.bmm(x, weight.mT)), [(normal(1024, 2, 32),)]


def decoding_experts():
    model = Experts(8, lambda x, weight, chosen: torch.bmm(weight[chosen], x[:, :, None]))
    return model, [(normal(1024, 32), torch.randint(8, [1024]))]


def mixtral_experts():
    """With the routing given, so that a last bit cannot send a token elsewhere."""
    from transformers.models.mixtral import modeling_mixtral as mixtral

    config = mixtral.MixtralConfig(hidden_size=128, intermediate_size=128, num_local_experts=4)
    config._experts_implementation = "grouped_mm"
    model = mixtral.MixtralExperts(config).to(BF16)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    weights, chosen = torch.rand(64, 4, dtype=BF16).topk(2)
    return model, [(normal(64, 128), chosen, weights)]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask=None):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def llama(is_checkpointed=False):
    """With grouped queries and a padding mask."""
    model, mask = tiny_llama(num_key_value_heads=1).to(BF16), torch.ones(2, 64, dtype=torch.long)
    mask[0, -5:] = 0
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return Logits(model), [(tokens(2, 64), mask)]


def lora():
    import peft

    base = fp8_compile.quantize_parameters(tiny_llama().to(BF16), TENSORWISE)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return Logits(peft.get_peft_model(base, config)), [(tokens(2, 64),)]


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(128, 384, dtype=BF16), attend

    def forward(self, x):
        heads = self.attend(*self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4))
        return heads.transpose(1, 2).flatten(2)


def attention(attend):
    return Attention(attend), [(normal(1, 128, 128),)]


def around(function):
    return Around(function, 128).to(BF16), [(normal(2, 64, 128), normal(2, 64, 128))]


def rotary():
    model, [(x, angles)] = around(rotary_keys)
    model.gains.requires_grad_(False)
    return model, [(x, angles.detach())]


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(128, 1001, bias=False, dtype=BF16)

    def forward(self, x, labels):
        return F.cross_entropy(self.lm_head(x).float(), labels, reduction="none")


def head():
    return Loss(), [(normal(128, 128), torch.randint(1001, [128]))]


def one_layer(build, **options):
    return Case(build, options, is_one_layer=True)


partial = functools.partial
CASES = {
    **{
        f"{name} on odd and dynamic shapes": one_layer(partial(odd_linear, 150, 17), recipe=own)
        for name, own in WITHOUT_CHANCE.items()
    },
    **{
        f"{name} in a CUDA graph": Case(swiglu, GRAPHED | {"recipe": name}) for name in RECIPE_NAMES
    },
    **{
        f"{name} experts": one_layer(grouped_experts, recipe=WITHOUT_CHANCE[name], **GRAPHED)
        for name in ("delayed", "speculative_e4m3", "rowwise", "blockwise", "mxfp8", "nvfp4")
    },
    "our GEMM on odd and dynamic shapes": one_layer(partial(odd_linear, 150, 17), gemm="triton"),
    "our GEMM with epilogues": Case(swiglu, GRAPHED | {"recipe": "speculative", "gemm": "triton"}),
    "layer norms": Case(partial(around, layer_norms), GRAPHED | {"recipe": "speculative"}),
    "rotary embeddings": Case(rotary),
    "the head's gradients": Case(head, GRAPHED | {"convert_head": "gradients"}),
    "float16": one_layer(partial(odd_linear, 150, dtype=torch.float16), recipe="mxfp8"),
    "float32": one_layer(partial(odd_linear, 150, dtype=torch.float32), recipe="rowwise"),
    "autocast": Case(partial(swiglu, torch.float32), AUTO, autocast=True),
    "lowest memory": Case(swiglu, {"memory": "lowest"}),
    "emulation": one_layer(partial(odd_linear, 150), recipe="delayed", emulate=True, **GRAPHED),
    **{
        f"1024 {name} experts": Case(
            many_experts, {"recipe": name}, is_one_layer=True, trains=False
        )
        for name in ("rowwise", "mxfp8")
    },
    "mxfp8 experts of odd sizes": one_layer(odd_experts, recipe="mxfp8"),
    "decoding experts": Case(decoding_experts, trains=False, converts=False),
    "mixtral's experts": Case(mixtral_experts, AUTO, needs="transformers"),
    "llama": Case(llama, GRAPHED | AUTO, needs="transformers"),
    "checkpointed llama": Case(partial(llama, True), {"recipe": "delayed"}, needs="transformers"),
    "causal attention": Case(
        partial(attention, partial(F.scaled_dot_product_attention, is_causal=True)), AUTO
    ),
    "stored weights": Case(partial(stored, swiglu, **AUTO), GRAPHED | AUTO),
    "stored blocks": Case(
        partial(stored, swiglu, recipe="blockwise"), {"recipe": "blockwise"}, trains=False
    ),
    "lora": Case(lora, needs="peft"),
    "max-autotune on stored weights": Case(partial(stored, linear), TUNED, True, trains=False),
    "max-autotune without templates": Case(linear, TUNED | {"templates": False}, True, False),
    "max-autotune on blocks": one_layer(linear, recipe="blockwise", **TUNED),
    "max-autotune on experts": one_layer(
        grouped_experts, recipe="rowwise", coordinate_descent_tuning=False, **TUNED
    ),
}
# The CPU, where the reference runs, has no backward pass for it.
FLEX = Case(partial(attention, flex_attention))
