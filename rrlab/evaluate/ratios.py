"""Compute ratios of paired totals, and classify them as a win, a tie or a loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from rrlab.stats.intervals import MIN_GROUPS, compute_ratio_interval
from rrlab.traces.constant_arrays import is_broadcast_nan
from rrlab.traces.matrix import Matrix

INTERVAL_ALPHA = 0.05
# An alternative to the exported policy is reported only if it is faster by more than this factor.
MIN_REPORTED_GAIN = 1.01


class ComparisonOutcome(Enum):
    """The result of comparing a policy with a reference, from the policy's side."""

    WIN = auto()
    TIE = auto()
    LOSS = auto()


def classify_interval(interval: Sequence[float] | None) -> ComparisonOutcome:
    """Classify a speed-up by its `(low, high)` interval. An interval that contains 1, or None, is a tie."""
    if interval is None:
        return ComparisonOutcome.TIE
    low, high = interval
    if low > 1:
        return ComparisonOutcome.WIN
    if high < 1:
        return ComparisonOutcome.LOSS
    return ComparisonOutcome.TIE


@dataclass(frozen=True)
class Ratio:
    """A ratio of totals. `value` is None if unmeasured; `interval` is None if there are too few groups."""

    value: float | None
    interval: tuple[float, float] | None = None
    group_count: int = field(default=0, compare=False)  # the groups that are measured on both sides

    @property
    def outcome(self) -> ComparisonOutcome:
        return classify_interval(self.interval)

    @property
    def interval_list(self) -> list[float] | None:
        """Return the interval in the form that JSON records use."""
        return None if self.interval is None else list(self.interval)


def compute_ratio(
    numerator: np.ndarray,
    denominator: np.ndarray,
    matrix: Matrix,
    comparison_count: int = 1,
    min_groups: int = MIN_GROUPS,
) -> Ratio:
    """Divide two totals over the requests that are measured in both.

    Args:
        numerator: One value per request of `matrix`, NaN where unmeasured. For a speed-up, the reference's latency.
        denominator: The same for the other side.
        matrix: Supplies the weights, and the groups and order of measurement that determine the independent units.
        comparison_count: The number of intervals that must hold simultaneously (Bonferroni correction).
        min_groups: The fewest groups that get an interval.
    """
    if is_broadcast_nan(numerator) or is_broadcast_nan(denominator):
        return Ratio(None)
    paired_mask = ~np.isnan(numerator + denominator)
    paired_rows = slice(None) if paired_mask.all() else np.flatnonzero(paired_mask)
    numerators = np.ascontiguousarray(matrix.apply_weights(numerator)[paired_rows])
    denominators = np.ascontiguousarray(matrix.apply_weights(denominator)[paired_rows])
    if not numerators.sum() or not denominators.sum():
        return Ratio(None)
    alpha = INTERVAL_ALPHA / max(comparison_count, 1)
    groups = matrix.groups[paired_rows] if matrix.group_count < len(matrix) else None
    group_count = len(numerators) if groups is None else int(np.count_nonzero(np.bincount(groups)))
    time_quantiles = None if is_broadcast_nan(matrix.time_quantiles) else matrix.time_quantiles[paired_rows]
    interval = compute_ratio_interval(numerators, denominators, groups, alpha, min_groups, time_quantiles)
    return Ratio(float(numerators.sum() / denominators.sum()), interval, group_count)
