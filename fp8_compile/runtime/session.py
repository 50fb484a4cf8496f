"""What the backend remembers across graphs: the report, and what the user has been told."""

from collections.abc import Callable, Mapping
from typing import Any

from fp8_compile._torch import frames
from fp8_compile.diagnostics.ledger import Ledger
from fp8_compile.diagnostics.report import Report
from fp8_compile.runtime.notices import Notices
from fp8_compile.verify import verdicts


class Session:
    def __init__(
        self, is_real_run: bool = True, surveyor: Callable[..., None] | None = None
    ) -> None:
        self.is_real_run = is_real_run
        self.surveyor = surveyor  # is shown the operands that the survey pass finds
        self.epoch = 0
        # Those of `fp8-compile run`, which sends us a program's compiles of any kind.
        self.program_options: dict[str, Any] | None = None
        self.on_new_layers: Callable[[], None] = lambda: None  # a graph is about to run them
        self._had_converted = False
        self.notices = Notices(is_real_run)
        self.clear()

    def take_whole_program(self, options: Mapping[str, Any]) -> None:
        """From now on expect graphs that nobody meant for FP8, such as losses and optimizers."""
        self.program_options = dict(options)
        self.clear()

    @property
    def has_converted(self) -> bool:
        """Whether any GEMM has run in FP8, also before the last `clear`."""
        return self._had_converted or self.notices.has_converted

    def invalidate(self) -> None:
        """What compiled graphs have looked up may be out of date."""
        self.epoch += 1

    def clear(self) -> None:
        self.invalidate()
        self.ledger = Ledger()
        self._had_converted = self.has_converted
        self.notices = Notices(self.is_real_run, is_whole_program=self.program_options is not None)

    def report(self) -> Report:
        kernel_notices = verdicts.notices() if self.is_real_run else ()
        return self.ledger.report(self.notices.uncompiled(), kernel_notices)


current = Session()
frames.watch(lambda message: current.notices.warn_once(message, message))
