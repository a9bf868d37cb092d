"""The quality guarantee of the exported router, in scenarios whose true loss is known."""

from typing import NamedTuple

import numpy as np
import pytest

import rrlab
from rrlab.learn.cross_validation import train_routers
from rrlab.routers.rule_table import RuleTable
from tests.scenarios import QUALITY_SCENARIOS, sample_features
from tests.support import build_inputs, compute_twice_as_fast_latency, make_score_function, make_traces
from tests.trials import run_guarantee_trial


class ExportedRun(NamedTuple):
    results: dict
    table: RuleTable

    @property
    def fast_metrics(self):
        return self.results["policies"]["static:fast"]


@pytest.fixture(scope="module")
def run_and_export(tmp_path_factory):
    def run(traces, **options):
        output_directory = tmp_path_factory.mktemp("run")
        results = rrlab.run(traces=traces, baseline="base", routers=["table"], out=output_directory, **options)
        return ExportedRun(results, rrlab.load(output_directory / "rules.json"))

    return run


def make_scored_traces(request_count, tasks=("chat", "math"), **regression_rate_by_task):
    score_function = make_score_function(**regression_rate_by_task)
    return make_traces(request_count, compute_twice_as_fast_latency, tasks=tasks, score=score_function)


@pytest.fixture(scope="module")
def harmless_run(run_and_export):
    return run_and_export(make_scored_traces(1500))


@pytest.fixture(scope="module")
def math_regression_run(run_and_export):
    return run_and_export(make_scored_traces(3000, math=0.2))


@pytest.fixture(scope="module")
def small_sample_run(run_and_export):
    return run_and_export(make_scored_traces(100))


def test_harmless_lossy_mode_is_exported(harmless_run):
    assert harmless_run.results["exported"] == "static:fast"
    assert harmless_run.table.route(task="chat") == "fast"


def test_exported_file_stores_certificate_and_bound(harmless_run):
    assert harmless_run.table.about["quality"] == "certified"
    assert 0 < harmless_run.table.about["drop_bound_pp"] < 1.5


def test_export_of_one_mode_serves_unseen_and_missing_tasks(harmless_run):
    assert harmless_run.table.route(task="unseen") == harmless_run.table.route() == "fast"


def test_table_sends_unseen_and_missing_tasks_to_baseline(run_and_export):
    traces = make_traces(4000, compute_twice_as_fast_latency, score=make_score_function(math=0.3))
    table = run_and_export(traces).table
    assert [table.route(task=task, prompt_tokens=100) for task in ("chat", "unseen", None)] == ["fast", "base", "base"]


def test_certified_table_keeps_violating_task_on_baseline(math_regression_run):
    assert math_regression_run.table.route(task="chat") == "fast"
    assert math_regression_run.table.route(task="math") == "base"
    assert math_regression_run.results["policies"]["table"]["quality"] == "certified"


def test_violating_mode_is_reported_with_its_task(math_regression_run):
    assert math_regression_run.fast_metrics["quality"] == "violated"
    assert math_regression_run.fast_metrics["flagged_tasks"] == ["math"]


def test_rare_violating_task_uses_baseline_although_mean_is_within_budget(run_and_export):
    run = run_and_export(make_scored_traces(4000, tasks=["chat"] * 39 + ["math"], math=0.3))
    assert run.fast_metrics["score_delta_pp"] > -1.5
    assert run.table.route(task="chat") == "fast"
    assert run.table.route(task="math") == "base"


def test_answer_names_task_that_excludes_certified_mode(run_and_export):
    run = run_and_export(make_scored_traces(4000, tasks=["chat"] * 79 + ["math"], math=0.4))
    assert run.fast_metrics["quality"] == "certified"
    assert "clearly over the quality limit on math" in " ".join(run.results["answer"])


def test_rule_tuned_from_table_of_same_traces_is_not_certified(run_and_export):
    traces = make_scored_traces(4000, math=0.3)
    table = run_and_export(traces).table
    options = {"traces": traces, "baseline": "base", "routers": ["rule-tuned"], "out": None}
    policies = rrlab.run(rule=table, **options)["policies"]
    assert (policies["rule"]["quality"], policies["rule-tuned"]["quality"]) == ("certified", "unproven")


@pytest.mark.parametrize("seed", [1, 3, 5])  # With these, the fitted requests alone do not show the harm.
def test_certified_mode_serves_every_task_that_it_does_not_harm(seed):
    inputs = build_inputs(make_scored_traces(4000, ["chat"] * 79 + ["math"], math=0.2), seed=seed, routers=["table"])
    table = train_routers(inputs.matrix, inputs.config)["table"]
    assert [table.router.route(task=task, prompt_tokens=100) for task in ("chat", "math")] == ["fast", "base"]
    assert table.quality.is_certified


def test_small_sample_is_unproven_even_without_regressions(small_sample_run):
    assert small_sample_run.table.modes == ("base",)
    assert small_sample_run.fast_metrics["quality"] == "unproven"


def test_reported_additional_requests_suffice_for_certification(run_and_export, small_sample_run):
    request_count = 100 + small_sample_run.fast_metrics["more_scored_requests"]
    assert run_and_export(make_scored_traces(request_count)).fast_metrics["quality"] == "certified"


def test_allow_unproven_exports_uncertified_mode(run_and_export):
    table = run_and_export(make_scored_traces(100), allow_unproven=True).table
    assert table.route(task="chat") == "fast"
    assert table.about["quality"] == "unproven"


def test_requests_of_one_group_are_not_independent_evidence(run_and_export):
    traces = make_scored_traces(1500)
    traces["group"] = traces.request_id.str[1:].astype(int) % 40
    assert run_and_export(traces).table.modes == ("base",)


def test_only_safe_modes_are_exported_without_scores(run_and_export):
    traces = make_traces(200, lambda features: {"base": 100.0, "cached": 80.0, "fast": 50.0})
    run = run_and_export(traces, lossless=["cached"])
    assert run.table.modes == ("cached",)
    assert run.fast_metrics["quality"] == "unmeasured"
    assert run.fast_metrics["score_delta_pp"] is None


def test_unscored_task_uses_baseline_while_scored_task_uses_lossy_mode(run_and_export):
    traces = make_scored_traces(3000)
    traces.loc[traces.task == "chat", "score"] = np.nan
    table = run_and_export(traces).table
    assert table.route(task="math") == "fast"
    assert table.route(task="chat") == "base"


@pytest.mark.parametrize(("similarity", "expected_mode"), [(0.95, "fast"), (0.7, "base")])
def test_unscored_requests_are_tested_on_similarity(run_and_export, similarity, expected_mode):
    traces = make_traces(
        400, compute_twice_as_fast_latency, similarity=lambda features, rng: {"base": np.nan, "fast": similarity}
    )
    assert run_and_export(traces).table.route(task="chat") == expected_mode


def test_significant_drop_overrides_lossless_declaration(run_and_export):
    run = run_and_export(make_scored_traces(300, chat=0.2, math=0.2), lossless=["fast"])
    assert run.table.modes == ("base",)
    assert "declared lossless" in str(run.results["answer"])


def test_changed_answers_without_drop_keep_lossless_declaration(run_and_export):
    def sample_random_scores(features, rng):
        return {mode: rng.integers(2, size=len(features)) for mode in ("base", "fast")}

    traces = make_traces(300, compute_twice_as_fast_latency, score=sample_random_scores)
    assert run_and_export(traces, lossless=["fast"]).table.modes == ("fast",)


@pytest.mark.parametrize(("per_task", "expected_rare_task_mode"), [(False, "fast"), (True, "base")])
def test_per_task_budget_needs_evidence_on_each_task(run_and_export, per_task, expected_rare_task_mode):
    table = run_and_export(make_scored_traces(2400, tasks=["chat"] * 29 + ["math"]), per_task=per_task).table
    assert table.route(task="chat") == "fast"
    assert table.route(task="math") == expected_rare_task_mode


@pytest.mark.parametrize(("confidence", "expected_mode"), [(0.95, "fast"), (0.9999, "base")])
def test_higher_confidence_needs_more_evidence(run_and_export, confidence, expected_mode):
    table = run_and_export(make_scored_traces(600), confidence=confidence).table
    assert table.route(task="chat") == expected_mode


def test_failures_count_as_wrong_answers(run_and_export):
    traces = make_scored_traces(1500)
    is_failed = (traces["mode"] == "fast") & (traces.index % 10 == 0)
    traces["status"] = np.where(is_failed, "timeout", "ok")
    run = run_and_export(traces)
    assert run.fast_metrics["score_delta_pp"] == pytest.approx(-10)
    assert run.table.modes == ("base",)


def test_export_meets_binding_budget_and_still_gains():
    scenario = QUALITY_SCENARIOS["some tasks suffer"]
    population = sample_features(10_000, np.random.default_rng(0))
    true_latency = scenario.compute_true_latency(population)
    true_drop = scenario.compute_true_drop(population)
    max_drop_pp = 0.5
    trials = [
        run_guarantee_trial(scenario.sample_traces(4000, seed), population, true_latency, true_drop, max_drop_pp, seed)
        for seed in range(4)
    ]
    drops_pp, speedups = np.transpose(trials)
    assert drops_pp.max() <= max_drop_pp
    assert speedups.mean() > 1.15
