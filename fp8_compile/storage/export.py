"""Writing a model as safetensors, in an FP8 layout that servers load."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.config import Config, parse_options
from fp8_compile.errors import (
    ConfigError,
    Fp8Error,
    Fp8Warning,
    StateError,
    optional_package,
    require_choice,
)
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names
from fp8_compile.storage import renaming, schemes, servable, writing
from fp8_compile.storage.checkpoint import ORIGIN
from fp8_compile.storage.parameters import choose_weights
from fp8_compile.storage.schemes import COMPRESSED_TENSORS, FP8
from fp8_compile.storage.whole import whole_state

Options = Mapping[str, Any] | Config | None
State = dict[str, Tensor]
_BLOCKS = Layout.parse("e4m3fn 128x128 exact N 1x1")


def export_safetensors(
    model: nn.Module,
    folder: str | os.PathLike[str],
    options: Options = None,
    *,
    layout: str = COMPRESSED_TENSORS,
) -> None:
    """Write the model in the `layout` "compressed-tensors" or "fp8". The model is not changed.

    Weights stored in FP8 are written as they are. If there are none, or if `options` are given,
    plain ones are quantised as `quantize_parameters` would. On a sharded model all ranks call it.
    """
    model = names.without_ddp(names.require_module(model, "export_safetensors"))
    require_choice("layout", layout, (COMPRESSED_TENSORS, FP8))
    optional_package("safetensors", "export_safetensors()")
    writing.require_new(Path(folder))
    for each in fsdp.managed_parameters(model):
        each.reshard()
    _check(model)
    state = whole_state(model)
    if not any(map(fsdp.is_distributed, model.parameters())):
        _Export(model, state, layout).write(Path(folder), options)
        return
    failure: list[Any] = [None]
    try:
        if dist.get_rank() == 0:
            _Export(model, state, layout).write(Path(folder), options)
    except Exception as error:
        failure = [f"The export failed on rank 0: {error}"]
        raise
    finally:
        dist.broadcast_object_list(failure)
    if failure[0]:
        raise Fp8Error(failure[0])


def _check(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if fsdp.splits_within(weight) or weight.is_meta:
            raise ConfigError(
                f"{name!r} is sharded by columns, or on the meta device. Load a full state dict "
                "into a plain copy of the model, and export that."
            )
        if names.Name(name).is_adapter:
            raise ConfigError(
                f"{name!r} is a low-rank adapter. Load the adapters onto a plain copy of the base "
                "model, and export what merge_and_unload() returns."
            )


class _Export:
    def __init__(self, model: nn.Module, state: dict[str, Any], method: str) -> None:
        self.model, self.state, self.method = model, state, method
        origin = getattr(model, ORIGIN, {})
        self.origin: dict[str, Any] = origin if origin.get("method") == method else {}
        self.weights = {
            path: (module, weight)
            for path, module, attribute, weight in names.slots(model)
            if module is not model and path in state
            if attribute == "weight" or names.is_expert_stack(path, module, weight)
        }

    def write(self, folder: Path, options: Options) -> None:
        held = self._held(options)
        dtypes = {path: weight.dtype for path, _, _, weight in names.slots(self.model)}
        plain = {
            key: x.values().to(dtypes[key]) if isinstance(x, Stored) else x
            for key, x in self.state.items()
            if key not in held
        }
        arrange = self._as_fp8 if self.method == FP8 else self._as_compressed_tensors
        writing.write(self.model, *arrange(held, plain), folder)
        if writing.is_from_diffusers(self.model):
            warnings.warn(
                "diffusers has no loader for FP8 weights with scales. Read this export with "
                "fp8_compile.load_safetensors(); for from_pretrained(), use save_pretrained().",
                Fp8Warning,
                stacklevel=3,
            )

    def _layouts(self, options: Options) -> dict[str, Layout]:
        found = {k: x.layout for k in self.weights if isinstance(x := self.state[k], Stored)}
        if options is None and found:
            return found
        usual = {"recipe": "blockwise"} if self.method == FP8 else {}
        given = usual | dict(options or {}) if isinstance(options, Mapping | None) else options
        config, _ = parse_options(given)
        chosen = {id(getattr(*slots[0])): x for slots, x in choose_weights(self.model, config)[0]}
        return found | {k: chosen[id(w)] for k, (_, w) in self.weights.items() if id(w) in chosen}

    def _held(self, options: Options) -> dict[str, Stored]:
        """The weights to write in FP8. It warns of those that were meant to be, and cannot."""
        layouts, published = self._layouts(options), self.origin.get("weights", ())
        for key, layout in layouts.items():
            is_cut_up = key in published and layout.granularity == "1x128"  # see `_published`
            if not (schemes.has_scheme(layout, self.method) or is_cut_up):
                remedy = (
                    "a named recipe" if self.method != FP8 else "the default layout, or blockwise"
                )
                raise ConfigError(
                    f"{self.method} has no layout for {_layer(key)}: {layout.format.name} with "
                    f"{layout.granularity} scales. Use {remedy} and flavor='ocp'."
                )
        shapes = {key: (module, tuple(x.shape)) for key, (module, x) in self.weights.items()}
        takes_stacks = self.method == FP8
        published = [key for key in published if takes_stacks or len(shapes[key][1]) == 2]
        stacked = [k for k in layouts if renaming.stays_stacked(self.model, k, shapes[k][1])]
        refused = servable.objections(shapes, layouts, takes_stacks, published, stacked)
        examples = list(
            {why: f"{_layer(k)} {why}" for k, why in reversed(refused.items())}.values()
        )
        if len(refused) == len(layouts):
            why = examples[0] if examples else "the options choose no nn.Linear"
            raise ConfigError(f"No layer can be exported in FP8: {why}. Or save in high precision.")
        if refused:
            message = (
                f"{len(refused)} layers are written in high precision: {'. '.join(examples[:4])}."
            )
            warnings.warn(message, Fp8Warning, stacklevel=4)
        return {
            key: x if isinstance(x := self.state[key], Stored)
            else Stored.of(x, layout).copy(torch.device("cpu"))
            for key, layout in layouts.items() if key not in refused
        }  # fmt: skip

    def _as_compressed_tensors(self, held: dict[str, Stored], plain: State) -> tuple[State, Any]:
        # vLLM would round joined layers again to share one scale, but keeps a scale for each row.
        by_tensor = [key for key, x in held.items() if x.layout.has_one_scale]
        scales = ({float(held[key].descales) for key in each} for each in servable.fused(by_tensor))
        repeats, fp8 = any(len(each) > 1 for each in scales), {}
        for key, x in held.items():
            scale = x.split().descales if repeats and x.layout.has_one_scale else x.descales
            fp8[key] = x.data.view(torch.float8_e4m3fn)
            is_number = x.layout.has_one_scale and not repeats
            fp8[f"{key}_scale"] = scale.reshape(1) if is_number else scale.contiguous()
        published = renaming.as_published(self.model, plain | fp8)
        linears = (
            key for key, (module, _) in self.weights.items() if isinstance(module, nn.Linear)
        )
        layouts = {_layer(key): x.layout for key, x in held.items()}
        described = schemes.describe(
            layouts, [_layer(k) for k in linears if k not in held], repeats
        )
        # Its loader finds FP8 layers by the model's own names.
        return published if fp8.keys() <= published.keys() else plain | fp8, described

    def _as_fp8(self, held: dict[str, Stored], plain: State) -> tuple[State, Any]:
        kept = [key for key in self.weights if key not in held and key in plain]
        kept = [key for key in kept if not isinstance(self.weights[key][0], nn.Embedding)]
        layers = [key.rpartition(".")[0] for key in kept]
        if not self.origin.get("has_own_names") and (published := self._published(held)):
            renamed = renaming.as_published(self.model, {key: plain[key] for key in kept})
            layers += map(_layer, renamed)
            held, plain = published, renaming.as_published(self.model, plain)
        state, are_powers = dict(plain), True
        for key, x in held.items():
            if x.layout.granularity != _BLOCKS.granularity:
                raise ConfigError(
                    f"{_layer(key)} has been trained with a scale for each row, since its experts "
                    "are not whole blocks of 128. Export a plain copy of the model."
                )
            if key in self.origin.get("flipped", ()):
                x = Stored(x.data.mT.contiguous(), x.descales.mT, x.layout)
            is_beside = self.origin.get("is_called_scale") and key.endswith(".weight")
            name = f"{_layer(key)}.scale" if is_beside else f"{key}_scale_inv"
            state[key], state[name] = x.data.view(torch.float8_e4m3fn), self._scales(x.descales)
            are_powers &= bool((torch.frexp(x.descales).mantissa == 0.5).all())
        scale_fmt = self.origin.get("scale_fmt") if are_powers else None
        return state, schemes.describe_fp8(list(dict.fromkeys(layers)), scale_fmt)

    def _published(self, held: dict[str, Stored]) -> dict[str, Stored] | None:
        """Under the first checkpoints' names, with single experts; None if they cannot be so."""
        convert, pieces = functools.partial(renaming.as_published, self.model), dict[str, Stored]()
        for key, x in held.items():
            try:
                own = renaming.convert_stored(convert, {key: x})
            except (StateError, RuntimeError):
                return None
            if own.keys() & pieces.keys():  # they would have to be joined
                return None
            # Gate and up, once apart, each have whole blocks again.
            pieces |= {
                name: renaming.regrouped(y.data, y.descales, _BLOCKS)
                if y.layout.block[0] == 1
                else y
                for name, y in own.items()
            }
        return pieces

    def _scales(self, descales: Tensor) -> Tensor:
        """In the dtype that they were loaded from, if that loses nothing."""
        dtype = getattr(torch, self.origin.get("scale_dtype", "float32"))
        narrow = descales.to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype)
        is_exact = torch.equal(narrow.float(), descales)
        return (narrow.view(dtype) if is_exact else descales).contiguous()


def _layer(key: str) -> str:
    return key.removesuffix(".weight")
