"""Every code block of the README and the docs, run as it is written.

A page's patches are applied to a copy of the package, its Python blocks together are `train.py`,
and its shell blocks follow. A tiny model stands in for the one on the hub.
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

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READERS_OWN = {"README.md": "import torch\nmodel, x = torch.nn.Linear(64, 64), torch.randn(8, 64)"}


def blocks(page):
    found = defaultdict(list)
    for language, code in re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.M | re.S):
        found[language].append(code)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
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
    (tmp_path / "train.py").write_text("\n".join([READERS_OWN.get(page.name, ""), *code["python"]]))
    # .ci/smoke runs the README's install line, in a fresh clone and environment.
    script = re.sub(r"^pip install .*", "", "".join(code["sh"]), flags=re.M)
    shell(script if "train.py" in script else f"python train.py\n{script}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
