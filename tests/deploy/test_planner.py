"""The export under a load, on engines whose behaviour is known."""

import numpy as np
import pandas as pd
import pytest

import rrlab
from tests.deploy.support import PLAIN, SPECULATIVE, Engine, make_load_traces, run_traces

ENGINES = {"plain": PLAIN, "spec": SPECULATIVE}


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    traces = make_load_traces(ENGINES, energy_j={"plain": 5, "spec": 6})
    return run_traces(traces, directory, max_ttft_ms=100), directory


def test_default_export_routes_only_on_idle_gpu(default_run):
    router = rrlab.load(default_run[1] / "rules.json")
    assert [router.route(task="code", concurrency=count) for count in (1, 2, 8)] == ["spec", "plain", "plain"]


def test_headline_names_load_placement_and_beaten_mode(default_run):
    headline = default_run[0]["answer"][0]
    for phrase in ("colocated on one GPU", "only on an idle GPU", "concurrency 8", "it beats spec by"):
        assert phrase in headline


def test_deployment_has_figures_of_heaviest_load(default_run):
    deployment = default_run[0]["deployment"]
    assert (deployment["placement"], deployment["load"], deployment["gpus"]) == ("colocated", "8", 1)
    assert deployment["latency_ms"] == pytest.approx(10.2 + 59 * 8.2, rel=0.01)
    assert deployment["energy_j"] == 5
    assert not deployment["simulated"]


def test_table_that_would_lose_the_limit_per_token_is_not_exported():
    deployment = run_traces(make_load_traces(ENGINES), max_tpot_ms=8.1)["deployment"]
    assert deployment["modes"] == ["plain"]
    # A token takes 8.1 ms in a batch of 7, which the 95th percentile reaches at a mean of about 4.
    assert 4 < deployment["highest_rate"] < 11


def test_unguarded_table_crosses_below_single_mode(default_run):
    curves = default_run[0]["deployment"]["by_rate"]
    assert "the table, routing at any load" in [crossover["overtaken"] for crossover in curves["crossovers"]]
    assert min(curves["speedups"]["rules.json"]) >= 0.97


def test_report_plots_speedup_against_load(default_run):
    page = (default_run[1] / "report.html").read_text()
    assert "crossover" in page.split('id="loads"')[1].split("</section>")[0].split("<svg")[1]


def test_policy_record_has_each_load(default_run):
    by_load = default_run[0]["policies"]["static:spec"]["by_load"]
    assert by_load["1"]["speedup"] > 1 > by_load["8"]["speedup"]


def test_one_measured_request_at_a_time_gives_idle_only_table(tmp_path):
    results = run_traces(make_load_traces(ENGINES, [1]).drop(columns="concurrency"), tmp_path)
    router = rrlab.load(tmp_path / "rules.json")
    assert "only on an idle GPU" in results["answer"][0]
    assert {router.route(task=task, concurrency=2) for task in ("chat", "code")} == {"plain"}
    assert router.route(task="code") == "spec"


def test_gain_under_load_with_each_mode_timed_alone_is_mentioned_but_not_exported():
    results = run_traces(make_load_traces(ENGINES, [8]))
    assert results["exported"] == "static:plain"
    assert any("It is not exported" in sentence for sentence in results["answer"])


def test_different_best_modes_at_two_loads_are_no_routing_gain():
    results = run_traces(make_load_traces({"plain": PLAIN, "spec": Engine(9, 2, (2, 2))}))
    by_load = results["deployment"]["by_load"]
    assert results["deployment"]["placement"] == "single"
    assert [by_load[name]["best_static"] for name in ("1", "8")] == ["spec", "plain"]
    for record in results["policies"]["table"]["by_load"].values():
        assert record["gain_vs_static"] == pytest.approx(1, abs=0.001)


def test_mode_that_lacks_one_load_is_exported_alone():
    traces = make_load_traces({"plain": PLAIN, "good": Engine(5), "best": Engine(3)}, [1, 4, 8])
    results = run_traces(traces[(traces["mode"] != "best") | (traces.concurrency != 4)])
    assert results["exported"] == "static:best"
    assert "Measure best at load 4 too: it may be the best there." in results["answer"]


def test_mode_that_lacks_one_task_is_no_routing_gain():
    traces = make_load_traces({"plain": PLAIN, "fast": Engine(3)}, [1])
    results = run_traces(traces[(traces["mode"] != "fast") | (traces.task == "code")])
    assert results["exported"] == "static:plain"
    assert any("fast alone may be as fast" in sentence for sentence in results["answer"])


@pytest.mark.parametrize(("rate", "expected_placement"), [(0.3, "colocated"), (10, "single")])
def test_rate_decides_whether_table_is_exported(rate, expected_placement):
    deployment = run_traces(make_load_traces(ENGINES), rate=rate)["deployment"]
    assert (deployment["placement"], deployment["simulated"]) == (expected_placement, True)


def test_rate_beyond_measured_loads_has_no_figures():
    results = run_traces(make_load_traces(ENGINES), rate=500)
    assert results["deployment"]["latency_ms"] is None
    assert any("heavier than any measured one" in sentence for sentence in results["answer"])


def test_bursty_arrivals_with_a_low_mean_rate_get_one_mode(tmp_path):
    path = tmp_path / "arrivals.csv"
    pd.DataFrame({"arrival_s": np.add.outer(40 * np.arange(50), 0.001 * np.arange(8)).ravel()}).to_csv(
        path, index=False
    )
    deployment = run_traces(make_load_traces(ENGINES), arrivals=path)["deployment"]
    assert (deployment["load"], deployment["modes"]) == ("arrivals.csv", ["plain"])


def test_modes_of_one_engine_are_routed_at_any_load(tmp_path):
    results = run_traces(make_load_traces(ENGINES, shared_engine={"plain": "a", "spec": "a"}), tmp_path)
    assert results["deployment"]["placement"] == "in_engine"
    assert rrlab.load(tmp_path / "rules.json").route(task="code", concurrency=8) == "spec"


def test_several_gpus_get_one_engine_each():
    deployment = run_traces(make_load_traces(ENGINES), gpus=4)["deployment"]
    assert deployment["placement"] == "separate"
    assert sum(deployment["replicas"].values()) == 4


def test_engines_that_batch_poorly_are_routed_under_load():
    engines = {"plain": Engine(0.5, 7), "spec": Engine(0.5, 12, (1, 5))}
    deployment = run_traces(make_load_traces(engines))["deployment"]
    assert deployment["max_routed_concurrency"] > 1
    assert deployment["by_load"]["8"]["gain_vs_static"] > 1.2


@pytest.mark.parametrize(("weights_mb", "expected_placement"), [(10_000, "colocated"), (22_000, "single")])
def test_kv_pool_is_not_counted_as_weights(weights_mb, expected_placement):
    sizes = {"memory_mb": 34_000, "kv_pool_mb": 34_000 - weights_mb, "kv_pool_tokens": 100_000, "context_tokens": 4096}
    traces = make_load_traces(ENGINES, [1]).assign(**sizes)
    deployment = run_traces(traces, memory_mb=40_000)["deployment"]
    assert (deployment["placement"], deployment["fits"]) == (expected_placement, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"load": 3}, "no timings under load '3'; its loads are"), ({"load": 1, "rate": 2}, "give only one of")],
)
def test_invalid_load_is_refused(options, message):
    with pytest.raises(rrlab.InputError, match=message):
        run_traces(make_load_traces(ENGINES), **options)


def fail_rows(traces, row_mask):
    failed_traces = traces.assign(status=np.where(row_mask, "error", "ok"))
    failed_traces.loc[row_mask, ["ttft_ms", "output_tokens"]] = np.nan
    return failed_traces


@pytest.mark.parametrize("options", [{}, {"memory_mb": 24_000}, {"gpus": 4}])
def test_mode_that_answers_everything_replaces_two_busy_engines(options):
    traces = make_load_traces({"plain": PLAIN, "long": Engine(7.05)}).assign(memory_mb=16_000)
    traces = fail_rows(traces, (traces["mode"] == "plain") & (traces.task == "code"))
    assert run_traces(traces, **options)["deployment"]["modes"] == ["long"]


def test_mode_that_fails_often_under_the_load_is_not_exported():
    traces = make_load_traces({"plain": PLAIN, "long": Engine(12)})
    is_failed = (traces["mode"] == "plain") & (traces.concurrency == 8) & (traces.index % 5 == 0)
    assert run_traces(fail_rows(traces, is_failed), load=8)["deployment"]["modes"] == ["long"]


def test_rate_does_not_get_a_mode_that_loses_accuracy_at_that_load():
    traces = make_load_traces({"plain": PLAIN, "q8": Engine(5, 0.1)}, [1, 2, 4, 8], request_count=1500)
    is_wrong = (traces["mode"] == "q8") & (traces.concurrency == 8) & (traces.index % 31 == 0)
    results = run_traces(traces.assign(score=1.0 - is_wrong), lossless=[], rate=16)
    assert results["exported"] == "static:plain"


def test_named_heavy_load_without_concurrency_is_not_taken_for_idle():
    traces = make_load_traces(ENGINES)
    traces = traces.assign(load=traces.concurrency.map({1: "low", 8: "high"})).drop(columns="concurrency")
    assert run_traces(traces, load="high")["deployment"]["placement"] == "single"


def test_unsimulated_table_is_not_exported_for_a_rate_that_keeps_the_gpu_busy():
    results = run_traces(make_load_traces(ENGINES, [1]), rate=2)
    assert results["deployment"]["placement"] == "single"
    assert "The traces cannot predict 2 requests a second" in results["answer"][0]


def test_memory_limit_applies_to_each_separate_gpu():
    traces = make_load_traces(ENGINES).assign(memory_mb=16_000)
    assert run_traces(traces, gpus=2, memory_mb=24_000, rate=1)["deployment"]["placement"] == "separate"


def test_load_that_the_baseline_lacks_is_named():
    traces = make_load_traces(ENGINES)
    results = run_traces(traces[(traces["mode"] == "spec") | (traces.concurrency == 1)])
    assert "Load 8 is left out, since plain was not measured there." in results["answer"]
