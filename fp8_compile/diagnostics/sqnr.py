"""Folding SQNR measurements into the report, and logging them."""

import dataclasses
import logging
import math
from collections.abc import Hashable, Sequence

from fp8_compile.diagnostics.ledger import Ledger
from fp8_compile.diagnostics.trend import Point
from fp8_compile.numerics.accuracy import Measurement

log = logging.getLogger("fp8_compile.sqnr")


def show_log() -> None:
    """Asking for `debug_sqnr` is asking to see it, unless logging has been set up otherwise."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


def add(
    ledger: Ledger, key: Hashable, roles: Sequence[str], measurement: Measurement, step: int
) -> None:
    record = ledger.records.get(key)
    if record is None:  # reset() came between the forward and the backward pass
        return
    sqnr = measurement.sqnr_db
    log.info("fqn: %s, gemm_name: %s, sqnr: %.1f", record.fqn, record.gemm, sqnr)
    record = dataclasses.replace(record, sqnr_db=sqnr)
    # An exact result or a step that overflowed would otherwise be the mean for ever.
    if math.isfinite(sqnr):
        count = record.samples + 1
        ledger.trends[key].add(Point(step, sqnr, max(x or 0.0 for x in measurement.underflow)))

        def mean(old: float | None, new: float) -> float:
            return new if old is None else old + (new - old) / count

        def means(old: dict[str, float], new: Sequence[float | None]) -> dict[str, float]:
            shares = zip(roles, new, strict=True)
            return {role: mean(old.get(role), x) for role, x in shares if x is not None}

        record = dataclasses.replace(
            record,
            samples=count,
            mean_sqnr_db=mean(record.mean_sqnr_db, sqnr),
            worst_sqnr_db=sqnr if record.worst_sqnr_db is None else min(record.worst_sqnr_db, sqnr),
            underflow=means(record.underflow, measurement.underflow),
            saturation=means(record.saturation, measurement.saturation),
        )
    ledger.records[key] = record
