"""Test hypotheses about a mean loss, with an error rate that holds however often the sample is extended and retested.

A group's excess is its total loss minus the limit times its size. For a bet b in (0, 1), the product over the groups of
1 - b * excess / max_excess is a non-negative supermartingale if the true mean loss is at least the limit, and so is a
fixed mixture over bets. By Ville's inequality the mixture ever reaches 1 / alpha with a probability of at most alpha
(Waudby-Smith and Ramdas, 2024). The product does not depend on the order of the groups.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from rrlab.stats.bisection import bisect_interval

MEDIAN_BET = 0.25
BET_LOG_SIGMA = 0.8
_MAX_DOUBLINGS = 30.0


def _build_bet_prior() -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of bets and their weights: half uniform on (0, 1), and half log-normal around `MEDIAN_BET`.

    The best bet is about (limit - mean) * max_excess / variance. The log-normal half covers the usual values, and the
    uniform half bounds the cost of any other.
    """
    edges = np.concatenate([np.geomspace(1e-3, 0.2, 16, endpoint=False), np.linspace(0.2, 1, 17)])
    log_normal_weights = np.diff(ndtr(np.log(edges / MEDIAN_BET) / BET_LOG_SIGMA))
    uniform_weights = np.diff(edges)
    weights = (log_normal_weights / log_normal_weights.sum() + uniform_weights / uniform_weights.sum()) / 2
    return (edges[:-1] + edges[1:]) / 2, weights


_BETS, _BET_WEIGHTS = _build_bet_prior()


@dataclass(frozen=True)
class LossSample:
    """Observed losses, as the distinct (total, size) pairs of the groups and the frequency of each pair.

    The mean loss is the sum of the totals over the sum of the sizes. No total exceeds its size.

    Attributes:
        totals: The summed loss of a group.
        sizes: The size of a group, in requests or in tokens.
        counts: The number of groups with that total and size.
        max_group_loss: The largest total loss that is possible for any one group. A larger observed total replaces it.
        request_count: The number of requests in all groups.
        allows_gain: Whether a total may be negative, down to -`max_group_loss`.
    """

    totals: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray
    max_group_loss: float
    request_count: float
    allows_gain: bool = True

    @classmethod
    def from_losses(
        cls,
        losses: np.ndarray,
        groups: np.ndarray | None,
        max_losses: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> Self:
        """Aggregate per-request losses by group.

        A teacher-forced request can have as many disagreeing tokens as compared ones, and a bound that large would
        leave the test without power. A group's loss is therefore bounded by the larger of its summed `max_losses` and
        the largest observed total. For such counts, the error rate assumes that much larger totals are negligible.

        Args:
            losses: The loss of each request; a gain is negative.
            groups: The non-negative integer group of each request; None if each is a group of its own.
            max_losses: The largest possible loss of each request; 1 by default.
            sizes: The size of each request; 1 by default.
        """

        def sum_by_group(values: np.ndarray | None) -> np.ndarray:
            if groups is not None:
                return np.bincount(groups, values)
            return np.ones(len(losses)) if values is None else values

        group_sizes = sum_by_group(sizes)
        totals = sum_by_group(losses)
        is_occupied = group_sizes > 0
        pairs, counts = _count_pairs(totals[is_occupied], group_sizes[is_occupied])
        max_group_loss = float(max(sum_by_group(max_losses).max(), totals.max()))
        return cls(pairs.real, pairs.imag, counts.astype(float), max_group_loss, len(losses))

    @classmethod
    def from_zero_losses(cls, groups: np.ndarray, max_group_loss: float) -> Self:
        """Build the sample in which every loss is zero: the strongest evidence possible without a gain."""
        return replace(cls.from_losses(np.zeros(len(groups)), groups), max_group_loss=max_group_loss)

    @property
    def mean(self) -> float:
        """Return the mean loss per unit of size."""
        return float(self.counts @ self.totals / (self.counts @ self.sizes))

    def scale(self, factor: float) -> Self:
        """Return the sample with the same distribution and `factor` times as many groups."""
        return replace(self, counts=self.counts * factor, request_count=self.request_count * factor)

    def is_significantly_below(self, limit: float, alpha: float) -> bool:
        """Return whether the test at level `alpha` rejects a true mean loss of `limit` or more."""
        return self.mean < limit and _reaches_threshold(self._compute_log_products_below(limit), alpha)

    def is_significantly_above(self, limit: float, alpha: float) -> bool:
        """Return whether the test at level `alpha` rejects a true mean loss of `limit` or less."""
        if self.mean <= limit:
            return False
        max_shortfall = limit * self.sizes.max()
        if self.allows_gain:
            max_shortfall += self.max_group_loss
        log_products = self._compute_log_products(limit * self.sizes - self.totals, max_shortfall)
        return _reaches_threshold(log_products, alpha)

    def compute_upper_bound(self, alpha: float) -> float:
        """Return the one-sided upper bound on the mean loss. With probability 1 - `alpha` it holds at every look."""

        def is_too_low(limit: float) -> bool:
            return not self.is_significantly_below(limit, alpha)

        _, upper_bound = bisect_interval(is_too_low, self.mean, 1.0, step_count=20)
        return upper_bound

    def estimate_additional_requests(self, limit: float, alpha: float) -> int | None:
        """Estimate how many more requests with this distribution would put the mean significantly below `limit`.

        Returns:
            The request count: 0 if the test already passes, and None if no count would suffice.
        """
        if self.is_significantly_below(limit, alpha):
            return 0
        log_products = self._compute_log_products_below(limit)

        def is_too_low(doublings: float) -> bool:
            return not _reaches_threshold(log_products * 2**doublings, alpha)

        if is_too_low(_MAX_DOUBLINGS):
            return None
        _, required_doublings = bisect_interval(is_too_low, 0.0, _MAX_DOUBLINGS, step_count=20)
        return math.ceil(self.request_count * (2**required_doublings - 1))

    def _compute_log_products_below(self, limit: float) -> np.ndarray:
        return self._compute_log_products(self.totals - limit * self.sizes, self.max_group_loss * (1 - limit))

    def _compute_log_products(self, excess: np.ndarray, max_excess: float) -> np.ndarray:
        """Return, for each bet, the logarithm of the product over the groups."""
        scaled_excess = excess / max(max_excess, excess.max(), 1e-12)
        return np.log1p(np.outer(-_BETS, scaled_excess)) @ self.counts


def _count_pairs(totals: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct pairs of `totals` and `sizes` as sorted complex numbers, and the count of each."""
    if len(sizes) and (sizes == sizes[0]).all():  # Real numbers sort several times faster.
        distinct_totals, counts = np.unique(totals, return_counts=True)
        return distinct_totals + 1j * sizes[0], counts
    return np.unique(totals + 1j * sizes, return_counts=True)


def _reaches_threshold(log_products: np.ndarray, alpha: float) -> bool:
    """Return whether the mixture of the products is at least 1 / `alpha`."""
    max_log_product = log_products.max()
    log_mixture = max_log_product + math.log(_BET_WEIGHTS @ np.exp(log_products - max_log_product))
    return bool(log_mixture >= -math.log(alpha))
