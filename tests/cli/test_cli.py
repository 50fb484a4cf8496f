"""The `fp8-compile` command: its answers, its exit codes and its errors."""

import json
import re
import sys

import pytest
import torch
import transformers

import fp8_compile
from fp8_compile import cli
from fp8_compile.numerics import products
from tests.support.backends import quick
from tests.support.llama import saved_llama, tiny_llama, tokens

slow = pytest.mark.slow
PROGRESS_OR_TORCH_LOG = r"\.\.\.$|^W\d{4} "
FACTORIES = """
import torch

def layer():
    print("the model's own chatter")
    return torch.nn.Linear(64, 32), torch.randn(16, 64)

def by_keyword():
    return torch.nn.Linear(64, 32), {"input": torch.randn(16, 64)}

def no_gemm():
    return torch.nn.LayerNorm(64), torch.randn(16, 64)

def no_inputs():
    return torch.nn.Linear(64, 32)

def wrong_width():
    return torch.nn.Linear(64, 32), torch.randn(16, 63)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives the exit code, the standard output and the lines of standard error."""
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def command(line):
        capsys.readouterr()
        code, (out, err) = cli.main(line.split()), capsys.readouterr()
        return code, json.loads(out) if "--json" in line else out, err.splitlines()

    return command


def test_targets_says_which_gemm_runs(run):
    code, found, _ = run("targets --json")
    ours = {
        target["name"]: {name: gemm for name, gemm in target["gemms"].items() if gemm != "vendor"}
        for target in found["targets"]
    }
    assert code == 0
    assert ours == {
        "l40s": {"blockwise": "triton", "mxfp8": "bf16", "nvfp4": "bf16"},
        "h100": {"mxfp8": "bf16", "nvfp4": "bf16"},
        "h200": {"mxfp8": "bf16", "nvfp4": "bf16"},
        "b200": {"blockwise": "triton"},
        "rtx5090": {"blockwise": "triton"},
        "rtxpro6000": {"blockwise": "triton"},
        "mi300x": {"blockwise": "triton", "mxfp8": "bf16", "nvfp4": "bf16"},
        "mi350x": {"blockwise": "triton", "nvfp4": "bf16"},
    }


@slow
def test_doctor_checks_each_recipe(run):
    code, found, progress = run("doctor --json")
    assert code == 0 and "Compiling and checking" in progress[0]
    assert {check["name"] for check in found["checks"]} >= found["targets"][0]["gemms"].keys()


@slow
def test_doctor_finds_a_wrong_result(run, monkeypatch):
    right = products.matmul
    monkeypatch.setattr(products, "matmul", lambda *a, **k: right(*a, **k) * 1.02)
    code, out, errors = run("doctor")
    assert code == 1 and "FAILED" in out and "checks failed" in errors[-1]


@slow
@pytest.mark.thorough
def test_explain_needs_only_the_config_of_an_8b_model(run, tmp_path):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes).save_pretrained("8b")
    code, found, progress = run("explain 8b --recipe tensorwise --layers 1 --json --html page.html")
    assert code == 0 and progress[0] == "Loading 8b..."
    assert sum(gemm["converted"] for gemm in found["gemms"]) == 21
    assert found["modelled_seconds"] < found["baseline"]["modelled_seconds"]
    page = (tmp_path / "page.html").read_text()
    assert "def fp8_cast" in page and "extrapolated to 32 layers" in page


@slow
def test_layers_extrapolates_to_the_figures_of_the_whole_model(run):
    """One dense layer and then three of experts, so the first layer is no sample of the rest."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 8}
    config = transformers.Qwen3MoeConfig(
        vocab_size=512, num_hidden_layers=4, mlp_only_layers=[0], **sizes
    )
    config.save_pretrained("mixed")
    _, whole, _ = run("explain mixed --recipe tensorwise --length 128 --inference --json")
    _, part, _ = run("explain mixed --recipe tensorwise --length 128 --inference --json --layers 1")
    assert "extrapolated" not in whole and part["extrapolated"]["layers"] == 4
    for figure in ("launches", "traffic_bytes", "modelled_seconds"):
        assert part[figure] < 0.5 * whole[figure]
        assert part["extrapolated"][figure] == pytest.approx(whole[figure], rel=0.05)
        wanted = whole["baseline"][figure]
        assert part["extrapolated"]["baseline"][figure] == pytest.approx(wanted, rel=0.05)


def test_explain_takes_a_factory_and_options(run, tmp_path):
    options = {"version": 1, "recipe": "rowwise", "epilogue_fusion": False}
    (tmp_path / "options.json").write_text(json.dumps(options))
    code, found, _ = run("explain factories:layer --options options.json --inference --json")
    assert code == 0
    assert [(gemm["gemm"], gemm["recipe"]) for gemm in found["gemms"]] == [("output", "rowwise")]
    code, found, _ = run("explain factories:layer --options options.json --target mi300x --json")
    assert code == 0  # in the target's flavour, since the file names none
    code, _, errors = run("explain factories.py:no_gemm --inference")
    assert code == 1 and "No GEMM" in errors[-1]


def test_advise_takes_a_factory(run):
    code, found, _ = run("advise factories:by_keyword --json")
    assert code == 0 and found["options"]["layer_recipes"] == {"weight": "speculative"}
    code, out, _ = run("advise factories:layer --min-sqnr-db 60")
    assert code == 1 and "no recipe reaches 60 dB" in out


@slow
def test_advise_writes_options_that_compile_takes(run, tmp_path):
    saved_llama("llama", num_hidden_layers=2)
    (tmp_path / "text").write_text("Grüße aus Köln. " * 10, encoding="utf-16")
    code, out, _ = run("advise llama --length 32 --text text -o advice.json --html page.html")
    assert code == 0 and "model.layers.*.mlp.up_proj (2)" in out and "not timed" in out
    options = json.loads((tmp_path / "advice.json").read_text())
    with pytest.warns(fp8_compile.Fp8Warning, match="matches no layer, nor do 6 more"):
        quick(tiny_llama(), **options | {"emulate": True})(tokens(2), use_cache=False)  # one block
    assert any(gemm.converted for gemm in fp8_compile.report().gemms)
    assert "Lowest SQNR" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain nobody/no-such-model", "Cannot read the config of 'nobody/no-such-model'"),
        ("explain ./absent", "not a folder with a config.json"),
        ("explain broken", "Cannot read the config of 'broken'"),
        ("explain absent:make", "Cannot import absent"),
        ("explain needy:make", "Install absent"),
        ("explain absent.py:make", "There is no file absent.py"),
        ("explain factories:absent", "has no function absent"),
        ("explain factories:no_inputs", "must return the model and its inputs"),
        ("explain factories:layer --length 8", "--length is for Hugging Face models"),
        ("explain factories:layer --options absent.json", "Cannot read absent.json"),
        ("explain factories:layer --options broken/config.json", "broken/config.json: "),
        ("explain factories:layer --html absent/page.html", "Cannot write absent/page.html"),
        ("explain bare --length 99999", "has 2048 positions"),
        ("explain segformer", "Cannot make up a batch"),
        ("advise quantised", "quantised already"),
        ("advise bare", "advise needs both"),
        ("advise bare --text absent.txt", "Cannot read absent.txt"),
    ],
)
def test_a_wrong_name_or_file_gets_one_line(run, tmp_path, line, message):
    transformers.LlamaConfig().save_pretrained("bare")
    transformers.LlamaConfig(quantization_config={"bits": 8}).save_pretrained("quantised")
    transformers.SegformerConfig().save_pretrained("segformer")
    (tmp_path / "needy.py").write_text("import absent")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    code, out, errors = run(line)
    said = [each for each in errors if not re.search(PROGRESS_OR_TORCH_LOG, each)]
    assert (code, out, len(said)) == (2, "", 1), said
    assert message in said[0]


def test_a_model_that_raises_has_its_own_exit_code(run):
    code, out, errors = run("explain factories:wrong_width")
    assert (code, out) == (3, "") and any("same reduction dim" in line for line in errors)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would time the GPU")
def test_calibrate_needs_a_gpu(run):
    code, _, [error] = run("calibrate")
    assert code == 1 and "needs a GPU" in error
