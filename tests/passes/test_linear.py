"""One linear under every recipe: shapes, values, dtypes and spellings."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fp8_compile
from fp8_compile import Cast, Gemm, Recipe
from tests.support import oracle
from tests.support.backends import quick, quick_backend, real, recipe, step

pytestmark = pytest.mark.core
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FAMILIES = ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]


def check(layer, compiled, x, grad=None, name="tensorwise", flavor="ocp"):
    grad = torch.randn(*x.shape[:-1], layer.out_features).to(x) if grad is None else grad
    output, grad_input, grad_weight, *grad_bias = step(layer, compiled, x, grad)
    expected = oracle.linear(x, layer.weight, grad, name, flavor)
    oracle.assert_matches(output, expected[0] + (0 if layer.bias is None else layer.bias))
    oracle.assert_matches(grad_input, expected[1])
    oracle.assert_matches(grad_weight, expected[2])
    for each in grad_bias:
        oracle.assert_matches(each, grad.double().reshape(-1, grad.shape[-1]).sum(0))
    assert output.dtype == grad_input.dtype == grad_weight.dtype == x.dtype


def converted():
    return [record.gemm for record in fp8_compile.report().gemms if record.converted]


@pytest.mark.parametrize("flavor", ["ocp", "fnuz"])
@pytest.mark.parametrize("name", oracle.RECIPES)
def test_every_recipe_and_flavour(name, flavor):
    layer = nn.Linear(267, 141)
    x = torch.randn(150, 267) * torch.logspace(-2, 2, 150)[:, None]
    check(layer, quick(layer, recipe=recipe(name), flavor=flavor), x, None, name, flavor)
    assert len(converted()) == (2 if name == "rowwise_with_gw_hp" else 3)


@pytest.mark.parametrize(
    ("name", "flavor", "dtype"),
    [("tensorwise", "ocp", BF16), ("rowwise", "fnuz", FP16), ("mxfp8", "ocp", FP32)],
)
def test_through_inductor_with_one_graph_for_every_token_count(name, flavor, dtype):
    layer = nn.Linear(17, 33, dtype=dtype)
    compiled = real(layer, dynamic=True, recipe=name, flavor=flavor)
    check(layer, compiled, torch.randn(16, 17, dtype=dtype), None, name, flavor)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (17, 5, 32, 200):
            check(layer, compiled, torch.randn(rows, 17, dtype=dtype), None, name, flavor)


def test_automatic_dynamic_shapes_compile_twice():
    layer, graphs = nn.Linear(32, 32), []
    compiled = quick(layer, graphs=graphs)
    for rows in (16, 17, 5):
        check(layer, compiled, torch.randn(rows, 32))
    assert len(graphs) == 4  # forward and backward, static and dynamic, as with Inductor


def test_a_dynamic_token_count_that_a_view_spells_differently():
    layer = nn.Linear(32, 32)
    compiled = quick(lambda x: (layer(x).view(3, -1, 32) * 1).flatten(0, 1), dynamic=True)
    for rows in (48, 63):
        check(layer, compiled, torch.randn(rows, 32))


@pytest.mark.parametrize(
    ("shape", "width"),
    [((3, 7, 32), 32), ((1, 256), 64), ((4, 32), 15), ((4, 17), 33), ((1, 8), 8), ((8,), 1)],
)
def test_unaligned_shapes_are_padded(shape, width):
    layer = nn.Linear(shape[-1], width)
    check(layer, quick(layer), torch.randn(shape))
    assert converted() == ["output", "grad_input", "grad_weight"]


@settings(max_examples=25)
@given(
    name=st.sampled_from(list(oracle.RECIPES)),
    flavor=st.sampled_from(["ocp", "fnuz"]),
    dtype=st.sampled_from([FP32, BF16]),
    sizes=st.tuples(*[st.integers(1, 150)] * 3),
    strides=st.sampled_from(["dense", "transposed", "sliced", "expanded"]),
    exponents=st.tuples(*[st.integers(-8, 8)] * 2),
)
def test_any_shape_stride_and_magnitude(name, flavor, dtype, sizes, strides, exponents):
    torch._dynamo.reset()
    rows, depth, width = sizes

    def matrix(columns, exponent):
        values = (torch.randn(2 * rows, 2 * columns) * 10.0**exponent).to(dtype)
        return {
            "dense": values[:rows, :columns].contiguous(),
            "transposed": values.T.contiguous().T[:rows, :columns],
            "sliced": values[1::2, 1::2],
            "expanded": values[:1, :columns].expand(rows, columns),
        }[strides]

    layer = nn.Linear(depth, width, bias=False, dtype=dtype)
    compiled = quick(layer, recipe=recipe(name), flavor=flavor)
    check(layer, compiled, matrix(depth, exponents[0]), matrix(width, exponents[1]), name, flavor)


def test_the_gradient_of_a_sum():
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(8, 32)
    _, grad_input, grad_weight = step(layer, real(lambda x: layer(x).sum()), x, None)
    expected = oracle.linear(x, layer.weight, torch.ones(8, 16))
    oracle.assert_matches(grad_input, expected[1])
    oracle.assert_matches(grad_weight, expected[2])


def test_no_rows():
    layer = nn.Linear(32, 16)
    compiled = real(layer)
    output, _, grad_weight, _ = step(layer, compiled, torch.zeros(0, 32), torch.zeros(0, 16))
    assert output.shape == (0, 16) and torch.equal(grad_weight, torch.zeros(16, 32))
    assert len(converted()) == 3


@pytest.mark.parametrize("name", FAMILIES)
def test_zeros_extremes_and_non_finite_values(name):
    layer = nn.Linear(64, 32, bias=False)
    compiled, blank = quick(layer, recipe=name), fp8_compile.state_dict(layer)
    x, grad = torch.randn(48, 64), torch.randn(48, 32)

    def run(x, grad):
        fp8_compile.load_state_dict(layer, blank)
        return step(layer, compiled, x, grad)

    assert not any(result.any() for result in run(x * 0, grad * 0))
    assert not run(x * (torch.arange(48) != 3)[:, None], grad)[0][3].any()

    exact = step(layer, layer, x, grad)
    at_one = [oracle.sqnr(*pair) for pair in zip(exact, run(x, grad), strict=True)]
    for gain in (1e-8, 1e8):
        pairs = zip(
            step(layer, layer, x * gain, grad * gain), run(x * gain, grad * gain), strict=True
        )
        assert [oracle.sqnr(*pair) for pair in pairs] == pytest.approx(at_one, abs=1)

    for poison in (torch.nan, torch.inf, -torch.inf):
        step(layer, compiled, x, grad)  # so that delayed scaling has a finite history to go on
        bad_x, bad_grad = x.clone(), grad.clone()
        bad_x[3, 5] = bad_grad[7, 9] = poison
        finite = [bool(result.isfinite().all()) for result in step(layer, compiled, bad_x, grad)]
        assert finite == [False, True, False]
        finite = [bool(result.isfinite().all()) for result in step(layer, compiled, x, bad_grad)]
        assert finite == [True, False, False]

    layer.weight.data.zero_()
    assert not any(result.any() for result in run(x, grad)[:2])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_dtypes(dtype, bias):
    layer = nn.Linear(32, 48, bias=bias, dtype=dtype)
    check(layer, quick(layer), torch.randn(8, 32, dtype=dtype))


def test_autocast_keeps_eager_dtypes_and_casts_the_rounded_values():
    layer, x, grad = nn.Linear(32, 48), torch.randn(8, 32), torch.randn(8, 48, dtype=BF16)
    results = step(layer, torch.autocast("cpu")(real(layer)), x, grad)
    assert [result.dtype for result in results] == [BF16, FP32, FP32, FP32]
    expected = oracle.linear(x.to(BF16), layer.weight.to(BF16), grad)
    for result, wanted in zip(results, (expected[0] + layer.bias, *expected[1:]), strict=False):
        oracle.assert_matches(result.to(BF16), wanted)


class Spelled(nn.Module):
    def __init__(self, spelling, weight):
        super().__init__()
        self.spelling = spelling
        self.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())

    def forward(self, x):
        return self.spelling(x, self.weight)


@pytest.mark.filterwarnings("ignore:Nothing in this model")
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.complex64])
def test_other_dtypes_are_left_alone(dtype):
    model = Spelled(torch.matmul, torch.arange(256).reshape(16, 16).to(dtype))
    x = torch.arange(64).reshape(4, 16).to(dtype)
    assert torch.equal(quick(model)(x), model(x))
    record = fp8_compile.report().gemms[0]
    assert not converted() and str(dtype).removeprefix("torch.") in record.reason


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, 1).T @ x.flatten(0, 1)


SPELLINGS = {
    "linear": F.linear,
    "matmul": lambda x, w: x @ w.T,
    "weight on the left": lambda x, w: (w @ x.mT).mT,
    "einsum": lambda x, w: torch.einsum("bsk,nk->bsn", x, w),
    "einsum, weight first": lambda x, w: torch.einsum("nk,bsk->bsn", w, x),
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(24), x.flatten(0, 1), w.T).view(3, 7, 24),
    "addmm with factors": lambda x, w: (
        torch.addmm(x.new_ones(21, 24), x.flatten(0, 1), w.T, alpha=2, beta=0).view(3, 7, 24) / 2
    ),
    "bmm": lambda x, w: torch.bmm(x, w.T.expand(3, -1, -1)),
    "bmm, weight on the left": lambda x, w: torch.bmm(w.expand(3, -1, -1), x.mT).mT,
    "baddbmm": lambda x, w: torch.baddbmm(x.new_zeros(24), x, w.T.expand(3, -1, -1)),
    "computed weight": lambda x, w: F.linear(x, w * 2) / 2,
    "autograd.Function": lambda x, w: HandWritten.apply(x, w),
}


@pytest.mark.parametrize("name", ["tensorwise", "blockwise"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_the_same_linear(spelling, name):
    model = Spelled(SPELLINGS[spelling], torch.randn(24, 40))
    x, grad = torch.randn(3, 7, 40), torch.randn(3, 7, 24)
    compiled, expected = quick(model, recipe=name), oracle.linear(x, model.weight, grad, name)
    for result, wanted in zip(step(model, compiled, x, grad), expected, strict=True):
        oracle.assert_matches(result, wanted)
    assert converted() == ["output", "grad_input", "grad_weight"]
    with torch.no_grad():
        oracle.assert_matches(compiled(x), expected[0])


def test_a_frozen_weight_broadcast_over_a_strided_batch():
    model = Spelled(lambda x, w: x.transpose(0, 1) @ w.T, torch.randn(24, 40)).requires_grad_(False)
    compiled = quick(model, dynamic=True)
    for batch in (3, 5):
        x = torch.randn(7, batch, 40)
        expected = oracle.linear(x.transpose(0, 1), model.weight, torch.ones(batch, 7, 24))
        oracle.assert_matches(compiled(x), expected[0])


def test_a_plain_tensor_is_a_weight_if_linear_takes_it_as_one():
    x, weight = torch.randn(8, 32), torch.randn(16, 32)
    output = torch.compile(lambda x, w: F.linear(x, w), backend=quick_backend())(x, weight)
    oracle.assert_matches(output, oracle.linear(x, weight, output)[0])


def test_a_recipe_can_keep_one_operand_in_high_precision():
    rows = Cast("e4m3", "1x128", power_of_two=True)
    custom = Recipe(Gemm(None, rows), None, Gemm(Cast("e5m2"), None))
    layer, x, grad = nn.Linear(40, 24, bias=False), torch.randn(9, 40), torch.randn(9, 24)
    output, grad_input, grad_weight = step(layer, real(layer, recipe=custom), x, grad)
    weight = oracle.rounded(layer.weight, oracle.DTYPES["e4m3", "ocp"], (1, 128), True)
    rounded_grad = oracle.rounded(grad, oracle.DTYPES["e5m2", "ocp"], (None, None), False)
    oracle.assert_matches(output, x.double() @ weight.T)
    oracle.assert_matches(grad_input, grad @ layer.weight)
    oracle.assert_matches(grad_weight, rounded_grad.T @ x.double())
    assert converted() == ["output", "grad_weight"]


def test_weight_gradients_of_single_samples_are_not_merged():
    def clipped(x, weight):
        each = weight.expand(8, -1, -1)
        if each.requires_grad:
            each.register_hook(lambda grad: grad.clamp(-1, 1))
        return torch.bmm(x, each)

    model, x, grad = (
        Spelled(clipped, torch.randn(32, 24)),
        torch.randn(8, 20, 32),
        torch.randn(8, 20, 24),
    )
    oracle.assert_matches(step(model, quick(model), x, grad)[2], step(model, model, x, grad)[2])
    assert converted() == ["output", "grad_input"]


@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_token_count_that_depends_on_data_and_may_be_zero(name):
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(20, 32)
    compiled = (real if name == "tensorwise" else quick)(
        lambda x: layer(x[x[:, 0] > 0]), recipe=name
    )
    chosen = x[x[:, 0] > 0]
    grad = torch.randn(len(chosen), 16)
    output, _, grad_weight = step(layer, compiled, x, grad)
    expected = oracle.linear(chosen, layer.weight, grad, name)
    oracle.assert_matches(output, expected[0])
    oracle.assert_matches(grad_weight, expected[2])
    output, _, grad_weight = step(layer, compiled, -x.abs(), grad[:0])
    assert output.shape == (0, 16) and not grad_weight.any()
