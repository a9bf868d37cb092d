"""Test that a threshold keeps the author's value unless another value changes a decision."""

import pytest

from rrlab.routers.conditions import Range
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.tuning.restoration import restore_ineffective_thresholds

BATCH = FeatureBatch({"prompt_tokens": [10, 20, 300, 400]})


def build_table(bounds, mode):
    return RuleTable([Rule({"prompt_tokens": bounds}, mode)], "base")


@pytest.mark.parametrize(
    ("original", "tuned", "mode", "expected"),
    [
        pytest.param(Range(min=128), Range(min=250), "fast", Range(min=128), id="no request lies between"),
        pytest.param(Range(min=128), Range(min=350), "fast", Range(min=350), id="a request changes its mode"),
        pytest.param(Range(min=128), Range(min=350), "base", Range(min=128), id="the default has the same mode"),
        pytest.param(Range(128, 350), Range(250, 500), "fast", Range(128, 500), id="one bound of two"),
        pytest.param(Range(100, 200), Range(30, 40), "fast", Range(100, 200), id="disjoint ranges"),
    ],
)
def test_threshold_is_restored_only_if_no_decision_changes(original, tuned, mode, expected):
    table = restore_ineffective_thresholds(build_table(tuned, mode), build_table(original, "fast"), BATCH)
    assert table.rules == build_table(expected, mode).rules
