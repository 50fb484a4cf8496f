"""Fine-tune distilgpt2 on Python's own documentation, in high precision and then in FP8."""

import argparse
import copy
import logging
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_compile


def batches(tokenizer, steps: int, batch_size: int, length: int) -> torch.Tensor:
    text = "\n\n".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - length, (steps, batch_size, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


def train(model, data: torch.Tensor, label: str, console: Console) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses = []
    for tokens in track(data, description=label, console=console):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--recipe", default="auto")
    parser.add_argument("--flavor", default="ocp")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--html", type=Path, help="measure each step, and write the report here")
    args = parser.parse_args()
    try:
        # On a GPU, `auto` would otherwise leave a model this small in high precision.
        options = dict(fp8_compile.Config(recipe=args.recipe, flavor=args.flavor, policy="all"))
    except fp8_compile.Fp8Error as error:
        sys.exit(str(error))

    console, start = Console(), time.perf_counter()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    data = batches(tokenizer, args.steps, args.batch_size, args.length).to(device)
    # `eval` turns dropout off, so that the two runs differ in precision alone.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).eval()

    exact = train(copy.deepcopy(model), data, "float32", console)
    logging.getLogger("fp8_compile.sqnr").setLevel(logging.WARNING)  # the page shows it better
    compiled = torch.compile(
        model, backend="fp8", options=options | {"debug_sqnr": bool(args.html)}
    )
    fp8 = train(compiled, data, f"{args.recipe} (the first step compiles)", console)

    report = fp8_compile.report()
    print(report)
    losses = Table("step", "float32 loss", f"{args.recipe} loss", box=None)
    for number, pair in enumerate(zip(exact, fp8, strict=True), 1):
        losses.add_row(str(number), *(f"{loss:.4f}" for loss in pair))
    means = statistics.mean(exact), statistics.mean(fp8)
    losses.add_row("mean", *(f"{mean:.4f}" for mean in means))
    console.print(losses)
    blocks = [gemm for gemm in report.gemms if gemm.parameter and "lm_head" not in gemm.fqn]
    print(f"{sum(gemm.converted for gemm in blocks)} of {len(blocks)} block GEMMs in FP8.")
    print(f"Mean loss {means[1] / means[0] - 1:+.2%} against float32.")
    print(f"Took {time.perf_counter() - start:.0f} s on {device}.")
    if args.html:
        # As it would train on a GPU.
        model, tokens = model.bfloat16(), data.new_zeros(32, model.config.max_position_embeddings)
        target, batch = "h100" if args.flavor == "ocp" else "mi300x", {"use_cache": False}
        explained = fp8_compile.explain(model, tokens, target=target, options=options, kwargs=batch)
        args.html.write_text(report.to_html(explained))


if __name__ == "__main__":
    main()
