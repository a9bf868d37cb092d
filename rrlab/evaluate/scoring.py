"""Score a router or a policy on a matrix. Every command that reports policy metrics goes through `PolicyScorer`."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rrlab.evaluate.loads import MeasuredLoad, list_measured_loads
from rrlab.evaluate.metrics import PolicyMetrics, compute_policy_metrics
from rrlab.evaluate.overhead import measure_decision_cost
from rrlab.evaluate.policy import Policy, route_requests
from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.evaluate.static_policies import StaticPolicies
from rrlab.evaluate.untested_rules import list_untested_lossy_rules
from rrlab.learn.config import TrainingConfig
from rrlab.learn.failures import FailureRegion, find_failure_regions
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.base import Router
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.matrix import Matrix, gather_chosen


class PolicyScorer:
    """Scores policies on `matrix` under the objective, quality budget and memory limit of `config`.

    Attributes:
        evaluator: The quality evidence in the matrix.
        static_policies: The single modes that every policy is compared with.
    """

    def __init__(self, matrix: Matrix, config: TrainingConfig) -> None:
        self.matrix = matrix
        self.config = config
        self.evaluator = config.create_evaluator(matrix)
        self.static_policies = StaticPolicies(self.evaluator, config.objective, config.memory_mb)

    @cached_property
    def costs(self) -> np.ndarray:
        """Return the objective's cost of each request in each mode."""
        return self.config.objective.compute_costs(self.matrix)

    @cached_property
    def loads(self) -> list[MeasuredLoad]:
        """List the loads under which the baseline has costs, the lightest first."""
        has_cost = self.config.objective.mask_costed_requests(self.matrix)
        return [load for load in self._timed_loads if has_cost[load.request_mask].any()]

    @property
    def pooled_scorer(self) -> PolicyScorer:
        """Return the scorer of the timings under all loads."""
        return self

    def isolate_load(self, load: MeasuredLoad) -> PolicyScorer:
        """Return the scorer of the timings under `load`, one of `loads`. It has the same quality evidence."""
        return self if len(self._timed_loads) == 1 else self._load_scorers[load.name]

    @cached_property
    def usable_modes(self) -> list[int]:
        """List the modes that could be deployed alone, the best first."""
        static_policies = self.static_policies
        if self.config.allow_unproven:
            return [mode for mode in static_policies.ranked_modes if static_policies.is_within_budget(mode)]
        return [mode for mode in static_policies.ranked_modes if static_policies.get_policy(mode).quality.is_certified]

    @cached_property
    def failure_regions(self) -> list[FailureRegion]:
        """Return the kinds of request that some mode fails while another answers."""
        return find_failure_regions(self.matrix, self.config.create_fitting(self.matrix))

    def create_policy(
        self,
        router: Router,
        router_name: str = "the router",
        *,
        quality: QualityResult | None = None,
        stored_quality: QualityResult | None = None,
        is_untestable: bool = False,
    ) -> Policy:
        """Route every request with `router`, test the quality of its choices, and time one decision.

        Args:
            router: The router to apply. It is not trained here.
            router_name: Its name in error messages.
            quality: A result from the router's own calibration, which replaces the test on this matrix.
            stored_quality: The verdict in the router's file, if it was reached on these traces and terms.
            is_untestable: The router was fitted on this matrix, so passing the test does not certify it.

        Raises:
            InputError: A request is routed to a mode that the matrix lacks.
        """
        choices = route_requests(router, router_name, self.matrix)
        if quality is None:
            quality = self._compute_choices_verdict(choices, stored_quality, is_untestable)
            if stored_quality is None:
                quality = self.discount_untested_rules(router, quality)
        return Policy(choices, quality, measure_decision_cost(router, self.matrix))

    def discount_untested_rules(self, router: Router, quality: QualityResult) -> QualityResult:
        """Return `quality`, or "unmeasured" if it would certify a lossy rule of `router` that no request matches."""
        if quality.is_certified and list_untested_lossy_rules(router, self.evaluator):
            return QualityResult(QualityStatus.UNMEASURED)
        return quality

    def score_policy(self, policy: Policy, comparison_count: int = 1) -> PolicyMetrics:
        """Compute the metrics of `policy`, with intervals that hold for `comparison_count` policies at once."""
        metrics = self._compute_metrics(policy, comparison_count)
        if len(self._timed_loads) == 1:
            return replace(metrics, by_load={self._timed_loads[0].name: metrics})
        by_load = {
            name: scorer.score_load_requests(policy, comparison_count) for name, scorer in self._load_scorers.items()
        }
        return replace(metrics, by_load=by_load)

    def compute_objective_gain(
        self,
        reference_choices: np.ndarray,
        choices: np.ndarray,
        comparison_count: int = 1,
        min_groups: int = MIN_GROUPS,
    ) -> Ratio:
        """Return the total cost of `reference_choices` over that of `choices`, without decision overhead."""
        reference_costs = gather_chosen(self.costs, reference_choices)
        return compute_ratio(
            reference_costs, gather_chosen(self.costs, choices), self.matrix, comparison_count, min_groups
        )

    @cached_property
    def _timed_loads(self) -> list[MeasuredLoad]:
        return list_measured_loads(self.matrix)

    @cached_property
    def _load_scorers(self) -> dict[str, _LoadScorer]:
        return {load.name: _LoadScorer(self, load) for load in self.loads}

    def _compute_metrics(self, policy: Policy, comparison_count: int) -> PolicyMetrics:
        reference_mode = self.static_policies.select_reference_mode(policy.quality)
        metrics = compute_policy_metrics(self.matrix, self.evaluator, policy, reference_mode, comparison_count)
        return self._add_limit_result(metrics, policy)

    def _add_limit_result(self, metrics: PolicyMetrics, policy: Policy) -> PolicyMetrics:
        if not self.config.objective.limits_ms:
            return metrics
        return replace(metrics, meets_limits=self.static_policies.meets_limits(policy.choices))

    def _compute_choices_verdict(
        self, choices: np.ndarray, stored_quality: QualityResult | None, is_untestable: bool
    ) -> QualityResult:
        result = self.evaluator.compute_verdict(choices)
        is_lossy = not self.evaluator.uses_only_safe_modes(choices)
        if is_lossy and self.evaluator.has_distribution_test(choices):
            return result  # That distribution's test depends on no fit.
        if stored_quality is not None:
            is_refuted = result.quality in (QualityStatus.VIOLATED, QualityStatus.UNMEASURED)
            return result if is_refuted and stored_quality.is_certified else stored_quality
        if is_untestable and is_lossy and result.is_certified:
            return QualityResult(QualityStatus.UNPROVEN)
        return result


class _LoadScorer(PolicyScorer):
    """Scores policies on the requests of `parent`, of which only those under `load` keep their timings."""

    def __init__(self, parent: PolicyScorer, load: MeasuredLoad) -> None:
        self.config = parent.config
        self.evaluator = parent.evaluator
        self._parent = parent
        self._load = load

    @cached_property
    def static_policies(self) -> StaticPolicies:  # type: ignore[override]
        return self._parent.static_policies.select_load(self._load.request_mask, self._load_evaluator)

    @cached_property
    def _load_evaluator(self) -> QualityEvaluator:
        """Return a copy of this load's evidence. It is made late, so that it takes no memory during training."""
        return self.evaluator.select_requests(self._load.request_mask)

    @cached_property
    def matrix(self) -> Matrix:  # type: ignore[override]
        return self._parent.matrix.isolate_load(self._load.name)

    @cached_property
    def failure_regions(self) -> list[FailureRegion]:
        return self._parent.failure_regions

    @property
    def pooled_scorer(self) -> PolicyScorer:
        return self._parent

    def score_load_requests(self, policy: Policy, comparison_count: int) -> PolicyMetrics:
        """Compute every metric of `policy`, apart from its quality result, on the requests under this load alone."""
        evaluator = self._load_evaluator
        load_policy = replace(policy, choices=policy.choices[self._load.request_mask])
        reference_mode = self.static_policies.select_reference_mode(policy.quality)
        metrics = compute_policy_metrics(evaluator.matrix, evaluator, load_policy, reference_mode, comparison_count)
        return self._add_limit_result(metrics, policy)
