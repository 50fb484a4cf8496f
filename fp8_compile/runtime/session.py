"""What the backend remembers across graphs: the report, and what the user has been told."""

import warnings
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from torch import nn

from fp8_compile.config import Config
from fp8_compile.diagnostics.report import GemmRecord, Ledger
from fp8_compile.errors import Fp8Warning, nearest
from fp8_compile.runtime.names import Name
from fp8_compile.runtime.planning import Layers, first_match


@dataclass
class Progress:
    """What the graphs of one model have come to so far, under one config."""

    seen: set[str] = field(default_factory=set)
    reasons: dict[str, None] = field(default_factory=dict)
    settled: bool = False  # something was converted, or the user has been told that nothing was
    patterns_checked: bool = False


class Session:
    def __init__(self) -> None:
        self.epoch = 0  # moves on when what compiled graphs have looked up may be out of date
        self.clear()

    def clear(self) -> None:
        self.epoch += 1
        self.ledger = Ledger()
        self._said: set[Hashable] = set()
        self._models: weakref.WeakKeyDictionary[nn.Module, dict[Config, Progress]]
        self._models = weakref.WeakKeyDictionary()
        self._functions: dict[Config, Progress] = {}

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(message, Fp8Warning, stacklevel=1)

    def announce(self, layers: Layers, records: list[GemmRecord], config: Config) -> Progress:
        """Tell the user whatever is surprising about a graph that is about to run."""
        scope = self._functions
        if layers.directories:
            scope = self._models.setdefault(layers.directories[0].model, {})
        progress = scope.setdefault(config, Progress())
        here = [name for names in layers.names.values() for name in names]
        everywhere = [name for directory in layers.directories for name in directory]
        if not progress.patterns_checked and (everywhere or here):
            progress.patterns_checked = True
            self._check_patterns(config, [*everywhere, *here])
        progress.seen.update(name.parameter for name in here)
        progress.reasons.update({record.reason: None for record in records if record.reason})
        if any(record.converted for record in records):
            progress.settled = True
            if not layers.plan.target.native and config.emulate is None:
                self.warn_once(
                    f"{layers.plan.target.name} has no FP8 hardware, so fp8_compile emulates it on "
                    "the same FP8 values. That is for accuracy work, not speed. "
                    "Pass options={'emulate': True} to silence this.",
                    topic="emulation",
                )
        # After a graph break the rest of the model may still convert.
        waiting = {name.parameter for d in layers.directories[:1] for name in d} - progress.seen
        if not waiting and (layers.directories or records):
            self.conclude(progress)
        return progress

    def conclude(self, progress: Progress) -> None:
        """The whole model has run."""
        if not progress.settled:
            progress.settled = True
            reasons = "; ".join(progress.reasons) or "it has no matrix multiplications"
            message = (
                f"Nothing in this model was converted to FP8: {reasons}. "
                "It runs in high precision; fp8_compile.report() lists each GEMM."
            )
            warnings.warn(message, Fp8Warning, stacklevel=1)

    def _check_patterns(self, config: Config, names: list[Name]) -> None:
        options: dict[str, Iterable[str]] = {
            "skip": config.skip,
            "only": config.only,
            "layer_recipes": dict(config.layer_recipes),
        }
        paths = list(dict.fromkeys(name.module or name.parameter for name in names))
        for option, patterns in options.items():
            for pattern in patterns:
                if first_match([pattern], names) is None:
                    self.warn_once(
                        f"The {option} pattern {pattern!r} matches no layer. Patterns are globs on "
                        f"whole paths, such as {nearest(pattern, paths, cutoff=0)!r}. If the model "
                        "is compiled block by block, call fp8_compile.register(model) first, so "
                        "that layers have their full paths.",
                        topic=f"{option} {pattern} {paths}",
                    )


current = Session()
