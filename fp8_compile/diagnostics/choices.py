"""Turning what a run chose into options that choose the same on any machine."""

import glob
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fp8_compile.config import Config
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.numerics.recipes import Recipe


class Chosen(NamedTuple):
    """The options that a layer ran under, and the recipe that they gave it."""

    config: Config
    recipe: Recipe


def explicit_options(gemms: Iterable[tuple[GemmRecord, Chosen]]) -> dict[str, Any]:
    """Plain data that names each layer's recipe, less the GEMMs that were modelled to be slower.

    It is a stored config, whose other options are the last layer's. Without layers it is empty.
    """
    recipes: dict[str, Recipe] = {}
    slower: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    config = None
    for record, chosen in gemms:
        config, name, is_slower = chosen.config, record.parameter, record.is_modelled_slower
        if name is None:
            continue
        recipes[name] = chosen.recipe  # also if it is this recipe that keeps the layer out of FP8
        if record.converted or is_slower:
            # A layer that is called twice has one recipe, so FP8 in either call decides.
            slower[name][record.gemm] = is_slower and slower[name].get(record.gemm, True)
    if config is None:
        return {}
    for name, by_gemm in slower.items():
        left_out: dict[str, Any] = {gemm: None for gemm, is_slower in by_gemm.items() if is_slower}
        recipes[name] = replace(recipes[name], **left_out) if left_out else recipes[name]
    if recipes:
        [(usual, _)] = Counter(recipes.values()).most_common(1)
        others = [(glob.escape(name), each) for name, each in recipes.items() if each != usual]
        config = replace(config, recipe=usual, layer_recipes=tuple(others))
    # emulate=False would refuse a machine without FP8 units.
    config = replace(config, policy="all", emulate=config.emulate or None)
    options = json.loads(config.to_json())
    return options | {"layer_recipes": dict(options["layer_recipes"])}
