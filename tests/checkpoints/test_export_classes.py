"""transformers gets the plain checkpoint's weights from an export, whichever class opens it."""

import json
from unittest import mock

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fp8_compile
from fp8_compile import export_safetensors, load_safetensors
from tests.support.backends import TENSORWISE
from tests.support.model_classes import CONFIGS, far_off, opened

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUTS = "compressed-tensors", "fp8"
EVERY_TIME = "Glm4MoeForCausalLM", "LlavaForConditionalGeneration"


def weights(kind, folder):
    """As that class reads them, less those that it has to initialise."""
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        compressor.decompress_model(model)
    state = {k: x for k, x in model.state_dict().items() if k not in found["missing_keys"]}
    return state, set(found["missing_keys"])


def names(folder):
    return {key for key in load_file(folder / "model.safetensors") if "weight_scale" not in key}


@pytest.mark.parametrize(
    "name",
    [
        name if name in EVERY_TIME else pytest.param(name, marks=pytest.mark.thorough)
        for name in CONFIGS
        if not name.startswith("Llama4")
    ],
)
def test_the_class_reads_it_and_so_do_we_and_the_names_stay(tmp_path, name):
    model = opened(name, tmp_path / "plain")
    for layout in LAYOUTS:
        export_safetensors(model, folder := tmp_path / layout, layout=layout)
        found, missing = weights(type(model), folder)
        assert not missing and not far_off(found, model.state_dict())
        assert names(folder) == names(tmp_path / "plain")

        with torch.device("meta"):
            loaded = type(model)._from_config(hf.AutoConfig.from_pretrained(folder))
        load_safetensors(loaded, folder)
        export_safetensors(loaded, folder / "again", layout=layout)
        first, again = (load_file(x / "model.safetensors") for x in (folder, folder / "again"))
        assert first.keys() == again.keys()
        assert all(torch.equal(x.float(), again[key].float()) for key, x in first.items())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("Qwen3ForCausalLM", hf.AutoModel),
        ("Qwen3ForCausalLM", hf.AutoModelForSequenceClassification),
        ("Qwen3Model", hf.AutoModelForCausalLM),
        ("BertModel", hf.AutoModelForMaskedLM),
        ("Qwen3_5ForConditionalGeneration", hf.AutoModelForCausalLM),
        ("LlavaForConditionalGeneration", hf.AutoModel),
    ],
)
def test_another_class_opens_it_with_skipped_layers_and_its_own_head(tmp_path, name, other, layout):
    model = opened(name, tmp_path / "plain")
    options = {"skip": ["*.0.mlp.down_proj", "*.1.output.dense"]}
    if layout != "fp8":
        options["layer_recipes"] = {"*.1.mlp.down_proj": "blockwise"}
    export_safetensors(model, tmp_path / "fp8", options, layout=layout)
    (found, missing), (wanted, new) = (weights(other, tmp_path / x) for x in ("fp8", "plain"))
    assert missing == new and not far_off(found, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_llama_4_keeps_its_experts(tmp_path, layout):
    model, tokens = opened("Llama4ForCausalLM", tmp_path / "plain"), torch.randint(320, (2, 16))
    export_safetensors(model, tmp_path / "fp8", layout=layout)
    served, found = type(model).from_pretrained(tmp_path / "fp8", output_loading_info=True)
    assert not found["missing_keys"]
    hidden = torch.randn(4 * 8, 256).bfloat16()
    ours, theirs = (x.model.layers[0].feed_forward.experts for x in (model, served))
    torch.testing.assert_close(theirs(hidden).view_as(hidden), ours(hidden), atol=2e-3, rtol=2e-2)
    loaded = type(model)(model.config).bfloat16()
    load_safetensors(loaded, tmp_path / "fp8")
    assert not far_off(fp8_compile.dequantize_state_dict(loaded.state_dict()), model.state_dict())
    assert loaded(tokens).logits.isfinite().all()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_experts_leave_in_fp8_with_a_scale_for_each_channel(tmp_path, recipe):
    model = opened("Qwen3MoeForCausalLM", tmp_path / "plain")
    export_safetensors(model, tmp_path / "fp8", {"recipe": recipe})
    state, name = load_file(tmp_path / "fp8/model.safetensors"), "model.layers.1.mlp.experts.3"
    assert state[f"{name}.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert state[f"{name}.up_proj.weight_scale"].shape == (128, 1)
    assert not far_off(weights(type(model), tmp_path / "fp8")[0], model.state_dict())


def test_experts_that_were_loaded_as_stacks_leave_in_fp8_too(tmp_path):
    opened("Qwen3MoeForCausalLM", tmp_path / "plain").save_pretrained(
        tmp_path / "stacked", save_original_format=False
    )
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "stacked")
    export_safetensors(model, tmp_path / "fp8")
    assert names(tmp_path / "fp8") == names(tmp_path / "plain")
    assert not far_off(weights(type(model), tmp_path / "fp8")[0], model.state_dict())


def test_what_vllm_keeps_plain_is_written_plain_with_a_warning(tmp_path):
    model = fp8_compile.quantize_parameters(opened("BertModel", tmp_path / "plain"), TENSORWISE)
    with pytest.warns(fp8_compile.Fp8Warning, match="pooler.dense lies outside"):
        export_safetensors(model, tmp_path / "fp8")
    state = load_file(tmp_path / "fp8/model.safetensors")
    assert torch.equal(state["pooler.dense.weight"], model.pooler.dense.weight.dequantize())
    config = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
    assert [each["targets"] for each in config["config_groups"].values()] == [["Linear"]]


@pytest.mark.parametrize(
    "joined",
    [
        ("wk", "weights_proj"),
        ("q_proj", "k_proj", "v_proj", "g_proj"),
        ("q_proj", "k_proj", "v_proj", "b_proj"),
        ("q_proj", "k_proj", "v_proj", "f_a_proj"),
    ],
    ids=" ".join,
)
def test_one_skipped_layer_keeps_those_that_vllm_joins_to_it_plain(joined):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in (*joined, "o_proj")})
    with pytest.warns(fp8_compile.Fp8Warning, match="which vLLM joins"):
        state = dict(fp8_compile.export_weights(model, {"skip": joined[-1]}))
    assert [key for key, x in state.items() if x.itemsize == 1] == ["o_proj.weight"]


def test_an_earlier_export_with_too_much_in_fp8_is_mended_by_exporting_it_again(tmp_path):
    model = opened("BertModel", tmp_path / "plain")
    with mock.patch("fp8_compile.checkpoints.exporting.servable._in_vllm", return_value=None):
        export_safetensors(model, tmp_path / "earlier")
    assert "pooler.dense.weight" in load_safetensors(model, tmp_path / "earlier")["only"]
    again = dict(fp8_compile.export_weights(model))
    assert again["pooler.dense.weight"].dtype == torch.bfloat16
    assert again["encoder.layer.0.output.dense.weight"].dtype == torch.float8_e4m3fn


def test_a_router_that_the_model_widens_leaves_in_the_checkpoints_dtype_until_trained(tmp_path):
    export_safetensors(opened("Glm4MoeForCausalLM", tmp_path / "plain").bfloat16(), tmp_path / "a")
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tmp_path / "a"))
    load_safetensors(model, tmp_path / "a")
    given = load_file(tmp_path / "a/model.safetensors")
    again = dict(fp8_compile.export_weights(model))
    assert {k: x.dtype for k, x in again.items()} == {k: x.dtype for k, x in given.items()}
    router = model.get_parameter(key := "model.layers.1.mlp.gate.weight")
    router.data *= 1.0001
    assert torch.equal(dict(fp8_compile.export_weights(model))[key], router)
