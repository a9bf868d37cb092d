"""Compute confidence intervals for paired, clustered ratios."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from rrlab.stats.batch_means import estimate_batch_variance

MIN_GROUPS = 20


def compute_ratio_interval(
    numerators: np.ndarray,
    denominators: np.ndarray,
    groups: np.ndarray | None,
    alpha: float,
    min_groups: int = MIN_GROUPS,
    time_quantiles: np.ndarray | None = None,
) -> tuple[float, float] | None:
    """Compute a two-sided confidence interval for sum(numerators) / sum(denominators).

    This is the delta method on the log ratio. The degrees of freedom shrink when a few groups carry the variance
    (Satterthwaite), as they do under heavy-tailed latencies. If consecutive batches of requests vary more than
    independent groups explain, the batches are the independent units.

    Args:
        numerators: One value per request.
        denominators: The paired value of each request.
        groups: The non-negative integer group of each request; None if each is a group of its own.
        alpha: One minus the confidence level.
        min_groups: The fewest groups that get an interval; at least 2.
        time_quantiles: The order of the measurements, from `compute_time_quantiles`; None if it is unknown.

    Returns:
        The lower and upper bounds, or None with fewer than `min_groups` groups.
    """
    group_count = len(numerators) if groups is None else np.count_nonzero(np.bincount(groups))
    if group_count < min_groups:
        return None
    ratio = float(numerators.sum() / denominators.sum())
    residuals = numerators / numerators.sum() - denominators / denominators.sum()
    squared_residuals = (residuals if groups is None else np.bincount(groups, residuals)) ** 2
    sum_of_squares = squared_residuals.sum()
    if sum_of_squares < 1e-30:
        return ratio, ratio
    degrees_of_freedom = min(group_count - 1, 3 * sum_of_squares**2 / (squared_residuals**2).sum())
    variance = sum_of_squares * group_count / (group_count - 1)
    if time_quantiles is not None:
        batch_variance = estimate_batch_variance(numerators, denominators, time_quantiles)
        if batch_variance and batch_variance.is_significantly_above(variance):
            variance = batch_variance.value
            degrees_of_freedom = min(degrees_of_freedom, batch_variance.degrees_of_freedom)
    log_margin = stdtrit(degrees_of_freedom, 1 - alpha / 2) * math.sqrt(variance)
    return ratio * math.exp(-log_margin), ratio * math.exp(log_margin)


def combine_training_intervals(
    ratios: Sequence[float], intervals: Sequence[tuple[float, float]], alpha: float
) -> tuple[float, float]:
    """Compute a confidence interval for the mean of `ratios`, which come from several trainings on the same requests.

    The trainings share their requests, so averaging does not shrink the margin for the sampling of requests. It is
    added in quadrature, on the log scale, to Student's margin for the variation between trainings.

    Args:
        ratios: The ratio of each of at least two trainings.
        intervals: The result of `compute_ratio_interval` for each.
        alpha: One minus the confidence level of the margin between trainings.
    """
    lows, highs = np.log(intervals).T
    request_margin = np.sqrt(np.mean(((highs - lows) / 2) ** 2))
    standard_error = np.log(ratios).std(ddof=1) / math.sqrt(len(ratios))
    log_margin = math.hypot(request_margin, stdtrit(len(ratios) - 1, 1 - alpha / 2) * standard_error)
    mean_ratio = float(np.mean(ratios))
    return mean_ratio * math.exp(-log_margin), mean_ratio * math.exp(log_margin)
