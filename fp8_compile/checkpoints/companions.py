"""What lies beside a model's weights and belongs to it: sampling settings, and its tokenizer."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fp8_compile.storage.renaming import is_from_transformers

GENERATION = "generation_config.json"
# A tokenizer's or a processor's. They are no use apart, so two sets are never mixed.
PATTERNS = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "*.tiktoken", "chat_template.*", "*processor_config.json",
    "tekken.json", "tokenization_*.py", "*processing_*.py", "additional_chat_templates/*.jinja",
)  # fmt: skip
_KEPT = "_fp8_tokenizer_files"  # the attribute in which a loaded model keeps them
_GIVEN = "_fp8_generation_config"  # and the settings that a load gave it, with the file's values


def _tokenizer_files(folder: Path) -> Iterable[Path]:
    return sorted({path for each in PATTERNS for path in folder.glob(each) if path.is_file()})


def _read(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in _tokenizer_files(folder)}


class Companions:
    """Those in a checkpoint's folder. They are read at once, as the folder may not last."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.files, self.generation = _read(folder), None
        own = getattr(model, "generation_config", None) if is_from_transformers(model) else None
        given, untouched = getattr(model, _GIVEN, (None, dict[str, Any]()))
        # Settings that the user has loaded or made stay. The default only repeats the config.
        has_file = (folder / GENERATION).exists()
        if own is None or not (own is given or (own._from_model_config and has_file)):
            return
        default = type(own).from_model_config(model.config)
        self.generation = type(own).from_pretrained(folder) if has_file else default
        before = untouched if own is given else default.to_dict()
        self.untouched = self.generation.to_dict()
        for key, value in own.to_dict().items():
            if value != before.get(key):  # the user has set it
                setattr(self.generation, key, getattr(own, key))

    def give_to(self, model: Any) -> None:
        setattr(model, _KEPT, self.files)
        if self.generation is not None:
            model.generation_config = self.generation
            setattr(model, _GIVEN, (self.generation, self.untouched))


def tokenizer_for(model: Any, destination: Path) -> dict[str, bytes]:
    """The files that were beside the weights of `model`, unless `destination` has its own."""
    if _tokenizer_files(destination):
        return {}
    if hasattr(model, _KEPT):
        return dict(getattr(model, _KEPT))
    source = model.name_or_path if is_from_transformers(model) else ""
    if source and not Path(source).is_dir():
        from huggingface_hub import try_to_load_from_cache

        revision, config = getattr(model.config, "_commit_hash", None), None
        with contextlib.suppress(ValueError):  # it is neither a folder nor a name on the Hub
            config = try_to_load_from_cache(source, "config.json", revision=revision)
        source = Path(config).parent if isinstance(config, str) else ""
    return _read(Path(source)) if source else {}
