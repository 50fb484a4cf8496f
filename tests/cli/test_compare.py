"""`fp8-compile explain`: ranking settings, naming a faster one, and what it feeds a model."""

import json
from pathlib import Path

import pytest
import transformers

import fp8_compile
from fp8_compile.cli import blocks
from tests.cli.test_cli import run  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*matches no layer")
thorough = pytest.mark.thorough
MODELS = """
import torch
from torch import nn

def one_token():
    with torch.device("meta"):
        return nn.Linear(8192, 8192, bias=False).bfloat16(), torch.empty(1, 8192).bfloat16()

def toy():
    return nn.Linear(64, 32), torch.randn(16, 64)

def mlp():
    with torch.device("meta"):
        layers = nn.GELU(), nn.Linear(2048, 8192, False), nn.GELU(), nn.Linear(8192, 2048, False)
        return nn.Sequential(*layers).bfloat16(), torch.empty(4096, 2048).bfloat16()

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.lm_head = nn.Linear(4096, 4096, False), nn.Linear(4096, 32768, False)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.lm_head(self.proj(x)).float(), labels)

def head():
    with torch.device("meta"):
        return Head().bfloat16(), torch.empty(8192, 4096).bfloat16(), torch.empty(8192).long()
"""
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}


@pytest.fixture
def explain(run, tmp_path):  # noqa: F811
    (tmp_path / "some_models.py").write_text(MODELS)
    transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **TINY).save_pretrained("llama")
    return lambda line: run(f"explain {line}")


def test_stored_weights_win_on_one_token_and_the_file_repeats_the_winner(explain, tmp_path):
    code, found, progress = explain("some_models:one_token --inference --compare --json -o o.json")
    rows = {row["name"]: row for row in found["settings"]}
    times = [row["modelled_seconds"] for row in found["settings"]]
    assert code == 0 and times == sorted(times) and not found["refused"]
    assert {"default", "unconverted", "rowwise", "mxfp8, stored weights"} <= rows.keys()
    assert any(line.startswith("Recipes, 1 of") for line in progress)
    assert rows["default"]["options"] == {"version": 1, "recipe": "auto"}
    assert not rows["default"]["converts"] and rows["rowwise"]["modelled_speedup"] < 0.6

    winner = rows[found["fastest"]]
    assert winner["stored"] and 1.4 < winner["modelled_speedup"] < 2, "it reads half the bytes"
    assert rows["unconverted"]["weight_bytes"] == 2 * 8192**2
    assert winner["weight_bytes"] == pytest.approx(8192**2, rel=0.04)
    written = fp8_compile.Config.from_json((tmp_path / "o.json").read_text())
    assert written.recipe == winner["options"]["recipe"]
    _, again, _ = explain("some_models:one_token --inference --stored --options o.json --json")
    assert again["modelled_seconds"] == winner["modelled_seconds"] and again["faster"] is None
    assert again["baseline"]["modelled_seconds"] == rows["unconverted"]["modelled_seconds"]


@thorough
def test_the_heads_gradients_win_where_the_head_is_most_of_the_work(explain, tmp_path):
    (tmp_path / "given.json").write_text('{"version": 1, "recipe": "mxfp8", "memory": "low"}')
    code, out, _ = explain("some_models:head --compare --options given.json -o o.json")
    options = json.loads((tmp_path / "o.json").read_text())
    assert code == 0 and "modelled, not timed" in out and "master weights" in out
    assert (options["convert_head"], options["memory"]) == ("gradients", "low")
    assert "policy" not in options, "the given recipe's is not handed to the others"


@thorough
def test_where_fp8_loses_the_default_wins_by_converting_nothing(explain, tmp_path):
    code, out, _ = explain("some_models:toy --inference --compare -o o.json")
    assert code == 0 and "It converts nothing" in out
    assert json.loads((tmp_path / "o.json").read_text()) == {"version": 1, "recipe": "auto"}


def test_four_bits_are_ranked_but_never_suggested_or_picked(explain, monkeypatch):
    line = "some_models:mlp --inference --target rtx5090 --json"
    faster = explain(f"{line} --recipe rowwise")[1]["faster"]
    assert "nvfp4" not in str(faster)
    monkeypatch.setattr("fp8_compile.cli.compare.RECIPE_NAMES", ["nvfp4"])  # for the test's speed
    _, found, _ = explain(f"{line} --compare")
    assert found["settings"][0]["name"] == "nvfp4 (less accurate)"
    assert found["fastest"].startswith("default")


@pytest.mark.filterwarnings("ignore:Nothing in this model")
@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("one_token --inference", {"stored": True}),
        ("toy --inference --recipe rowwise", {"recipe": "auto"}),
        pytest.param("head", {"convert_head": "gradients"}, marks=thorough),
    ],
)
def test_the_setting_that_explain_names_is_as_fast_as_it_says(explain, tmp_path, line, part):
    _, plain, _ = explain(f"some_models:{line} --json")
    faster = plain["faster"]
    assert part.items() <= (faster | faster["options"]).items()
    options = {"version": 1, "recipe": "auto"} | faster["options"]
    (tmp_path / "o.json").write_text(json.dumps(options))
    line = line.partition(" --recipe")[0] + " --stored" * faster["stored"]
    _, changed, _ = explain(f"some_models:{line} --options o.json --json")
    saved = 1 - changed["modelled_seconds"] / plain["modelled_seconds"]
    assert saved > max(0.1, faster["saved_share"] - 0.05)


def test_the_setting_that_explain_names_is_priced_as_the_report_prices_it(explain):
    _, before, _ = explain("some_models:mlp --inference --recipe mxfp8 --json")
    faster = before["faster"]
    flags = f"--recipe {faster['options']['recipe']}" + " --stored" * faster["stored"]
    _, after, _ = explain(f"some_models:mlp --inference {flags} --json")
    then, now = (sum(gemm["modelled_seconds"] for gemm in x["gemms"]) for x in (before, after))
    assert faster["saved_share"] * before["modelled_seconds"] == pytest.approx(then - now)


def test_the_room_that_blocks_make_for_the_heads_copy_is_not_extrapolated(explain, monkeypatch):
    def generate(model, *inputs, options, **_):
        """As the recast pass does: each of the first two blocks gives up 10 bytes for the head."""
        blocks = len(model.model.layers)
        saved = 100 * blocks + ("convert_head" in options) * (20 - 10 * min(blocks, 2))
        return fp8_compile.Explanation("h100", "", "", "", 0, 0, saved, fp8_compile.Report([]))

    monkeypatch.setattr(fp8_compile, "explain", generate)
    transformers.LlamaConfig(vocab_size=256, num_hidden_layers=50, **TINY).save_pretrained("llama")
    Path("head.json").write_text('{"version": 1, "convert_head": "gradients"}')
    _, found, _ = explain("llama --layers 1 --options head.json --json")
    assert found["extrapolated"]["saved_bytes"] == pytest.approx(5000, abs=10)


def test_patterns_for_layers_that_were_cut_off_do_not_warn(explain, tmp_path):
    options = {"version": 1, "layer_recipes": {"model.layers.1.mlp.up_proj.weight": "rowwise"}}
    (tmp_path / "advice.json").write_text(json.dumps(options | {"only": ["*.1.*.up_proj"]}))
    code, _, progress = explain("llama --layers 1 --inference --length 16 --options advice.json")
    assert code == 0, "the only GEMM in FP8 is in the second block"
    assert "Generating the code for h100, with text block 1..." in progress


def test_a_pattern_that_matches_nothing_in_the_whole_model_still_warns(explain, tmp_path):
    (tmp_path / "typo.json").write_text('{"version": 1, "skip": ["model.layers.2.*"]}')
    code, _, errors = explain("llama --layers 1 --options typo.json")  # the warning is an error
    assert code == 3 and any("matches no layer of the whole model" in line for line in errors)


def test_each_kind_of_block_is_built_once_under_its_own_path():
    config = transformers.DeepseekV3Config()  # three dense blocks, and then 58 of experts
    kinds = blocks.further_kinds(config, 1, treatment=lambda path: None)
    assert kinds == {blocks.Block("text", 1): 2, blocks.Block("text", 3): 58}
    kinds = blocks.further_kinds(config, 3, treatment=lambda path: ".7." in path)
    assert kinds == {blocks.Block("text", 3): 57, blocks.Block("text", 7): 1}
    layers = blocks.cut(config, 1, blocks.Block("text", 3)).model.layers
    experts = {name: hasattr(layer.mlp, "experts") for name, layer in layers.named_children()}
    assert experts == {"0": False, "3": True}


def test_decoding_multiplies_one_token_a_row_and_reads_the_cache(explain):
    line = "llama --decode --batch-size 3 --length 512 --stored --json"
    transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **TINY).save_pretrained("llama")
    code, found, _ = explain(f"{line} --recipe rowwise --attention eager")
    converted = [gemm for gemm in found["gemms"] if gemm["converted"]]
    assert code == 0 and len(converted) == 7 and found["saved_bytes"] == 0
    assert {(gemm["shape"][0], gemm["storage"]) for gemm in converted} == {(3, "used as stored")}
    assert found["modelled_parts"]["attention"] == 0, "eager attention is plain products"
    assert any(512 in gemm["shape"] for gemm in found["gemms"])


@thorough
def test_a_vision_tower_gets_its_images(explain):
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=8, num_hidden_layers=2, **TINY)
    text = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **TINY)
    transformers.LlavaConfig(
        vision_config=vision, text_config=text, architectures=["LlavaForConditionalGeneration"]
    ).save_pretrained("llava")
    code, found, _ = explain("llava --inference --length 32 --recipe tensorwise --json")
    rows = {gemm["shape"][0] for gemm in found["gemms"] if gemm["fqn"].endswith("mlp.fc1")}
    assert code == 0 and not found["caveats"]
    assert rows == {2 * (1 + 4 * 4)}, "two images, of a class token and 16 patches"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama --compare --html page.html", "Leave out --compare, or --html"),
        ("llama -o o.json", "Add --compare"),
        ("llama --compare -o absent/o.json", "Cannot write absent/o.json"),
        ("some_models:toy --decode", "--decode is for Hugging Face models"),
        ("some_models:toy --attention eager", "--attention is for Hugging Face models"),
        ("t5 --decode", "--decode is for decoder-only language models"),
    ],
)
def test_flags_that_do_not_fit_get_one_line(explain, line, message):
    transformers.T5Config(num_layers=1).save_pretrained("t5")
    code, out, errors = explain(line)
    assert (code, out) == (2, "") and message in errors[-1]
