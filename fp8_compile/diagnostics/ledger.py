"""The live records, from which reports are taken."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable

from fp8_compile._torch.recompiles import CompiledFunction
from fp8_compile.diagnostics.choices import Chosen, explicit_options
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.diagnostics.report import Report
from fp8_compile.diagnostics.trend import Trend


class Ledger:
    """A key names one GEMM of one layer instance."""

    def __init__(self) -> None:
        self.records: dict[Hashable, GemmRecord] = {}
        self.functions: dict[Hashable, CompiledFunction | None] = {}
        self.chosen: dict[Hashable, Chosen] = {}  # for the GEMMs that have a weight
        self.misses: dict[Hashable, Callable[[], dict[str, float]]] = {}  # read from the device
        self.trends: defaultdict[Hashable, Trend] = defaultdict(Trend)

    def enter(self, key: Hashable, record: GemmRecord, function: CompiledFunction | None) -> None:
        """Add or refresh a record. Its measurements carry over while it runs the same way."""
        old = self.records.get(key)
        if old and (old.recipe, old.kernel) == (record.recipe, record.kernel):
            names: tuple[str, ...] = ("fqn", "parameter", "shape", "reason", "gathers", "storage")
            names += ("modelled_on", "modelled_seconds", "modelled_bf16_seconds", "chosen_because")
            record = dataclasses.replace(old, **{name: getattr(record, name) for name in names})
        else:
            self.trends.pop(key, None)
        self.records[key], self.functions[key] = record, function

    def report(self, uncompiled: list[str], kernel_notices: tuple[str, ...]) -> Report:
        keys = enumerate(self.records)
        trends = {index: list(self.trends[key].points) for index, key in keys if key in self.trends}
        given_up: dict[object, str] = {
            f: f.name for f in set(self.functions.values()) if f and f.has_hit_limit
        }
        records = [
            dataclasses.replace(
                record,
                past_recompile_limit=given_up.get(self.functions[key]),
                misses=self.misses.get(key, dict)() or None,
            )
            for key, record in self.records.items()
        ]
        options = explicit_options((self.records[key], each) for key, each in self.chosen.items())
        return Report(
            records,
            uncompiled=uncompiled,
            kernel_notices=kernel_notices,
            options=options,
            _trends=trends,
        )
