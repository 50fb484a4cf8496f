"""Time each cast kernel against a plain copy, and one linear over several shapes, as JSON."""

import argparse
import functools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from benchmarks.roofline import PUBLISHED, speedup
from benchmarks.step_time import compiled
from fp8_compile import pipeline
from fp8_compile.diagnostics.calibrate import seconds
from fp8_compile.graph import ops
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.numerics.recipes import SCALE_BLOCKS
from fp8_compile.roofline import PRESETS, name_of
from fp8_compile.targets import detect


def casts(device: torch.device, size: int) -> Iterator[dict[str, Any]]:
    """Both layouts from one read, which moves as many bytes as copying the matrix does."""
    target, x = detect(device), torch.randn(size, size, dtype=torch.bfloat16, device=device)
    copy = torch.empty_like(x)
    copy_seconds = seconds(lambda: copy.copy_(x), device)
    backend = pipeline.operator_backend(target)
    for granularity in SCALE_BLOCKS:
        rounding = "ceil" if granularity == "mx" else "pow2"
        layout = Layout(format_for("e4m3", target.usual_flavor), granularity, rounding)
        scale = torch.ones([size] if granularity == "row" else [], device=device)
        scales = [] if layout.has_block_scales else [scale, scale]
        layouts = join_layouts([layout, replace(layout, transposed=True)])
        torch.compiler.reset()
        cast = torch.compile(lambda *arguments: ops.cast(*arguments), backend=backend)
        taken = seconds(functools.partial(cast, x, scales, layouts), device)
        yield {"cast": granularity, "share_of_copy_bandwidth": copy_seconds / taken}


def step_seconds(shape: tuple[int, int, int], way: str, recipe: str, device: torch.device) -> float:
    tokens, depth, width = shape
    with device:
        layer = nn.Linear(depth, width, bias=False, dtype=torch.bfloat16)
        x = torch.randn(tokens, depth, dtype=torch.bfloat16, requires_grad=True)
        grad = torch.randn(tokens, width, dtype=torch.bfloat16)
    torch.compiler.reset()
    run = compiled(layer, way, recipe, device)
    return seconds(lambda: torch.autograd.grad(run(x), [x, layer.weight], grad), device)


def linears(device: torch.device, shrink: int) -> Iterator[dict[str, Any]]:
    chip = name_of(detect(device))
    for recipe, (tokens, depth, width), _ in PUBLISHED:
        shape = tokens // shrink, depth // shrink, width // shrink
        bf16, fp8 = (
            step_seconds(shape, way, recipe, device) for way in ("inductor", "fp8_compile")
        )
        modelled = speedup(chip, recipe, shape) if chip in PRESETS else None
        yield {"linear": shape, "recipe": recipe, "speedup": bf16 / fp8, "modelled": modelled}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    device = parser.parse_args().device
    shrink = 1 if device.type == "cuda" else 128
    for rows in (casts(device, 16384 // shrink), linears(device, shrink)):
        for row in rows:
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
