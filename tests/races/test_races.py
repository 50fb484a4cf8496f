"""Our kernels under ttsem, on sizes that leave ragged tiles. `make test-races` runs these."""

import copy

import pytest
import torch
from torch import nn
from ttsem.sanitize import KernelFault

from benchmarks.models import FeedForward
from fp8_compile.numerics.recipes import RECIPE_NAMES
from tests.races.sanitized import Sanitized
from tests.support import oracle
from tests.support.backends import quick
from tests.support.routing import Normed, Routed, Stack, routed_step, up_to_the_last_end
from tests.support.turns import thorough

BF16 = torch.bfloat16
TOKENS, WIDTH = 72, 80


def linear():
    return nn.Linear(WIDTH, 24, dtype=BF16), [torch.randn(150, WIDTH, dtype=BF16)]


def norm():
    return Normed(WIDTH), [torch.randn(TOKENS, WIDTH)]


def swiglu():
    return FeedForward(WIDTH, 144), [torch.randn(150, WIDTH)]


def experts():
    model, ends = Stack(up_to_the_last_end, WIDTH, 3), torch.tensor([5, 5, 140], dtype=torch.int32)
    return model.to(BF16), [torch.randn(150, WIDTH, dtype=BF16), ends]


def no_tokens():
    x = torch.randn(TOKENS, WIDTH, dtype=BF16)
    return Routed(nn.Linear(WIDTH, WIDTH, dtype=BF16)), [x, torch.zeros(TOKENS, dtype=torch.bool)]


@pytest.mark.parametrize(
    ("build", "options", "wanted"),
    [
        (linear, {"recipe": "speculative"}, ["fp8_cast", "fp8_recast", "atomic_cas"]),
        (experts, {"recipe": "delayed"}, ["fp8_advance", "fp8_record", "fp8_grouped_gemm"]),
        *(
            thorough(linear, {"recipe": x}, ["fp8_cast"])
            for x in RECIPE_NAMES
            if x != "speculative"
        ),
        *(
            thorough(experts, {"recipe": x}, ["GroupTiles("])
            for x in RECIPE_NAMES
            if x != "delayed"
        ),
        *(thorough(norm, {"recipe": x}, ["RowSum("]) for x in ("speculative", "rowwise")),
        thorough(swiglu, {"recipe": "speculative", "gemm": "triton"}, ["fp8_gemm", "_tiles.store"]),
        thorough(swiglu, {"recipe": "blockwise", "target": "l40s"}, ["fp8_gemm"]),
        thorough(linear, {"recipe": "mxfp8", "target": "b200"}, ["swizzled"]),
        thorough(experts, {"recipe": "tensorwise", "target": "l40s"}, ["fp8_grouped_gemm"]),
        thorough(no_tokens, {"recipe": "tensorwise"}, ["fp8_amax", "fp8_gemm"]),
        thorough(no_tokens, {"recipe": "speculative"}, ["fp8_recast", "fp8_gemm"]),
    ],
    ids=lambda x: "-".join(x.values()) if isinstance(x, dict) else getattr(x, "__name__", ""),
)
def test_no_kernel_races_or_leaves_its_buffers(build, options, wanted):
    model, call = build()
    twin, compiled = copy.deepcopy(model), Sanitized(model, **options)
    emulated = quick(twin, recipe=options["recipe"])
    results = routed_step(model, compiled, *call), routed_step(twin, emulated, *call)
    for ours, expected in zip(*results, strict=True):
        assert torch.equal(ours, expected) or oracle.sqnr(expected, ours) > 40
    assert all(any(text in source for source in compiled.sources) for text in wanted)


@pytest.mark.parametrize(
    ("right", "planted", "kind"),
    [
        ("(row[:, None] < 150)", "(row[:, None] < 151)", "oob_read"),
        ("tl.atomic_max(amax", "tl.store(amax", "race"),
    ],
    ids=["overrun", "race"],
)
def test_a_planted_fault_is_found(right, planted, kind):
    def edit(source):
        source = source.replace(right, planted)
        return source.replace(', sem="relaxed"', "") if kind == "race" else source

    model, call = linear()
    with torch.no_grad(), pytest.raises(KernelFault) as caught:
        Sanitized(model, edit=edit, recipe="tensorwise")(*call)
    assert caught.value.fault.kind == kind
