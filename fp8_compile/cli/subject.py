"""The model that `explain` was asked about, and what its whole step costs under a setting."""

import contextlib
import functools
import os
import warnings
from argparse import Namespace
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import fp8_compile
from fp8_compile._torch import sandbox
from fp8_compile.cli import blocks, factory, hugging_face
from fp8_compile.cli.terminal import working
from fp8_compile.config import Config, parse_options
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.errors import Fp8Warning, first_few, nearest
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.offline.explain import Explanation
from fp8_compile.offline.launches import Parts
from fp8_compile.runtime.names import Directory, Name
from fp8_compile.runtime.planning import first_match, recipe_option
from fp8_compile.storage.weight import StoredWeight

TOTALS = ("launches", "traffic_bytes", "saved_bytes", "modelled_seconds")  # of an Explanation
_MASTER_BYTES = 4
_NOTHING_CONVERTED = "Nothing in this model"
# Warnings that would be about the blocks at hand, where the user asked about the whole model.
_OF_A_PART = rf"The \w+ pattern .* matches no layer|{_NOTHING_CONVERTED}|quantize_parameters\(\)"
_NO_IMAGES = (
    "The vision tower is left out: it needs more of an image than its shape. "
    "To explain its blocks, give module:factory."
)


@dataclass(frozen=True)
class Setting:
    options: dict[str, Any]
    stored: bool = False  # whether `quantize_parameters` is called first


class Sample(NamedTuple):
    """A model of some of the blocks, and how often its figures count towards the whole."""

    times: int
    model: nn.Module
    found: Explanation


@dataclass(frozen=True)
class Step:
    """One call of the whole model under a setting."""

    setting: Setting
    samples: list[Sample]
    whole: Explanation
    weight_bytes: int  # with the master weights, if stored ones are trained
    update_seconds: float  # to cast those master weights, once for each optimizer step

    @property
    def seconds(self) -> float:
        return self.whole.modelled_seconds + self.update_seconds

    @property
    def gemms(self) -> list[GemmRecord]:
        return [gemm for each in self.samples for gemm in each.found.report.gemms]

    @property
    def converts(self) -> bool:
        return any(gemm.converted for gemm in self.gemms)


class Subject:
    """Generates the code of each setting. The model unconverted is generated once for all."""

    def __init__(self, given: Namespace, options: dict[str, Any]) -> None:
        self.given, self.trains = given, not (given.inference or given.decode)
        self.layers, self.depth, self.caveats = given.layers, 0, list[str]()
        # How often the first blocks count alone, and with one more of each further kind.
        self._counts: dict[blocks.Block | None, int] = {None: 1}
        self._baselines: dict[blocks.Block | None, Explanation] = {}
        self._generated: dict[Hashable, tuple[nn.Module, Explanation]] = {}
        self._has_made_up_images = False
        with working(f"Loading {given.model}"):
            if factory.is_factory(given.model):
                flags = "batch_size", "length", "layers", "decode", "attention"
                self._workload = factory.for_command(given, flags)
            else:
                self._read_config(parse_options(options)[0])

    def _read_config(self, options: Config) -> None:
        self._config = config = hugging_face.config_of(self.given.model, self.given.attention)
        self.depth = blocks.depth(config)
        if self.given.compare and self.depth:
            self.layers = self.layers or 1
        if self.layers:
            treatment = functools.partial(_treatment, options)
            further = blocks.further_kinds(config, self.layers, treatment)
            # Each further block costs what one adds, so the embeddings and the head count once.
            self._counts = dict([(None, 1 - sum(further.values())), *further.items()])
        if self.is_extrapolated:
            _warn_of_idle_patterns(options, hugging_face.without_weights(config))
        _, _, batch = self._plain(None)
        if hasattr(config, "vision_config") and not self.given.decode:
            self._has_made_up_images = "pixel_values" in batch
            self.caveats += [] if self._has_made_up_images else [_NO_IMAGES]

    @property
    def is_extrapolated(self) -> bool:
        return len(self._counts) > 1

    @property
    def plain_weight_bytes(self) -> int:
        return sum(
            n * _weight_bytes(self._plain(x)[0], self.trains) for x, n in self._counts.items()
        )

    def step(self, setting: Setting, title: str) -> Step:
        """`title` leads its lines of progress."""
        samples = []
        for count, own, part in self._terms(setting):
            if (key := (repr(own), part)) not in self._generated:
                with self._quietly():
                    self._generated[key] = self._explained(own, part, title)
            samples.append(Sample(count, *self._generated[key]))
        whole = samples[0].found
        if self.is_extrapolated:
            whole = _summed([(x.times, x.found) for x in samples])
            baseline = _summed([(x.times, x.found.baseline) for x in samples])
            whole = replace(whole, _unconverted=lambda: baseline, _extrapolated_layers=self.depth)
        size = sum(x.times * _weight_bytes(x.model, self.trains) for x in samples)
        moved = sum(x.times * _update_bytes(x.model) for x in samples) if self.trains else 0
        roofline = roofline_for(TARGETS[self.given.target])
        return Step(setting, samples, whole, size, roofline.moving(moved, launches=0))

    def _terms(self, setting: Setting) -> list[tuple[int, Setting, blocks.Block | None]]:
        """The models whose figures add up to the whole, and how often each counts."""
        counts = self._counts.items()
        if not self.is_extrapolated or setting.options.get("convert_head") != "gradients":
            return [(n, setting, part) for part, n in counts]
        # A block or two make room for the head's FP8 copy, and must not be taken for all of them.
        options = {key: x for key, x in setting.options.items() if key != "convert_head"}
        plain = replace(setting, options=options)
        return [(1, setting, None), *((n - (part is None), plain, part) for part, n in counts)]

    def _plain(self, further: blocks.Block | None) -> factory.Workload:
        """A new model on the meta device, and its arguments."""
        if factory.is_factory(self.given.model):
            return sandbox.on_meta(*self._workload)
        config, layers = self._config, self.layers
        model = (
            blocks.cut(config, layers, further) if layers else hugging_face.without_weights(config)
        )
        return model.train(self.trains), (), hugging_face.made_up_batch(self.given, model, config)

    def _explained(
        self, setting: Setting, part: blocks.Block | None, title: str
    ) -> tuple[nn.Module, Explanation]:
        model, inputs, kwargs = self._plain(part)
        which = f", with {part.tower} block {part.number}" if part else ""
        explain = functools.partial(
            fp8_compile.explain, model, *inputs, target=self.given.target, options=setting.options,
            kwargs=kwargs,
        )  # fmt: skip
        with torch.set_grad_enabled(self.trains):
            if part not in self._baselines:
                with working(f"Generating the code without FP8{which}"):
                    self._baselines[part] = explain(backend="inductor")
            with working(f"{title}{which}"):
                if setting.stored:
                    fp8_compile.quantize_parameters(model, setting.options)
                return model, replace(explain(), _unconverted=lambda: self._baselines[part])

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        # transformers would count the image tokens, which have no values here.
        unchecked = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"} if self._has_made_up_images else {}
        with warnings.catch_warnings(), mock.patch.dict(os.environ, unchecked):
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            if self.is_extrapolated:
                warnings.filterwarnings("ignore", _OF_A_PART, Fp8Warning)
            if self.given.compare:  # whose table says so
                warnings.filterwarnings("ignore", _NOTHING_CONVERTED, Fp8Warning)
            yield


def _summed(terms: list[tuple[int, Explanation]]) -> Explanation:
    """The first of the explanations, with the figures of all, each taken as often as it says."""
    totals: dict[str, Any] = {name: sum(n * getattr(x, name) for n, x in terms) for name in TOTALS}
    parts = (sum(n * getattr(x.modelled_parts, name) for n, x in terms) for name in Parts._fields)
    return replace(terms[0][1], **totals, modelled_parts=Parts(*parts))


def _treatment(options: Config, path: str) -> Hashable:
    """Equal for the weights that the options' patterns treat alike."""
    names = [Name(path)]
    is_skipped, is_listed = (bool(first_match(x, names)) for x in (options.skip, options.only))
    return is_skipped, is_listed, recipe_option(options, names)


def _warn_of_idle_patterns(options: Config, whole: nn.Module) -> None:
    names = Directory(whole).names
    given = {
        "skip": options.skip,
        "only": options.only,
        "layer_recipes": dict(options.layer_recipes),
    }
    for option, patterns in given.items():
        if idle := [each for each in patterns if first_match([each], names) is None]:
            example = nearest(idle[0], [name.module for name in names], cutoff=0)
            warnings.warn(
                f"In {option}, {first_few(idle)} matches no layer of the whole model. Patterns "
                f"are globs on whole paths, such as {example!r}.",
                Fp8Warning,
                stacklevel=1,
            )


def _weight_bytes(model: nn.Module, trains: bool) -> int:
    size = 0
    for weight in model.parameters():
        if isinstance(weight, StoredWeight):
            size += sum(part.nbytes for part in weight.store.parts)
            size += _MASTER_BYTES * weight.numel() * (trains and weight.requires_grad)
        else:
            size += weight.nbytes
    return size


def _update_bytes(model: nn.Module) -> int:
    """What casting the master weights moves. Any scale but a block's needs a read of its own."""
    trained = (x for x in model.parameters() if isinstance(x, StoredWeight) and x.requires_grad)
    return sum(
        x.numel() * (_MASTER_BYTES * (1 if x.store.wanted.has_block_scales else 2) + 1)
        for x in trained
    )
