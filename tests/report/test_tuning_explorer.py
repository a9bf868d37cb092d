"""Check the interactive part of the tuning report in Chromium, against `evaluate`."""

import numpy as np
import pandas as pd
import pytest

import rrlab
from rrlab.routers.io import read_production_router
from tests.support import add_disagreement, make_traces

OPTIONS = {"baseline": "base", "lossless": ["short"]}
RULE = {
    "format": 1,
    "kind": "rules",
    "default": "base",
    "rules": [
        {"when": {"prompt_tokens": {"min": 20, "max": 200}}, "mode": "short", "note": "up to 200 tokens"},
        {"when": {"task": ["math"]}, "mode": "lossy", "note": "sums are cheap"},
    ],
}
EXPECTED_METRICS = {"latency_ms", "p95_ms", "ttft_p95_ms", "tpot_p95_ms", "energy_j", "score_delta_pp"}
EXPECTED_METRICS |= {"disagreement", "similarity", "failure_rate", "coverage"}


def make_mixed_traces(seed, id_prefix):
    """Return traces with scored and unscored tasks, repeats, failures, missing rows and missing features."""
    traces = make_traces(
        900,
        lambda features: {"base": 100.0, "short": 50 + features.prompt_tokens / 16, "lossy": 80.0},
        seed=seed,
        energy_j=lambda features, rng: {"base": 9.0, "short": rng.uniform(10, 12, len(features)), "lossy": 5.0},
    )
    rng = np.random.default_rng(seed)
    is_scored = traces.task == "math"
    is_lossy = traces["mode"] == "lossy"
    traces["request_id"] = id_prefix + traces.request_id
    traces["ttft_ms"] = traces.latency_ms * rng.uniform(0.1, 0.3, len(traces))
    traces["output_tokens"] = 100
    traces["score"] = np.where(is_scored, 1.0, np.nan)
    traces["similarity"] = np.where(is_lossy, rng.uniform(0.8, 1, len(traces)), 1)
    traces["status"] = np.where(is_lossy & ~is_scored & (rng.random(len(traces)) < 0.02), "error", "ok")
    traces["prompt_tokens"] = traces.prompt_tokens.mask(traces.request_id.str.endswith("77"))
    traces = add_disagreement(traces, lossy=0.01)
    traces = traces[(traces["mode"] != "short") | ~traces.request_id.str.endswith("13")]
    repeats = traces[traces["mode"] == "base"][:100].assign(repeat=1, latency_ms=140.0)
    return pd.concat([traces.assign(repeat=0), repeats], ignore_index=True)


@pytest.fixture(scope="module")
def traces():
    return make_mixed_traces(0, "old-")


@pytest.fixture(scope="module")
def fresh_traces():
    return make_mixed_traces(1, "new-")


@pytest.fixture(scope="module")
def tuning_run(traces, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explorer")
    return directory, rrlab.tune(traces=traces, rule=RULE, front=True, trials=12, out=directory, **OPTIONS)


def open_explorer(browser, directory):
    page = browser.new_page(offline=True)
    page.goto((directory / "report.html").as_uri())
    page.get_by_label("default.mode").wait_for()
    return page


@pytest.fixture
def page(browser, tuning_run):
    with open_explorer(browser, tuning_run[0]) as page:
        yield page


def read_metrics(page):
    page.locator("#explorer-results[aria-busy=false]").wait_for()
    script = "rows => rows.map(row => [row.dataset.metric, JSON.parse(row.dataset.value)])"
    return dict(page.locator("#explorer-metrics tbody tr").evaluate_all(script))


def assert_metrics_equal(page, record):
    metrics = read_metrics(page)
    assert metrics.keys() >= EXPECTED_METRICS
    for name in EXPECTED_METRICS:
        # A time includes that of the routing decision, which each command measures anew.
        tolerance = 0.05 if name.endswith("_ms") else 1e-5
        assert metrics[name] == pytest.approx(record[name], abs=tolerance), name


def download_table(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    download.value.save_as(path)
    return path


def type_threshold(page, name, value):
    field = page.get_by_role("spinbutton", name=name)
    field.fill(str(value))
    field.press("Enter")


@pytest.fixture(scope="module")
def downloaded_path(browser, tuning_run, tmp_path_factory):
    """Download the author's table with another threshold. It mixes safe modes with a lossy one that loses nothing."""
    with open_explorer(browser, tuning_run[0]) as page:
        page.get_by_label("Start from").select_option(label="before tuning")
        type_threshold(page, "rule1.prompt_tokens.max", 333)
        return download_table(page, tmp_path_factory.mktemp("download") / "table.json")


def test_page_opens_on_figures_after_tuning(page, tuning_run):
    assert_metrics_equal(page, tuning_run[1]["tuned"]["rule"]["after"])


def test_moved_threshold_and_changed_mode_match_evaluate(page, traces, tmp_path):
    page.get_by_label("Score on").select_option(index=1)
    initial_metrics = read_metrics(page)
    page.get_by_role("slider", name="rule1.prompt_tokens.max").fill("40")
    page.get_by_label("rule1.mode").select_option("short")
    page.get_by_label("default.mode").select_option("lossy")
    record = rrlab.evaluate_router(download_table(page, tmp_path / "table.json"), traces=traces, **OPTIONS)
    assert read_metrics(page)["latency_ms"] != initial_metrics["latency_ms"]
    assert record["disagreement"] > 0
    assert_metrics_equal(page, record)


def test_clicked_front_point_is_scored_and_downloaded(page, tuning_run, tmp_path):
    directory, result = tuning_run
    record = result["front"][-1]
    page.get_by_role("button", name=record["file"]).dispatch_event("click")
    assert_metrics_equal(page, record)
    downloaded_table = rrlab.load(download_table(page, tmp_path / "table.json"))
    assert downloaded_table.to_dict() == rrlab.load(directory / record["file"]).to_dict()


def test_threshold_stops_at_other_bound_of_its_range(page):
    page.get_by_label("Start from").select_option(label="before tuning")
    type_threshold(page, "rule1.prompt_tokens.min", 5000)
    assert page.get_by_role("spinbutton", name="rule1.prompt_tokens.min").input_value() == "200"


def test_large_traces_are_sampled_and_labelled(browser, traces, tmp_path, monkeypatch):
    monkeypatch.setattr("rrlab.tuning.explorer.MAX_DATASET_CELLS", 300)
    rrlab.tune(traces=traces, rule=RULE, trials=1, out=tmp_path, **OPTIONS)
    (label,) = open_explorer(browser, tmp_path).locator("#explorer-dataset option").all_text_contents()
    assert label.startswith("a sample of")


def test_download_keeps_only_notes_of_unchanged_rules(downloaded_path):
    assert [rule.note for rule in rrlab.load(downloaded_path).rules] == [None, "sums are cheap"]


def test_download_is_refused_in_production(downloaded_path):
    with pytest.raises(rrlab.InputError, match="unproven"):
        read_production_router(downloaded_path, allow_unproven=False)


@pytest.mark.parametrize(
    "change_traces",
    [
        lambda traces: traces,
        lambda traces: traces.assign(latency_ms=traces.latency_ms * 1.1),
        lambda traces: traces.drop(columns="prompt_tokens"),
        lambda traces: traces.assign(request_id="renamed-" + traces.request_id),
    ],
    ids=["same", "measured again", "without lengths", "renamed"],
)
def test_shown_requests_do_not_certify_download(downloaded_path, traces, change_traces):
    unmarked_table = rrlab.load(downloaded_path).to_dict()
    options = {"traces": change_traces(traces), **OPTIONS}
    assert rrlab.evaluate_router(unmarked_table, **options)["quality"] == "certified"
    assert rrlab.evaluate_router(downloaded_path, **options)["quality"] == "unproven"


@pytest.mark.parametrize(("fresh_count", "expected_quality"), [(20, "unproven"), (900, "certified")])
def test_only_fresh_requests_are_tested(downloaded_path, traces, fresh_traces, fresh_count, expected_quality):
    added_traces = fresh_traces[fresh_traces.request_id.isin(fresh_traces.request_id.unique()[:fresh_count])]
    record = rrlab.evaluate_router(downloaded_path, traces=pd.concat([traces, added_traces]), **OPTIONS)
    assert record["quality"] == expected_quality
    assert f"only the other {fresh_count}" in " ".join(record["notes"])


def test_tuning_on_shown_requests_does_not_certify_download(downloaded_path, traces):
    options = {"traces": traces, "trials": 2, "freeze": ["rule1", "rule2"], "out": None, "max_drop": 10, **OPTIONS}
    assert rrlab.tune(rule=rrlab.load(downloaded_path).to_dict(), **options).router.about["quality"] == "certified"
    assert rrlab.tune(rule=downloaded_path, **options).router.about["quality"] == "unproven"


def test_uncertified_result_is_not_certified_by_measuring_again(downloaded_path, traces):
    options = {"max_drop": 10, **OPTIONS}
    result = rrlab.tune(traces=traces, rule=downloaded_path, trials=2, freeze=["rule1", "rule2"], out=None, **options)
    options["traces"] = traces.assign(latency_ms=traces.latency_ms * 1.1)
    assert rrlab.evaluate_router(result.router.to_dict(), **options)["quality"] == "certified"
    assert rrlab.evaluate_router(result.router, **options)["quality"] == "unproven"


def test_front_study_names_its_objectives(tuning_run):
    assert tuning_run[1].studies["front"].metric_names == ["latency_ms", "energy_j", "output_loss"]


def test_other_requests_with_reused_ids_are_fresh(downloaded_path):
    record = rrlab.evaluate_router(downloaded_path, traces=make_mixed_traces(1, "old-"), **OPTIONS)
    assert record["quality"] == "certified"


def test_evaluate_writes_certificate_for_production(downloaded_path, fresh_traces, tmp_path):
    rrlab.evaluate_router(downloaded_path, traces=fresh_traces, out=tmp_path / "tested.json", **OPTIONS)
    router = read_production_router(tmp_path / "tested.json", allow_unproven=False)
    assert router.metadata.is_certified
    assert router.about["seen_requests"] == rrlab.load(downloaded_path).about["seen_requests"]


def test_evaluate_refuses_to_replace_its_router(downloaded_path, fresh_traces):
    with pytest.raises(rrlab.InputError, match="is an input"):
        rrlab.evaluate_router(downloaded_path, traces=fresh_traces, out=downloaded_path, force=True, **OPTIONS)


def test_damaged_record_of_seen_requests_is_refused(traces):
    with pytest.raises(rrlab.InputError, match="`seen_requests` is damaged"):
        rrlab.evaluate_router(RULE | {"seen_requests": "abc"}, traces=traces, **OPTIONS)
