"""The figures of a deep model, from the code of a few of its layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fp8_compile.offline.explain import Explanation
from fp8_compile.offline.launches import Parts

TOTALS = ("launches", "traffic_bytes", "saved_bytes", "modelled_seconds")


def weights_of(counts: Sequence[int]) -> list[int]:
    """How often to count a model's first layers alone, and then with one more of each kind.

    `counts` says how many further layers each kind has. Each costs what one adds to the first
    layers, so the embeddings and the head count once.
    """
    return [1 - sum(counts), *counts]


def at_full_depth(terms: Sequence[tuple[int, Explanation]], layers: int) -> Explanation:
    """The first of the `terms`, with the weighted sums of their figures and their baselines'."""
    baseline = _summed([(weight, each.baseline) for weight, each in terms])
    return replace(_summed(terms), _unconverted=lambda: baseline, _extrapolated_layers=layers)


def _summed(terms: Sequence[tuple[int, Explanation]]) -> Explanation:
    totals: dict[str, Any] = {
        name: sum(weight * getattr(x, name) for weight, x in terms) for name in TOTALS
    }
    scaled = ([weight * part for part in x.modelled_parts] for weight, x in terms)
    parts = Parts(*map(sum, zip(*scaled, strict=True)))
    return replace(terms[0][1], **totals, modelled_parts=parts)
