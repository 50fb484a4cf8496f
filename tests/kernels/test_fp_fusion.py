"""Triton's default for floating-point fusion, which its 3.10 reverses, does not concern users."""

import re
import warnings

import pytest
import torch
import triton
from torch import nn

import fp8_compile
from fp8_compile.hardware.chips import CHIPS
from tests.support import ahead_of_time
from tests.support.backends import TENSORWISE

warns_of_its_default = hasattr(triton.knobs, "FP_FUSION_DEFAULT_WARNING")


def kernels_of_a_layer(**options):
    with torch.device("meta"):
        layer, x = nn.Linear(256, 256, bias=False).bfloat16(), torch.empty(256, 256).bfloat16()
    explained = fp8_compile.explain(layer, x, options=TENSORWISE | options)
    kernels = ahead_of_time.our_kernels(explained.forward_code)
    assert kernels
    return kernels.values()


@pytest.mark.core
@pytest.mark.skipif(not warns_of_its_default, reason="Triton warns from 3.9")
@pytest.mark.parametrize("fuses", [True, False])
def test_our_kernels_follow_inductor_and_leave_the_warning_to_the_users_own(fuses, monkeypatch):
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    triton.knobs.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels = kernels_of_a_layer(**{"triton.enable_fp_fusion": fuses})
    assert not [each for each in caught if "FP_FUSION" in str(each.message)]
    assert all(f"'enable_fp_fusion': {fuses}" in source for _, source in kernels)
    with pytest.warns(UserWarning, match="FP_FUSION"):
        triton.knobs.language.fp_fusion_enabled(None)


@pytest.mark.parametrize(
    "recipe",
    [
        "tensorwise",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("delayed", "speculative", "rowwise", "blockwise", "mxfp8")
        ),
    ],
)
def test_a_cast_adds_no_floats_so_fusion_cannot_change_its_bytes(recipe):
    for name, source in kernels_of_a_layer(recipe=recipe):
        ptx = next(ahead_of_time.compile_all(name, source, CHIPS["h100"])).assembly
        assert "cast" not in name or re.search(r"\bmul\S*\.f32", ptx)
        sums = re.findall(r"\b(?:fma|mad|add|sub)\S*\.b?f\d\d.*", ptx)
        doublings = r"add\S*\s+%\w+, (%\w+), \1;"  # which are exact
        assert [each for each in sums if not re.match(doublings, each)] == [], name
