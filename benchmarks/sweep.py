"""Run small Hugging Face models forward and backward, and see how much of each is in FP8.

The work is counted in an eager run, so a GEMM that never reaches the backend counts against us.
"""

import argparse
import copy
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import fp8_compile
from benchmarks.architectures import ARCHITECTURES, batch_for, build
from benchmarks.models import with_torchao
from fp8_compile.ir.plan import HEAD, ROUTER
from fp8_compile.numerics.accuracy import sqnr_db

LEAST_SHARE = 0.99


class WeightWork(TorchDispatchMode):
    """Counts the FLOPs of each parameter's GEMMs, and of their gradients, from a forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.flops: Counter[tuple[str, str]] = Counter()
        self.made_from = WeakIdKeyDictionary()
        for name, parameter in model.named_parameters():
            if parameter.dim() >= 2:
                self.made_from[parameter] = name

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name, tensors = op.overloadpacket.__name__, [x for x in args if isinstance(x, Tensor)]
        if name in ("mm", "bmm", "addmm", "baddbmm") or "grouped_mm" in name:
            self._count(*tensors[int("add" in name) :][:2])
        elif len(tensors) == 1 and tensors[0] in self.made_from:
            for each in result if isinstance(result, list | tuple) else [result]:
                self.made_from[each] = self.made_from[tensors[0]]
        return result

    def _count(self, left: Tensor, right: Tensor) -> None:
        weight, x = (right, left) if right in self.made_from else (left, right)
        if name := self.made_from.get(weight):
            for gemm, needed_by in (("output", None), ("grad_input", x), ("grad_weight", weight)):
                if needed_by is None or needed_by.requires_grad:
                    self.flops[name, gemm] += 2 * left.numel() * right.shape[-1]


@dataclass(frozen=True)
class Result:
    share: float
    torchao_share: float
    extra_breaks: int
    output_db: float
    gradient_db: float
    set_aside: list[str]


def step(model: nn.Module, running: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, int]:
    """The output, all the gradients in one vector, and the number of graph breaks."""
    torch.compiler.reset()
    counters.clear()
    output = running(**batch)[0]
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, [*trained(model)], direction, materialize_grads=True)
    breaks = sum(counters["graph_break"].values())
    return output.detach(), torch.cat([each.flatten() for each in gradients]), breaks


def trained(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def measure(name: str, backend: Any) -> Result:
    torch.manual_seed(0)
    model = build(name)
    batch = batch_for(name, model)
    with WeightWork(model) as work:
        model(**batch)
    # Dynamo alone has every graph break that Inductor has, short of those that Inductor causes.
    output, gradient, breaks = step(model, torch.compile(model, backend="eager"), batch)
    fp8_compile.reset()
    ours = step(model, backend(model), batch)

    first_names = {id(x): path for path, x in model.named_parameters()}
    outcomes: dict[tuple[str, str], list[bool]] = {}
    set_aside = {}
    for record in fp8_compile.report().gemms:
        if record.parameter:
            path = first_names[id(model.get_parameter(record.parameter))]
            outcomes.setdefault((path, record.gemm), []).append(record.converted)
            if record.reason in (HEAD, ROUTER):
                set_aside[path] = record.fqn.rpartition(".")[2]
    flops = {key: count for key, count in work.flops.items() if key[0] not in set_aside}
    peer = with_torchao(copy.deepcopy(model), "tensorwise", emulate=True)
    swapped = {
        f"{path}.weight" for path, m in peer.named_modules() if type(m).__name__ == "Float8Linear"
    }
    total = sum(flops.values())
    return Result(
        sum(count for key, count in flops.items() if all(outcomes.get(key, [False]))) / total,
        sum(count for (path, _), count in flops.items() if path in swapped) / total,
        ours[2] - breaks,
        sqnr_db(output, ours[0]),
        sqnr_db(gradient, ours[1]),
        sorted(set(set_aside.values())),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--recipe", default="tensorwise")
    args = parser.parse_args()
    options = {"recipe": args.recipe, "emulate": True}
    print("| Model | Kind | In FP8 | torchao | Extra breaks | Output, dB | Gradients, dB | Kept |")
    print("|---|---|---|---|---|---|---|---|")
    failed = False
    for name in args.models:
        try:
            found = measure(name, lambda m: torch.compile(m, backend="fp8", options=options))
        except Exception:
            traceback.print_exc()
            failed, cells = True, ["crashed"]
        else:
            failed |= found.share < LEAST_SHARE or found.extra_breaks > 0
            cells = [f"{found.share:.1%}", f"{found.torchao_share:.1%}", str(found.extra_breaks)]
            cells += [f"{found.output_db:.1f}", f"{found.gradient_db:.1f}"]
            cells.append(", ".join(found.set_aside))
        print(f"| {name} | {ARCHITECTURES[name][0]} | {' | '.join(cells)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
