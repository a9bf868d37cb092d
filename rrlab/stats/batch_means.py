"""Estimate the variance of a paired ratio from consecutive batches of requests.

Requests that are measured at about the same time share a queue and the machine's current speed, so their latencies
are correlated even if they are in different groups.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri

BATCH_COUNT = 10
MIN_BATCH_SIZE = 2
# The probability that independent requests are treated as correlated.
CORRELATION_ALPHA = 0.1
# A difference below this share of the mean difference is one measurement on both sides, plus decision time.
MIN_RELATIVE_DIFFERENCE = 0.05
# Tasks are sorted if they change after at most this share of the requests.
MAX_SORTED_CHANGE_RATE = 0.1
# Von Neumann's ratio, halved, of BATCH_COUNT independent batches is below this in 1% of the data sets.
TREND_VARIANCE_RATIO = 0.38


class VarianceEstimate(NamedTuple):
    """A variance, and the degrees of freedom of its estimate."""

    value: float
    degrees_of_freedom: float

    def is_significantly_above(self, variance: float) -> bool:
        """Return whether `value` exceeds the known `variance` in a chi-squared test."""
        return self.value * self.degrees_of_freedom > variance * chdtri(self.degrees_of_freedom, CORRELATION_ALPHA)


def compute_time_quantiles(times: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Return the quantile of each of `times`, or NaN where the time is NaN.

    If `tasks` were measured one after another, the quantile is within the request's task, so that every range of
    quantiles has the same mix of tasks.
    """
    requests = pd.DataFrame({"time": times, "task": pd.factorize(tasks)[0]})
    ordered_tasks = requests.dropna().sort_values("time")["task"]
    if np.count_nonzero(np.diff(ordered_tasks)) > MAX_SORTED_CHANGE_RATE * len(ordered_tasks):
        requests["task"] = 0
    times_by_task = requests.groupby("task")["time"]
    return ((times_by_task.rank() - 0.5) / times_by_task.transform("count")).to_numpy()


def estimate_batch_variance(
    numerators: np.ndarray, denominators: np.ndarray, time_quantiles: np.ndarray
) -> VarianceEstimate | None:
    """Estimate the variance of log(sum(numerators) / sum(denominators)). Return None if there are too few requests.

    A gain on one part of a sorted workload must not count as noise. So only the requests whose sides differ are
    batched, and if the batches have a step or a trend, only the differences between adjacent ones are used.
    """
    differences = np.abs(numerators - denominators)
    mask = (differences > MIN_RELATIVE_DIFFERENCE * differences.mean()) & ~np.isnan(time_quantiles)
    if mask.sum() < MIN_BATCH_SIZE * BATCH_COUNT:
        return None
    quantiles = time_quantiles[mask]
    boundaries = np.quantile(quantiles, np.arange(1, BATCH_COUNT) / BATCH_COUNT)
    batches = np.searchsorted(boundaries, quantiles)
    # Rows are the two sides, and columns the batches.
    shares = np.array(
        [np.bincount(batches, side[mask], BATCH_COUNT) / side.sum() for side in (numerators, denominators)]
    )
    side_shares = shares.sum(axis=1, keepdims=True)
    if not side_shares.all():
        return None
    residuals = np.subtract(*shares / side_shares) * np.sqrt(np.mean(side_shares**2))

    variance = BATCH_COUNT * residuals.var(ddof=1)
    adjacent_variance = BATCH_COUNT * np.mean(np.diff(residuals) ** 2) / 2
    if adjacent_variance < TREND_VARIANCE_RATIO * variance:
        return VarianceEstimate(adjacent_variance, 2 * (BATCH_COUNT - 1) ** 2 / (3 * BATCH_COUNT - 4))
    return VarianceEstimate(variance, BATCH_COUNT - 1)
