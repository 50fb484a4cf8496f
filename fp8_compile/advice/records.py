"""The survey's records, rewritten to say what the advised options would do on the target."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from fp8_compile.advice.choose import Prices, Selection, Trials, as_run, everywhere, usable
from fp8_compile.advice.survey import weight_gemm_of
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.hardware.linears import Linear
from fp8_compile.ir.plan import SURVEYED


def as_advised(
    records: Iterable[GemmRecord],
    layers: Trials,
    choices: Mapping[str, Selection],
    spared: Collection[str],
    prices: Prices,
    floor: float,
) -> Iterator[GemmRecord]:
    for record in records:
        layer, gemm = weight_gemm_of(record)
        if record.reason != SURVEYED:
            yield _kept(record, prices)
        elif gemm in layers.get(layer, ()):
            linear, choice = as_run(layers[layer]), choices[layer]
            name, sqnrs = dict(choice)[gemm], usable(gemm, layers[layer][gemm])
            record = _priced(record, prices, linear, choice, gemm)
            if name:
                kernel = prices.kernel(linear, gemm, name)
                record = replace(record, converted=True, reason=None)
                yield replace(record, recipe=name, kernel=kernel, sqnr_db=sqnrs[name])
            else:
                reason = _reason(max(sqnrs.values()), floor, gemm == "output" and layer in spared)
                yield replace(record, reason=reason)


def _reason(best: float, floor: float, is_spared: bool) -> str:
    if is_spared:
        return "the loss is sensitive to its rounding"
    if best >= floor:
        return f"the recipes that reach {floor:g} dB are modelled to be slower than bfloat16"
    return f"no recipe reaches {floor:g} dB; the best gives {best:.1f}"


def _kept(record: GemmRecord, prices: Prices) -> GemmRecord:
    sizes = [size for size in record.shape if isinstance(size, int)]
    if record.parameter is None or len(sizes) != 3:
        return record
    linear = Linear(sizes[0], sizes[1], sizes[2], ("output",))
    return _priced(record, prices, linear, everywhere(None, linear), "output")


def _priced(
    record: GemmRecord, prices: Prices, linear: Linear, choice: Selection, gemm: str
) -> GemmRecord:
    return replace(
        record,
        modelled_on=prices.roofline.name,
        modelled_seconds=prices.seconds(linear, choice)[gemm],
        modelled_bf16_seconds=prices.bf16_seconds(linear)[gemm],
    )
