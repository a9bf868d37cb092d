"""Check the HTML reports in Chromium."""

import json

import numpy as np
import pytest

import rrlab
from tests.capacity.support import make_arrivals, make_profile
from tests.support import SPECIAL_CHARACTER_NAMES, make_traces, write_rule_table

DESKTOP_WIDTH = 1280
PHONE_WIDTH = 420
MARKUP_MODES = ["<script>alert(2)</script>", '"><img src=x>', "$\\bad{$"]


def open_page(browser, path, width=DESKTOP_WIDTH, script_count=0):
    """Open `path`, and assert that the page fetches nothing, has `script_count` scripts and fits the viewport."""
    page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
    events = []
    for event_name in ("request", "pageerror", "console"):
        page.on(event_name, lambda event: events.append(getattr(event, "url", event)))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    assert page.locator("script").count() == script_count
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.fixture(scope="module", params=[DESKTOP_WIDTH, PHONE_WIDTH])
def run_page(request, browser, lossless_run_directory):
    return open_page(browser, lossless_run_directory / "report.html", request.param)


@pytest.fixture(scope="module")
def results(lossless_run_directory):
    return json.loads((lossless_run_directory / "results.json").read_text())


def test_run_report_starts_with_answer(run_page, results):
    assert run_page.locator("#answer :is(h1, p)").all_inner_texts() == results["answer"]
    assert run_page.locator("h1").bounding_box()["y"] < 200


def test_run_report_lists_policies_workloads_and_rules(run_page, results, lossless_run_directory):
    exported_table = rrlab.load(lossless_run_directory / "rules.json")
    assert run_page.locator("#comparison tbody th").all_inner_texts() == list(results["policies"])
    assert run_page.locator("#heat tbody tr").count() >= 6
    assert run_page.locator("#rules tbody tr").count() == len(exported_table.rules_with_default)


def test_run_report_shows_figures(run_page):
    for selector in ("#trade-off svg", "#choices svg"):
        assert run_page.locator(selector).bounding_box()["height"] > 80


@pytest.fixture
def markup_options(tmp_path):
    """Return options whose mode and task names contain HTML and TeX markup."""
    baseline, short_mode, default_mode = MARKUP_MODES

    def compute_latency(features):
        return {baseline: 100.0, short_mode: np.where(features.prompt_tokens < 900, 50, 120), default_mode: 80.0}

    conditions = {"task": SPECIAL_CHARACTER_NAMES, "prompt_tokens": {"max": 99}}
    return {
        "traces": make_traces(400, compute_latency, tasks=SPECIAL_CHARACTER_NAMES),
        "baseline": baseline,
        "lossless": MARKUP_MODES,
        "rule": write_rule_table(tmp_path / "rule.json", default_mode, (conditions, short_mode)),
    }


def test_run_report_escapes_names(browser, markup_options, tmp_path):
    rrlab.run(**markup_options, routers=["tree"], out=tmp_path)
    page = open_page(browser, tmp_path / "report.html")
    assert set(page.locator("#heat tbody th").all_text_contents()) == set(SPECIAL_CHARACTER_NAMES)
    assert set(MARKUP_MODES) <= set(page.locator("#heat thead th").all_text_contents())


def test_tuning_report_escapes_names(browser, markup_options, tmp_path):
    rrlab.tune(**markup_options, trials=5, out=tmp_path)
    page = open_page(browser, tmp_path / "report.html", PHONE_WIDTH, script_count=2)
    page.get_by_label("default.mode").wait_for()
    assert set(page.get_by_label("default.mode").locator("option").all_text_contents()) == set(MARKUP_MODES)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH


@pytest.fixture(scope="module")
def pools_page(browser, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pools")
    profile_path = directory / "profile.json"
    arrivals_path = directory / "arrivals.csv"
    make_profile(mode="<script>$x_{", note="<b>bold").save(profile_path)
    make_arrivals(400, 20).to_csv(arrivals_path, index=False)
    rrlab.pools(arrivals_path, profiles=[profile_path], max_ttft_ms=3000, max_tbt_ms=70, out=directory)
    return open_page(browser, directory / "report.html", PHONE_WIDTH)


def test_pools_report_labels_results_as_simulated(pools_page):
    assert all("simulated" in title.lower() for title in pools_page.locator("h1, h2").all_inner_texts())


def test_pools_report_escapes_names(pools_page):
    text = pools_page.inner_text("body")
    assert "<script>$x_{" in text
    assert "<b>bold" in text


def test_pools_report_shows_figure(pools_page):
    assert pools_page.locator("svg").bounding_box()["height"] > 80
