"""Turn the JSON of `make gpu-check` into the page of timed figures."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

VERSION = 2
Row = dict[str, Any]
Rows = dict[str, Row]


def _table(title: str, rows: Rows, columns: dict[str, Callable[[str, Row], str]]) -> Iterator[str]:
    """A job that did not finish keeps its line, which says so."""
    if not rows:
        return
    yield f"\n## {title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}"
    for name, row in rows.items():
        state = " (failed)" if "error" in row else " (skipped)" if "skipped" in row else ""
        cells = (cell(name, row) for cell in columns.values())
        yield f"| {name.replace(':', ' ')}{state} | {' | '.join(cells)} |"


def _figure(key: str, form: str = "{}", factor: float = 1) -> Callable[[str, Row], str]:
    def cell(name: str, row: Row) -> str:
        return form.format(row[key] if factor == 1 else row[key] * factor) if key in row else ""

    return cell


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else ""


def _steps(rows: Rows) -> Iterator[str]:
    def over(way: str) -> Callable[[str, Row], str]:
        def cell(name: str, row: Row) -> str:
            peer = rows.get(f"{name.split()[0]} {way}", {})
            return _ratio(peer.get("step_ms"), row.get("step_ms"))

        return cell

    columns = {
        "Step, ms": _figure("step_ms", "{:.2f}"),
        "Over bfloat16": over("inductor"),
        "Over torchao tensorwise": over("torchao:tensorwise"),
        "Host, ms": _figure("host_ms", "{:.2f}"),
        "Peak memory, MiB": _figure("peak_mib", "{:.0f}"),
        "Output SQNR, dB": _figure("output_sqnr_db", "{:.1f}"),
        "Attention": _figure("attention"),
    }
    return _table("One training step", rows, columns)


def _accumulation(rows: Rows) -> Iterator[str]:
    columns = {"Speed, fast": lambda _, row: _ratio(row.get("promoted_us"), row.get("fast_us"))}
    columns |= {
        f"{how.capitalize()}, {operands}, dB": _figure(f"{how}_{operands}_sqnr_db", "{:.1f}")
        for operands in ("centred", "shifted")
        for how in ("promoted", "fast")
    }
    return _table("Fast accumulation in the gradient GEMMs, on Gaussian operands", rows, columns)


def _calibration(rows: Rows) -> Iterator[str]:
    rates = {
        "bfloat16, TFLOP/s": _figure("bf16_rate", "{:.0f}", 1e-12),
        "FP8, TFLOP/s": _figure("fp8_rate", "{:.0f}", 1e-12),
        "Copy, TB/s": _figure("bandwidth", "{:.2f}", 1e-12),
        "Launch, us": _figure("launch_seconds", "{:.1f}", 1e6),
    }
    yield from _table("Calibration", {n: r for n, r in rows.items() if n == "rates"}, rates)
    speeds = {name.capitalize(): _figure(name, "{:.2f}x") for name in ("timed", "modelled")}
    linears = {name: row for name, row in rows.items() if name != "rates"}
    yield from _table("One linear layer over bfloat16, and the speed model", linears, speeds)


def page(machine: Row, stages: dict[str, Rows]) -> str:
    described = ", ".join(f"{name} {machine[name]}" for name in machine if name != "device")
    lines = [
        "# Timed on a GPU\n",
        f"Timed on {machine['device']} ({described}) by `make gpu-check`.",
    ]
    if values := stages.get("values"):
        bad = [name for name, row in values.items() if row.keys() & {"error", "skipped"}]
        listed = f" Failed or skipped: {'; '.join(bad)}." if bad else ""
        lines.append(f"{len(values) - len(bad)} of {len(values)} checks of values passed.{listed}")
    kernels = {"Time, us": _figure("us", "{:.0f}"), "Speed": _figure("share", "{:.0%}")}
    timed = (stages.get(name, {}) for name in ("steps", "more-steps", "experts"))
    lines += _steps({job: row for rows in timed for job, row in rows.items()})
    lines += _table("Kernels", stages.get("kernels", {}), kernels | {"Of": _figure("against")})
    lines += _accumulation(stages.get("accumulation", {}))
    lines += _calibration(stages.get("calibration", {}))
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="a later file's rows win")
    parser.add_argument("--output", type=Path, default=Path("docs/reference/gpu-results.md"))
    args = parser.parse_args(arguments)
    runs, stages = [json.loads(path.read_bytes()) for path in args.results], {}
    for path, run in zip(args.results, runs, strict=True):
        if run.get("version") != VERSION:
            sys.exit(f"{path} is not in format version {VERSION}. Run `make gpu-check` again.")
        if run["rehearsal"]:
            sys.exit(f"{path} is from a rehearsal, which times nothing. Run it on a GPU.")
        if run["machine"] != runs[0]["machine"]:
            sys.exit(f"{path} is from another machine than {args.results[0]}. Give one machine's.")
        for stage, rows in run["stages"].items():
            stages[stage] = stages.get(stage, {}) | rows
    args.output.write_text(page(runs[0]["machine"], stages))
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    main()
