"""Wrote the files in v1_experts/, run under release 0.1.0 (commit c622a1f). Do not run it on a
later one.

`test_released_files.py` repeats what follows each save, and compares with `results.pt`.
"""

import hashlib
from pathlib import Path

import torch
from torch import nn

import fp8_compile

FOLDER = Path(__file__).parent / "v1_experts"
# Each recipe, and whether its stack is kept as [expert, input, output].
STORED = {"tensorwise": False, "rowwise": False, "blockwise": True, "mxfp8": False}
# Experts share 1024 steps: 3 leave a quarter of them unused, and 128 keep only 8 each.
EXPERT_COUNTS = [3, 128]
TOKENS = torch.arange(12).view(1, 12) * 5 % 8


def pattern(*shape):
    """Values in [-1, 1] that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 101 / 50 - 1).view(shape)


class Experts(nn.Module):
    def __init__(self, count=3, depth=40, width=24, transposed=False):
        super().__init__()
        # Of different sizes, so that one expert's scale on another would show.
        weight = pattern(count, width, depth) * (1 + torch.arange(count) % 7 / 3)[:, None, None]
        self.weight = nn.Parameter(weight.mT.contiguous() if transposed else weight)
        self.count, self.depth, self.transposed = count, depth, transposed

    def forward(self, x):
        return torch.bmm(x, self.weight if self.transposed else self.weight.mT)


def stored_experts(recipe):
    model = Experts(depth=136, transposed=STORED[recipe])  # a whole block, and part of one
    return fp8_compile.quantize_parameters(model, {"recipe": recipe})


def step(model, run, gains=1.0):
    """The output and the input's gradient."""
    x = (pattern(model.count, 2, model.depth) * gains).requires_grad_()
    output = run(x)
    output.backward(pattern(*output.shape) * gains)
    return [output.detach(), x.grad]


def optimizer_for(model):
    return fp8_compile.with_master_weights(torch.optim.AdamW(model.parameters(), lr=1e-3))


def train(model, optimizer):
    for _ in range(2):
        step(model, model)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.state[model.weight]["master_weight"].clone()


def digests(model):
    """A hash of the values of each parameter, which is smaller than they are."""
    state = fp8_compile.dequantize_state_dict(model.state_dict())
    return {k: hashlib.sha256(x.float().numpy().tobytes()).hexdigest() for k, x in state.items()}


def write_stored_experts(results):
    for recipe in STORED:
        model = stored_experts(recipe)
        torch.save(model.state_dict(), FOLDER / f"stored_{recipe}.pt")
        results[f"{recipe} values"] = digests(model)
        compiled = torch.compile(model, backend="fp8", options={"recipe": recipe})
        results[f"{recipe} step"] = step(model, compiled)

    model = fp8_compile.quantize_parameters(Experts(depth=16, width=16))
    train(model, optimizer := optimizer_for(model))
    torch.save([model.state_dict(), optimizer.state_dict()], FOLDER / "training.pt")
    results["masters"] = train(model, optimizer)


def write_histories(results):
    for count in EXPERT_COUNTS:
        torch.compiler.reset()
        model = Experts(count, 16, 16)
        compiled = torch.compile(model, backend="fp8", options={"recipe": "delayed"})
        for number in range(10):  # each expert has its peak at another step
            gains = 1.3 + (torch.arange(count) * 3 + number) % 11 * 0.37
            step(model, compiled, gains[:, None, None])
        torch.save(fp8_compile.state_dict(model), FOLDER / f"delayed_{count}.pt")
        results[f"delayed {count}"] = step(model, compiled)


def write_export(results):
    from tests.support.published import fresh, moe_config

    torch.manual_seed(0)
    model = fresh(moe_config(vocab_size=8, num_experts=2))
    fp8_compile.quantize_parameters(model, {"recipe": "blockwise"})
    fp8_compile.export_safetensors(model, FOLDER / "export_fp8", layout="fp8")
    results["export values"] = digests(model)
    results["export logits"] = model(TOKENS).logits.detach()


def main():
    FOLDER.mkdir()
    results = {}
    for write in (write_stored_experts, write_histories, write_export):
        write(results)
    torch.save(results, FOLDER / "results.pt")


if __name__ == "__main__":
    main()
