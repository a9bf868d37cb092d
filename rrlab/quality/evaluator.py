"""Tests of a policy's quality against the baseline's. `compute_verdict` gives every command's verdict."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rrlab.quality.budget import QualityBudget, QualityMetric
from rrlab.quality.caching import cache_by_content
from rrlab.quality.constraints import Constraint
from rrlab.quality.distributions import SAFE_DISTRIBUTION, assign_distributions, find_split_modes
from rrlab.quality.evidence import QualityEvidence, select_evidence
from rrlab.quality.failures import find_failing_requests
from rrlab.quality.loss_tables import LossTable, LossTables, compute_loss_tables
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.quality.sample_size import TABLE_ALPHA_SHARE
from rrlab.quality.strata import NO_STRATUM, compute_stratum_ids
from rrlab.quality.subset_checks import build_subset_checks
from rrlab.quality.support import find_out_of_support_requests
from rrlab.quality.verdict import estimate_request_counts, evaluate_constraints, summarize_results
from rrlab.traces.constant_arrays import is_broadcast, is_broadcast_nan
from rrlab.traces.matrix import Matrix, gather_chosen

TASK_VIOLATION_ALPHA = 0.01


class _DisagreementLimits(NamedTuple):
    """Per mode, the limit on its token disagreement, and the highest that more scored requests could make it."""

    current: np.ndarray
    attainable: np.ndarray


@dataclass(frozen=True)
class QualityEvaluator:
    """The quality evidence in a matrix, and the tests that use it.

    A policy is passed as `choices`: the index of the chosen mode for each request of `matrix`. It has one constraint on
    the mean score drop of all scored requests. Each lossy distribution adds constraints on the unscored requests that
    it serves. With `budget.per_task`, each constraint applies to each task.

    Attributes:
        matrix: The requests and their outcomes.
        safe_mask: Per mode, whether it is the baseline or lossless, so that its true loss is zero.
        budget: The limits to test against.
        parent: The evaluator of which this one holds a subset. It decides the distributions and their limits.
    """

    matrix: Matrix
    safe_mask: np.ndarray
    budget: QualityBudget
    parent: QualityEvaluator | None = None

    def select_requests(self, request_mask: np.ndarray) -> Self:
        """Return the evaluator of the requests in `request_mask`, with the same distributions and limits."""
        if request_mask.all():
            return self
        return replace(self, matrix=self.matrix.select_requests(request_mask), parent=self)

    def compute_verdict(
        self, choices: np.ndarray, test_mask: np.ndarray | None = None, table_count: int = 1
    ) -> QualityResult:
        """Return the verdict on a policy.

        `test_mask` and `table_count` do not apply to a policy that `has_distribution_test`.

        Args:
            choices: The policy.
            test_mask: The requests on which the policy was not fitted; None means all.
            table_count: The number of policies that share `table_alpha`.
        """
        return self.evaluate(choices, *self._select_test(choices, test_mask, table_count))

    def is_certified(self, choices: np.ndarray, test_mask: np.ndarray | None = None, table_count: int = 1) -> bool:
        """Return whether `compute_verdict` certifies the policy, without computing its bounds."""
        return self.passes_test(choices, *self._select_test(choices, test_mask, table_count))

    def is_single_distribution(self, choices: np.ndarray) -> bool:
        distribution_ids = self.distribution_ids[choices]
        return bool((distribution_ids == distribution_ids[0]).all())

    @cache_by_content
    def has_distribution_test(self, choices: np.ndarray) -> bool:
        """Return whether one distribution's test on all requests decides the verdict, however the policy was fitted.

        That holds for a single distribution. It also holds for a certified one that is replaced by safe modes on
        exactly the tasks that it clearly harms, which can only lower the mean loss.
        """
        if self.is_single_distribution(choices):
            return True
        distribution_ids = self.distribution_ids[choices]
        mode_index = int(distribution_ids.max())
        is_violating = self.task_violation_mask[self.matrix.tasks, mode_index]
        if not np.array_equal(distribution_ids, np.where(is_violating, SAFE_DISTRIBUTION, mode_index)):
            return False
        policies = (self._choose_mode(mode_index), choices)
        return all(self.passes_test(policy, self.distribution_alpha, None) for policy in policies)

    def uses_only_safe_modes(self, choices: np.ndarray) -> bool:
        return bool(self.safe_mask[choices].all())

    @property
    def table_alpha(self) -> float:
        """Return the significance level of a policy that uses several distributions."""
        return self.budget.alpha * TABLE_ALPHA_SHARE

    @property
    def distribution_alpha(self) -> float:
        """Return the significance level of one distribution's test. Any may be exported, so they share the rest."""
        return (self.budget.alpha - self.table_alpha) / max(len(self._lossy_distribution_ids), 1)

    @cached_property
    def distribution_ids(self) -> np.ndarray:
        """Return, per mode, `SAFE_DISTRIBUTION` or the index of the first mode with which it shares its evidence."""
        if self.parent is not None:
            return self.parent.distribution_ids
        return assign_distributions(self.matrix, self.safe_mask, self._split_mask)

    @property
    def split_modes(self) -> list[str]:
        """List the lossy modes whose outputs contradict their `distribution` label, and that are tested alone."""
        return [self.matrix.modes[mode_index] for mode_index in np.flatnonzero(self._split_mask)]

    @property
    def disagreement_limits(self) -> np.ndarray:
        """Return each mode's limit on token disagreement."""
        return self._disagreement_limits.current

    @cached_property
    def evidence(self) -> QualityEvidence:
        """Return the losses that count, and the measure of each request in each mode."""
        own_tables = self._own_tables if any(self.matrix.distributions) else compute_loss_tables(self.matrix)
        return select_evidence(self.matrix, own_tables, self.distribution_ids, self.budget.min_similarity_given)

    @cached_property
    def metrics(self) -> np.ndarray:
        """Return each request's `QualityMetric`, as an integer."""
        is_scored = self.evidence.scored_mask[:, self.matrix.baseline]
        return np.where(is_scored, QualityMetric.SCORE.value, QualityMetric.OUTPUT.value)

    @cached_property
    def losses(self) -> np.ndarray:
        """Return requests x modes, for learning: each request's loss in its metric, or NaN if it is unknown.

        Disagreement is rescaled so that a set of requests is within the mode's limit exactly if its mean is within
        `budget.get_loss_limit(QualityMetric.OUTPUT)`.
        """
        tables = self.evidence.tables
        if self.evidence.scored_mask.all() and not self._exempt_mask.any() and not is_broadcast(tables.drop.losses):
            return tables.drop.losses
        output_losses = tables.dissimilarity.losses
        if self.evidence.disagreement_mask.any():
            output_losses = np.where(self.evidence.disagreement_mask, self._rescale_disagreement(), output_losses)
        losses = np.where((self.metrics == QualityMetric.SCORE)[:, None], tables.drop.losses, output_losses)
        losses[self.safe_mask | self._exempt_mask] = 0
        return losses

    @cached_property
    def evaluated_mask(self) -> np.ndarray:
        """Return a mask of the requests that have an informative score, or an output comparison in some lossy mode."""
        return self.evidence.known_mask.any(axis=1)

    @cached_property
    def stratum_ids(self) -> np.ndarray:
        """Return the id of each request's stratum, or `NO_STRATUM` if it is not evaluated."""
        task_indices = self.matrix.tasks if self.budget.per_task else 0
        return np.where(self.evaluated_mask, compute_stratum_ids(task_indices, self.metrics), NO_STRATUM)

    @cached_property
    def failing_mask(self) -> np.ndarray:
        """Return requests x modes: whether the mode fails this kind of request, and another mode answers it."""
        return find_failing_requests(self.matrix)

    @cached_property
    def unmeasured_mask(self) -> np.ndarray:
        """Return tasks x modes: whether the mode is lossy and has no known loss on a task that needs one."""
        is_measured = self.matrix.count_by_task(self.evidence.known_mask) > 0
        is_exempt = self.matrix.count_by_task(self._exempt_mask) > 0
        is_exempt &= self.matrix.count_by_task(~self._exempt_mask & ~self.matrix.baseline_failed[:, None]) == 0
        return ~(is_measured | is_exempt | self.safe_mask)

    @cached_property
    def out_of_support_mask(self) -> np.ndarray:
        """Return requests x modes: whether the request is outside the range in which the mode was evaluated."""
        known_mask = self.evidence.known_mask | self.safe_mask
        columns = [find_out_of_support_requests(self.matrix, has_loss) for has_loss in known_mask.T]
        return np.column_stack(columns) & ~self._exempt_mask

    @property
    def has_lossy_evidence(self) -> bool:
        """Return whether the loss of any lossy mode is known on any task."""
        return not (self.unmeasured_mask | self.safe_mask).all()

    def has_unmeasured_quality(self, choices: np.ndarray) -> bool:
        """Return whether the policy uses a lossy mode where there is no evidence about it.

        Out-of-support requests are tolerated if they are so few that a total loss on all of them is within the budget.
        """
        out_of_support_share = gather_chosen(self.out_of_support_mask, choices).mean()
        if out_of_support_share > self.budget.get_loss_limit(QualityMetric.SCORE):
            return True
        return bool(self.unmeasured_mask[self.matrix.tasks, choices].any())

    @cache_by_content
    def passes_test(self, choices: np.ndarray, alpha: float, test_mask: np.ndarray | None = None) -> bool:
        """Return whether the policy passes every constraint. The arguments are those of `evaluate`."""
        if self.has_unmeasured_quality(choices):
            return False
        return all(constraint.passes_test(alpha, test_mask) for constraint in self._list_constraints(choices))

    @cache_by_content
    def evaluate(self, choices: np.ndarray, alpha: float, test_mask: np.ndarray | None = None) -> QualityResult:
        """Test a policy, and return its status and confidence bounds.

        Args:
            choices: The policy, which must have been fixed before the test requests were seen.
            alpha: Significance level of the certification. A refutation has `budget.alpha`.
            test_mask: The requests to test on; None tests on all.
        """
        constraints = self._list_constraints(choices)
        results = evaluate_constraints(constraints, alpha, self.budget.alpha, test_mask)
        if any(result.is_refuted for result in results):
            return summarize_results(QualityStatus.VIOLATED, results)
        if self.has_unmeasured_quality(choices):
            return QualityResult(QualityStatus.UNMEASURED)
        if all(result.is_passed for result in results):
            return summarize_results(QualityStatus.CERTIFIED, results)
        test_share = 1.0 if test_mask is None or not test_mask.any() else float(test_mask.mean())
        request_counts = estimate_request_counts(constraints, alpha, test_share)
        return summarize_results(QualityStatus.UNPROVEN, results).replace_additional_requests(request_counts)

    def estimate_additional_requests(
        self, choices: np.ndarray, alpha: float, test_share: float = 1.0
    ) -> dict[QualityMetric, int | None]:
        """Estimate, per metric, how many more requests with the observed losses would certify the policy.

        Args:
            choices: The policy.
            alpha: Significance level of the test.
            test_share: Share of all requests that the test would use.

        Returns:
            The count for each metric, or None if no number of requests is likely to suffice.
        """
        return estimate_request_counts(self._list_constraints(choices), alpha, test_share)

    @cache_by_content
    def find_metrics_over_budget(self, choices: np.ndarray) -> set[QualityMetric]:
        """Return the metrics whose observed mean loss is over the limit of some constraint, significantly or not."""
        return {constraint.metric for constraint in self._list_constraints(choices) if constraint.is_over_limit()}

    def find_tasks_over_budget(self, choices: np.ndarray) -> list[int]:
        """List the indices of the tasks whose observed mean loss is over a limit, significantly or not."""
        constraints = self._list_constraints(choices)
        return sorted({task for constraint in constraints for task in constraint.find_tasks_over_limit()})

    def get_violating_requests(self, choices: np.ndarray) -> np.ndarray:
        """Return a mask of the requests of each task whose loss under the policy is clearly over a limit."""
        return self._find_task_violations(choices, TASK_VIOLATION_ALPHA)[self.matrix.tasks]

    @cached_property
    def task_violation_mask(self) -> np.ndarray:
        """Return tasks x modes: whether the mode is clearly over a limit on the task."""
        policies = map(self._choose_mode, range(len(self.safe_mask)))
        return np.column_stack([self._find_task_violations(policy, self.budget.alpha) for policy in policies])

    def compute_similarity(self, choices: np.ndarray) -> float | None:
        """Return the mean similarity on the unscored requests that lossy modes serve.

        It is 1 if safe modes serve every unscored request that has a similarity in some mode.
        """
        if is_broadcast_nan(self.matrix.similarity):
            return None
        is_unscored = ~self.evidence.scored_mask & ~self.safe_mask & ~self.matrix.baseline_failed[:, None]
        has_similarity = is_unscored & ~np.isnan(self.matrix.similarity) & self.evidence.known_mask
        is_served = gather_chosen(has_similarity, choices)
        if is_served.any():
            return float(gather_chosen(self.matrix.similarity, choices)[is_served].mean())
        is_compared = has_similarity.any(axis=1)
        return 1.0 if is_compared.any() and self.uses_only_safe_modes(choices[is_compared]) else None

    def compute_disagreement(self, choices: np.ndarray) -> float | None:
        """Return the token disagreement on the unscored requests that lossy modes serve, or None if it is unknown."""
        table = self.evidence.tables.disagreement
        disagreeing_tokens = gather_chosen(table.losses, choices)
        is_known = ~np.isnan(disagreeing_tokens)
        if not is_known.any():
            return None
        return float(disagreeing_tokens[is_known].sum() / gather_chosen(table.sizes, choices)[is_known].sum())

    @cached_property
    def _own_tables(self) -> LossTables:
        """Return each mode's losses before pooling. They are worth their memory only if modes can share evidence."""
        return compute_loss_tables(self.matrix)

    @cached_property
    def _split_mask(self) -> np.ndarray:
        if not any(self.matrix.distributions):
            return np.zeros(len(self.safe_mask), bool)
        return find_split_modes(self.matrix, self._own_tables, self.safe_mask)

    @cached_property
    def _subset_checks(self) -> list[LossTable]:
        own_tables = self._own_tables if any(self.matrix.distributions) else self.evidence.tables
        return build_subset_checks(self.matrix, self.evidence, own_tables, self.distribution_ids)

    @property
    def _lossy_distribution_ids(self) -> list[int]:
        return np.unique(self.distribution_ids[~self.safe_mask]).tolist()

    @cached_property
    def _disagreement_limits(self) -> _DisagreementLimits:
        """Return the limits, which depend on the test of each distribution's accuracy unless the user gave one."""
        if self.parent is not None:
            return self.parent._disagreement_limits
        is_certified = np.zeros(len(self.safe_mask), bool)
        is_certifiable = np.zeros(len(self.safe_mask), bool)
        has_drop = ~np.isnan(self.evidence.tables.drop.losses).all(axis=0)
        for mode_index in np.flatnonzero(has_drop & self.evidence.disagreement_mask.any(axis=0)).tolist():
            constraints = self._list_constraints(self._choose_mode(mode_index), QualityMetric.SCORE)
            results = evaluate_constraints(constraints, self.distribution_alpha, self.budget.alpha, None)
            is_certified[mode_index] = all(result.is_passed for result in results)
            is_certifiable[mode_index] = not any(result.is_refuted for result in results)
        get_limits = np.vectorize(self.budget.get_disagreement_limit, otypes=[float])
        return _DisagreementLimits(get_limits(is_certified), get_limits(is_certifiable))

    @cached_property
    def _exempt_mask(self) -> np.ndarray:
        """Return requests x modes: whether a lossy mode needs no evidence, because the baseline fails such requests.

        No answer can be compared there. The mode must be measured and within the budget on the other requests.
        """
        exempt_mask = np.zeros(self.matrix.score.shape, bool)
        if not self.matrix.baseline_failed.any():
            return exempt_mask
        is_unanswerable = self.failing_mask[:, self.matrix.baseline] & self.matrix.baseline_failed
        for mode_index in np.flatnonzero(self.evidence.known_mask.any(axis=0) & ~self.safe_mask).tolist():
            if is_unanswerable.any() and not self.find_metrics_over_budget(self._choose_mode(mode_index)):
                exempt_mask[:, mode_index] = is_unanswerable & ~self.failing_mask[:, mode_index]
        return exempt_mask

    def _rescale_disagreement(self) -> np.ndarray:
        table = self.evidence.tables.disagreement
        has_counts = ~np.isnan(table.losses)
        allowed_tokens = np.where(has_counts, self.disagreement_limits * table.sizes, 0)
        mean_allowed_tokens = allowed_tokens.sum(axis=0) / np.maximum(has_counts.sum(axis=0), 1)
        relative_excess = (table.losses - allowed_tokens) / np.maximum(mean_allowed_tokens, 1e-9)
        return self.budget.get_loss_limit(QualityMetric.OUTPUT) * (1 + relative_excess)

    def _choose_mode(self, mode_index: int) -> np.ndarray:
        return np.full(len(self.matrix), mode_index, np.int16)

    def _select_test(
        self, choices: np.ndarray, test_mask: np.ndarray | None, table_count: int
    ) -> tuple[float, np.ndarray | None]:
        """Return the significance level and the test requests of the policy's verdict."""
        if self.has_distribution_test(choices):
            return self.distribution_alpha, None
        return self.table_alpha / table_count, test_mask

    @cache_by_content
    def _find_task_violations(self, choices: np.ndarray, alpha: float) -> np.ndarray:
        violations = np.zeros(len(self.matrix.task_names), bool)
        for constraint in self._list_constraints(choices):
            violations[constraint.find_violating_tasks(alpha)] = True
        return violations

    def _list_constraints(self, choices: np.ndarray, metric: QualityMetric | None = None) -> list[Constraint]:
        """List the constraints under which a lossy mode serves some request: all of them, or those on `metric`."""
        distribution_ids = self.distribution_ids[choices]
        is_lossy = distribution_ids != SAFE_DISTRIBUTION
        constraints: list[Constraint] = []
        if not is_lossy.any():
            return constraints
        for table, request_mask, loss_limit, attainable_limit in self._iterate_limits(choices, metric):
            if (request_mask & is_lossy).any():
                rows = np.flatnonzero(request_mask)
                constraint = Constraint(
                    self.matrix, table, loss_limit, attainable_limit, rows, choices[rows], distribution_ids[rows]
                )
                constraints += constraint.split_by_task() if self.budget.per_task else [constraint]
                constraints += self._list_subset_constraints(constraint)
        return constraints

    def _list_subset_constraints(self, constraint: Constraint) -> list[Constraint]:
        """List the checks of `constraint`'s limit on the parts of its evidence that the rest could dilute."""
        checks = [check for check in self._subset_checks if check.limit == constraint.table.limit]
        subset_constraints = [replace(constraint, table=check).select_known_losses() for check in checks]
        return [subset for subset in subset_constraints if (subset.distribution_ids >= 0).any()]

    def _iterate_limits(
        self, choices: np.ndarray, metric: QualityMetric | None
    ) -> Iterator[tuple[LossTable, np.ndarray, float, float]]:
        """Yield each measure, the requests to which it applies, its limit and its attainable limit."""
        evidence = self.evidence
        is_scored = gather_chosen(evidence.scored_mask, choices)
        if metric != QualityMetric.OUTPUT:
            max_drop = self.budget.get_loss_limit(QualityMetric.SCORE)
            yield evidence.tables.drop, is_scored, max_drop, max_drop
        is_unscored = ~is_scored & self.evaluated_mask
        if metric == QualityMetric.SCORE or not is_unscored.any():
            return
        uses_disagreement = gather_chosen(evidence.disagreement_mask, choices)
        uses_similarity = gather_chosen(evidence.similarity_mask, choices)
        max_dissimilarity = self.budget.get_loss_limit(QualityMetric.OUTPUT)
        distribution_ids = self.distribution_ids[choices]
        for distribution_id in self._lossy_distribution_ids:
            is_served = is_unscored & (distribution_ids == distribution_id)
            if not is_served.any():
                continue
            current_limit, attainable_limit = (
                float(limits[choices[is_served]].min()) for limits in self._disagreement_limits
            )
            yield evidence.tables.disagreement, is_served & uses_disagreement, current_limit, attainable_limit
            yield evidence.tables.dissimilarity, is_served & uses_similarity, max_dissimilarity, max_dissimilarity
            for check in evidence.tables.checks:
                yield check, is_served, check.tolerance, check.tolerance
