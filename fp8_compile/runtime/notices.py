"""Warnings about a whole model, which arrives one graph at a time."""

import gc
import warnings
import weakref
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp8_compile._torch import dynamo
from fp8_compile.config import Config
from fp8_compile.diagnostics.records import GemmRecord, formats, modelled_speedup
from fp8_compile.errors import Fp8Warning, first_few, nearest
from fp8_compile.hardware.targets import BF16
from fp8_compile.ir.plan import SLOWER, SURVEYED
from fp8_compile.numerics.auto import AUTO
from fp8_compile.runtime.layers import uncompiled_weights
from fp8_compile.runtime.names import Name, in_compiled_modules
from fp8_compile.runtime.planning import Layers, first_match, has_a_heads_name


@dataclass
class Progress:
    """What the graphs of one model have come to so far, under one config."""

    config: Config
    names: dict[Name, None] = field(default_factory=dict)
    reasons: dict[str, None] = field(default_factory=dict)
    on_gpu: dict[Hashable, GemmRecord] = field(default_factory=dict)
    # Those given to torch.compile: the model, or each of its blocks.
    modules: weakref.WeakKeyDictionary[nn.Module, None] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    has_converted: bool = False
    skips_everything: bool = False
    has_checked_patterns: bool = False
    is_concluded: bool = False

    def uncompiled(self) -> list[str]:
        return [path for module in self.modules for path in uncompiled_weights(module)]


class Notices:
    def __init__(self, is_real_run: bool, is_whole_program: bool = False) -> None:
        self._is_real_run, self._is_whole_program = is_real_run, is_whole_program
        self.has_converted = False
        self._escaped: list[str] = []  # for a report at exit, when the model may have been freed
        self._said: set[Hashable] = set()
        # By compiled module, or by the code of a compiled function.
        self._models: weakref.WeakKeyDictionary[Any, dict[Config, Progress]]
        self._models = weakref.WeakKeyDictionary()

    def announce(
        self, layers: Layers, records: list[GemmRecord], config: Config, returns: bool
    ) -> Progress:
        """Take note of a graph that is about to run. If it `returns`, no graph break follows it."""
        model = layers.directories[0].model if layers.directories else dynamo.compiled_code()
        by_config = {} if model is None else self._models.setdefault(model, {})
        progress = by_config.setdefault(config, Progress(config))
        if (compiled := dynamo.compiled_module()) is not None:
            progress.modules[compiled] = None
        progress.names |= {name: None for names in layers.names.values() for name in names}
        progress.reasons |= {record.reason: None for record in records if record.reason}
        if layers.plan.target.native and self._is_real_run:
            progress.on_gpu |= {(record.fqn, record.gemm): record for record in records}
        if any(record.converted or record.reason == SURVEYED for record in records):
            progress.has_converted = self.has_converted = True
            if not layers.plan.target.native and config.emulate is None:
                self.warn_once(
                    "emulation",
                    f"{layers.plan.target.name} has no FP8 hardware, so fp8_compile emulates it on "
                    f"the same {formats(records)} values. That is for accuracy work, not speed. "
                    "Pass options={'emulate': True} to silence this.",
                )
        if layers.directories:
            whole = layers.directories[0]
            if not progress.has_checked_patterns:
                self._check_patterns(
                    progress, [x for each in layers.directories for x in each.names]
                )
                self._check_skip(progress, whole.model)
            # Comparing all the names for each block would take quadratic time.
            is_last = not (progress.is_concluded and whole.names) or any(
                whole.names[-1] in names for names in layers.names.values()
            )
            may_be_whole = is_last and len(progress.names) >= len(whole.names)
            if may_be_whole and progress.names.keys() >= {*whole.names}:
                self.conclude(progress)
        elif self._is_whole_program:  # a function without a model, such as a loss
            progress.is_concluded = True
        elif returns:
            self.conclude(progress)
        return progress

    def uncompiled(self) -> list[str]:
        """The weights that no graph has taken, also in blocks that never reached the backend."""
        is_freed = not any(isinstance(model, nn.Module) for model in self._models)
        paths = list(self._escaped) if is_freed else []
        for model, by_config in self._models.items():
            paths += [path for progress in by_config.values() for path in progress.uncompiled()]
            seen = {module for progress in by_config.values() for module in progress.modules}
            for name, block in model.named_modules() if isinstance(model, nn.Module) else ():
                if name and dynamo.is_compiled(block) and dynamo.unwrap_compiled(block) not in seen:
                    paths += [f"{name}.{path}" for path in uncompiled_weights(block)]
        return list(dict.fromkeys(paths))

    def conclude(self, progress: Progress) -> None:
        """The whole model has run."""
        self._check_patterns(progress, list(progress.names))
        may_have_escaped = not progress.is_concluded and dynamo.has_broken_a_graph()
        if may_have_escaped and (paths := progress.uncompiled()):
            # TRL computes the head outside the graph, which loses nothing unless it is converted.
            keeps_head = not progress.config.convert_head
            if lost := [x for x in paths if not (keeps_head and has_a_heads_name(Name(x)))]:
                self.warn_once(tuple(lost), uncompiled_message(lost))
            self._escaped += paths * self._is_whole_program
        has_converted = self.has_converted if self._is_whole_program else progress.has_converted
        if not (has_converted or progress.is_concluded or progress.skips_everything):
            progress.is_concluded = True
            _warn(_nothing_converted(progress.reasons))
        progress.is_concluded = True
        speedup = modelled_speedup(progress.on_gpu.values())
        if (
            progress.has_converted
            and speedup
            and speedup < 1
            and _may_lose_unasked(progress.config)
        ):
            self.warn_once("slower", _slower(progress.on_gpu.values(), speedup))

    def _check_patterns(self, progress: Progress, names: list[Name]) -> None:
        if progress.has_checked_patterns or not names:
            return
        progress.has_checked_patterns, config = True, progress.config
        options: dict[str, Iterable[str]] = {
            "skip": config.skip,
            "only": config.only,
            "layer_recipes": dict(config.layer_recipes),
        }
        paths = tuple(dict.fromkeys(name.module or name.parameter for name in names))
        has_full_paths = self._is_whole_program and not gc.get_freeze_count()
        remedy = (
            " If the model is compiled block by block, call fp8_compile.register(model) first, so "
            "that layers have their full paths."
        ) * (not has_full_paths)
        for option, patterns in options.items():
            if idle := [each for each in patterns if first_match([each], names) is None]:
                rest = idle[1:]
                more = f", nor do {len(rest)} more ({first_few(rest)})" if rest else ""
                self.warn_once(
                    (option, *idle, paths),
                    f"The {option} pattern {idle[0]!r} matches no layer{more}. Patterns are globs "
                    f"on whole paths, such as {nearest(idle[0], paths, cutoff=0)!r}.{remedy}",
                )

    def _check_skip(self, progress: Progress, model: nn.Module) -> None:
        """Warn now if `skip` matches every layer: compiled blocks may never all be seen to run."""
        layers = list(in_compiled_modules(model)) if progress.config.skip else []
        patterns = [first_match(progress.config.skip, names) for names in layers]
        if patterns and all(patterns):
            progress.skips_everything = True
            _warn(
                f"Nothing in this model was converted to FP8: each of its {len(layers)} compiled "
                f"layers matches a skip pattern, such as {patterns[-1]!r}. Patterns are tried on "
                "the path in the whole model, and also on the path in each compiled block."
            )

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _warn(message)


def _may_lose_unasked(config: Config) -> bool:
    """Whether it names a recipe, as advice does. Under `auto`, policy="all" has been asked for."""
    if config.policy is None:
        return any(each != AUTO for each in (config.recipe, *dict(config.layer_recipes).values()))
    return config.policy == "all" and config.recipe != AUTO


def _slower(records: Collection[GemmRecord], speedup: float) -> str:
    remedy = "Use more tokens a step"
    if widened := {str(each.recipe): None for each in records if each.kernel == BF16}:
        remedy = (
            f"This GPU runs GEMMs of {first_few(list(widened))} in bfloat16, on the same values. "
            "Use another recipe"
        )
    return (
        f"At these sizes {formats(records)} is modelled to run the linear layers at {speedup:.2f}x "
        f"the speed of bfloat16. {remedy}, or options={{'policy': 'profitable'}} to convert only "
        "the GEMMs that pay."
    )


def _nothing_converted(reasons: Iterable[str]) -> str:
    remedy = " To convert it anyway, pass options={'policy': 'all'}."
    return (
        "Nothing in this model was converted to FP8: "
        f"{'; '.join(reasons) or 'it has no matrix multiplications'}. "
        "It runs in high precision; fp8_compile.report() lists each GEMM."
    ) + remedy * any(reason.startswith(SLOWER) for reason in reasons)


def uncompiled_message(paths: list[str]) -> str:
    return (
        f"{len(paths)} weights, such as {paths[0]!r}, have not reached the fp8 backend. If they "
        "ran, Dynamo left them to eager mode, in high precision: TORCH_LOGS=graph_breaks says why. "
        "A loop over experts needs torch._dynamo.config.capture_dynamic_output_shape_ops = True."
    )


def _warn(message: str) -> None:
    warnings.warn(message, Fp8Warning, stacklevel=1)
