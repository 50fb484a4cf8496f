"""What `explain` gives a model that generates text, besides tokens: labels, images or a cache."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fp8_compile.errors import ConfigError, optional_package


def labels(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """With them the model computes its loss, as it does in training."""
    tokens = batch.get("decoder_input_ids", batch.get("input_ids"))
    predicts_text = model.can_generate() and tokens is not None and _takes(model, "labels")
    return {"labels": torch.empty_like(tokens)} if predicts_text else {}  # type: ignore[arg-type]


def images(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """One for each row of `tokens`. Empty if the vision tower cannot run from their shape alone."""
    vision = model.config.vision_config
    tower = model if hasattr(model, "get_image_features") else model.base_model
    try:
        side = vision.image_size if isinstance(vision.image_size, int) else vision.image_size[0]
        shape = len(tokens), getattr(vision, "num_channels", 3), side, side
        pixels = torch.empty(shape, dtype=model.dtype, device="meta")
        with torch.no_grad():
            tower.get_image_features(pixel_values=pixels, **_feature_choice(tower))
    except Exception:  # each model has its own way to fail without an image's grid or its values
        return {}
    kinds = {"token_type_ids": torch.empty_like(tokens)} if _takes(model, "token_type_ids") else {}
    return {"pixel_values": pixels} | kinds


def _feature_choice(model: Any) -> dict[str, Any]:
    """The arguments that the model's `forward` fills in from its config."""
    taken = inspect.signature(model.get_image_features).parameters
    names = ("vision_feature_layer", "vision_feature_select_strategy")
    return {name: getattr(model.config, name, None) for name in names if name in taken}


def decoding(model: Any, config: Any, batch_size: int, length: int) -> dict[str, Any]:
    """One new token for each row, and a static cache of `length` tokens, as `generate` compiles."""
    if not model.can_generate() or config.is_encoder_decoder or not _takes(model, "input_ids"):
        raise ConfigError(
            f"--decode is for decoder-only language models, and {type(model).__name__} is none. "
            "Use --inference."
        )
    cache = optional_package("transformers", "--decode").StaticCache(config, max_cache_len=length)
    tokens = torch.zeros(batch_size, 1, dtype=torch.long, device="meta")
    name = "cache" if _takes(model, "cache") else "past_key_values"  # transformers renamed it
    batch = {"input_ids": tokens, "position_ids": tokens.clone(), name: cache}
    try:
        with torch.no_grad():
            model(**batch, use_cache=True)  # which allocates the cache, so that the step does not
    except Exception as error:
        raise ConfigError(
            f"{type(model).__name__} cannot fill a static cache without data: {error}. "
            "Use --inference --length 1, which leaves out the cache."
        ) from error
    for layer in cache.layers:
        layer.device = torch.device("cpu")  # where `explain` traces
    return batch | {"use_cache": True}


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters
