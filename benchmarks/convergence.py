"""Train a small Llama or Mixtral from scratch under each recipe, and compare it with float32.

The text is Python's own documentation, a byte a token unless a tokenizer is named. Runs of one seed
share their initial weights and batches, so each is compared with the float32 run of that seed.
"""

import argparse
import functools
import json
import math
import platform
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import options_of
from fp8_compile.cli.hugging_face import sample_text
from fp8_compile.numerics.recipes import RECIPE_NAMES

BASELINE = "float32"
# Training amplifies any difference. This run is in float32 too, from initial weights that are off
# by as much as one rounding to e4m3. It shows how large a gap means nothing.
CONTROL = "control"
BATCH, LENGTH = 16, 64
Runs = dict[str, list[dict[str, Any]]]


@functools.cache
def corpus(tokenizer_name: str | None) -> tuple[Tensor, Tensor, int]:
    """Training rows, validation rows, and the size of the vocabulary."""
    text, vocabulary = list(sample_text().encode()), 256
    if tokenizer_name:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
        text, vocabulary = tokenizer.encode(sample_text(), verbose=False), len(tokenizer)
    rows = torch.tensor(text).unfold(0, LENGTH + 1, LENGTH)
    is_held_out = torch.arange(len(rows)) // BATCH % 12 == 0
    held_out = rows[is_held_out]
    return rows[~is_held_out], held_out[: len(held_out) // BATCH * BATCH], vocabulary


class LanguageModel(nn.Module):
    """Gives the loss, so that the graph holds the cross-entropy as well as the head."""

    def __init__(self, width: int, layers: int, vocabulary: int, experts: int = 0) -> None:
        super().__init__()
        # Two experts for each token, of half the size, take the arithmetic of the dense MLP.
        mixture = {"num_local_experts": experts, "num_experts_per_tok": 2} if experts else {}
        config = AutoConfig.for_model(
            "mixtral" if experts else "llama",
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=3 * width // (2 if experts else 1),
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=4,
            use_cache=False,
            **mixture,
        )
        self.model = AutoModelForCausalLM.from_config(config)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.model(rows[:, :-1].contiguous()).logits
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def validate(model: nn.Module, rows: Tensor) -> float:
    return statistics.mean(model(batch).item() for batch in rows.split(BATCH))


def _options(way: str, layers: int) -> dict[str, Any]:
    """With "+last", the last 15% of the blocks stay in high precision, as NVIDIA keeps them."""
    kept = math.ceil(0.15 * layers) if way.endswith("+last") else 0
    skip = [f"*.layers.{index}.*" for index in range(layers - kept, layers)]
    return options_of(way.removesuffix("+last")) | {"skip": skip}


def train(way: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation, vocabulary = corpus(args.tokenizer)
    validation = validation.to(device)
    torch.manual_seed(seed)
    model = running = LanguageModel(args.width, args.layers, vocabulary, args.experts).to(device)
    if way == CONTROL:
        for weight in model.parameters():
            weight.data = (weight.data * 256).to(torch.float8_e4m3fn).float() / 256
    elif way != BASELINE:
        running = torch.compile(model, backend="fp8", options=_options(way, args.layers))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.95), fused=True)

    def rate(step: int) -> float:
        return min((step + 1) * 10 / args.steps, (1 + math.cos(math.pi * step / args.steps)) / 2)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    curve = []
    for step, picked in enumerate(torch.randint(len(training), (args.steps, BATCH)), 1):
        running(training[picked].to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % max(args.steps // 8, 1) == 0 or step == args.steps:
            curve.append([step, validate(running, validation)])
    return {"seed": seed, "curve": curve, "loss_in_float32": validate(model, validation)}


def final_losses(runs: Runs, way: str) -> list[float]:
    return [run["curve"][-1][1] for run in runs[way]]


def table(runs: Runs) -> str:
    exact = final_losses(runs, BASELINE)
    lines = [
        "| Run | Validation loss | Spread over seeds | Mean gap | Gap of each seed "
        "| Mean gap, validated in float32 |",
        "|---|---|---|---|---|---|",
    ]
    for way in runs:
        losses = final_losses(runs, way)
        gaps = [loss / base - 1 for loss, base in zip(losses, exact, strict=True)]
        plain = [r["loss_in_float32"] / base - 1 for r, base in zip(runs[way], exact, strict=True)]
        mean = statistics.mean(losses)
        cells = [way, f"{mean:.4f}", f"{(max(losses) - min(losses)) / mean:.2%}"]
        cells += [f"{statistics.mean(gaps):+.2%}", ", ".join(f"{gap:+.2%}" for gap in gaps)]
        lines.append(f"| {' | '.join(cells)} | {statistics.mean(plain):+.2%} |")
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    curves = {way: torch.tensor([run["curve"] for run in each]) for way, each in runs.items()}
    steps, exact = curves[BASELINE][0, :, 0], curves[BASELINE][..., 1]
    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    spread = 100 * (exact / exact.mean(0) - 1)
    gaps.fill_between(steps, spread.amin(0), spread.amax(0), color="0.9", label="float32's seeds")
    for way, curve in curves.items():
        style = {BASELINE: "k-", CONTROL: "k:"}.get(way, "-")
        losses.plot(steps, curve[..., 1].mean(0), style, label=way, linewidth=1.2)
        gaps.plot(steps, 100 * (curve[..., 1] / exact - 1).mean(0), style, linewidth=1.2)
    losses.set(xlabel="step", ylabel="validation loss, mean over seeds")
    gaps.set(xlabel="step", ylabel="mean gap to float32, %")
    losses.legend(frameon=False)
    gaps.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ways = [CONTROL, *RECIPE_NAMES, "nvfp4+last"]
    parser.add_argument("recipes", nargs="*", default=ways, help="NAME, NAME+head or NAME+last")
    parser.add_argument("--tokenizer", help="a Hub name or a folder, for a real vocabulary")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=0, help="how many, for a Mixtral")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--out", type=Path, default=Path("build/convergence"), help="a folder")
    args = parser.parse_args()
    settings = {name: each for name, each in vars(args).items() if name not in ("recipes", "out")}
    settings |= {"python": platform.python_version(), "torch": torch.__version__}
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "convergence.json"
    earlier = json.loads(results.read_text()) if results.exists() else {}
    runs: Runs = earlier["runs"] if earlier.get("settings") == settings else {}
    for way in (BASELINE, *args.recipes):
        if way not in runs:  # an interrupted benchmark goes on from here
            torch.compiler.reset()
            runs[way] = [train(way, seed, args) for seed in range(args.seeds)]
            results.write_text(json.dumps({"version": 1, "settings": settings, "runs": runs}))
            print(way, final_losses(runs, way), file=sys.stderr, flush=True)
    print(table(runs))
    plot(runs, args.out / "convergence.png")


if __name__ == "__main__":
    main()
