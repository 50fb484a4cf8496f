"""The figures of a deep model, from the code of its first few layers."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from fp8_compile.offline.explain import Explanation
from fp8_compile.offline.launches import Parts

TOTALS = ("launches", "traffic_bytes", "saved_bytes", "modelled_seconds")


def at_full_depth(
    explained: Callable[[int], Explanation], layers: int, kinds: Sequence[Hashable]
) -> Explanation:
    """`explained(layers)`, with its figures and its baseline's extended to all of `kinds`.

    `explained(n)` explains the model's first n layers. Each later layer costs what the first
    of its kind adds, so the embeddings and the head count once.
    """
    weights, later = Counter({layers: 1}), list(kinds[layers:])
    for kind, count in Counter(later).items():
        first = layers + later.index(kind)
        weights.update({first + 1: count, first: -count})
    terms = [(weight, explained(depth)) for depth, weight in weights.items() if weight]
    found = explained(layers)
    baseline = _summed(found.baseline, [(weight, each.baseline) for weight, each in terms])
    return replace(
        _summed(found, terms), _unconverted=lambda: baseline, _extrapolated_layers=len(kinds)
    )


def _summed(found: Explanation, terms: list[tuple[int, Explanation]]) -> Explanation:
    totals: dict[str, Any] = {
        name: sum(weight * getattr(x, name) for weight, x in terms) for name in TOTALS
    }
    scaled = ([weight * part for part in x.modelled_parts] for weight, x in terms)
    return replace(found, **totals, modelled_parts=Parts(*map(sum, zip(*scaled, strict=True))))
