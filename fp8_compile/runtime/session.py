"""What the backend remembers across graphs: the report, and what the user has been told."""

from fp8_compile.diagnostics.report import Ledger, Report
from fp8_compile.runtime.notices import Notices


class Session:
    def __init__(self, is_real_run: bool = True) -> None:
        self.is_real_run = is_real_run
        self.epoch = 0  # moves on when what compiled graphs have looked up may be out of date
        self.clear()

    def clear(self) -> None:
        self.epoch += 1
        self.ledger = Ledger()
        self.notices = Notices(self.is_real_run)

    def report(self) -> Report:
        return self.ledger.report(self.notices.uncompiled())


current = Session()
