"""Loading an FP8 checkpoint into a model, one tensor at a time."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from glob import escape
from typing import Any

import rich.console
import rich.progress
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.checkpoints import schemes
from fp8_compile.checkpoints.folders import CONFIG_KEYS, ORIGIN, VERSION_KEY
from fp8_compile.checkpoints.loading import heads, materialize
from fp8_compile.checkpoints.loading.checkpoint import Checkpoint
from fp8_compile.errors import ConfigError, Fp8Warning, StateError, first_few, optional_package
from fp8_compile.numerics.formats import dtype_name
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names, session
from fp8_compile.storage import sharding
from fp8_compile.storage.parameters import Slots, reshard, store
from fp8_compile.storage.renaming import Group, remember_names
from fp8_compile.storage.resume import accept_saved_names
from fp8_compile.storage.weight import StoredWeight


def load_safetensors(
    model: nn.Module, folder: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> dict[str, Any]:
    """Load an FP8 or NVFP4 checkpoint, whose weights become stored weights with the same bytes.

    `folder` may be one file, or a name on the Hub. The model may be sharded, and then all ranks
    call this; and it may be on the meta device, and then moves to `device`.

    Returns the options under which the fp8 backend uses the weights as they are. A checkpoint that
    does not fit raises, and changes nothing. It warns of a new task head, which it initialises, and
    of weights whose scales no layout holds, which it loads as plain values.
    """
    model = names.unwrapped(names.require_module(model, "load_safetensors"))
    safetensors = optional_package("safetensors", "load_safetensors()")
    materialize.tie_empty_weights(model)
    target = _Target(model)
    try:
        with torch.device("cpu"):
            checkpoint = Checkpoint(folder, model, target.state())
            layouts = target.check(checkpoint)
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        if isinstance(error, ConfigError):
            raise
        cause = error if isinstance(error, StateError | OSError) else repr(error)
        raise StateError(
            f"Cannot load {folder}: {cause}. Give the whole folder of an FP8 checkpoint of this "
            "model."
        ) from error
    for message in _notices(folder, checkpoint, target):
        warnings.warn(message, Fp8Warning, stacklevel=2)
    target.allocate(layouts, torch.device(device or materialize.device_for(model)))
    for group in _with_progress(checkpoint.groups):
        experts = checkpoint.by_expert(group)
        for key, tensor in checkpoint.read(group, is_dry=bool(experts)).items():
            if key not in target.spare:
                target.write(key, tensor, experts)
    _forget_quantization_config(model)
    accept_saved_names(model)
    remember_names(model, [key for group in checkpoint.groups for key in group.keys])
    setattr(model, ORIGIN, checkpoint.origin() | {"widened": target.widened})
    if checkpoint.companions:
        checkpoint.companions.give_to(model)
    names.add_root(model)  # so that the options' paths hold inside any wrapper
    session.current.invalidate()
    return _options(layouts, checkpoint.dequantized)


def _notices(folder: Any, checkpoint: Checkpoint, target: "_Target") -> Iterator[str]:
    if checkpoint.has_fixed_scales:
        yield f"{folder} has fixed scales for activations, which fp8_compile does not use."
    if unused := checkpoint.unused:
        lost = "An export will lack them."
        yield f"This model has no use for {first_few(unused)} of {folder}. {lost}"
    if plain := list(checkpoint.dequantized):
        yield (
            f"No FP8 layout of ours holds the scales of {first_few(plain)} exactly. They are "
            "loaded as plain values, which the backend casts anew."
        )
    if target.new_head:
        yield (
            f"{folder} lacks {first_few(target.new_head)}, which are newly initialised. Train the "
            "model before you use it."
        )
    sensitive = materialize.needing_float32(target.model, target.narrowed)
    if weights := [key for key in sensitive if key in target.slots]:
        yield (
            f"{first_few(weights)} are rounded to this model's 16 bits, though transformers keeps "
            "them in float32. Call float() on their modules before loading."
        )


def _options(layouts: Mapping[str, Layout], dequantized: Mapping[str, str]) -> dict[str, Any]:
    recipes = {escape(key): schemes.recipe_of(layout) for key, layout in layouts.items()}
    recipes |= {escape(key): recipe for key, recipe in dequantized.items()}
    usual = max(recipes.values(), key=list(recipes.values()).count)
    others = {key: recipe for key, recipe in recipes.items() if recipe != usual}
    options = {"recipe": usual, "layer_recipes": others, "only": list(recipes)}
    is_fnuz = any(layout.format.flavor == "fnuz" for layout in layouts.values())
    return options | {"convert_head": True} | ({"flavor": "fnuz"} if is_fnuz else {})


def _with_progress(items: list[Any]) -> Iterable[Any]:
    is_quiet = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
    console = rich.console.Console(stderr=True)
    return rich.progress.track(items, "Loading FP8 weights", console=console, disable=is_quiet)


def _forget_quantization_config(model: Any) -> None:
    """Or `save_pretrained` would write plain values under a config that claims FP8."""
    config, ours = getattr(model, "config", None), (*CONFIG_KEYS, VERSION_KEY)
    if isinstance(config, Mapping) and hasattr(model, "register_to_config"):  # diffusers' is frozen
        kept = {key: x for key, x in config.items() if key not in ours}
        model._internal_dict = type(config)(kept)  # type: ignore[call-arg]
    elif hasattr(config, "to_dict"):
        for each in (config, getattr(config, "text_config", None) or config):
            for key in ours:
                vars(each).pop(key, None)


class _Target:
    """The model's tensors, by their names without wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.slots, self.managed = model, dict[str, Slots](), reshard(model)
        sharing: dict[int, Slots] = defaultdict(list)
        for path, module, attribute, weight in names.slots(model):
            self.slots[path] = sharing[id(weight)]
            self.slots[path].append((module, attribute))
        self.tensors = self.state()
        self.allocated: set[int] = set()  # the ids of slots that have been given FP8 memory here
        self.spare: set[str] = set()  # copies of a tied weight that another one stands for
        self.narrowed: list[str] = []  # tensors that the model has in fewer bits
        # The checkpoint's dtype for each tensor that is wider than the rest of the model.
        self.widened: dict[str, str] = {}
        self.new_head: list[str] = []  # the tensors that no checkpoint of another task has

    def state(self) -> dict[str, Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {names.without_wrappers(k): x for k, x in state.items() if isinstance(x, Tensor)}

    def check(self, checkpoint: Checkpoint) -> dict[str, Layout]:
        """Raise unless it has all of the model's tensors. Returns the FP8 ones' layouts."""
        given, layouts, usual = defaultdict(list), {}, getattr(self.model, "dtype", None)
        read = ((group, checkpoint.read(group, is_dry=True)) for group in checkpoint.groups)
        for group, key, x in ((group, *item) for group, made in read for item in made.items()):
            shape = x.shape
            if key not in self.tensors or self.tensors[key].shape != shape:
                raise StateError(f"the model has no {key} of shape {tuple(shape)}")
            given[id(self.tensors[key])].append((key, group))  # a tied weight need come only once
            if (
                isinstance(x, Tensor)
                and self.tensors[key].is_floating_point() > x.is_floating_point()
            ):
                raise StateError(f"{key} is {x.dtype}, and has no scale")
            is_wider = isinstance(x, Tensor) and x.itemsize > self.tensors[key].itemsize
            if is_wider and key not in checkpoint.dequantized:
                self.narrowed.append(key)
            if isinstance(x, Stored):
                self._check_place(key, x.layout)
                layouts[key] = x.layout
            elif x.dtype == usual and x.itemsize < self.tensors[key].itemsize:
                self.widened[key] = dtype_name(x.dtype)
        missing = [key for key, x in self.tensors.items() if id(x) not in given]
        present = [key for tied in given.values() for key, _ in tied]
        self.new_head = heads.new_tensors(self.model, missing, present, checkpoint.architectures)
        if lacking := [key for key in missing if key not in self.new_head]:
            others = f", and transformers maps none of {first_few(checkpoint.unused)} to it"
            raise StateError(f"it lacks {lacking[0]}{others if checkpoint.unused else ''}")
        for tied in given.values():
            self.spare |= _spare_copies(checkpoint, tied)
        if not (layouts or checkpoint.dequantized):
            raise StateError("it has no FP8 weights for this model")
        return layouts

    def _check_place(self, key: str, layout: Layout) -> None:
        weight = self.tensors[key]
        if key not in self.slots:
            raise StateError(f"{key} is FP8, and is no parameter of this model")
        managed = self.managed.get(self.slots[key][0])
        share = [fsdp.first_share(weight, dim) for dim in range(weight.dim())]
        reason = managed and sharding.objection(managed, layout)
        if reason := reason or sharding.cut_blocks(weight.shape, share, layout):
            raise ConfigError(f"{key!r} cannot be held in FP8: {reason}. Shard it by rows.")

    def allocate(self, layouts: Mapping[str, Layout], device: torch.device) -> None:
        """Leave the meta device, with no plain copy of what will be FP8. Fills a new head."""
        is_meta = any(x.is_meta for x in (*self.model.parameters(), *self.model.buffers()))
        materialize.compute_buffers(self.model, device)
        head = heads.initial_values(self.model, {key: self.tensors[key] for key in self.new_head})
        if is_meta:
            layouts = {key: layout for key, layout in layouts.items() if key not in self.spare}
            for key, layout in layouts.items():
                self._store_zeros(key, layout)
            materialize.allocate(self.model, device)
            self.allocated = {id(self.slots[key]) for key in layouts}
        materialize.widen_buffers(
            self.model, materialize.needing_float32(self.model, self.narrowed)
        )
        self.tensors = self.state()
        for key, values in head.items():
            self.write(key, values, ())

    @torch.no_grad()
    def write(
        self, key: str, given: Tensor | Stored, experts: Sequence[Callable[[], Tensor]]
    ) -> None:
        """This rank's part of a tensor. Any `experts` read a stack's data, which `given` lacks."""
        own = getattr(*self.slots[key][0]) if key in self.slots else self.tensors[key]
        shard, part = fsdp.local(own), fsdp.own_slices(own)
        if isinstance(given, Tensor):
            if not isinstance(shard, StoredWeight):
                _copy_part(shard, part, given, experts)
                return
            whole = torch.stack([read() for read in experts]) if experts else given
            given, experts = Stored.of(whole, shard.store.wanted), ()  # the user has stored it
        if id(self.slots[key]) not in self.allocated or shard.store.wanted != given.layout:
            self._store_zeros(key, given.layout)
        memory, held = fsdp.local(getattr(*self.slots[key][0])).store, _cut(given, part)
        if not experts:
            memory.replace(held)
            return
        for kept, descales in zip(memory.held.parts[1:], held.parts[1:], strict=True):
            kept[: len(descales)] = descales
        own_bytes = held.bytes_in(part[1:])
        for data, read in zip(memory.held.data, experts[part[0]], strict=False):
            data.copy_(read()[own_bytes])

    def _store_zeros(self, key: str, layout: Layout) -> None:
        shard = fsdp.local(getattr(*self.slots[key][0]))
        store(
            self.slots[key], Stored.zeros(shard.shape, layout, shard.device), layout, self.managed
        )


def _copy_part(
    shard: Tensor, part: tuple[slice, ...], whole: Tensor, experts: Sequence[Callable[[], Tensor]]
) -> None:
    if not experts:
        shard.copy_(whole[part])
        return
    for matrix, read in zip(shard, experts[part[0]], strict=True):
        matrix.copy_(read()[part[1:]])


def _spare_copies(checkpoint: Checkpoint, tied: list[tuple[str, Group]]) -> set[str]:
    """Of the names under which the checkpoint gives one tensor, all but that of the best copy.

    That is the one in FP8, unless a plain one is more precise. It raises if they are two weights.
    """
    if len(tied) == 1:
        return set()
    copies = {key: checkpoint.read(group)[key] for key, group in tied}
    values = {key: x.values() if isinstance(x, Stored) else x for key, x in copies.items()}
    rounded = [
        key for key in copies if key in checkpoint.dequantized or values[key] is not copies[key]
    ]
    plain = [key for key in copies if key not in rounded]
    best = max(plain or rounded, key=lambda key: values[key].itemsize)
    for key in (key for key in copies if key != best):
        if not (
            _is_equal(values[key], values[best])
            or (key in rounded and _rounds(values[best], copies[key]))
        ):
            raise ConfigError(
                f"The checkpoint's {min(key, best)} and {max(key, best)} differ, but this model "
                "ties them. Build it with tie_word_embeddings=False, or with separate weights."
            )
    return copies.keys() - {next((k for k in rounded if _is_equal(values[k], values[best])), best)}


def _is_equal(a: Tensor, b: Tensor) -> bool:
    narrowest = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(a.to(narrowest), b.to(narrowest))


def _rounds(exact: Tensor, copy: Tensor | Stored) -> bool:
    """Whether `copy` could be `exact` in FP8, or in NVFP4, which loses about a tenth."""
    values = copy.values() if isinstance(copy, Stored) else copy
    if isinstance(copy, Stored) and copy.layout.format.bits == 4:
        return bool((values - exact).norm() < 0.125 * exact.float().norm())
    return torch.allclose(values, exact.float(), rtol=2**-3, atol=float(exact.abs().max()) * 2**-12)


def _cut(held: Stored, part: tuple[slice, ...]) -> Stored:
    own = held.rows(part[0].start, part[0].stop).within(part[1:])
    assert own
    return own
