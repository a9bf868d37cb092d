"""Check `rrlab evaluate`, `compare`, `explain` and `drift`, which apply existing routers."""

import json

import pytest

import rrlab
from rrlab.workflows.drift import detect_drift
from tests.support import compute_crossover_latency, compute_twice_as_fast_latency, make_traces, write_rule_table


def test_evaluate_recognizes_reordered_training_traces(lossless_run_directory, lossless_traces, tmp_path):
    traces_path = tmp_path / "shuffled.parquet"
    rrlab.write_traces(lossless_traces.sample(frac=1, random_state=0), traces_path)
    record = rrlab.evaluate_router(lossless_run_directory / "routers/gbm.json", traces=traces_path, baseline="fp16")
    assert record["fitted_on_these_traces"] is True


def test_evaluate_distinguishes_new_measurements(lossless_run_directory, lossless_traces):
    traces = lossless_traces.assign(latency_ms=lossless_traces.latency_ms + 1)
    record = rrlab.evaluate_router(lossless_run_directory / "routers/gbm.json", traces=traces, baseline="fp16")
    assert record["fitted_on_these_traces"] is False


def test_evaluate_accepts_unknown_mode_that_no_request_uses(tmp_path):
    traces = make_traces(30, compute_twice_as_fast_latency, noise=0)
    router_path = write_rule_table(tmp_path / "router.json", "fast", ({"task": ["poetry"]}, "int3"))
    record = rrlab.evaluate_router(router_path, traces=traces, baseline="base")
    assert record["speedup"] == pytest.approx(2, rel=1e-3)


def test_evaluate_refuses_unknown_mode_that_a_request_uses(tmp_path):
    traces = make_traces(30, compute_twice_as_fast_latency)
    router_path = write_rule_table(tmp_path / "router.json", "fast", ({"task": ["math"]}, "int3"))
    with pytest.raises(rrlab.InputError, match=r"router\.json: request 'r\d+' is routed to mode 'int3'"):
        rrlab.evaluate_router(router_path, traces=traces, baseline="base")


def test_evaluate_selects_best_single_mode_within_memory_limit(tmp_path):
    traces = make_traces(30, compute_twice_as_fast_latency)
    traces["memory_mb"] = traces["mode"].map({"base": 100, "fast": 200})
    router_path = write_rule_table(tmp_path / "router.json", "base")
    options = {"traces": traces, "baseline": "base", "lossless": ["fast"]}
    assert rrlab.evaluate_router(router_path, **options)["best_static"] == "fast"
    assert rrlab.evaluate_router(router_path, **options, memory_mb=150)["best_static"] == "base"


@pytest.fixture(scope="module")
def crossover_traces():
    return make_traces(200, compute_crossover_latency, noise=0)


@pytest.fixture
def compare_arguments(crossover_traces, tmp_path):
    """Return the arguments that compare `short` alone with a table that moves long prompts to `long`."""
    rrlab.write_traces(crossover_traces, tmp_path / "traces.csv")
    old_path = write_rule_table(tmp_path / "old.json", "short")
    new_path = write_rule_table(tmp_path / "new.json", "short", ({"prompt_tokens": {"min": 801}}, "long"))
    return ["compare", old_path, new_path, "--traces", tmp_path / "traces.csv", "--baseline", "base"]


def test_compare_reports_moved_share_and_latency_change(run_cli, compare_arguments, crossover_traces):
    long_share = (crossover_traces.prompt_tokens > 800).mean()
    comparison = json.loads(run_cli(*compare_arguments, "--json").stdout)
    assert comparison["moved_share"] == pytest.approx(long_share)
    assert comparison["latency_delta_ms"] == pytest.approx(-60 * long_share)
    moves = [(move["from"], move["to"], move["latency_delta_ms"]) for move in comparison["moves"]]
    assert moves == [("short", "long", -60)]


def test_compare_prints_moved_share_first(run_cli, compare_arguments, crossover_traces):
    long_share = (crossover_traces.prompt_tokens > 800).mean()
    assert run_cli(*compare_arguments).stdout.startswith(f"{long_share:.0%} of requests move.")


@pytest.fixture
def table_path(tmp_path):
    rules = [({"task": ["7"]}, "b"), ({"prompt_tokens": {"max": 384}}, "c")]
    return write_rule_table(tmp_path / "table.json", "a", *rules)


def test_explain_names_matching_rule(run_cli, table_path):
    assert run_cli("explain", table_path, "task=7").stdout.startswith("b: rule 1, ")
    output = run_cli("explain", table_path, "task=chat", "prompt_tokens=384").stdout
    assert output.startswith("c: rule 2, prompt_tokens")


def test_explain_names_default_without_match(run_cli, table_path):
    assert run_cli("explain", table_path).stdout == "a: the default, no rule matched\n"


def test_explain_refuses_unknown_feature(run_cli, table_path):
    assert run_cli("explain", table_path, "promt_tokens=3").returncode == 2


@pytest.fixture(scope="module")
def trained_router_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("drift")
    traces = make_traces(400, compute_crossover_latency)
    rrlab.run(traces=traces, baseline="base", lossless=["short", "long"], routers=["tree"], out=output_directory)
    return output_directory / "rules.json"


@pytest.fixture(scope="module")
def shifted_traces():
    traces = make_traces(300, compute_crossover_latency, tasks=("chat", "poetry"))
    return traces.assign(prompt_tokens=traces.prompt_tokens // 2)


def test_drift_ignores_sampling_noise(trained_router_path):
    for request_count in range(20, 600, 20):
        traces = make_traces(request_count, compute_crossover_latency, seed=request_count)
        assert detect_drift(trained_router_path, traces) == []


@pytest.mark.parametrize(("request_count", "expected"), [(2, "any drift"), (20, "a change in under 45%")])
def test_drift_warns_that_sample_is_too_small(trained_router_path, caplog, request_count, expected):
    assert detect_drift(trained_router_path, make_traces(request_count, compute_crossover_latency)) == []
    assert f"too few to detect {expected}" in caplog.text


def test_drift_does_not_warn_on_large_sample(trained_router_path, caplog):
    detect_drift(trained_router_path, make_traces(400, compute_crossover_latency, seed=1))
    assert "too few" not in caplog.text


def test_drift_names_shifted_features(trained_router_path, shifted_traces):
    changes = detect_drift(trained_router_path, shifted_traces)
    assert [change.split()[0] for change in changes] == ["task", "prompt_tokens"]


def test_drift_refuses_router_without_traffic_record(table_path, shifted_traces):
    with pytest.raises(rrlab.InputError, match="record of the traffic"):
        detect_drift(table_path, shifted_traces)


def test_evaluate_reports_drift(trained_router_path, shifted_traces):
    record = rrlab.evaluate_router(trained_router_path, traces=shifted_traces, baseline="base")
    assert "has drifted" in record["notes"][-1]
