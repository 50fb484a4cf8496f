"""Hugging Face models by name or folder, and batches that fit them."""

import codecs
import math
import os
import sys
import textwrap
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.cli import batches
from fp8_compile.errors import ConfigError, optional_package

_SAMPLES_A_TOKEN = 320  # of a speech model that reads the waveform
_LONGEST_TOKEN = 64  # in characters, on average


def without_weights(config: Any) -> nn.Module:
    """The model in bfloat16, on the meta device."""
    try:
        with torch.device("meta"):
            return _class(config)(config).bfloat16()
    except ValueError as error:  # such as an attention implementation that it lacks
        raise ConfigError(
            f"Cannot build {config.name_or_path}: {_briefly(error)}. Check its config, and any "
            "--attention."
        ) from error


def made_up_batch(given: Namespace, model: Any, config: Any) -> dict[str, Any]:
    """For `explain`, on the meta device. `config` is that of the whole model."""
    shape = _batch_shape(given, config)
    if given.decode:
        return batches.decoding(model, config, *shape)
    try:
        with torch.device("meta"):
            batch = random_batch(model, *shape)
    except AttributeError as error:
        raise ConfigError(
            f"Cannot make up a batch for {given.model}: {error}. Give module:factory instead."
        ) from error
    if hasattr(config, "vision_config") and "pixel_values" not in batch and "input_ids" in batch:
        batch |= batches.images(model, batch["input_ids"])
    return batch if given.inference else batch | batches.labels(model, batch)


def pretrained(given: Namespace) -> tuple[nn.Module, dict[str, Any]]:
    """The trained model and a batch of real text, with labels if the model predicts text."""
    transformers, config = _transformers(), config_of(given.model)
    kind, shape = _class(config), _batch_shape(given, config)
    if kind.main_input_name != "input_ids":
        raise ConfigError(
            f"{given.model} takes {kind.main_input_name}, and advise needs real ones. "
            "Give module:factory, which returns the model and a batch."
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(
            f"{given.model} is quantised already. Give the model in high precision, or a "
            "module:factory that calls load_safetensors()."
        )
    try:
        text = _decoded(given.text.read_bytes()) if given.text else sample_text()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {given.text}: {error}. Give a text file.") from error
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(given.model, trust_remote_code=False)
        model, problems = kind.from_pretrained(
            given.model, config=config, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # from the hub, and from each format's own reader
        raise ConfigError(
            f"Cannot load the weights and tokenizer of {given.model!r}: {_briefly(error)}. "
            "advise needs both; explain needs neither."
        ) from error
    if missing := problems["missing_keys"]:
        raise ConfigError(f"{given.model} lacks {min(missing)}. Give a complete checkpoint.")
    count = math.prod(shape)
    tokens = tokenizer(text[: _LONGEST_TOKEN * count], verbose=False)["input_ids"]
    if len(tokens) < count:
        raise ConfigError(
            f"The text has {len(tokens)} tokens, and the batch needs {count}. Check the tokenizer, "
            "give more text, or lower --length or --batch-size."
        )
    if max(tokens[:count]) >= config.get_text_config().vocab_size:
        raise ConfigError(f"The tokenizer of {given.model} is not its model's. Give the right one.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch = {"input_ids": torch.tensor(tokens[:count], device=device).view(shape)}
    if model.get_output_embeddings() is not None:
        batch["labels"] = batch["input_ids"]
    elif config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    return model.to(device), batch


def _decoded(text: bytes) -> str:
    is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return text.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")


def _transformers() -> Any:
    transformers = optional_package("transformers", "A model name or folder")
    transformers.logging.disable_progress_bar()  # it would run through ours
    return transformers


def _briefly(error: Exception) -> str:
    return textwrap.shorten(str(error), 200, placeholder="").rstrip(". ")


def _batch_shape(given: Namespace, config: Any) -> tuple[int, int]:
    text = config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")
    limits = (getattr(text, name, None) or 0 for name in names)
    limit = next((each for each in limits if each > 0), sys.maxsize)
    if given.length and given.length > limit:
        raise ConfigError(f"{given.model} has {limit} positions. Lower --length.")
    length = given.length or min(given.usual_length, limit)
    # RoBERTa and its like cannot use their last two positions.
    return given.batch_size or 2, length if given.length else length // 8 * 8 or length


def config_of(name: str, attention: str | None = None) -> Any:
    is_path = os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not os.path.isfile(os.path.join(name, "config.json")):
        raise ConfigError(f"{name} is not a folder with a config.json. Give the model's folder.")
    transformers, chosen = _transformers(), {"attn_implementation": attention} if attention else {}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **chosen)
    except Exception as error:  # from the hub, the JSON parser and each config's own checks
        raise ConfigError(
            f"Cannot read the config of {name!r}: {_briefly(error)}. "
            "Give a Hugging Face name, a folder or module:factory."
        ) from error
    config.get_text_config().use_cache = False
    if getattr(config, "pad_token_id", 0) is None and "Classification" in str(config.architectures):
        config.pad_token_id = 0  # without one, a classifier takes only one row
    return config


def _class(config: Any) -> Any:
    transformers = _transformers()
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    is_seq2seq = config.is_encoder_decoder
    with_head = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM" if is_seq2seq else "MODEL_FOR_CAUSAL_LM"
    mapping = getattr(transformers, f"{with_head}_MAPPING")
    return (mapping if type(config) in mapping else transformers.MODEL_MAPPING)[type(config)]


def random_batch(model: Any, batch_size: int, length: int) -> dict[str, Tensor]:
    config: Any = model.config
    name = str(model.main_input_name)

    def tokens(count: int) -> Tensor:
        return torch.randint(config.get_text_config().vocab_size, (batch_size, count))

    def images(vision: Any) -> Tensor:
        side = vision.image_size if isinstance(vision.image_size, int) else vision.image_size[0]
        return torch.randn(batch_size, vision.num_channels, side, side)

    if name == "input_ids":
        batch = {name: tokens(length)}
        if hasattr(config, "vision_config") and not model.can_generate():  # as CLIP
            batch["pixel_values"] = images(config.vision_config)
    elif name == "pixel_values":
        batch = {name: images(config)}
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


def sample_text() -> str:
    """Python's own documentation: real text that every machine has."""
    from pydoc_data.topics import topics

    # Topics quote each other.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return "\n\n".join(paragraphs)
