"""Put torchtitan's own trainer through `fp8-compile run`, and count what it converts.

It trains two layers of torchtitan's debug Llama and Qwen3-MoE for three steps, with FlexAttention,
selective checkpointing, CUDA graphs and FSDP2, as one of two fake ranks. With no GPU:

    python -m tests.support.stand_in -m benchmarks.titan llama

It takes torchtitan 0.4 or 0.3. This file is also the `--module` that has those configs.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fp8_compile.files import write_text

LAYERS, STEPS, LENGTH = 2, 3, 256
WORDS = ["<s>", "</s>", "?", *(f"w{number}" for number in range(200))]


def _is_release_3():
    return importlib.metadata.version("torchtitan").startswith("0.3.")


def llama():
    if _is_release_3():
        from torchtitan.models.llama3.config_registry import llama3_debugmodel

        return _shortened_3(llama3_debugmodel())
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    return _shortened(llama3_debugmodel(LENGTH, attn_backend="flex"))


def moe():
    if _is_release_3():
        from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

        return _shortened_3(qwen3_moe_debug())
    from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

    return _shortened(qwen3_moe_debug(LENGTH, attn_backend="flex"))


def _shortened(config):
    del config.model.layers[LAYERS:]
    config.training.steps = STEPS
    return config


def _shortened_3(config):
    del config.model_spec.model.layers[LAYERS:]
    config.training.steps, config.training.seq_len = STEPS, LENGTH
    config.training.local_batch_size = 2
    return config


def _write_assets(folder):
    """A tokenizer and some text, which torchtitan's wheel lacks, where its configs look."""
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    files = {
        "tokenizer/tokenizer.json": tokenizer.to_str(),
        "tokenizer/tokenizer_config.json": '{"bos_token": "<s>", "eos_token": "</s>"}',
        "c4_test/data.json": f"{json.dumps({'text': ' '.join(WORDS[3:])})}\n" * 128,
    }
    for name, text in files.items():
        write_text(folder / "tests/assets" / name, text)


def train(config, flags=(), titan_flags=()):
    """The JSON report of a run. `flags` are those of `fp8-compile run`."""
    if _is_release_3():
        release_flags = ["--compile.enable", "--comm.mode=fake_backend"]
    else:
        release_flags = ["--override=fp8_compile.titan.compile_blocks", "--comm-backend=fake"]
    with tempfile.TemporaryDirectory() as scratch:
        _write_assets(Path(scratch))
        command = [sys.executable, "-m", "fp8_compile", "run", "--report", "report.json", *flags]
        command += ["-m", "torchtitan.train", "--module=benchmarks.titan", f"--config={config}"]
        variables = {"NGPU": "2", "LOCAL_RANK": "0", "HF_HUB_OFFLINE": "1", "HF_HOME": scratch}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # which has this package
        subprocess.run(
            [*command, *release_flags, *titan_flags],
            cwd=scratch, env=os.environ | variables, check=True,
        )  # fmt: skip
        return json.loads(Path(scratch, "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("config", choices=["llama", "moe"])
    parser.add_argument("--recipe", default="auto")
    given, titan_flags = parser.parse_known_args()
    report = train(given.config, ["--recipe", given.recipe], titan_flags)
    for gemm in report["gemms"]:
        if gemm["gemm"] == "output":
            gathers = gemm["gathers"].get("weight", "")
            print(f"{gemm['parameter']}: {gemm['recipe'] or gemm['reason']} {gathers}")
    if not report["weight_gemms"]["converted"]:
        sys.exit("Nothing ran in FP8.")


if __name__ == "__main__":
    main()
