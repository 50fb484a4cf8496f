"""Put torchtitan's own trainer through `fp8-compile run`, and count what it converts.

It trains two layers of torchtitan's debug Llama and Qwen3-MoE for three steps, with FlexAttention,
selective checkpointing, CUDA graphs and FSDP2, as one of two fake ranks. With no GPU:

    python -m tests.support.stand_in -m benchmarks.titan llama

The same file is the `--module` from which torchtitan takes those configs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LAYERS = 2
WORDS = ["<s>", "</s>", "?", *(f"w{number}" for number in range(200))]


def llama():
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    return _shortened(llama3_debugmodel())


def moe():
    from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

    return _shortened(qwen3_moe_debug())


def llama_fp8_gathers():
    return _with_fp8_gathers(llama())


def moe_fp8_gathers():
    return _with_fp8_gathers(moe())


def _shortened(config):
    del config.model_spec.model.layers[LAYERS:]
    return config


def _with_fp8_gathers(config):
    import fp8_compile

    parallelize = config.model_spec.parallelize_fn

    def parallelize_with_fp8_gathers(model, **settings):
        model = parallelize(model, **settings)
        fp8_compile.enable_fp8_all_gather(model)
        return model

    config.model_spec.parallelize_fn = parallelize_with_fp8_gathers
    return config


def _write_assets(folder):
    """A tokenizer and some text, which torchtitan's wheel lacks."""
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "text").mkdir()
    (folder / "text/train.jsonl").write_text(f"{json.dumps({'text': ' '.join(WORDS[3:])})}\n" * 32)


def train(config, flags=(), titan_flags=()):
    """The JSON report of a run. `flags` are those of `fp8-compile run`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_assets(folder)
        settings = {
            "module": "benchmarks.titan", "config": config, "comm.mode": "fake_backend",
            "training.steps": 3, "training.seq_len": 256, "training.local_batch_size": 2,
            "hf_assets_path": folder, "dataloader.dataset_path": folder / "text",
            "dump_folder": folder / "outputs",
        }  # fmt: skip
        command = [sys.executable, "-m", "fp8_compile", "run", "--report", folder / "report.json"]
        command += [*flags, "-m", "torchtitan.train", "--compile.enable", *titan_flags]
        command += [f"--{name}={value}" for name, value in settings.items()]
        variables = {"NGPU": "2", "LOCAL_RANK": "0", "HF_HUB_OFFLINE": "1", "HF_HOME": scratch}
        subprocess.run(command, env=os.environ | variables, check=True)
        return json.loads((folder / "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("config", choices=["llama", "moe", "llama_fp8_gathers", "moe_fp8_gathers"])
    parser.add_argument("--recipe", default="tensorwise")
    given, titan_flags = parser.parse_known_args()
    gemms = train(given.config, ["--recipe", given.recipe], titan_flags)["gemms"]
    for gemm in gemms:
        if gemm["gemm"] == "output":
            gathers = gemm["gathers"].get("weight", "")
            print(f"{gemm['parameter']}: {gemm['recipe'] or gemm['reason']} {gathers}")
    converted = [gemm for gemm in gemms if gemm["converted"]]
    gathered = {gemm["parameter"] for gemm in converted if gemm["gathers"].get("weight") == "FP8"}
    print(f"{len(converted)} of {len(gemms)} GEMMs in FP8; {len(gathered)} weights gathered as FP8")


if __name__ == "__main__":
    main()
