"""Check the conclusions of a run on scenarios whose truth is known."""

import numpy as np
import pytest

from rrlab.evaluate.breakdown import MAX_WORKLOADS, assign_workloads, compute_breakdown
from rrlab.evaluate.evaluation import evaluate_policies
from rrlab.evaluate.findings import compute_findings
from rrlab.evaluate.findings_rule import RuleComparisonKind
from rrlab.evaluate.findings_speed import RoutingConclusion
from rrlab.evaluate.ratios import ComparisonOutcome, classify_interval
from tests.support import (
    build_inputs,
    compute_crossover_latency,
    compute_twice_as_fast_latency,
    make_score_function,
    make_traces,
    write_rule_table,
)


def evaluate_traces(traces, **options):
    inputs = build_inputs(traces, routers=["tree"], **options)
    return evaluate_policies(inputs.matrix, inputs.config)


@pytest.fixture(scope="module")
def crossover_evaluation(tmp_path_factory):
    rule_path = write_rule_table(tmp_path_factory.mktemp("rule") / "rule.json", "short")
    traces = make_traces(300, compute_crossover_latency, noise=0)
    return evaluate_traces(traces, lossless=["short", "long"], rule=rule_path, max_p95_ms=200)


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((1.01, 1.2), ComparisonOutcome.WIN),
        ((0.8, 0.99), ComparisonOutcome.LOSS),
        ((0.9, 1.1), ComparisonOutcome.TIE),
        ((1.0, 1.0), ComparisonOutcome.TIE),
        (None, ComparisonOutcome.TIE),
    ],
)
def test_interval_must_exclude_one_to_win_or_lose(interval, expected):
    assert classify_interval(interval) is expected


def test_routing_gain_is_significant_when_best_mode_varies(crossover_evaluation):
    findings = compute_findings(crossover_evaluation)
    assert sorted(crossover_evaluation.exported_table.modes) == ["long", "short"]
    assert findings.speed.routing.conclusion is RoutingConclusion.SIGNIFICANT_GAIN


def test_learned_table_beats_constant_rule(crossover_evaluation):
    finding = compute_findings(crossover_evaluation).rule
    assert finding.kind is RuleComparisonKind.DIRECT
    assert finding.table_gain.outcome is ComparisonOutcome.WIN


def test_one_mode_that_wins_everywhere_is_exported_alone():
    evaluation = evaluate_traces(make_traces(99, compute_twice_as_fast_latency), lossless=["fast"])
    assert evaluation.exported_table.modes == ("fast",)
    assert compute_findings(evaluation).speed.routing.conclusion is RoutingConclusion.ONE_MODE_WINS_EVERYWHERE


def test_faster_mode_without_scores_is_an_uncertified_alternative():
    findings = compute_findings(evaluate_traces(make_traces(40, compute_twice_as_fast_latency)))
    assert findings.speed.routing.conclusion is RoutingConclusion.NO_SAFE_ALTERNATIVE
    assert [alternative.mode for alternative in findings.quality.uncertified_alternatives] == ["fast"]
    assert findings.quality.lacks_quality_evidence


def test_faster_rule_is_reported_as_over_budget(tmp_path):
    traces = make_traces(100, compute_twice_as_fast_latency, score=make_score_function(chat=0.5, math=0.5))
    evaluation = evaluate_traces(traces, rule=write_rule_table(tmp_path / "rule.json", "fast"))
    assert compute_findings(evaluation).rule.kind is RuleComparisonKind.RULE_OVER_BUDGET


def test_breakdown_pairs_each_mode_with_baseline():
    traces = make_traces(18, compute_twice_as_fast_latency, noise=0).query("mode == 'base' or task == 'chat'")
    chat, math = compute_breakdown(evaluate_traces(traces)).workloads
    assert [metrics.speedup for metrics in chat.mode_metrics] == [1, 2]
    assert [metrics.speedup for metrics in math.mode_metrics] == [1, None]


def test_workloads_without_tasks_are_length_quartiles():
    matrix = build_inputs(make_traces(100, compute_twice_as_fast_latency).drop(columns="task")).matrix
    names, workload_indices = assign_workloads(matrix)
    assert all(name.startswith("prompt_tokens up to ") for name in names)
    assert np.bincount(workload_indices) == pytest.approx([25, 25, 25, 25], abs=2)


def test_smallest_workloads_are_merged():
    tasks = [f"task{index}" for index in range(2 * MAX_WORKLOADS)]
    names, _ = assign_workloads(build_inputs(make_traces(500, compute_twice_as_fast_latency, tasks=tasks)).matrix)
    assert len(names) == MAX_WORKLOADS
    assert names[-1] == "all others"
