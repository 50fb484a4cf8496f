"""What is counted from generated code must not grow."""

import pytest
import torch

from benchmarks import machine_code, stock, traffic

slow = pytest.mark.slow

# Traffic in MiB, launches, and MiB saved for backward. Lower them when they improve.
COUNTS = {
    "tensorwise": (6728, 27, 1085),
    "rowwise": (6868, 27, 1085),
    "delayed": (4777, 29, 1085),
    "blockwise": (4834, 17, 1078),
    "mxfp8": (4847, 17, 1084),
    "tensorwise:low": (7648, 28, 737),
    "tensorwise:lowest": (8577, 33, 449),
}


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="counted on torch 2.14")
@pytest.mark.parametrize("way", COUNTS)
def test_the_reference_blocks_counts_do_not_grow(way):
    counted = traffic.count("block", f"fp8_compile:{way}")
    assert all(ours <= most for ours, most in zip(counted, COUNTS[way], strict=True)), counted


STOCK_COUNTS = {
    ("llama", "tensorwise"): (17193, 80, 2558),
    ("llama", "delayed"): (13290, 84, 2558),
    ("checkpointed", "tensorwise"): (21866, 123, 256),
    ("checkpointed", "delayed"): (17946, 126, 256),
    ("selective", "tensorwise"): (20906, 120, 930),
    ("selective", "delayed"): (17002, 124, 930),
    ("flux", "tensorwise"): (8759, 115, 1131),
    ("flux", "delayed"): (7031, 127, 1131),
    ("qwen3_moe", "tensorwise"): (28481, 155, 2357),
    ("qwen3_moe", "blockwise"): (22242, 71, 2407),
    ("mixtral", "tensorwise"): (54310, 149, 3887),
    ("mixtral", "blockwise"): (40701, 65, 3922),
    ("head", "tensorwise"): (17793, 50, 2719),
    ("head", "delayed"): (16829, 52, 2719),
}


@slow
@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="counted on torch 2.14")
@pytest.mark.parametrize(("workload", "recipe"), STOCK_COUNTS)
def test_the_stock_models_counts_do_not_grow(workload, recipe):
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        counted, limits = (
            stock.count(workload, f"fp8_compile:{recipe}"),
            STOCK_COUNTS[workload, recipe],
        )
    assert all(ours <= most for ours, most in zip(counted[:3], limits, strict=True)), counted


@pytest.mark.core
@pytest.mark.parametrize("direction", machine_code.MOST_INSTRUCTIONS)
def test_the_swiglu_casts_machine_code_does_not_grow(direction):
    counts = list(machine_code.counts(direction))
    assert max(each.instructions for each in counts) <= machine_code.MOST_INSTRUCTIONS[direction]
    assert min(each.resident_blocks for each in counts) >= machine_code.FEWEST_RESIDENT_BLOCKS
