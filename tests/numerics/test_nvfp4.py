"""NVFP4's bytes against the oracle and torchao, and what its random rounding must keep."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from fp8_compile import Cast, Config, Gemm, Recipe
from fp8_compile.errors import ConfigError
from fp8_compile.ir import ops
from fp8_compile.numerics import nvfp4
from fp8_compile.numerics.formats import unpack
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import recipe_to_data
from tests.support import oracle

pytestmark = pytest.mark.core
ROWS = Layout.parse("e2m1 1x16 e4m3 N 1x16")
RANDOM = Layout.parse("e2m1 1x16 e4m3 N 1x16 stochastic")


def cast(x, layout=ROWS, seeds=None):
    amax = ops.amax(x, None, None, layout.amax_text)
    return ops.cast(x, [amax], str(layout), None, seeds)


def values(x, layout=ROWS, seeds=None):
    data, *descales = cast(x, layout, seeds)
    return ops.dequantize(data, descales, str(layout))


def small_domain():
    """Every bfloat16 value up to 6, and each tie's float32 neighbours, under scales of one.

    Then block amaxes on and around every tie between two e4m3 scales.
    """
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    near = torch.cat([ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    x = torch.cat([every[every.abs() <= 6], near, -near])
    x = torch.nn.functional.pad(x, (0, -len(x) % 15)).view(-1, 15)
    x = torch.cat([torch.full([len(x), 1], 6.0), x], 1)
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = 3 * (scales[1:] + scales[:-1])
    amaxes = torch.cat([6 * scales, between, between.nextafter(0 * between), between * 1.0000002])
    return torch.cat([x, amaxes[:, None] * torch.linspace(-1, 1, 16)])


@pytest.mark.parametrize(
    "x", [small_domain(), torch.randn(64, 96) * torch.randn(64, 1).mul(3).exp()]
)
def test_the_bytes_are_torchaos_and_the_oracles(x):
    data, inner, outer = cast(x)
    their_inner, theirs = nvfp4_quantize(x, 16, x.abs().max() / (448 * 6))
    assert torch.equal(data, theirs) and torch.equal(inner, their_inner.view(torch.int8).flatten())
    scaled, wanted_inner, wanted_outer = oracle.nvfp4(x)
    assert np.array_equal(unpack(data), scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    assert np.array_equal(inner.view(torch.float8_e4m3fn).float(), wanted_inner.flatten())
    assert outer == wanted_outer


def test_square_blocks_hold_the_same_values_both_ways():
    x = torch.randn(41, 70).bfloat16()
    plain, transposed = (values(x, Layout.parse(f"e2m1 16x16 e4m3 {way} 16x16")) for way in "NT")
    assert torch.equal(plain, transposed.T)
    torch.testing.assert_close(plain[:41].double(), oracle.nvfp4_rounded(x, 16), rtol=2e-7, atol=0)


def test_the_hadamard_transform_cancels_in_a_product():
    a, b = torch.randn(2, 5, 48)
    torch.testing.assert_close(nvfp4.hadamard(a, 1), torch.from_numpy(oracle.hadamard(a)).float())
    torch.testing.assert_close(nvfp4.hadamard(a, 1) @ nvfp4.hadamard(b.T, 0), a @ b.T)


def test_stochastic_rounding_picks_a_neighbour_and_is_unbiased():
    line = torch.tensor(
        [6, 0, 0.01, 0.2, -0.45, 0.5, 0.7, -0.99, 1.1, 1.9, -2.3, 3, 3.3, 4.1, -5, 5.9]
    )
    x, count = line.repeat(256, 64), 256 * 64
    rounded = values(x, RANDOM, torch.tensor([7, 0, 0, 0], dtype=torch.int32)).view(-1, 16)
    grid = torch.from_numpy(oracle.E2M1)
    above = grid[torch.searchsorted(grid, line.abs())]
    below = grid[torch.searchsorted(grid, line.abs(), right=True) - 1]
    rounded = (rounded * 2).round() / 2  # without the last bit of the scales' product
    assert ((rounded.abs() == above) | (rounded.abs() == below)).all()
    deviation = ((above - line.abs()) * (line.abs() - below) / count).sqrt()
    assert ((rounded.mean(0) - line).abs() <= 4 * deviation).all()


def test_the_noise_of_neighbours_and_of_other_seeds_is_unrelated():
    places = torch.arange(256)[:, None], torch.arange(256)[None, :]
    first, second = (
        nvfp4.noise(torch.tensor(n, dtype=torch.int32), *places).double() for n in (0, 1)
    )
    others = second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1), first.T
    correlations = torch.corrcoef(torch.stack([first, *others]).flatten(1))[0, 1:]
    assert correlations.abs().max() < 4 / 256


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_stays_so(number):
    x = torch.randn(32, 32)
    x[3, 4] = number
    assert values(x).isnan().all()


def test_zeros_stay_zeros():
    assert not values(torch.zeros(4, 32)).any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Cast("e2m1"),
        lambda: Cast("e4m3", "1x16"),
        lambda: Cast(stochastic=True),
        lambda: Gemm(Cast(), Cast("e2m1", "1x16")),
        lambda: Gemm(Cast("e2m1", "1x16", hadamard=True), None),
        lambda: Recipe(Gemm(Cast("e2m1", "1x16", stochastic=True), None), None, None),
    ],
)
def test_casts_that_do_not_go_together_are_refused(build):
    with pytest.raises(ConfigError, match=r"e2m1|stochastically"):
        build()


def test_a_changed_recipe_is_stored_whole_and_others_as_before():
    changed = Recipe.named("nvfp4", grad_input=None)
    assert Config(recipe=recipe_to_data(changed)).recipe == changed
    assert "hadamard" not in str(recipe_to_data(Recipe.named("rowwise", grad_input=None)))
