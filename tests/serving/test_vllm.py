"""vLLM's loader gets the same weights from an export as from the plain checkpoint."""

import pytest
import torch

from fp8_compile import Fp8Warning, export_safetensors, export_weights, load_safetensors
from tests.serving import engine
from tests.support.model_classes import CONFIGS, far_off, opened
from tests.support.nvfp4_files import decoded, write_modelopt
from tests.support.published import fresh, moe_config
from tests.support.turns import in_turns

pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_TIME = "Qwen3MoeForCausalLM", "BertModel", "Gemma3ForConditionalGeneration"
PLAIN_EXPERTS = "GptOss", "Llama4", "GraniteMoe"


def served_alike(model, folder, options=None, layout="compressed-tensors"):
    """The names of vLLM's FP8 weights, once all its weights have been compared."""
    export_safetensors(model, folder / layout, options, layout=layout)
    served = engine.load(folder / layout)
    assert not far_off(engine.values(served), engine.values(engine.load(folder / "plain")))
    return engine.fp8_weights(served)


@pytest.mark.parametrize("name", in_turns(CONFIGS, EVERY_TIME))
def test_both_layouts(tmp_path, name):
    model = opened(name, tmp_path / "plain")
    has_experts = any(".experts." in key for key in model.state_dict())
    for layout in ("compressed-tensors", "fp8"):
        if name.startswith("Mistral3") and layout == "fp8":
            with pytest.warns(Fp8Warning, match="vLLM refuses"), pytest.raises(ValueError):
                served_alike(model, tmp_path, layout=layout)
            continue
        fp8 = served_alike(model, tmp_path, layout=layout)
        assert len(fp8) >= 4
        has_fp8_experts = any(key.endswith("w13_weight") for key in fp8)
        assert has_fp8_experts == (has_experts and not name.startswith(PLAIN_EXPERTS))


SKIPPED = {
    "Qwen3Model": ["*.0.mlp.down_proj", "*.1.self_attn.k_proj"],
    "WhisperForConditionalGeneration": ["*encoder.layers.0.fc1", "*decoder.layers.1.encoder_attn"],
    "BertModel": ["*.0.attention.self.key", "*.1.output.dense"],
    "XLMRobertaForSequenceClassification": ["*layer.0.*"],
    "ModernBertModel": ["*.0.mlp.Wo"],
    "MixtralForCausalLM": ["*.0.mlp.experts"],
    "Qwen3MoeForCausalLM": ["*.1.mlp.experts"],
    "LlavaForConditionalGeneration": ["*language_model.layers.0.self_attn"],
    "Qwen3_5ForConditionalGeneration": ["*.in_proj_z"],
}


@pytest.mark.parametrize("name", in_turns(SKIPPED, ["Qwen3Model"]))
def test_layers_that_are_skipped(tmp_path, name):
    model = opened(name, tmp_path / "plain")
    for layout in ("compressed-tensors", "fp8"):
        assert served_alike(model, tmp_path, {"skip": SKIPPED[name]}, layout)


RECIPES = {
    "tensorwise": {"recipe": "tensorwise"},  # the default exports as `rowwise` does
    "blockwise": {"recipe": "blockwise"},
    "mxfp8": {"recipe": "mxfp8"},
    "mixed": {"layer_recipes": {"*.0.self_attn": "blockwise", "*.o_proj": "rowwise"}},
}


@pytest.mark.parametrize("recipe", in_turns(RECIPES))
def test_each_recipe(tmp_path, recipe):
    model = opened("Qwen3MoeForCausalLM", tmp_path / "plain")
    assert len(served_alike(model, tmp_path, RECIPES[recipe])) == 8


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8"])
def test_a_head_that_was_asked_for(tmp_path, layout):
    model = opened("LlamaForCausalLM", tmp_path / "plain")
    assert len(served_alike(model, tmp_path, {"convert_head": True}, layout)) == 8


@pytest.mark.thorough
def test_heads_that_share_a_block_stay_plain(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS["BloomForCausalLM"], "n_head", 4)
    model = opened("BloomForCausalLM", tmp_path / "plain")
    with pytest.warns(Fp8Warning, match="query_key_value has heads that share a block"):
        assert len(served_alike(model, tmp_path, layout="fp8")) == 6


@pytest.mark.parametrize("source", in_turns(["plain", "NVFP4", "MIXED_PRECISION"], ["NVFP4"]))
def test_nvfp4(tmp_path, source):
    model = fresh(moe_config(), dtype=torch.float32)
    if source != "plain":
        write_modelopt(model, tmp_path / "source", source)
        load_safetensors(model, tmp_path / "source")
    export_safetensors(model, tmp_path / "export", {"recipe": "nvfp4"})
    state = decoded(tmp_path / "export")
    type(model).from_pretrained(None, config=model.config, state_dict=state).save_pretrained(
        tmp_path / "plain"
    )
    served = engine.load(tmp_path / "export")
    found, wanted = engine.values(served), engine.values(engine.load(tmp_path / "plain"))
    wanted = {key: x for key, x in wanted.items() if "_scale" not in key}
    torch.testing.assert_close({key: found[key] for key in wanted}, wanted, rtol=2**-8, atol=0)
    packed = [key for key, _ in served.named_parameters() if key.endswith("_packed")]
    assert len(packed) == (2 if source == "MIXED_PRECISION" else 4)
    inputs = [x for key, x in found.items() if key.endswith("input_global_scale")]
    assert source == "plain" or (len(inputs) == len(packed) and all(x.min() > 0 for x in inputs))


def test_a_running_engine_takes_the_weights_of_each_step(tmp_path):
    model = opened("Qwen3MoeForCausalLM", tmp_path / "plain")
    export_safetensors(model, tmp_path / "first")
    served = engine.load(tmp_path / "first", repacks=True)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 5e-3), torch.randint(320, (2, 16))
    for step in ("one", "two"):
        before = {key: x.float() for key, x in served.named_parameters()}
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        engine.update(served, tmp_path / "first", export_weights(model))
        export_safetensors(model, tmp_path / step)
        restarted = engine.load(tmp_path / step, repacks=True)
        wanted = {key: x.float() for key, x in restarted.named_parameters() if "weight" in key}
        found = {key: served.get_parameter(key).float() for key in wanted}
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert set(engine.fp8_weights(served)) <= far_off(before, wanted).keys()
