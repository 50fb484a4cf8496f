"""What became of one GEMM of one layer."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fp8_compile.errors import first_few
from fp8_compile.hardware.targets import BF16
from fp8_compile.ir.plan import CONVOLUTION, SLOWER

UNCOMPILED = "have not run, or ran outside compiled code"
NO_GEMMS = (
    "No GEMM has reached the backend. If the model has run and has any, Dynamo left them to eager "
    "mode: TORCH_LOGS=graph_breaks says why."
)


@dataclass(frozen=True)
class GemmRecord:
    fqn: str
    gemm: str  # "output", "grad_input" or "grad_weight"
    shape: tuple[int | str, ...]  # rows, contraction, columns
    converted: bool
    reason: str | None = None  # why it was not converted
    parameter: str | None = None
    recipe: str | None = None
    kernel: str | None = None  # "vendor", "triton", "bf16" or "emulated"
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
    # The function that it is in, if Dynamo has stopped compiling that and runs new calls eagerly.
    past_recompile_limit: str | None = None
    # Under a speculative recipe: for each operand, the share of casts that had to be repeated.
    misses: dict[str, float] | None = None
    # Under async tensor parallelism: whether the collectives beside it are fused with it.
    overlap: str | None = None
    chosen_because: str | None = None  # why `auto` picked its recipe
    bits: int = 8  # of its operands' elements, if it is converted: 4 for NVFP4

    @property
    def is_modelled_slower(self) -> bool:
        """Whether it stays in high precision only because FP8 would not gain."""
        return (self.reason or "").startswith(SLOWER)

    @property
    def label(self) -> str:
        """Its module, or its weight if that is not simply the module's `weight`."""
        module, _, attribute = (self.parameter or "").rpartition(".")
        if self.parameter and module == self.fqn and attribute != "weight":
            return self.parameter
        return self.fqn or self.parameter or "(model)"


def weight_gemms(records: Iterable[GemmRecord]) -> list[GemmRecord]:
    """Those that headlines count: not products of two activations, and not convolutions."""
    return [each for each in records if each.parameter is not None and each.reason != CONVOLUTION]


def formats(records: Iterable[GemmRecord]) -> str:
    """Those of the converted GEMMs: "FP8", "NVFP4" or "FP8 or NVFP4"."""
    bits = {each.bits for each in records if each.converted}
    return " or ".join(name for n, name in ((8, "FP8"), (4, "NVFP4")) if n in bits) or "FP8"


def headline(records: Collection[GemmRecord]) -> str:
    counted = weight_gemms(records)
    text = (
        f"{sum(each.converted for each in counted)} of {len(counted)} GEMMs in {formats(counted)}"
    )
    if others := len(records) - len(counted):
        text += f" (not counting {others} without a weight matrix)"
    return text


def auto_notices(records: Iterable[GemmRecord]) -> list[str]:
    """A sentence for each recipe that `auto` picked, with its reason."""
    weights = defaultdict(set)
    for record in records:
        if record.chosen_because:
            weights[record.recipe, record.chosen_because].add(record.parameter)
    return [
        f"auto chose {recipe} for {len(names)} weight{'s' * (len(names) > 1)}: {why}"
        for (recipe, why), names in weights.items()
    ]


def recompile_notice(records: Iterable[GemmRecord]) -> str | None:
    functions = list(dict.fromkeys(filter(None, (each.past_recompile_limit for each in records))))
    if not functions:
        return None
    return (
        f"Dynamo hit its recompile limit in {first_few(functions)}, and runs calls that fit none "
        "of its graphs in eager mode, in high precision. Raise "
        "torch._dynamo.config.recompile_limit; TORCH_LOGS=recompiles says what keeps changing."
    )


def modelled_totals(records: Iterable[GemmRecord]) -> tuple[float, float]:
    """Seconds as converted, and in bfloat16."""
    pairs = [(each.modelled_seconds or 0, each.modelled_bf16_seconds or 0) for each in records]
    return sum(ours for ours, _ in pairs), sum(bf16 for _, bf16 in pairs)


def modelled_speedup(records: Iterable[GemmRecord]) -> float | None:
    ours, bf16 = modelled_totals(records)
    return bf16 / ours if ours else None


def modelled_chip(records: Iterable[GemmRecord]) -> str | None:
    return next((each.modelled_on for each in records if each.modelled_on), None)


def by_layer(records: Iterable[GemmRecord]) -> list[dict[str, GemmRecord]]:
    layers: list[dict[str, GemmRecord]] = []
    open_rows: dict[tuple[str, str | None], dict[str, GemmRecord]] = {}
    for record in records:
        key = record.fqn, record.parameter
        is_second_gradient = record.parameter is None and record.gemm != "output"
        if key not in open_rows or (record.gemm in open_rows[key] and not is_second_gradient):
            layers.append({})
            open_rows[key] = layers[-1]
        open_rows[key][record.gemm] = record
    return layers


def folded(records: Iterable[GemmRecord]) -> list[GemmRecord]:
    """One layer for the same layer of all the blocks in which it fares alike, at its worst SQNR."""
    alike: dict[object, list[dict[str, GemmRecord]]] = defaultdict(list)
    for layer in by_layer(records):
        outcomes = tuple((each.gemm, each.shape, notes([each])) for each in layer.values())
        alike[_without_numbers(next(iter(layer.values())).label), outcomes].append(layer)
    result = []
    for number, group in enumerate(alike.values()):
        label = next(iter(group[0].values())).label
        name = f"{_without_numbers(label)} ({len(group)})" if len(group) > 1 else label
        for gemm in group[0]:
            worst = min((layer[gemm] for layer in group), key=_latest_sqnr)
            result.append(dataclasses.replace(worst, fqn=name, parameter=str(number)))
    return result


def _without_numbers(label: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", label)


def _latest_sqnr(record: GemmRecord) -> float:
    if record.sqnr_db is None:
        return math.inf
    return -math.inf if math.isnan(record.sqnr_db) else record.sqnr_db


def shape_text(record: GemmRecord) -> str:
    return " x ".join(map(str, record.shape))


def verdict(record: GemmRecord) -> str:
    kernel = (
        f"bf16 GEMM on the {formats([record])} values" if record.kernel == BF16 else record.kernel
    )
    return record.reason or f"{record.recipe} ({kernel})"


def notes(layer: Collection[GemmRecord]) -> str:
    said = [verdict(record) for record in layer]
    for record in layer:
        said += [f"{role} gathered in {how}" for role, how in record.gathers.items()]
        said += [f"{record.gemm}: weight {record.storage}"] if record.storage else []
        said += [f"{record.gemm}: {record.overlap}"] if record.overlap else []
        said += ["eager past the recompile limit"] if record.past_recompile_limit else []
    return "; ".join(dict.fromkeys(said))
