"""explain(): its figures, the models it takes, and that it leaves no trace."""

import functools
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fp8_compile
from benchmarks.models import Block
from fp8_compile.hardware.roofline import PRESETS
from fp8_compile.hardware.targets import TARGETS
from tests.support import gpu_cases, oracle
from tests.support.backends import TENSORWISE, quick, real
from tests.support.turns import thorough

MIB = 2**20
core = pytest.mark.core
# Inductor 2.11 fuses the unconverted block differently from the versions that these were counted on.
counted_on_this_torch = pytest.mark.skipif(torch.__version__ < "2.14", reason="other fusions")


def block_inputs():
    with torch.device("meta"):
        return Block().bfloat16(), torch.empty(1, 8192, 4096, dtype=torch.bfloat16).requires_grad_()


@counted_on_this_torch
def test_the_reference_block():
    plain = fp8_compile.explain(*block_inputs(), backend="inductor")
    assert plain.traffic_bytes / MIB == pytest.approx(3616, rel=0.05)
    assert (plain.launches, round(plain.saved_bytes / MIB)) == (12, 1089)
    assert "float8" not in plain.forward_code + plain.backward_code

    ours = fp8_compile.explain(*block_inputs(), options=TENSORWISE)
    assert ours.forward_code.count("extern_kernels._scaled_mm(") == 7
    assert ours.backward_code.count("extern_kernels._scaled_mm(") == 14
    assert "cudnn_attention.default" in ours.forward_code
    assert "def fp8_cast" in ours.forward_code and "def fp8_cast" in ours.backward_code


@counted_on_this_torch
@pytest.mark.skipif(find_spec("torchao") is None, reason="needs torchao")
@pytest.mark.thorough
def test_the_reference_block_under_torchao():
    command = [sys.executable, "-m", "benchmarks.traffic", "--only", "torchao:tensorwise"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    traffic, launches, saved = map(float, done.stdout.split())
    assert traffic == pytest.approx(7954, rel=0.05) and (launches, saved) == (77, 737)


@core
def test_figures_that_can_be_worked_out_by_hand():
    layer = nn.Linear(1024, 2048, bias=False, dtype=torch.bfloat16)
    x = torch.empty(4096, 1024, dtype=torch.bfloat16, requires_grad=True)
    explained = fp8_compile.explain(layer, x, target="b200", options={"recipe": "mxfp8"})
    inputs, gradient = (4096 + 2048) * 1024, 4096 * 2048
    assert explained.launches == 2  # the weight is cast with the input
    assert explained.traffic_bytes == (inputs + gradient) * (2 + 2 * (1 + 1 / 32))
    assert explained.saved_bytes == inputs * (1 + 1 / 32)
    delayed = fp8_compile.explain(layer, x, options={"recipe": "delayed"})
    assert delayed.traffic_bytes == pytest.approx((inputs + gradient) * 4, rel=0.01)
    with torch.no_grad():
        inference = fp8_compile.explain(layer, x, target="b200", options={"recipe": "mxfp8"})
    assert (inference.launches, inference.saved_bytes, inference.backward_code) == (1, 0, "")


@core
def test_the_graph_is_stable_text():
    model = nn.Sequential(nn.SiLU(), nn.Linear(32, 16, bias=False)).bfloat16()
    explained = fp8_compile.explain(
        model, torch.empty(16, 32, dtype=torch.bfloat16), options=TENSORWISE
    )
    assert_expected_inline(
        explained.graph,
        """\
# 1 output
1.input: bf16[16, 32]
1.weight: bf16[16, 32]
amax_0: f32[] = amax(1.input)
cast_0: e4m3fn[16, 32], f32[], e4m3fn[32, 16], f32[] = cast(1.input, [amax_0, amax_0], 'e4m3fn tensor exact N 1x1, e4m3fn tensor exact T 1x1')
amax_1: f32[] = amax(1.weight)
cast_1: e4m3fn[16, 32], f32[] = cast(1.weight, [amax_1], 'e4m3fn tensor exact N 1x1')
matmul_0: bf16[16, 16] = matmul(cast_0[0], cast_1[0], cast_0[1], cast_1[1], kernel='vendor', fast_accum=True)
# 1 grad_weight
1.grad_output: bf16[16, 16]
amax_2: f32[] = amax(1.grad_output)
cast_2: e5m2[16, 16], f32[] = cast(1.grad_output, [amax_2], 'e5m2 tensor exact T 1x1')
matmul_1: bf16[16, 32] = matmul(cast_2[0], cast_0[2], cast_2[1], cast_0[3], kernel='vendor')""",
    )


@pytest.mark.parametrize(
    ("target", "masked"), [pytest.param("h200", False, marks=core), thorough("mi300x", True)]
)
def test_a_hugging_face_llama_that_would_not_fit(target, masked):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=2**19, num_hidden_layers=1, vocab_size=128256,
        num_attention_heads=64, num_key_value_heads=8,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    tokens = torch.zeros(2, 512, dtype=torch.long)
    kwargs = {"labels": tokens} | ({"attention_mask": tokens + 1} if masked else {})
    options = TENSORWISE | {"flavor": TARGETS[target].flavor}
    explained = fp8_compile.explain(model, tokens, kwargs=kwargs, target=target, options=options)
    code = explained.forward_code + explained.backward_code
    assert code.count("extern_kernels._scaled_mm(") == 21
    assert "_attention_backward" in code and "for_cpu" not in code and "cpp_fused" not in code
    assert ("float8_e4m3fnuz" in code) == ("type='hip'" in code) == (target == "mi300x")
    assert "# lm_head output: not converted (vocabulary head" in explained.graph
    assert all(parameter.is_meta for parameter in model.parameters())


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64)
        self.offset = torch.ones(32)

    def forward(self, x):
        x = self.layer(x * torch.tensor([1.0, 2.0] * 16) + self.offset)
        torch._dynamo.graph_break()
        self.last = self.layer(x)
        return self.last


@core
def test_constants_dropout_graph_breaks_and_autocast():
    model = Awkward()
    with torch.autocast("cpu"):
        explained = fp8_compile.explain(model, torch.empty(16, 2, 32), options=TENSORWISE)
    assert explained.forward_code.count("extern_kernels._scaled_mm(") == 8
    assert "out_dtype=torch.bfloat16" in explained.forward_code
    assert "for_cpu" not in explained.forward_code and not hasattr(model, "last")


@core
def test_the_process_is_left_as_it_was_found():
    from torch.utils._triton import has_triton

    def snapshot():
        return (
            torch.cuda.is_available(),
            has_triton(),
            torch.version.hip,
            torch.nn.functional.scaled_dot_product_attention,
            inductor_config.get_config_copy(),
            torch._dynamo.config.get_config_copy(),
            torch.get_rng_state().tolist(),
            fp8_compile.report().gemms,
            len(_debug_get_cache_entry_list(Awkward.forward.__code__)),
        )

    layer, x, model = nn.Linear(32, 16, bias=False), torch.randn(8, 32), Awkward()
    compiled = quick(layer)
    expected, before = compiled(x), snapshot()
    fp8_compile.explain(model, torch.empty(16, 2, 32), target="mi350x", options=TENSORWISE)
    fp8_compile.explain(layer, x[:5], options={"recipe": "delayed"})
    assert snapshot() == before
    assert not fp8_compile.state_dict(layer)["weight"].any()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), expected)
    oracle.assert_matches(real(layer)(x), expected)


class DataDependent(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (nn.Linear(4, 4), {"target": "H1000"}, "Did you mean 'h100'"),
        (nn.Linear(4, 4), {"backend": "eager"}, "Valid values: fp8, inductor"),
        (nn.Linear(4, 4), {"target": "mi300x"}, "Set flavor='fnuz'"),
        (torch.relu, {}, "takes the model"),
        (DataDependent(4, 4), {}, "without data"),
    ],
)
def test_errors(model, arguments, message):
    with pytest.raises(fp8_compile.Fp8Error, match=message):
        fp8_compile.explain(model, torch.empty(4, 4), **arguments)
    assert not torch.cuda.is_available() or torch.cuda.device_count()


def test_a_copy_keeps_its_baseline():
    found = fp8_compile.explain(torch.nn.Linear(64, 64), torch.empty(32, 64), options=TENSORWISE)
    copied = pickle.loads(pickle.dumps(found))
    assert copied.baseline.launches == found.baseline.launches != found.launches


def test_dropout_inside_a_checkpoint():
    class Dropping(torch.nn.Linear):
        def forward(self, x):
            def block(x):
                return torch.dropout(x @ self.weight.t(), 0.1, True).sin()

            return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    found = fp8_compile.explain(Dropping(64, 64), torch.empty(32, 64), options=TENSORWISE)
    assert "_scaled_mm" in found.backward_code and found.launches


def test_the_step_is_split_by_kind_of_launch():
    model, x = block_inputs()
    ours = fp8_compile.explain(model, x, options=TENSORWISE | {"skip": ["o"]})
    parts, h100 = ours.modelled_parts, PRESETS["h100"]
    # Each is bound by arithmetic, so its bytes and its launch add little.
    assert parts.other_gemms == pytest.approx(3 * 2 * 8192 * 4096**2 / h100.bf16_rate, rel=0.02)
    assert parts.attention == pytest.approx(7 * 8192**2 * 4096 / h100.bf16_rate, rel=0.02)
    moving = ours.traffic_bytes / h100.bandwidth
    assert parts.rest == pytest.approx(moving + ours.launches * h100.launch_seconds)
    assert parts.fp8_gemms > 0 and sum(parts) == ours.modelled_seconds
    assert "FP8 GEMMs" in str(ours) and "attention" in str(ours)


@pytest.mark.parametrize("is_masked", [pytest.param(False, marks=core), True])
def test_training_with_flex_attention(is_masked):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, "cpu")
    given = {"block_mask": mask, "score_mod": lambda s, b, h, q, k: s.tanh()} if is_masked else {}
    model, [call] = gpu_cases.attention(functools.partial(flex_attention, **given))
    found = fp8_compile.explain(model, *call, options=TENSORWISE)
    assert [gemm.converted for gemm in found.report.gemms] == [True] * 3
    assert "OUTPUT_LOGSUMEXP : tl.constexpr = True" in found.forward_code
    assert "arg_DO" in found.backward_code
    assert 2 * 3e-6 < found.modelled_parts.attention < 3 * 3e-6, "a launch each way, of little work"
    if not is_masked:
        x = torch.empty(1, 8192, 128, dtype=torch.bfloat16)
        long = fp8_compile.explain(model, x, options=TENSORWISE)
        arithmetic = 2 * 7 * 8192**2 * 128 / PRESETS["h100"].bf16_rate
        assert long.modelled_parts.attention == pytest.approx(arithmetic + 2 * 3.2e-6, rel=0.01)
