"""Regions of the feature space in which a mode fails while another answers, and rules that route around them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from rrlab.learn.failure_kinds import find_failure_kinds
from rrlab.learn.fitting import Fitting
from rrlab.learn.tree_splitting import LeafRule
from rrlab.quality.failures import find_failing_requests
from rrlab.routers.conditions import Conditions, Range, intersect_conditions
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.traces.matrix import Matrix

# A condition only approximates a kind of request that several features define, so a region may hold others too.
MIN_FAILING_SHARE = 0.2


class FailureRegion(NamedTuple):
    """The requests that meet `conditions` and belong to no earlier region."""

    conditions: Conditions
    failing_mask: np.ndarray  # per mode: it fails these requests, and another mode answers them


def find_failure_regions(matrix: Matrix, fitting: Fitting) -> list[FailureRegion]:
    """Return first-match regions, the last without conditions, or an empty list if no mode is failing in any.

    The regions state the result of `find_failing_requests` as conditions on the features of `fitting`, which must
    hold the same requests as `matrix`.
    """
    failing_mask = find_failing_requests(matrix)
    if not failing_mask.any():
        return []
    regions = [
        FailureRegion(cell.conditions, failing_mask[cell.rows].mean(axis=0) >= MIN_FAILING_SHARE)
        for cell in _partition_by_failure_kind(fitting.features, failing_mask)
    ]
    if not any(region.failing_mask.any() for region in regions):
        return []
    return regions


def avoid_failures(
    table: RuleTable, failure_regions: Sequence[FailureRegion], modes: tuple[str, ...], replacement_order: Sequence[int]
) -> RuleTable:
    """Return `table` with each rule's mode replaced in the regions where it is failing.

    Args:
        table: The rules to change.
        failure_regions: The result of `find_failure_regions`.
        modes: The mode names, in the order of each `failing_mask`.
        replacement_order: Indices into `modes`. The first that is not failing is the replacement; without one, the
            rule keeps its mode.
    """
    if not failure_regions:
        return table
    rules: list[Rule] = []
    for rule in table.rules_with_default:
        preference = [modes.index(rule.mode), *replacement_order]
        region_rules = []
        for region in failure_regions:
            conditions = intersect_if_satisfiable(rule.when, region.conditions)
            if conditions is not None:
                mode_index = next((index for index in preference if not region.failing_mask[index]), preference[0])
                region_rules.append(rule._replace(when=conditions, mode=modes[mode_index]))
        # The last rule is the most general, so the rules directly before it need a different mode to have an effect.
        while len(region_rules) > 1 and region_rules[-2].mode == region_rules[-1].mode:
            del region_rules[-2]
        rules += region_rules
    return RuleTable(rules[:-1], rules[-1].mode)


def _partition_by_failure_kind(features: pd.DataFrame, failing_mask: np.ndarray) -> list[LeafRule]:
    """Return first-match cells that no mode's failure kind divides. `failing_mask` is requests x modes."""
    batch = FeatureBatch(features)
    cells = [LeafRule({}, np.arange(len(failing_mask)))]
    for is_failing in failing_mask.T:
        for conditions in find_failure_kinds(features, is_failing):
            match_mask = batch.match_conditions(conditions)
            cells = [part for cell in cells for part in _split_cell(cell, conditions, match_mask)]
    return cells


def _split_cell(cell: LeafRule, conditions: Conditions, match_mask: np.ndarray) -> list[LeafRule]:
    is_matched = match_mask[cell.rows]
    if is_matched.all() or not is_matched.any():
        return [cell]
    return [
        LeafRule(intersect_conditions(cell.conditions, conditions), cell.rows[is_matched]),
        LeafRule(cell.conditions, cell.rows[~is_matched]),
    ]


def intersect_if_satisfiable(rule_conditions: Conditions, region_conditions: Conditions) -> Conditions | None:
    """Return the conditions that match a request if both arguments do, or None if no request can match them."""
    comparable_conditions = dict(region_conditions)
    for name, bounds in region_conditions.items():
        values = rule_conditions.get(name)
        if isinstance(bounds, Range) and isinstance(values, frozenset):  # a hand-written list of numbers
            comparable_conditions[name] = frozenset(float(value) for value in values if bounds.contains(value))
    intersection = intersect_conditions(rule_conditions, comparable_conditions)
    for condition in intersection.values():
        if isinstance(condition, Range):
            if condition.min is not None and condition.max is not None and condition.min > condition.max:
                return None
        elif not condition:
            return None
    return intersection
