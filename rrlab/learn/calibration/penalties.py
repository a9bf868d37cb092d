"""Lagrangian penalties on the score drop, one set per risk level.

Level 0 allows only the baseline and lossless modes; the last level has no penalty. A router chooses the mode with the
lowest cost plus penalty, so each level gives each trainer one candidate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rrlab.learn.calibration.loss_estimation import estimate_loss_moments
from rrlab.learn.calibration.regions import Regions
from rrlab.quality.budget import QualityMetric
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.strata import NO_STRATUM, Stratum
from rrlab.stats.bisection import bisect_interval
from rrlab.stats.loss_test import LossSample

# A level is the estimated risk that the penalties allow, as a multiple of the budget.
RISK_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15, 1.35, 1.6, 2.0, 3.0, 5.0, np.inf)
# A sequence stops half a step short of the test's boundary on average, so the steps are finer where that usually lies.
TESTED_RISK_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, *(step / 20 for step in range(11, 22)), *RISK_LEVELS[11:])
# These two penalties exceed any cost, but are finite, so that the mode stays allowed where there is no other.
FAILURE_PENALTY = 1e6
OTHER_DISTRIBUTION_PENALTY = 1e3
MIXTURE_LOG_PENALTY = 1.0  # the log evidence that the test's mixture loses against the best single bet
TYPICAL_MARGIN_SHARE = 0.6  # of the limit
MAX_SOLVER_REQUESTS = 4000
MIN_LOG_MULTIPLIER = -8.0
MAX_LOG_MULTIPLIER = 16.0
BISECTION_STEPS = 14


class CalibrationLayout(NamedTuple):
    """The strata and groups of the requests that will test the candidates. It never holds their outcomes."""

    stratum_ids: np.ndarray
    groups: np.ndarray


@dataclass(frozen=True)
class QualityPenalties:
    """The amount that each mode's quality risk adds to its cost in each region."""

    regions: Regions
    values: np.ndarray  # regions x modes, infinite where the mode is disallowed

    @classmethod
    def from_quality_values(cls, regions: Regions, values: np.ndarray) -> Self:
        """Return the penalties `values`, plus `FAILURE_PENALTY` where a mode is failing."""
        return cls(regions, values + FAILURE_PENALTY * regions.failing_mask)

    @property
    def allowed_mask(self) -> np.ndarray:
        """Return regions x modes: whether the mode may be used there."""
        return np.isfinite(self.values)

    def add_to_costs(self, costs: np.ndarray, region_indices: np.ndarray) -> np.ndarray:
        """Return `costs` (requests x modes) plus the penalties of each request's region in `region_indices`.

        The penalty of a disallowed mode is large but finite, so that a trainer can sum the results. It is twice the
        largest penalty of an allowed mode.
        """
        max_penalties = 20 * (costs.max(axis=1, keepdims=True) + costs.mean())
        values = self.values[region_indices]
        return costs + np.where(np.isinf(values), max_penalties, np.minimum(values, max_penalties / 2))


@dataclass(frozen=True)
class PenaltySchedule:
    """The penalties for any risk level.

    Attributes:
        regions: The regions of the fitting requests.
        evaluator: The quality evidence of the fitting requests.
        predicted_costs: Their expected costs, requests x modes.
        alpha: Significance level at which the candidates will be tested.
        calibration_layout: None if the candidates will not be certified. The schedule then also allows the modes
            whose quality is unknown.
    """

    regions: Regions
    evaluator: QualityEvaluator
    predicted_costs: np.ndarray
    alpha: float
    calibration_layout: CalibrationLayout | None

    def compute_safe_penalties(self) -> np.ndarray:
        """Return regions x modes: the penalties that allow only the baseline and lossless modes."""
        return np.where(self.regions.eligible_mask & self.evaluator.safe_mask, 0.0, np.inf)

    def compute_distribution_penalties(self, distribution_id: int, excluded_tasks: set[str]) -> np.ndarray:
        """Return regions x modes: penalties that choose the distribution if eligible, except on `excluded_tasks`."""
        member_mask = self.regions.eligible_mask & (self.evaluator.distribution_ids == distribution_id)
        member_mask[[task in excluded_tasks for task in self.regions.tasks]] = False
        return np.where(member_mask, 0.0, self.compute_safe_penalties() + OTHER_DISTRIBUTION_PENALTY)

    def compute_penalties(self, risk_level: float, allowed_mask: np.ndarray) -> np.ndarray:
        """Return regions x modes: the smallest penalties that keep each stratum's estimated risk within `risk_level`.

        Modes outside `allowed_mask`, which is regions x modes, are disallowed.
        """
        base_penalties = np.where(allowed_mask, self._disallowed_penalties, np.inf)
        if not self._strata:
            return base_penalties
        return base_penalties + self._apply_multipliers(self._solve_multipliers(risk_level, base_penalties))

    @cached_property
    def _scored_mask(self) -> np.ndarray:
        return (self.evaluator.stratum_ids != NO_STRATUM) & (self.evaluator.metrics == QualityMetric.SCORE)

    @cached_property
    def _strata(self) -> dict[int, Stratum]:
        """Return the strata of the scored fitting requests, by ascending id."""
        stratum_ids = np.unique(self.evaluator.stratum_ids[self._scored_mask])
        return {stratum_id: Stratum.from_id(stratum_id) for stratum_id in stratum_ids.tolist()}

    @cached_property
    def _stratum_shares(self) -> np.ndarray:
        """Return regions x strata: the share of the region's requests that are in the stratum; 1 if it has none."""
        in_stratum = self.evaluator.stratum_ids[:, None] == np.array(list(self._strata))
        region_sizes = np.bincount(self.regions.request_regions, minlength=len(self.regions))[:, None]
        return np.where(region_sizes > 0, self.regions.sum_by_region(in_stratum) / np.maximum(region_sizes, 1), 1.0)

    @cached_property
    def _max_group_sizes(self) -> np.ndarray:
        """Return the size of the largest group in each region."""
        groups = self.evaluator.matrix.groups
        max_group_sizes = np.ones(len(self.regions))
        np.maximum.at(max_group_sizes, self.regions.request_regions, np.bincount(groups)[groups])
        return max_group_sizes

    @cached_property
    def _disallowed_penalties(self) -> np.ndarray:
        """Return regions x modes: infinity where no risk level allows the mode, else 0."""
        allowed_mask = self.regions.eligible_mask
        if self.calibration_layout is not None:
            certifiable_regions = self._find_certifiable_regions(self.calibration_layout)
            is_certifiable = certifiable_regions[:, None] & ~self.regions.unmeasured_mask
            allowed_mask = allowed_mask & (self.evaluator.safe_mask | is_certifiable)
        return np.where(allowed_mask, 0.0, np.inf)

    def _find_certifiable_regions(self, layout: CalibrationLayout) -> np.ndarray:
        """Return a mask of the regions in which a lossy mode would pass the test if it showed no loss at all."""
        is_certifiable = np.ones(len(self.regions), bool)
        for stratum_index, (stratum_id, stratum) in enumerate(self._strata.items()):
            test_groups = layout.groups[layout.stratum_ids == stratum_id]
            has_stratum = self._stratum_shares[:, stratum_index] > 0
            if not len(test_groups):
                is_certifiable[has_stratum] = False
                continue
            limit = self.evaluator.budget.get_loss_limit(stratum.metric)
            for group_size in np.unique(self._max_group_sizes[has_stratum]):
                best_case = LossSample.from_zero_losses(test_groups, group_size)
                if not best_case.is_significantly_below(limit, self.alpha):
                    is_certifiable[has_stratum & (self._max_group_sizes == group_size)] = False
        return is_certifiable

    @cached_property
    def _risks(self) -> np.ndarray:
        """Return strata x regions x modes: the expected loss, plus a term for the variance that it adds to the test."""
        evaluator = self.evaluator
        layout = self.calibration_layout
        test_stratum_ids = evaluator.stratum_ids if layout is None else layout.stratum_ids
        moments = estimate_loss_moments(self.regions, evaluator)
        limit = max(evaluator.budget.get_loss_limit(QualityMetric.SCORE), 1e-6)
        log_evidence = MIXTURE_LOG_PENALTY - np.log(self.alpha)
        risks = []
        for stratum_id in self._strata:
            test_count = max((test_stratum_ids == stratum_id).sum(), 1)
            # The derivative of the test's margin, sqrt(2 * log_evidence * variance / test_count), by the variance.
            variance_weight = log_evidence / (test_count * TYPICAL_MARGIN_SHARE * limit)
            variance_penalty = min(variance_weight, 1) * moments.variance
            risk = np.maximum(moments.mean, 0) + variance_penalty
            risks.append(np.where(evaluator.safe_mask | self.regions.unmeasured_mask, 0, risk))
        return np.array(risks)

    def _apply_multipliers(self, multipliers: np.ndarray) -> np.ndarray:
        """Return the penalties, regions x modes, for one Lagrange multiplier per stratum."""
        return np.einsum("rs,s,srm->rm", self._stratum_shares, multipliers, self._risks)

    def _solve_multipliers(self, risk_level: float, base_penalties: np.ndarray) -> np.ndarray:
        """Bisect each stratum's multiplier on a logarithmic scale. It is 0 if the stratum's limit does not bind."""
        stratum_count = len(self._strata)
        rows = np.flatnonzero(self._scored_mask)
        rows = rows[:: 1 + len(rows) // MAX_SOLVER_REQUESTS]
        region_indices = self.regions.request_regions[rows]
        costs = self.predicted_costs[rows] + base_penalties[region_indices]
        stratum_indices = np.searchsorted(list(self._strata), self.evaluator.stratum_ids[rows])
        stratum_sizes = np.bincount(stratum_indices, minlength=stratum_count)
        limit = max(self.evaluator.budget.get_loss_limit(QualityMetric.SCORE), 1e-9)
        max_total_risks = np.maximum(stratum_sizes, 1) * risk_level * limit

        def find_strata_over_limit(multipliers: np.ndarray) -> np.ndarray:
            choices = (costs + self._apply_multipliers(multipliers)[region_indices]).argmin(axis=1)
            request_risks = self._risks[stratum_indices, region_indices, choices]
            return np.bincount(stratum_indices, request_risks, stratum_count) > max_total_risks

        zero_multipliers = np.zeros(stratum_count)
        is_binding = find_strata_over_limit(zero_multipliers)
        if not is_binding.any():
            return zero_multipliers

        def to_multipliers(log_multipliers: np.ndarray) -> np.ndarray:
            return np.where(is_binding, np.exp(log_multipliers), 0.0)

        _, sufficient_log_multipliers = bisect_interval(
            lambda log_multipliers: find_strata_over_limit(to_multipliers(log_multipliers)),
            np.full(stratum_count, MIN_LOG_MULTIPLIER),
            np.full(stratum_count, MAX_LOG_MULTIPLIER),
            BISECTION_STEPS,
        )
        return to_multipliers(sufficient_log_multipliers)
