"""Measure the peak memory of loading a published FP8 checkpoint into a meta model. Needs Linux."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import fp8_compile

MOST = 1.3  # of the checkpoint's size
MIB = 2**20


def _meta_model(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _write(folder: Path, layers: int) -> None:
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, hidden_size=1024, num_experts=32, vocab_size=8192, head_dim=128
    )
    model = fp8_compile.quantize_parameters(_meta_model(config), {"recipe": "blockwise"})
    fp8_compile.export_safetensors(model.to_empty(device="cpu"), folder, layout="fp8")


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _load(folder: Path) -> int:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    model = _meta_model(transformers.AutoConfig.from_pretrained(folder))
    before = _resident("VmRSS")
    fp8_compile.load_safetensors(model, folder)
    peak = _resident("VmHWM") - before
    print(f"{size // MIB} MiB of files; the peak grew by {peak // MIB} MiB, {peak / size:.2f}x.")
    return int(peak > MOST * size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="by default, one that is made up")
    parser.add_argument("--layers", type=int, default=12)
    args = parser.parse_args()
    if args.folder:
        return _load(args.folder)
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), args.layers)
        return subprocess.call([sys.executable, "-m", "benchmarks.load_memory", folder])


if __name__ == "__main__":
    sys.exit(main())
