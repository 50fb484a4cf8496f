"""Which layers are converted: heads, routers, patterns, and real architectures."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_compile
from fp8_compile.ir.plan import ROUTER
from tests.support import oracle
from tests.support.backends import quick, real


def left_alone():
    gemms = fp8_compile.report().gemms
    return {gemm.fqn: gemm.reason for gemm in gemms if gemm.parameter and not gemm.converted}


class Language(nn.Module):
    def __init__(self, tied=False, breaks=False):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(100, 32), nn.Embedding(32, 32)
        self.wide, self.narrow, self.last = (
            nn.Linear(32, 100),
            nn.Linear(100, 32),
            nn.Linear(32, 100),
        )
        self.breaks = breaks
        if tied:
            self.last.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        x = x + self.narrow(self.wide(x).relu())
        if self.breaks:
            torch._dynamo.graph_break()
        logits = 30 * torch.tanh(self.last(x) / 30)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@pytest.mark.core
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_recognised_without_its_name(tied, breaks):
    model, tokens = Language(tied, breaks), torch.randint(100, (2, 8))
    quick(model)(tokens).backward()
    assert left_alone() == {"last": "vocabulary head; set convert_head=True to convert it"}
    assert sum(gemm.converted for gemm in fp8_compile.report().gemms) == 6
    quick(model, convert_head=True)(tokens).backward()
    assert left_alone() == {}


def test_the_head_is_recognised_by_its_name():
    model = nn.Sequential()
    model.body, model.lm_head = nn.Linear(32, 32), nn.Linear(32, 100)
    quick(model)(torch.randn(4, 32))
    assert list(left_alone()) == ["lm_head"]


@pytest.mark.parametrize("name", ["head", "output", "classifier"])
def test_the_last_layer_of_an_mlp_is_no_head(name):
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.ReLU())
    model.add_module(name, nn.Linear(32, 1000))
    quick(lambda tokens: F.cross_entropy(model(tokens), tokens))(torch.arange(8)).backward()
    assert left_alone() == {} and len(fp8_compile.report().gemms) == 6


def test_a_router_stays_in_high_precision():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = nn.Linear(32, 8), nn.Linear(32, 32)

        def forward(self, x):
            return self.gate(x).softmax(-1).topk(2).values.sum(-1, keepdim=True) * self.expert(x)

    quick(Routed())(torch.randn(4, 32))
    assert left_alone() == {"gate": ROUTER}


def nested():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)) for _ in range(2)))


@pytest.mark.filterwarnings("error::fp8_compile.Fp8Warning")
@pytest.mark.parametrize(
    ("options", "skipped"),
    [
        ({"skip": "0.1"}, ["0.1"]),
        ({"skip": ["1"]}, ["1.0", "1.1"]),
        ({"skip": ["*.0", "1.1.weight"]}, ["0.0", "1.0", "1.1"]),
        ({"only": ["1.*"]}, ["0.0", "0.1"]),
        ({"only": ["1.*"], "skip": ["1.1"]}, ["0.0", "0.1", "1.1"]),
    ],
)
def test_skip_and_only(options, skipped):
    quick(nested(), **options)(torch.randn(4, 16))
    assert list(left_alone()) == skipped


@pytest.mark.parametrize("option", ["skip", "layer_recipes"])
def test_a_pattern_that_matches_nothing_warns(option):
    value = {"0.2": "rowwise"} if option == "layer_recipes" else ["0.2"]
    with pytest.warns(fp8_compile.Fp8Warning, match=rf"{option} pattern '0.2' .* such as '0\.\d'"):
        quick(nested(), **{option: value})(torch.randn(4, 16))


def test_the_first_matching_layer_recipe_wins():
    quick(nested(), recipe="mxfp8", layer_recipes={"0.1": "rowwise", "0": "delayed"})(
        torch.randn(4, 16)
    )
    recipes = [gemm.recipe for gemm in fp8_compile.report().gemms if gemm.gemm == "output"]
    assert recipes == ["delayed", "rowwise", "mxfp8", "mxfp8"]


@pytest.mark.core
def test_weights_that_are_sliced_or_parametrised():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        nn.TransformerEncoderLayer(32, 2, 64, dropout=0),
    )
    x = torch.randn(5, 2, 32)
    assert 15 < oracle.sqnr(model(x), quick(model)(x)) < 40
    converted = {gemm.fqn for gemm in fp8_compile.report().gemms if gemm.converted}
    assert converted == {"0", "1.self_attn", "1.self_attn.out_proj", "1.linear1", "1.linear2"}


def hugging_face(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    tokens = torch.randint(100, (2, 11))
    if name == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **sizes)
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([1, 3])}
        return transformers.ViTForImageClassification(config), inputs
    if name == "bert":
        config = transformers.BertConfig(vocab_size=100, **sizes)
        return transformers.BertForMaskedLM(config), {"input_ids": tokens, "labels": tokens}
    config = transformers.LlamaConfig(vocab_size=100, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize(
    ("name", "compile", "layers", "heads"),
    [
        ("llama", real, 7, ["lm_head"]),
        ("bert", quick, 7, ["cls.predictions.decoder"]),
        ("vit", quick, 7, ["vit.embeddings.patch_embeddings.projection"]),
    ],
)
def test_hugging_face_models_train(name, compile, layers, heads):
    model, inputs = hugging_face(name)
    model.eval()  # no dropout, so that losses can be compared
    compiled, optimizer = compile(model), torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(10):
        loss = compiled(**inputs).loss
        assert loss.item() == pytest.approx(model(**inputs).loss.item(), abs=0.02)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    assert sum(gemm.converted for gemm in fp8_compile.report().gemms) == 3 * layers
    assert list(left_alone()) == heads


def outputs():
    return [(g.fqn, g.converted) for g in fp8_compile.report().gemms if g.gemm == "output"]


def test_learned_queries_pass_through_layers_and_come_out_as_activations():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.latents = nn.Parameter(torch.randn(8, 32))
            self.q, self.k = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.q(self.latents) @ self.k(x).T

    quick(Pooling())(torch.randn(4, 32))
    assert outputs() == [("q", True), ("k", True), ("", False)] and not left_alone()


@pytest.mark.parametrize("skipped", ["0", "1"])
def test_a_tied_weight_follows_the_module_that_uses_it(skipped):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32)) for _ in range(2)))
    model[1][0].weight = model[0][0].weight
    quick(model, skip=skipped)(torch.randn(4, 32))
    assert outputs() == [("0.0", skipped == "1"), ("1.0", skipped == "0")]


@pytest.mark.filterwarnings("ignore:Nothing in this model")
@pytest.mark.parametrize(("option", "converted"), [("only", True), ("skip", False)])
def test_a_weight_made_of_several_parameters(option, converted):
    class Merged(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.delta = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return F.linear(x, self.base.weight + self.delta.weight)

    quick(Merged(), recipe="delayed", **{option: "delta"})(torch.randn(4, 32))
    assert [is_converted for _, is_converted in outputs()] == [converted]


def test_a_table_of_labels_makes_no_head():
    quick(nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10)))(torch.arange(8))
    assert outputs() == [("1", True)]


@pytest.mark.core
@torch.no_grad()
def test_a_fused_encoder_layer_is_reported_with_its_remedy():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    quick(nn.Sequential(layer, nn.Linear(32, 8)).eval())(torch.randn(2, 5, 32))
    converted = sum(is_converted for _, is_converted in outputs())
    assert converted == 5 or "set_fastpath_enabled(False)" in left_alone()["0.self_attn"]


def test_layers_that_dynamo_leaves_to_eager_mode_are_named():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].forward = torch.compiler.disable(model[1].forward)
    compiled = quick(nn.Sequential(model, nn.ReLU()))
    model[0].forward = lambda x, layer=model[0]: x @ layer.weight.T
    with pytest.warns(fp8_compile.Fp8Warning, match="such as '0.1.weight', have not reached"):
        for _ in range(2):
            compiled(torch.randn(4, 16))
    assert fp8_compile.report().uncompiled == ["0.1.weight"]
    assert "1 more weights have not run, or ran outside compiled code" in str(fp8_compile.report())
