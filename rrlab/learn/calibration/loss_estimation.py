"""Estimates of each lossy mode's quality loss in each region."""

from typing import NamedTuple

import numpy as np

from rrlab.learn.calibration.regions import Regions
from rrlab.quality.budget import QualityMetric
from rrlab.quality.evaluator import QualityEvaluator


class LossMoments(NamedTuple):
    mean: np.ndarray  # regions x modes
    variance: np.ndarray  # regions x modes: what one request adds to the variance of the total loss


def estimate_event_rates(regions: Regions, event_counts: np.ndarray, request_counts: np.ndarray) -> np.ndarray:
    """Estimate rare events per request, as a mode's rate times factors for the band and the task.

    Each factor is shrunk towards 1 as far as chance explains its dispersion (gamma-Poisson empirical Bayes). Both
    arrays and the result are regions x modes.
    """
    region_count, mode_count = event_counts.shape
    mode_rates = (event_counts.sum(axis=0) + 0.5) / (request_counts.sum(axis=0) + 1)
    rates = np.tile(mode_rates, (region_count, 1))

    _, task_indices = np.unique([task or "" for task in regions.tasks], return_inverse=True)
    mode_indices = np.arange(mode_count)
    band_mode_levels = regions.bands[:, None] * mode_count + mode_indices
    task_levels = np.broadcast_to(task_indices[:, None], rates.shape)
    task_mode_levels = task_indices[:, None] * mode_count + mode_indices
    for factor_levels in (band_mode_levels, task_levels, task_mode_levels):
        observed = np.bincount(factor_levels.ravel(), event_counts.ravel())
        expected = np.bincount(factor_levels.ravel(), (rates * request_counts).ravel())
        overdispersion = ((observed - expected) ** 2 - expected).sum() / max((expected**2).sum(), 1e-12)
        prior_count = 1 / np.clip(overdispersion, 0.1, 3)
        rates *= ((prior_count + observed) / (prior_count + expected))[factor_levels]
    return rates


def estimate_loss_moments(regions: Regions, evaluator: QualityEvaluator) -> LossMoments:
    """Estimate the mean and the variance of the loss of the scored fitting requests.

    Regressions and improvements are estimated separately, each as events of one typical magnitude. An event is a
    group's total, because the answers within a group change together.
    """
    has_loss = ~np.isnan(evaluator.losses) & (evaluator.metrics == QualityMetric.SCORE)[:, None] & ~evaluator.safe_mask
    regressions = np.where(has_loss, np.maximum(evaluator.losses, 0), 0)
    improvements = np.where(has_loss, np.maximum(-evaluator.losses, 0), 0)
    changes = np.array([np.bincount(evaluator.matrix.groups, column) for column in (regressions + improvements).T])
    magnitude = (changes**2).sum() / changes.sum() if changes.any() else 1.0
    request_counts = regions.sum_by_region(has_loss)

    def estimate_mean(values: np.ndarray) -> np.ndarray:
        event_counts = regions.sum_by_region(values) / magnitude
        return magnitude * estimate_event_rates(regions, event_counts, request_counts)

    mean_regression = estimate_mean(regressions)
    mean_improvement = estimate_mean(improvements)
    return LossMoments(mean_regression - mean_improvement, magnitude * (mean_regression + mean_improvement))
