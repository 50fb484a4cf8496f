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
ORIGIN = "_fp8_checkpoint"  # the attribute in which a loaded model keeps `Checkpoint.origin`
CONFIG_KEYS = "quantization_config", "compression_config"
# The bytes of a weight, as torchao and Quanto name them: `_weight_qdata` and `weight._data`.
_BYTES = re.compile(r"(.*\.|)(?:_(\w+)_(qdata)|weight\._(data))")
_PICKLES = ".bin", ".pt", ".pth", ".ckpt"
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


def read_config(folder: Path) -> dict[str, Any]:
    """Its `config.json`, if this release can read the checkpoint. One file has none."""
    if folder.is_file():
        return {"quantization_config": {"quant_method": NO_CONFIG}}
    if is_unfinished(folder):
        raise StateError("its export did not finish, and must be run again")
    config = _read_json(folder / "config.json")
    version = config.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int | float):
        raise StateError(f"its {VERSION_KEY} must be a number, not {version!r}")
    if version != FORMAT_VERSION:
        remedy = "for which fp8_compile needs an upgrade" if version > 1 else "which does not exist"
        raise StateError(f"it has format version {version}, {remedy}")
    return config


def quantization_config(folder: Path, config: dict[str, Any]) -> Any:
    text = config.get("text_config")
    places = [config, text] if isinstance(text, dict) else [config]
    given = (each.get(key) for each in places for key in CONFIG_KEYS)
    described = next(filter(None, given), None)
    if isinstance(described, dict) and described.get("quant_method"):
        return described
    if (own := folder / "hf_quant_config.json").exists():  # as ModelOpt writes it
        return _read_json(own) | {"quant_method": "modelopt"}
    is_modelopts = isinstance(described, dict) and described.keys() & {"quantization", "quant_algo"}
    return described | {"quant_method": "modelopt"} if is_modelopts and described else described


class Tensors:
    """Those of a folder, or of one file. `like` has each as a tensor on the meta device."""

    def __init__(self, folder: Path) -> None:
        self.places: dict[str, tuple[Path, str]] = {}  # its file, and its name in there
        self.like: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        for file in _weight_files(folder):
            with _opened(file) as opened:
                self.metadata |= opened.metadata() or {}
                for name in opened.keys():
                    tensor = opened.get_tensor(name)  # the file is mapped, so this reads nothing
                    if name in self.like and not _has_same_bytes(tensor, self.read([name])[name]):
                        both = f"{self.places[name][0].name} and {file.name}"
                        raise StateError(f"it has {name} twice, with other values in {both}")
                    self.places[name], self.like[name] = (file, name), tensor.to("meta")
        self._use_usual_names()

    def _use_usual_names(self) -> None:
        """Most tools call a weight's bytes by its own name, and add `_scale` for its scales."""
        for name in list(self.like):
            layer = name.removesuffix("weight_packed")
            if f"{layer}weight_global_scale" in self.like and f"{layer}weight" not in self.like:
                self._rename(name, f"{layer}weight")  # compressed-tensors' NVFP4
            elif found := _BYTES.fullmatch(name):
                layer, weight, suffix = found[1], found[2], found[3] or found[4]
                key = layer + (weight or "weight")
                if key in self.like:
                    raise StateError(f"it has {key} twice, also as {name}")
                scale = name.removesuffix(suffix) + "scale"
                for old, new in ((name, key), (scale, f"{key}_scale")):
                    if old in self.like:
                        self._rename(old, new)

    def _rename(self, old: str, new: str) -> None:
        self.places[new], self.like[new] = self.places.pop(old), self.like.pop(old)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """They map their files. Once they are dropped, those take no more memory."""
        by_file, found = defaultdict(list), dict[str, Tensor]()
        for key in keys:
            by_file[self.places[key][0]].append(key)
        for file, own in by_file.items():
            with _opened(file) as opened:
                found |= {key: opened.get_tensor(self.places[key][1]) for key in own}
        return found


def _weight_files(folder: Path) -> list[Path]:
    """One whole file wins over an index, as in transformers: saving can leave an old one behind."""
    if folder.is_file():
        if folder.suffix in (".gguf", *_PICKLES):
            raise StateError(f"it is a {folder.suffix} file, and only safetensors are read")
        return [folder]
    names = OF_TRANSFORMERS, OF_DIFFUSERS
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            places = json_object(_read_json(index).get("weight_map"), "weight_map")
            for key, file in {str(x): (key, x) for key, x in places.items()}.values():
                if not (isinstance(file, str) and (folder / file).is_file()):
                    raise StateError(f"its index puts {key} in {file!r}, which is missing")
            return sorted({folder / each for each in places.values()})
    if others := sorted(x.name for x in folder.iterdir() if x.suffix in _PICKLES):
        raise StateError(f"it has {others[0]} but no {names[0]}, and only safetensors are read")
    return [folder / names[0]]  # whose lack is then the error


def _has_same_bytes(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _opened(file: Path) -> Any:
    from safetensors import safe_open

    return safe_open(file, "pt", device="cpu")
