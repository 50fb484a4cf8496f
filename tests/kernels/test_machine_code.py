"""Our kernels as NVIDIA's assembler leaves them, run on the CPU: docs/internals/machine-code.md."""

import functools
import itertools

import pytest
import torch
import transformers
from torch import nn
from torch._inductor.compile_fx import compile_fx

import fp8_compile
from benchmarks.finetune import MODEL
from benchmarks.models import FeedForward
from fp8_compile.cli.hugging_face import sample_text
from fp8_compile.deployment import gemms as deploy
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.numerics import auto
from fp8_compile.runtime.layers import layer_of
from tests.passes.test_experts import Experts, check
from tests.support import backends, oracle, producers, sass
from tests.support.backends import Interpreted, step

BF16 = torch.bfloat16
core, slow, thorough = pytest.mark.core, pytest.mark.slow, pytest.mark.thorough
DEFAULT, OF_EXPERTS = "speculative", "speculative_e4m3"  # what `auto` picks for plain weights
# Tokens, inputs and outputs. Whole tiles need no mask, and are what real models have.
# Odd rows are not aligned, so they are read an element at a time.
SIZES = {"whole": (256, 384, 128), "ragged": (150, 264, 136), "odd": (150, 267, 141)}


def cases(on_each_torch=(), always=(), in_turns=()):
    """Each case is the arguments of a test, with spaces between."""
    kinds = (on_each_torch, core), (always, ()), (in_turns, thorough)
    return [pytest.param(*case.split(), marks=marks) for some, marks in kinds for case in some]


def each(*choices):
    """Every case that takes one of the words in each string."""
    return [" ".join(words) for words in itertools.product(*map(str.split, choices))]


def checked(model, target, recipe=DEFAULT, kernels=None, **options):
    compiled = Interpreted(model, target, recipe=backends.recipe(recipe), **options)
    compiled.kernel = sass.CheckedKernels(compiled.chip, **(kernels or {}))
    return compiled


def assert_copies_are_the_oracles(compiled, earlier=None, has_views=False):
    """`earlier` has the copies whose amaxes delayed scaling is to use. Returns these copies."""
    copies = compiled.kernel.take_copies()
    assert {copy.layout.transposed for copy in copies} == {False, not has_views}
    for copy, past in zip(copies, earlier or [None] * len(copies), strict=True):
        copy.assert_is_the_oracles(past and past.amaxes())
    return copies


def operands(tokens, layer, dtype=BF16):
    """Rows and columns of very different sizes, so that a scale applied to the wrong one shows."""
    x = torch.randn(tokens, layer.in_features) * torch.logspace(-1, 1, tokens)[:, None]
    grad = torch.randn(tokens, layer.out_features) * torch.logspace(-5, 0, layer.out_features)
    return x.to(dtype), grad.to(dtype)


def assert_step_is_the_oracles(layer, compiled, recipe, x, grad, amaxes=(None,) * 3):
    expected = oracle.linear(x, layer.weight, grad, recipe, amaxes=amaxes)
    for result, wanted in zip(step(layer, compiled, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)


def misses():
    return [share for gemm in fp8_compile.report().gemms for share in gemm.misses.values()]


def test_the_recipes_that_always_run_here_are_the_defaults():
    assert fp8_compile.Config().recipe == "auto"
    assert (auto.LINEAR.recipe.name, auto.EXPERTS.recipe.name) == (DEFAULT, OF_EXPERTS)


@pytest.mark.parametrize(
    ("recipe", "sizes", "target"),
    cases(
        on_each_torch=each(DEFAULT, "whole", "h100 l40s"),
        always=[
            f"{DEFAULT} ragged h100",
            *each(DEFAULT, "whole", "b200 rtx5090"),
            "rowwise whole h100",  # as stored weights get
        ],
        in_turns=[
            "tensorwise ragged l40s",
            "tensorwise whole h100",
            "rowwise whole l40s",
            "rowwise odd h100",
            "rowwise_with_gw_hp whole h100",
            "rowwise_with_gw_hp ragged l40s",
            "blockwise whole h100",
            "blockwise ragged l40s",
            "mxfp8 ragged h100",
            "mxfp8 whole b200",
            "tensorwise ragged b200",
            "mxfp8_floor whole l40s",
        ],
    ),
)
def test_a_linear_layer(recipe, sizes, target):
    tokens, *features = SIZES[sizes]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled = checked(layer, target, recipe)
    assert_step_is_the_oracles(layer, compiled, recipe, *operands(tokens, layer))
    has_views = (recipe, sizes, target) == (DEFAULT, "whole", "b200")
    copies = assert_copies_are_the_oracles(compiled, has_views=has_views)
    assert all(copy.is_exact for copy in copies)


@pytest.mark.parametrize(
    ("recipe", "sizes", "target"),
    cases(always=["rowwise whole h100"], in_turns=["rowwise ragged l40s", "mxfp8 whole b200"]),
)
def test_a_stored_weight_that_is_cast_again(recipe, sizes, target):
    tokens, *features = SIZES[sizes]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled = checked(fp8_compile.quantize_parameters(layer, {"recipe": recipe}), target, recipe)
    x, grad = operands(tokens, layer)
    expected = oracle.linear(x, layer.weight.dequantize(), grad, recipe)
    for result, wanted in zip(step(layer, compiled, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)
    assert_copies_are_the_oracles(compiled)


@pytest.mark.parametrize(
    ("sizes", "target"), cases(always=["whole h100"], in_turns=["ragged l40s"])
)
def test_speculative_scales_after_a_wrong_guess_and_a_right_one(sizes, target):
    tokens, *features = SIZES[sizes]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled, (x, grad) = checked(layer, target, "speculative"), operands(tokens, layer)
    for share in (1, 1 / 2):
        assert_step_is_the_oracles(layer, compiled, "speculative", x, grad)
        assert_copies_are_the_oracles(compiled)
        assert set(misses()) == {share}
        x, grad = x.flip(0), -grad


@pytest.mark.parametrize(
    ("sizes", "target"), cases(always=["whole h100"], in_turns=["ragged l40s"])
)
def test_delayed_scales_with_no_history_within_its_bounds_and_outside_them(sizes, target):
    tokens, *features = SIZES[sizes]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled, (x, grad) = checked(layer, target, "delayed"), operands(tokens, layer)
    assert_step_is_the_oracles(layer, compiled, "delayed", x, grad)
    first = assert_copies_are_the_oracles(compiled)
    amaxes = [one.abs().max().item() for one in (x, layer.weight, grad)]

    assert_step_is_the_oracles(layer, compiled, "delayed", x * 2, grad / 3, amaxes)  # x is clipped
    assert_copies_are_the_oracles(compiled, earlier=first)
    history = fp8_compile.state_dict(layer)["weight"]
    assert [row[row > 0].tolist()[1:] for row in history] == [[amax] for amax in amaxes]

    assert_step_is_the_oracles(layer, compiled, "delayed", x * 5, grad * 3)
    assert_copies_are_the_oracles(compiled)
    assert_step_is_the_oracles(layer, compiled, "delayed", x / 2**10, grad / 2**24)
    assert_copies_are_the_oracles(compiled)
    assert all(f"def fp8_{x}(" in "".join(compiled.kernel.sources) for x in ("advance", "record"))


@pytest.mark.parametrize(
    ("recipe", "target"), cases(always=[f"{DEFAULT} h100"], in_turns=["blockwise l40s"])
)
def test_a_symbolic_token_count(recipe, target):
    layer = nn.Linear(256, 128, bias=False, dtype=BF16)
    compiled = checked(layer, target, recipe)
    for tokens in (150, 256, 19):
        x, grad = operands(tokens, layer)
        expected = oracle.linear(x, layer.weight, grad, recipe)
        torch._dynamo.mark_dynamic(x.requires_grad_(), 0)
        output = compiled(x)
        results = output, *torch.autograd.grad(output, [x, layer.weight], grad)
        for result, wanted in zip(results, expected, strict=True):
            oracle.assert_matches(result, wanted)
        assert_copies_are_the_oracles(compiled)
    assert len(compiled.codes) == 2


@pytest.mark.parametrize(("dtype", "target"), cases(in_turns=["float16 l40s", "float32 h100"]))
def test_other_dtypes(dtype, target):
    dtype = getattr(torch, dtype)
    layer = nn.Linear(128, 256, bias=False, dtype=dtype)
    compiled = checked(layer, target, "tensorwise")
    assert_step_is_the_oracles(layer, compiled, "tensorwise", *operands(128, layer, dtype))
    assert_copies_are_the_oracles(compiled)


@pytest.mark.parametrize(
    ("recipe", "target"),
    cases(always=[f"{DEFAULT} h100"], in_turns=each("rowwise blockwise", "h100")),
)
def test_what_is_not_finite_stays_so(recipe, target):
    _, *features = SIZES["whole"]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled, (x, grad) = checked(layer, target, recipe), operands(SIZES["whole"][0], layer)
    x[3, 5], grad[7, 9] = torch.nan, -torch.inf
    output, grad_input, grad_weight = step(layer, compiled, x, grad)
    assert not any(one.isfinite().any() for one in (output[3], grad_input[7], grad_weight[9]))


class Gelu(nn.Sequential):
    def __init__(self, width, hidden, approximate="none"):
        super().__init__(nn.Linear(width, hidden), nn.GELU(approximate), nn.Linear(hidden, width))


MLPS = {"swiglu": FeedForward, "gelu": Gelu, "gelu_tanh": lambda *sizes: Gelu(*sizes, "tanh")}


def assert_steps_have_the_oracles_bytes(compiled, recipe, train):
    """Twice if the recipe guesses: wrongly, and then rightly."""
    for _ in range(1 + (recipe in ("delayed", "speculative"))):
        train()
        assert_copies_are_the_oracles(compiled)
    assert any(" = Pointwise(" in source for source in compiled.kernel.sources), "nothing is fused"


@pytest.mark.parametrize(
    ("mlp", "recipe", "sizes", "target"),
    cases(
        always=[f"swiglu {DEFAULT} whole h100"],
        in_turns=[
            "swiglu speculative whole l40s",
            "gelu tensorwise whole h100",
            "gelu_tanh mxfp8 whole rtx5090",
        ],
    ),
)
def test_activations_in_the_cast(mlp, recipe, sizes, target):
    tokens, hidden, width = SIZES[sizes]
    model, (x, grad) = MLPS[mlp](width, hidden).to(BF16), torch.randn(2, tokens, width, dtype=BF16)
    compiled = checked(model, target, recipe)
    assert_steps_have_the_oracles_bytes(
        compiled, recipe, lambda: step(model, compiled, x * 3, grad)
    )


@pytest.mark.parametrize(
    ("producer", "recipe", "sizes", "target"),
    cases(
        always=[f"rms_norms {DEFAULT} whole h100"],
        in_turns=[
            "layer_norms rowwise ragged l40s",
            *each(
                "modulated_norm norm_of_each_head rotary_keys halves cross_entropy",
                "tensorwise",
                "whole",
                "h100",
            ),
            *each(
                "unbiased_deviation two_streams residual_is_returned", "tensorwise", "whole", "l40s"
            ),
        ],
    ),
)
def test_norms_slices_and_losses_in_the_cast(producer, recipe, sizes, target):
    shape = {"whole": (2, 64, 256), "ragged": (2, 40, 168)}[sizes]
    model = producers.Around(getattr(producers, producer), shape[-1]).to(BF16)
    compiled = checked(model, target, recipe, convert_head="gradients")
    x, y = (torch.randn(shape, dtype=BF16, requires_grad=True) for _ in range(2))

    def train():
        output = compiled(x, y)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))

    assert_steps_have_the_oracles_bytes(compiled, recipe, train)


@pytest.mark.parametrize(
    ("recipe", "routing", "target"),
    cases(
        always=[f"{OF_EXPERTS} routed h100", "mxfp8 routed b200"],
        in_turns=[
            "rowwise routed h100",
            f"{OF_EXPERTS} even h100",
            "tensorwise routed h100",
            "delayed routed h100",
            "speculative routed l40s",
            "blockwise routed h100",
            "rowwise even h100",
            "mxfp8 routed h100",
            "mxfp8 even b200",
            *each("tensorwise rowwise blockwise", "routed", "l40s"),
            "tensorwise routed b200",
        ],
    ),
)
def test_experts(recipe, routing, target):
    is_even = routing == "even"
    model = Experts(4, 128, 256) if is_even else Experts()
    compiled = checked(model, target, recipe)
    sizes, spare = ([128] * 4, 0) if is_even else ([5, 0, 140, 6], 9)
    for _ in range(1 + (recipe in ("delayed", DEFAULT, OF_EXPERTS))):
        torch.manual_seed(1)  # so that the second guess is right
        check(model, compiled, sizes, recipe, spare=spare, batched=is_even)
        assert_copies_are_the_oracles(compiled)
        for guesses in layer_of(model.weight).all("guesses"):
            guesses.data.view(3, 3, -1)[:, 0, 2:3] = 0  # but for one expert


@pytest.mark.parametrize(
    ("mlp", "recipe", "sizes"),
    cases(in_turns=["swiglu speculative whole", "swiglu blockwise whole", "gelu delayed ragged"]),
)
def test_casts_in_the_epilogue_of_our_gemm(mlp, recipe, sizes):
    tokens, hidden, width = {"whole": (256, 256, 256), "ragged": (150, 144, 48)}[sizes]
    model, (x, grad) = MLPS[mlp](width, hidden).to(BF16), torch.randn(2, tokens, width, dtype=BF16)
    compiled = checked(model, "h100", recipe, {"chosen": casts_or_scales}, gemm="triton")
    assert_steps_have_the_oracles_bytes(compiled, recipe, lambda: step(model, compiled, x, grad))
    assert any("def fp8_gemm" in x and " = Quantize(" in x for x in compiled.kernel.sources)


def casts_or_scales(name, source):
    return name.startswith("fp8_") and ("gemm" not in name or " = Quantize(" in source)


def assert_gemm_took(gemm, left, right, recipe, roles):
    """The vendor's GEMM had the oracle's bytes of two matrices, and zeros as their padding."""
    formats, block, rounding = oracle.RECIPES[recipe]
    for data, matrix, role in zip((gemm["a"], gemm["b"]), (left, right), roles, strict=True):
        own = (128, 128) if (recipe, role) == ("blockwise", 1) else block
        values, _ = oracle.quantize(matrix, oracle.DTYPES[formats[role], "ocp"], own, rounding)
        wanted = torch.zeros(data.shape, dtype=torch.uint8)
        wanted[: len(matrix), : matrix.shape[1]] = torch.from_numpy(values.view("uint8"))
        assert torch.equal(data.view(torch.uint8), wanted)


@pytest.mark.parametrize(
    ("recipe", "sizes", "target"),
    cases(
        always=[f"{DEFAULT} whole h100"], in_turns=["rowwise whole l40s", "blockwise whole h100"]
    ),
)
def test_the_casts_that_inductor_writes_without_our_templates(recipe, sizes, target):
    tokens, *features = SIZES[sizes]
    layer = nn.Linear(*features, bias=False, dtype=BF16)
    compiled = checked(layer, target, recipe, {"chosen": lambda *_: True}, templates=False)
    (x, grad), weight = operands(tokens, layer), layer.weight
    assert_step_is_the_oracles(layer, compiled, recipe, x, grad)
    output, *backward = compiled.gemms
    grad_weight, grad_input = sorted(backward, key=lambda gemm: len(gemm["a"]))
    assert_gemm_took(output, x, weight, recipe, (0, 1))
    assert_gemm_took(grad_input, grad, weight.T, recipe, (2, 1))
    assert_gemm_took(grad_weight, grad.T, x.T, recipe, (2, 0))
    assert not any("def fp8_" in source for source in compiled.kernel.sources)


@pytest.mark.parametrize(
    ("recipe", "target"), cases(in_turns=["tensorwise h100", "rowwise h100", "tensorwise l40s"])
)
@torch.no_grad()
def test_the_casts_of_an_exported_program(recipe, target, monkeypatch):
    monkeypatch.setattr(deploy, "detect", lambda device: TARGETS[target])
    monkeypatch.setattr(deploy, "_chip_for", lambda x, layout: TARGETS[target])
    monkeypatch.setattr(deploy.exporting, "CPU_GEMM_TAKES_ROW_SCALES", True)
    layer = nn.Linear(512, 128, bias=False, dtype=BF16)
    x, weight = operands(256, layer)[0], layer.weight.clone()
    model = fp8_compile.quantize_parameters(nn.Sequential(layer), {"recipe": recipe})
    program = torch.export.export(model, (x,)).run_decompositions()
    compiled = checked(model, target, kernels={"chosen": lambda *_: True})
    plain_inductor = functools.partial(compile_fx, inner_compile=compiled._generate)
    output = torch.compile(program.module(), backend=plain_inductor)(x)
    [gemm] = compiled.gemms
    assert_gemm_took(gemm, x, weight, recipe, (0, 1))
    oracle.assert_matches(output, oracle.linear(x, weight, output, recipe)[0])
    assert compiled.kernel.sources


@slow
@thorough
def test_a_training_step_of_a_real_layer():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=BF16).requires_grad_(
        False
    )
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(sample_text()[:4000])["input_ids"]
    tokens, layer, seen = torch.tensor([tokens[:128]]), model.model.layers[-2], {}

    def listen(_, arguments, keywords, output):
        seen.update(x=arguments[0], keywords=keywords, output=output)

    with layer.requires_grad_().register_forward_hook(listen, with_kwargs=True):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    grad, *plain = torch.autograd.grad(loss, [seen["output"], *layer.parameters()])

    compiled = checked(lambda x: layer(x, **seen["keywords"]), "h100")
    _, _, *gradients = step(layer, compiled, seen["x"], grad)
    copies = assert_copies_are_the_oracles(compiled)
    assert [gemm.converted for gemm in fp8_compile.report().gemms] == [True] * 21
    # Those copies are what the GEMMs took, and the weights' are of the model's own.
    made = {bytes_of(copy.data) for copy in copies}
    assert len(compiled.gemms) == 21
    assert all(bytes_of(gemm[side]) in made for gemm in compiled.gemms for side in "ab")
    weights = [x.float() for x in layer.parameters() if x.dim() == 2]
    cast = {bytes_of(copy.operand) for copy in copies if copy.is_exact}
    assert all(bytes_of(x) in cast for weight in weights for x in (weight, weight.T))
    assert min(map(oracle.sqnr, plain, gradients)) > 10


def bytes_of(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


@core
def test_the_old_conversion_is_miscompiled():
    assert sass.version("triton", 90) in ((12, 8), (12, 9)), "find an assembler with the fault"
    layer = nn.Linear(128, 128, bias=False, dtype=BF16)
    compiled = checked(layer, "h100", "tensorwise", {"rewrite": sass.with_old_conversion})
    with pytest.raises(AssertionError, match=r"data_.* triton's assembler: \d{4} of 16384 bytes"):
        step(layer, compiled, *operands(128, layer))
