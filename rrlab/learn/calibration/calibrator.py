"""One training: fit on some groups, then test the frozen candidates in order on the others (Learn then Test)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from rrlab.learn.calibration.candidates import (
    SAFE_SETTINGS,
    CandidateKind,
    CandidateSettings,
    CertificationGap,
    RouterCandidate,
)
from rrlab.learn.calibration.memory_constraint import apply_memory_limit
from rrlab.learn.calibration.penalties import (
    RISK_LEVELS,
    TESTED_RISK_LEVELS,
    CalibrationLayout,
    PenaltySchedule,
    QualityPenalties,
)
from rrlab.learn.calibration.split import RequestSplitter
from rrlab.learn.calibration.unscored import UnscoredEligibility, get_unscored_mask
from rrlab.learn.config import TrainingConfig
from rrlab.learn.context_builder import build_context
from rrlab.learn.derived_features import DerivedFeatureRouter
from rrlab.learn.inference import MatrixRouter, route_matrix
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.quality.budget import QualityMetric
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.quality.sample_size import CALIBRATION_SHARE
from rrlab.routers.base import Router
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.traces.matrix import gather_chosen

MIN_REPORTED_GAIN = 0.01  # as a share of the cost


class Calibrator:
    """Splits a matrix into fitting and test groups, and selects among the candidates of any `Trainer`.

    Each trainer is fitted once, on first use. Trainers are told apart by their names.

    Args:
        evaluator: The requests and their quality evidence. A distribution's single test uses all of them.
        config: The training settings.
        calibrate: Whether to hold out groups for the table's test. Without them, only the safe modes and the
            distributions that pass their single test can be certified.
        trainable_mask: The requests that may fit, test or select a candidate; None for all.
        layout: The test to prepare the candidates for; None for the test on this calibrator's own groups.
        splitter: That of another calibrator of the same requests, to reuse its hashes.

    Attributes:
        held_out_mask: The requests of the groups that were not fitted on.
    """

    def __init__(
        self,
        evaluator: QualityEvaluator,
        config: TrainingConfig,
        calibrate: bool,
        trainable_mask: np.ndarray | None = None,
        layout: CalibrationLayout | None = None,
        splitter: RequestSplitter | None = None,
    ) -> None:
        matrix = evaluator.matrix
        self.evaluator = evaluator
        self.config = config
        self.calibrate = calibrate
        self._trainable_mask = np.ones(len(matrix), bool) if trainable_mask is None else trainable_mask
        self._splitter = splitter or RequestSplitter(
            matrix, config.objective.mask_costed_requests(matrix), config.seed + 1
        )
        self._fitting_mask = self._select_fitting_requests()
        self.held_out_mask = ~np.isin(matrix.groups, matrix.groups[self._fitting_mask])
        self._test_mask = self.held_out_mask & self._trainable_mask
        self.context = build_context(evaluator.select_requests(self._fitting_mask), config)

        if layout is None:
            layout = CalibrationLayout(evaluator.stratum_ids[self._test_mask], matrix.groups[self._test_mask])
        self._layout = layout
        evidence = self.context.evidence
        self._tested_schedule = PenaltySchedule(
            evidence.regions, evidence.evaluator, self.context.evidence_costs, evaluator.table_alpha, layout
        )
        self._uncertified_schedule = replace(self._tested_schedule, calibration_layout=None)
        self._matrix_router = MatrixRouter(matrix)
        self._penalty_cache: dict[CandidateSettings, QualityPenalties] = {}
        self._factory_cache: dict[str, RouterFactory] = {}
        self._router_cache: dict[tuple[str, bytes], Router] = {}
        self._choices_cache: dict[int, np.ndarray] = {}  # by the id of a router in `_router_cache`
        self._certified_cache: dict[str, list[RouterCandidate]] = {}

    def create_fold(self, excluded_mask: np.ndarray) -> Calibrator:
        """Return a calibrator that builds the same candidates without the requests in `excluded_mask`."""
        trainable_mask = self._trainable_mask & ~excluded_mask
        return Calibrator(self.evaluator, self.config, self.calibrate, trainable_mask, self._layout, self._splitter)

    def compute_penalties(self, risk_level: float, *, certifiable: bool) -> QualityPenalties:
        """Return the penalties at `risk_level`. With `certifiable`, they disallow what the test could never pass."""
        if not risk_level:
            return self._get_penalties(SAFE_SETTINGS)
        if certifiable:
            distribution_ids = self._sequences[0] if self._sequences else ()
            return self._get_penalties(CandidateSettings(CandidateKind.TESTED, risk_level, distribution_ids))
        return self._get_penalties(CandidateSettings(CandidateKind.UNCERTIFIED, risk_level, self._distribution_ids))

    def build_candidate(self, trainer: Trainer, settings: CandidateSettings) -> RouterCandidate:
        """Build the candidate for `settings`, untested. Settings with equal penalties share one router object."""
        router = self.build_router(trainer, settings)
        if id(router) not in self._choices_cache:
            self._choices_cache[id(router)] = self._matrix_router.route_requests(router)
        return RouterCandidate(router, settings, self._choices_cache[id(router)])

    def build_router(self, trainer: Trainer, settings: CandidateSettings) -> Router:
        """Return the router of `build_candidate`, without routing any request."""
        penalties = self._get_penalties(settings)
        key = (trainer.name, penalties.values.tobytes())
        if key not in self._router_cache:
            self._router_cache[key] = self._fit_router(trainer, penalties)
        return self._router_cache[key]

    def select_certified(self, trainer: Trainer) -> RouterCandidate:
        """Return the cheapest certified candidate, or the safest if the trainer is bound to a lossy mode that fails."""
        candidates = self._get_certified_candidates(trainer)
        if len(candidates) > 1 and not self.evaluator.uses_only_safe_modes(candidates[0].choices):
            candidates = candidates[1:]  # The first is untested, which suffices only for safe modes.
        best = min(candidates, key=self._predict_mean_cost)
        if best.settings.kind is not CandidateKind.TESTED:
            return best
        # Several risk levels may give these choices. The median one reproduces them best in a fold.
        equal_candidates = [candidate for candidate in candidates if np.array_equal(candidate.choices, best.choices)]
        return equal_candidates[len(equal_candidates) // 2]

    def gains_from_test(self, trainer: Trainer) -> bool:
        """Return whether a tested candidate is cheaper than every candidate that needs no held-out groups."""
        candidates = self._get_certified_candidates(trainer)
        untested = [candidate for candidate in candidates if candidate.settings.kind is not CandidateKind.TESTED]
        best_untested = min(untested, key=self._predict_mean_cost)
        # A smaller gain over a certified distribution is not worth fitting on fewer groups.
        min_gain = MIN_REPORTED_GAIN if best_untested.settings.kind is CandidateKind.DISTRIBUTION else 0
        best = self.select_certified(trainer)
        is_cheaper = self._predict_mean_cost(best) < (1 - min_gain) * self._predict_mean_cost(best_untested)
        return is_cheaper and not self.evaluator.uses_only_safe_modes(best.choices)

    def select_uncertified(self, trainer: Trainer) -> RouterCandidate:
        """Return the candidate of the highest risk whose observed loss is within the budget, significantly or not."""
        distribution_ids = self._distribution_ids
        risk_levels = list(RISK_LEVELS[1:])
        while risk_levels:
            settings = CandidateSettings(CandidateKind.UNCERTIFIED, risk_levels[-1], distribution_ids)
            candidate = self.build_candidate(trainer, settings)
            failing_metrics = self._find_failing_metrics(candidate.choices[self._trainable_mask])
            if not failing_metrics:
                return candidate
            if QualityMetric.OUTPUT in failing_metrics and distribution_ids:
                distribution_ids = self._remove_worst_distribution(distribution_ids, candidate.choices)
            else:
                risk_levels.pop()
        return self.build_candidate(trainer, SAFE_SETTINGS)

    def measure_certification_gap(self, trainer: Trainer) -> CertificationGap:
        """Compare the predicted costs of the trainer's safe, certified and uncertified candidates."""
        certified_cost = self._predict_mean_cost(self.select_certified(trainer))
        uncertified_candidate = self.select_uncertified(trainer)
        uncertified_cost = self._predict_mean_cost(uncertified_candidate)
        safe_cost = self._predict_mean_cost(self.build_candidate(trainer, SAFE_SETTINGS))
        is_cheaper = uncertified_cost < (1 - MIN_REPORTED_GAIN) * certified_cost
        has_gain = is_cheaper and not self.evaluator.uses_only_safe_modes(uncertified_candidate.choices)
        is_mostly_uncertified = has_gain and certified_cost - uncertified_cost > safe_cost - certified_cost
        return CertificationGap(has_gain, is_mostly_uncertified)

    def compute_candidate_verdict(self, candidate: RouterCandidate) -> QualityResult:
        """Return the quality result of a selected candidate."""
        evaluator = self.evaluator
        choices = candidate.choices
        if candidate.settings.kind is CandidateKind.TESTED:
            return evaluator.compute_verdict(choices, self._test_mask, len(self._sequences))
        result = evaluator.compute_verdict(choices, self._test_mask if self.calibrate else None)
        if evaluator.has_distribution_test(choices):
            return result
        if result.quality in (QualityStatus.VIOLATED, QualityStatus.UNMEASURED):
            return result
        # The candidate was selected on the same evidence, which therefore gives no valid bound.
        request_counts = evaluator.estimate_additional_requests(choices, evaluator.table_alpha, CALIBRATION_SHARE)
        unproven_result = QualityResult(
            QualityStatus.UNPROVEN,
            disagreement=result.disagreement,
            disagreement_limit=result.disagreement_limit,
            deciding_limit=result.deciding_limit,
            failed_check=result.failed_check,
        )
        return unproven_result.replace_additional_requests(request_counts)

    def discount_inherited_fit(self, router: Router, quality: QualityResult) -> QualityResult:
        """Return the verdict on a `router` that has the structure of `config.rule`, given its test's `quality`.

        If that rule table was chosen on the test requests, they cannot certify a mix of distributions.
        """
        if not (quality.is_certified and self.config.rule_saw_requests):
            return quality
        if self.evaluator.has_distribution_test(route_matrix(router, self.evaluator.matrix)):
            return quality
        return QualityResult(QualityStatus.UNPROVEN)

    def _select_fitting_requests(self) -> np.ndarray:
        """Return a mask of the requests to fit on. Untimed ones are included if they can show a lossy mode's risk."""
        splitter = self._splitter
        select_requests = splitter.select_calibration_requests if self.calibrate else splitter.select_all_requests
        is_fitted = select_requests(self._trainable_mask)
        return is_fitted if self.evaluator.has_lossy_evidence else is_fitted & splitter.is_timed

    @cached_property
    def _trainable_evaluator(self) -> QualityEvaluator:
        """Return a copy of most of the evidence, which a fold seldom needs."""
        return self.evaluator.select_requests(self._trainable_mask)

    @cached_property
    def _distribution_ids(self) -> tuple[int, ...]:
        return tuple(np.unique(self.evaluator.distribution_ids[~self.evaluator.safe_mask]).tolist())

    @cached_property
    def _unscored_eligibility(self) -> UnscoredEligibility:
        evidence = self.context.evidence
        unscored_features = self.evaluator.matrix.features[get_unscored_mask(self.evaluator)]
        region_indices = evidence.regions.locate_requests(FeatureBatch(unscored_features))
        return UnscoredEligibility(
            evidence.regions,
            evidence.evaluator,
            self.context.evidence_costs,
            unscored_region_mask=np.isin(np.arange(len(evidence.regions)), region_indices),
            test_request_count=int((get_unscored_mask(self.evaluator) & self._test_mask).sum()),
        )

    @cached_property
    def _sequences(self) -> list[tuple[int, ...]]:
        """List the `distribution_ids` of each fixed sequence. The sequences share the table's alpha equally.

        The last keeps unscored requests on the safe modes, so that they cannot block a gain on the scored ones.
        """
        if not self.calibrate:
            return []
        eligibility = self._unscored_eligibility
        sequences: list[tuple[int, ...]] = [
            (distribution_id,) for distribution_id in eligibility.select_distributions(self.evaluator.table_alpha)
        ]
        is_scored = eligibility.evaluator.metrics == QualityMetric.SCORE
        if not eligibility.unscored_region_mask[eligibility.regions.request_regions[is_scored]].all():
            sequences.append(())
        return sequences

    @cached_property
    def _certified_distribution_ids(self) -> list[int]:
        """List the distributions that pass their single test."""
        evaluator = self.evaluator
        certified_ids = []
        for distribution_id in self._distribution_ids:
            member_index = np.flatnonzero(evaluator.distribution_ids == distribution_id)[0]
            if evaluator.is_certified(np.full(len(evaluator.matrix), member_index, np.int16)):
                certified_ids.append(distribution_id)
        return certified_ids

    def _get_certified_candidates(self, trainer: Trainer) -> list[RouterCandidate]:
        if trainer.name not in self._certified_cache:
            candidates = [self.build_candidate(trainer, SAFE_SETTINGS), *self._iterate_distribution_candidates(trainer)]
            for distribution_ids in self._sequences:
                candidates += self._iterate_passing_candidates(trainer, distribution_ids)
            self._certified_cache[trainer.name] = candidates
        return self._certified_cache[trainer.name]

    def _iterate_distribution_candidates(self, trainer: Trainer) -> Iterator[RouterCandidate]:
        """Yield the candidates that use one certified distribution on every task that it does not clearly harm."""
        for distribution_id in self._certified_distribution_ids:
            settings = CandidateSettings(CandidateKind.DISTRIBUTION, distribution_ids=(distribution_id,))
            candidate = self.build_candidate(trainer, settings)
            is_used = distribution_id in self.evaluator.distribution_ids[candidate.choices]
            if is_used and self.evaluator.has_distribution_test(candidate.choices) and self._passes_test(candidate):
                yield candidate

    def _iterate_passing_candidates(
        self, trainer: Trainer, distribution_ids: tuple[int, ...]
    ) -> Iterator[RouterCandidate]:
        """Test one sequence in order of risk, up to the first failure."""
        previous_router = None
        is_selectable = False
        for risk_level in TESTED_RISK_LEVELS:
            settings = CandidateSettings(CandidateKind.TESTED, risk_level, distribution_ids)
            candidate = self.build_candidate(trainer, settings)
            if candidate.router is not previous_router:
                previous_router = candidate.router
                is_selectable = self._belongs_to_sequence(candidate)
                if is_selectable and not self._passes_test(candidate):
                    return
                is_selectable = is_selectable and not self._has_violating_task(candidate)
            if is_selectable:
                yield candidate

    def _belongs_to_sequence(self, candidate: RouterCandidate) -> bool:
        """Return whether to test `candidate`. No test outcome is read, so skipping it keeps the sequence fixed."""
        evaluator = self.evaluator
        choices = candidate.choices
        if evaluator.is_single_distribution(choices):  # its single test decides, at an alpha of its own
            return False
        if evaluator.has_unmeasured_quality(choices):
            return False
        serves_unscored = get_unscored_mask(evaluator) & ~evaluator.safe_mask[choices]
        if not serves_unscored.any():
            return True
        served_ids = evaluator.distribution_ids[choices[serves_unscored]]
        if not np.isin(served_ids, candidate.settings.distribution_ids).all():
            return False
        if not serves_unscored[self._fitting_mask].any():
            return False
        return self._unscored_eligibility.is_likely_to_pass(choices[self._fitting_mask], evaluator.table_alpha)

    def _passes_test(self, candidate: RouterCandidate) -> bool:
        return self.evaluator.is_certified(candidate.choices, self._test_mask, max(len(self._sequences), 1))

    def _has_violating_task(self, candidate: RouterCandidate) -> bool:
        return bool(self._trainable_evaluator.get_violating_requests(candidate.choices[self._trainable_mask]).any())

    def _find_failing_metrics(self, trainable_choices: np.ndarray) -> set[QualityMetric]:
        """Return the metrics that are over the budget as observed, or that measure a task with a violation."""
        evaluator = self._trainable_evaluator
        violating_metrics = np.unique(evaluator.metrics[evaluator.get_violating_requests(trainable_choices)])
        metrics_over_budget = evaluator.find_metrics_over_budget(trainable_choices)
        return metrics_over_budget | set(map(QualityMetric, violating_metrics.tolist()))

    def _remove_worst_distribution(self, distribution_ids: tuple[int, ...], choices: np.ndarray) -> tuple[int, ...]:
        """Return `distribution_ids` without the one that has the highest mean loss on the unscored requests served."""
        evaluator = self._trainable_evaluator
        trainable_choices = choices[self._trainable_mask]
        losses = gather_chosen(evaluator.losses, trainable_choices)
        has_loss = get_unscored_mask(evaluator) & ~np.isnan(losses)

        def compute_mean_loss(distribution_id: int) -> float:
            served_losses = losses[has_loss & (evaluator.distribution_ids[trainable_choices] == distribution_id)]
            return served_losses.mean() if served_losses.size else -np.inf

        return tuple(sorted(distribution_ids, key=compute_mean_loss)[:-1])

    def _predict_mean_cost(self, candidate: RouterCandidate) -> float:
        """Return the candidate's mean predicted cost on the timed fitting requests, with a penalty for failures."""
        context = self.context
        choices = candidate.choices[self._fitting_mask][context.evidence.timed_mask]
        is_failing = context.regions.failing_mask[context.regions.request_regions, choices]
        costs = gather_chosen(context.predicted_costs, choices)
        return float(np.where(is_failing, 2 * context.predicted_costs.max(axis=1), costs).mean())

    def _get_penalties(self, settings: CandidateSettings) -> QualityPenalties:
        if settings not in self._penalty_cache:
            penalties = QualityPenalties.from_quality_values(self.context.regions, self._compute_values(settings))
            if self.config.memory_mb is not None:
                matrix = self.evaluator.matrix
                penalties = apply_memory_limit(penalties, self.context.predicted_costs, matrix, self.config.memory_mb)
            self._penalty_cache[settings] = penalties
        return self._penalty_cache[settings]

    def _compute_values(self, settings: CandidateSettings) -> np.ndarray:
        """Return the quality penalties for `settings`, as regions x modes."""
        if settings.kind is CandidateKind.SAFE:
            return self._tested_schedule.compute_safe_penalties()
        if settings.kind is CandidateKind.DISTRIBUTION:
            [distribution_id] = settings.distribution_ids
            task_names = np.array(self.evaluator.matrix.task_names, object)
            violating_tasks = set(task_names[self._trainable_evaluator.task_violation_mask[:, distribution_id]])
            return self._tested_schedule.compute_distribution_penalties(distribution_id, violating_tasks)
        schedule = self._tested_schedule if settings.kind is CandidateKind.TESTED else self._uncertified_schedule
        allowed_mask = self._unscored_eligibility.get_allowed_mask(settings.distribution_ids)
        return schedule.compute_penalties(settings.risk_level, allowed_mask)

    def _fit_router(self, trainer: Trainer, penalties: QualityPenalties) -> Router:
        context = self.context
        if trainer.name not in self._factory_cache:
            hyperparameters = self.config.hyperparameters.get_for_trainer(trainer.name)
            self._factory_cache[trainer.name] = trainer.fit(context, hyperparameters)
        router = self._factory_cache[trainer.name](penalties)
        if trainer.reads_derived_features and context.derived_features:
            return DerivedFeatureRouter(router, context.base_fitting.encoding, context.derived_features)
        return router
