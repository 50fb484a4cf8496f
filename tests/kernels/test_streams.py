"""Calls whose layers' state is changed, as by another stream, while their kernels run."""

import contextlib
import itertools
import re
from unittest import mock

import pytest
import torch
from torch import nn
from triton.runtime.interpreter import InterpreterBuilder

import fp8_compile
from benchmarks.models import FeedForward
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.runtime.layers import layer_of
from tests.passes.test_experts import Experts
from tests.runtime.test_state import amax, assert_equal, history
from tests.support import ahead_of_time, oracle
from tests.support.backends import Interpreted, delayed, step
from tests.support.routing import Normed

BF16 = torch.bfloat16
ACCESSES = ("masked_load", "masked_store", "atomic_rmw", "atomic_cas")
thorough = pytest.mark.thorough


def states(model, *kinds):
    layers = map(layer_of, model.parameters())
    return [state for layer in layers for kind in kinds for state in layer.all(kind)]


@contextlib.contextmanager
def interrupted(tensors, interrupt):
    """Calls `interrupt()` after each access that a kernel makes to one of `tensors`."""
    spans = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    def followed(access):
        def run(builder, *arguments, **named):
            result = access(builder, *arguments, **named)
            addresses = next(x.data for x in arguments if hasattr(x, "data"))
            if any(((start <= addresses) & (addresses < stop)).any() for start, stop in spans):
                interrupt()
            return result

        return run

    with contextlib.ExitStack() as stack:
        for name in (f"create_{access}" for access in ACCESSES):
            wrapped = followed(getattr(InterpreterBuilder, name))
            stack.enter_context(mock.patch.object(InterpreterBuilder, name, wrapped))
        yield


class Halves(Experts):
    def forward(self, x):
        return super().forward(x, (torch.arange(1, 3) * 75).int())


MODELS = {
    "linear": lambda: nn.Linear(48, 48, bias=False),
    "norm": lambda: Normed(48),
    "swiglu": lambda: FeedForward(48, 144),
    "experts": lambda: Halves(2, 48, 48),
}


@pytest.mark.parametrize(
    ("build", "options", "reader"),
    [
        ("linear", {}, "fp8_cast"),
        pytest.param("norm", {}, " = RowSum(", marks=thorough),
        pytest.param("swiglu", {"gemm": "triton"}, "fp8_gemm", marks=thorough),
        pytest.param("experts", {}, " = GroupTiles(", marks=thorough),
    ],
)
def test_guesses_that_keep_changing_change_no_result(build, options, reader):
    model, (x, grad) = MODELS[build]().to(BF16), torch.randn(2, 150, 48, dtype=BF16)
    compiled = Interpreted(model, recipe="speculative", **options)
    expected = step(model, compiled, x, grad)
    kernels = "".join(compiled.codes).split("async_compile.triton(")[1:]
    assert any(reader in each and "atomic_cas" in each for each in kernels)
    caches = states(model, "guesses")
    right = [cache[:, 0].view(torch.float32).clone() for cache in caches]

    for gains in map(itertools.cycle, ([256, 1, 1], [1 / 256])):

        def overwrite(gains=gains):
            gain = next(gains)
            for cache, amaxes in zip(caches, right, strict=True):
                cache.data[:, 0] = (amaxes * gain).view(torch.int32)

        overwrite(iter([1]))
        with interrupted(caches, overwrite):
            assert_equal(step(model, compiled, x, grad), expected)


def test_no_amax_is_lost_or_entered_twice_beside_another_streams_steps():
    layer, (x, grad) = MODELS["linear"]().to(BF16), torch.randn(2, 16, 48, dtype=BF16)
    compiled = Interpreted(layer, recipe="delayed")
    step(layer, compiled, x, grad)
    [steps], [pending] = states(layer, "history"), states(layer, "pending")
    before = steps.clone(), pending.clone()

    def other_forward():
        if pending[0]:
            steps.data[0] = torch.cat([pending[:1], steps[0, :-1]])
            pending.data[0] = 0

    def other_backward():
        pending.data[0] = 9.0

    def history_if_interrupted(count, other):
        steps.data[:], pending.data[:] = before
        accesses = itertools.count()
        with interrupted([steps, pending], lambda: next(accesses) == count and other()):
            compiled(x.detach().requires_grad_())
        assert next(accesses) > count
        return history(layer)[0]

    for count in range(5):
        assert history_if_interrupted(count, other_forward) == [amax(x)]
        assert history_if_interrupted(count, other_backward) == [9.0, amax(x)]


@pytest.mark.parametrize(
    ("build", "settings", "options"),
    [
        pytest.param("linear", {}, {}, marks=thorough),
        pytest.param("experts", {}, {}, marks=thorough),
        pytest.param("linear", {}, {"templates": False}, marks=thorough),
        ("linear", {"algorithm": "most_recent"}, {"templates": False}),
        pytest.param("linear", {"history": 4}, {"templates": False}, marks=thorough),
        pytest.param("experts", {"history": 1}, {"templates": False}, marks=thorough),
    ],
)
def test_a_cast_and_its_descale_take_one_past_while_the_history_changes(build, settings, options):
    """Any power of two that leaves room gives the same values, but for the smallest."""
    model, x = MODELS[build]().to(BF16), torch.randn(150, 48, dtype=BF16)
    compiled = Interpreted(model, recipe=delayed(**settings), **options)
    with torch.no_grad():
        compiled(x)
        steps = states(model, "history")[-1]  # a stack's experts come after its whole matrix
        weights = model.weight.abs().flatten(-2).amax(-1).view(-1, 1)
        gains = itertools.cycle([1, 2, 4, 8, 16])

        def overwrite():
            gain = next(gains)
            steps.data[0] = amax(x) * gain
            steps.data[1].view(len(weights), -1)[:] = weights * gain

        overwrite()
        expected = compiled(x)
        with interrupted([steps], overwrite):
            result = compiled(x)
    assert min(map(oracle.sqnr, expected, result)) > 40
    assert {gemm.recipe for gemm in fp8_compile.report().gemms} == {delayed(**settings).name}


@pytest.mark.core
@pytest.mark.parametrize("recipe", ["delayed", pytest.param("speculative", marks=thorough)])
def test_the_atomics_on_state_compile_for_amd(recipe):
    with torch.device("meta"):
        layer, x = nn.Linear(128, 128, bias=False, dtype=BF16), torch.empty(128, 128, dtype=BF16)
    with torch.no_grad():
        options = {"recipe": recipe, "flavor": "fnuz"}
        code = fp8_compile.explain(layer, x, options=options, target="mi300x").forward_code
    wanted = "fp8_advance" if recipe == "delayed" else "fp8_cast"
    [kernel] = (x for x in ahead_of_time.our_kernels(code).values() if x[0].startswith(wanted))
    assembly = next(ahead_of_time.compile_all(*kernel, CHIPS["mi300x"])).assembly
    assert re.search(r"atomic_(and|swap|cmpswap)", assembly)
