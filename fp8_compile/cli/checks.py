"""What this machine computes, against the plain-torch reference on the CPU."""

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
from fp8_compile.numerics.granularities import SCALE_SCHEMES
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.numerics.recipes import GEMMS, RECIPE_NAMES, Recipe
from fp8_compile.verify import verdicts
from fp8_compile.verify.trials import first_line

# One bfloat16 rounding is 55 dB down, and FP8 itself 28. Tensor cores accumulate in fewer bits
# than float32, which lies between.
SAME_FP8_VALUES_DB = 45
_SCALINGS = [("tensor", "exact")] + [
    (name, "ceil" if scheme.is_e8m0 else "pow2")
    for name, scheme in SCALE_SCHEMES.items()
    if scheme.along
]
Results = Iterator[tuple[str, bool, str]]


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
        results = _results(device)
    passed = sum(not each.notice for each in outcomes)
    if passed:
        found = f"{passed} kernels and kinds of vendor GEMM gave the results of plain operators"
        results.append(Check(str(device), "first launches", True, found))
    failed = (each.notice for each in outcomes if each.notice)
    return results + [Check(str(device), "first launch", False, why, True) for why in failed]


def _results(device: torch.device) -> list[Check]:
    results = []
    groups = {"casts": casts, "GEMMs": gemms} if detect(device).native else {"GEMMs": gemms}
    for name, group in groups.items():
        try:
            results += [Check(str(device), *result) for result in group(device)]
        except Exception as error:  # a missing compiler or a driver's refusal is a finding too
            results.append(Check(str(device), name, False, first_line(error)))
    return results


def casts(device: torch.device) -> Results:
    """Nearly every bfloat16 value, in both orientations, under each kind of scale."""
    target, scale = detect(device), torch.tensor(0.7391)
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).nan_to_num(0, 0, 0)
    x = x.reshape(256, 256)[:250, 3:]
    backend = operator_backend(target, verify=True)
    for family in ("e4m3", "e5m2"):
        format = format_for(family, target.usual_flavor)
        layouts = [
            join_layouts([Layout(format, *scaling, flip, (128, 128)) for flip in (False, True)])
            for scaling in _SCALINGS
        ]
        kernels = torch.compile(_cast, backend=backend, fullgraph=True)
        results = kernels(x.to(device), scale.to(device), layouts)
        pairs = zip(results, _cast(x, scale, layouts), strict=True)
        wrong = sum(int((a.cpu().view(torch.uint8) != b.view(torch.uint8)).sum()) for a, b in pairs)
        yield f"casts to {format.name}", not wrong, f"{wrong} bytes differ from the reference"


def _cast(x: Tensor, scale: Tensor, layouts: list[str]) -> list[Tensor]:
    return [y for text in layouts for y in ops.cast(x, [scale] * text.count("tensor"), text)]


def gemms(device: torch.device) -> Results:
    """All three GEMMs of a layer under each recipe, at sizes that need padding."""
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
    torch.autograd.backward(outputs, [grad.to(device)] * len(outputs))
    operands = (x, weight), (grad, weight.t()), (grad.t(), x.t())
    for name, given, output in zip(recipes, inputs, outputs, strict=True):
        results = output.detach(), given.grad, getattr(layers, name).grad
        expected = (
            _product(Recipe.named(name), gemm, flavor, *pair)
            for gemm, pair in zip(GEMMS, operands, strict=True)
        )
        sqnrs = [sqnr_db(a, b.float().cpu()) for a, b in zip(expected, results, strict=True)]  # type: ignore[union-attr]
        found = f"{min(sqnrs):.0f} dB from the reference; {SAME_FP8_VALUES_DB} are needed"
        yield name, all(sqnr > SAME_FP8_VALUES_DB for sqnr in sqnrs), found


class _SideBySide(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        for name in RECIPE_NAMES:
            self.register_parameter(name, nn.Parameter(weight.clone()))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [x @ getattr(self, name).t() for x, name in zip(inputs, RECIPE_NAMES, strict=True)]


def _product(recipe: Recipe, gemm: str, flavor: str, *operands: Tensor) -> Tensor:
    a, b = (
        trials.rounded(x.float(), Layout.of(cast, recipe, flavor)) if cast else x.float()
        for x, cast in zip(operands, recipe.casts(gemm).values(), strict=True)
    )
    return a @ b.t()
