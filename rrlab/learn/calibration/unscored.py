"""Selection of the regions in which a lossy mode may serve requests that have no right answer.

Their limit applies to the requests that a distribution serves, so serving fewer of them only weakens the evidence.
A region is therefore open to a distribution at every risk level or at none.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rrlab.learn.calibration.regions import Regions
from rrlab.quality.budget import QualityMetric
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.traces.matrix import gather_chosen

MAX_TESTED_DISTRIBUTIONS = 2  # each takes a share of alpha
PRIOR_REQUEST_COUNT = 10  # the weight of a mode's overall mean loss in a region's estimate
# The fitting requests predict the test's result with noise, so a policy is tested if this many times the test
# requests would certify it.
TEST_SIZE_TOLERANCE = 2.0


def get_unscored_mask(evaluator: QualityEvaluator) -> np.ndarray:
    """Return a mask of the requests that are tested on their outputs."""
    return evaluator.evaluated_mask & (evaluator.metrics == QualityMetric.OUTPUT)


@dataclass(frozen=True)
class UnscoredEligibility:
    """What the fitting requests show about the lossy modes on unscored requests. It reads no test outcome.

    Attributes:
        regions: The regions of the fitting requests.
        evaluator: The quality evidence of the fitting requests.
        predicted_costs: Their expected costs, requests x modes.
        unscored_region_mask: Per region, whether it holds an unscored request, for fitting or for the test.
        test_request_count: The number of unscored test requests.
    """

    regions: Regions
    evaluator: QualityEvaluator
    predicted_costs: np.ndarray
    unscored_region_mask: np.ndarray
    test_request_count: int

    def get_allowed_mask(self, distribution_ids: tuple[int, ...]) -> np.ndarray:
        """Return regions x modes: where a mode is allowed if only `distribution_ids` may serve unscored requests."""
        is_selected = np.isin(self.evaluator.distribution_ids, distribution_ids)
        return self.evaluator.safe_mask | ~self.unscored_region_mask[:, None] | (is_selected & self._within_limit_mask)

    def select_distributions(self, alpha: float) -> list[int]:
        """Return the ids of the distributions that are worth a test at `alpha`, with the largest saving first."""
        if not self.test_request_count or not self._unscored_mask.any():
            return []
        evaluator = self.evaluator
        regions = self.regions
        measured_mask = regions.eligible_mask & ~regions.unmeasured_mask
        total_costs = {}
        for distribution_id in np.unique(evaluator.distribution_ids[~evaluator.safe_mask]).tolist():
            is_member = evaluator.distribution_ids == distribution_id
            allowed_mask = measured_mask & (evaluator.safe_mask | (is_member & self._within_limit_mask))
            costs = np.where(allowed_mask[regions.request_regions], self.predicted_costs, np.inf)
            choices = np.where(self._unscored_mask, costs.argmin(axis=1), evaluator.matrix.baseline)
            if is_member[choices].any() and self.is_likely_to_pass(choices, alpha):
                total_costs[distribution_id] = gather_chosen(self.predicted_costs, choices).sum()
        return sorted(total_costs, key=total_costs.__getitem__)[:MAX_TESTED_DISTRIBUTIONS]

    def is_likely_to_pass(self, choices: np.ndarray, alpha: float) -> bool:
        """Return whether the fitting requests' `choices` may pass the test of the unscored requests at `alpha`."""
        test_share = TEST_SIZE_TOLERANCE * self.test_request_count / self._unscored_mask.sum()
        return self.evaluator.estimate_additional_requests(choices, alpha, test_share)[QualityMetric.OUTPUT] == 0

    @cached_property
    def _unscored_mask(self) -> np.ndarray:
        return get_unscored_mask(self.evaluator)

    @cached_property
    def _within_limit_mask(self) -> np.ndarray:
        """Return regions x modes: whether the estimated mean loss on unscored requests is within the limit."""
        has_loss = ~np.isnan(self.evaluator.losses) & self._unscored_mask[:, None]
        total_losses = self.regions.sum_by_region(np.where(has_loss, self.evaluator.losses, 0))
        request_counts = self.regions.sum_by_region(has_loss)
        overall_means = total_losses.sum(axis=0) / np.maximum(request_counts.sum(axis=0), 1)
        means = (total_losses + PRIOR_REQUEST_COUNT * overall_means) / (request_counts + PRIOR_REQUEST_COUNT)
        return means <= self.evaluator.budget.get_loss_limit(QualityMetric.OUTPUT)
