"""Held-out perplexity of a pretrained model under `advise`'s options, and under one recipe.

`advise` sees the first rows of Python's documentation. The held-out rows are spread over the rest.

How the weights happen to round moves perplexity more than the choice of rows does. So each way is
run on several draws: versions of the model that compute the same function and round differently.
"""

import argparse
import itertools
import math
import statistics
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_compile
from fp8_compile.cli.hugging_face import sample_text

SEEN_ROWS = 2
_TENSORWISE = {"options": {"recipe": "tensorwise"}}
# For each format: the arguments of each `advise`, and the recipes to use everywhere.
WAYS: dict[str, tuple[dict[str, dict[str, Any]], list[str]]] = {
    "fp8": (
        {"advised": _TENSORWISE, "advised, reserve=1/30": _TENSORWISE | {"reserve": 1 / 30}},
        ["tensorwise", "rowwise"],
    ),
    "nvfp4": ({"advised": {"target": "b200", "min_sqnr_db": 16, "reserve": 0.1}}, ["nvfp4"]),
}


@torch.no_grad()
def losses(model: nn.Module, rows: Tensor) -> list[float]:
    return [model(row, labels=row, use_cache=False).loss.item() for row in rows.split(1)]


class Redrawn:
    """Multiplies each column of the blocks' weights by a factor, and divides its input by it."""

    def __init__(self, model: nn.Module) -> None:
        head = model.get_output_embeddings()
        layers = [m for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
        self.weights = {layer: layer.weight.detach().clone() for layer in layers}
        for layer in layers:
            layer.register_buffer("factors", torch.ones_like(layer.weight[0]))
            layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] / layer.factors)

    @torch.no_grad()
    def draw(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for layer, weight in self.weights.items():
            # Four of e4m3's steps wide, which changes every rounding and hardly the range.
            exponents = torch.empty(layer.in_features).uniform_(-0.25, 0.25, generator=generator)
            layer.factors.copy_(exponents.exp2())
            layer.weight.copy_(weight * layer.factors)


def mean_and_error(values: list[float]) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):+.2%} ± {error:.2%}"


def forward_share(report: fp8_compile.Report) -> float:
    flops: Counter[bool] = Counter()
    for each in report.gemms:
        if each.gemm == "output" and each.parameter and "lm_head" not in each.fqn:
            flops[each.converted] += math.prod(map(int, each.shape))
    return flops[True] / flops.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=WAYS, default="fp8")
    parser.add_argument("--rows", type=int, default=16, help="held out")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    tokens = AutoTokenizer.from_pretrained(args.model)(sample_text(), verbose=False)["input_ids"]
    rows = torch.tensor(tokens, device=device).unfold(0, args.length, args.length)
    seen = rows[:SEEN_ROWS]
    held_out = rows[torch.linspace(SEEN_ROWS, len(rows) - 1, args.rows).long()]

    ways: dict[str, tuple[dict[str, Any], float]] = {}
    advised, everywhere = WAYS[args.format]
    for name, arguments in advised.items():
        batch = {"labels": seen, "use_cache": False}
        advice = fp8_compile.advise(model, seen, kwargs=batch, **arguments)
        ways[name] = advice.options, advice.fp8_share
        print(advice, flush=True)
    ways |= {name: ({"recipe": name}, 1.0) for name in everywhere}

    exact = statistics.mean(losses(model, held_out))
    print(f"\nfloat32's perplexity is {math.exp(exact):.3f}.\n")
    print("| | Perplexity | Least and most | Block FLOPs converted | Forward alone |")
    print("|---|---|---|---|---|")
    redrawn = Redrawn(model)
    rises: dict[str, list[float]] = {name: [] for name in ways}
    for name, (options, share) in ways.items():
        torch.compiler.reset()
        fp8_compile.reset()
        compiled = torch.compile(model, backend="fp8", options=options)
        for seed in range(args.draws):
            redrawn.draw(seed)
            rises[name].append(math.expm1(statistics.mean(losses(compiled, held_out)) - exact))
        cells = [name, mean_and_error(rises[name])]
        cells += [f"{min(rises[name]):+.2%}, {max(rises[name]):+.2%}", f"{share:.1%}"]
        cells += [f"{forward_share(fp8_compile.report()):.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)

    print("\n| Difference, draw by draw | Perplexity | Draws in which it is above zero |")
    print("|---|---|---|")
    for first, second in itertools.combinations(ways, 2):
        gaps = [b - a for a, b in zip(rises[first], rises[second], strict=True)]
        above = sum(gap > 0 for gap in gaps)
        print(f"| {second} less {first} | {mean_and_error(gaps)} | {above} of {len(gaps)} |")
    control = math.expm1(statistics.mean(losses(model, held_out)) - exact)
    print(f"\nIn float32 the last draw moves perplexity by {control:+.4%}.")


if __name__ == "__main__":
    main()
