"""The HTML report, in a real browser with no network."""

import math
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import fp8_compile
from fp8_compile import GemmRecord, Report
from fp8_compile.diagnostics.trend import MOST_POINTS, Point, Trend
from fp8_compile.numerics.recipes import GEMMS
from tests.support.backends import TENSORWISE, quick

HOSTILE = '</script><img src=x onerror="window[`hit`]=1">{{7*7}}&amp;ü'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        # No host has an address, so not even the browser's own services go anywhere.
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. Any error in it, or request for another file, fails the test."""
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda each: each.url != path.as_uri() and problems.append(each.url))

    def load(html):
        path.write_text(html)
        page.goto(path.as_uri())
        return page

    yield load
    page.close()
    assert problems == []


def trained(steps):
    model = nn.Sequential()
    for name in (HOSTILE, "plain", "skipped"):
        model.add_module(name, nn.Linear(32, 32))
    compiled = quick(model, skip="skipped", debug_sqnr=2)
    for _ in range(steps):
        compiled(torch.randn(16, 32, requires_grad=True)).square().sum().backward()
    return model, fp8_compile.report()


def test_a_run_with_its_code_and_a_hostile_name(show):
    model, report = trained(steps=7)
    page = show(report.to_html(fp8_compile.explain(model, torch.randn(16, 32), options=TENSORWISE)))
    expect(page.locator("h1")).to_have_text("6 of 9 GEMMs in FP8")
    expect(page.locator("#coverage")).to_contain_text("matches the skip pattern 'skipped'")
    expect(page.locator("#cost")).to_contain_text("Saved for backward")
    cells = page.locator("#layers tbody tr").first.locator("td").all_inner_texts()
    assert cells[0] == HOSTILE
    assert cells[2:5] == [f"{gemm.worst_sqnr_db:.1f}" for gemm in report.gemms[:3]]

    page.locator("#map div").first.click()
    expect(page.locator("#subject")).to_have_text(HOSTILE)
    for chart in ("#sqnr", "#underflow"):
        expect(page.locator(f"{chart} circle")).to_have_count(3 * 4)  # steps 1, 3, 5 and 7
    page.get_by_text("Forward").first.click()
    expect(page.locator("#code pre:visible")).to_contain_text("def fp8_cast")
    assert page.evaluate("window.hit") is None and not page.locator("img").count()


def test_a_thousand_layers(show):
    sqnrs = dict.fromkeys(range(1000), 28.0) | {3: math.inf, 500: math.nan, 777: 9.5}
    records = [
        GemmRecord(f"blocks.{index}.up", gemm, (8, 8, 8), True, parameter=str(index), sqnr_db=sqnr)
        for index, sqnr in sqnrs.items()
        for gemm in GEMMS
    ]
    points = [Point(step, 25 + step % 3, 0.01) for step in range(1, MOST_POINTS + 1)]
    html = Report(records, _trends=dict.fromkeys(range(len(records)), points)).to_html()
    page = show(html)
    assert len(html) < 5e6
    assert page.locator("#map").bounding_box()["height"] < 300
    assert page.evaluate("document.documentElement.scrollHeight") < 1500

    names = page.locator("#layers tbody td:first-child")
    page.check("#worst-first")
    assert names.all_inner_texts()[:2] == ["blocks.500.up", "blocks.777.up"]
    page.fill("#filter", "BLOCKS.77")
    expect(page.locator("#shown")).to_have_text("11 of 1000")
    page.locator("#map div").nth(900).click()  # which the filter hides
    expect(page.locator("#subject")).to_have_text("blocks.900.up")
    expect(page.locator("#layers .selected")).to_be_visible()


def test_in_a_notebook_it_keeps_to_its_frame(show):
    page = show(f"<h1>notebook</h1>{trained(steps=1)[1]._repr_html_()}")
    inside = page.frame_locator("iframe")
    inside.locator("#filter").fill("script")
    expect(inside.locator("#layers tbody td:first-child")).to_have_text([HOSTILE])
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"


def test_a_run_that_has_diverged_says_so(show):
    compiled = quick(nn.Linear(32, 32), debug_sqnr=True)
    for gain in (1, torch.nan):
        compiled(gain * torch.randn(16, 32)).sum().backward()
    expect(show(fp8_compile.report().to_html()).locator(".lead")).to_contain_text("nan dB")


def test_an_empty_report_says_so(show):
    report, hint = fp8_compile.report(), "TORCH_LOGS=graph_breaks"
    expect(show(report.to_html()).locator("body")).to_contain_text(hint)
    assert hint in str(report)


def test_a_trend_of_any_length_keeps_its_worst_steps():
    trend = Trend()
    for step in range(1, 10001):
        trend.add(Point(step, 3.0 if step == 4321 else 28.0, 0.5 if step == 9 else 0.0))
    assert MOST_POINTS // 2 <= len(trend.points) <= MOST_POINTS
    [dip] = [point for point in trend.points if point.sqnr_db == 3]
    assert dip.step <= 4321 < dip.step + trend.steps_a_point
    assert [point.underflow for point in trend.points[:2]] == [0.5, 0]
