"""Every code block of the README and the docs, run as it is written.

A page's patches are applied to a copy of the package, its Python blocks together are `train.py`,
and its shell blocks follow. A tiny model stands in for the one on the hub. What the page's text
says of its code is then checked, in the same process.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.llama import saved_llama
from tests.support.turns import thorough

ROOT = Path(__file__).parents[1]
INDEX = ROOT / "docs/index.md"
PAGES = [ROOT / "README.md", INDEX, *sorted(ROOT.glob("docs/*/*.md"))]
# These are slow, and the tests of the libraries and of the command line do what they show.
IN_TURNS = {
    "checkpoints",
    "command-line",
    "diffusion",
    "lora",
    "nvfp4",
    "post-training",
    "trainers",
}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READERS_OWN = {"README.md": "import torch\nmodel, x = torch.nn.Linear(64, 64), torch.randn(8, 64)"}
# Three trainers make some twenty graphs, which would take Inductor ten minutes.
READERS_OWN["post-training.md"] = """from fp8_compile import backend, compiler
from fp8_compile._torch.sandbox import run_eagerly
backend.Compiler = lambda given: compiler.Compiler({"pattern_matcher": False} | given, run_eagerly)
"""
# No example may quietly convert nothing, or have a pattern that misses.
STRICT = """import warnings
warnings.filterwarnings("error", "Nothing in this model|The .* pattern|.* have not reached the fp8")
warnings.filterwarnings("default", ".*modelled to be slower")  # as `explain` says of a toy model
"""
OUTCOMES = """import fp8_compile
def outcomes(field="recipe"):
    gemms = [gemm for gemm in fp8_compile.report().gemms if gemm.parameter]
    return {gemm.fqn: getattr(gemm, field) for gemm in gemms if gemm.gemm == "output"}
"""
CLAIMS = {
    "README.md": 'assert outcomes() == {"": "speculative"}',
    "nvfp4.md": 'assert outcomes("bits") == {"0": 4, "2": 8} and "NVFP4" in str(advice)',
    "accuracy.md": """
assert 20 < worst.worst_sqnr_db < 30 and len(rows) == 5
assert '<h2>Over steps' in Path('report.html').read_text()
""",
    "advise.md": "assert set(outcomes()) == {'0', '2'} and any(outcomes().values())",
    "checkpoints.md": """
assert set(outcomes("storage").values()) == {"used as stored", None}
assert "weight_scale_inv" in str(open("tuned/model.safetensors", "rb").read(20_000))
""",
    "diffusion.md": """
for layer, storage in outcomes("storage").items():
    assert layer.startswith("blocks.") and (storage == "used as stored") != ("lora_" in layer)
""",
    "distributed.md": """
assert outcomes("gathers") == {"0": {"weight": "FP8"}, "1": {"weight": "FP8"}}, outcomes("gathers")
""",
    "inference.md": """
as_stored = {("custom", "used as stored"), (None, None)}  # the head is not converted
def uses():
    return set(zip(outcomes().values(), outcomes("storage").values()))
assert uses() == as_stored
compile_config._compile_all_devices = True
uncompiled = transformers.AutoModelForCausalLM.from_pretrained(name)
fp8_compile.quantize_parameters(uncompiled, {"recipe": "rowwise"})
fp8_compile.reset()
uncompiled.generate(
    **prompt, max_new_tokens=3, cache_implementation="static", compile_config=compile_config
)
assert uses() == as_stored
""",
    "lora.md": """
for layer, storage in outcomes("storage").items():
    assert (storage == "used as stored") == layer.endswith("base_layer"), layer
assert not any("lora_" in name for name, _ in merged.named_parameters())
""",
    "migrating.md": """
compiled(torch.randn(8, 64))
assert outcomes() == {"0": "delayed", "2": None}
""",
    "options.md": """
compiled(torch.randn(8, 64))
assert outcomes() == {"0": "rowwise", "1": "blockwise"}
""",
    "output-code.md": "assert 'float8' in fp8.forward_code and 'float8' not in bf16.forward_code",
    "post-training.md": """
import safetensors.torch, types
assert set(outcomes().values()) == {"rowwise", None}
assert dpo.state.log_history[0]["rewards/margins"] == 0 == grpo.state.log_history[0]["kl"]
sent, saved = {}, safetensors.torch.load_file("engine/model.safetensors")
update(types.SimpleNamespace(reload_weights=lambda **given: sent.update(given["weights_iterator"])))
assert sent.keys() == saved.keys() and any(x.dtype == torch.float8_e4m3fn for x in sent.values())
assert all(torch.equal(sent[name].float(), saved[name].float()) for name in saved)
uncompiled_reference = trl.DPOTrainer(load(), args=dpo.args, train_dataset=pairs)
uncompiled_reference.train()
assert uncompiled_reference.state.log_history[0]["rewards/margins"] != 0
""",
    "quickstart.md": """
converted = [layer for layer, recipe in outcomes().items() if recipe]
assert converted == ["0", "2", "1.proj", "2.proj"] and "0.proj" in outcomes(), outcomes()
""",
    "speed.md": "assert explained.report.modelled_speedup > 1",
    "stored-weights.md": """
assert outcomes("storage") == {"0": "used as stored", "2": "used as stored"}
saved = torch.load("plain.pt")["0.weight"]
assert model[0].weight.fp8_bytes.nbytes == 64 * 256 and torch.equal(model[0].weight, saved)
""",
    "trainers.md": """
assert set(outcomes().values()) == {"delayed", None}
assert "fp8_compile" in optimizer.state_dict()
""",
}


def blocks(page):
    found = defaultdict(list)
    for language, code in re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.M | re.S):
        found[language].append(code)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [thorough(page) if page.stem in IN_TURNS else page for page in filter(blocks, PAGES)],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment["PET_MASTER_PORT"] = free_port()

    def shell(script, given=None):
        command = ["bash", "-ec", script]
        done = subprocess.run(command, cwd=tmp_path, env=environment, input=given, text=True)
        assert done.returncode == 0, script

    code = blocks(page)
    assert code.keys() <= {"diff", "python", "sh", "text"}  # the last is output
    if HUB_MODEL in page.read_text():
        saved_llama(tmp_path / HUB_MODEL)
    if "diff" in code:
        shutil.copytree(ROOT / "fp8_compile", tmp_path / "fp8_compile")
        shell("git apply", "".join(code["diff"]))
    claims = [OUTCOMES, CLAIMS[page.name]] if page.name in CLAIMS else []
    parts = [STRICT, READERS_OWN.get(page.name, ""), *code["python"], *claims]
    (tmp_path / "train.py").write_text("\n".join(parts))
    # .ci/smoke runs the README's install line, in a fresh clone and environment.
    script = re.sub(r"^pip install .*", "", "".join(code["sh"]), flags=re.M)
    shell(script if "train.py" in script else f"python train.py\n{script}")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)\)", INDEX.read_text())
    pages = {str(page.relative_to(INDEX.parent)) for page in INDEX.parent.glob("*/*.md")}
    assert set(listed) == pages - {"reference/gpu-results.md"}  # which `make gpu-tables` writes


def test_no_claim_is_about_a_page_that_has_gone():
    with_code = list(filter(blocks, PAGES))
    assert CLAIMS.keys() | READERS_OWN.keys() <= {page.name for page in with_code}
    assert IN_TURNS.issubset(page.stem for page in with_code)


def test_the_pages_that_the_code_cites_exist():
    sources = [ROOT / ".ci/run", *ROOT.glob("fp8_compile/**/*.py"), *ROOT.glob("tests/**/*.py")]
    cited = {x for source in sources for x in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert cited and not [path for path in cited if not (ROOT / path).exists()]
