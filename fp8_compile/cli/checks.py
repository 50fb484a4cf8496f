"""The checks of `doctor`: our casts byte for byte, and a layer of each recipe."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fp8_compile.backend import fp8
from fp8_compile.compiler import operator_backend
from fp8_compile.config import Config
from fp8_compile.errors import Fp8Warning
from fp8_compile.hardware.targets import detect
from fp8_compile.ir import ops
from fp8_compile.numerics import trials
from fp8_compile.numerics.accuracy import sqnr_db
from fp8_compile.numerics.formats import format_for
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import GEMMS, RECIPE_NAMES, Cast, Recipe
from fp8_compile.verify import verdicts
from fp8_compile.verify.trials import first_line

# One bfloat16 rounding is 55 dB down, and FP8 itself 28. Tensor cores accumulate in fewer bits
# than float32, which lies between.
SAME_FP8_VALUES_DB = 45


@dataclass(frozen=True)
class Check:
    device: str
    name: str
    passed: bool
    found: str
    is_worked_around: bool = False  # so that its failure costs only speed


def run(device: torch.device) -> list[Check]:
    """The results as a program would get them, and then what the first-launch check found."""
    with verdicts.afresh() as outcomes, warnings.catch_warnings():
        warnings.simplefilter("ignore", Fp8Warning)
        checks: list[Check] = []
        for name, check in [("casts", _casts)] * detect(device).native + [("GEMMs", _recipes)]:
            try:
                checks += check(device)
            except Exception as error:  # a missing compiler or a driver's refusal is a finding too
                checks.append(Check(str(device), name, False, first_line(error)))
    if passed := sum(not each.notice for each in outcomes):
        found = f"{passed} kernels and kinds of vendor GEMM gave the results of plain operators"
        checks.append(Check(str(device), "first launches", True, found))
    failed = (each.notice for each in outcomes if each.notice)
    return checks + [Check(str(device), "first launch", False, why, True) for why in failed]


def _casts(device: torch.device) -> Iterator[Check]:
    """Nearly every bfloat16 value: the first-launch check makes up no ties and no subnormals."""
    target, amax = detect(device), torch.tensor(606.1)
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).nan_to_num(0, 0, 0)
    x, backend = x.reshape(256, 256)[:250, 3:], operator_backend(target, verify=True)
    scalings = "tensor exact", "1x128 pow2", "128x128 pow2", "mx ceil"
    for name in (format_for(family, target.usual_flavor).name for family in ("e4m3", "e5m2")):
        layouts = [f"{name} {each} N 128x128, {name} {each} T 128x128" for each in scalings]
        kernels = torch.compile(_cast, backend=backend, fullgraph=True)
        both = kernels(x.to(device), amax.to(device), layouts), _cast(x, amax, layouts)
        ours, wanted = (torch.cat([y.cpu().flatten().view(torch.uint8) for y in z]) for z in both)
        wrong = int((ours != wanted).sum())
        found = f"{wrong} bytes differ from the reference"
        yield Check(str(device), f"casts to {name}", not wrong, found)


def _cast(x: Tensor, amax: Tensor, layouts: list[str]) -> list[Tensor]:
    return [y for text in layouts for y in ops.cast(x, [amax] * text.count("tensor"), text, None)]


def _recipes(device: torch.device) -> Iterator[Check]:
    """All three GEMMs of a layer under each recipe, at sizes that need padding, against the CPU."""
    target, random = detect(device), torch.Generator().manual_seed(0)
    flavor = target.usual_flavor
    x, weight, grad = (
        torch.randn(shape, generator=random).bfloat16()
        for shape in ((150, 267), (144, 267), (150, 144))
    )
    x *= torch.logspace(-1, 1, len(x))[:, None]
    layers = _SideBySide(weight.to(device))
    recipes = {name: name for name in RECIPE_NAMES}
    options = dict(Config(layer_recipes=recipes, flavor=flavor, emulate=not target.native))
    inputs = [x.to(device, copy=True).requires_grad_() for _ in recipes]
    outputs = torch.compile(layers, backend=fp8, options=options, fullgraph=True)(inputs)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        (seeds,) = ops.draw_seeds(1, device).cpu()  # those that nvfp4's backward pass will draw
    torch.autograd.backward(outputs, [grad.to(device)] * len(outputs))
    operands = {"input": x, "weight": weight, "grad_output": grad}
    for name, given, output in zip(recipes, inputs, outputs, strict=True):
        results = output.detach(), given.grad, getattr(layers, name).grad
        expected = (_product(Recipe.named(name), gemm, flavor, operands, seeds) for gemm in GEMMS)
        sqnrs = [sqnr_db(a, b.float().cpu()) for a, b in zip(expected, results, strict=True)]  # type: ignore[union-attr]
        found = f"{min(sqnrs):.0f} dB from the reference; {SAME_FP8_VALUES_DB} are needed"
        yield Check(str(device), name, all(sqnr > SAME_FP8_VALUES_DB for sqnr in sqnrs), found)


class _SideBySide(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        for name in RECIPE_NAMES:
            self.register_parameter(name, nn.Parameter(weight.clone()))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [x @ getattr(self, name).t() for x, name in zip(inputs, RECIPE_NAMES, strict=True)]


def _product(
    recipe: Recipe, gemm: str, flavor: str, operands: dict[str, Tensor], seeds: Tensor
) -> Tensor:
    def seen(role: str, cast: Cast | None) -> Tensor:
        x = operands[role].float()
        transposed = gemm == "grad_weight" or (gemm, role) == ("grad_input", "weight")
        if cast is None:
            return x.t() if transposed else x
        return trials.rounded(x, Layout.of(cast, recipe, flavor, transposed), seeds)

    a, b = (seen(*each) for each in recipe.casts(gemm).items())
    return a @ b.t()
