"""Fine-tune SmolLM2 on real text with the code generated for a GPU, beside the emulation.

With an FP8 GPU the whole model trains on it, and is timed beside bfloat16 and torchao. Without
one, the last few layers train on the H100's code, which runs in Triton's interpreter.
"""

import argparse
import copy
import statistics
import sys
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fp8_compile
from benchmarks.step_time import backend_for
from fp8_compile.backend import fp8
from fp8_compile.cli.checks import SAME_FP8_VALUES_DB
from fp8_compile.cli.hugging_face import sample_text
from fp8_compile.diagnostics.records import headline
from fp8_compile.hardware.calibrate import mean_seconds
from fp8_compile.hardware.targets import detect
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.recipes import RECIPE_NAMES
from fp8_compile.verify import verdicts
from tests.support import stand_in

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, EMULATION, PLAIN = "generated code", "emulation", "unconverted"
Compile = Callable[[nn.Module], Callable[..., Any]]


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)  # of the first steps, each in one vector


def train(model: Any, compile: Compile, batches: Tensor, args: argparse.Namespace) -> Run:
    """AdamW on float32 weights; the model computes in `args.dtype`, under autocast."""
    model, run, device = copy.deepcopy(model).requires_grad_(False), Run(), batches.device
    layers = model.model.layers[-args.layers :] if args.layers else model.model.layers
    (layers if args.layers else model).requires_grad_(True)
    for layer in layers:  # they share one graph
        layer.forward = compile(copy.copy(layer)).__call__  # a module would become its child
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.lr)
    for index, batch in enumerate(batches):

        def forward_and_backward(batch: Tensor = batch) -> None:
            with torch.autocast(device.type, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            run.losses.append(loss.item())

        run.seconds.append(mean_seconds(forward_and_backward, device))
        if index < 3:
            run.gradients.append(torch.cat([p.grad.flatten() for p in layers.parameters()]).cpu())
        optimizer.step()
        optimizer.zero_grad()
    return run


def _ways(device: torch.device, recipe: str) -> dict[str, Compile]:
    if device.type == "cpu":
        from tests.support.backends import Interpreted

        run = uuid.uuid4().hex  # its layers share their verdicts, and no other run does
        # The emulation runs among the same kernels of Inductor's, and so sees the same operands.
        return {
            OURS: lambda layer: Interpreted(layer, recipe=recipe, verify=True, identity=run),
            EMULATION: lambda layer: Interpreted(layer, recipe=recipe, emulate=True),
            PLAIN: lambda layer: layer,
        }

    def as_way(way: str) -> Compile:
        def compile(layer: nn.Module) -> Callable[..., Any]:
            backend, options = backend_for(layer, way, device)
            return torch.compile(layer, backend=backend, **options)

        return compile

    emulated = {"recipe": recipe, "flavor": detect(device).usual_flavor, "emulate": True}
    ways = {
        OURS: as_way(f"fp8_compile:{recipe}"),
        EMULATION: lambda layer: torch.compile(layer, backend=fp8, options=emulated),
        PLAIN: as_way("inductor"),
    }
    if not find_spec("torchao"):
        print("torchao is not installed, and is left out.")
        return ways
    return ways | {"torchao": as_way("torchao:tensorwise")}  # last: it changes Inductor


def _arguments(has_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama's name, or its folder")
    parser.add_argument("--recipe", default="tensorwise", choices=RECIPE_NAMES)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--layers", type=int, default=0 if has_gpu else 2, help="0 for all")
    parser.add_argument("--steps", type=int, default=12 if has_gpu else 3)
    parser.add_argument("--rows", type=int, default=4 if has_gpu else 1)
    parser.add_argument("--length", type=int, default=2048 if has_gpu else 128)
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


def _batches(args: argparse.Namespace) -> Tensor:
    """Python's documentation, from the start again if it runs out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = torch.tensor(tokenizer(sample_text(), verbose=False)["input_ids"])
    positions = torch.arange(args.steps * args.rows * args.length) % len(text)
    return text[positions].view(args.steps, args.rows, args.length)


def mismatches(runs: dict[str, Run], has_gpu: bool) -> list[str]:
    """Prints the comparison, and returns what is wrong.

    Interpreted, both runs must have had the same FP8 values. A GPU accumulates in another order,
    which changes some roundings and then more; it must be as accurate as the emulation, to 3 dB.
    """
    ours, emulation, plain, found = runs[OURS], runs[EMULATION], runs[PLAIN], []
    print(f"\n| Step | {' | '.join(f'Loss, {name}' for name in runs)} |")
    print(f"|{'---|' * (len(runs) + 1)}")
    for step, losses in enumerate(zip(*(run.losses for run in runs.values()), strict=True)):
        print(f"| {step + 1} | {' | '.join(f'{loss:.4f}' for loss in losses)} |")
        if not abs(ours.losses[step] / emulation.losses[step] - 1) < (1e-2 if has_gpu else 1e-4):
            found.append(f"Step {step + 1}: the loss is not the emulation's.")
    print("\n| Step | Gradients against the emulation's, dB | Against the unconverted model's |")
    print("|---|---|---|")
    for step, gradient in enumerate(ours.gradients):
        emulated, exact = emulation.gradients[step], plain.gradients[step]
        agreement, accuracy = sqnr_db(emulated, gradient), sqnr_db(exact, gradient)
        print(f"| {step + 1} | {agreement:.1f} | {accuracy:.1f} |")
        is_as_accurate = accuracy > sqnr_db(exact, emulated) - 3
        if not (is_as_accurate if has_gpu else agreement > SAME_FP8_VALUES_DB):
            found.append(f"Step {step + 1}: the gradients are not the emulation's.")
    return found


def main() -> int:
    has_gpu = torch.cuda.is_available() and detect(torch.device("cuda")).native
    args, device = _arguments(has_gpu), torch.device("cuda" if has_gpu else "cpu")
    if stand_in.IS_ACTIVE:
        from tests.support.stand_in.process import replace_cudnn

        replace_cudnn()
    warnings.filterwarnings("ignore", "At these sizes FP8 is modelled")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model, batches, runs = model.to(device).train(), _batches(args).to(device), {}
    print(f"On {torch.cuda.get_device_name() if has_gpu else 'the CPU, interpreting H100 code'}.")
    for name, compile in _ways(device, args.recipe).items():
        torch.compiler.reset()
        fp8_compile.reset()
        runs[name] = train(model, compile, batches, args)
        if not stand_in.IS_ACTIVE:  # now, in case a later way fails or runs out of time
            losses = " ".join(f"{loss:.4f}" for loss in runs[name].losses)
            print(f"{name}: losses {losses}", flush=True)
        if name in (OURS, EMULATION):
            gemms = fp8_compile.report().gemms
            print(f"{name}: {headline(gemms)}")
            if not any(g.converted for g in gemms):
                sys.exit("Nothing ran in FP8, so there is nothing to compare.")
    notices = fp8_compile.report().kernel_notices
    print(
        f"{len(verdicts.outcomes)} kernels and kinds of vendor GEMM were checked at first launch."
    )
    if notices or not verdicts.outcomes:
        sys.exit("\n".join(notices) or "The first-launch check did not run.")
    if stand_in.IS_ACTIVE:
        print("The stand-in has no values or times to compare.")
        return 0
    found = mismatches(runs, has_gpu)
    if has_gpu and args.steps > 3:
        print(f"\nForward and backward, timed on {torch.cuda.get_device_name()}:")
        for name, run in runs.items():
            print(f"{name}: {1e3 * statistics.median(run.seconds[3:]):.1f} ms")
    print(*found or ["The generated code matches the emulation."], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
