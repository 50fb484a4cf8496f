"""LoRA with PEFT, `generate`, and the sweep's count of what is in FP8."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import fp8_compile
from benchmarks import sweep
from fp8_compile.numerics.accuracy import sqnr_db
from tests.support.backends import AUTO, quick, quick_backend
from tests.support.llama import tiny_llama, tokens
from tests.support.turns import thorough

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("recipe", "stored_first"), [("tensorwise", True), thorough("mxfp8", False)]
)
def test_lora_on_a_stored_base(tmp_path, recipe, stored_first):
    options, x = {"recipe": recipe}, tokens(4)
    model = tiny_llama(use_cache=False).bfloat16()
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    if stored_first:
        model = peft.get_peft_model(fp8_compile.quantize_parameters(model, options), config)
    else:
        model = fp8_compile.quantize_parameters(peft.get_peft_model(model, config), options)
    base = [w for name, w in model.named_parameters() if "base_layer" in name]
    size = sum(w.fp8_bytes.nbytes + w.descales.nbytes for w in base)
    assert len(base) == 7 and size <= 0.52 * sum(2 * w.numel() for w in base)

    def gradients(running):
        loss = running(input_ids=x, labels=x).loss
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, sweep.trained(model))])

    assert 18 < sqnr_db(gradients(model), gradients(quick(model, **options))) < 40
    gemms = fp8_compile.report().gemms
    of_base = [gemm for gemm in gemms if "base_layer" in gemm.fqn]
    assert all(gemm.converted and gemm.storage for gemm in of_base)
    assert sorted(gemm.gemm for gemm in of_base) == ["grad_input"] * 4 + ["output"] * 7
    assert {g.reason for g in gemms if "lora_" in g.fqn} == {
        "a low-rank adapter, too thin to gain from FP8"
    }
    model.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(tiny_llama(), tmp_path).merge_and_unload()
    assert sqnr_db(model(x).logits.float(), merged(x).logits) > 20


@pytest.mark.parametrize("route", ["model.compile", thorough("CompileConfig")])
def test_generate_with_a_static_cache_compiles_nothing_for_each_token(route):
    model = fp8_compile.quantize_parameters(tiny_llama(eos_token_id=None).eval())
    how = {"cache_implementation": "static", "do_sample": False, "max_new_tokens": 12}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    exact = model.generate(tokens(1, 5), **how)
    if route == "model.compile":
        model.compile(backend=quick_backend(**AUTO))
        how["disable_compile"] = True
    else:
        how["compile_config"] = transformers.CompileConfig(backend=quick_backend(**AUTO), mode=None)
        how["compile_config"]._compile_all_devices = True  # or it compiles only on a GPU
    counters.clear()
    ours = model.generate(tokens(1, 5), **how)
    model.generate(tokens(1, 5) - 1, **how)
    assert counters["stats"]["unique_graphs"] == (2 if route == "model.compile" else 1)
    assert ours.sequences.shape == (1, 17)
    assert 20 < sqnr_db(exact.logits[1], ours.logits[1]) < 50
    converted = [gemm for gemm in fp8_compile.report().gemms if gemm.converted]
    assert [gemm.storage for gemm in converted] == ["used as stored"] * 7


@pytest.mark.parametrize(
    "recipe",
    ["tensorwise", thorough("delayed"), thorough("rowwise"), "blockwise", thorough("mxfp8")],
)
def test_inference_reads_a_stored_weight_only_in_its_gemm(recipe):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 4096, bias=False)).bfloat16()
        x = torch.empty(1, 4096, dtype=torch.bfloat16)
    fp8_compile.quantize_parameters(model, {"recipe": recipe})
    with torch.no_grad():
        explained = fp8_compile.explain(model, x, options={"recipe": recipe})
    assert explained.traffic_bytes < model[0].weight.numel() / 10


def test_the_sweep_counts_what_stays_in_high_precision():
    found = sweep.measure("llama", lambda model: quick(model, skip="*.mlp"))
    assert found.share == pytest.approx(1 / 3) and found.torchao_share == 1
    assert found.set_aside == ["lm_head"] and found.extra_breaks == 0


@pytest.mark.parametrize("name", ["mixtral", thorough("siglip"), thorough("whisper")])
def test_all_weight_gemms_of_an_architecture_are_in_fp8(name):
    found = sweep.measure(name, quick)
    assert found.share == 1 and found.extra_breaks == 0
    assert found.output_db > 20 and found.gradient_db > 15
