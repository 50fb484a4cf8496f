"""convert_head="gradients": exact logits, and both of the head's gradient GEMMs in FP8."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Gemma2Config, Gemma2ForCausalLM

import fp8_compile
from fp8_compile import Config, Fp8Error
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick, real
from tests.support.llama import tiny_llama, tokens
from tests.support.turns import thorough

GRADIENTS = {"convert_head": "gradients"}
VOCABULARY = 301
slow = pytest.mark.slow


class Head(nn.Module):
    def __init__(self, loss, bias=False, vocabulary=VOCABULARY):
        super().__init__()
        self.lm_head, self.loss = nn.Linear(48, vocabulary, bias=bias), loss

    def forward(self, x, labels):
        logits = self.lm_head(x)
        return self.loss(logits, labels), logits


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


LOSSES = {
    "plain": plain,
    "smoothed": lambda x, y: plain(x, y, label_smoothing=0.1),
    "capped": lambda x, y: plain(torch.tanh(x / 3) * 3, y),
    "summed, with a temperature": lambda x, y: plain(x * 8, y, reduction="sum"),
    "weighted tokens": lambda x, y: (plain(x, y, reduction="none") * y.flatten()).mean(),
    "weighted classes": lambda x, y: plain(x, y, weight=torch.linspace(1, 9, x.shape[-1])),
    "shifted": lambda x, y: plain(x[:, :-1], y[:, 1:]),
    "padded vocabulary": lambda x, y: plain(x[..., :290], y),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
}


def batch(length=16):
    labels = torch.randint(20, (2, length)) * 14  # many repeat
    labels[0, :3] = -100
    return torch.randn(2, length, 48), labels


def results(model, call, x, labels, total=lambda loss, logits: loss):
    x = x.detach().requires_grad_()
    loss, logits = call(x, labels)
    return [logits, *torch.autograd.grad(total(loss, logits), [x, *model.parameters()])]


def sqnrs(model, compiled, *arguments):
    """Of each gradient. The logits must be exact."""
    ours, exact = (results(model, call, *arguments) for call in (compiled, model))
    oracle.assert_matches(ours[0], exact[0])
    return list(map(oracle.sqnr, exact[1:], ours[1:]))


def converted():
    return {gemm.gemm for gemm in fp8_compile.report().gemms if gemm.converted}


# Ordinary casts give about 24 dB, since the target's entry is rounded with the rest.
@pytest.mark.parametrize("name", LOSSES)
def test_each_cross_entropy_has_its_targets_added_exactly(name):
    model = Head(LOSSES[name], bias=name == "smoothed")
    assert min(sqnrs(model, quick(model, **GRADIENTS), *batch())) > 30
    assert converted() == {"grad_input", "grad_weight"}
    assert "keeps its logits exact" in fp8_compile.report().gemms[0].reason


@pytest.mark.parametrize("recipe", ["delayed", "speculative", "rowwise", "blockwise", "mxfp8"])
def test_every_recipe(recipe):
    model = Head(plain)
    compiled = quick(model, recipe=recipe, **GRADIENTS)
    assert all(min(sqnrs(model, compiled, *batch())) > 30 for _ in range(2))
    assert {gemm.recipe for gemm in fp8_compile.report().gemms if gemm.converted} == {recipe}


def test_the_gradients_are_those_of_the_definition():
    model, (x, labels) = Head(plain), batch()
    _, dx, dw = results(model, quick(model, **GRADIENTS), x, labels)
    weight, x, kept = model.lm_head.weight, x.flatten(0, 1), labels.flatten() >= 0
    targets = F.one_hot(labels.flatten().clamp(0), VOCABULARY)
    gradient = ((x @ weight.T).softmax(1) - targets) * kept[:, None] / kept.sum()
    wide, narrow = (oracle.DTYPES[name, "ocp"] for name in ("e5m2", "e4m3"))
    rest = oracle.rounded(gradient * (1 - targets), wide, (None, None), True, 2 / int(kept.sum()))
    x8, weight8 = (oracle.rounded(each, narrow, (None, None), False) for each in (x, weight))
    exact = gradient * targets
    oracle.assert_matches(dx.flatten(0, 1), rest @ weight8 + exact @ weight)
    oracle.assert_matches(dw, rest.T @ x8 + exact.T @ x)


@pytest.mark.parametrize(
    ("name", "recipe", "target"),
    [
        pytest.param("plain", "tensorwise", "h100", marks=pytest.mark.core),
        thorough("capped", "rowwise", "l40s", marks=slow),
        thorough("smoothed", "speculative", "mi300x", marks=slow),
        pytest.param("padded vocabulary", "blockwise", "h100", marks=slow),
    ],
)
def test_one_kernel_reads_the_logits_and_clips_no_other_loss(name, recipe, target):
    model, arguments = Head(LOSSES[name]), batch()
    compiled = Interpreted(model, target, recipe=recipe, **GRADIENTS)
    assert min(sqnrs(model, compiled, *arguments)) > 30
    assert compiled.codes[1].count(" = Pick(") and "exp(" in compiled.codes[1]
    assert min(sqnrs(model, compiled, *arguments, lambda loss, _: loss * 2.0**16)) > 30
    assert min(sqnrs(model, compiled, *arguments, lambda loss, x: loss + x.square().sum())) > 22
    overflowed = results(model, compiled, *arguments, lambda loss, _: loss * torch.inf)
    assert not any(each.isfinite().all() for each in overflowed[1:])


@slow
def test_capped_bfloat16_logits_that_the_model_returns_too_are_read_by_the_cast():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    with torch.device("meta"):
        model = Gemma2ForCausalLM(Gemma2Config(vocab_size=4096, use_cache=False, **sizes))
        inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(2, 64, dtype=torch.long))
    options = TENSORWISE | GRADIENTS | {"only": "lm_head"}
    found = fp8_compile.explain(model.bfloat16(), kwargs=inputs, options=options)
    assert " = Pick(" in found.backward_code


def test_any_other_loss_takes_the_ordinary_casts():
    model, (x, labels) = Head(lambda logits, _: logits.square().sum() / 2), batch()
    logits, *gradients = results(model, quick(model, **GRADIENTS), x, labels)
    wanted = oracle.linear(x, model.lm_head.weight, logits)[1:]
    for result, each in zip(gradients, wanted, strict=True):
        oracle.assert_matches(result, each)


def smoothed_by_hand(logits, labels):
    wanted = torch.full_like(logits, 0.1 / VOCABULARY).scatter(2, labels.clamp(0)[..., None], 0.9)
    return -(wanted * logits.log_softmax(-1)).sum(-1).mean()


def test_targets_that_the_forward_pass_scatters_take_the_ordinary_casts():
    model, (x, labels) = Head(smoothed_by_hand), batch()
    logits, *gradients = results(model, quick(model, **GRADIENTS), x, labels)
    leaf = logits.detach().requires_grad_()
    [gradient] = torch.autograd.grad(smoothed_by_hand(leaf, labels), leaf)
    wanted = oracle.linear(x, model.lm_head.weight, gradient)[1:]
    for result, each in zip(gradients, wanted, strict=True):
        oracle.assert_matches(result, each)


def test_rare_classes_keep_their_gradient_beside_a_confident_token():
    model, (x, labels) = Head(plain, vocabulary=150_001), batch(8)
    x[1, 0] = model.lm_head.weight[777] * 300
    x[0] /= 10
    ours, exact = (results(model, m, x, labels)[2] for m in (quick(model, **GRADIENTS), model))
    assert oracle.sqnr(exact[1000:], ours[1000:]) > 20


@slow
def test_one_graph_serves_every_length_under_checkpointing():
    model = Head(LOSSES["shifted"])
    compiled = Interpreted(
        lambda *given: checkpoint(model, *given, use_reentrant=False), dynamic=True, **GRADIENTS
    )
    assert all(min(sqnrs(model, compiled, *batch(length))) > 30 for length in (9, 37))
    assert len(compiled.codes) == 2


@slow
def test_a_stock_model_with_tied_embeddings():
    model, ids = tiny_llama(tie_word_embeddings=True), tokens(2)
    twin, compiled = copy.deepcopy(model), quick(model, only="lm_head", **GRADIENTS)
    losses = [each(input_ids=ids, labels=ids, use_cache=False).loss for each in (compiled, twin)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    pairs = zip(twin.parameters(), model.parameters(), strict=True)
    assert 35 < min(oracle.sqnr(exact.grad, ours.grad) for exact, ours in pairs) < 80


@pytest.mark.parametrize(
    ("way", "recipe"),
    [
        pytest.param(Interpreted, "tensorwise", marks=pytest.mark.core),
        pytest.param(real, "delayed", marks=slow),
    ],
)
def test_inside_the_chunks_that_inductor_makes(way, recipe):
    model, x, labels = Head(None, vocabulary=1001), torch.randn(101, 48), torch.arange(101)
    chunker = {
        "enable": True,
        "num_chunk": 3,
        "output_size_threshold": 0,
        "amplify_ratio_threshold": 1,
    }
    options = {f"auto_chunker.{name}": each for name, each in chunker.items()} | GRADIENTS

    def loss(x):
        return F.cross_entropy(model.lm_head(x * 2), labels)

    inputs, compiled = (
        [x.requires_grad_(), model.lm_head.weight],
        way(loss, recipe=recipe, **options),
    )
    exact, ours = (torch.autograd.grad(call(x) * 1024, inputs) for call in (loss, compiled))
    assert min(map(oracle.sqnr, exact, ours)) > 30
    assert converted() == {"grad_input", "grad_weight"} and len(fp8_compile.report().gemms) == 3
    if way is Interpreted:
        rows = sorted(len(call["a"]) for call in compiled.gemms)
        assert rows == [33, 34, 34, 1001, 1001, 1001]


def test_routers_stored_weights_and_advice_leave_it_alone():
    model, (x, _) = nn.Sequential(Head(plain)), batch()
    fp8_compile.quantize_parameters(model.append(nn.Linear(32, 32)), GRADIENTS)
    assert type(model[0].lm_head.weight) is nn.Parameter
    router = nn.Linear(48, 16)
    quick(lambda x: router(x).topk(2).values, **GRADIENTS)(x.requires_grad_()).sum().backward()
    assert not converted()
    ids = tokens(2)
    advice = fp8_compile.advise(
        tiny_llama(), kwargs={"input_ids": ids, "labels": ids}, options=GRADIENTS
    )
    assert advice.options["convert_head"] == "gradients"


def test_the_option():
    assert Config.from_json(Config(**GRADIENTS).to_json()).convert_head == "gradients"
    with pytest.raises(Fp8Error, match="True, False or 'gradients', not 'gradient'"):
        Config(convert_head="gradient")
