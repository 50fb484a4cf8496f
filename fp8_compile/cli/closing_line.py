"""The one line that says how much of a run was in FP8."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8_compile._torch import recompiles
from fp8_compile.diagnostics.records import UNCOMPILED, formats, weight_gemms
from fp8_compile.diagnostics.report import Report
from fp8_compile.errors import first_few

NOTHING_COMPILED = (
    "Nothing was compiled, so nothing ran in FP8. Switch on the program's own torch.compile "
    "setting. If that is on, see TORCH_LOGS=graph_breaks, and check that the processes which it "
    "starts inherit its environment."
)
NO_ANSWER = "Still running or killed, so not counted."


class Summary(NamedTuple):
    """What one process has to say."""

    rank: int
    text: str
    has_gemms: bool


def describe(report: Report, has_converted: bool) -> str:
    """`has_converted` also covers the time before the program cleared the report, if it did."""
    gemms = weight_gemms(report.gemms)
    if converted := [gemm for gemm in gemms if gemm.converted]:
        recipes = ", ".join(dict.fromkeys(str(gemm.recipe) for gemm in converted))
        share = 100 * len(converted) // len(gemms)
        text = f"{len(converted)} of {len(gemms)} weight GEMMs in {formats(converted)}"
        text += f" ({share}%), under {recipes}."
    elif has_converted:
        text = "GEMMs ran in FP8, but none since the program called fp8_compile.reset()."
    else:
        reasons = list(dict.fromkeys(gemm.reason for gemm in gemms if gemm.reason))
        cause = first_few(reasons) if reasons else "the compiled code has no GEMM with a weight"
        remedy = "See --report for each GEMM" if reasons else "Have the program compile its model"
        text = f"Nothing ran in FP8: {cause}. {remedy}."
    if gathered := {x.parameter for x in converted if x.gathers.get("weight") in ("FP8", "NVFP4")}:
        text += f" Weights gathered in FP8: {len(gathered)}."
    if paths := report.uncompiled:
        text += f" {len(paths)} more weights {UNCOMPILED}, in high precision: {first_few(paths)}."
    if given_up := recompiles.functions_past_limit():
        text += (
            f" Past Dynamo's recompile limit, calls of {first_few(given_up)} ran outside "
            "compiled code, in high precision."
        )
    if report.kernel_notices:
        text += f" Kernels that failed their check, or had none: {len(report.kernel_notices)}."
    return text


def of_all(summaries: Sequence[Summary]) -> str:
    """One line for all the processes. Those that fared alike are told of together."""
    ranks = defaultdict(list)
    for summary in sorted(summaries):
        ranks[summary.text].append(summary.rank)
    if len(summaries) == 1 and not summaries[0].rank:
        return summaries[0].text
    lines = (f"{_processes(alike)}: {text}" for text, alike in ranks.items())
    return " ".join(lines) or NOTHING_COMPILED


def _processes(ranks: list[int]) -> str:
    if len(ranks) > 1:
        return f"In each of {len(ranks)} processes"
    return f"On rank {ranks[0]}" if ranks[0] else "In one process"
