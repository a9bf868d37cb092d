"""Exact optimization of a rule table's thresholds and modes, one at a time, without changing its structure."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, cast

import numpy as np

from rrlab.learn.binning import compute_bin_edges
from rrlab.routers.conditions import Range
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable

MAX_SWEEPS = 4
RELATIVE_GAIN_TOLERANCE = 1e-9  # a smaller gain is rounding error, and changes nothing


class Threshold(NamedTuple):
    """The location of one bound of one rule's range condition."""

    rule_index: int
    feature: str
    side: Literal["min", "max"]

    def get_value(self, table: RuleTable) -> float:
        return getattr(table.rules[self.rule_index].when[self.feature], self.side)

    def replace_value(self, table: RuleTable, value: float) -> RuleTable:
        """Return `table` with this threshold at `value`, clamped to the other bound of its range."""
        rule = table.rules[self.rule_index]
        bounds = cast(Range, rule.when[self.feature])
        if self.side == "min":
            bounds = bounds._replace(min=value if bounds.max is None else min(value, bounds.max))
        else:
            bounds = bounds._replace(max=value if bounds.min is None else max(value, bounds.min))
        rules = list(table.rules)
        rules[self.rule_index] = rule._replace(when=rule.when | {self.feature: bounds})
        return RuleTable(rules, table.default)


def list_thresholds(table: RuleTable) -> list[Threshold]:
    """Return every bound that the range conditions of `table` state, in order."""
    thresholds = []
    for rule_index, rule in enumerate(table.rules):
        for feature, condition in rule.when.items():
            if not isinstance(condition, Range):
                continue
            if condition.min is not None:
                thresholds.append(Threshold(rule_index, feature, "min"))
            if condition.max is not None:
                thresholds.append(Threshold(rule_index, feature, "max"))
    return thresholds


def list_candidate_values(threshold: Threshold, batch: FeatureBatch) -> list[float]:
    """Return the values to try, ascending. One end matches every request of `batch`, and the other matches none."""
    values = batch.get_numbers(threshold.feature)
    if np.isnan(values).all():
        return []
    edges, is_integer = compute_bin_edges(values)
    low = int(np.floor(np.nanmin(values)))
    high = int(np.ceil(np.nanmax(values)))
    if threshold.side == "max":
        return [low - 1, *edges, high]
    step_above_edge = 1 if is_integer else 0
    return [low, *(edge + step_above_edge for edge in edges), high + 1]


def replace_mode(table: RuleTable, rule_index: int, mode: str) -> RuleTable:
    """Return `table` with `mode` in the rule at `rule_index` of `rules_with_default`."""
    rules = list(table.rules_with_default)
    rules[rule_index] = rules[rule_index]._replace(mode=mode)
    return RuleTable(rules[:-1], rules[-1].mode)


def remove_stale_notes(table: RuleTable, original: RuleTable) -> RuleTable:
    """Return `table` without the note of any rule whose conditions or mode differ from those in `original`."""
    rules = [rule if rule in original.rules else rule._replace(note=None) for rule in table.rules]
    return RuleTable(rules, table.default)


class CoordinateDescent:
    """Fits tables with the structure of `template` to the requests in `batch`, choosing among `modes`.

    A threshold in `intervals` stays within its (low, high), provided that it starts there.
    """

    def __init__(
        self,
        template: RuleTable,
        batch: FeatureBatch,
        modes: tuple[str, ...],
        intervals: Mapping[Threshold, tuple[float, float]] | None = None,
    ) -> None:
        self.template = template
        self.batch = batch
        self.modes = modes
        self.candidate_values = {
            threshold: list_candidate_values(threshold, batch) for threshold in list_thresholds(template)
        }
        for threshold, (low, high) in (intervals or {}).items():
            clipped_values = {min(max(value, low), high) for value in self.candidate_values[threshold]}
            self.candidate_values[threshold] = sorted(clipped_values)

    def fit(
        self, costs: np.ndarray, initial_table: RuleTable | None = None, allowed_mask: np.ndarray | None = None
    ) -> RuleTable:
        """Return the table that minimizes the total of `costs`, up to a local optimum.

        Args:
            costs: Requests x modes, without NaN.
            initial_table: A table with the template's structure to start from; None for the template.
            allowed_mask: Rules (the default last) x modes: the modes that each rule may use; None for all.
        """
        table = initial_table or self.template
        if allowed_mask is None:
            allowed_mask = np.ones((len(table.rules_with_default), len(self.modes)), bool)
        mode_penalties = np.where(allowed_mask, 0, np.inf)
        for _ in range(MAX_SWEEPS):
            previous_table = table
            table = self._sweep_rules(table, costs, mode_penalties)
            if table.rules_with_default == previous_table.rules_with_default:
                break
        return table

    def _sweep_rules(self, table: RuleTable, costs: np.ndarray, mode_penalties: np.ndarray) -> RuleTable:
        """Optimize each rule once, from the default to the first."""
        first_matches = self.batch.find_first_match([rule.when for rule in table.rules])
        tolerance = RELATIVE_GAIN_TOLERANCE * np.abs(costs).min(axis=1).sum()
        fallthrough_costs = costs[:, 0]  # each request's cost under the later rules; the default overwrites all
        for rule_index in reversed(range(len(table.rules_with_default))):
            rule = table.rules_with_default[rule_index]
            reaches_rule = first_matches >= rule_index
            mode_totals = (reaches_rule & self.batch.match_conditions(rule.when)) @ costs + mode_penalties[rule_index]
            mode_index = self._select_mode(rule.mode, mode_totals, tolerance)
            table = replace_mode(table, rule_index, self.modes[mode_index])

            thresholds = self._list_movable_thresholds(rule_index)
            if thresholds:
                gains = (fallthrough_costs[:, None] - costs) * reaches_rule[:, None]
                for threshold in thresholds:
                    table = self._optimize_threshold(table, threshold, gains, mode_penalties[rule_index], tolerance)

            rule = table.rules_with_default[rule_index]
            rule_costs = costs[:, self.modes.index(rule.mode)]
            fallthrough_costs = np.where(self.batch.match_conditions(rule.when), rule_costs, fallthrough_costs)
        return table

    def _list_movable_thresholds(self, rule_index: int) -> list[Threshold]:
        return [
            threshold
            for threshold, values in self.candidate_values.items()
            if threshold.rule_index == rule_index and values
        ]

    def _select_mode(self, current_mode: str, mode_totals: np.ndarray, tolerance: float) -> int:
        """Return the index of the mode with the lowest total cost. A tie keeps `current_mode`."""
        if current_mode not in self.modes:
            return int(mode_totals.argmin())
        current_index = self.modes.index(current_mode)
        if mode_totals.min() < mode_totals[current_index] - tolerance:
            return int(mode_totals.argmin())
        return current_index

    def _optimize_threshold(
        self, table: RuleTable, threshold: Threshold, gains: np.ndarray, mode_penalties: np.ndarray, tolerance: float
    ) -> RuleTable:
        """Optimize `threshold` and its rule's mode jointly, since a rule may gain only if both change."""
        values, total_gains = self._compute_gain_curve(table, threshold, gains)
        total_gains -= mode_penalties
        current_gain = total_gains[0, self.modes.index(table.rules[threshold.rule_index].mode)]
        value_index, mode_index = np.unravel_index(total_gains.argmax(), total_gains.shape)
        if total_gains[value_index, mode_index] > current_gain + tolerance:
            table = threshold.replace_value(table, values[value_index])
            return replace_mode(table, threshold.rule_index, self.modes[mode_index])
        return table

    def _compute_gain_curve(
        self, table: RuleTable, threshold: Threshold, gains: np.ndarray
    ) -> tuple[list[float], np.ndarray]:
        """Return the feasible values, nearest the current one first, and the rule's total gain, values x modes."""
        current_value = threshold.get_value(table)
        values = sorted(
            {current_value, *self.candidate_values[threshold]}, key=lambda value: (abs(value - current_value), value)
        )
        values = [value for value in values if threshold.get_value(threshold.replace_value(table, value)) == value]

        sign = 1 if threshold.side == "max" else -1  # negation turns a lower bound into an upper bound
        unbounded_rule = threshold.replace_value(table, sign * np.inf).rules[threshold.rule_index]
        can_match = self.batch.match_conditions(unbounded_rule.when)
        signed_features = sign * self.batch.get_numbers(threshold.feature)[can_match]
        order = signed_features.argsort()
        cumulative_gains = np.vstack([np.zeros(gains.shape[1]), gains[can_match][order].cumsum(axis=0)])
        match_counts = np.searchsorted(signed_features[order], sign * np.array(values), "right")
        return values, cumulative_gains[match_counts]
