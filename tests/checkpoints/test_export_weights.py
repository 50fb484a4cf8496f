"""Exports from memory, of sharded models, and of models with adapters."""

import copy
import functools

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8_compile
from fp8_compile import Fp8Error, export_safetensors, export_weights, quantize_parameters
from tests.support.backends import TENSORWISE
from tests.support.llama import tiny_llama, tokens
from tests.support.published import fresh, moe_config
from tests.support.ranks import on_ranks

ROWWISE = {"recipe": "rowwise"}
WAYS = [({}, "compressed-tensors"), ({"recipe": "mxfp8"}, "compressed-tensors"), ({}, "fp8")]


def assert_same_bytes(found, wanted):
    found, wanted = dict(found), dict(wanted)
    assert {k: x.dtype for k, x in found.items()} == {k: x.dtype for k, x in wanted.items()}
    assert not [key for key, x in wanted.items() if not torch.equal(found[key].float(), x.float())]


def llama(**changes):
    return tiny_llama(hidden_size=128, intermediate_size=256, **changes)


@pytest.mark.parametrize(("options", "layout"), WAYS, ids=str)
def test_it_yields_what_an_export_writes(tmp_path, options, layout):
    model = fresh(moe_config(tie_word_embeddings=True))
    export_safetensors(model, tmp_path, options, layout=layout)
    given = list(export_weights(model, options, layout=layout))
    assert len(dict(given)) == len(given)
    assert_same_bytes(given, load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_plain_weights_get_the_bytes_that_they_would_be_stored_with(recipe):
    model, options = tiny_llama(hidden_size=128, intermediate_size=2304), {"recipe": recipe}
    given = dict(export_weights(model, options))
    assert_same_bytes(given, export_weights(quantize_parameters(model, options)))


def test_bad_arguments_raise_at_the_call():
    with pytest.raises(Fp8Error, match="Did you mean 'fp8'"):
        export_weights(llama(), layout="FP8")
    with pytest.raises(Fp8Error, match=r"export_weights\(\) takes the model"):
        export_weights(llama().state_dict())


class PeakMemory(TorchDispatchMode):
    """The most bytes that operators' results held at once, besides those of `model`."""

    def __init__(self, model):
        super().__init__()
        self.peak, self.live = 0, {}
        self.own = {StorageWeakRef(x.untyped_storage()) for x in model.parameters()}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta:
                self.live[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        self.live = {k: n for k, n in self.live.items() if not (k.expired() or k in self.own)}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8"])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_it_takes_less_memory_than_one_layer(is_mixture, layout):
    dense = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3}
    model = fresh(moe_config(num_hidden_layers=3)) if is_mixture else tiny_llama(**dense)
    layer = sum(x.nbytes for x in model.bfloat16().model.layers[0].parameters())
    with PeakMemory(model) as memory:
        total = sum(x.nbytes for _, x in export_weights(model, layout=layout))
    assert 0 < memory.peak < layer < total


def with_adapters(model, config):
    model = peft.get_peft_model(model, config)
    for each in model.parameters():
        if each.requires_grad:
            each.data += torch.randn_like(each) * 0.02
    return model


def lora(**changes):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | changes)


ADAPTERS = {
    "lora": lora(),
    "dora": lora(use_dora=True),
    "saved modules": lora(modules_to_save=["lm_head", "norm"]),
    "embedding": lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lora(trainable_token_indices=[1, 5]),
    "ia3": peft.IA3Config(
        target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
}


def merged_in_float32(model, dtype):
    """PEFT's own merge of a float32 copy, exported. Plain tensors are rounded to `dtype`."""
    plain = copy.deepcopy(model).float().merge_and_unload()
    return [
        (key, x if x.itemsize == 1 or "scale" in key else x.to(dtype))
        for key, x in export_weights(plain, ROWWISE)
    ]


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_merged_in_float32_and_rounded_once(kind):
    model = with_adapters(llama().bfloat16(), copy.deepcopy(ADAPTERS[kind])).eval()
    before, logits = copy.deepcopy(model.state_dict()), model(tokens(1)).logits
    assert_same_bytes(export_weights(model, ROWWISE), merged_in_float32(model, torch.bfloat16))
    assert_same_bytes(model.state_dict(), before)
    assert torch.equal(model(tokens(1)).logits, logits)


def test_adapters_on_an_fp8_base_are_added_to_its_exact_values():
    base, twin = quantize_parameters(llama(), ROWWISE), llama()
    twin.load_state_dict(fp8_compile.dequantize_state_dict(base.state_dict()))
    model, twin = with_adapters(base, lora()), peft.get_peft_model(twin, lora())
    twin.load_state_dict({k: x for k, x in model.state_dict().items() if "lora" in k}, strict=False)
    assert_same_bytes(export_weights(model), merged_in_float32(twin, torch.float32))


@pytest.mark.filterwarnings("ignore:(vLLM gives|transformers drops|2 layers are written)")
@pytest.mark.parametrize("recipe", ["nvfp4", "rowwise", "tensorwise", "mxfp8"])
def test_a_small_adapter_on_a_stored_base_is_not_rounded_away(tmp_path, recipe):
    base = quantize_parameters(fresh(moe_config()), {"recipe": recipe})
    stacks = ["mlp.experts.gate_up_proj"] * (recipe != "mxfp8")  # MX experts leave as plain ones
    with torch.no_grad():
        twin = fresh(base.config)
        twin.load_state_dict(before := fp8_compile.dequantize_state_dict(base.state_dict()))
        config = lora(target_modules=["q_proj", "o_proj"], target_parameters=stacks)
        model, twin = peft.get_peft_model(base, config), peft.get_peft_model(twin, config)
        for key, each in model.named_parameters():
            if "lora_B" in key:
                each.normal_(std=2e-3)  # a change of 1 to 2%
        adapters = {key: x for key, x in model.state_dict().items() if "lora" in key}
        twin.load_state_dict(adapters, strict=False)
    export_safetensors(model, tmp_path)
    assert_same_bytes(export_weights(model), load_file(tmp_path / "model.safetensors"))
    fp8_compile.load_safetensors(served := fresh(base.config), tmp_path)
    after = fp8_compile.dequantize_state_dict(served.state_dict())
    changes = {key: x - before[key] for key, x in twin.merge_and_unload().state_dict().items()}
    kept = [
        float(((after[key] - before[key]) * x).sum() / x.square().sum())
        for key, x in changes.items()
        if x.any()
    ]
    assert len(kept) == 2 + len(stacks) and all(0.85 < each < 1.1 for each in kept), kept


def test_adapters_on_experts():
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = with_adapters(fresh(moe_config()), lora(target_modules=[], target_parameters=stacks))
    assert_same_bytes(export_weights(model, ROWWISE), merged_in_float32(model, torch.float32))


def test_adapters_that_are_switched_off_or_merged_already_are_not_added():
    plain = dict(export_weights(llama(), ROWWISE))
    model = with_adapters(llama(), lora())
    adapted = dict(export_weights(model, ROWWISE))
    with model.disable_adapter():
        assert_same_bytes(export_weights(model, ROWWISE), plain)
    model.merge_adapter()
    assert_same_bytes(export_weights(model, ROWWISE), adapted)
    with model.disable_adapter():
        before_running = {key: x.clone() for key, x in export_weights(model, ROWWISE)}
        model(tokens(1))  # PEFT unmerges only now
        assert_same_bytes(before_running, export_weights(model, ROWWISE))


@pytest.mark.parametrize("is_injected", [False, True])
@torch.no_grad()
def test_an_adapter_on_a_tied_head_unties_it(tmp_path, is_injected):
    model, config = llama(tie_word_embeddings=True), lora(target_modules=["lm_head", "q_proj"])
    config.init_lora_weights = False
    model = (model.add_adapter(config) or model) if is_injected else with_adapters(model, config)
    export_safetensors(model.eval(), tmp_path, ROWWISE)
    assert model.config.tie_word_embeddings
    found, wanted = hf.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens(1)), model(tokens(1))
    assert (found.logits - wanted.logits).norm() < 0.08 * wanted.logits.norm()


@torch.no_grad()
def test_embeddings_that_were_tied_to_an_adapted_head_are_all_written(tmp_path):
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "vocab_size": 256}
    base = hf.BartForConditionalGeneration(
        hf.BartConfig(encoder_layers=1, decoder_layers=1, **sizes)
    )
    model, x = with_adapters(base, lora(target_modules=["lm_head"])).eval(), tokens(1)
    export_safetensors(model, tmp_path, ROWWISE)
    found, wanted = (m(x).logits for m in (type(base).from_pretrained(tmp_path), model))
    assert (found - wanted).norm() < 0.08 * wanted.norm()


def test_a_head_that_was_tied_by_hand_is_written(tmp_path):
    model = llama(tie_word_embeddings=False)
    model.lm_head.weight, config = model.model.embed_tokens.weight, model.config.to_dict()
    export_safetensors(model, tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, checkpoint_wrapper])
def test_wrappers_around_a_model_with_adapters_leave_no_trace(tmp_path, wrap):
    model = with_adapters(llama(), lora())
    export_safetensors(torch.compile(wrap(model)), tmp_path)
    assert hf.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    fp8_compile.load_safetensors(wrap(loaded := llama()), tmp_path)
    assert_same_bytes(export_weights(loaded), export_weights(model))


def test_adapters_that_are_no_change_of_weights_are_refused(tmp_path):
    with_adapters(llama(), lora()).save_pretrained(tmp_path)
    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
        peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=128, adapters={"0": str(tmp_path)}),
    ):
        with pytest.raises(Fp8Error, match="cannot be merged into weights"):
            export_weights(peft.get_peft_model(llama(use_cache=False), config))


def test_what_another_library_has_quantised_is_refused(tmp_path):
    export_safetensors(llama(), tmp_path, ROWWISE)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    model(tokens(1))  # it now has plain weights, beside their old scales
    with pytest.raises(Fp8Error, match="transformers has loaded this model quantised"):
        export_weights(peft.get_peft_model(model, lora()))
    cast, scaled = (torch.nn.Sequential(torch.nn.Linear(32, 32)) for _ in range(2))
    scaled[0].register_buffer("weight_scale", torch.ones(1))
    for each in (cast.to(torch.float8_e4m3fn), scaled):
        with pytest.raises(Fp8Error, match="Another library has quantised 0"):
            export_weights(each)


def on_three(folder, rank, device):
    def mixture():
        return fresh(moe_config(256, tie_word_embeddings=True))

    builds = [
        mixture,
        lambda: quantize_parameters(llama(), TENSORWISE),
        lambda: with_adapters(quantize_parameters(llama(), ROWWISE), lora()),
    ]
    for build, (options, layout) in [(builds[0], WAYS[2]), *((x, WAYS[0]) for x in builds)]:
        torch.manual_seed(0)
        model = build().to(device)
        wanted = {k: x.clone() for k, x in export_weights(model, options or None, layout=layout)}
        for module in (*(x for x in model.modules() if "DecoderLayer" in type(x).__name__), model):
            fully_shard(module)
        assert_same_bytes(export_weights(model, options or None, layout=layout), wanted)
    export_safetensors(model, folder)
    assert_same_bytes(load_file(folder / "model.safetensors", str(device)), wanted)


@pytest.mark.slow
def test_each_rank_of_a_sharded_model_gets_the_whole_tensors(tmp_path):
    on_ranks(3, functools.partial(on_three, tmp_path))
