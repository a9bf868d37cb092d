"""Parse, combine and describe the conditions of a rule."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from rrlab.errors import InputError
from rrlab.features.names import FEATURES, TASK

_INTEGER_LABEL_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Range(NamedTuple):
    """Bound a numeric feature, inclusively. Without either bound, it matches any request that has the feature."""

    min: float | None = None
    max: float | None = None

    def contains(self, value: Any) -> Any:
        """Test a number, or each element of an array. NaN, the missing value, is in no range."""
        lower_bound = -math.inf if self.min is None else self.min
        upper_bound = math.inf if self.max is None else self.max
        return (value >= lower_bound) & (value <= upper_bound)


type Condition = Range | frozenset[str] | frozenset[float]
# Maps a feature name to its condition. A request matches if it meets all of them.
type Conditions = dict[str, Condition]


def parse_condition(feature: str, data: object, rule_location: str) -> Condition:
    """Parse the JSON value `data`: a range, a list of values or a single value.

    Raises:
        InputError: If `data` is not a valid condition on `feature`. The message starts with `rule_location`.
    """
    location = f"{rule_location}, condition on {feature!r}"
    if not isinstance(data, dict):
        return _parse_value_set(feature, data if isinstance(data, list) else [data], location)
    if feature == TASK:
        raise InputError(f'{location}: a task is a label, so list its values, as in ["chat"]')
    return _parse_range(data, location)


def _parse_range(data: dict[str, Any], location: str) -> Range:
    unknown_keys = data.keys() - Range._fields
    if unknown_keys:
        raise InputError(f"{location}: unknown key {min(unknown_keys)!r}; a range has `min`, `max` or both")
    if not all(bound is None or _is_finite_number(bound) for bound in data.values()):
        raise InputError(f"{location}: `min` and `max` must be finite numbers")
    bounds = Range(**data)
    if bounds.min is not None and bounds.max is not None and bounds.min > bounds.max:
        raise InputError(f"{location}: `min` ({bounds.min}) is above `max` ({bounds.max}), so nothing can match")
    return bounds


def _parse_value_set(feature: str, values: list[Any], location: str) -> Condition:
    if feature == TASK:
        values = [str(value) if _is_finite_number(value) else value for value in values]
    if all(map(_is_finite_number, values)):
        return frozenset(values)
    if feature != TASK and feature in FEATURES:
        raise InputError(f"{location}: must be a range, or a list of numbers")
    if not all(isinstance(value, str) for value in values):
        raise InputError(f"{location}: must be a range, or a list of labels or of numbers")
    return frozenset(values)


def _is_finite_number(value: object) -> bool:
    # math.isfinite would overflow on a JSON integer with hundreds of digits.
    return isinstance(value, int | float) and abs(value) < 1e300


def serialize_condition(condition: Condition) -> object:
    """Return the JSON value that `parse_condition` reads as `condition`."""
    if isinstance(condition, Range):
        return {key: bound for key, bound in condition._asdict().items() if bound is not None}
    return sorted(condition)


def is_label_condition(condition: Condition) -> bool:
    """Return whether `condition` is a set of strings."""
    return isinstance(condition, frozenset) and any(isinstance(value, str) for value in condition)


def list_label_aliases(label: object) -> list[object]:
    """Return the values that match `label`. Traces store labels as text, but a caller may pass 2 for "2"."""
    if isinstance(label, str) and _INTEGER_LABEL_PATTERN.fullmatch(label):
        return [label, int(label)]
    return [label]


def map_labels_to_indices(labels: Iterable[object]) -> dict[object, int]:
    """Map every alias of each label to that label's index in `labels`."""
    return {alias: index for index, label in enumerate(labels) for alias in list_label_aliases(label)}


def intersect_conditions(first: Conditions, second: Conditions) -> Conditions:
    """Return the conditions that match a request if both `first` and `second` do.

    A feature that occurs in both must have a range in both, or a value set in both.
    """
    intersection = dict(first)
    for feature, condition in second.items():
        existing: Any = intersection.get(feature, condition)
        if isinstance(condition, Range):
            intersection[feature] = _intersect_ranges(existing, condition)
        else:
            intersection[feature] = existing & condition
    return intersection


def _intersect_ranges(first: Range, second: Range) -> Range:
    lower_bounds = [bound for bound in (first.min, second.min) if bound is not None]
    upper_bounds = [bound for bound in (first.max, second.max) if bound is not None]
    return Range(max(lower_bounds, default=None), min(upper_bounds, default=None))


def describe_conditions(conditions: Conditions) -> str:
    """Return `conditions` as text, such as "task is chat and prompt_tokens <= 384"."""
    descriptions = [_describe_condition(feature, condition) for feature, condition in conditions.items()]
    return " and ".join(descriptions) or "always"


def _describe_condition(feature: str, condition: Condition) -> str:
    if not isinstance(condition, Range):
        values = ", ".join(map(str, sorted(condition)))
        return f"{feature} is {values}" if len(condition) == 1 else f"{feature} is one of ({values})"
    if condition.min is not None and condition.max is not None:
        return f"{feature} is from {condition.min} to {condition.max}"
    if condition.min is not None:
        return f"{feature} >= {condition.min}"
    if condition.max is not None:
        return f"{feature} <= {condition.max}"
    return f"{feature} is known"
