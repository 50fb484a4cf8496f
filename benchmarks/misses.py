"""How often a speculative scale differs from the call before, while SmolLM2 is fine-tuned.

The model trains in float32 on Python's documentation. Compare the speed model's `MISSES`.
"""

import argparse
import itertools
import statistics
from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8_compile.cli.hugging_face import sample_text
from fp8_compile.numerics import reference
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import ROLES, Recipe

RECIPE = Recipe.named("speculative")
LAYOUTS = {
    role: Layout.of(cast, RECIPE, "ocp")
    for gemm in ("output", "grad_input")
    for role, cast in RECIPE.casts(gemm).items()
    if cast
}


class Scales:
    """The scale of each operand of each linear layer in `blocks`, call by call."""

    def __init__(self, blocks: nn.Module) -> None:
        self.seen: dict[tuple[nn.Module, str], list[float]] = defaultdict(list)
        for layer in blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(self._watch)

    def _watch(self, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        self._note(layer, "input", inputs[0])
        self._note(layer, "weight", layer.weight)
        output.register_hook(lambda gradient: self._note(layer, "grad_output", gradient))

    def _note(self, layer: nn.Module, role: str, x: Tensor) -> None:
        amax, layout = x.detach().abs().amax(), LAYOUTS[role]
        self.seen[layer, role].append(reference.scale(amax, layout.format, layout.rounding).item())

    def misses(self, role: str) -> float:
        series = (scales for (_, each), scales in self.seen.items() if each == role)
        return statistics.fmean(a != b for each in series for a, b in itertools.pairwise(each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in a step")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(args.model)(sample_text(), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, args.length, args.length)
    scales, optimizer = Scales(model.model.layers), torch.optim.AdamW(model.parameters(), 1e-4)
    for row in rows[torch.linspace(0, len(rows) - 1, args.steps).long()].split(1):
        model(row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(*(f"{role}: {scales.misses(role):.1%}" for role in ROLES), sep="\n")


if __name__ == "__main__":
    main()
