"""The shares of the data and of alpha that the quality test gets, and the number of requests that it needs."""

import numpy as np

from rrlab.quality.budget import QualityBudget, QualityMetric
from rrlab.stats.loss_test import LossSample

CALIBRATION_SHARE = 0.7  # of the groups, held out from fitting to test the candidates
# The exported file is the table or a single mode, so their tests share the probability of a wrong certificate.
TABLE_ALPHA_SHARE = 0.8


def estimate_certification_sample_size(changed_share: float, budget: QualityBudget) -> int:
    """Estimate the scored requests needed for a 50% probability of certifying a harmless lossy mode.

    Args:
        changed_share: Share of the answers whose correctness differs from the baseline's. Half of them are taken to
            be improvements and half regressions.
        budget: The budget to certify against.

    Returns:
        The number of independent requests, for fitting and calibration together, rounded to a multiple of 10.
    """
    losses = np.array([-1.0, 0.0, 1.0])
    loss_shares = np.array([changed_share / 2, 1 - changed_share, changed_share / 2])
    sample = LossSample(losses, np.ones(3), loss_shares, max_group_loss=1.0, request_count=1.0)
    limit = budget.get_loss_limit(QualityMetric.SCORE)
    additional_count = sample.estimate_additional_requests(limit, budget.alpha * TABLE_ALPHA_SHARE) or 0
    return int(round((sample.request_count + additional_count) / CALIBRATION_SHARE, -1))
