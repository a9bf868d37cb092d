"""Convert the features of many requests to arrays, and match conditions against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rrlab.errors import InputError
from rrlab.routers.base import FeatureColumns
from rrlab.routers.conditions import Condition, Conditions, Range, is_label_condition, map_labels_to_indices


class FeatureBatch:
    """Wrap feature columns of equal length, converting each at most once.

    A feature that has no column is missing for every request.

    Raises:
        InputError: If `columns` is an empty mapping, or its arrays differ in length.
    """

    def __init__(self, columns: FeatureColumns) -> None:
        self._columns = columns
        self._numeric_columns: dict[str, np.ndarray] = {}
        self._categorical_columns: dict[str, pd.Categorical] = {}
        self.request_count = _count_requests(columns)

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the feature `name` as floats, with NaN where it is missing.

        Raises:
            InputError: If the column contains text.
        """
        if name not in self._numeric_columns:
            try:
                self._numeric_columns[name] = pd.Series(self._get_column(name)).to_numpy(float, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise InputError(f"the router reads {name!r} as a number, but the column contains text") from error
        return self._numeric_columns[name]

    def get_label_indices(self, name: str, labels: Sequence[object]) -> np.ndarray:
        """Return the index in `labels` of each request's value of the feature `name`, or NaN if it is not there."""
        if name not in self._categorical_columns:
            self._categorical_columns[name] = pd.Categorical(self._get_column(name))
        column = self._categorical_columns[name]
        index_by_label = map_labels_to_indices(labels)
        category_indices = [index_by_label.get(category, np.nan) for category in column.categories.tolist()]
        # A missing value has the code -1, which selects the trailing NaN.
        return np.array([*category_indices, np.nan])[column.codes]

    def match_conditions(self, conditions: Conditions) -> np.ndarray:
        """Return the mask of the requests that meet all of `conditions`."""
        match_mask = np.ones(self.request_count, bool)
        for name, condition in conditions.items():
            match_mask &= self._match_condition(name, condition)
        return match_mask

    def find_first_match(self, rule_conditions: Sequence[Conditions]) -> np.ndarray:
        """Return each request's first matching index in `rule_conditions`, or `len(rule_conditions)` if none."""
        rule_indices = np.full(self.request_count, len(rule_conditions))
        for rule_index in reversed(range(len(rule_conditions))):
            np.putmask(rule_indices, self.match_conditions(rule_conditions[rule_index]), rule_index)
        return rule_indices

    def _match_condition(self, name: str, condition: Condition) -> np.ndarray:
        if isinstance(condition, Range):
            return condition.contains(self.get_numbers(name))
        if is_label_condition(condition) or not condition:
            return ~np.isnan(self.get_label_indices(name, list(condition)))
        return np.isin(self.get_numbers(name), np.array(list(condition)))

    def _get_column(self, name: str) -> Any:
        if name in self._columns:
            return self._columns[name]
        return np.full(self.request_count, np.nan)


def _count_requests(columns: FeatureColumns) -> int:
    if isinstance(columns, pd.DataFrame):
        return len(columns)
    lengths = {len(columns[name]) for name in columns}
    if len(lengths) != 1:
        raise InputError(
            f"a batch needs at least one feature, and the same number of values for each; got lengths {sorted(lengths)}"
        )
    return lengths.pop()


@dataclass(frozen=True)
class Encoding:
    """Map features to the columns of a float array.

    Attributes:
        names: The feature of each column.
        labels: The known labels of each categorical feature. A label is encoded as its index in this list.
    """

    names: tuple[str, ...]
    labels: dict[str, list[str]]

    def encode(self, batch: FeatureBatch) -> np.ndarray:
        """Return a requests x features array. A missing value or an unknown label is NaN."""
        x = np.empty((batch.request_count, len(self.names)))
        for index, name in enumerate(self.names):
            if name in self.labels:
                x[:, index] = batch.get_label_indices(name, self.labels[name])
            else:
                x[:, index] = batch.get_numbers(name)
        return x
