"""Test a policy's constraints, and summarize them as a `QualityResult`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rrlab.quality.budget import QualityLimit, QualityMetric
from rrlab.quality.constraints import Constraint
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.stats.loss_test import LossSample


@dataclass(frozen=True)
class ConstraintResult:
    """The outcome of the tests of one constraint. `sample` is None if the constraint has no test requests."""

    constraint: Constraint
    sample: LossSample | None
    is_passed: bool
    is_refuted: bool
    upper_bound: float | None  # None for a check, or without a sample

    @property
    def loss_limit(self) -> float:
        """Return the limit that the constraint passed, or else the one that it would have to pass."""
        return self.constraint.loss_limit if self.is_passed else self.constraint.attainable_limit

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """Return a key by which the constraint that decides the verdict is the greatest."""
        used_share = 0.0 if self.upper_bound is None else self.upper_bound / max(self.loss_limit, 1e-12)
        if self.constraint.is_check:
            # A subset decides only where all of the evidence does not.
            used_share = -math.inf if self.is_passed or self.constraint.is_subset_check else math.inf
        return self.is_refuted, not self.is_passed, used_share


def evaluate_constraints(
    constraints: list[Constraint], alpha: float, refutation_alpha: float, test_mask: np.ndarray | None
) -> list[ConstraintResult]:
    """Test each constraint on the requests in `test_mask`.

    Args:
        constraints: The constraints of one policy.
        alpha: Significance level of each certification and bound. Every constraint must pass (an intersection-union
            test), so it is not divided.
        refutation_alpha: Significance level of all refutations together. The checks share half of it.
        test_mask: The requests to test on; None tests on all.
    """
    results = []
    check_count = sum(constraint.is_check for constraint in constraints)
    family_alpha = refutation_alpha / 2 if check_count else refutation_alpha
    for constraint in constraints:
        sample = constraint.create_sample(test_mask)
        is_passed = constraint.passes_test(alpha, test_mask)
        if sample is None:
            results.append(ConstraintResult(constraint, None, is_passed, is_refuted=False, upper_bound=None))
            continue
        family_size = check_count if constraint.is_check else len(constraints) - check_count
        is_refuted = not is_passed and sample.is_significantly_above(
            constraint.attainable_limit, family_alpha / family_size
        )
        upper_bound = None if constraint.is_check else sample.compute_upper_bound(alpha)
        results.append(ConstraintResult(constraint, sample, is_passed, is_refuted, upper_bound))
    return results


def summarize_results(status: QualityStatus, results: list[ConstraintResult]) -> QualityResult:
    """Return a result with the confidence bound of each measure's worst constraint, and the deciding limit."""
    if not results:
        return QualityResult(status)
    deciding_table = max(results, key=lambda result: result.severity).constraint.table
    summary = QualityResult(status, deciding_limit=deciding_table.limit, failed_check=deciding_table.check)
    for result in sorted(results, key=lambda result: result.severity):  # the worst of each measure comes last
        if result.sample is None or result.upper_bound is None:
            continue
        match result.constraint.table.limit:
            case QualityLimit.DROP:
                summary = replace(
                    summary, drop_bound_pp=100 * result.upper_bound, tested_drop_pp=100 * result.sample.mean
                )
            case QualityLimit.SIMILARITY:
                summary = replace(summary, similarity_bound=1 - result.upper_bound)
            case QualityLimit.DISAGREEMENT:
                summary = replace(
                    summary,
                    disagreement=result.sample.mean,
                    disagreement_bound=result.upper_bound,
                    disagreement_limit=result.loss_limit,
                )
    return summary


def estimate_request_counts(
    constraints: list[Constraint], alpha: float, test_share: float
) -> dict[QualityMetric, int | None]:
    """Estimate, per metric, how many more requests with the observed losses would certify all `constraints`.

    Constraints on the same requests need the largest of their counts, and those on different requests the sum.
    """
    counts_by_rows: dict[QualityMetric, dict[bytes, float]] = {metric: {} for metric in QualityMetric}
    for constraint in constraints:
        counts = counts_by_rows[constraint.metric]
        key = constraint.rows.tobytes()
        counts[key] = max(counts.get(key, 0), _estimate_request_count(constraint, alpha, test_share))
    totals = {metric: sum(counts.values()) / test_share for metric, counts in counts_by_rows.items()}
    return {metric: None if math.isinf(total) else math.ceil(total) for metric, total in totals.items()}


def _estimate_request_count(constraint: Constraint, alpha: float, test_share: float) -> float:
    """Return the additional test requests that `constraint` needs, or infinity if no count is likely to suffice."""
    if constraint.is_check and constraint.passes_test(alpha):
        return 0
    sample = constraint.create_sample()
    if sample is None or (constraint.is_check and constraint.is_over_limit()):
        return math.inf
    test_sample = sample.scale(test_share)
    if constraint.is_check:  # Twice the requests either clear a borderline check or confirm it.
        return test_sample.request_count
    request_count = test_sample.estimate_additional_requests(constraint.attainable_limit, alpha)
    return math.inf if request_count is None else max(request_count, constraint.count_missing_groups(test_sample))
