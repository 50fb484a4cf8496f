"""The report as one HTML page that needs no other file."""

import html
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from fp8_compile.diagnostics.records import (
    NO_GEMMS,
    UNCOMPILED,
    GemmRecord,
    auto_notices,
    by_layer,
    formats,
    headline,
    modelled_chip,
    modelled_speedup,
    modelled_totals,
    notes,
    recompile_notice,
    shape_text,
    verdict,
)
from fp8_compile.diagnostics.trend import Point
from fp8_compile.numerics.recipes import GEMMS

# Orange to blue, which stays readable with colour blindness.
_COLOURS = {10: (230, 97, 60), 18: (253, 200, 120), 24: (222, 235, 240), 30: (110, 175, 220)}


class ExplainedStep(NamedTuple):
    """What the page shows of an explained step."""

    target: str
    gemms: Sequence[GemmRecord]
    comparisons: list[tuple[str, str, str, float, float]]  # what, how, unit, ours, unconverted
    listings: dict[str, str]  # code, by its title


def render(
    records: Sequence[GemmRecord],
    uncompiled: Sequence[str],
    kernel_notices: Sequence[str],
    trends: Mapping[int, list[Point]],
    step: ExplainedStep | None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    trend_of = {id(records[position]): points for position, points in trends.items()}
    layers = by_layer(records)
    priced = step.gemms if step else records
    measured = [record for record in records if _sqnr(record) is not None]
    page = environment.get_template("page.html.jinja").render(
        headline=headline(records),
        formats=formats(priced),
        coverage=_coverage(records),
        recompile_notice=recompile_notice(records),
        kernel_notices=kernel_notices,
        auto_notices=auto_notices(records),
        no_gemms=NO_GEMMS,
        uncompiled=uncompiled,
        uncompiled_means=UNCOMPILED,
        gemms=GEMMS,
        layers=[_row(layer) for layer in layers],
        worst=_cell(min(measured, key=_rank)) if measured else None,
        scale={sqnr: _colour(sqnr) for sqnr in range(10, 31, 4)},
        trends=[
            [[_rounded(p) for p in trend_of.get(id(layer.get(gemm)), ())] for gemm in GEMMS]
            for layer in (layers if trends else ())
        ],
        chip=modelled_chip(priced),
        comparisons=_comparisons(priced, step),
        step=step,
    )
    # As ASCII it is right in whatever encoding it is saved.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def framed(page: str) -> str:
    """`page` in an iframe, so that it cannot touch a notebook's styles and scripts."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _coverage(records: Sequence[GemmRecord]) -> list[tuple[str, str, int]]:
    """How many GEMMs have each verdict, with their format if they are converted."""
    counts = Counter((formats([r]) if r.converted else "", verdict(r)) for r in records)
    ordered = sorted(counts.items(), key=lambda item: (not item[0][0], -item[1]))
    return [(format, text, count) for (format, text), count in ordered]


def _sqnr(record: GemmRecord) -> float | None:
    """The worst leaves out NaN, which must show if the run is still giving it."""
    has_diverged = record.sqnr_db is not None and math.isnan(record.sqnr_db)
    return record.sqnr_db if has_diverged or record.worst_sqnr_db is None else record.worst_sqnr_db


def _rank(record: GemmRecord) -> float:
    """Lower is worse."""
    sqnr = _sqnr(record)
    return 1000 if sqnr is None else -1000 if math.isnan(sqnr) else max(-999, min(sqnr, 999))


def _colour(sqnr: float) -> str:
    stops = list(_COLOURS)
    sqnr = max(stops[0], min(sqnr, stops[-1]))
    high = next(stop for stop in stops[1:] if stop >= sqnr)
    low = stops[stops.index(high) - 1]
    part = (sqnr - low) / (high - low)
    channels = zip(_COLOURS[low], _COLOURS[high], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * part):02x}" for a, b in channels)


def _cell(record: GemmRecord | None) -> dict[str, Any]:
    if record is None:
        return {"kind": "absent", "text": "", "colour": None}
    if not record.converted or (sqnr := _sqnr(record)) is None:
        kind, text = ("fp8", formats([record])) if record.converted else ("kept", "no")
        return {"kind": kind, "text": text, "colour": None}
    colour = _colour(_rank(record))
    return {"kind": "", "text": f"{sqnr:.1f}", "colour": colour, "record": record}


def _row(layer: dict[str, GemmRecord]) -> dict[str, Any]:
    first = next(iter(layer.values()))
    shares = [share for record in layer.values() for share in record.underflow.values()]
    return {
        "name": first.label,
        "shape": shape_text(first),
        "cells": [_cell(layer.get(gemm)) for gemm in GEMMS],
        "rank": min(map(_rank, layer.values())),
        "underflow": f"{max(shares):.2%}" if shares else "",
        "speedup": f"{speedup:.2f}x" if (speedup := modelled_speedup(layer.values())) else "",
        "notes": notes(layer.values()),
    }


def _rounded(point: Point) -> tuple[int, float, float]:
    return point.step, round(point.sqnr_db, 1), float(f"{100 * point.underflow:.3g}")


def _comparisons(
    records: Sequence[GemmRecord], step: ExplainedStep | None
) -> list[tuple[Any, ...]]:
    """What is compared, how it was found, its unit, our figure, and another with its label."""
    ours, theirs = (1e3 * seconds for seconds in modelled_totals(records))
    rows = [("Linear layers", "modelled", "ms", ours, theirs, "bfloat16")] if ours else []
    return rows + [(*row, "unconverted") for row in (step.comparisons if step else ())]
