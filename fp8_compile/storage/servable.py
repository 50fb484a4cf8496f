"""Which weights the loaders of vLLM and transformers take in FP8, and why not the others."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from fp8_compile.numerics.layouts import Layout

# vLLM runs each of these as one GEMM, and so all the experts of a layer.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def fused(keys: Iterable[str]) -> list[list[str]]:
    """The sets of two or more of these weights that a server joins."""
    sets = defaultdict(list)
    for key in keys:
        parent, _, name = key.removesuffix(".weight").rpartition(".")
        if experts := re.match(r"(.*\.)?experts\.", key):
            sets[experts[0], ()].append(key)
        elif family := next((each for each in _FUSED if name in each), None):
            sets[parent, family].append(key)  # type: ignore[index]
    return [each for each in sets.values() if len(each) > 1]


def objections(
    weights: Mapping[str, tuple[nn.Module, tuple[int, ...]]],
    layouts: Mapping[str, Layout],
    takes_stacks: bool,
    published: Collection[str],
    stay_stacked: Collection[str],
) -> dict[str, str]:
    """For each of `layouts` that must be written in high precision, why.

    `weights` has each matrix's module and shape. Those that were `published` in this layout have
    loaders that take them. The loaders cut no experts out of the stacks that `stay_stacked`.
    """
    found = {}
    for key, layout in layouts.items():
        why = _alone(*weights[key], layout, takes_stacks)
        if key in stay_stacked:
            why = (
                "is a stack that this architecture saves whole, which transformers misreads in FP8"
            )
        if why and key not in published:
            found[key] = why
    for members in fused(weights):
        kinds = {
            layouts[k].granularity if k in layouts and k not in found else None for k in members
        }
        if len(kinds) > 1 and not all(key in published for key in members if key in layouts):
            listed = ", ".join(
                key.removesuffix(".weight").rpartition(".")[2] for key in members[:3]
            )
            why = f"is one of {listed}, which vLLM joins; give them one recipe, or skip them all"
            found |= {key: why for key in members if key in layouts and key not in found}
    return found


def _alone(
    module: nn.Module, shape: tuple[int, ...], layout: Layout, takes_stacks: bool
) -> str | None:
    rows, columns = shape[-2:]
    if len(shape) == 3:
        if not takes_stacks:
            return "is a stack of experts, which only layout='fp8' holds, with blockwise scales"
        if getattr(module, "is_transposed", False) or getattr(module, "has_bias", False):
            return "is a stack that is transposed or has a bias, unlike the loaders' FP8 experts"
    elif not isinstance(module, nn.Linear):
        return f"is a {type(module).__name__}, not an nn.Linear"
    if rows == 1:  # as a shared expert's gate
        return "has one output, and vLLM builds such gates in high precision"
    if layout.scheme.is_e8m0 and columns % layout.block[1]:
        return f"has {columns} inputs, which are not whole MX blocks"
    if layout.has_block_scales and (rows % layout.block[0] or columns % layout.block[1]):
        return f"is {rows}x{columns}, which is not whole blocks of 128; use the rowwise recipe"
    return None
