"""Screen a sample for a mean loss above a limit, with a fixed-sample test.

The test is more sensitive than those of `LossSample`, but its error rate holds for one look only. Use it to withhold
trust from a mode, and never to certify one or to stop collecting evidence.

It is a score test: the variance is that of the maximum-likelihood distribution with the hypothesised mean, which may
put weight on a gain that was never observed. For single right-or-wrong answers this is Tango's (1998) test. It is
corrected for continuity and for most of the skew (Cornish-Fisher).
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, ndtri, xlogy

from rrlab.stats.loss_test import LossSample


def is_clearly_above(sample: LossSample, limit: float, alpha: float) -> bool:
    """Return whether a one-sided test at level `alpha` rejects a true mean loss of `limit` or less."""
    shortfall = limit * sample.sizes - sample.totals
    margin = -float(sample.counts @ shortfall)
    if margin <= 1e-9:
        return False
    max_shortfall = max(sample.max_group_loss * (sample.allows_gain + limit), shortfall.max(), 1e-12)
    null_weights = _fit_null_weights(sample.counts / sample.counts.sum(), shortfall, max_shortfall)
    # On a few groups the skew correction exceeds the normal term, and would reject a sample that is not even rare.
    if _compute_log_probability(sample.counts, null_weights) > math.log(alpha):
        return False
    unobserved_weight = max(1 - null_weights.sum(), 0)  # the probability of a group with `max_shortfall`

    variance = null_weights @ shortfall**2 + unobserved_weight * max_shortfall**2
    continuity_step = (null_weights @ np.abs(shortfall) ** 3 + unobserved_weight * max_shortfall**3) / variance
    skew = (null_weights @ shortfall**3 + unobserved_weight * max_shortfall**3) / variance
    z_score = -ndtri(alpha)
    skew_correction = skew * max(z_score * z_score - 1, 0) / 7
    critical_margin = z_score * math.sqrt(variance * sample.counts.sum()) - skew_correction
    return bool(margin - continuity_step / 2 >= critical_margin)


def _compute_log_probability(counts: np.ndarray, weights: np.ndarray) -> float:
    """Return the log of the multinomial probability of `counts`, which is a lower bound on the p-value."""
    return float(gammaln(counts.sum() + 1) - gammaln(counts + 1).sum() + xlogy(counts, weights).sum())


def _fit_null_weights(frequencies: np.ndarray, shortfall: np.ndarray, max_shortfall: float) -> np.ndarray:
    """Return the maximum-likelihood probability of each observed `shortfall`, given a true mean of zero."""

    def compute_tilted_mean(tilt: float) -> float:
        return float(frequencies @ (shortfall / (1 - tilt * shortfall)))

    max_tilt = (1 - 1e-9) / max_shortfall
    tilt = max_tilt if compute_tilted_mean(max_tilt) <= 0 else brentq(compute_tilted_mean, 0, max_tilt, xtol=1e-12)
    return frequencies / (1 - tilt * shortfall)
