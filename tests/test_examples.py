"""Each example, as a user starts it, at a tiny size."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


def losses(output):
    return dict(re.findall(r"step (\d+) loss (\S+)", output))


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

    with start("killed") as run:
        next(line for line in run.stdout if line.startswith("step 7 "))
        for children in Path(f"/proc/{run.pid}/task").glob("*/children"):
            for worker in children.read_text().split():
                os.kill(int(worker), signal.SIGKILL)
    assert run.returncode
    resumed = losses(start("killed").communicate()[0])
    assert "5" not in resumed and "40" in resumed and resumed.items() <= losses(whole).items()
