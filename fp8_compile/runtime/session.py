"""What the backend remembers across graphs: the report, and what the user has been told."""

from collections.abc import Callable

from fp8_compile.diagnostics.ledger import Ledger
from fp8_compile.diagnostics.report import Report
from fp8_compile.runtime.notices import Notices


class Session:
    def __init__(
        self, is_real_run: bool = True, surveyor: Callable[..., None] | None = None
    ) -> None:
        self.is_real_run = is_real_run
        self.surveyor = surveyor  # is shown the operands that the survey pass finds
        self.epoch = 0
        self.clear()

    def invalidate(self) -> None:
        """What compiled graphs have looked up may be out of date."""
        self.epoch += 1

    def clear(self) -> None:
        self.invalidate()
        self.ledger = Ledger()
        self.notices = Notices(self.is_real_run)

    def report(self) -> Report:
        return self.ledger.report(self.notices.uncompiled())


current = Session()
