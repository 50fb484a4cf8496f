"""How far a token's log-probability on SmolLM2 moves when the rest of its batch changes."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import fp8_compile
from benchmarks.finetune import MODEL
from fp8_compile.cli.hugging_face import sample_text
from tests.support.backends import quick_backend

LENGTH = 64
RECIPES = ["auto", "rowwise", "tensorwise", "speculative"]


@torch.no_grad()
def changes(model: Callable[..., Any]) -> tuple[float, float]:
    """The mean change in the first row, when the other row changes, and when later tokens do."""
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(sample_text()[:4000])["input_ids"]
    own, other, third = torch.tensor(ids[: 3 * LENGTH]).view(3, LENGTH)
    half = LENGTH // 2

    def scores(*rows: Tensor) -> Tensor:
        logits = model(input_ids=torch.stack(rows), use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(1, rows[0][1:, None])

    usual = scores(own, other)
    beside = scores(own, third) - usual
    before = (scores(torch.cat([own[:half], third[half:]]), other) - usual)[: half - 1]
    return beside.abs().mean().item(), before.abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    recipes = parser.parse_args().recipes
    print("| Stored and run under | When another row changes | When later tokens change |")
    print("|---|---|---|")
    for recipe in recipes:
        torch.compiler.reset()
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        fp8_compile.quantize_parameters(model, {"recipe": recipe})
        for block in model.model.layers:
            block.compile(backend=quick_backend(recipe=recipe))
        print("| `{}` | {:.2g} | {:.2g} |".format(recipe, *changes(model)), flush=True)


if __name__ == "__main__":
    main()
