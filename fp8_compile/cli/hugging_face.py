"""Hugging Face models by name or folder, and batches that fit them."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.errors import ConfigError, optional_package

_SAMPLES_A_TOKEN = 320  # of a speech model that reads the waveform


def config_of(name: str) -> Any:
    transformers = optional_package("transformers", "A model name or folder")
    is_path = os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not os.path.isfile(os.path.join(name, "config.json")):
        raise ConfigError(f"{name} is not a folder with a config.json. Give the model's folder.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the config of {name!r}: {str(error).splitlines()[0].rstrip('. ')}. "
            "Give a Hugging Face name, a folder or module:factory."
        ) from error


def model_class(config: Any) -> Any:
    transformers = optional_package("transformers", "A model name or folder")
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    is_seq2seq = config.is_encoder_decoder
    with_head = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM" if is_seq2seq else "MODEL_FOR_CAUSAL_LM"
    mapping = getattr(transformers, f"{with_head}_MAPPING")
    return (mapping if type(config) in mapping else transformers.MODEL_MAPPING)[type(config)]


def random_batch(model: nn.Module, batch_size: int, length: int) -> dict[str, Tensor]:
    config: Any = model.config
    name = str(model.main_input_name)

    def tokens(count: int) -> Tensor:
        return torch.randint(config.get_text_config().vocab_size, (batch_size, count))

    if name == "input_ids":
        batch = {name: tokens(length)}
    elif name == "pixel_values":
        side = config.image_size if isinstance(config.image_size, int) else config.image_size[0]
        batch = {name: torch.randn(batch_size, config.num_channels, side, side)}
    elif name == "input_features":
        batch = {
            name: torch.randn(batch_size, config.num_mel_bins, 2 * config.max_source_positions)
        }
    elif name == "input_values":
        batch = {name: torch.randn(batch_size, _SAMPLES_A_TOKEN * length)}
    else:
        raise ConfigError(f"Cannot make up {name} for this model. Give module:factory instead.")
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = tokens(length)
    dtype = next(model.parameters()).dtype
    return {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
