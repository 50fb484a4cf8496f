"""Putting an export's files in their folder, so that a killed export can be told and run again."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fp8_compile.checkpoints import companions, folders
from fp8_compile.checkpoints.exporting.copies import shallow_copy
from fp8_compile.checkpoints.folders import SCRATCH, is_unfinished
from fp8_compile.errors import ConfigError
from fp8_compile.storage.renaming import is_from_transformers

_MOVED = "moved"  # in the scratch folder, with a mark for each file that has been moved out


def is_from_diffusers(model: Any) -> bool:
    return hasattr(model, "save_config") and hasattr(model, "register_to_config")


def require_new(folder: Path) -> None:
    weights = set(folder.glob("*.safetensors")) - _left_behind(folder)
    if folder.is_file() or weights or (folder / "config.json").exists():
        raise ConfigError(f"{folder} is a file, or holds a model already. Export to a new folder.")


def write(model: Any, state: Mapping[str, Tensor], described: Any, folder: Path) -> None:
    """`state` as it is, and the model's config with the `quantization_config` `described`."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_scratch(folder)
    try:
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=folder))
        _save(model, state, written := scratch / "files")
        path = written / "config.json"
        config = json.loads(path.read_bytes()) if path.exists() else {}
        config |= {"quantization_config": described, folders.VERSION_KEY: folders.FORMAT_VERSION}
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        for name, content in companions.tokenizer_for(model, folder).items():
            (written / name).parent.mkdir(exist_ok=True)
            (written / name).write_bytes(content)
        files = sorted(written.iterdir(), key=path.__eq__)  # the config last, which ends the export
        if (folder / companions.GENERATION).exists():  # the user's own
            files = [file for file in files if file.name != companions.GENERATION]
        (scratch / _MOVED).mkdir()
        for file in files:
            (scratch / _MOVED / file.name).touch()
            os.replace(file, folder / file.name)
    finally:
        _remove_scratch(folder)


def _save(model: Any, state: Mapping[str, Tensor], folder: Path) -> None:
    from safetensors.torch import save_file

    folder.mkdir()
    if is_from_transformers(model):
        twin = shallow_copy(model, config=copy.deepcopy(model.config))  # saving writes to that
        twin.save_pretrained(folder, state_dict=_unshared(state), save_original_format=False)
        return
    if is_from_diffusers(model):
        model.save_config(folder)
    name = folders.OF_DIFFUSERS if is_from_diffusers(model) else folders.OF_TRANSFORMERS
    copies = {key: x.detach().cpu().contiguous().clone() for key, x in state.items()}  # untied
    save_file(copies, folder / name, {"format": "pt"})


def _unshared(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers drops a tensor's second name, even where the config will not tie it again."""
    first = {x.data_ptr(): key for key, x in reversed(list(state.items()))}
    return {key: x if first[x.data_ptr()] == key else x.clone() for key, x in state.items()}


def _left_behind(folder: Path) -> set[Path]:
    """The files that an unfinished export has put in `folder`."""
    marks = folder.glob(f"{SCRATCH}*/{_MOVED}/*") if is_unfinished(folder) else ()
    return {folder / mark.name for mark in marks}


def _remove_scratch(folder: Path) -> None:
    for file in _left_behind(folder):
        shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
    for scratch in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(scratch)
