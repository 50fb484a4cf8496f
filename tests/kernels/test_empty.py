"""Layers and experts that get no tokens, on generated code whose memory starts as NaN."""

import copy

import pytest
import torch
from torch import nn

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.kernels import cast
from fp8_compile.numerics.recipes import RECIPE_NAMES
from fp8_compile.runtime.layers import layer_of
from tests.support import oracle
from tests.support.backends import Interpreted, quick
from tests.support.poison import poisoned
from tests.support.routing import Normed, Routed, Stack, routed_step, up_to_the_last_end
from tests.support.turns import thorough

BF16 = torch.bfloat16
TOKENS, WIDTH = 72, 32


@pytest.fixture(autouse=True)
def few_programs_check_a_guess(monkeypatch):
    monkeypatch.setattr(cast, "_RECAST_PROGRAMS", 3)  # each takes milliseconds in the interpreter


def linear():
    return nn.Linear(WIDTH, WIDTH)


def by_sign(x, weight):
    ends = torch.stack([(x[:, 0] > 0).sum(), (x[:, 0] < torch.inf).sum()]).int()
    return torch._grouped_mm(x, weight.mT, ends)


def through_both(x, weight):
    return torch.bmm(torch.stack([x, -x]), weight.mT).sum(0)


LAYERS = {
    "linear": linear,
    "norm": lambda: Normed(WIDTH),
    "swiglu": lambda: FeedForward(WIDTH, 48),
    "gelu": lambda: nn.Sequential(linear(), nn.GELU(), linear()),
    "grouped": lambda: Stack(by_sign, WIDTH),
    "bmm": lambda: Stack(through_both, WIDTH),
}


def state(model):
    """The histories, and the amaxes that the next guesses come from."""
    guesses = (each for weight in model.parameters() for each in layer_of(weight).all("guesses"))
    return fp8_compile.state_dict(model), [each[:, 0].view(torch.float32) for each in guesses]


def assert_like_emulation(model, calls, target="h100", **options):
    twin = copy.deepcopy(model)
    compiled = Interpreted(model, target, **options)
    emulated = quick(twin, flavor=compiled.target.flavor, **options)
    # A fused producer keeps float32 where the emulation rounds each operator to bfloat16.
    has_producer = any(isinstance(each, Normed | FeedForward | nn.GELU) for each in model.modules())
    for call in calls:
        ours, wanted = routed_step(model, compiled, *call), routed_step(twin, emulated, *call)
        for result, expected in zip(ours, wanted, strict=True):
            if has_producer and expected.any():
                assert oracle.sqnr(expected, result) > 40
            else:
                oracle.assert_matches(result, expected)
        torch.testing.assert_close(state(model), state(twin), rtol=1e-5 * has_producer, atol=0)
    return "".join(compiled.codes)


@pytest.mark.parametrize(
    ("layers", "recipe", "target"),
    [
        ("linear", "tensorwise", "h100"),
        ("grouped", "speculative", "h100"),
        *(thorough("linear", name, "h100") for name in RECIPE_NAMES if name != "tensorwise"),
        *(thorough("grouped", name, "h100") for name in RECIPE_NAMES if name != "speculative"),
        *(thorough("bmm", name, "h100") for name in ("delayed", "rowwise", "blockwise")),
        *(thorough("norm", name, "h100") for name in ("tensorwise", "speculative", "rowwise")),
        *(thorough("swiglu", name, "h100") for name in ("tensorwise", "speculative", "blockwise")),
        thorough("gelu", "delayed", "h100"),
        thorough("linear", "rowwise", "l40s"),
        thorough("linear", "mxfp8", "b200"),
        thorough("grouped", "tensorwise", "mi300x"),
        *(thorough(layers, "mxfp8", "b200") for layers in ("grouped", "bmm")),
    ],
)
def test_a_token_count_that_turns_out_to_be_zero(layers, recipe, target):
    dtype = BF16 if layers in ("linear", "grouped", "bmm") else torch.float32
    model, x = Routed(LAYERS[layers]()).to(dtype), torch.randn(TOKENS, WIDTH, dtype=dtype)
    calls = [(x, torch.arange(TOKENS) < count) for count in (0, 5, 0, 1)]
    assert "fp8_cast" in assert_like_emulation(model, calls, target, recipe=recipe)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "rowwise", "mxfp8"])
def test_without_templates(recipe):
    model, x = Routed(linear()).to(BF16), torch.randn(TOKENS, WIDTH, dtype=BF16)
    calls = [(x, torch.arange(TOKENS) < count) for count in (5, 0)]
    assert_like_emulation(model, calls, recipe=recipe, templates=False)


@pytest.mark.parametrize(
    "recipe", [name if name == "rowwise" else thorough(name) for name in RECIPE_NAMES]
)
def test_tokens_that_no_expert_takes(recipe):
    model = Stack(up_to_the_last_end, WIDTH).to(BF16)
    x = torch.randn(TOKENS, WIDTH, dtype=BF16)
    calls = [(x, torch.tensor(ends, dtype=torch.int32)) for ends in ([0, 0], [0, 9], [0, 0])]
    assert "fp8_cast" in assert_like_emulation(model, calls, recipe=recipe)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((0, 32, 16), {"recipe": "delayed"}),
        *(thorough((0, 32, 16), {"recipe": name}) for name in RECIPE_NAMES if name != "delayed"),
        thorough((0, 32, 16), {"gemm": "triton"}),
        thorough((8, 0, 16), {"recipe": "rowwise"}),
        thorough((8, 32, 0), {"recipe": "speculative"}),
        thorough((8, 0, 16), {"recipe": "blockwise", "gemm": "triton"}),
    ],
    ids=str,
)
def test_a_size_that_is_known_to_be_zero(shape, options):
    tokens, depth, width = shape
    model, x = nn.Linear(depth, width, dtype=BF16), torch.randn(tokens, depth, dtype=BF16)
    assert_like_emulation(model, [(x,)] * 2, **options)


def test_poison_fills_new_and_reused_buffers_but_not_those_updated_in_place():
    code = """
scale = async_compile.triton('scale', '''
def scale(in_ptr0, in_out_ptr0, xnumel):
''') if False else torch.nn.Identity()
scale.run = lambda *_: None

def call(dead, live):
    buf0 = empty_strided_cuda((2, 3), (4, 1), torch.float8_e5m2fnuz)
    buf1 = dead; del dead  # reuse
    buf2 = live; del live  # reuse
    buf3 = buf2.view(2, 2); del buf2  # reuse
    scale.run(buf1, buf3, 4)
    return buf0, buf1, buf3
"""
    scope = {"torch": torch, "empty_strided_cuda": lambda n, _, dtype: torch.zeros(n, dtype=dtype)}
    exec(poisoned(code), scope)
    new, reused, updated = scope["call"](torch.ones(4), torch.ones(4))
    assert new.float().isnan().all() and reused.isnan().all() and updated.eq(1).all()
