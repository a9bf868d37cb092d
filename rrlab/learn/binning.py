"""The thresholds at which a trainer may split each feature. They are round numbers, so that rules are readable."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from rrlab.routers.conditions import Condition, Range
from rrlab.routers.feature_batch import Encoding

MAX_BIN_EDGES = 62
MAX_LABELS = 254  # rarer labels are encoded as unseen
MISSING_BIN = 0


class FeatureEdges(NamedTuple):
    edges: list[float]
    is_integer: bool  # the feature takes only integer values


def build_encoding(features: pd.DataFrame) -> Encoding:
    """Return the encoding of `features`, with the `MAX_LABELS` most frequent labels of each categorical column."""
    labels = {}
    for name in features.select_dtypes("category"):
        counts = features[name].value_counts(sort=False)
        labels[name] = sorted(counts[counts > 0].nlargest(MAX_LABELS).index)
    return Encoding(tuple(features.columns), labels)


def choose_round_threshold(low: float, high: float) -> float:
    """Return the number with the fewest digits strictly between `low` and `high`, nearest their midpoint."""
    midpoint = low / 2 + high / 2
    min_digits = -math.floor(math.log10(high - low)) - 1
    for digits in range(min_digits, min_digits + 4):
        threshold = round(midpoint, digits)
        if low < threshold < high:
            return threshold
    return low


def _find_edge_intervals(sorted_values: np.ndarray, distinct_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper ends of the intervals that each get one bin edge."""
    if len(distinct_values) <= MAX_BIN_EDGES + 1:
        return distinct_values[:-1], distinct_values[1:]
    # Half of the edges are quantiles of the requests. Half are quantiles of the distinct values, to cover long tails.
    quantiles = np.arange(1, MAX_BIN_EDGES // 2 + 1) / (MAX_BIN_EDGES // 2 + 1)
    offset = 0.25 / MAX_BIN_EDGES
    half_width = 0.3 / MAX_BIN_EDGES
    samples = [(sorted_values, quantiles - offset), (distinct_values, quantiles + offset)]
    lows = np.concatenate([np.quantile(values, centers - half_width, method="lower") for values, centers in samples])
    highs = np.concatenate([np.quantile(values, centers + half_width, method="higher") for values, centers in samples])
    next_indices = np.searchsorted(distinct_values, lows, "right").clip(max=len(distinct_values) - 1)
    return lows, np.maximum(highs, distinct_values[next_indices])


def compute_bin_edges(values: np.ndarray) -> FeatureEdges:
    """Return at most `MAX_BIN_EDGES` round thresholds that spread the numeric `values` evenly, ignoring NaN."""
    sorted_values = np.sort(values[~np.isnan(values)])
    distinct_values = np.unique(sorted_values)
    is_integer = bool((sorted_values % 1 == 0).all())
    lows, highs = _find_edge_intervals(sorted_values, distinct_values)
    is_nonempty = lows < highs
    edges: set[float] = set()
    for low, high in zip(lows[is_nonempty].tolist(), highs[is_nonempty].tolist(), strict=True):
        if is_integer:
            # An integer edge is written as `max: edge` or, more often, `min: edge + 1`, so the latter is made round.
            edges.add(round(choose_round_threshold(low + 0.5, high + 0.5)) - 1)
            continue
        edge = choose_round_threshold(low, high)
        if edge in distinct_values:  # both bounds of a range are inclusive, so an edge must not equal a value
            next_value = float(distinct_values[distinct_values > edge][0])
            edge = choose_round_threshold(edge, next_value)
        edges.add(edge)
    return FeatureEdges(sorted(edges), is_integer)


@dataclass(frozen=True)
class Binning:
    """The bins of every feature.

    Bin 0 holds missing values. For a numeric feature, bin `b` holds the values above edge `b - 2` and up to edge
    `b - 1`. For a categorical feature, it holds the label at index `b - 1`.
    """

    encoding: Encoding
    edges: list[list[float]]  # per feature
    is_integer: list[bool]  # per feature

    @classmethod
    def from_features(cls, encoding: Encoding, x: np.ndarray) -> Self:
        """Choose the bins for the encoded features `x`."""
        features = []
        for name, values in zip(encoding.names, x.T, strict=True):
            if name in encoding.labels:
                label_edges = [index + 0.5 for index in range(len(encoding.labels[name]) - 1)]
                features.append(FeatureEdges(label_edges, is_integer=False))
            else:
                features.append(compute_bin_edges(values))
        return cls(encoding, [feature.edges for feature in features], [feature.is_integer for feature in features])

    @property
    def bin_counts(self) -> np.ndarray:
        """Return the number of bins of each feature, including the bin of missing values."""
        return np.array([len(edges) + 2 for edges in self.edges], int)

    @property
    def categorical_mask(self) -> np.ndarray:
        return np.array([name in self.encoding.labels for name in self.encoding.names], bool)

    def assign_bins(self, x: np.ndarray) -> np.ndarray:
        """Return requests x features: the bin of each value of the encoded features `x`."""
        bins = np.zeros(x.shape, np.uint8)
        for feature_index, edges in enumerate(self.edges):
            values = x[:, feature_index]
            bins[:, feature_index] = np.where(np.isnan(values), MISSING_BIN, 1 + np.searchsorted(edges, values))
        return bins

    def build_condition(self, feature_index: int, bins: np.ndarray) -> Condition:
        """Return the condition that matches `bins`, which exclude bin 0 and, for a numeric feature, are contiguous."""
        name = self.encoding.names[feature_index]
        if name in self.encoding.labels:
            return frozenset(self.encoding.labels[name][bin_index - 1] for bin_index in bins)
        edges = self.edges[feature_index]
        first_bin = int(bins.min())
        last_bin = int(bins.max())
        step_above_edge = 1 if self.is_integer[feature_index] else 0
        return Range(
            min=edges[first_bin - 2] + step_above_edge if first_bin > 1 else None,
            max=edges[last_bin - 1] if last_bin <= len(edges) else None,
        )
