"""What memory="lowest" costs: the gradients of one block against float32's, emulated on the CPU."""

import statistics

import torch

from benchmarks.models import Block
from fp8_compile.numerics.accuracy import sqnr_db


def main() -> None:
    torch.manual_seed(0)
    model, x = Block(256, 4, 2, 896), torch.randn(1, 512, 256, requires_grad=True)
    grad, inputs = torch.randn_like(x), [x, *model.parameters()]
    exact = torch.autograd.grad(model(x), inputs, grad)
    print("| Recipe | memory | Mean SQNR, dB | Worst |\n|---|---|---|---|")
    for recipe in ("tensorwise", "rowwise"):
        for memory in ("balanced", "lowest"):
            options = {"recipe": recipe, "memory": memory, "emulate": True}
            output = torch.compile(model, backend="fp8", options=options)(x)
            sqnrs = list(map(sqnr_db, exact, torch.autograd.grad(output, inputs, grad)))
            print(f"| {recipe} | {memory} | {statistics.mean(sqnrs):.1f} | {min(sqnrs):.1f} |")


if __name__ == "__main__":
    main()
