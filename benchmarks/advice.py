"""Held-out perplexity of a pretrained model under `advise`'s options, and under one recipe.

`advise` sees the first rows of Python's documentation. The held-out rows are spread over the rest.
"""

import argparse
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
RESERVES = {"advised": None, "advised, reserve=1/30": 1 / 30}


@torch.no_grad()
def losses(model: nn.Module, rows: Tensor) -> list[float]:
    return [model(row, labels=row, use_cache=False).loss.item() for row in rows.split(1)]


def forward_share(report: fp8_compile.Report) -> float:
    flops: Counter[bool] = Counter()
    for each in report.gemms:
        if each.gemm == "output" and each.parameter and "lm_head" not in each.fqn:
            flops[each.converted] += math.prod(map(int, each.shape))
    return flops[True] / flops.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=32, help="held out")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    tokens = AutoTokenizer.from_pretrained(args.model)(sample_text(), verbose=False)["input_ids"]
    rows = torch.tensor(tokens, device=device).unfold(0, args.length, args.length)
    seen = rows[:SEEN_ROWS]
    held_out = rows[torch.linspace(SEEN_ROWS, len(rows) - 1, args.rows).long()]

    ways: dict[str, tuple[dict[str, Any], float, float]] = {}
    for name, reserve in RESERVES.items():
        batch = {"labels": seen, "use_cache": False}
        advice = fp8_compile.advise(model, seen, kwargs=batch, reserve=reserve)
        seconds = advice.modelled_seconds
        speeds = {way: seconds["high precision"] / each for way, each in seconds.items()}
        ways[name] = advice.options, advice.fp8_share, speeds["advised"]
        print(advice, flush=True)
    ways |= {name: ({"recipe": name}, 1.0, speeds[name]) for name in ("tensorwise", "rowwise")}

    exact = losses(model, held_out)
    print(f"\nfloat32's perplexity is {math.exp(statistics.mean(exact)):.3f}.\n")
    print("| | Perplexity | Standard error | Block FLOPs in FP8 | Forward alone | Modelled speed |")
    print("|---|---|---|---|---|---|")
    for name, (options, share, speed) in ways.items():
        torch.compiler.reset()
        fp8_compile.reset()
        found = losses(torch.compile(model, backend="fp8", options=options), held_out)
        gaps = [ours - theirs for ours, theirs in zip(found, exact, strict=True)]
        cells = [name, f"{math.expm1(statistics.mean(gaps)):+.2%}"]
        cells += [f"{statistics.stdev(gaps) / math.sqrt(len(gaps)):.2%}", f"{share:.1%}"]
        cells += [f"{forward_share(fp8_compile.report()):.1%}", f"{speed:.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
