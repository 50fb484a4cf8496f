"""The files of a safetensors checkpoint: finding them, and reading one tensor at a time."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_compile.errors import StateError, optional_package

VERSION_KEY, FORMAT_VERSION = "fp8_compile_format", 1
SCRATCH = ".fp8_compile_export_"  # an export writes its files in a folder with this prefix
OF_TRANSFORMERS, OF_DIFFUSERS = "model.safetensors", "diffusion_pytorch_model.safetensors"
NO_CONFIG = "one file"  # in place of a `quant_method`
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_unfinished(folder: Path) -> bool:
    """Whether an export to `folder` was killed, or is still running."""
    return any(folder.glob(f"{SCRATCH}*")) and not (folder / "config.json").exists()


def locate(source: str | os.PathLike[str], *patterns: str) -> Path:
    """A folder as it is; or for a name on the Hugging Face Hub, one with the files that match."""
    if os.path.exists(source) or not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
        return Path(source)
    hub = optional_package("huggingface_hub", f"{source!r} is no folder, and a Hub name")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StateError(f"it is no folder, and the Hub did not give it ({cause})") from error


def json_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StateError(f"its {name} is missing, or is not a JSON object")
    return value


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StateError(f"its {path.name} is not JSON ({error})") from error
    return json_object(data, path.name)


def quantization_config(folder: Path) -> Any:
    if folder.is_file():
        return {"quant_method": NO_CONFIG}
    if is_unfinished(folder):
        raise StateError("its export did not finish, and must be run again")
    config = _read_json(folder / "config.json")
    version = config.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int | float):
        raise StateError(f"its {VERSION_KEY} must be a number, not {version!r}")
    if version != FORMAT_VERSION:
        remedy = "for which fp8_compile needs an upgrade" if version > 1 else "which does not exist"
        raise StateError(f"it has format version {version}, {remedy}")
    if (own := folder / "hf_quant_config.json").exists():  # as ModelOpt writes it
        described = json_object(_read_json(own).get("quantization"), f"{own.name}'s quantization")
        return described | {"quant_method": "modelopt"}
    text = config.get("text_config")
    of_text = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or of_text


class Tensors:
    """Those of a folder, or of one file. `like` has each as a tensor on the meta device."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        self.like: dict[str, Tensor] = {}
        for file in _weight_files(folder):
            with _opened(file) as opened:
                for key in opened.keys():
                    tensor = opened.get_tensor(key)  # the file is mapped, so this reads nothing
                    if key in self.files and not _has_same_bytes(tensor, self.read([key])[key]):
                        both = f"{self.files[key].name} and {file.name}"
                        raise StateError(f"it has {key} twice, with other values in {both}")
                    self.files[key], self.like[key] = file, tensor.to("meta")

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """They map their files. Once they are dropped, those take no more memory."""
        by_file, found = defaultdict(list), dict[str, Tensor]()
        for key in keys:
            by_file[self.files[key]].append(key)
        for file, own in by_file.items():
            with _opened(file) as opened:
                found |= {key: opened.get_tensor(key) for key in own}
        return found


def _weight_files(folder: Path) -> list[Path]:
    """One whole file wins over an index, as in transformers: saving can leave an old one behind."""
    if folder.is_file():
        return [folder]
    names = OF_TRANSFORMERS, OF_DIFFUSERS
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            places = json_object(_read_json(index).get("weight_map"), "weight_map")
            return sorted({folder / each for each in places.values()})
    return [folder / names[0]]  # whose lack is then the error


def _has_same_bytes(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _opened(file: Path) -> Any:
    from safetensors import safe_open

    return safe_open(file, "pt", device="cpu")
