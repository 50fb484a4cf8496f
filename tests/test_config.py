"""Options, recipes as data, stored configs, and which GEMM a target runs."""

import dataclasses
import functools
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile import Cast, Config, Delayed, Fp8Error, Gemm, Recipe
from fp8_compile.config import parse_options
from fp8_compile.hardware.targets import TARGETS, detect

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"recipie": "rowwise"}}, "option 'recipie'. Did you mean 'recipe'"),
        ({"options": {"flavour": "fnuz"}}, "Did you mean 'flavor'"),
        ({"options": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"options": {"max_autotune": "yes"}}, "'max_autotune' must be a bool"),
        ({"options": {"recipe": "row-wise"}}, "Did you mean 'rowwise'"),
        ({"options": {"recipe": 3}}, "must be a name"),
        ({"options": {"flavor": "FNUZ"}}, "Did you mean 'fnuz'"),
        ({"options": {"skip": [nn.Linear]}}, "skip must be glob patterns"),
        ({"options": {"emulate": "false"}}, "must be True or False"),
        ({"options": {"debug_sqnr": -1}}, "number of steps"),
        ({"options": {"layer_recipes": ["rowwise"]}}, "map glob patterns to recipes"),
        ({"options": {"emulate": False}}, "cpu has none.*leave emulate unset"),
        ({"mode": "max-autotun"}, "Did you mean 'max-autotune'"),
    ],
)
def test_a_bad_option_names_its_remedy(arguments, message):
    model = torch.compile(nn.Linear(16, 16), backend="fp8", **arguments)
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(Fp8Error, match=message):
        model(torch.randn(4, 16))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Cast("e4m3", "rows"), "Did you mean 'row'"),
        (lambda: Gemm("e4m3", None), "must be a Cast or None"),
        (lambda: Delayed(history=0), "from 1 to 1024"),
        (lambda: Recipe.named("rowwise", delayed=Delayed()), "one amax per tensor"),
        (lambda: Recipe.named("mxfp8", rounding="floor"), "Did you mean 'mx_rounding'"),
        (lambda: Config(recipes="rowwise"), "Did you mean 'recipe'"),
        (lambda: fp8_compile.register([nn.Linear(1, 1)]), "an nn.Module, not list"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(Fp8Error, match=message):
        make()


def test_named_recipes_are_values_of_recipe():
    narrow, wide = Cast("e4m3", "tensor"), Cast("e5m2", "tensor")
    built = Recipe(Gemm(narrow, narrow, fast_accum=True), Gemm(wide, narrow), Gemm(wide, narrow))
    assert built == Recipe.named("current") and built.name == "tensorwise"
    assert Config(recipe=built) == Config(recipe="current") != Config(recipe="rowwise")
    assert dataclasses.replace(built, delayed=Delayed()) == Recipe.named("delayed")
    assert Recipe.named("rowwise", grad_input=None).name == "custom"
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().flavor = "fnuz"


VERSION_1 = """{
  "version": 1,
  "recipe": "rowwise",
  "layer_recipes": [
    ["*.down", {"output": {"first": {"format": "e4m3", "granularity": "tensor",
                                     "power_of_two": false}, "second": null, "fast_accum": false},
                "grad_input": null, "grad_weight": null, "mx_rounding": "ceil",
                "delayed": {"history": 16, "margin": 1, "algorithm": "most_recent"}}],
    ["layers.0", "mxfp8"]
  ],
  "flavor": "fnuz", "emulate": true, "skip": ["a"], "only": [], "convert_head": true,
  "all_gather": true, "debug_sqnr": 10
}"""


def test_a_config_round_trips_through_version_1():
    custom = Recipe(Gemm(Cast(), None), None, None, Delayed(16, 1, "most_recent"))
    config = Config(
        recipe="rowwise", layer_recipes={"*.down": custom, "layers.0": "mxfp8"}, flavor="fnuz",
        emulate=True, skip="a", convert_head=True, debug_sqnr=10,
    )  # fmt: skip
    assert Config.from_json(VERSION_1) == config == Config(**config)
    defaults = {"policy": "all", "memory": "balanced", "templates": True, "gemm": "vendor"}
    defaults |= {"convert_convolutions": False, "verify": True}
    assert json.loads(config.to_json()) == json.loads(VERSION_1) | defaults
    assert Config.from_json("\ufeff" + VERSION_1) == Config.from_json(VERSION_1.encode("utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:-9], "not a JSON config.*line"),
        ('{"recipe": "rowwise"}', '"version": 1'),
        ('{"version": 2}', "version 2.*Upgrade"),
        ('{"version": 1, "skip": ["a"], "skip": ["b"]}', "'skip' twice"),
        ('{"version": 1, "recipe": {"output": null}}', "needs grad_input, grad_weight"),
    ],
)
def test_a_bad_stored_config(text, message):
    with pytest.raises(Fp8Error, match=message):
        Config.from_json(text)


@pytest.mark.parametrize(("target", "wrong"), [("h100", "fnuz"), ("mi300x", "ocp")])
def test_the_machine_never_chooses_the_flavour(target, wrong):
    native = TARGETS[target].flavor
    with pytest.raises(Fp8Error, match=f"Set flavor='{native}' to run natively, or emulate=True"):
        TARGETS[target].configured(wrong, None)
    assert not TARGETS[target].configured(wrong, True).native


@pytest.mark.parametrize(
    ("chip", "cuda", "hip", "expected"),
    [
        ((8, 0), "12.8", None, ("sm80", None, False, False)),
        ((8, 9), "13.0", None, ("sm89", "ocp", False, False)),
        ((9, 0), "12.8", None, ("sm90", "ocp", False, False)),
        ((9, 0), "12.9", None, ("sm90", "ocp", True, False)),
        ((10, 0), "13.0", None, ("sm100", "ocp", False, True)),
        ((12, 0), "13.0", None, ("sm120", "ocp", False, True)),
        ("gfx90a:xnack-", None, "6.4.1", ("gfx90a", None, False, False)),
        ("gfx942:sramecc+", None, "7.0.2", ("gfx942", "fnuz", False, False)),
        ("gfx950", None, "7.1.0", ("gfx950", "ocp", False, True)),
        ("gfx950", None, "7.14.0", ("gfx950", "ocp", False, False)),
    ],
)
def test_detecting_a_gpu(chip, cuda, hip, expected, monkeypatch):
    fields = {"gcnArchName": chip} if hip else {"major": chip[0], "minor": chip[1]}
    properties = SimpleNamespace(name="gpu", **fields)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert dataclasses.astuple(detect(torch.device("cuda")))[1:5] == expected


@pytest.mark.parametrize("depth", [100, 900, 100_000])
@pytest.mark.parametrize("option", ["recipe", "skip", "emulate", "max_autotune"])
def test_options_that_are_nested_absurdly_deep_are_refused(option, depth):
    value = functools.reduce(lambda inner, _: {"output": [inner]}, range(depth), None)
    with pytest.raises(Fp8Error, match="nested"):
        parse_options({option: value})
    with pytest.raises(Fp8Error, match=r"nested|Unknown option"):
        Config(**{option: value})
    with pytest.raises(Fp8Error, match=r"nested|recursion"):
        Config.from_json(f'{{"version": 1, "{option}": {"[" * depth}{"]" * depth}}}')
