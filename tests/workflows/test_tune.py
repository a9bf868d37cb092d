import json
import shutil

import numpy as np
import pandas as pd
import pytest

import rrlab
from rrlab.evaluate.scoring import PolicyScorer
from tests.support import (
    build_inputs,
    compute_crossover_latency,
    compute_twice_as_fast_latency,
    make_score_function,
    make_traces,
    write_rule_table,
)

LOSSLESS_OPTIONS = {"baseline": "base", "lossless": ["short", "long"]}
CREATE_TRIAL_OPERATION = '"op_code":4'  # in Optuna's journal


@pytest.fixture(scope="module")
def crossover_traces():
    return make_traces(200, compute_crossover_latency)


@pytest.fixture(scope="module")
def threshold_run(run_cli, tmp_path_factory):
    """Tune a threshold of 200 on traces whose best threshold is 800. Return the directory and the console output."""
    directory = tmp_path_factory.mktemp("threshold")
    rrlab.write_traces(make_traces(600, compute_crossover_latency), directory / "traces.csv")
    rules = [({"task": ["poetry"]}, "base"), ({"prompt_tokens": {"max": 200}}, "short")]
    rule_path = write_rule_table(directory / "rule.json", "base", *rules)
    options = ["--baseline=base", "--lossless=short", "--lossless=long", "--trials=30", "--out", directory]
    process = run_cli("tune", "--traces", directory / "traces.csv", "--rule", rule_path, *options)
    assert process.returncode == 0, process.stderr
    return directory, process.stdout


@pytest.fixture(scope="module")
def tradeoff_traces():
    return make_traces(
        300,
        lambda features: {"base": 100.0, "short": 50.0, "long": 90.0},
        energy_j=lambda features, rng: {"base": 10.0, "short": 9.0, "long": 5.0},
    )


@pytest.fixture(scope="module")
def front_run(tradeoff_traces, tmp_path_factory):
    """Search the front of a fast and an energy-efficient mode. Return the directory and the result."""
    directory = tmp_path_factory.mktemp("front")
    rule_path = write_rule_table(directory / "rule.json", "long", ({"prompt_tokens": {"max": 500}}, "short"))
    options = {"rule": rule_path, "front": True, "trials": 40, **LOSSLESS_OPTIONS}
    return directory, rrlab.tune(traces=tradeoff_traces, out=directory, **options)


@pytest.fixture
def front_directory_copy(front_run, tmp_path):
    directory, _ = front_run
    return shutil.copytree(directory, tmp_path / "tune")


def test_tuning_keeps_table_structure(threshold_run):
    directory, _ = threshold_run
    table = json.loads((directory / "tuned.json").read_text())
    assert [list(rule["when"]) for rule in table["rules"]] == [["task"], ["prompt_tokens"]]


def test_threshold_moves_to_crossover(threshold_run):
    directory, _ = threshold_run
    table = json.loads((directory / "tuned.json").read_text())
    assert table["rules"][1]["when"]["prompt_tokens"]["max"] == pytest.approx(800, abs=30)
    assert table["rules"][1]["mode"] == "short"
    assert table["default"] == "long"


def test_gain_is_significant_on_held_out_requests(threshold_run):
    directory, _ = threshold_run
    assert json.loads((directory / "tune.json").read_text())["tuned"]["rule"]["gain_ci"][0] > 1.5


def test_sensitivity_curve_has_minimum_at_crossover(threshold_run):
    directory, _ = threshold_run
    latency_ms = pd.read_csv(directory / "sensitivity.csv").set_index("value").latency_ms
    assert latency_ms.idxmin() == pytest.approx(800, abs=60)


@pytest.mark.parametrize(
    "text", ["Before", "p95 latency", "prompt_tokens", "a clear gain", "no request matches: rule 1"]
)
def test_console_shows_comparison(threshold_run, text):
    _, stdout = threshold_run
    assert text in " ".join(stdout.split())


def test_tuning_respects_quality_budget(tmp_path):
    rules = [({"task": ["math"]}, "fast"), ({"task": ["chat"]}, "base")]
    rule_path = write_rule_table(tmp_path / "rule.json", "base", *rules)
    traces = make_traces(4000, compute_twice_as_fast_latency, score=make_score_function(math=0.2))
    rrlab.tune(traces=traces, baseline="base", rule=rule_path, trials=10, out=tmp_path)
    router = rrlab.load(tmp_path / "tuned.json")
    assert router.route(task="chat") == "fast"
    assert router.route(task="math") == "base"
    assert router.about["quality"] == "certified"


def test_study_resumes_only_on_same_traces(crossover_traces, tmp_path):
    def count_trials_after_tuning(traces, trial_count):
        rrlab.tune(traces=traces, trials=trial_count, out=tmp_path, **LOSSLESS_OPTIONS)
        return (tmp_path / "study.log").read_text().count(CREATE_TRIAL_OPERATION)

    assert [count_trials_after_tuning(crossover_traces, count) for count in (8, 8, 12)] == [8, 8, 12]
    assert count_trials_after_tuning(make_traces(200, compute_crossover_latency, seed=1), 8) == 20


def test_front_spans_fastest_to_most_efficient_table(front_run):
    directory, _ = front_run
    front = pd.read_csv(directory / "front.csv")
    assert len(front) > 3
    assert front.speedup.max() == pytest.approx(2, rel=0.05)
    assert front.energy_ratio.min() == pytest.approx(0.5)
    assert np.corrcoef(front.latency_ms, front.energy_ratio)[0, 1] < -0.9


def test_front_tables_load(front_run):
    directory, _ = front_run
    for file_name in pd.read_csv(directory / "front.csv").file:
        assert rrlab.load(directory / file_name).route() in ("short", "long")


def test_single_mode_on_front_has_verdict_of_static_policy(reference_directory, tmp_path):
    options = {"traces": reference_directory / "traces/quantization-study.csv", "baseline": "fp16"}
    inputs = build_inputs(**options)
    static_policies = PolicyScorer(inputs.matrix, inputs.config).static_policies
    front = rrlab.tune(**options, front=True, trials=8, out=tmp_path / "tune")["front"]
    single_mode_records = {
        mode: record for record in front for mode, share in record["mode_share"].items() if share == 1
    }
    assert len(single_mode_records.keys() - {"fp16"}) > 0
    for mode, record in single_mode_records.items():
        expected_result = static_policies.get_policy(inputs.matrix.modes.index(mode)).quality
        assert record["quality"] == expected_result.quality
        assert record["drop_bound_pp"] == expected_result.drop_bound_pp


def test_tune_returns_content_of_tune_json(front_run):
    directory, results = front_run
    # Comparing the reprs also finds NumPy scalars, enums and tuples.
    assert repr(dict(results)) == repr(json.loads((directory / "tune.json").read_text()))


def test_run_accepts_tuned_hyperparameters(crossover_traces, tmp_path):
    options = {"traces": crossover_traces, "routers": ["tree"], **LOSSLESS_OPTIONS}
    tuned = rrlab.tune(trials=3, out=tmp_path, **options)["tuned"]["tree"]
    results = rrlab.run(params=tmp_path / "params.json", out=None, **options)
    assert results["settings"]["params"]["tree"] == tuned["settings"]
    assert tuned["after"]["gain_vs_static"] > 1.2


def test_tune_deletes_stale_front_but_keeps_inputs_and_user_files(front_directory_copy, tradeoff_traces):
    directory = front_directory_copy
    (directory / "front/table-2.json").write_text("mine")
    (directory / "params.json").write_text("mine")
    rule_path = directory / "front/table-1.json"
    rrlab.tune(traces=tradeoff_traces, rule=rule_path, trials=8, out=directory, **LOSSLESS_OPTIONS)
    assert {path.name for path in (directory / "front").iterdir()} == {"table-1.json", "table-2.json"}
    assert not (directory / "front.csv").exists()
    assert (directory / "params.json").read_text() == "mine"


@pytest.mark.parametrize("file_name", ["tuned.json", "front/table-1.json"])
def test_tune_refuses_to_replace_input_table(front_directory_copy, tradeoff_traces, file_name):
    options = {"rule": front_directory_copy / file_name, "front": True, "force": True, **LOSSLESS_OPTIONS}
    with pytest.raises(rrlab.InputError, match="is an input"):
        rrlab.tune(traces=tradeoff_traces, out=front_directory_copy, **options)


def test_tune_refuses_user_file_before_any_trial(crossover_traces, tmp_path):
    (tmp_path / "sensitivity.csv").write_text("mine")
    with pytest.raises(rrlab.InputError, match=r"sensitivity\.csv: already exists"):
        rrlab.tune(traces=crossover_traces, out=tmp_path, **LOSSLESS_OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["sensitivity.csv"]


@pytest.mark.parametrize("content", ["my notes\n", '{"op_code":0,"study_name":"my-own-study"}\n'])
def test_tune_never_appends_to_foreign_study_log(crossover_traces, tmp_path, content):
    (tmp_path / "study.log").write_text(content)
    with pytest.raises(rrlab.InputError, match=r"study\.log: already exists"):
        rrlab.tune(traces=crossover_traces, out=tmp_path, force=True, **LOSSLESS_OPTIONS)
    assert (tmp_path / "study.log").read_text() == content
