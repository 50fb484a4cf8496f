"""Loading loses nothing and invents nothing, whichever tool wrote the checkpoint."""

import functools
import itertools
import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8_compile
from benchmarks.architectures import build
from fp8_compile import Fp8Error, Fp8Warning, export_safetensors, load_safetensors
from fp8_compile.numerics.accuracy import sqnr_db
from tests.checkpoints.test_export import assert_same, values
from tests.checkpoints.test_published import EXPERT, TOKENS, assert_same_model, change, vision_moe
from tests.support.backends import TENSORWISE, quick
from tests.support.llama import tiny_llama
from tests.support.published import BLOCKS, FP8, fresh, moe_config, publish, quantized
from tests.support.ranks import on_ranks

TENSOR, ROW, MX = (None, None), (1, None), (1, 32)
ARGUMENTS = {"num_bits": 8, "type": "float", "symmetric": True}


def quark(qscheme, dtype="fp8_e4m3", axis=None, **more):
    weight = {"dtype": dtype, "qscheme": qscheme, "ch_axis": axis} | more
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


def groups(**config_groups):
    return {"quant_method": "compressed-tensors", "config_groups": config_groups}


def as_e8m0(scale):
    return (scale.log2() + 127).byte()


def linears(**weights):
    return groups(all={"targets": ["Linear"], "weights": ARGUMENTS | weights})


def in_blocks(*sides):
    return FP8 | {"weight_block_size": list(sides)}


ROWS = {"block": ROW, "suffix": "_scale"}
EXPONENTS = {"powers": True, "shape": as_e8m0}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 8}
ATTENTION = {"targets": ["Qwen3MoeAttention"], "input_activations": ARGUMENTS}
# A config, how its tensors are written, and the recipe of an attention layer.
KINDS = {
    "quark": (quark("per_tensor"), ROWS | {"block": TENSOR, "shape": torch.squeeze}, "tensorwise"),
    "quark by row": (quark("per_channel", axis=0), ROWS | {"shape": torch.squeeze}, "rowwise"),
    "quark by block": (quark("per_block", block_size=[128, 128]), {}, "blockwise"),
    "quark's MX": (quark("per_group", group_size=32), EXPONENTS | {"block": MX}, "mxfp8"),
    "mxfp8": ({"quant_method": "mxfp8"}, EXPONENTS | {"block": MX}, "mxfp8"),
    "no block size": (FP8, {}, "blockwise"),
    "a preset": (groups(FP8_DYNAMIC=["Linear"]), ROWS, "rowwise"),
    "a group for attention": (groups(first=ATTENTION, FP8_DYNAMIC=["Linear"]), ROWS, "rowwise"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, ROWS, "rowwise"),
    "DeepSeek's 32x32": (in_blocks(32, 32), EXPONENTS | {"block": (32, 32)}, "mxfp8"),
    "MX as floats": (in_blocks(1, 32), {"block": MX, "powers": True}, "mxfp8"),
    "larger blocks": (in_blocks(256, 128), {"block": (256, 128)}, "blockwise"),
    "lower blocks": (in_blocks(48, 256), {"block": (48, 256)}, "blockwise"),
    "groups": (linears(strategy="group", group_size=128), {"block": (1, 128)}, "blockwise"),
    "no strategy": (
        linears(group_size=-1) | {"quant_method": "Compressed_Tensors"},
        ROWS,
        "rowwise",
    ),
    "AutoRound": (AUTO_ROUND | {"data_type": "fp", "group_size": [128, 128]}, {}, "blockwise"),
    "fnuz": (quark("per_channel", axis=0), ROWS | {"dtype": torch.float8_e4m3fnuz}, "rowwise"),
    "e5m2": (BLOCKS, {"dtype": torch.float8_e5m2}, "blockwise"),
}
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning")
@pytest.mark.parametrize("kind", KINDS)
def test_other_tools_checkpoints_are_held_exactly(tmp_path, kind):
    described, how, recipe = KINDS[kind]
    wanted = publish(source := tmp_path / "source", config := moe_config(320), described, **how)
    options = load_safetensors(model := fresh(config, "meta"), source)
    assert_same_model(model, wanted)
    assert options["layer_recipes"].get(QUERY, options["recipe"]) == recipe
    assert len(options["only"]) == 6


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("fnuz", "used as stored"),
        pytest.param("DeepSeek's 32x32", "used as stored", marks=pytest.mark.thorough),
        pytest.param("groups", "1x128 scales", marks=pytest.mark.thorough),
        pytest.param("e5m2", "stored as e5m2", marks=pytest.mark.thorough),
    ],
)
def test_they_train_under_the_returned_options(tmp_path, kind, storage):
    described, how, _ = KINDS[kind]
    config = moe_config(256, num_experts_per_tok=4)  # so that rounding changes no token's experts
    wanted = publish(source := tmp_path / "source", config, described, **how)
    options = load_safetensors(model := fresh(config, "meta"), source)
    optimizer = fp8_compile.with_master_weights(torch.optim.SGD(model.parameters(), 1e-9))
    for each in (quick(model, **options), wanted):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert sqnr_db(wanted.get_parameter(QUERY).grad, model.get_parameter(QUERY).grad) > 15
    outputs = [x for x in fp8_compile.report().gemms if x.converted and x.gemm == "output"]
    assert len(outputs) == 6 and all(storage in x.storage for x in outputs)
    optimizer.step()
    torch.testing.assert_close(values(model), wanted.state_dict(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("is_stored", [False, True])
def test_scales_that_no_layout_holds_give_plain_values_and_a_warning(tmp_path, is_stored):
    source, config = tmp_path / "source", moe_config(160)
    wanted = publish(source, config, in_blocks(64, 64), (64, 64))
    model = fresh(config, "cpu" if is_stored else "meta")
    for each in (model, wanted) if is_stored else ():
        fp8_compile.quantize_parameters(each, TENSORWISE)
    with pytest.warns(Fp8Warning, match=r"and 3 more exactly\. They are loaded as plain"):
        assert len(load_safetensors(model, source)["only"]) == 6
    assert_same(values(wanted), values(model))


def test_an_expert_that_was_left_plain_keeps_its_values(tmp_path):
    wanted = publish(source := tmp_path / "source", moe_config())
    change(source, {EXPERT: (plain := torch.randn(128, 128)), EXPERT + "_scale_inv": None})
    wanted.model.layers[0].mlp.experts.gate_up_proj.data[2, 128:] = plain
    with pytest.warns(Fp8Warning, match="gate_up_proj' exactly"):
        load_safetensors(model := fresh(moe_config(), "meta"), source)
    assert_same_model(model, wanted)


@pytest.mark.filterwarnings("ignore:No FP8 layout")
@pytest.mark.parametrize("block", [ROW, (128, 128)])
def test_a_square_weight_that_the_architecture_transposes(tmp_path, monkeypatch, block):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    config = moe_config(256)
    config.head_dim = 256
    wanted = publish(source := tmp_path / "source", config, FP8, block, stacked=True)
    wanted.get_parameter(QUERY).data = wanted.get_parameter(QUERY).data.T
    rules = [WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: rules)
    load_safetensors(model := fresh(config, "meta"), source)
    assert_same(wanted.state_dict(), values(model))


def torchaos(kind):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.quantization import Float8Tensor, Int8Tensor, PerRow, PerTensor

    return {
        "tensor": lambda x: Float8Tensor.from_hp(x, granularity=PerTensor()),
        "row": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()),
        "mx": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn),
        "swizzled": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, is_swizzled_scales=True),
        "int8": lambda x: Int8Tensor.from_hp(x, granularity=PerRow()),
    }[kind]


@pytest.mark.parametrize("kind", ["tensor", "row", "mx", "swizzled", "int8"])
def test_a_checkpoint_that_torchao_wrote(tmp_path, kind):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    model = nn.Sequential(nn.Linear(160, 200))
    weight = torchaos(kind)(torch.randn(200, 160) * torch.rand(200, 1))
    state, metadata = flatten_tensor_state_dict({"0.weight": weight, "0.bias": torch.ones(200)})
    save_file(state, tmp_path / "model.safetensors", metadata)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "torchao"}}')
    if kind == "int8":
        with pytest.raises(Fp8Error, match=r"0\.weight is torchao's Int8Tensor"):
            load_safetensors(model, tmp_path)
    else:
        load_safetensors(model, tmp_path)
        assert torch.equal(values(model)["0.weight"], weight.dequantize(torch.float32))


def test_quantos_names(tmp_path):
    data, scale, exact = quantized(torch.randn(16, 32), ROW)
    save_file({"0.weight._data": data, "0.weight._scale": scale}, tmp_path / "model.safetensors")
    described = {"quant_method": "quanto", "weights": "float8"}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": described}))
    load_safetensors(model := nn.Sequential(nn.Linear(32, 16, bias=False)), tmp_path)
    assert torch.equal(values(model)["0.weight"], exact)


def llama4():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "intermediate_size_mlp": 128}
    return transformers.Llama4TextConfig(
        num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, vocab_size=96,
        num_local_experts=11, **sizes,
    )  # fmt: skip


@pytest.mark.parametrize("kind", ["single by row", "single by block", "fbgemm's stacks"])
def test_llama_4s_experts(tmp_path, kind):
    wanted, block = fresh(llama4()), (128, 128) if "block" in kind else ROW
    state = {key: x.clone() for key, x in wanted.state_dict().items()}
    for key in [key for key in state if ".experts." in key]:
        # The model holds each expert's inputs as rows, and down_proj's are square.
        data, scale, exact = quantized(state.pop(key).mT, block)
        wanted.get_parameter(key).data = exact.mT
        if "stacks" in kind:  # its down_proj has [expert, output, 1] scales for a transposed stack
            state[key], state[f"{key}_scale"] = data.mT, scale if "down" in key else scale.mT
            continue
        layers = ["gate", "up"] if "gate" in key else ["down"]
        for number, (part, layer) in itertools.product(range(11), enumerate(layers)):
            name = f"{key.rpartition('.')[0]}.{number}.{layer}_proj.weight"
            for suffix, x in (("", data), ("_scale", scale)):
                state[name + suffix] = x[number].chunk(len(layers))[part].clone()
    save_file({k: x.contiguous() for k, x in state.items()}, tmp_path / "model.safetensors")
    described = groups(FP8_BLOCK=["Linear"], FP8_DYNAMIC=["Linear"])
    described = {"quant_method": "fbgemm_fp8"} if "stacks" in kind else described
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": described}))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        load_safetensors(model := fresh(llama4(), "meta"), tmp_path)
    assert_same(wanted.state_dict(), values(model))
    assert any("as plain values" in str(x.message) for x in said) == (block == ROW)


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


def test_one_file_that_was_only_cast(tmp_path):
    model = nn.Sequential(nn.Linear(32, 16), nn.Conv2d(2, 2, 3))
    state = {k: torch.randn_like(x).to(torch.float8_e5m2) for k, x in model.state_dict().items()}
    save_file(state, file := tmp_path / "flux-fp8.safetensors")
    assert load_safetensors(model, file)["only"] == ["0.weight"]
    assert_same({key: x.float() for key, x in state.items()}, values(model))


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


def expert(dtype, scale_dtype):
    weight, scale = torch.ones(128, 128).to(dtype), torch.ones(1, 1).to(scale_dtype)
    return changed(**{EXPERT: weight, EXPERT + "_scale_inv": scale})


MIXED = {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}
MIXED["quantized_layers"] = {"model.layers.0.mlp.experts": {"quant_algo": "MXFP4"}}
FP4 = {"weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}}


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
        (
            BLOCKS,
            changed(**{EXPERT: torch.ones(128, 128).char(), EXPERT + "_scale_inv": None}),
            f"{EXPERT} is torch.int8, and has no scale",
        ),
        (BLOCKS, expert(torch.bfloat16, torch.float32), f"no place for {EXPERT}_scale_inv"),
        (BLOCKS, changed(**{EXPERT + "_scale": torch.ones(1, 1)}), f"no place for {EXPERT}_scale"),
        (BLOCKS, changed(**{EXPERT[:-6] + "bias": torch.ones(128)}), r"no place for \S+bias"),
        (BLOCKS, changed(**{EXPERT + "_zero_point": torch.ones(1)}), "zero_point is not all zeros"),
        (groups(small=FP4), changed(), "but MXFP4"),
        (groups(W4A16=["Linear"]), changed(), "preset W4A16"),
        (quark("per_group", "fp4"), changed(), "is fp4 per_group"),
        (quark("per_channel", axis=1), changed(), "not the column scales"),
        (FP8 | {"weight_block_size": "128"}, changed(), "'128', not two positive whole numbers"),
        (BLOCKS, expert(torch.int8, torch.float8_e8m0fnu), r"is packed FP4 \(MXFP4\)"),
        (BLOCKS, expert(torch.uint8, torch.float8_e4m3fn), r"is packed FP4 \(NVFP4\)"),
        (BLOCKS, expert(torch.float8_e4m3fn, torch.float8_e4m3fn), "are float8_e4m3fn, not E8M0"),
        (BLOCKS, expert(torch.float8_e4m3fn, torch.int32), "are int32, not E8M0"),
        (BLOCKS, changed(**{"model.layers.7.fc.qweight": torch.ones(1)}), "AWQ's or GPTQ's"),
        ({"quant_method": "auto-round", "bits": 4}, changed(), "AutoRound's 4-bit int"),
        (MIXED, changed(), "for model.layers.0.mlp.experts is MXFP4"),
        (BLOCKS, lambda x: (x / "model-1.safetensors").unlink(), "'model-1.safetensors', which is"),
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
        assert torch.equal(model.lm_head.weight, embedding)  # and not its rounded copy


def with_companions(folder):
    settings = transformers.GenerationConfig(eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    settings.save_pretrained(folder)
    files = {
        "tokenizer.json": b'{"a": 1}',
        "chat_template.jinja": b"{{ x }}",
        "spiece.model": b"\xff",
        "additional_chat_templates/tool_use.jinja": b"{{ y }}",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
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


def test_settings_follow_the_latest_checkpoint_but_for_those_that_the_user_set(tmp_path):
    model = tiny_llama()
    model.generation_config.top_k = 3
    for stop in (7, 8):
        export_safetensors(tiny_llama(), source := tmp_path / str(stop))
        settings = transformers.GenerationConfig(eos_token_id=stop, do_sample=True, top_k=9)
        settings.save_pretrained(source)
        load_safetensors(model, source)
        assert (model.generation_config.eos_token_id, model.generation_config.top_k) == (stop, 3)


def test_a_routers_bias_keeps_its_float32_in_a_bfloat16_model(tmp_path):
    plain = build("deepseek_v3")
    router = plain.model.layers[1].mlp.gate
    router.e_score_correction_bias.uniform_(8, 8.1)
    export_safetensors(plain, tmp_path, {"only": ["*.o_proj"]})
    with pytest.warns(Fp8Warning, match=r"gate\.weight' are rounded to this model's 16 bits"):
        load_safetensors(model := build("deepseek_v3").bfloat16(), tmp_path)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    assert torch.equal(bias, router.e_score_correction_bias)


def test_the_text_models_config_no_longer_claims_fp8(tmp_path):
    export_safetensors(vision_moe(), tmp_path, {"only": ["*.o_proj"]})
    (model := vision_moe()).config.text_config.quantization_config = BLOCKS
    load_safetensors(model, tmp_path)
    assert "quantization_config" not in model.config.to_json_string()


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


@pytest.mark.parametrize("place", ["meta", "cpu", "to_empty"])
def test_a_new_task_head_is_initialised_as_transformers_would(tmp_path, place):
    wanted = publish(source := tmp_path / "source", moe_config())
    config = moe_config(num_labels=40, initializer_range=3.0)
    with torch.device("cpu" if place == "cpu" else "meta"):
        model = transformers.AutoModelForTokenClassification.from_config(config)
    model = model.to_empty(device="cpu") if place == "to_empty" else model
    with pytest.warns(Fp8Warning, match=r"lacks 'score.weight', 'score.bias', which are newly"):
        load_safetensors(model, source)
    assert model.score.weight.std().item() == pytest.approx(3, rel=0.1)
    assert model.score.weight.requires_grad and not model.score.bias.any()
    assert torch.equal(model.model(TOKENS)[0], wanted.model(TOKENS)[0])


def on_two(source, wanted, rank, device):
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForTokenClassification(moe_config(160, num_labels=5))
    fully_shard(model)
    load_safetensors(model, source)
    whole = {key: x.full_tensor().cpu() for key, x in model.state_dict().items()}
    head = whole.pop("score.weight")
    assert not whole.pop("score.bias").any() and head.std().item() == pytest.approx(0.02, rel=0.2)
    assert_same(whole, {key: wanted[key] for key in whole})


@pytest.mark.slow
@pytest.mark.thorough
def test_a_new_head_and_plain_values_in_a_sharded_model(tmp_path):
    wanted = publish(source := tmp_path / "source", moe_config(160), in_blocks(64, 64), (64, 64))
    on_ranks(2, functools.partial(on_two, source, wanted.state_dict()))


def test_berts_pooler_belongs_to_a_new_head(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "vocab_size": 96}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    saved = fp8_compile.quantize_parameters(transformers.BertForMaskedLM(config), TENSORWISE)
    export_safetensors(saved, tmp_path)
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(config)
    with pytest.warns(Fp8Warning, match=r"lacks 'bert.pooler.dense.weight'"):
        load_safetensors(model, tmp_path)
    assert model.bert.pooler.dense.weight.std().item() == pytest.approx(0.02, rel=0.2)
    assert_same(values(saved.bert.encoder), values(model.bert.encoder))


@pytest.mark.parametrize(
    ("task", "tensors", "lacking"),
    [
        ("CausalLM", {"lm_head.weight": None}, "lm_head.weight"),
        ("TokenClassification", {"model.norm.weight": None}, "model.norm.weight"),
        ("TokenClassification", {"score.weight": torch.ones(2, 128)}, "score.bias"),
    ],
)
def test_nothing_else_is_made_up(tmp_path, task, tensors, lacking):
    publish(source := tmp_path / "source", moe_config())
    change(source, tensors)
    with pytest.raises(Fp8Error, match=f"it lacks {lacking}"):
        load_safetensors(getattr(transformers, f"Qwen3MoeFor{task}")(moe_config()), source)


def saved_in_two(model, folder, first):
    model.save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    return [{k: x.clone() for k, x in state.items() if (first in k) == i} for i in (True, False)]


@pytest.mark.parametrize("first", ["experts.0", "gate_proj"])
@pytest.mark.parametrize("stopped_after", [0, 1])
def test_a_load_that_stopped_half_way_leaves_nothing_in_the_next(tmp_path, first, stopped_after):
    old, new, model = (fresh(moe_config()) for _ in range(3))
    stale, parts = saved_in_two(old, tmp_path, first), saved_in_two(new, tmp_path, first)
    for each in (new, model):
        fp8_compile.quantize_parameters(each, {"recipe": "rowwise"})
    for part in (stale[stopped_after], *parts):
        model.load_state_dict(part, strict=False)
    assert_same(values(new), values(model))


@pytest.mark.parametrize("came_stacked", [False, True])
def test_some_experts_load_at_once_and_the_others_stay_and_are_missing(tmp_path, came_stacked):
    fresh(moe_config()).save_pretrained(tmp_path, save_original_format=not came_stacked)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    fp8_compile.quantize_parameters(model, {"recipe": "rowwise"})
    stack, up = model.model.layers[0].mlp.experts.gate_up_proj, torch.ones(128, 128)
    model.load_state_dict({EXPERT.replace(".2.", ".1."): up}, strict=False)
    stack.data.copy_(wanted := torch.full(stack.shape, 2.0))  # as training would change it
    result = model.load_state_dict({EXPERT: up}, strict=False)
    wanted[2, 128:] = up
    assert torch.equal(stack, wanted) and not result.unexpected_keys
    assert EXPERT.replace(".2.", ".3.") in result.missing_keys
