"""The step from a tile to one NVFP4 copy and its two levels of descales."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fp8_compile.kernels.steps.base import Input, Lines
from fp8_compile.kernels.steps.quantize import AMAX_NOISE, Quantize
from fp8_compile.kernels.tile import Axis, Scope
from fp8_compile.kernels.windows import Launch, Part, Piece
from fp8_compile.numerics import nvfp4
from fp8_compile.numerics.blocks import Blocks


@dataclass(frozen=True)
class QuantizeNvfp4(Quantize):
    """`amax` gives the outer descale. That of a Hadamard transform is taken after it."""

    seeds: Input | None = None  # for stochastic rounding

    def scale_blocks(self, scope: Scope, along: Axis) -> Lines:
        q, tile, height = self.name, scope.tile, self.layout.scheme.pooled_rows
        matrix = f"hadamard({self.matrix}, {along.dim})" if self.layout.hadamard else self.matrix
        yield f"{q}_blocks = in_blocks({matrix}, {nvfp4.BLOCK}, {along.dim})"
        yield f"{q}_amax = block_amaxes({q}_blocks, {along.dim}, False)"
        if height > 1:
            yield f"{q}_amax = pooled_amaxes({q}_amax, {height}, {along.dim})"
        yield f"{q}_outer = outer_descale(tl.load({self.amax} + {tile.own_group}))"
        mask = "first_row + first_column == 0"
        if tile.groups:  # each has a first tile, also if it is empty
            is_first = "first_position + first_column == group_position"
            mask = f"({is_first}) & (group < {tile.groups.number})"
        yield f"tl.store(outer_{q}{scope.suffix} + {tile.own_group}, {q}_outer, mask={mask})"
        yield f"{q}_descale = inner_descale({q}_amax, {q}_outer)"
        yield f"{q}_scale = two_level_scale({q}_descale, {q}_outer)"

    def convert(self, scope: Scope, scaled: str, along: Axis) -> Lines:
        q, codes = self.name, f"to_e2m1({scaled})"
        if self.seeds is not None:
            seed = f"tl.load({self.seeds} + {int(self.layout.transposed)})"
            codes = f"to_e2m1_stochastically({scaled}, noise({seed}, row, column))"
        yield f"{q} = pack_pairs({codes}, {along.dim})"

    def written_whole(self, launch: Launch) -> Iterator[Piece]:
        outer = nvfp4.outer_descales(self.amaxes(launch))
        yield launch.piece(self.results[2], outer[:-1] if self.layout.groups else outer)

    def cast_blocks(self, launch: Launch, part: Part, kernels: Tensor | None) -> list[Tensor]:
        layout, outer, noise = self.layout, nvfp4.outer_descales(self.amaxes(launch)), None

        def oriented(grid: Tensor) -> Tensor:
            return grid.t() if layout.transposed else grid

        if part.groups is not None:
            outer = oriented(outer[part.groups[:: Blocks.of(layout).height], None])
        x = nvfp4.hadamard(oriented(part.values), 1) if layout.hadamard else oriented(part.values)
        inner = nvfp4.inner_descales(x, outer, layout)
        if kernels is not None:
            sides = (x * (1 - AMAX_NOISE), x * (1 + AMAX_NOISE))
            inner = oriented(kernels).clamp(
                *(nvfp4.inner_descales(y, outer, layout) for y in sides)
            )
        if self.seeds is not None:
            seed = launch.input(self.seeds)[int(layout.transposed)]
            places = part.source_rows[:, None], launch.arange(part.columns)[None, :]
            noise = oriented(nvfp4.noise(seed, *places))
        return [oriented(nvfp4.quantize(x, inner, outer, noise)), oriented(inner)]
