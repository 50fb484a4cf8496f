"""Writing NVFP4 weights, with the global scales that compressed-tensors and vLLM want."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from fp8_compile.checkpoints import schemes
from fp8_compile.checkpoints.exporting import rounding, servable, whole
from fp8_compile.checkpoints.schemes import NVFP4
from fp8_compile.errors import Fp8Warning
from fp8_compile.numerics.stored import Stored

_INPUT, _WEIGHT = "input_global_scale", "weight_global_scale"
_MOST_CLIPPED = 7 / 6  # half a step above the largest value


class Packer:
    """vLLM applies one global scale to all the `weights` that it joins, so here they share one.

    `sources` gives a weight with its adapters merged, and then its base if it has adapters and
    is stored. `loaded` has the global scales of the model's checkpoint, by their names.
    """

    def __init__(
        self,
        weights: Mapping[str, servable.Weight],
        sources: Callable[[str], Iterator[Tensor]],
        loaded: Mapping[str, float],
    ) -> None:
        self.sources, self.loaded = sources, loaded
        self.sharing = _by_member(weights, whole_experts=False)
        self.outer: dict[frozenset[str], Tensor] = {}
        self.has_warned = False
        # An input's scale takes calibration, so only a checkpoint can have brought one.
        self.with_input_scales = {
            key for key, members in _by_member(weights, whole_experts=True).items()
            if all(_beside(x, _INPUT) in loaded for k in members for x in weights[k].published)
        }  # fmt: skip

    def held(self, key: str) -> Stored:
        """All the ranks that hold the weight must call it."""
        if (members := self.sharing[key]) not in self.outer:
            each = map(self._own_outer, sorted(members))
            self.outer[members] = functools.reduce(torch.maximum, each)
        outer, (source, *base) = self.outer[members], self.sources(key)
        held = whole.in_fp8(source, NVFP4, outer)
        if base:
            before = whole.in_fp8(base[0], NVFP4).under(outer, NVFP4)
            return rounding.keeping_change(key, source, held, before)
        assert held.outer is not None
        if (held.outer == outer).all():
            return held.with_parts(held.data, held.descales, outer, layout=NVFP4)
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"vLLM gives the layers that it joins one global scale, so the block scales of "
                f"stored weights such as {key!r} are rounded again to share it. To round once, "
                "export plain weights.",
                Fp8Warning,
                stacklevel=1,
            )
        return held.under(outer, NVFP4)

    def _own_outer(self, key: str) -> Tensor:
        """A stored base keeps its own if it can, as another would move all that it is joined to."""
        needed, *base = (whole.outer_descales(x, NVFP4) for x in self.sources(key))
        return torch.where(needed > _MOST_CLIPPED * base[0], needed, base[0]) if base else needed

    def tensors(self, key: str, name: str, x: Stored) -> dict[str, Tensor]:
        """Those for `x`, which is the checkpoint's weight `name` and comes of the model's `key`."""
        assert x.outer is not None
        weight, inputs = _beside(name, _WEIGHT), _beside(name, _INPUT)
        made = {
            f"{name}_packed": x.data,
            f"{name}_scale": x.descales.view(torch.float8_e4m3fn),
            weight: schemes.global_scale(x.outer, self.loaded.get(weight)),
        }
        if key in self.with_input_scales:
            made[inputs] = x.outer.new_tensor([self.loaded[inputs]])
        return made


def _beside(weight: str, name: str) -> str:
    return weight.removesuffix("weight") + name


def _by_member(
    weights: Mapping[str, servable.Weight], whole_experts: bool
) -> dict[str, frozenset[str]]:
    """For each weight, all that it is joined with, directly or through others."""
    found = {key: frozenset([key]) for key in weights}
    for members in servable.joined(weights, whole_experts):
        union = frozenset[str]().union(*(found[key] for key in members))
        found |= dict.fromkeys(union, union)
    return found
