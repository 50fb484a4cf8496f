"""What is counted from generated code must not grow."""

import pytest
import torch

from benchmarks import gemm_code, machine_code, stock, traffic
from tests.support.turns import in_turns

slow = pytest.mark.slow

# Traffic in MiB, launches, and MiB saved for backward. Lower them when they improve.
COUNTS = {
    "tensorwise": (6528, 26, 1085),
    "rowwise": (6668, 26, 1085),
    "delayed": (4641, 29, 1085),
    "speculative": (4640, 27, 1085),
    "blockwise": (4770, 16, 1078),
    "mxfp8": (4783, 16, 1084),
    "tensorwise:low": (7448, 27, 737),
    "tensorwise:lowest": (8377, 30, 449),
}


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="counted on torch 2.14")
@pytest.mark.parametrize(
    "way", in_turns(COUNTS, always=["tensorwise", "rowwise", "speculative", "blockwise"])
)
def test_the_reference_blocks_counts_do_not_grow(way):
    counted = traffic.count("block", f"fp8_compile:{way}")
    assert all(ours <= most for ours, most in zip(counted, COUNTS[way], strict=True)), counted


STOCK_COUNTS = {
    ("llama", "auto"): (11719, 64, 2558),
    ("llama", "tensorwise"): (15543, 68, 2558),
    ("llama", "delayed"): (11719, 68, 2558),
    ("llama", "speculative+triton"): (10823, 65, 2558),
    ("flux", "auto"): (5485, 98, 1080),
    ("flux", "tensorwise"): (7807, 98, 1077),
    ("qwen3_moe", "auto"): (11493, 64, 2514),
    ("qwen3_moe", "tensorwise"): (16244, 66, 2459),
    ("qwen3_moe", "speculative"): (13255, 67, 2459),
    ("qwen3_moe_stored", "auto"): (11330, 79, 2403),
    ("mixtral", "auto"): (22911, 55, 3951),
    ("mixtral", "blockwise"): (23136, 46, 3988),
    ("head", "auto"): (13171, 46, 2719),
    ("head", "auto+head"): (15669, 53, 2719),
    ("checkpointed", "auto"): (15327, 107, 256),
    ("selective", "auto"): (14975, 106, 930),
}


@slow
@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="counted on torch 2.14")
@pytest.mark.parametrize(
    ("workload", "recipe"),
    in_turns(
        STOCK_COUNTS,
        always=[
            ("llama", "auto"),
            ("mixtral", "auto"),
            ("head", "auto+head"),
            ("checkpointed", "auto"),
        ],
    ),
)
def test_the_stock_models_counts_do_not_grow(workload, recipe):
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        counted, limits = (
            stock.count(workload, f"fp8_compile:{recipe}"),
            STOCK_COUNTS[workload, recipe],
        )
    assert all(ours <= most for ours, most in zip(counted[:3], limits, strict=True)), counted


NVFP4_COUNTS = {
    "bfloat16": (9843, 43, 2562),
    "mxfp8": (12173, 45, 2559),
    "nvfp4": (14571, 116, 2326),
}


@slow
@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="counted on torch 2.14")
def test_llamas_counts_in_nvfp4_do_not_grow():
    counted = stock.count("llama", "fp8_compile:nvfp4", "b200")
    plain, mx, limits = NVFP4_COUNTS.values()
    assert all(ours <= most for ours, most in zip(counted[:3], limits, strict=True)), counted
    assert counted.traffic_mib <= 1.5 * plain[0] and counted.saved_mib < mx[2]


@slow
@pytest.mark.thorough
def test_nvfp4_is_modelled_to_beat_the_default_on_an_rtx_5090():
    default, ours = (stock.count("llama", f"fp8_compile:{x}", "rtx5090") for x in ("auto", "nvfp4"))
    assert default.modelled_ms >= 1.2 * ours.modelled_ms


@pytest.mark.core
@pytest.mark.parametrize("direction", machine_code.MOST_INSTRUCTIONS)
def test_the_swiglu_casts_machine_code_does_not_grow(direction):
    counts = list(machine_code.counts(direction))
    assert max(each.instructions for each in counts) <= machine_code.MOST_INSTRUCTIONS[direction]
    assert min(each.resident_blocks for each in counts) >= machine_code.FEWEST_RESIDENT_BLOCKS


@slow
@pytest.mark.parametrize("case", [("experts", "blockwise"), ("SwiGLU", "speculative")])
def test_the_gemms_machine_code_does_not_grow(case):
    for code in gemm_code.read(*case):
        assert code.fits and code.cap >= (1.05 if code.scales_both_sides else gemm_code.LOWEST_CAP)
