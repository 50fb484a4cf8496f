"""Safetensors in the layout of compressed-tensors, with transformers as the independent reader."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_compile
from benchmarks.architectures import build
from fp8_compile import Fp8Error, export_safetensors, load_safetensors, quantize_parameters
from fp8_compile.numerics.accuracy import sqnr_db
from tests.support.backends import TENSORWISE, quick
from tests.support.llama import tiny_llama, tokens
from tests.support.ranks import fake_ranks

MIXED = {"recipe": "rowwise", "layer_recipes": {"*.mlp": "blockwise", "*.o_proj": "mxfp8"}}
OPTIONS = [{"recipe": name} for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")] + [MIXED]


def llama():
    return tiny_llama(hidden_size=128, intermediate_size=256, tie_word_embeddings=True).eval()


def values(model):
    return fp8_compile.dequantize_state_dict(model.state_dict())


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, {key: theirs[key] for key in ours}, rtol=0, atol=0)


def dequantized_by_transformers(kind, folder):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    return kind.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@torch.no_grad()
def test_transformers_reads_the_same_weights_and_gives_the_same_logits(tmp_path, options):
    dtype = torch.bfloat16 if "mxfp8" in str(options) else torch.float32  # as it decodes MX
    model, x = quantize_parameters(llama().to(dtype), options), tokens(2)
    export_safetensors(model, tmp_path)
    file = load_file(tmp_path / "model.safetensors")
    assert sum(each.dtype == torch.float8_e4m3fn for each in file.values()) == 7

    served = type(model).from_pretrained(tmp_path)  # quantises activations too
    assert 20 < sqnr_db(model(x).logits.float(), served(x).logits.float()) < 50
    assert_same(values(model), served.state_dict())
    if options is not MIXED:  # this way of loading takes one scheme for all layers
        plain = dequantized_by_transformers(type(model), tmp_path)
        ours = type(model).from_pretrained(
            None, config=model.config, state_dict=values(model), dtype=dtype
        )
        assert torch.equal(plain(x).logits, ours(x).logits)


@torch.no_grad()
def test_tensorwise_is_served_as_it_ran_here(tmp_path):
    model, x = llama(), tokens(2)
    export_safetensors(model, tmp_path, TENSORWISE)
    served = type(model).from_pretrained(tmp_path)(x).logits
    assert sqnr_db(quick(model)(x).logits, served) > 80
    assert_same(values(llama()), model.state_dict())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_export_loads_with_the_same_bytes(tmp_path, options):
    export_safetensors(llama(), tmp_path, options)
    loaded, stored = llama(), quantize_parameters(llama(), options)
    for weight in loaded.parameters():
        weight.data.zero_()
    found = load_safetensors(loaded, tmp_path)
    assert_same(values(stored), values(loaded))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    if options is MIXED:
        with torch.no_grad():
            quick(loaded, **found)(tokens(1))
        converted = [gemm for gemm in fp8_compile.report().gemms if gemm.converted]
        assert [gemm.storage for gemm in converted] == ["used as stored"] * 7


@pytest.mark.parametrize("name", ["mixtral", "vit"])
def test_architectures_whose_checkpoints_have_other_names(tmp_path, name):
    model, other = quantize_parameters(build(name), {"recipe": "rowwise"}), build(name)
    export_safetensors(model, tmp_path)
    assert_same(values(model), dequantized_by_transformers(type(model), tmp_path).state_dict())
    load_safetensors(other, tmp_path)
    assert_same(values(model), values(other))


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_gate_of_a_shared_expert_is_written_in_high_precision(tmp_path, is_stored):
    model, other = build("qwen2_moe"), build("qwen2_moe")
    if is_stored:
        quantize_parameters(model, TENSORWISE)
    gate = "model.layers.0.mlp.shared_expert_gate"
    with pytest.warns(fp8_compile.Fp8Warning, match=f"{gate} has one output"):
        export_safetensors(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert gate in config["quantization_config"]["ignore"]
    assert load_file(tmp_path / "model.safetensors")[f"{gate}.weight"].dtype == torch.float32
    other.get_submodule(gate).weight.data.zero_()
    load_safetensors(other, tmp_path)
    assert torch.equal(other.get_submodule(gate).weight, values(model)[f"{gate}.weight"])


def test_a_checkpoint_that_compressed_tensors_wrote(tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    theirs = llama().bfloat16()
    config = {"config_groups": {"FP8_DYNAMIC": ["Linear"]}, "ignore": ["lm_head"]}
    quantization.apply_quantization_config(theirs, quantization.QuantizationConfig(**config))
    for layer in theirs.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data = layer.weight.abs().amax(1, keepdim=True) / 448
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    compressor.update_config(tmp_path)

    ours = llama().bfloat16()
    assert load_safetensors(ours, tmp_path)["recipe"] == "rowwise"
    assert_same(values(ours), dequantized_by_transformers(type(ours), tmp_path).state_dict())


def mlp(width=40):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 8))


def test_a_second_checkpoint_replaces_the_first(tmp_path):
    model = quantize_parameters(mlp(), TENSORWISE)
    for recipe in ("rowwise", "tensorwise"):
        other = quantize_parameters(mlp(), {"recipe": recipe})
        export_safetensors(other, tmp_path / recipe)
        load_safetensors(model, tmp_path / recipe)
        assert_same(values(other), values(model))


def test_the_wrappers_of_ddp_and_compile_leave_no_trace(tmp_path):
    plain, other = quantize_parameters(mlp(), TENSORWISE), mlp()

    def wrapped(model):
        inner = nn.Sequential(torch.compile(model[0]), *model[1:])
        return nn.parallel.DistributedDataParallel(inner, init_sync=False)

    with fake_ranks(2):
        export_safetensors(wrapped(plain), tmp_path)
        parallel = wrapped(other)
        with pytest.warns(fp8_compile.Fp8Warning, match="DDP wrapper"):
            load_safetensors(parallel, tmp_path)
    assert_same(values(plain), values(other))
    assert {key[:2] for key in load_file(tmp_path / "model.safetensors")} == {"0.", "2."}


def test_what_the_layout_cannot_hold_is_said(tmp_path):
    with pytest.warns(fp8_compile.Fp8Warning, match="2 has 40 inputs"):
        export_safetensors(mlp(), tmp_path / "mx", {"recipe": "mxfp8"})
    assert load_safetensors(mlp(), tmp_path / "mx")["only"] == ["0.weight"]
    for model, options, message in [
        (mlp(), {"flavor": "fnuz"}, "no layout for 0: e4m3fnuz"),
        (build("gpt2"), None, "is a Conv1D"),
        (nn.ModuleDict({"lora_A": nn.Linear(8, 8)}), None, "not one of PEFT"),
        (mlp().to("meta"), None, "meta device"),
    ]:
        with pytest.raises(Fp8Error, match=message):
            export_safetensors(model, tmp_path / "new", options)
    assert not (tmp_path / "new").exists()
    with pytest.raises(Fp8Error, match="holds a model already"):
        export_safetensors(mlp(), tmp_path / "mx")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def drop(folder, key):
    state = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items() if k != key}
    save_file(state, folder / "model.safetensors")


def set_scale(folder, scale):
    state = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    state["2.weight_scale"].fill_(scale)
    save_file(state, folder / "model.safetensors")


def set_groups(folder, groups):
    described = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_config(folder, quantization_config=described)


def write_index(folder, text):
    (folder / "model.safetensors").rename(folder / "part.safetensors")  # or it would be read
    (folder / "model.safetensors.index.json").write_text(text)


@pytest.mark.parametrize(
    ("damage", "width", "message"),
    [
        (lambda folder: None, 48, "no 0.bias of shape"),
        (lambda folder: drop(folder, "2.bias"), 40, "lacks 2.bias"),
        (lambda folder: drop(folder, "2.weight_scale"), 40, "2.weight is FP8, and has no scale"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), 40, "SafetensorError"),
        (lambda folder: (folder / "config.json").unlink(), 40, "config.json"),
        (lambda folder: edit_config(folder, fp8_compile_format=2), 40, "needs an upgrade"),
        (lambda folder: edit_config(folder, fp8_compile_format="1"), 40, "must be a number"),
        (lambda folder: edit_config(folder, quantization_config=None), 40, "no compressed-tensors"),
        (lambda folder: set_scale(folder, torch.nan), 40, "scales of 2.weight are NaN"),
        (lambda folder: set_scale(folder, torch.inf), 40, "scales of 2.weight are NaN"),
        (lambda folder: set_scale(folder, -1), 40, "scales of 2.weight are NaN"),
        (lambda folder: set_groups(folder, []), 40, "config_groups is missing, or is not"),
        (lambda folder: set_groups(folder, {"first": "FP8"}), 40, "first is missing, or is not"),
        (lambda folder: set_groups(folder, {"first": {"weights": 8}}), 40, "first.weights is"),
        (lambda folder: write_index(folder, '{"weight_map": []}'), 40, "weight_map is"),
        (lambda folder: write_index(folder, "[" * 100_000), 40, "index.json is not JSON"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, damage, width, message):
    export_safetensors(mlp(), tmp_path)
    damage(tmp_path)
    model = mlp(width)
    before = {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(Fp8Error, match=message):
        load_safetensors(model, tmp_path)
    assert_same(before, model.state_dict())


@pytest.mark.parametrize("moves", [0, 1])
def test_an_export_that_was_killed_says_so_and_can_be_run_again(tmp_path, monkeypatch, moves):
    folder, killed, replace, model = tmp_path / "live", tmp_path / "killed", os.replace, mlp()
    folder.mkdir(), (folder / "tokenizer.json").write_text("{}")

    def dying(source, target):
        if len(list(folder.glob("*.safetensors"))) == moves:
            shutil.copytree(folder, killed)  # as it would stay, with no chance to clean up
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying)
        export_safetensors(model, folder)
    assert os.listdir(folder) == ["tokenizer.json"]
    with pytest.raises(Fp8Error, match="did not finish"):
        load_safetensors(mlp(), killed)
    export_safetensors(model, killed)
    assert sorted(os.listdir(killed)) == ["config.json", "model.safetensors", "tokenizer.json"]
    load_safetensors(other := mlp(), killed)
    assert_same(values(quantize_parameters(model)), values(other))


def written(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    state = load_file(folder / "model.safetensors")
    return config, {key.split(".")[-2] for key, x in state.items() if x.itemsize == 1}


@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8"])
def test_blocks_are_written_only_where_they_are_whole(tmp_path, layout):
    options = {"recipe": "blockwise"}
    with pytest.raises(Fp8Error, match=r"not whole blocks of 128; use the rowwise"):
        export_safetensors(tiny_llama(hidden_size=192), tmp_path, options, layout=layout)
    model = quantize_parameters(tiny_llama(hidden_size=128, intermediate_size=192), options)
    with pytest.warns(fp8_compile.Fp8Warning, match="gate_proj is 192x128"):
        export_safetensors(model, tmp_path, layout=layout)
    assert not written(tmp_path)[1] & {"gate_proj", "up_proj", "down_proj"}
    served = type(model).from_pretrained(tmp_path)
    served(tokens(1))
    assert_same(values(model), served.state_dict())


@pytest.mark.parametrize(
    "options", [{"skip": "*.k_proj"}, {"layer_recipes": {"*.v_proj": "mxfp8"}}], ids=str
)
def test_layers_that_a_server_joins_are_written_alike(tmp_path, options):
    with pytest.warns(fp8_compile.Fp8Warning, match="q_proj, k_proj, v_proj, which vLLM joins"):
        export_safetensors(llama(), tmp_path, {"recipe": "rowwise"} | options)
    config, fp8 = written(tmp_path)
    assert fp8 == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert {f"model.layers.0.self_attn.{x}_proj" for x in "qkv"} < set(config["ignore"])


def test_joined_layers_keep_their_tensor_scales_as_scales_of_rows(tmp_path):
    export_safetensors(llama(), tmp_path, TENSORWISE)
    [group] = written(tmp_path)[0]["config_groups"].values()
    assert group["weights"]["strategy"] == "channel"
    assert load_safetensors(llama(), tmp_path)["recipe"] == "tensorwise"


def test_the_fp8_layout_takes_blocks_alone(tmp_path):
    with pytest.raises(Fp8Error, match=r"no layout for .* row scales\. Use the default layout"):
        export_safetensors(llama(), tmp_path, {"recipe": "rowwise"}, layout="fp8")
    with pytest.raises(Fp8Error, match="Did you mean 'fp8'"):
        export_safetensors(llama(), tmp_path, layout="FP8")
    export_safetensors(llama(), tmp_path, layout="fp8")
    stored = quantize_parameters(llama(), {"recipe": "blockwise"})
    assert_same(values(stored), type(stored).from_pretrained(tmp_path).state_dict())


@pytest.mark.filterwarnings("ignore:.*config attributes")
def test_a_diffusers_model(tmp_path):
    model = quantize_parameters(build("flux"), {"recipe": "rowwise"})
    with pytest.warns(fp8_compile.Fp8Warning, match="diffusers has no loader"):
        export_safetensors(model, tmp_path / "fp8")
    state = load_file(tmp_path / "fp8/diffusion_pytorch_model.safetensors")
    assert state["x_embedder.weight"].dtype == torch.float8_e4m3fn
    with pytest.raises(ValueError, match="Unknown quantization type"):  # and is not misread
        type(model).from_pretrained(tmp_path / "fp8")
    with torch.device("meta"):
        other = type(model).from_config(type(model).load_config(tmp_path / "fp8"))
    load_safetensors(other, tmp_path / "fp8")
    assert_same(values(model), values(other))
    other.save_pretrained(tmp_path / "plain")
    assert_same(values(model), type(model).from_pretrained(tmp_path / "plain").state_dict())
