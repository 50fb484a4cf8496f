"""Reading safetensors in the FP8 layout of compressed-tensors into a model."""

import json
import os
import warnings
from collections import defaultdict
from glob import escape
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.errors import ConfigError, Fp8Warning, StateError, optional_package
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names, session
from fp8_compile.storage import schemes
from fp8_compile.storage.export import FORMAT_VERSION, VERSION_KEY, is_unfinished
from fp8_compile.storage.parameters import store

_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


def load_safetensors(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Load an FP8 checkpoint, whose weights become stored weights with the very same bytes.

    Returns the options under which the fp8 backend uses them as they are. A checkpoint that does
    not fit raises, and changes nothing.
    """
    model = names.without_ddp(names.require_module(model, "load_safetensors"))
    safetensors = optional_package("safetensors", "load_safetensors()")
    if any(fsdp.is_distributed(weight) or weight.is_meta for weight in model.parameters()):
        raise ConfigError("load_safetensors() needs real weights. Call to_empty, and shard later.")
    try:
        plain, held = _read(Path(folder))
        plain = _fitted(model, plain, held)
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        cause = error if isinstance(error, StateError | OSError) else repr(error)
        raise StateError(
            f"Cannot load {folder}: {cause}. Give the whole folder of an FP8 compressed-tensors "
            "checkpoint of this model."
        ) from error
    model.load_state_dict(plain, strict=False)
    slots = defaultdict(list)
    keys: dict[int, str] = {}
    for path, module, attribute, weight in names.slots(model):
        slots[id(weight)].append((module, attribute))
        keys |= {id(weight): path} if path in held else {}
    for identity, key in keys.items():
        store(slots[identity], held[key].copy(getattr(*slots[identity][0]).device))
    session.current.invalidate()
    recipes = {escape(key): schemes.recipe_of(each.layout) for key, each in held.items()}
    usual = max(recipes.values(), key=list(recipes.values()).count)
    others = {key: recipe for key, recipe in recipes.items() if recipe != usual}
    return {"recipe": usual, "layer_recipes": others, "only": list(recipes), "convert_head": True}


def _read(folder: Path) -> tuple[dict[str, Tensor], dict[str, Stored]]:
    from safetensors.torch import load_file

    if is_unfinished(folder):
        raise StateError("its export did not finish, and must be run again")
    config = _read_json(folder / "config.json")
    version = config.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int | float):
        raise StateError(f"its {VERSION_KEY} must be a number, not {version!r}")
    if version != FORMAT_VERSION:
        remedy = "for which fp8_compile needs an upgrade" if version > 1 else "which does not exist"
        raise StateError(f"it has format version {version}, {remedy}")
    layouts = schemes.layouts_in(config.get("quantization_config"))
    index = folder / "model.safetensors.index.json"
    places = _read_json(index).get("weight_map") if index.exists() else {}
    files = schemes.json_object(places, "weight_map").values()
    state: dict[str, Tensor] = {}
    for file in sorted(set(files)) or ["model.safetensors"]:
        state |= load_file(folder / file)
    held = {}
    for key in [key.removesuffix("_scale") for key in state if key.endswith(".weight_scale")]:
        held[key] = schemes.stored_from(key, state.pop(key), state.pop(f"{key}_scale"), layouts)
    for key, x in state.items():
        if x.is_floating_point() and x.element_size() == 1:
            raise StateError(f"{key} is FP8, and has no scale")
    if not held:
        raise StateError("it has no FP8 weights")
    if any(key.endswith(_ACTIVATION_SCALES) for key in state):
        message = f"{folder} has fixed scales for activations, which fp8_compile does not use."
        warnings.warn(message, Fp8Warning, stacklevel=3)
    return {key: x for key, x in state.items() if not key.endswith(_ACTIVATION_SCALES)}, held


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StateError(f"its {path.name} is not JSON ({error})") from error
    return schemes.json_object(data, path.name)


def _fitted(model: Any, plain: dict[str, Tensor], held: dict[str, Stored]) -> dict[str, Tensor]:
    """`plain` under the model's own names."""
    state = model.state_dict(keep_vars=True)
    keys = {names.without_wrappers(key): key for key in state}
    own = {key: state[keys[key]] for key in keys}
    if (
        plain.keys() - own.keys()
        and held.keys() <= own.keys()
        and hasattr(model, "from_pretrained")
    ):
        plain = _renamed_by_transformers(model, plain, held)
    shapes = {key: x.shape for key, x in plain.items()} | {k: x.data.shape for k, x in held.items()}
    for key, shape in shapes.items():
        if key not in own or own[key].shape != shape:
            raise StateError(f"the model has no {key} of shape {tuple(shape)}")
    given = {id(own[key]) for key in shapes}  # a tied weight is written once
    for key, x in own.items():
        if id(x) not in given:
            raise StateError(f"it lacks {key}")
    return {keys[key]: x for key, x in plain.items()}


def _renamed_by_transformers(
    model: Any, plain: dict[str, Tensor], held: dict[str, Stored]
) -> dict[str, Tensor]:
    """Convert a checkpoint as transformers would, which for example stacks separate experts."""
    zeros = {
        key: x.data.new_zeros([], dtype=model.dtype).expand_as(x.data) for key, x in held.items()
    }
    config = type(model.config).from_dict(model.config.to_dict())
    vars(config).pop("quantization_config", None)
    try:
        twin, problems = type(model).from_pretrained(
            None,
            config=config,
            state_dict=plain | zeros,
            dtype=model.dtype,
            output_loading_info=True,
        )
    except RuntimeError as error:
        raise StateError("its tensors have other shapes than the model's") from error
    for kind in ("missing_keys", "unexpected_keys"):
        if problems[kind]:
            raise StateError(f"it has {kind.replace('_', ' ')}, such as {min(problems[kind])}")
    return {key: x for key, x in twin.state_dict().items() if key not in held}
