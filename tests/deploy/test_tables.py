import pytest

from rrlab.deploy.tables import add_busy_rules, prune_modes
from rrlab.evaluate.export_selection import ExportCandidate, build_static_candidate
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.routers.rule_table import Rule, RuleTable
from tests.support import build_inputs, make_traces

TABLE = RuleTable([Rule({"task": frozenset(["math"])}, "fast")], "base")


def create_candidate(fast_ms, lossless):
    traces = make_traces(40, lambda features: {"base": 100.0, "fast": fast_ms}, noise=0)
    inputs = build_inputs(traces, lossless=lossless)
    scorer = PolicyScorer(inputs.matrix, inputs.config)
    return scorer, ExportCandidate("table", TABLE, scorer.create_policy(TABLE))


@pytest.mark.parametrize(
    ("fast_ms", "lossless", "max_mode_count", "expected_modes"),
    [
        (99.0, ["fast"], 2, {"base"}),
        (50.0, ["fast"], 2, {"base", "fast"}),
        (50.0, ["fast"], 1, {"base"}),
        (99.0, [], 2, {"base", "fast"}),
    ],
    ids=["saves too little", "saves enough", "does not fit", "has other outputs"],
)
def test_engine_is_replaced_within_its_distribution(fast_ms, lossless, max_mode_count, expected_modes):
    scorer, candidate = create_candidate(fast_ms, lossless)
    pruned = prune_modes(scorer, candidate, [scorer.matrix.baseline], lambda modes: len(modes) <= max_mode_count)
    assert set(pruned.table.modes) == expected_modes


def test_busy_lossy_mode_gets_no_unseen_task_and_decides_the_verdict():
    scorer, candidate = create_candidate(50.0, [])
    export = add_busy_rules(scorer, candidate, build_static_candidate(scorer, scorer.matrix.modes.index("fast")), 1)
    assert [export.table.route(task=task, concurrency=2) for task in ("chat", "unseen")] == ["fast", "base"]
    assert not export.policy.quality.is_certified
