"""A model's weights in an FP8 layout that servers load: as files, or one tensor at a time."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.checkpoints import schemes
from fp8_compile.checkpoints.exporting import adapters, rounding, servable, targets, whole, writing
from fp8_compile.checkpoints.exporting.packed import Packer
from fp8_compile.checkpoints.exporting.publishing import Publisher
from fp8_compile.checkpoints.folders import ORIGIN
from fp8_compile.checkpoints.rearranging import convert_stored, regrouped
from fp8_compile.checkpoints.schemes import COMPRESSED_TENSORS, FP8, NVFP4, WEIGHT_ONLY
from fp8_compile.config import Config, parse_options
from fp8_compile.errors import ConfigError, Fp8Error, Fp8Warning, optional_package, require_choice
from fp8_compile.numerics.auto import AUTO
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names
from fp8_compile.storage import renaming
from fp8_compile.storage.parameters import choose_weights, reshard
from fp8_compile.storage.weight import StoredWeight

Options = Mapping[str, Any] | Config | None
_BLOCKS = Layout.parse("e4m3fn 128x128 exact N 1x1")
_ROWS = Layout.parse("e4m3fn row exact N 1x1")
_LOAD_AGAIN = (
    "Load the base model with plain weights, or an FP8 checkpoint with load_safetensors(); then "
    "add any adapters, and export that."
)


def export_safetensors(
    model: nn.Module,
    folder: str | os.PathLike[str],
    options: Options = None,
    *,
    layout: str = COMPRESSED_TENSORS,
) -> None:
    """Write the model in the `layout` "compressed-tensors" or "fp8". The model is not changed.

    Weights stored in FP8 are written as they are. If there are none, or if `options` are given,
    plain ones are quantised as `quantize_parameters` would, but for the default's row scales on
    experts. PEFT's adapters are merged. On a sharded model all ranks call it.
    """
    model = names.require_module(model, "export_safetensors")
    optional_package("safetensors", "export_safetensors()")
    writing.require_new(Path(folder))
    export = _Export(model, options, layout)
    is_sharded = any(map(fsdp.is_distributed, model.parameters()))
    writes = not is_sharded or dist.get_rank() == 0
    state = {name: tensor.cpu() for name, tensor in export.tensors() if writes}
    failure: list[Any] = [None]
    try:
        if writes:
            writing.write(export.model, state, export.describe(), Path(folder))
    except Exception as error:
        failure = [f"The export failed on rank 0: {error}"]
        raise
    finally:
        if is_sharded:
            dist.broadcast_object_list(failure)
    if failure[0]:
        raise Fp8Error(failure[0])
    if writing.is_from_diffusers(export.model):
        warnings.warn(
            "diffusers has no loader for FP8 weights with scales. Read this export with "
            "fp8_compile.load_safetensors(); for from_pretrained(), use save_pretrained().",
            Fp8Warning,
            stacklevel=2,
        )


def export_weights(
    model: nn.Module, options: Options = None, *, layout: str = COMPRESSED_TENSORS
) -> Iterator[tuple[str, Tensor]]:
    """The names and tensors that `export_safetensors` would write, each made as it is asked for.

    They lie on the model's device, and may share its memory: use each before the model trains on.
    On a sharded model all ranks go through all of them, and each rank gets them whole.
    """
    return _Export(names.require_module(model, "export_weights"), options, layout).tensors()


class _Export:
    """Decides from names and shapes alone, so every export of one model has the same config."""

    def __init__(self, model: nn.Module, options: Options, method: str) -> None:
        require_choice("layout", method, (COMPRESSED_TENSORS, FP8))
        by_fsdp = {id(each.sharded): each.shard_dim for each in reshard(model).values()}
        self.unwrapped = adapters.unwrap(names.unwrapped(model))
        self.model, self.method = self.unwrapped.model, method
        _check(self.model, by_fsdp)
        origin = getattr(self.model, ORIGIN, {})
        self.origin: dict[str, Any] = origin if origin.get("method") == method else {}
        self.state = _saved_state(self.model)
        wanted = {k: NVFP4 if x.format.bits == 4 else x for k, x in self._wanted(options).items()}
        proven = set(self.origin.get("weights", ()))
        has_new_stacks = any(self.state[key].dim() == 3 for key in wanted.keys() - proven)
        self.publisher = Publisher(self.model, method, cuts_stacks=has_new_stacks)
        self.groups = self.publisher.groups(self.state)
        self.weights = self._weights(wanted)
        self.layouts = self._servable(wanted, proven)
        # vLLM would round joined layers again to share one scale, but keeps a scale for each row.
        by_tensor = {k: self.weights[k] for k, x in self.layouts.items() if x.has_one_scale}
        self.repeats_scales = bool(servable.joined(by_tensor)) or any(
            len(each.published) > 1 or servable.is_by_head(key) for key, each in by_tensor.items()
        )
        self.has_power_scales = True  # so far
        packed = {key: self.weights[key] for key, x in self.layouts.items() if x == NVFP4}
        self.packer = Packer(packed, self._sources, origin.get("global_scales", {}))
        servable.warn_of_nvfp4_experts(self.model, [k for k, x in packed.items() if x.is_stack])

    def _wanted(self, options: Options) -> dict[str, Layout]:
        """The weights that are stored in FP8, or that the options choose."""
        slots = {
            path: weight for path, module, attribute, weight in names.slots(self.model)
            if module is not self.model and path in self.state
            if attribute == "weight" or names.is_expert_stack(path, module, weight)
        }  # fmt: skip
        shards = {key: fsdp.local(weight) for key, weight in slots.items()}
        found = {
            key: _layout(x, slots[key]) for key, x in shards.items() if isinstance(x, StoredWeight)
        }
        if options is None and found:
            return found
        config, _ = parse_options(options)
        is_named = isinstance(options, Config) or "recipe" in (options or {})
        if self.method == FP8 and (config.recipe == AUTO or not is_named):
            config = replace(config, recipe="blockwise")  # the only one that this layout holds
        plain, _ = choose_weights(self.model, config, is_for_export=True)
        chosen = {id(getattr(*each[0])): x for each, x in plain}
        for key, weight in slots.items():
            if layout := chosen.get(id(weight)):
                needs_rows = weight.dim() == 3 and self.method != FP8 and layout.has_block_scales
                needs_rows &= layout.format.bits == 8
                found[key] = replace(_ROWS, format=layout.format) if needs_rows else layout
        return found

    def _weights(self, wanted: Mapping[str, Layout]) -> dict[str, servable.Weight]:
        group_of, found = {key: group for group in self.groups for key in group}, {}
        for key, module, attribute, tensor in names.slots(self.model):
            is_stack = names.is_expert_stack(key, module, tensor)
            if module is not self.model and (is_stack or attribute == "weight"):
                group = {each: self.state.get(each, tensor) for each in group_of.get(key, [key])}
                published = self.publisher.shapes(group)
                carries = key in wanted and self.publisher.carries_scales(key, published)
                found[key] = servable.Weight(module, tensor, is_stack, published, carries)
        return found

    def _servable(self, wanted: dict[str, Layout], proven: set[str]) -> dict[str, Layout]:
        """The weights to write in FP8. It warns of those that were meant to be, and cannot."""
        for key, layout in wanted.items():
            is_cut_up = self.weights[key].is_stack and layout.granularity == "1x128"
            is_mended = is_cut_up and key in proven and self.method == FP8  # by `_in_blocks`
            if not (schemes.has_scheme(layout, self.method) or is_mended):
                remedy = (
                    "a named recipe" if self.method != FP8 else "the default layout, or blockwise"
                )
                raise ConfigError(
                    f"{self.method} has no layout for {_layer(key)}: {layout.format.name} with "
                    f"{layout.granularity} scales. Use {remedy} and flavor='ocp'."
                )
        if self.method == FP8 and not proven:
            renamed = self.publisher.shapes(self.state).keys() - self.state.keys()
            servable.check_fp8_layout(self.model, renamed)
        refused = servable.objections(self.model, self.weights, wanted, self.method, self.origin)
        examples = list(
            {why: f"{_layer(k)} {why}" for k, why in reversed(refused.items())}.values()
        )
        if len(refused) == len(wanted):
            why = examples[0] if examples else "the options choose no nn.Linear"
            raise ConfigError(f"No layer can be exported in FP8: {why}. Or save in high precision.")
        if refused:
            message = (
                f"{len(refused)} layers are written in high precision: {'. '.join(examples[:4])}."
            )
            warnings.warn(message, Fp8Warning, stacklevel=4)
        return {key: layout for key, layout in wanted.items() if key not in refused}

    def describe(self) -> dict[str, Any]:
        """The `quantization_config`, once the `tensors` have been made."""
        layers = targets.Layers(self.model, self.weights, self.layouts)
        if self.method == FP8:
            scale_fmt = self.origin.get("scale_fmt") if self.has_power_scales else None
            return schemes.describe_fp8(layers.not_converted(), layers.ignored(), scale_fmt)
        kinds = defaultdict(list)
        for key, layout in self.layouts.items():
            # vLLM takes an expert's scales for rows only beside scales for tokens.
            is_expert = self.weights[key].is_stack or ".experts." in key
            kind = "row" if is_expert and layout.has_one_scale else layout.granularity
            lacks_scale = layout == NVFP4 and key not in self.packer.with_input_scales
            kinds[WEIGHT_ONLY if lacks_scale else kind].append(key)
        return schemes.describe(layers.targets(kinds), layers.ignore(), self.repeats_scales)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for group in self.groups:
            made = self._in_fp8(group) if group[0] in self.layouts else self._plain(group)
            for name in list(made):
                yield name, made.pop(name).contiguous()

    def _source(self, key: str) -> Tensor:
        layer = self.unwrapped.adapted_layer(key)
        return self.state[key] if layer is None else self.unwrapped.merged(layer)[key]

    def _sources(self, key: str) -> Iterator[Tensor]:
        """The weight with its adapters merged; and then its base, if it has any and is stored."""
        yield (source := self._source(key))
        if source is not self.state[key] and isinstance(fsdp.local(self.state[key]), StoredWeight):
            yield self.state[key]

    def _held(self, key: str) -> Stored:
        source, *base = self._sources(key)
        held, *before = (whole.in_fp8(x, self.layouts[key]) for x in (source, *base))
        return rounding.keeping_change(key, source, held, *before) if before else held

    @torch.no_grad()
    def _plain(self, group: list[str]) -> dict[str, Tensor]:
        values = {k: whole.in_high_precision(self._source(k), self.state[k].dtype) for k in group}
        for key in values.keys() & self.origin.get("widened", {}).keys():
            narrow = values[key].to(getattr(torch, self.origin["widened"][key]))
            if torch.equal(narrow.to(values[key].dtype), values[key]):
                values[key] = narrow
        return self.publisher.convert(values)

    @torch.no_grad()
    def _in_fp8(self, group: list[str]) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        if self.layouts[group[0]] == NVFP4:
            held = {key: self.packer.held(key) for key in group}
            for name, x in convert_stored(self.publisher.convert, held).items():
                made |= self.packer.tensors(group[0], name, x)
            return made
        held = {key: self._held(key) for key in group}
        for name, x in convert_stored(self.publisher.convert, held).items():
            if self.method == FP8:
                x = self._in_blocks(name, x)
            elif x.layout.has_one_scale and self.repeats_scales:
                x = x.split()
            is_beside = self.origin.get("is_called_scale") and name.endswith(".weight")
            suffix = "_scale_inv" if self.method == FP8 else "_scale"
            scale = f"{_layer(name)}.scale" if is_beside else name + suffix
            made[name], made[scale] = x.data.view(torch.float8_e4m3fn), self._scales(x)
        return made

    def _in_blocks(self, name: str, x: Stored) -> Stored:
        if x.layout.block[0] == 1:  # gate and up, once apart, each have whole blocks again
            x = regrouped(x, _BLOCKS)
        if x.layout.granularity != _BLOCKS.granularity:
            raise ConfigError(
                f"{_layer(name)} has been trained with a scale for each row, since its experts "
                "are not whole blocks of 128. Export a plain copy of the model."
            )
        if self.origin.get("scale_fmt"):
            self.has_power_scales &= bool((torch.frexp(x.descales).mantissa == 0.5).all())
        is_flipped = name in self.origin.get("flipped", ())
        return Stored(x.data.mT, x.descales.mT, x.layout) if is_flipped else x

    def _scales(self, x: Stored) -> Tensor:
        """In the dtype that they were loaded from, if that loses nothing."""
        descales = x.descales.reshape(1) if x.layout.has_one_scale else x.descales
        dtype = getattr(torch, self.origin.get("scale_dtype", "float32"))
        if dtype in (torch.float32, torch.float8_e4m3fn) or x.layout.scheme.is_e8m0:
            return descales
        narrow = descales.to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype)
        is_taken = self.method == FP8 or dtype.itemsize > 1
        return (
            narrow.view(dtype) if is_taken and torch.equal(narrow.float(), descales) else descales
        )


def _check(model: nn.Module, by_fsdp: Mapping[int, int]) -> None:
    """`by_fsdp` has the dimension along which FSDP2 shards each parameter, by its id."""
    if any(getattr(module, "hf_quantizer", None) for module in model.modules()):
        raise ConfigError(f"transformers has loaded this model quantised. {_LOAD_AGAIN}")
    for key, module, attribute, weight in names.slots(model):
        # Its bytes are no values, and its scales would take the names of ours.
        has_scales = any(hasattr(module, attribute + x) for x in ("_scale", "_scale_inv"))
        if isinstance(module, nn.Linear) and (has_scales or weight.itemsize == 1):
            raise ConfigError(f"Another library has quantised {_layer(key)}. {_LOAD_AGAIN}")
    for name, weight in model.named_parameters():
        if fsdp.inner_splits(weight) not in ([], [by_fsdp.get(id(weight))]) or weight.is_meta:
            raise ConfigError(
                f"{name!r} is sharded by columns under tensor parallelism, or on the meta device. "
                "Load a full state dict into a plain copy of the model, and export that."
            )
        if names.Name(name).is_adapter:
            raise ConfigError(
                f"{name!r} is a low-rank adapter, and not one of PEFT's. Merge it into its layer."
            )


def _saved_state(model: Any) -> dict[str, Tensor]:
    """The tensors that a checkpoint has: transformers leaves out what it ties or computes."""
    state = model.state_dict(keep_vars=True)
    state = {names.without_wrappers(key): x for key, x in state.items() if isinstance(x, Tensor)}
    if not renaming.is_from_transformers(model):
        return state
    tied = model.all_tied_weights_keys.items()
    left_out = {key for key, source in tied if state.get(key) is state.get(source)}
    left_out.update(model._keys_to_ignore_on_save or ())
    return {key: x for key, x in state.items() if key not in left_out}


def _layout(shard: StoredWeight, weight: Tensor) -> Layout:
    is_whole = not (shard.views or fsdp.is_distributed(weight))
    return shard.held.layout if is_whole else shard.store.wanted


def _layer(key: str) -> str:
    return key.removesuffix(".weight")
