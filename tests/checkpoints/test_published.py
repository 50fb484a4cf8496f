"""Loading the FP8 checkpoints that others publish, fine-tuning them, and writing them back."""

import functools
import json

import accelerate
import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8_compile
from fp8_compile import Fp8Error, Fp8Warning, export_safetensors, load_safetensors
from fp8_compile.storage import renaming
from tests.checkpoints.test_export import assert_same, values
from tests.support.backends import TENSORWISE, quick, quick_backend
from tests.support.published import BLOCKS, FP8, files, fresh, moe_config, publish, quantized
from tests.support.ranks import on_ranks
from tests.support.turns import thorough

E8M0 = {"powers": True, "scale_dtype": torch.float8_e8m0fnu}
TOKENS = torch.arange(48).view(2, 24)


def assert_same_model(model, wanted):
    assert_same(wanted.state_dict(), values(model))
    assert torch.equal(model(TOKENS).logits, wanted(TOKENS).logits)  # and so its buffers


@pytest.mark.parametrize(
    ("sizes", "how"),
    [
        pytest.param({}, {}, id="single experts"),
        pytest.param({"tie_word_embeddings": True}, {"stacked": True}, id="stacked experts"),
        pytest.param({"width": 192, "hidden": 160}, {}, id="partial blocks"),
        pytest.param({"hidden": 256}, {"scale_dtype": torch.bfloat16}, id="bfloat16 scales"),
        pytest.param({}, E8M0 | {"described": BLOCKS | {"scale_fmt": "ue8m0"}}, id="powers of two"),
    ],
)
def test_the_fp8_layout_loads_exactly_and_is_written_back_the_same(tmp_path, sizes, how):
    wanted = publish(source := tmp_path / "source", moe_config(**sizes), **how)
    model = fresh(transformers.AutoConfig.from_pretrained(source), "meta")
    assert load_safetensors(model, source)["recipe"] == "blockwise"
    assert_same_model(model, wanted)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == bool(how.get("stacked"))
    export_safetensors(model, tmp_path / "back", layout="fp8")
    assert files(tmp_path / "back") == files(source)
    written = json.loads((tmp_path / "back/config.json").read_text())["quantization_config"]
    assert how.get("described", BLOCKS).items() <= written.items()
    assert {"lm_head", "model.layers.0.mlp.gate"} <= set(written["modules_to_not_convert"])


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("described", "block", "shape", "recipes"),
    [
        (FP8, (None, None), torch.squeeze, {"tensorwise", "rowwise"}),
        (modelopt("FP8"), (None, None), torch.squeeze, {"tensorwise", "rowwise"}),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, None), torch.flatten, {"rowwise"}),
        (modelopt("fp8_pb_wo"), (128, 128), lambda x: x[:, None, :, None], {"blockwise"}),
        (compressed(strategy="channel"), (1, None), torch.clone, {"rowwise"}),
    ],
    ids=lambda x: x.get("quant_algo", x["quant_method"]) if isinstance(x, dict) else "",
)
def test_other_publishers_layouts(tmp_path, described, block, shape, recipes):
    source, config = tmp_path / "source", moe_config(256)
    wanted = publish(source, config, described, block, "_scale", shape=shape)
    options = load_safetensors(model := fresh(config), source)
    assert_same_model(model, wanted)
    assert {options["recipe"], *options["layer_recipes"].values()} == recipes


def test_modelopts_own_config_file_and_its_fixed_scales(tmp_path):
    source, config = tmp_path / "source", moe_config()
    wanted = publish(source, config, None, (None, None), "_scale", shape=torch.squeeze)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    change(source, {"model.layers.0.self_attn.q_proj.input_scale": torch.ones([])})
    with pytest.warns(Fp8Warning, match="fixed scales for activations"):
        load_safetensors(model := fresh(config), source)
    assert_same_model(model, wanted)


def change(folder, tensors):
    """None removes a tensor."""
    for number, file in enumerate(sorted(folder.glob("*.safetensors"))):
        state = {key: x.clone() for key, x in load_file(file).items() if key not in tensors}
        save_file(state | {k: x for k, x in tensors.items() if x is not None and number}, file)


EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("described", "tensors", "message"),
    [
        (FP8 | {"weight_block_size": [64, 64]}, {}, "not the 64x64 scales"),
        (modelopt("NVFP4_AWQ"), {}, "quant_algo is NVFP4_AWQ"),
        ({"quant_method": "awq"}, {}, "quant_method is 'awq'"),
        (BLOCKS, {EXPERT: torch.zeros(128, 64, dtype=torch.int8)}, "is INT8, not FP8"),
        (BLOCKS, {EXPERT + "_scale_inv": torch.ones(2, 2)}, "not the 128x128 scales"),
        (BLOCKS, {EXPERT: None, EXPERT + "_scale_inv": None}, f"but lacks {EXPERT}"),
    ],
)
def test_what_cannot_be_held_is_named_and_changes_nothing(tmp_path, described, tensors, message):
    publish(source := tmp_path / "source", moe_config(), described)
    change(source, tensors)
    with pytest.raises(Fp8Error, match=message):
        load_safetensors(model := fresh(moe_config(), "meta"), source)
    assert all(type(x) is nn.Parameter and x.is_meta for x in model.parameters())


def test_a_hub_name(tmp_path, monkeypatch):
    wanted = publish(source := tmp_path / "source", moe_config())

    def download(name, allow_patterns):
        if name != "owner/model-FP8":
            raise OSError("404")
        return source

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    load_safetensors(model := fresh(moe_config(), "meta"), "owner/model-FP8")
    assert_same_model(model, wanted)
    with pytest.raises(Fp8Error, match=r"no folder, and the Hub did not give it \(404"):
        load_safetensors(model, "owner/other")


def test_a_meta_buffer_that_nothing_can_compute_is_refused(tmp_path):
    export_safetensors(nn.Sequential(nn.Linear(16, 16)), tmp_path)
    model = nn.Sequential(nn.Linear(16, 16, device="meta"))
    model.register_buffer("angles", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(Fp8Error, match="'angles' is on the meta device"):
        load_safetensors(model, tmp_path)
    model.angles = torch.ones(3)
    load_safetensors(model, tmp_path)
    assert model.angles.tolist() == [1, 1, 1] and model[0].weight.device.type == "cpu"


def test_the_first_step_of_training_leaves_the_bytes_of_weights_that_hardly_move(tmp_path):
    wanted = publish(source := tmp_path / "source", moe_config())
    options = load_safetensors(model := fresh(moe_config(), "meta"), source)
    optimizer = fp8_compile.with_master_weights(torch.optim.SGD(model.parameters(), 1e-9))
    quick(model, **options)(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    torch.testing.assert_close(values(model), wanted.state_dict(), rtol=1e-5, atol=1e-7)
    taken = [x.storage for x in fp8_compile.report().gemms if x.converted and x.storage]
    assert taken == ["used as stored"] * 12


def test_experts_that_were_saved_singly_load_also_from_two_files():
    model, other = (
        fp8_compile.quantize_parameters(fresh(moe_config()), TENSORWISE),
        fresh(moe_config()),
    )
    saved = list(renaming.as_published(other, other.state_dict()).items())
    for part in (saved[::2], saved[1::2]):
        model.load_state_dict(dict(part), strict=False)
    assert_same(values(fp8_compile.quantize_parameters(other, TENSORWISE)), values(model))


def on_three(folder, rank, device):
    config = transformers.AutoConfig.from_pretrained(folder / "source")
    whole, model = fresh(config, "meta"), fresh(config, "meta")
    for module in (*model.model.layers, model):
        fully_shard(module)
    options = load_safetensors(model, folder / "source")
    load_safetensors(whole, folder / "source", device=device)
    export_safetensors(model, folder / "back", layout="fp8")
    assert files(folder / "back") == files(folder / "source")
    tokens, losses = TOKENS.to(device), []
    for each in (whole, model):
        each.model.layers[0].compile(backend=quick_backend(**options))
        fp8_compile.register(each)
        optimizer = fp8_compile.with_master_weights(torch.optim.SGD(each.parameters(), 0.1))
        for _ in range(2):
            losses.append((loss := each(tokens, labels=tokens).loss).item())
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    assert losses[0] == losses[2] and losses[1] == pytest.approx(losses[3], rel=1e-3) != losses[0]
    with pytest.raises(Fp8Error, match="holds a model already"):
        export_safetensors(model, folder / "back")


@pytest.mark.slow
def test_into_a_sharded_meta_model_and_out_again(tmp_path):
    publish(tmp_path / "source", moe_config(256, tie_word_embeddings=True))
    on_ranks(3, functools.partial(on_three, tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, thorough(torch.float32, marks=pytest.mark.slow)])
def test_fine_tuning_with_trainer_from_the_checkpoint_to_an_export(tmp_path, dtype):
    publish(source := tmp_path / "source", moe_config())

    def trained(name, resume=None):
        model = fresh(transformers.AutoConfig.from_pretrained(source), "meta", dtype)
        model.compile(backend=quick_backend(**load_safetensors(model, source)))
        settings = transformers.TrainingArguments(
            tmp_path / name, max_steps=4, save_steps=2, per_device_train_batch_size=2,
            learning_rate=1e-3, report_to=[], use_cpu=True,
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        fp8_compile.with_master_weights(trainer.create_optimizer())
        trainer.train(resume_from_checkpoint=resume)
        return model

    model = trained("first")
    assert_same(values(model), values(trained("second", str(tmp_path / "first/checkpoint-2"))))
    export_safetensors(model, tmp_path / "tuned", layout="fp8")
    assert files(tmp_path / "tuned").keys() == files(source).keys()
    assert files(tmp_path / "tuned")[EXPERT] != files(source)[EXPERT]
    for folder in ("tuned", "first/checkpoint-4"):
        served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder, dtype=dtype)
        assert_same(values(model), served.state_dict())


def after_to_empty(config):
    return fresh(config, "meta").to_empty(device="cpu").apply(spoil_buffers)


def spoil_buffers(module):
    for buffer in module.buffers(recurse=False):
        buffer.fill_(7)


def under_accelerate(config):
    with accelerate.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("build", [after_to_empty, under_accelerate])
def test_other_ways_to_build_an_empty_model(tmp_path, build):
    wanted = publish(source := tmp_path / "source", config := moe_config(tie_word_embeddings=True))
    load_safetensors(model := build(config), source)
    assert_same_model(model, wanted)


def test_layers_that_the_model_lacks_are_left_out_with_a_warning(tmp_path):
    wanted = publish(source := tmp_path / "source", moe_config(num_hidden_layers=2))
    with pytest.warns(Fp8Warning, match=r"no use for .lm_head.*layers\.1"):
        load_safetensors(model := transformers.AutoModel.from_config(moe_config()), source)
    assert_same(wanted.model.layers[0].state_dict(), values(model.layers[0]))
    change(source, {"model.layers.0.self_attn.q_proj.bias": torch.ones(128)})
    with pytest.raises(Fp8Error, match=r"has no .*q_proj\.bias"):
        load_safetensors(model, source)


def vision_moe():
    text = moe_config(hidden=256).to_dict() | {"model_type": "qwen3_vl_moe_text"}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def test_stacks_that_an_architecture_saves_whole_stay_plain_unless_they_came_in_fp8(tmp_path):
    with pytest.warns(Fp8Warning, match="saves whole"):
        export_safetensors(vision_moe(), source := tmp_path / "source", layout="fp8")
    state = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    for key in [key for key, x in state.items() if ".experts." in key]:
        assert state[key].dtype == torch.float32
        state[key], state[f"{key}_scale_inv"], _ = quantized(state[key].mT, (128, 128))
    save_file(state, source / "model.safetensors")
    load_safetensors(model := vision_moe(), source)
    export_safetensors(model, tmp_path / "back", layout="fp8")
    assert files(tmp_path / "back") == files(source)


def test_a_checkpoint_under_the_old_names_of_a_model_without_experts_resumes():
    def llava():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        sizes |= {"num_hidden_layers": 1, "vocab_size": 64}
        parts = transformers.CLIPVisionConfig(**sizes), transformers.LlamaConfig(**sizes)
        config = transformers.LlavaConfig(vision_config=parts[0], text_config=parts[1])
        return fp8_compile.quantize_parameters(
            transformers.LlavaForConditionalGeneration(config), TENSORWISE
        )

    model, other = llava(), llava()
    saved = renaming.as_published(other, other.state_dict())
    assert saved.keys() != other.state_dict().keys()
    model.load_state_dict(saved, strict=False)
    assert_same(values(other), values(model))
