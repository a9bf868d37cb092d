"""The search space of a rule table: each rule's mode and thresholds, with the table's structure fixed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from optuna.trial import BaseTrial, FixedTrial

from rrlab.learn.coordinate_descent import CoordinateDescent, Threshold, replace_mode
from rrlab.routers.rule_table import RuleTable
from rrlab.tuning.constraints import Interval, SearchConstraints, format_parameter_name
from rrlab.tuning.search import TrialParameters

MIN_LOG_SCALE_RATIO = 30  # of a threshold's highest value to its lowest
RANGE_DIGITS = 4  # a fractional threshold is rounded to this many significant digits of its range


class RuleTableSpace(ABC):
    """Maps between trial parameters and tables. The parameter names are stored in study.log, and must not change.

    Args:
        descent: Has the template table, the mode names and each threshold's candidate values.
        allowed_mask: The modes that each rule may use, with a last row for the default.
    """

    def __init__(self, descent: CoordinateDescent, allowed_mask: np.ndarray) -> None:
        self._template = descent.template
        self._allowed_modes = [[descent.modes[index] for index in np.flatnonzero(row)] for row in allowed_mask]
        self._candidate_values = descent.candidate_values

    @abstractmethod
    def suggest_table(self, trial: BaseTrial) -> RuleTable:
        """Return the table for the parameters that `trial` suggests."""

    @abstractmethod
    def encode_table(self, table: RuleTable) -> TrialParameters:
        """Return the point of the space that is nearest to `table`."""

    def decode_parameters(self, parameters: TrialParameters) -> RuleTable:
        return self.suggest_table(FixedTrial(parameters))

    def _suggest_modes(self, trial: BaseTrial, names: Sequence[str]) -> RuleTable:
        table = self._template
        for rule_index, (name, modes) in enumerate(zip(names, self._allowed_modes, strict=True)):
            table = replace_mode(table, rule_index, str(trial.suggest_categorical(name, modes)))
        return table

    def _encode_modes(self, table: RuleTable, names: Sequence[str]) -> TrialParameters:
        rules = zip(names, table.rules_with_default, self._allowed_modes, strict=True)
        return {name: rule.mode if rule.mode in modes else modes[0] for name, rule, modes in rules}


class ValueSpace(RuleTableSpace):
    """Has each threshold in its feature's unit, under the name that `freeze` and `bounds` use for it.

    Args:
        descent: As for `RuleTableSpace`. Its candidate values must satisfy `constraints`.
        allowed_mask: As for `RuleTableSpace`.
        constraints: The constraints on the template.
        rule_labels: The label that each rule of the template has in the user's table.
    """

    def __init__(
        self,
        descent: CoordinateDescent,
        allowed_mask: np.ndarray,
        constraints: SearchConstraints,
        rule_labels: Sequence[str],
    ) -> None:
        super().__init__(descent, allowed_mask)
        self._constraints = constraints
        self._mode_names = [format_parameter_name(index, rule_labels) for index in range(len(rule_labels))]
        self._threshold_names = {
            threshold: format_parameter_name(threshold, rule_labels)
            for threshold, values in self._candidate_values.items()
            if len(values) > 1
        }

    def suggest_table(self, trial: BaseTrial) -> RuleTable:
        table = self._suggest_modes(trial, self._mode_names)
        values = {threshold: self._suggest_value(trial, threshold) for threshold in self._threshold_names}
        return self._constraints.replace_thresholds(table, values)

    def encode_table(self, table: RuleTable) -> TrialParameters:
        parameters = self._encode_modes(table, self._mode_names)
        for threshold, name in self._threshold_names.items():
            value = self._get_range(threshold).clip(threshold.get_value(table))
            parameters[name] = int(value) if self._is_integer(threshold) else value
        return parameters

    def _get_range(self, threshold: Threshold) -> Interval:
        values = self._candidate_values[threshold]
        return Interval(values[0], values[-1])

    def _is_integer(self, threshold: Threshold) -> bool:
        values = [threshold.get_value(self._template), *self._candidate_values[threshold]]
        return all(float(value).is_integer() for value in values)

    def _suggest_value(self, trial: BaseTrial, threshold: Threshold) -> float:
        name = self._threshold_names[threshold]
        low, high = self._get_range(threshold)
        is_logarithmic = low > 0 and high >= MIN_LOG_SCALE_RATIO * low
        if self._is_integer(threshold):
            return trial.suggest_int(name, int(low), int(high), log=is_logarithmic)
        value = trial.suggest_float(name, low, high, log=is_logarithmic)
        if value == threshold.get_value(self._template) or value in self._candidate_values[threshold]:
            return value
        return round(value, RANGE_DIGITS - math.floor(math.log10(high - low)))


class IndexSpace(RuleTableSpace):
    """Has each threshold as an index into its candidate values. A stored study with such parameters resumes in it."""

    FIRST_PARAMETER_NAME = "line 1 mode"

    def suggest_table(self, trial: BaseTrial) -> RuleTable:
        table = self._suggest_modes(trial, self._list_mode_names())
        for threshold in self._candidate_values:
            values = self._list_values(threshold)
            value_index = trial.suggest_int(self._format_threshold_name(threshold), 0, len(values) - 1)
            table = threshold.replace_value(table, values[value_index])
        return table

    def encode_table(self, table: RuleTable) -> TrialParameters:
        parameters = self._encode_modes(table, self._list_mode_names())
        for threshold in self._candidate_values:
            distances = np.abs(np.array(self._list_values(threshold)) - threshold.get_value(table))
            parameters[self._format_threshold_name(threshold)] = int(distances.argmin())
        return parameters

    def _list_values(self, threshold: Threshold) -> list[float]:
        return sorted({threshold.get_value(self._template), *self._candidate_values[threshold]})

    def _list_mode_names(self) -> list[str]:
        return [f"line {rule_index + 1} mode" for rule_index in range(len(self._allowed_modes))]

    @staticmethod
    def _format_threshold_name(threshold: Threshold) -> str:
        return f"rule {threshold.rule_index + 1} {threshold.feature} {threshold.side}"
