"""Name the tunable parameters of a rule table, and restrict the values that a search may give them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import NamedTuple, Self

from rrlab.errors import InputError, format_names
from rrlab.learn.coordinate_descent import Threshold, list_thresholds, replace_mode
from rrlab.routers.conditions import Conditions, Range
from rrlab.routers.rule_table import RuleTable

DEFAULT_RULE_LABEL = "default"

# (low, high) for a threshold, where None is unbounded; names for a mode; or either as the text of `--bound`.
type Bound = str | Sequence[float | None] | Sequence[str]
# A threshold, or the mode of the rule at this index of `rules_with_default`.
type Parameter = Threshold | int


class Interval(NamedTuple):
    """The values that a threshold may take, inclusively."""

    low: float = -math.inf
    high: float = math.inf

    def clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def intersect(self, other: Interval) -> Interval:
        return Interval(max(self.low, other.low), min(self.high, other.high))


@dataclass(frozen=True)
class SearchConstraints:
    """The user's restrictions on the search of one rule table. A frozen parameter has a single permitted value."""

    intervals: dict[Threshold, Interval] = field(default_factory=dict)
    modes: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by index in `rules_with_default`

    def __bool__(self) -> bool:
        return bool(self.intervals or self.modes)

    def get_interval(self, threshold: Threshold) -> Interval:
        return self.intervals.get(threshold, Interval())

    def select_rules(self, rule_indices: Sequence[int]) -> Self:
        """Return the constraints on the table that has only the rules at `rule_indices`, the default included."""
        new_indices = {old_index: new_index for new_index, old_index in enumerate(rule_indices)}
        intervals = {
            threshold._replace(rule_index=new_indices[threshold.rule_index]): interval
            for threshold, interval in self.intervals.items()
            if threshold.rule_index in new_indices
        }
        modes = {new_indices[index]: names for index, names in self.modes.items() if index in new_indices}
        return type(self)(intervals, modes)

    def project_table(self, table: RuleTable) -> RuleTable:
        """Return the nearest permitted table. A mode that is not permitted becomes the first that is."""
        for rule_index, modes in self.modes.items():
            if table.rules_with_default[rule_index].mode not in modes:
                table = replace_mode(table, rule_index, modes[0])
        return self.replace_thresholds(table, {})

    def is_satisfied_by(self, table: RuleTable) -> bool:
        return self.project_table(table).rules_with_default == table.rules_with_default

    def replace_thresholds(self, table: RuleTable, values: Mapping[Threshold, float]) -> RuleTable:
        """Return `table` with `values`, each clipped to its interval. A `min` above its `max` meets it at one value."""
        rules = list(table.rules)
        for rule_index, feature in dict.fromkeys(threshold[:2] for threshold in list_thresholds(table)):
            lower = Threshold(rule_index, feature, "min")
            upper = Threshold(rule_index, feature, "max")
            low, high = (self._clip_value(side, values.get(side, side.get_value(table))) for side in (lower, upper))
            if low is not None and high is not None and low > high:
                low = high = self.get_interval(upper).clip(low)
            rule = rules[rule_index]
            rules[rule_index] = rule._replace(when=rule.when | {feature: Range(low, high)})
        return RuleTable(rules, table.default)

    def serialize(self) -> str:
        """Return the text that enters the study ID. It does not depend on how the constraints were spelt."""
        intervals = sorted((*threshold, *map(float, interval)) for threshold, interval in self.intervals.items())
        return repr((intervals, sorted(self.modes.items())))

    def _clip_value(self, threshold: Threshold, value: float | None) -> float | None:
        return None if value is None else self.get_interval(threshold).clip(value)


def list_rule_labels(table: RuleTable) -> list[str]:
    """Return the label of each of `table.rules_with_default`: "rule1", "rule2" and so on, then "default"."""
    return [*(f"rule{index + 1}" for index in range(len(table.rules))), DEFAULT_RULE_LABEL]


def list_fixed_conditions(table: RuleTable) -> list[Conditions]:
    """Return, for each of `table.rules_with_default`, its conditions that have no threshold."""
    ranges = {(threshold.rule_index, threshold.feature) for threshold in list_thresholds(table)}
    return [
        {feature: condition for feature, condition in rule.when.items() if (index, feature) not in ranges}
        for index, rule in enumerate(table.rules_with_default)
    ]


def format_parameter_name(parameter: Parameter, rule_labels: Sequence[str]) -> str:
    """Return a name such as "rule2.prompt_tokens.max" or "default.mode". These names are stored in study.log."""
    if isinstance(parameter, Threshold):
        return f"{rule_labels[parameter.rule_index]}.{parameter.feature}.{parameter.side}"
    return f"{rule_labels[parameter]}.mode"


def list_parameters(table: RuleTable) -> dict[str, Parameter]:
    """Return the thresholds and modes of `table` by name, rule by rule."""
    labels = list_rule_labels(table)
    parameters: list[Parameter] = [*list_thresholds(table), *range(len(labels))]
    parameters.sort(key=lambda parameter: parameter.rule_index if isinstance(parameter, Threshold) else parameter)
    return {format_parameter_name(parameter, labels): parameter for parameter in parameters}


def resolve_constraints(
    table: RuleTable, measured_modes: Sequence[str], freeze: Sequence[str], bounds: Sequence[tuple[str, Bound]]
) -> SearchConstraints:
    """Turn the user's patterns into constraints on `table`. Those that select the same parameter all apply.

    Args:
        table: The table to tune.
        measured_modes: The modes of the traces.
        freeze: Patterns of the parameters that keep their value. A pattern is a name, its leading part or a glob.
        bounds: Patterns, each with the bound on the parameters that it selects.

    Raises:
        InputError: A pattern selects nothing, a bound is invalid, or the constraints leave no table or only one.
    """
    parameters = list_parameters(table)
    constraints = SearchConstraints()
    for pattern in freeze:
        for parameter in _select_parameters(parameters, pattern, "freeze").values():
            if isinstance(parameter, Threshold):
                constraints.intervals[parameter] = Interval(parameter.get_value(table), parameter.get_value(table))
            else:
                constraints.modes[parameter] = (table.rules_with_default[parameter].mode,)
    if len(constraints.intervals) + len(constraints.modes) == len(parameters):
        raise InputError("options: freeze: every threshold and mode is frozen; use rrlab evaluate to score it")
    for pattern, bound in bounds:
        for name, parameter in _select_parameters(parameters, pattern, "bounds").items():
            if isinstance(parameter, Threshold):
                interval = constraints.get_interval(parameter).intersect(_parse_interval(name, bound))
                constraints.intervals[parameter] = interval
                is_feasible = interval.low <= interval.high
            else:
                modes = _parse_modes(name, bound, measured_modes)
                modes = tuple(mode for mode in constraints.modes.get(parameter, modes) if mode in modes)
                constraints.modes[parameter] = modes
                is_feasible = bool(modes)
            if not is_feasible:
                raise InputError(f"options: bounds: {name}: {bound!r} contradicts `freeze` or another bound on it")
    _check_ranges(constraints, list_rule_labels(table))
    return constraints


def _select_parameters(parameters: Mapping[str, Parameter], pattern: str, option_name: str) -> dict[str, Parameter]:
    selected = {
        name: parameter
        for name, parameter in parameters.items()
        if f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)
    }
    if not selected:
        raise InputError(
            f"options: {option_name}: {pattern!r} matches no threshold or mode; "
            f"the rule table has {format_names(parameters, max_count=60)}"
        )
    return selected


def _parse_interval(name: str, bound: Bound) -> Interval:
    message = f"options: bounds: {name} is a threshold, so give LOW:HIGH, or (low, high) in Python; got {bound!r}"
    try:
        ends = [float(end) if end.strip() else None for end in bound.split(":")] if isinstance(bound, str) else bound
        low, high = ends
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    interval = Interval(_parse_end(low, -math.inf, message), _parse_end(high, math.inf, message))
    if interval.low > interval.high:
        raise InputError(f"options: bounds: {name}: the low end {interval.low} is above the high end {interval.high}")
    return interval


def _parse_end(end: object, unbounded_value: float, message: str) -> float:
    """Return one end of an interval, as an int if it is whole, so that a rule table shows 500 and not 500.0."""
    if end is None or end == unbounded_value:
        return unbounded_value
    if not isinstance(end, Real) or not math.isfinite(end):
        raise InputError(message)
    value = float(end)
    return int(value) if value.is_integer() else value


def _parse_modes(name: str, bound: Bound, measured_modes: Sequence[str]) -> tuple[str, ...]:
    names: object = bound
    if isinstance(bound, str):
        names = [bound] if bound in measured_modes else bound.split(",")
    if not isinstance(names, list | tuple) or not names or not all(mode in measured_modes for mode in names):
        raise InputError(
            f"options: bounds: {name} is a mode, so list some of {format_names(measured_modes)}; got {bound!r}"
        )
    return tuple(mode for mode in measured_modes if mode in names)


def _check_ranges(constraints: SearchConstraints, rule_labels: Sequence[str]) -> None:
    for threshold, interval in constraints.intervals.items():
        upper = threshold._replace(side="max")
        max_value = constraints.get_interval(upper).high
        if interval.low > max_value:
            raise InputError(
                f"options: bounds: {format_parameter_name(threshold, rule_labels)} must be at least {interval.low} and "
                f"{format_parameter_name(upper, rule_labels)} at most {max_value}, so nothing can match"
            )
