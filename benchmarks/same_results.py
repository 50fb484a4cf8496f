"""Show that a change to the core alters no result and no count.

    python -m benchmarks.same_results main

Each case takes three training steps, emulated and on a GPU's generated code in Triton's
interpreter, and `explain` counts that code. It all runs here and in a checkout of that commit.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from benchmarks.models import FeedForward, RMSNorm
from tests.support.backends import Interpreted, quick

RECIPES = ("tensorwise", "delayed", "speculative", "rowwise", "blockwise", "mxfp8")
MARGIN = fp8_compile.Recipe.named("delayed", delayed=fp8_compile.Delayed(4, margin=2))


class Mlp(nn.Module):
    def __init__(self, is_checkpointed: bool = False) -> None:
        super().__init__()
        self.inner = nn.Sequential(RMSNorm(128), FeedForward(128, 256))
        self.is_checkpointed = is_checkpointed

    def forward(self, x: Tensor) -> Tensor:
        if self.is_checkpointed:
            return checkpoint(self.inner, x, use_reentrant=False)
        return self.inner(x)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 72, 128))
        self.register_buffer("ends", torch.tensor([21, 21, 128], dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        return torch._grouped_mm(x.relu(), self.weight.mT, self.ends)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "odd linear": lambda: nn.Linear(128, 41),
    "mlp": Mlp,
    "checkpointed": lambda: Mlp(is_checkpointed=True),
    "experts": Experts,
}


def cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A model, a target and options. "stored" is not an option, but stores the weights."""
    for recipe in (*RECIPES, MARGIN):
        target = "b200" if recipe == "mxfp8" else "h100"
        yield from ((model, target, {"recipe": recipe}) for model in ("odd linear", "experts"))
    for recipe in ("tensorwise", "speculative", "rowwise"):
        yield "mlp", "h100", {"recipe": recipe, "memory": "low"}
        yield "checkpointed", "h100", {"recipe": recipe}
    for recipe in ("rowwise", "blockwise"):
        for model in ("odd linear", "experts"):
            yield model, "h100", {"recipe": recipe, "stored": True}
    yield "mlp", "h100", {"recipe": "delayed", "gemm": "triton"}
    yield "mlp", "b200", {"recipe": "speculative"}
    yield "experts", "h100", {"recipe": "rowwise", "templates": False}


def fingerprint(name: str, target: str, options: dict[str, Any]) -> dict[str, Any]:
    def built() -> nn.Module:
        torch.compiler.reset()
        torch.manual_seed(0)
        model = MODELS[name]().bfloat16()
        return fp8_compile.quantize_parameters(model, options) if is_stored else model

    def digest(model: nn.Module, compiled: Callable[[Tensor], Tensor]) -> str:
        found = hashlib.sha256()
        for gain in (1.0, 1.01, 30.0):  # so a guess is right once, and wrong once
            torch.manual_seed(1)
            x = (torch.randn(128, 128) * gain).bfloat16().requires_grad_()
            y = compiled(x)
            inputs = [x, *(each for each in model.parameters() if each.requires_grad)]
            for each in (y, *torch.autograd.grad(y, inputs, torch.randn_like(y))):
                found.update(each.detach().float().numpy().tobytes())
        return found.hexdigest()[:12]

    is_stored = options.pop("stored", False)
    x = torch.empty(128, 128, dtype=torch.bfloat16, requires_grad=True)
    counted = fp8_compile.explain(built(), x, target=target, options=options)
    return {
        "emulated": digest(model := built(), quick(model, **options)),
        "interpreted": digest(model := built(), Interpreted(model, target, **options)),
        "counts": [counted.launches, counted.traffic_bytes, counted.saved_bytes],
    }


def fingerprints(checkout: Path, only: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--print", "--only", only]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    lines = subprocess.check_output(command, env=environment, cwd=checkout, text=True)
    return dict(map(json.loads, lines.splitlines()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--print", action="store_true", help="this checkout's fingerprints")
    given = parser.parse_args()
    if given.print:
        for name, target, options in cases():
            label = f"{name} on {target} with {options}".replace(repr(MARGIN), "a margin")
            if re.search(given.only, label):
                print(json.dumps([label, fingerprint(name, target, options)]), flush=True)
        return 0
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", given.commit], cwd=root)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        before, after = (fingerprints(each, given.only) for each in (Path(folder), root))
    changed = [label for label in after if before[label] != after[label]]
    for label in changed:
        print(f"{label}\n  before: {before[label]}\n  after:  {after[label]}")
    print(f"{len(after) - len(changed)} of {len(after)} cases are unchanged.")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
