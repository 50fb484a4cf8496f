"""The default's scales on a pretrained mixture's experts: what they lose, and how often they move.

The model runs in bfloat16 on Python's documentation, and its weights stay as they are. Compare
the speed model's `EXPERT_MISSES`.
"""

import argparse
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from fp8_compile.cli.hugging_face import sample_text
from fp8_compile.numerics import auto, casting, reference, trials
from fp8_compile.numerics.formats import FORMATS
from fp8_compile.numerics.layouts import EXPONENT_STEPS, Groups, Layout
from fp8_compile.numerics.recipes import GEMMS, Recipe

OURS, ROWWISE = auto.EXPERTS.recipe, Recipe.named("rowwise")
ROLES = ("input", "grad_output")


@dataclass
class Call:
    """The operands of one `grouped_mm`, with the weight as [experts, inputs, outputs]."""

    input: Tensor
    weight: Tensor
    ends: Tensor
    grad_output: Tensor

    def by_expert(self) -> Tensor:
        """The amaxes for each of the `ROLES`, and then the numbers of rows."""
        groups = Groups(len(self.ends), 1, is_even=False)
        amaxes = [casting.amax(getattr(self, role), None, self.ends, groups)[:-1] for role in ROLES]
        return torch.stack([*amaxes, F.pad(self.ends, (1, 0)).diff()])

    def sqnrs_db(self, gemm: str, by_token: bool) -> list[float]:
        """Under `OURS` and under `ROWWISE`."""
        left, right = {
            "output": (self.input, self.weight),
            "grad_input": (self.grad_output, self.weight.mT),
            "grad_weight": (self.grad_output.t(), self.input),
        }[gemm]
        operands = [(a, b) for a, b in trials.products(left, right, self.ends) if a.numel()]
        pairs = [_layouts(recipe, gemm) for recipe in (OURS, ROWWISE)]
        return [*trials.sqnrs_db(operands, pairs, by_token).values()]


def _layouts(recipe: Recipe, gemm: str) -> trials.Pair:
    a, b = (Layout.of(cast, recipe, "ocp") for cast in recipe.casts(gemm).values() if cast)
    return a, b


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: list[tuple[Tensor, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (F.grouped_mm, torch._grouped_mm):
            self.seen.append((args[0].detach(), args[1], kwargs["offs"], result))
        return result


def step(model: PreTrainedModel, tokens: Tensor) -> list[Call]:
    embedded = model.get_input_embeddings()(tokens).requires_grad_()
    with _Recorder() as recorder:
        loss = model(inputs_embeds=embedded, labels=tokens, use_cache=False).loss
    gradients = torch.autograd.grad(loss, [result for *_, result in recorder.seen])
    return [Call(*seen[:3], dy) for seen, dy in zip(recorder.seen, gradients, strict=True)]


def print_misses(seen: Tensor) -> None:
    """`seen` has `Call.by_expert` for each step and call. Calls alternate between two stacks."""
    print("| Operand | Scale | Rows cast again, in a layer's first stack | In its second |")
    print("|---|---|---|---|")
    *amaxes, rows = seen.unflatten(1, (-1, 2)).unbind(3)
    for (role, own), rounding in itertools.product(zip(ROLES, amaxes, strict=True), EXPONENT_STEPS):
        is_miss = reference.scale(own, FORMATS["e4m3fn"], rounding).diff(dim=0) != 0
        shares = (is_miss * rows[1:]).sum((0, 1, 3)) / rows[1:].sum((0, 1, 3))
        print(f"| {role} | {rounding} | {' | '.join(f'{share:.0%}' for share in shares)} |")


def print_sqnrs(calls: list[Call]) -> None:
    print("| GEMM | Mean SQNR | `rowwise`'s | Most below it | The same, with rows alike |")
    print("|---|---|---|---|---|")
    for gemm in GEMMS:
        whole, alike = (torch.tensor([x.sqnrs_db(gemm, by) for x in calls]) for by in (False, True))
        cells = *whole.mean(0), whole.diff().max(), alike.diff().max()
        print(f"| {gemm} | {' | '.join(f'{cell:.1f} dB' for cell in cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rows", type=int, default=4, help="of 256 tokens, in a step")
    # The default model's 11 and 47 have the gradients with the longest tails.
    parser.add_argument("--stacks", type=int, nargs="+", default=[0, 11, 22, 47], help="for SQNRs")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, experts_implementation="grouped_mm"
    ).requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(args.model)(sample_text(), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, 256, 256)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    seen = []
    for batch in rows[order].split(args.rows)[: args.steps]:
        calls = step(model, batch)
        seen.append(torch.stack([call.by_expert() for call in calls]))
    print_misses(torch.stack(seen))
    print()
    print_sqnrs([calls[index] for index in args.stacks])


if __name__ == "__main__":
    main()
