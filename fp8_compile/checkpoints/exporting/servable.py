"""Which weights the loaders of vLLM and transformers take in FP8, and why not the others."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fp8_compile.checkpoints.schemes import FP8
from fp8_compile.errors import ConfigError, Fp8Warning
from fp8_compile.numerics.layouts import Layout
from fp8_compile.storage.renaming import is_from_transformers

# vLLM runs each of these as one GEMM, and so all the experts of a layer.
_JOINED = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj",
     "index_q_proj", "index_k_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("wk", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)  # fmt: skip


@dataclass(frozen=True)
class Weight:
    """A matrix or a stack of the model's."""

    module: nn.Module
    tensor: Tensor
    is_stack: bool
    published: Mapping[str, tuple[int, ...]]  # the checkpoint's tensors that hold it, and shapes
    carries_scales: bool  # whether transformers finds the scales of those


def is_in_block(key: str) -> bool:
    """Whether it lies in one of the model's numbered layers."""
    return bool(re.search(r"(^|\.)\d+\.", key.removesuffix(".weight")))


def is_by_head(key: str) -> bool:
    """Whether it has q, k and v head by head, as BLOOM's. vLLM sorts its rows, and its scales."""
    return key.endswith(".query_key_value.weight")


def joined(weights: Mapping[str, Weight], whole_experts: bool = True) -> list[list[str]]:
    """The sets of two or more of these weights that a checkpoint or a server joins.

    Unless it takes a layer's `whole_experts` as one set, each is the matrix of one GEMM.
    """
    sets: dict[Any, dict[str, None]] = defaultdict(dict)
    for key, weight in weights.items():
        if whole_experts and (experts := re.match(r"(.*\.)?experts\.", key)):
            sets[experts[0]][key] = None
            continue
        for spelling in (key, *weight.published):
            sets[spelling][key] = None
            parent, _, name = spelling.removesuffix(".weight").rpartition(".")
            for family in (each for each in _JOINED if name in each):
                sets[parent, family][key] = None
    return [list(each) for each in sets.values() if len(each) > 1]


def objections(
    model: nn.Module,
    weights: Mapping[str, Weight],
    layouts: Mapping[str, Layout],
    method: str,
    origin: Mapping[str, Any],
) -> dict[str, str]:
    """For each of `layouts` that must be written in high precision, why.

    `origin` describes the checkpoint of this `method` that the model was loaded from, if any. Its
    FP8 weights have loaders that take them, though our earlier exports had too many.
    """
    uses, in_towers = Counter(id(each.tensor) for each in weights.values()), _in_towers(model)
    proven, found = set(origin.get("weights", ())), {}
    for key, layout in layouts.items():
        weight, why = weights[key], None
        if key not in proven:
            why = _of_kind(weight, layout, method) or _of_shape(weight, layout)
            if is_from_transformers(model):
                why = why or _in_transformers(model, key, weight, method, uses[id(weight.tensor)])
        if is_from_transformers(model) and (key not in proven or origin.get("is_export")):
            why = _in_vllm(key, weight, in_towers) or _of_heads(model, key, weight, layout) or why
        if why:
            found[key] = why
    sets, count = joined(weights), -1
    while count != len(found):  # sets can overlap
        count = len(found)
        for members in sets:
            wanted = [key for key in members if key in layouts and key not in found]
            kinds = {layouts[key].granularity if key in wanted else None for key in members}
            if len(kinds) > 1 and not all(key in proven for key in wanted):
                last = (key.removesuffix(".weight").rpartition(".")[2] for key in members[:4])
                why = f"is one of {', '.join(last)}, which vLLM joins; give them one recipe"
                found |= dict.fromkeys(wanted, f"{why}, or skip them all")
    return {key: found[key] for key in layouts if key in found}


def warn_of_nvfp4_experts(model: Any, stacks: Collection[str]) -> None:
    if stacks and is_from_transformers(model):
        message = (
            "transformers drops the global scales of NVFP4 experts, and so misreads them. Open "
            "this export with vLLM, or with fp8_compile.load_safetensors()."
        )
        warnings.warn(message, Fp8Warning, stacklevel=4)


def check_fp8_layout(model: Any, renamed: Iterable[str]) -> None:
    """Raise if a loader would misread this model in the `fp8` layout, and warn if one refuses it.

    `renamed` are the checkpoint's names that the model has under other ones.
    """
    remedy = "The default layout with the blockwise recipe has the same bytes."
    if lookalike := next((name for name in sorted(renamed) if name.endswith(".scale")), None):
        raise ConfigError(
            f"In the fp8 layout transformers takes {lookalike} for a weight's scales. {remedy}"
        )
    if is_from_transformers(model) and model.config.model_type == "mistral3":
        message = f"vLLM refuses block scales for Mistral 3 in the fp8 layout. {remedy}"
        warnings.warn(message, Fp8Warning, stacklevel=5)


def _in_towers(model: Any) -> set[nn.Module]:
    """The modules with which a multimodal model feeds its language model."""
    if not is_from_transformers(model) or hasattr(model, "get_text_features"):  # as CLIP's
        return set()
    text = type(model.config.get_text_config())
    parts = (x for x in model.modules() if is_from_transformers(x) and type(x.config) is text)
    language = {module for part in parts for module in part.modules()}
    return set(model.modules()) - language if language else set()


def _of_kind(weight: Weight, layout: Layout, method: str) -> str | None:
    module = weight.module
    if not weight.is_stack:
        is_linear = isinstance(module, nn.Linear)
        return None if is_linear else f"is a {type(module).__name__}, not an nn.Linear"
    if getattr(module, "is_transposed", False) or getattr(module, "has_bias", False):
        return "is a stack that is transposed or has a bias, unlike the loaders' FP8 experts"
    if method != FP8 and layout.has_block_scales and layout.format.bits == 8:
        return (
            "is a stack with block scales, which transformers reads only from layout='fp8' and "
            "the blockwise recipe"
        )
    return None


def _of_shape(weight: Weight, layout: Layout) -> str | None:
    for *_, rows, columns in (weight.tensor.shape, *weight.published.values()):
        if rows == 1:  # as a shared expert's gate
            return "has one output, and vLLM builds such gates in high precision"
        if layout.descale_dtype.itemsize == 1 and columns % layout.block[1]:
            kind = "MX" if layout.scheme.is_e8m0 else "NVFP4"
            return f"has {columns} inputs, which are not whole {kind} blocks"
        if layout.has_block_scales and (rows % layout.block[0] or columns % layout.block[1]):
            return f"is {rows}x{columns}, which is not whole blocks of 128; use the rowwise recipe"
    return None


def _in_vllm(key: str, weight: Weight, in_towers: Collection[nn.Module]) -> str | None:
    if weight.module in in_towers:
        return "is no part of the language model, and vLLM builds many towers in high precision"
    if not all(map(is_in_block, (key, *weight.published))):
        return "lies outside the model's layers, where vLLM builds high-precision ones"
    return None


def _of_heads(model: Any, key: str, weight: Weight, layout: Layout) -> str | None:
    heads = getattr(model.config, "num_attention_heads", 1)
    has_blocks = is_by_head(key) and layout.has_block_scales
    if has_blocks and weight.tensor.shape[-1] // heads % layout.block[0]:
        return "has heads that share a block, and vLLM moves them apart; use the rowwise recipe"
    return None


def _in_transformers(model: Any, key: str, weight: Weight, method: str, uses: int) -> str | None:
    from transformers.quantizers.quantizers_utils import should_convert_module

    shapes, columns = weight.published.values(), weight.tensor.shape[-1]
    if any(len(shape) != 2 for shape in shapes):
        return "is a stack that this architecture saves whole, which transformers misreads in FP8"
    if not weight.carries_scales or any(shape[1] != columns for shape in shapes):
        return "is rearranged as transformers loads it, and its scales would not be"
    if uses > 1:
        return "is shared by several layers, and transformers would not share its scales"
    if method == FP8 and not weight.is_stack:
        kind = type(weight.module).__name__.removeprefix("FSDP")
        in_float32 = list(model._keep_in_fp32_modules or ())
        if kind != "Linear" or not should_convert_module(key.removesuffix(".weight"), in_float32):
            return "is a layer that transformers does not convert in this layout; use the default"
    return None
