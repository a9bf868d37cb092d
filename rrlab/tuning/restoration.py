"""Undo the changes of a search that no request gives a reason for."""

import numpy as np

from rrlab.learn.coordinate_descent import list_thresholds
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable


def restore_ineffective_thresholds(table: RuleTable, original: RuleTable, batch: FeatureBatch) -> RuleTable:
    """Give each threshold of `table` its value in `original`, unless that changes the mode of a request in `batch`."""
    mode_indices = np.array([table.modes.index(rule.mode) for rule in table.rules_with_default])

    def route_requests(candidate: RuleTable) -> np.ndarray:
        return mode_indices[batch.find_first_match([rule.when for rule in candidate.rules])]

    expected_choices = route_requests(table)
    has_changed = True
    while has_changed:  # Restoring one threshold can free another, such as the opposite bound of its range.
        has_changed = False
        for threshold in list_thresholds(original):
            value = threshold.get_value(original)
            candidate = threshold.replace_value(table, value)
            is_restored = threshold.get_value(table) != value and threshold.get_value(candidate) == value
            if is_restored and np.array_equal(route_requests(candidate), expected_choices):
                table = candidate
                has_changed = True
    return table
