"""Check the results of `rrlab run` and the errors that it reports."""

import json

import pandas as pd
import pytest

import rrlab
from rrlab.config.experiment import get_bundled_experiment_path, read_experiment
from rrlab.workflows.keywords import RunOptions
from rrlab.workflows.options import ValidatedOptions
from rrlab.workloads.loading import load_workload
from tests.support import compute_twice_as_fast_latency, make_score_function, make_traces, write_rule_table
from tests.trials import count_noise_claims

TRAINED_ROUTERS = {"rule-tuned", "tree", "gbm", "mlp", "table"}
RECORD_KEYS = """
    latency_ms p95_ms ttft_p95_ms tpot_p95_ms speedup speedup_ci best_static gain_vs_static gain_vs_static_ci
    mean_speedup energy_j energy_ratio score_delta_pp score_delta_by_task_pp similarity flagged_tasks quality
    drop_bound_pp similarity_bound more_scored_requests more_unscored_requests disagreement disagreement_bound
    disagreement_limit deciding_limit failed_check overhead_us route_us features_us failure_rate mode_share coverage
    by_load
"""


@pytest.fixture(scope="module")
def lossless_results(lossless_run_directory):
    return json.loads((lossless_run_directory / "results.json").read_text())


def test_run_scores_every_policy(lossless_results, lossless_traces):
    static_policies = {f"static:{mode}" for mode in lossless_traces["mode"]}
    assert lossless_results["format"] == 1
    assert lossless_results["baseline"] == "fp16"
    assert set(lossless_results["policies"]) == TRAINED_ROUTERS | static_policies | {"deployment", "oracle"}


def test_policy_records_have_documented_keys_in_order(lossless_results):
    for record in lossless_results["policies"].values():
        assert list(record) == RECORD_KEYS.split()


def test_run_saves_every_trained_router(lossless_run_directory):
    assert {path.stem for path in (lossless_run_directory / "routers").iterdir()} == TRAINED_ROUTERS


def test_run_exports_table_that_beats_best_single_mode(lossless_results, lossless_run_directory):
    assert lossless_results["exported"] == "deployment"
    assert lossless_results["deployment"]["gain_ci"][0] > 1
    assert len(rrlab.load(lossless_run_directory / "rules.json").rules) <= 32


def test_unmeasured_energy_is_null(lossless_results):
    assert lossless_results["policies"]["table"]["energy_ratio"] is None


def test_run_returns_only_json_types(tmp_path):
    traces = make_traces(19, compute_twice_as_fast_latency, score=make_score_function())
    results = rrlab.run(traces=traces, baseline="base", max_p95_ms=80, out=tmp_path)
    # Unlike ==, repr distinguishes an enum or a NumPy scalar from the plain value.
    assert repr(dict(results)) == repr(json.loads((tmp_path / "results.json").read_text()))


def test_every_option_is_declared_and_documented():
    assert {"experiment", *RunOptions.__optional_keys__} == set(ValidatedOptions.model_fields)
    assert [name for name in ValidatedOptions.model_fields if f" {name}: " not in rrlab.run.__doc__] == []


def make_repeated_traces():
    """Make two repeats with every outcome column, less a random 3% of the rows."""
    repeats = [
        make_traces(
            900,
            compute_twice_as_fast_latency,
            noise=0.1 * (repeat + 1),
            score=make_score_function(math=0.2),
            energy_j=lambda features, rng: {"base": features.prompt_tokens, "fast": 300.0},
            ttft_ms=lambda features, rng: {"base": rng.random(len(features)), "fast": rng.random(len(features))},
        ).assign(repeat=repeat)
        for repeat in range(2)
    ]
    return pd.concat(repeats).sample(frac=0.97, random_state=0)


def compute_expected_metrics(traces, decisions, record):
    """Recompute a policy's metrics with pandas, from its decisions and the traces."""
    overhead_ms = record["overhead_us"] / 1000
    means = traces.groupby(["request_id", "mode"])[["latency_ms", "energy_j", "score"]].mean()
    chosen_rows = decisions.merge(traces)
    chosen = decisions.merge(means.reset_index()).set_index("request_id")
    chosen["latency_ms"] += overhead_ms
    baseline = means.xs("base", level="mode").loc[chosen.index]
    best_static = means.xs(record["best_static"], level="mode")
    paired_static_ms, paired_policy_ms = best_static.latency_ms.align(chosen.latency_ms, join="inner")
    return {
        "latency_ms": chosen.latency_ms.mean(),
        "p95_ms": chosen_rows.latency_ms.quantile(0.95) + overhead_ms,
        "ttft_p95_ms": chosen_rows.ttft_ms.quantile(0.95) + overhead_ms,
        "speedup": baseline.latency_ms.mean() / chosen.latency_ms.mean(),
        "gain_vs_static": paired_static_ms.mean() / paired_policy_ms.mean(),
        "mean_speedup": (baseline.latency_ms / chosen.latency_ms).mean(),
        "energy_ratio": chosen.energy_j.sum() / baseline.energy_j.sum(),
        "score_delta_pp": 100 * (chosen.score - baseline.score).mean(),
        "coverage": len(chosen) / len(decisions),
    }


def test_metrics_follow_from_decisions_and_traces(tmp_path):
    traces = make_repeated_traces()
    results = rrlab.run(traces=traces, baseline="base", routers=["tree"], max_drop=3, out=tmp_path)
    for name, decisions in pd.read_csv(tmp_path / "decisions.csv").groupby("policy"):
        record = results["policies"][name]
        expected = compute_expected_metrics(traces, decisions[["request_id", "mode"]], record)
        assert {key: record[key] for key in expected} == pytest.approx(expected), name
        assert record["mode_share"] == pytest.approx(decisions["mode"].value_counts(normalize=True).to_dict())


def test_row_order_does_not_change_decisions(lossless_run_directory, lossless_traces, tmp_path):
    shuffled = lossless_traces.sample(frac=1, random_state=0)
    rrlab.run(traces=shuffled, baseline="fp16", lossless=list(shuffled["mode"].unique()), out=tmp_path)
    for name in ("decisions.csv", "rules.json", "routers/gbm.json", "routers/mlp.json"):
        assert (tmp_path / name).read_bytes() == (lossless_run_directory / name).read_bytes(), name


def test_noise_is_rarely_reported_as_gain():
    claims_by_seed = [count_noise_claims(300, 4, 0.4, seed, routers=["tree"]) for seed in range(10)]
    assert sum(any(claims.values()) for claims in claims_by_seed) <= 1


@pytest.mark.parametrize("seed", [2, 4, 7])  # With these, another mode looks faster on the heaviest load's requests.
def test_noise_on_few_requests_of_one_load_does_not_change_export(seed):
    assert not count_noise_claims(60, 3, 0.3, seed, routers=["table"])["Exports other than the baseline"]


def test_run_trains_nothing_with_fewer_than_twenty_groups():
    traces = make_traces(19, compute_twice_as_fast_latency)
    policies = rrlab.run(traces=traces, baseline="base", lossless=["fast"], out=None)["policies"]
    assert set(policies) == {"static:base", "static:fast", "oracle"}
    assert all(record["speedup_ci"] is None for record in policies.values())


def drop_latency_column(table):
    return table.drop(columns="latency_ms")


def set_negative_latency(table):
    return table.assign(latency_ms=table.latency_ms.mask(table.index == 3, -2))


@pytest.mark.parametrize(
    ("modify_table", "arguments", "expected_error"),
    [
        (drop_latency_column, ["--baseline", "base"], "t.csv: missing column 'latency_ms'"),
        (set_negative_latency, ["--baseline", "base"], "t.csv, line 5"),
        (None, ["--baseline", "fp16"], "t.csv: no mode 'fp16'. The modes are 'base', 'fast'"),
        (None, [], "no baseline given"),
        (None, ["--baseline", "base", "--rule", "rule.json"], "routed to mode 'int3'"),
        (None, ["--baseline", "base", "--max-drop", "-1"], "max_drop"),
    ],
)
def test_invalid_input_prints_one_error_and_keeps_earlier_results(
    run_cli, tmp_path, monkeypatch, modify_table, arguments, expected_error
):
    monkeypatch.chdir(tmp_path)
    table = make_traces(10, compute_twice_as_fast_latency)
    rrlab.run(traces=table, baseline="base", out="out")
    earlier_results = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    (modify_table(table) if modify_table else table).to_csv("t.csv", index=False)
    write_rule_table(tmp_path / "rule.json", "base", ({"task": ["math"]}, "int3"))

    process = run_cli("run", "--traces", "t.csv", *arguments)

    assert process.returncode == 2
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert expected_error in process.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == earlier_results


def test_bundled_traces_cover_bundled_experiment():
    experiment = read_experiment(get_bundled_experiment_path())
    table = rrlab.read_traces(experiment.traces).dropna(subset="latency_ms")
    requests = load_workload(experiment.workload)
    first_repeat = table[table.repeat == 0].set_index(["request_id", "mode"])
    assert set(first_repeat.index) >= {(request.request_id, mode) for request in requests for mode in experiment.modes}
    assert (first_repeat.index.unique().to_frame().request_id.value_counts() == len(experiment.modes)).sum() >= 1000
    assert len(experiment.modes) >= 6
    assert table[table.score.notna()].group.nunique() >= 800
    assert set(table.load) == {"1", "4"}
    assert table.groupby("request_id").device.nunique().max() == 1
    assert "energy_j" not in table


def test_table_that_ties_with_single_mode_is_not_exported():
    """On the bundled vLLM traces, only routers beat the baseline significantly, and none beats the best single mode."""
    results = rrlab.run(get_bundled_experiment_path().with_name("vllm-cpu.toml"), out=None)
    table_record = results["policies"]["table"]
    assert table_record["gain_vs_static_ci"][0] < 1 < table_record["speedup_ci"][0]
    assert results["exported"] == f"static:{table_record['best_static']}"
    assert results["requests"] == 200
