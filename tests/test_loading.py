"""Loading loses nothing and invents nothing, whichever tool wrote the checkpoint."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_compile
from fp8_compile import Fp8Error, export_safetensors, load_safetensors
from tests.support.backends import quick
from tests.support.llama import tiny_llama
from tests.support.published import BLOCKS, FP8, fresh, moe_config, publish, quantized
from tests.test_published import EXPERT, TOKENS, assert_same_model, change

TENSOR, ROW, MX = (None, None), (1, None), (1, 32)
ARGUMENTS = {"num_bits": 8, "type": "float", "symmetric": True}


def quark(qscheme, dtype="fp8_e4m3", axis=None):
    weight = {"dtype": dtype, "qscheme": qscheme, "ch_axis": axis}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


def groups(**config_groups):
    return {"quant_method": "compressed-tensors", "config_groups": config_groups}


def as_e8m0(scale):
    return (scale.log2() + 127).byte()


@pytest.mark.parametrize(
    ("described", "how"),
    [
        (quark("per_tensor"), {"block": TENSOR, "suffix": "_scale", "shape": torch.squeeze}),
        (quark("per_channel", axis=0), {"block": ROW, "suffix": "_scale", "shape": torch.squeeze}),
        ({"quant_method": "mxfp8"}, {"block": MX, "powers": True, "shape": as_e8m0}),
        (FP8, {}),
        (groups(FP8_DYNAMIC=["Linear"]), {"block": ROW, "suffix": "_scale"}),
        (
            groups(
                attention={"targets": ["Qwen3MoeAttention"], "input_activations": ARGUMENTS},
                linear={"targets": ["Linear"], "weights": ARGUMENTS | {"strategy": "channel"}},
            ),
            {"block": ROW, "suffix": "_scale"},
        ),
    ],
    ids=["quark", "quark by row", "mxfp8", "no block size", "a preset", "a group for attention"],
)
def test_other_tools_configs(tmp_path, described, how):
    wanted = publish(source := tmp_path / "source", moe_config(256), described, **how)
    load_safetensors(model := fresh(moe_config(256), "meta"), source)
    assert_same_model(model, wanted)


def test_a_config_under_the_text_models_with_zero_points_and_a_stale_index(tmp_path):
    wanted = publish(source := tmp_path / "source", moe_config())
    (source / "config.json").write_text(
        json.dumps({"text_config": {"quantization_config": BLOCKS}})
    )
    state = {}
    for file in source.glob("*.safetensors"):
        state |= {key: x.clone() for key, x in load_file(file).items()}
        file.unlink()
    save_file(state | {EXPERT + "_zero_point": torch.zeros(1)}, source / "model.safetensors")
    load_safetensors(model := fresh(moe_config(), "meta"), source)
    assert_same_model(model, wanted)


def test_one_file_with_no_config(tmp_path):
    data, scale, values = quantized(torch.randn(16, 32), TENSOR)
    marker = torch.zeros(0, dtype=torch.float8_e4m3fn)
    state = {"0.weight": data, "0.scale_weight": scale.squeeze(), "scaled_fp8": marker}
    save_file(state, file := tmp_path / "encoder_fp8_scaled.safetensors")
    load_safetensors(model := nn.Sequential(nn.Linear(32, 16, bias=False)), file)
    assert torch.equal(fp8_compile.dequantize_state_dict(model.state_dict())["0.weight"], values)


def renumber(source):
    for file in source.glob("*.safetensors"):
        state = load_file(file)
        save_file(
            {k.replace("experts.1.", "experts.7."): x.clone() for k, x in state.items()}, file
        )


def duplicate(source):
    for number, file in enumerate(source.glob("*.safetensors")):
        state = {key: x.clone() for key, x in load_file(file).items()}
        save_file(state | {"model.norm.weight": torch.full([128], float(number))}, file)


def changed(**tensors):
    return lambda source: change(source, tensors)


FP4 = {"weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}}


@pytest.mark.parametrize(
    ("described", "damage", "message"),
    [
        (BLOCKS, renumber, r"has \S+experts.7\S+ but lacks \S+experts.1"),
        (BLOCKS, duplicate, "model.norm.weight twice"),
        (
            BLOCKS,
            changed(**{"lm_head.weight": torch.ones(96, 128, dtype=torch.int8)}),
            "lm_head.weight is torch.int8, and has no scale",
        ),
        (BLOCKS, changed(**{EXPERT + "_zero_point": torch.ones(1)}), "zero_point is not all zeros"),
        (groups(small=FP4), changed(), "but FP4"),
        (groups(W4A16=["Linear"]), changed(), "preset W4A16"),
        (quark("per_group", "fp4"), changed(), "is fp4 per_group"),
        (quark("per_channel", axis=1), changed(), "not fp8_e4m3 by tensor or by row"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_changes_nothing(
    tmp_path, described, damage, message
):
    publish(source := tmp_path / "source", moe_config(), described)
    damage(source)
    with pytest.raises(Fp8Error, match=message):
        load_safetensors(model := fresh(moe_config(), "meta"), source)
    assert all(type(x) is nn.Parameter and x.is_meta for x in model.parameters())


@pytest.mark.parametrize("head", ["plain", "FP8"])
@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_tied_model_takes_a_copy_of_its_embedding_but_no_other_head(tmp_path, head, is_its_own):
    config = moe_config(tie_word_embeddings=True)
    embedding = publish(source := tmp_path / "source", config).lm_head.weight.detach()
    weight = embedding + 0.01 * is_its_own * torch.randn_like(embedding)
    data, scale, _ = quantized(weight, (128, 128))
    fp8 = {"lm_head.weight": data, "lm_head.weight_scale_inv": scale}
    change(source, fp8 if head == "FP8" else {"lm_head.weight": weight})
    model = fresh(config, "meta")
    if is_its_own:
        with pytest.raises(Fp8Error, match=r"lm_head.weight.* differ.*tie_word_embeddings=False"):
            load_safetensors(model, source)
    else:
        load_safetensors(model, source)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def with_companions(folder):
    settings = transformers.GenerationConfig(eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    settings.save_pretrained(folder)
    files = {
        "tokenizer.json": b'{"a": 1}',
        "chat_template.jinja": b"{{ x }}",
        "spiece.model": b"\xff",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return files


@pytest.mark.parametrize("is_fp8", [True, False])
def test_sampling_settings_and_the_tokenizer_reach_the_export(tmp_path, is_fp8):
    source, out, model = tmp_path / "source", tmp_path / "out", tiny_llama()
    export_safetensors(model, source) if is_fp8 else model.save_pretrained(source)
    files = with_companions(source)
    if is_fp8:
        load_safetensors(model := tiny_llama(), source)
        source.rename(tmp_path / "gone")
    else:
        model = type(model).from_pretrained(source)
    export_safetensors(model, out)
    found = transformers.GenerationConfig.from_pretrained(out)
    assert (found.eos_token_id, found.do_sample, found.temperature) == ([2, 7], True, 0.6)
    assert {name: (out / name).read_bytes() for name in files} == files


def test_the_users_own_settings_and_tokenizer_stay(tmp_path):
    source, out, model = tmp_path / "source", tmp_path / "out", tiny_llama()
    export_safetensors(model, source)
    with_companions(source)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=5)
    load_safetensors(model, source)
    assert model.generation_config.max_new_tokens == 5
    transformers.GenerationConfig(max_new_tokens=9).save_pretrained(out)
    (out / "vocab.txt").write_text("a")
    export_safetensors(model, out)
    assert transformers.GenerationConfig.from_pretrained(out).max_new_tokens == 9
    assert not (out / "tokenizer.json").exists()


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **given):
        return self.inner(**given)


@pytest.mark.filterwarnings("error:The .* pattern")
@pytest.mark.parametrize("wrappers", ["lora", "own", "lora own"])
def test_the_returned_options_hold_under_wrappers(tmp_path, wrappers):
    export_safetensors(tiny_llama(), tmp_path)
    options = load_safetensors(model := tiny_llama(), tmp_path)
    if "lora" in wrappers:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    with torch.no_grad():
        model = Wrapper(model) if "own" in wrappers else model
        quick(model, **options)(input_ids=TOKENS, use_cache=False)
    converted = [gemm for gemm in fp8_compile.report().gemms if gemm.converted]
    assert len(converted) == len(options["only"]) == 7
    assert {gemm.storage for gemm in converted} == {"used as stored"}
