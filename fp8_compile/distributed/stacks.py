"""The FP8 gathers of a stack of experts. Each rank has whole experts, so no scale spans ranks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fp8_compile.distributed.source import Need, Source
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import Recipe
from fp8_compile.numerics.stored import Stored


class StackSource(Source):
    def _guess(self, recipe: Recipe, flavor: str, backward: bool) -> list[Need]:
        return [replace(need, delayed=None) for need in super()._guess(recipe, flavor, backward)]

    def _spans_ranks(self, layout: Layout) -> bool:
        return False

    def _packed_size(self, layout: Layout) -> int:
        grid = Blocks.of(layout).grid_of(self.like_shard.shape)
        return self.like_shard.numel() + math.prod(grid) * layout.descale_dtype.itemsize

    def _pack(self, need: Need) -> tuple[Tensor, None]:
        held = Stored.of(self._padded().to(need.dtype), need.layout)
        return torch.cat([held.descales.flatten().view(torch.uint8), held.data.flatten()]), None

    def stack(self, layout: Layout, dtype: torch.dtype) -> Stored:
        """All the experts, with the bytes and scales of `layout`."""
        need = Need(layout.canonical(), dtype, None)
        parts = self._received(need).gathered.view(self.sharding.world, -1)
        descales, data = parts.tensor_split([parts.shape[1] - self.like_shard.numel()], dim=1)
        count, *grid = Blocks.of(layout).grid_of(self.shape)
        descales = descales.clone(memory_format=torch.contiguous_format).view(layout.descale_dtype)
        data = data.reshape(-1, *self.shape[1:])[:count]
        return Stored(data, descales.reshape(-1, *grid)[:count], need.layout)
