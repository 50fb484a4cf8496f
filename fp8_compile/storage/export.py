"""Writing a model as safetensors in the FP8 layout of compressed-tensors."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.config import Config, parse_options
from fp8_compile.errors import ConfigError, Fp8Warning, optional_package
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names
from fp8_compile.storage import schemes
from fp8_compile.storage.parameters import choose_weights, dequantize_state_dict
from fp8_compile.storage.weight import StoredWeight

VERSION_KEY, FORMAT_VERSION = "fp8_compile_format", 1
# Files are written in a folder with this prefix, which keeps a mark for each that it moves out.
_SCRATCH, _MOVED = ".fp8_compile_export_", "moved"


def export_safetensors(
    model: nn.Module,
    folder: str | os.PathLike[str],
    options: Mapping[str, Any] | Config | None = None,
) -> None:
    """Write the model for the tools that read compressed-tensors. The model is not changed.

    Weights stored in FP8 are written as they are. If there are none, or if `options` are given,
    plain ones are quantised as `quantize_parameters` would.
    """
    model = names.without_ddp(names.require_module(model, "export_safetensors"))
    folder = Path(folder)
    optional_package("safetensors", "export_safetensors()")
    _check(model, folder)
    held = _quantized(model, options)
    fp8: dict[str, Tensor] = {}
    for name, each in held.items():
        fp8[f"{name}.weight"], fp8[f"{name}.weight_scale"] = schemes.tensors_of(each)
    rest = {names.without_wrappers(key): x for key, x in model.state_dict().items()}
    state = dequantize_state_dict({key: x for key, x in rest.items() if key not in fp8}) | fp8
    plain = [name for name, module, _ in _layers(model) if isinstance(module, nn.Linear)]
    described = schemes.describe(
        {name: each.layout for name, each in held.items()}, [n for n in plain if n not in held]
    )
    folder.mkdir(parents=True, exist_ok=True)
    _remove_scratch(folder)
    try:
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
        written = _write(model, state, set(fp8), scratch / "files")
        path = written / "config.json"
        config = json.loads(path.read_bytes()) if path.exists() else {}
        config |= {"quantization_config": described, VERSION_KEY: FORMAT_VERSION}
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        files = sorted(written.iterdir(), key=path.__eq__)  # the config last, which ends the export
        (scratch / _MOVED).mkdir()
        for file in files:
            (scratch / _MOVED / file.name).touch()
            os.replace(file, folder / file.name)
    finally:
        _remove_scratch(folder)


def is_unfinished(folder: Path) -> bool:
    """Whether an export to `folder` was killed, or is still running."""
    return any(folder.glob(f"{_SCRATCH}*")) and not (folder / "config.json").exists()


def _left_behind(folder: Path) -> set[Path]:
    """The weights that an unfinished export has put in `folder`, with their index."""
    marks = folder.glob(f"{_SCRATCH}*/{_MOVED}/*.safetensors*") if is_unfinished(folder) else ()
    return {folder / mark.name for mark in marks}


def _remove_scratch(folder: Path) -> None:
    for file in _left_behind(folder):
        file.unlink(missing_ok=True)
    for scratch in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch)


def _check(model: nn.Module, folder: Path) -> None:
    weights = set(folder.glob("*.safetensors")) - _left_behind(folder)
    if folder.is_file() or weights or (folder / "config.json").exists():
        raise ConfigError(f"{folder} is a file, or holds a model already. Export to a new folder.")
    for name, weight in model.named_parameters():
        if fsdp.is_distributed(weight) or weight.is_meta:
            raise ConfigError(
                f"{name!r} is sharded, or on the meta device. Load a full state dict into a plain "
                "copy of the model, and export that."
            )
        if names.Name(name).is_adapter:
            raise ConfigError(
                f"{name!r} is a low-rank adapter. Load the adapters onto a plain copy of the base "
                "model, and export what merge_and_unload() returns."
            )


def _layers(model: nn.Module) -> list[tuple[str, nn.Module, Tensor]]:
    return [
        (path.removesuffix(".weight"), module, weight)
        for path, module, attribute, weight in names.slots(model)
        if attribute == "weight" and module is not model
    ]


def _quantized(model: nn.Module, options: Mapping[str, Any] | Config | None) -> dict[str, Stored]:
    layouts: dict[int, Layout] = {
        id(weight): weight.held.layout
        for weight in model.parameters()
        if isinstance(weight, StoredWeight)
    }
    if options is not None or not layouts:
        chosen, _ = choose_weights(model, parse_options(options)[0])
        layouts |= {id(getattr(*slots[0])): layout for slots, layout in chosen}
    held: dict[str, Stored] = {}
    others: list[str] = []
    stacks = [
        f"{path} is a stack of experts"
        for path, _, attribute, weight in names.slots(model)
        if isinstance(weight, StoredWeight) and weight.dim() == 3 and attribute != "weight"
    ]
    for name, module, weight in _layers(model):
        if (layout := layouts.get(id(weight))) is None:
            continue
        if not schemes.has_scheme(layout):
            raise ConfigError(
                f"compressed-tensors has no layout for {name}: {layout.format.name} with "
                f"{layout.granularity} scales. Use a named recipe and flavor='ocp'."
            )
        if not isinstance(module, nn.Linear):
            others.append(f"{name} is a {type(module).__name__}, not an nn.Linear")
        elif weight.shape[0] == 1:  # as a shared expert's gate
            others.append(f"{name} has one output, and vLLM builds such gates in high precision")
        elif layout.scheme.is_e8m0 and weight.shape[1] % layout.block[1]:
            others.append(f"{name} has {weight.shape[1]} inputs, which are not whole MX blocks")
        else:
            if isinstance(weight, StoredWeight) and weight.views:
                weight = weight.dequantize().contiguous()
            is_stored = isinstance(weight, StoredWeight)
            stored = weight.held if is_stored else Stored.of(weight.detach(), layout)  # type: ignore[attr-defined]
            held[name] = stored.copy(torch.device("cpu"))
    others += stacks
    if not held:
        why = others[0] if others else "the options choose no nn.Linear"
        raise ConfigError(f"No layer can be exported in FP8: {why}. Save in high precision.")
    if others:
        message = f"{len(others)} layers are written in high precision. For example, {others[0]}."
        warnings.warn(message, Fp8Warning, stacklevel=3)
    return held


def _write(model: Any, state: dict[str, Tensor], fp8_keys: set[str], scratch: Path) -> Path:
    from safetensors import safe_open
    from safetensors.torch import save_file

    scratch.mkdir()
    if not hasattr(model, "save_pretrained"):
        copies = {key: x.detach().cpu().contiguous().clone() for key, x in state.items()}  # untied
        save_file(copies, scratch / "model.safetensors", {"format": "pt"})
        return scratch
    model.save_pretrained(scratch / "published", state_dict=dict(state))
    files = (scratch / "published").glob("*.safetensors")
    if fp8_keys <= {key for file in files for key in safe_open(file, "pt").keys()}:
        return scratch / "published"
    # transformers has renamed or cut up FP8 layers, to match this architecture's first checkpoints.
    model.save_pretrained(scratch / "own", state_dict=state, save_original_format=False)
    return scratch / "own"
