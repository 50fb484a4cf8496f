"""A stored weight that must be cast again is read as bytes by the cast kernel."""

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile import Cast, Gemm, Recipe
from tests.kernels.test_kernels import assert_compiles_well
from tests.support import oracle
from tests.support.backends import Interpreted, quick, step
from tests.support.routing import Stack, routed_step, up_to_the_last_end
from tests.support.turns import in_turns

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WIDE_ROWS = Recipe.named("rowwise", output=Gemm(Cast("e4m3", "row"), Cast("e5m2", "row")))
CASES = {
    "rows": ("rowwise", "rowwise", "h100", BF16, (150, 136)),
    "rows into a guess": ("rowwise", "speculative", "h100", F32, (128, 128)),
    "one exact scale": ("tensorwise", "rowwise", "h100", BF16, (150, 136)),
    "one exact scale in float16": ("tensorwise", "blockwise", "h100", F16, (150, 136)),
    "tiles": ("blockwise", "rowwise", "h100", BF16, (256, 384)),
    "ragged tiles": ("blockwise", "tensorwise", "h100", BF16, (150, 136)),
    "mx": ("mxfp8", "mxfp8", "b200", BF16, (128, 256)),
    "rows on AMD": ("rowwise", "rowwise", "mi300x", BF16, (150, 136)),
    "e5m2": (WIDE_ROWS, "rowwise", "h100", BF16, (150, 136)),
}


@pytest.mark.parametrize("case", in_turns(CASES, always=["rows", "one exact scale", "mx"]))
def test_the_values_are_the_emulations(case):
    stored, recipe, target, dtype, (outputs, inputs) = CASES[case]
    flavor = "fnuz" if target == "mi300x" else "ocp"
    layer = nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    layer.weight.data.mul_(torch.logspace(-2, 1, outputs, dtype=dtype)[:, None])
    fp8_compile.quantize_parameters(layer, {"recipe": stored, "flavor": flavor})
    x, grad = torch.randn(40, inputs, dtype=dtype), torch.randn(40, outputs, dtype=dtype)
    wanted = step(layer, quick(layer, recipe=recipe, flavor=flavor), x, grad)
    compiled = Interpreted(layer, target, recipe=recipe, verify=True)
    for result, expected in zip(step(layer, compiled, x, grad), wanted, strict=True):
        oracle.assert_matches(result, expected)
    assert not fp8_compile.report().kernel_notices


def test_a_stack():
    model = Stack(up_to_the_last_end, 48).to(BF16)
    model = fp8_compile.quantize_parameters(
        nn.ModuleDict({"experts": model}), {"recipe": "rowwise"}
    )
    given = torch.randn(40, 48, dtype=BF16), torch.tensor([15, 36], dtype=torch.int32)
    wanted, found = (
        routed_step(model, backend(model.experts, recipe="rowwise"), *given)
        for backend in (quick, Interpreted)
    )
    assert "cast again" in fp8_compile.report().gemms[1].storage
    for result, expected in zip(found, wanted, strict=True):
        oracle.assert_matches(result, expected)


@pytest.mark.parametrize(
    ("stored", "target", "passes", "dtype"),
    in_turns(
        [("auto", "h100", 2, BF16), ("auto", "h100", 2, F32), ("mxfp8", "b200", 1, BF16)],
        always=[("auto", "h100", 2, BF16)],
    ),
)
def test_no_copy_in_high_precision_is_written(stored, target, passes, dtype):
    layer = nn.Linear(4096, 4096, bias=False, dtype=dtype, device="meta").requires_grad_(False)
    fp8_compile.quantize_parameters(layer, {"recipe": stored})
    x = torch.empty(128, 4096, dtype=BF16, device="meta", requires_grad=True)
    with torch.autocast("cpu"):
        found = fp8_compile.explain(layer, x, target=target, options={"policy": "all"})
    assert found.traffic_bytes < (passes + 1.8) * layer.weight.numel()
    assert_compiles_well(found.backward_code, target)
