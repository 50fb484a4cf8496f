"""Each example, as a user starts it, at a tiny size."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.llama import saved_llama

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


def losses(output):
    return dict(re.findall(r"step (\d+) loss (\S+)", output))


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_fine_tuning_gpt2_follows_float32(tmp_path):
    config = transformers.GPT2Config(vocab_size=384, n_positions=32, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    page = tmp_path / "report.html"
    output = run("finetune_gpt2.py", "--model", tmp_path, "--length", 32, "--html", page)
    assert "12 of 12 block GEMMs in FP8" in output
    assert abs(float(re.search(r"Mean loss (\S+)%", output)[1])) < 0.1
    assert "Over steps" in page.read_text() and "def fp8_cast" in page.read_text()


@pytest.mark.thorough
def test_lora_learns_on_a_stored_base(tmp_path):
    model = saved_llama(tmp_path / "base", hidden_size=128, num_hidden_layers=2)
    output = run("lora_smollm.py", "--model", model, "--length", 32, "--output", tmp_path / "lora")
    assert "25 of 25 base GEMMs in FP8" in output
    assert float(re.search(r"take (\S+) of", output)[1]) <= 0.52
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.", output).groups())
    assert after < before - 0.2
    assert (tmp_path / "lora/adapter_model.safetensors").exists()


@pytest.mark.thorough
def test_fsdp2_training_resumes_bit_equal_after_being_killed(tmp_path):
    def start(folder):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        command += ["--local-addr", "127.0.0.1", EXAMPLES / "train_llama_fsdp.py"]
        command += ["--checkpoints", tmp_path / folder, "--width", "32", "--save-every", "5"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    whole = start("whole").communicate()[0]
    assert "42 of 42 GEMMs in FP8" in whole and "weight gathered in FP8" in whole
    assert float(losses(whole)["40"]) < float(losses(whole)["1"]) - 1

    with start("killed") as killed:
        next(line for line in killed.stdout if line.startswith("step 7 "))
        for children in Path(f"/proc/{killed.pid}/task").glob("*/children"):
            for worker in children.read_text().split():
                os.kill(int(worker), signal.SIGKILL)
    assert killed.returncode
    resumed = losses(start("killed").communicate()[0])
    assert "5" not in resumed and "40" in resumed and resumed.items() <= losses(whole).items()
