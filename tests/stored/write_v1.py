"""Wrote the files in v1/, run under release 0.1.0 (commit 2856c37). Do not run it on a later one.

`test_released_files.py` repeats what follows each save, and compares with `results.pt`.
"""

import os
import pickle
from pathlib import Path

import torch
from torch import nn

import fp8_compile
from fp8_compile import Cast, Delayed, Gemm, Recipe

FOLDER = Path(__file__).parent / "v1"
RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8"]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 8, bias=False))


def batch():
    return (torch.arange(256.0).view(8, 32) * 37 % 29 - 14) / 8


def optimizer_for(model):
    return fp8_compile.with_master_weights(torch.optim.AdamW(model.parameters(), lr=1e-3))


def train(model, optimizer):
    for _ in range(2):
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [state["master_weight"].clone() for state in optimizer.state.values()]


def config():
    rows = Cast("e4m3", "row", power_of_two=True)
    return fp8_compile.Config(
        recipe=Recipe.named("delayed", delayed=Delayed(history=16, margin=1)),
        layer_recipes={"2": Recipe(output=Gemm(rows, rows), grad_input=None, grad_weight=None)},
        skip=["9"],
        emulate=True,
        debug_sqnr=True,
    )


def main():
    from fp8_compile.calibration import save_calibration
    from fp8_compile.roofline import Roofline

    results = {}
    model = mlp()
    torch.save(model.state_dict(), FOLDER / "plain.pt")
    (FOLDER / "config.json").write_text(config().to_json())
    compiled = torch.compile(model, backend="fp8", options=dict(config()))
    compiled(4 * batch()).sum().backward()
    (FOLDER / "report.jsonl").write_text(fp8_compile.report().to_jsonl())
    (FOLDER / "report.pickle").write_bytes(pickle.dumps(fp8_compile.report()))
    torch.save(fp8_compile.state_dict(model), FOLDER / "scaling_state.pt")
    optimizer = fp8_compile.with_scaling_state(torch.optim.SGD(model.parameters()), model)
    torch.save(optimizer.state_dict(), FOLDER / "scaling_optimizer.pt")
    results["delayed"] = compiled(batch()).detach()

    advice = fp8_compile.advise(model, batch(), loss_fn=lambda y: y.square().mean(), min_sqnr_db=27)
    (FOLDER / "advice.json").write_text(advice.to_json())
    advised = torch.compile(model, backend="fp8", options=advice.options)
    results["advised"] = advised(batch()).detach()

    for recipe in RECIPES:
        model = fp8_compile.quantize_parameters(mlp(), {"recipe": recipe})
        fp8_compile.export_safetensors(model, FOLDER / f"export_{recipe}")
        results[recipe] = fp8_compile.dequantize_state_dict(model.state_dict())

    model = fp8_compile.quantize_parameters(mlp())
    optimizer = optimizer_for(model)
    train(model, optimizer)
    torch.save(model, FOLDER / "model.pt")
    torch.save([model.state_dict(), optimizer.state_dict()], FOLDER / "training.pt")
    results["pickled"] = model(batch()).detach()
    results["masters"] = train(model, optimizer)

    os.environ["FP8_COMPILE_CALIBRATION"] = str(FOLDER / "calibration.json")
    save_calibration(Roofline("h100", 6e14, 1.1e15, 2.5e12, 3e-6))
    torch.save(results, FOLDER / "results.pt")


if __name__ == "__main__":
    main()
