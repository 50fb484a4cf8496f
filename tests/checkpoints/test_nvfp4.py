"""NVFP4 checkpoints: loading others', tuning them, and writing them back."""

import functools
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import fp8_compile
from fp8_compile import Fp8Error, Fp8Warning, export_safetensors, export_weights, load_safetensors
from tests.checkpoints.test_export import llama
from tests.support import oracle
from tests.support.backends import quick
from tests.support.nvfp4_files import decoded, tensors, write_compressed_tensors, write_modelopt
from tests.support.published import files, fresh, moe_config
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*fixed scales", "ignore:transformers drops")
NVFP4, TOKENS = {"recipe": "nvfp4"}, torch.arange(48).view(2, 24)


def loaded(folder):
    model = fresh(transformers.AutoConfig.from_pretrained(folder), "meta")
    return model, load_safetensors(model, folder)


def assert_has_the_values_of(model, folder):
    wanted = type(model).from_pretrained(None, config=model.config, state_dict=decoded(folder))
    ours = fp8_compile.dequantize_state_dict(model.state_dict())
    torch.testing.assert_close(ours, wanted.state_dict(), rtol=3e-7, atol=0)


def groups(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(config["config_groups"].values())


@pytest.mark.parametrize(
    "presets",
    [
        {"NVFP4": ["Linear"]},
        {"NVFP4A16": ["Linear"]},
        {"NVFP4": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*self_attn.*proj"]},
    ],
    ids=["W4A4", "W4A16", "mixed"],
)
def test_what_compressed_tensors_wrote_loads_and_is_written_back_the_same(tmp_path, presets):
    write_compressed_tensors(llama(), source := tmp_path / "source", presets)
    model, options = loaded(source)
    recipes = {options["recipe"], *options["layer_recipes"].values()}
    assert recipes == {"nvfp4", *["rowwise"] * (len(presets) - 1)}
    assert_has_the_values_of(model, source)
    export_safetensors(model, tmp_path / "back")
    assert files(tmp_path / "back") == files(source)
    [ours] = (x for x in groups(tmp_path / "back") if x["weights"]["num_bits"] == 4)
    [theirs] = (x for x in groups(source) if x["weights"]["num_bits"] == 4)
    assert ours["format"] == theirs["format"]
    for role in ("weights", "input_activations"):
        assert ours[role] == (theirs[role] and {key: theirs[role][key] for key in ours[role]})


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"])
def test_modelopts_experts_keep_their_bytes(tmp_path, algorithm):
    write_modelopt(fresh(moe_config(64, 32)), source := tmp_path / "source", algorithm)
    model, _ = loaded(source)
    assert_has_the_values_of(model, source)
    assert model.model.layers[0].mlp.experts.gate_up_proj.held.outer.shape == (4, 1, 1)
    with pytest.warns(Fp8Warning, match="transformers drops the global scales"):
        export_safetensors(model, back := tmp_path / "back")
    ours, theirs = tensors(back), tensors(source)
    for layer in (key.removesuffix("weight_scale_2") for key in theirs if key.endswith("_2")):
        for new, old in (("weight_packed", "weight"), ("weight_scale", "weight_scale")):
            assert files(back)[layer + new] == files(source)[layer + old]
        products = [ours[layer + "weight_global_scale"] * theirs[layer + "weight_scale_2"]]
        assert (layer + "input_global_scale" in ours) == ("A16" not in algorithm)
        if "A16" not in algorithm:
            products.append(ours[layer + "input_global_scale"] * theirs[layer + "input_scale"])
        assert all(abs(x - 1) < 2**-22 for x in products)
    assert_has_the_values_of(model, back)


def test_gate_and_up_with_scales_of_their_own_load_exactly_and_are_served_under_one(tmp_path):
    write_modelopt(fresh(moe_config(64, 32)), source := tmp_path / "source", "NVFP4", fuses=False)
    model, options = loaded(source)
    assert_has_the_values_of(model, source)
    with pytest.warns(Fp8Warning, match="rounded again to share it"):
        export_safetensors(model, back := tmp_path / "back")
    assert_fused(tensors(back))
    wanted = decoded(source)
    assert all(oracle.sqnr(wanted[key], x) > 27 for key, x in decoded(back).items())
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    before = weight.dequantize()
    quick(model, **options)(input_ids=TOKENS, labels=TOKENS).loss.backward()
    fp8_compile.with_master_weights(torch.optim.SGD([weight], 1e-4)).step()
    assert oracle.sqnr(before, weight.dequantize()) > 27
    uses = [gemm.storage for gemm in fp8_compile.report().gemms]
    assert "cast again: it is stored as e2m1 with 1x16/row scales" in uses


def assert_fused(state):
    for key in (key for key in state if key.endswith("weight_global_scale")):
        for one, other in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")):
            assert state[key] == state[key.replace(one, other)]


@pytest.mark.filterwarnings("ignore:vLLM gives the layers")
def test_lora_trains_on_the_published_bytes_and_is_merged(tmp_path):
    write_modelopt(fresh(moe_config(64, 32)), source := tmp_path / "source", "NVFP4")
    model, options = loaded(source)
    before = model(TOKENS).logits
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    output = quick(tuned, **options)(input_ids=TOKENS, labels=TOKENS)
    output.loss.backward()
    assert oracle.sqnr(before, output.logits) > 10
    forward = [x for x in fp8_compile.report().gemms if x.converted and x.gemm == "output"]
    assert [(x.recipe, x.storage) for x in forward] == [("nvfp4", "used as stored")] * 6
    optimizer = torch.optim.Adam([x for x in tuned.parameters() if x.requires_grad], 1e-3)
    optimizer.step()
    export_safetensors(tuned, back := tmp_path / "small")
    key = "model.layers.0.self_attn.k_proj.weight"  # which shares a global scale with q_proj
    torch.testing.assert_close(decoded(back)[key], decoded(source)[key], rtol=3e-7, atol=0)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    export_safetensors(tuned, back := tmp_path / "back")
    key = "model.layers.0.self_attn.o_proj.weight"
    merged = decoded(source)[key] + model.model.layers[0].self_attn.o_proj.get_delta_weight(
        "default"
    )
    assert oracle.sqnr(merged, decoded(back)[key]) > 19 > oracle.sqnr(merged, decoded(source)[key])
    assert groups(back)[0]["input_activations"]["dynamic"] == "local"


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_model_of_ours_is_read_by_compressed_tensors(tmp_path, is_stored, recwarn):
    model = fp8_compile.quantize_parameters(llama(), NVFP4) if is_stored else llama()
    export_safetensors(model, tmp_path, NVFP4)
    assert any("rounded again" in str(each.message) for each in recwarn) == is_stored
    assert_fused(tensors(tmp_path))
    assert [each["input_activations"] for each in groups(tmp_path)] == [None]
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = type(model).from_pretrained(tmp_path, quantization_config=config).state_dict()
    values, ours = decoded(tmp_path), fp8_compile.dequantize_state_dict(model.state_dict())
    for key, x in ((key, ours[key]) for key in values):
        assert oracle.sqnr(values[key], theirs[key]) > 45  # they decode to bfloat16
        assert oracle.sqnr(x, values[key]) > (27 if is_stored else 19)
        if "down_proj.weight" in key:
            oracle.assert_matches(values[key], x if is_stored else oracle.nvfp4_rounded(x))


def sharded_like_whole(folder, rank, device):
    whole, _ = loaded(folder)
    sharded = fully_shard(fresh(whole.config, "meta"))
    load_safetensors(sharded, folder)
    with torch.no_grad():
        assert torch.equal(sharded(TOKENS).logits, whole(TOKENS).logits)
    torch.manual_seed(0)
    plain = fresh(whole.config)
    wanted = [{k: x.clone() for k, x in export_weights(m, NVFP4)} for m in (whole, plain)]
    found = [dict(export_weights(m, NVFP4)) for m in (sharded, fully_shard(plain))]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sharded_model_loads_and_exports_the_same(tmp_path):
    write_modelopt(fresh(moe_config(64, 32)), source := tmp_path / "source", "NVFP4")
    on_ranks(2, functools.partial(sharded_like_whole, source))


LAYER = "model.layers.0.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({LAYER + "_scale_2": torch.tensor(torch.nan)}, "NaN, infinite or negative"),
        ({LAYER + "_scale": torch.ones(64, 4).to(torch.float8_e4m3fn)}, "one for each 16"),
        ({LAYER + "_scale_2": None}, "NVFP4. in neither"),
    ],
)
def test_damage_is_named(tmp_path, changes, message):
    write_modelopt(fresh(moe_config(64, 32)), tmp_path, "NVFP4")
    state = {key: x.clone() for key, x in (tensors(tmp_path) | changes).items() if x is not None}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(Fp8Error, match=message):
        loaded(tmp_path)
