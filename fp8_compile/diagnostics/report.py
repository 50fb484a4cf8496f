"""One record for each layer and GEMM that has run under the fp8 backend."""

from __future__ import annotations

import dataclasses
import io
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from fp8_compile.diagnostics import page
from fp8_compile.diagnostics.records import (
    NO_GEMMS,
    UNCOMPILED,
    GemmRecord,
    auto_notices,
    by_layer,
    folded,
    formats,
    headline,
    modelled_chip,
    modelled_speedup,
    notes,
    recompile_notice,
    shape_text,
)
from fp8_compile.diagnostics.trend import Point
from fp8_compile.errors import ConfigError, first_few
from fp8_compile.numerics.recipes import GEMMS

if TYPE_CHECKING:
    from rich.table import Table

JSON_VERSION = 1


class _Explained(Protocol):
    def _for_page(self) -> page.ExplainedStep: ...


@dataclass(frozen=True)
class Report:
    gemms: list[GemmRecord]
    _: dataclasses.KW_ONLY
    uncompiled: list[str] = field(default_factory=list)  # weights that no graph has taken
    # Of each kernel in this process that failed its first check, or ran without one.
    kernel_notices: tuple[str, ...] = ()
    # Options that name these layers' recipes, and so convert the same GEMMs on any machine.
    options: dict[str, Any] = field(default_factory=dict, compare=False)
    _trends: dict[int, list[Point]] = field(default_factory=dict, compare=False)  # by position

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"options": {}} | state)  # which a pickled report may not have

    @property
    def modelled_speedup(self) -> float | None:
        """The speed-up of all the linear layers together over bfloat16, by the roofline model."""
        return modelled_speedup(self.gemms)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(record) for record in self.gemms]

    def to_jsonl(self) -> str:
        """One JSON object a line. An SQNR that is not finite is null: JSON has no such number."""
        rows = [
            {key: None if _is_not_finite(value) else value for key, value in row.items()}
            for row in self.to_dicts()
        ]
        notices = {"kernel_notices": self.kernel_notices} if self.kernel_notices else {}
        return "".join(json.dumps({"version": JSON_VERSION} | row | notices) + "\n" for row in rows)

    def scalars(self) -> dict[str, float]:
        """Every measurement under a flat name, for TensorBoard or W&B."""
        scalars = {}
        seen: Counter[str] = Counter()
        for record in self.gemms:
            for role, share in (record.misses or {}).items():
                scalars[f"fp8/misses/{record.parameter}/{role}"] = share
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

    def to_html(self, explanation: _Explained | None = None) -> str:
        """One self-contained page. An `explanation` adds the step's memory and generated code."""
        if explanation is not None and not hasattr(explanation, "_for_page"):
            raise ConfigError(
                f"to_html() takes the result of explain(), not {type(explanation).__name__}. "
                "It returns the page, for you to write to a file."
            )
        step = explanation._for_page() if explanation else None
        return page.render(self.gemms, self.uncompiled, self.kernel_notices, self._trends, step)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __rich__(self) -> Table:
        return table_of(self, folded(self.gemms))

    def __str__(self) -> str:
        return plain_text(self, width=400).strip()

    __repr__ = __str__


def plain_text(*renderables: Any, width: int) -> str:
    from rich.console import Console

    text = io.StringIO()
    console = Console(
        file=text, width=width, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    for each in renderables:
        console.print(each, soft_wrap=isinstance(each, str))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def table_of(report: Report, rows: list[GemmRecord]) -> Table:
    # Imported here, because training that prints no report has no use for rich.
    from rich import box
    from rich.table import Table
    from rich.text import Text

    title = headline(report.gemms)
    if notice := recompile_notice(report.gemms):
        title += f", but only in the calls that were compiled.\n{notice}"
    title += "".join(f"\n{notice}" for notice in report.kernel_notices)
    title += "".join(f"\n{notice}" for notice in auto_notices(report.gemms))
    if speedup := report.modelled_speedup:
        chip = modelled_chip(report.gemms)
        title += f"\nLinear layers modelled at {speedup:.2f}x bfloat16's speed on {chip}"
    if shares := [x for record in report.gemms for x in (record.misses or {}).values()]:
        title += f"\nScales guessed wrong: {sum(shares) / len(shares):.1%} on average"
    table = Table(
        title=Text(title, "table.title"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
    )
    table.caption_justify = "left"
    for heading in ("layer", "M x K x N", *GEMMS, "modelled", "recipe (kernel), or reason"):
        table.add_column(heading, overflow="fold")
    for layer in by_layer(rows):
        first = next(iter(layer.values()))
        cells = [
            first.label,
            shape_text(first),
            *(_outcome(layer.get(gemm)) for gemm in GEMMS),
            f"{speedup:.2f}x" if (speedup := modelled_speedup(layer.values())) else "-",
            notes(layer.values()),
        ]
        table.add_row(*map(Text, cells))  # as Text, so that no name is read as markup
    if report.uncompiled:
        names = first_few(report.uncompiled)
        table.caption = Text(f"{len(report.uncompiled)} more weights {UNCOMPILED}: {names}")
    elif not report.gemms:
        table.caption = Text(NO_GEMMS)
    return table


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _outcome(record: GemmRecord | None) -> str:
    if record is None:
        return "-"
    if not record.converted:
        return "no"
    return formats([record]) if record.sqnr_db is None else f"{record.sqnr_db:.1f} dB"
