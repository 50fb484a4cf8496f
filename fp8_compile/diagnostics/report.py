"""One record for each layer and GEMM that has run under the fp8 backend."""

from __future__ import annotations

import dataclasses
import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fp8_compile.diagnostics.trend import Point, Trend
from fp8_compile.numerics.recipes import GEMMS

if TYPE_CHECKING:
    from rich.table import Table

JSON_VERSION = 1
UNCOMPILED = "have not run, or ran outside compiled code"


@dataclass(frozen=True)
class GemmRecord:
    fqn: str
    gemm: str  # "output", "grad_input" or "grad_weight"
    shape: tuple[int | str, ...]  # rows, contraction, columns
    converted: bool
    reason: str | None = None  # why it was not converted
    parameter: str | None = None
    recipe: str | None = None
    kernel: str | None = None  # "vendor", "triton" or "emulated"
    gathers: dict[str, str] = field(default_factory=dict)  # how each gathered operand travels
    # The rest need debug_sqnr.
    samples: int = 0
    sqnr_db: float | None = None  # the latest
    mean_sqnr_db: float | None = None
    worst_sqnr_db: float | None = None
    underflow: dict[str, float] = field(default_factory=dict)  # mean share of each operand
    saturation: dict[str, float] = field(default_factory=dict)
    _: dataclasses.KW_ONLY
    storage: str | None = None  # how a weight that is stored in FP8 is used
    # From the roofline model, not timed. A GEMM's time includes its share of the casts.
    modelled_on: str | None = None
    modelled_seconds: float | None = None
    modelled_bf16_seconds: float | None = None


def modelled_speedup(records: Iterable[GemmRecord]) -> float | None:
    pairs = [(each.modelled_seconds or 0, each.modelled_bf16_seconds or 0) for each in records]
    ours, bf16 = (sum(pair[side] for pair in pairs) for side in (0, 1))
    return bf16 / ours if ours else None


@dataclass(frozen=True)
class Report:
    gemms: list[GemmRecord]
    _: dataclasses.KW_ONLY
    uncompiled: list[str] = field(default_factory=list)  # weights that no graph has taken
    _trends: dict[int, list[Point]] = field(default_factory=dict, compare=False)  # by position

    @property
    def modelled_speedup(self) -> float | None:
        """Of all the linear layers together over bfloat16, by the roofline model."""
        return modelled_speedup(self.gemms)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(record) for record in self.gemms]

    def to_jsonl(self) -> str:
        """One JSON object a line. An SQNR that is not finite is null: JSON has no such number."""
        rows = [
            {key: None if _is_not_finite(value) else value for key, value in row.items()}
            for row in self.to_dicts()
        ]
        return "".join(json.dumps({"version": JSON_VERSION} | row) + "\n" for row in rows)

    def scalars(self) -> dict[str, float]:
        """Every measurement under a flat name, for TensorBoard or W&B."""
        scalars = {}
        seen: Counter[str] = Counter()
        for record in self.gemms:
            if record.sqnr_db is not None:
                path = f"{record.parameter}/{record.gemm}"
                seen[path] += 1
                if seen[path] > 1:  # another model, or a block that has not been registered
                    path = f"{record.parameter}#{seen[path]}/{record.gemm}"
                scalars[f"fp8/sqnr_db/{path}"] = record.sqnr_db
                for kind in ("underflow", "saturation"):
                    for role, share in getattr(record, kind).items():
                        scalars[f"fp8/{kind}/{path}/{role}"] = share
        return scalars

    def __rich__(self) -> Table:
        # Imported here, because training that prints no report has no use for rich.
        from rich import box
        from rich.table import Table
        from rich.text import Text

        converted = sum(record.converted for record in self.gemms)
        title = f"{converted} of {len(self.gemms)} GEMMs in FP8"
        if speedup := self.modelled_speedup:
            chip = next(record.modelled_on for record in self.gemms if record.modelled_on)
            title += f"\nLinear layers modelled at {speedup:.2f}x bfloat16's speed on {chip}"
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("layer", "M x K x N", *GEMMS, "modelled", "recipe (kernel), or reason"):
            table.add_column(heading, overflow="fold")
        for layer in self._layers():
            first = next(iter(layer.values()))
            notes = [r.reason or f"{r.recipe} ({r.kernel})" for r in layer.values()]
            for record in layer.values():
                notes += [f"{role} gathered in {how}" for role, how in record.gathers.items()]
                notes += [f"{record.gemm}: weight {record.storage}"] if record.storage else []
            cells = [
                first.fqn or first.parameter or "(model)",
                " x ".join(map(str, first.shape)),
                *(_outcome(layer.get(gemm)) for gemm in GEMMS),
                f"{speedup:.2f}x" if (speedup := modelled_speedup(layer.values())) else "-",
                "; ".join(dict.fromkeys(notes)),
            ]
            table.add_row(*map(Text, cells))  # as Text, so that no name is read as markup
        if self.uncompiled:
            names = ", ".join(self.uncompiled[:3]) + ", ..." * (len(self.uncompiled) > 3)
            table.caption = Text(f"{len(self.uncompiled)} more weights {UNCOMPILED}: {names}")
            table.caption_justify = "left"
        return table

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip()

    __repr__ = __str__

    def _layers(self) -> list[dict[str, GemmRecord]]:
        layers: list[dict[str, GemmRecord]] = []
        open_rows: dict[tuple[str, str | None], dict[str, GemmRecord]] = {}
        for record in self.gemms:
            key = record.fqn, record.parameter
            is_second_gradient = record.parameter is None and record.gemm != "output"
            if key not in open_rows or (record.gemm in open_rows[key] and not is_second_gradient):
                layers.append({})
                open_rows[key] = layers[-1]
            open_rows[key][record.gemm] = record
        return layers


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _outcome(record: GemmRecord | None) -> str:
    if record is None:
        return "-"
    if not record.converted:
        return "no"
    return "FP8" if record.sqnr_db is None else f"{record.sqnr_db:.1f} dB"


class Ledger:
    """The live records. A key names one GEMM of one layer instance."""

    def __init__(self) -> None:
        self.records: dict[Hashable, GemmRecord] = {}
        self.trends: defaultdict[Hashable, Trend] = defaultdict(Trend)

    def enter(self, key: Hashable, record: GemmRecord) -> None:
        """Add or refresh a record. Its measurements carry over while it runs the same way."""
        old = self.records.get(key)
        if old and (old.recipe, old.kernel) == (record.recipe, record.kernel):
            names: tuple[str, ...] = ("fqn", "parameter", "shape", "reason", "gathers", "storage")
            names += ("modelled_on", "modelled_seconds", "modelled_bf16_seconds")
            record = dataclasses.replace(old, **{name: getattr(record, name) for name in names})
        else:
            self.trends.pop(key, None)
        self.records[key] = record

    def report(self, uncompiled: list[str]) -> Report:
        keys = enumerate(self.records)
        trends = {index: list(self.trends[key].points) for index, key in keys if key in self.trends}
        return Report(list(self.records.values()), uncompiled=uncompiled, _trends=trends)
