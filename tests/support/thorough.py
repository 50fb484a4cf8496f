"""The tests that take turns in `.ci/run`, so that it stays within an hour.

A test is thorough if it has that mark, or matches a pattern here. Each repeats, on another chip,
recipe or model, what a test that always runs checks. `make test-thorough` runs them all.
"""

import re

# A prime, so that every turn comes round however many commits each push has.
TURNS = 17

_PATTERNS = [
    r"test_cli.py::test_explain_needs_only_the_config_of_an_8b_model",
    r"test_counts.py::test_the_reference_blocks_counts.*\[(tensorwise:low|delayed|mxfp8)",
    r"test_counts.py::test_the_stock.*\[(?!(llama|checkpointed|mixtral)-auto|head-.*head)",
    r"test_deploy.py::test_stock_models\[gpt2",
    r"test_docs.py::test_the_code_runs\[post-training",
    r"test_epilogues.py::.*\[Residual-delayed",
    r"test_examples.py::test_(fsdp2_training_resumes|lora_learns)",
    r"test_expert_histories.py::test_each_expert_has_its_own_past\[Interpreted-speculative",
    r"test_expert_histories.py::test_under_checkpointing\[Interpreted",
    r"test_expert_histories.py::test_the_kernels_compile_well\[speculative",
    r"test_expert_producers.py::test_(the_casts_gather|the_kernels_compile_well).*\[blockwise",
    r"test_expert_producers.py::test_both_halves_of_a_linear_layers_gradient\[delayed",
    r"test_experts.py::test_generated_code\[mxfp8-mi300x",
    r"test_experts.py::test_the_kernels_compile_well\[(mxfp8|tensorwise|blockwise)",
    r"test_explain.py::test_a_hugging_face_llama_that_would_not_fit\[mi300x",
    r"test_explain.py::test_the_reference_block_under_torchao",
    r"test_formulas.py::test_comparisons_and_selections_are_exact\[dtype[12]",
    r"test_fusion.py::test_rms_norm_and_swiglu\[(rowwise-l40s|delayed-mi300x|mxfp8-b200)",
    r"test_fusion.py::test_(layer_norm_gelu.*\[tensorwise|a_fused_mlp_serves.*\[delayed)",
    r"test_gather.py::test_half_the_bytes.*\[(delayed|rowwise_with_gw_hp|mxfp8)",
    r"test_generated_code.py::test_a_checkpointed_mlp.*\[rowwise",
    r"test_generated_code.py::test_one_graph_serves_every_token_count\[(rowwise|mxfp8-l40s)",
    r"test_gpu.py::test_a_step\[(rowwise|rowwise_with_gw_hp|mxfp8|delayed|tensorwise) on odd",
    r"test_gpu.py::test_a_step\[(?!delayed)\w+ in a CUDA graph",
    r"test_gpu.py::test_a_step\[(mxfp8 experts|1024 mxfp8|float16|float32)",
    r"test_gpu.py::test_a_step\[(lowest memory|stored blocks|checkpointed llama|layer norms)",
    r"test_gpu.py::test_a_step\[max-autotune (without|on blocks|on experts)",
    r"test_gpu.py::test_fsdp2\[blockwise",
    r"test_head.py::test_one_kernel_reads_the_logits.*\[(capped|smoothed)",
    r"test_hugging_face.py::test_(lora_on_a_stored_base\[mxfp8|generate_with.*\[CompileConfig)",
    r"test_hugging_face.py::test_inference_reads_a_stored_weight.*\[(delayed|rowwise|mxfp8)",
    r"test_hugging_face.py::test_all_weight_gemms_of_an_architecture.*\[(siglip|whisper)",
    r"test_kernels.py::test_a_symbolic_token_count_keeps_accesses_wide\[blockwise",
    r"test_kernels.py::test_every_kernel.*\[swiglu-(?!(tensorwise|blockwise)-h100|delayed-b200)",
    r"test_kernels.py::test_every_kernel.*\[gelu-(blockwise|delayed|mxfp8)",
    r"test_kernels.py::test_norms_slices_and_losses_compile_well.*-mi3",
    r"test_kernels.py::test_the_cast_kernel_over_every.*\[(?!e4m3fn-).*'(row|1x128|floor)'",
    r"test_memory.py::test_on_a_gpu_low_gives_the_same_bits.*\[rowwise",
    r"test_producers.py::test_each_producer\[(?!rms_norms|rotary_keys)\w+-speculative",
    r"test_producers.py::test_one_graph_serves_every_batch_and_length\[rotary_keys",
    r"test_published.py::test_fine_tuning_with_trainer.*\[dtype1",
    r"test_stand_in.py::test_explain_picks_the_attention_that_torch_picks\[(89|100|120)",
    r"test_trainers.py::test_training_resumes_bit_equal\[with_(accelerate|lightning)",
]


def mark(items, turn=None):
    """Marks the tests that match a pattern `thorough`, and this turn's share of all tests `due`."""
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in _PATTERNS):
            item.add_marker("thorough")
    if turn is not None:
        # Tests are dealt out kind by kind, so that each environment has an even share of its own.
        for item in sorted(items, key=_kind)[turn % TURNS :: TURNS]:
            item.add_marker("due")


def _kind(item):
    return [bool(item.get_closest_marker(name)) for name in ("gpu", "thorough", "core", "slow")]
