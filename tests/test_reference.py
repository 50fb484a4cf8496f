"""The tables of the manual's reference, held to the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import fp8_compile
from fp8_compile import Config, Recipe
from fp8_compile.hardware.targets import TARGETS, kernel_for
from tests.offline.test_counts import COUNTS, NVFP4_COUNTS, STOCK_COUNTS

REFERENCE = Path(__file__).parents[1] / "docs/reference"
RESULTS = ("Report", "GemmRecord", "Explanation", "Advice")  # users read these, and make none
WITHOUT_SIGNATURE = ("Config", "Fp8Error", "Fp8Warning")
HELPERS = {"GemmRecord": {"is_modelled_slower", "label"}}  # for the report's own tables


def tables(page, heading):
    """The tables between a heading and the next, as rows of cells. The first row is the header."""
    text = (REFERENCE / page).read_text()
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.M | re.S)[1]
    return [
        [[x.strip() for x in row.split("|")[1:-1]] for row in rows.splitlines() if "---" not in row]
        for rows in re.findall(r"(?:^\|.*\n)+", section, re.M)
    ]


def named_in(page, *headings):
    """What is set as code in the first column of the first table under each heading."""
    rows = (row for heading in headings for row in tables(page, heading)[0][1:])
    return {name for row in rows for name in re.findall("`(.*?)`", row[0])}


def as_called(name, function):
    """The name with the signature, less `self` and the annotations."""
    given = (x for x in inspect.signature(function).parameters.values() if x.name != "self")
    return name + str(inspect.Signature([x.replace(annotation=x.empty) for x in given]))


def test_the_api_has_every_public_name_with_its_signature():
    public = {name: getattr(fp8_compile, name) for name in fp8_compile.__all__}
    public |= {"Recipe.named": Recipe.named}
    public |= {"Config.to_json": Config.to_json, "Config.from_json": Config.from_json}
    expected = {
        name if name in WITHOUT_SIGNATURE else as_called(name, value)
        for name, value in public.items()
        if name not in RESULTS
    }
    headings = "Reports and advice", "Weights and state", "Recipes", "Options and errors"
    assert named_in("api.md", *headings) == expected


@pytest.mark.parametrize("name", RESULTS)
def test_the_api_has_every_member_of_a_result(name):
    kind = getattr(fp8_compile, name)
    members = {field.name: None for field in dataclasses.fields(kind)} | vars(kind)
    expected = {
        as_called(member, value) if inspect.isfunction(value) else member
        for member, value in members.items()
        if not member.startswith("_") and member not in HELPERS.get(name, ())
    }
    assert named_in("api.md", f"`{name}`") == expected


def test_every_option_is_listed_with_its_default():
    expected = {x.name: x.default for x in dataclasses.fields(Config)} | {"mode": "default"}
    listed = {
        name.strip("`"): default.strip("`").replace('"', "'") if "`" in default else "()"
        for name, default, _ in tables("options.md", "Options")[0][1:]
    }
    assert listed == {name: repr(default) for name, default in expected.items()}


def test_every_target_is_listed():
    listed = [(row[0], *row[2:]) for row in tables("targets.md", "Targets")[0][1:]]
    assert listed == [(f"`{x.name}`", x.arch, x.flavor) for x in TARGETS.values()]


@pytest.mark.parametrize(("heading", "experts"), [("Linears", 1), ("Experts", 8)])
def test_which_gemm_runs(heading, experts, monkeypatch):
    monkeypatch.setattr("fp8_compile._torch.blas.traces_grouped_nvfp4", lambda: True)  # see Limits
    recipes = {"tensor": "tensorwise", "row": "rowwise", "128 blocks": "blockwise", "MX": "mxfp8"}
    recipes["NVFP4"] = "nvfp4"
    header, *rows = tables("targets.md", heading)[0]
    assert [row[0] for row in rows] == list(recipes)
    for row in rows:
        recipe = Recipe.named(recipes[row[0]])
        for target in TARGETS.values():
            kernel = kernel_for(target, recipe, "output", torch.bfloat16, experts)
            assert row[header.index(target.arch)] == kernel, (row[0], target.name)


def test_the_stock_models_published_counts_are_the_guarded_ones():
    published, workload = {}, None
    for name, way, *counts, _ in tables("benchmarks.md", "Stock models")[1][1:]:
        workload = name or workload
        if not way.startswith(("bfloat16", "torchao")):
            published[workload, way.replace("default", "auto")] = tuple(map(int, counts))
    assert published == STOCK_COUNTS


def test_the_published_counts_of_nvfp4_are_the_guarded_ones():
    rows = tables("benchmarks.md", "NVFP4")[0][1:]
    assert {row[0]: tuple(map(int, row[1:4])) for row in rows} == NVFP4_COUNTS


def test_the_blocks_published_counts_are_the_guarded_ones():
    rows = tables("benchmarks.md", "One block, under every recipe")[0][1:]
    ours = [row[1:] for row in rows if not row[0].startswith(("bfloat16", "torchao"))]
    assert sorted(tuple(map(int, row)) for row in ours) == sorted(COUNTS.values())
