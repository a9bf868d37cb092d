"""Train the routers, score every policy on one matrix, and select the policy to export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rrlab.evaluate.export_selection import ExportCandidate, select_export
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.overhead import measure_decision_cost
from rrlab.evaluate.policy import EXPORT_ONLY_POLICIES, ORACLE_POLICY, RULE_POLICY, STATIC_PREFIX, Policy
from rrlab.evaluate.ratios import compute_ratio
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import CrossFit, TrainedRouter, cross_fit_routers
from rrlab.learn.trainers.registry import TABLE_ROUTER
from rrlab.progress import report_progress
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.rule_table import RuleTable
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.matrix import Matrix


@dataclass(frozen=True)
class EvaluationResult:
    """Every policy of a run with its metrics, by policy name, and the policy to export."""

    scorer: PolicyScorer
    policies: dict[str, Policy]
    metrics: dict[str, PolicyMetrics]
    trained: dict[str, TrainedRouter]  # empty if there are fewer than MIN_GROUPS groups
    export: ExportCandidate
    comparison_count: int  # the number of intervals that hold simultaneously

    @property
    def matrix(self) -> Matrix:
        return self.scorer.matrix

    @property
    def config(self) -> TrainingConfig:
        return self.scorer.config

    @property
    def exported_name(self) -> str:
        return self.export.name

    @property
    def exported_table(self) -> RuleTable:
        return self.export.table

    @property
    def learned_candidate(self) -> ExportCandidate | None:
        return _get_learned_candidate(self.trained, self.policies)

    def replace_export(self, export: ExportCandidate) -> EvaluationResult:
        """Return the same policies with `export` in place of the current one."""
        policies = {name: policy for name, policy in self.policies.items() if name not in EXPORT_ONLY_POLICIES}
        metrics = {name: self.metrics[name] for name in policies}
        if export.name not in policies:
            policies[export.name] = export.policy
            metrics[export.name] = _score_policy(self.scorer, export.name, policies, self.comparison_count)
            metrics[ORACLE_POLICY] = metrics.pop(ORACLE_POLICY)
        return replace(self, policies=policies, metrics=metrics, export=export)

    @property
    def baseline_name(self) -> str:
        return self.matrix.modes[self.matrix.baseline]

    @property
    def exported_metrics(self) -> PolicyMetrics:
        return self.metrics[self.exported_name]

    @property
    def exports_learned_table(self) -> bool:
        return self.export.held_out_mask is not None

    @property
    def exports_single_mode(self) -> bool:
        return self.exported_name.startswith(STATIC_PREFIX)

    @property
    def exports_only_baseline(self) -> bool:
        return self.exported_table.modes == (self.baseline_name,)

    @property
    def exports_lossy_mode(self) -> bool:
        mode_indices = [self.matrix.modes.index(mode) for mode in self.exported_table.modes]
        return not self.scorer.evaluator.uses_only_safe_modes(np.array(mode_indices))


def evaluate_policies(
    matrix: Matrix,
    config: TrainingConfig,
    trainable_mask: np.ndarray | None = None,
    *,
    rule_quality: QualityResult | None = None,
) -> EvaluationResult:
    """Score the single modes, the hand-written rule, the cross-fitted routers and the oracle.

    Args:
        matrix: The requests to score on.
        config: What to train, the objective and the quality budget.
        trainable_mask: The requests that routers may be trained on; all of them by default.
        rule_quality: The stored verdict of `config.rule`, if it was fitted on these traces.

    Raises:
        InputError: `config.rule` routes a request to a mode that the matrix lacks.
    """
    return evaluate_all_policies(PolicyScorer(matrix, config), trainable_mask, rule_quality=rule_quality)


def evaluate_all_policies(
    scorer: PolicyScorer, trainable_mask: np.ndarray | None = None, *, rule_quality: QualityResult | None = None
) -> EvaluationResult:
    """Do the work of `evaluate_policies` for the matrix and the configuration of `scorer`."""
    report_progress("Testing single modes")
    config = scorer.config
    policies = _list_static_policies(scorer)
    if config.rule:
        policies[RULE_POLICY] = scorer.create_policy(
            config.rule, "the rule table", stored_quality=rule_quality, is_untestable=config.rule_untestable
        )
    return _complete_evaluation(scorer, policies, cross_fit_on_scorer(scorer, config, config.routers, trainable_mask))


def evaluate_with_scorer(
    scorer: PolicyScorer, cross_fit: CrossFit | None, teacher_names: Sequence[str] = ()
) -> EvaluationResult:
    """Score the single modes on the timings of `scorer`, and the routers of `cross_fit` if it is given.

    `teacher_names` only contributed their cost models to those routers, but count as comparisons too.
    """
    return _complete_evaluation(scorer, _list_static_policies(scorer), cross_fit, teacher_names)


def cross_fit_on_scorer(
    scorer: PolicyScorer, config: TrainingConfig, router_names: Sequence[str], trainable_mask: np.ndarray | None = None
) -> CrossFit | None:
    """Return `cross_fit_routers` for the matrix of `scorer`, or None if that has too few groups."""
    if count_costed_groups(scorer) < MIN_GROUPS:
        return None
    evaluator = scorer.evaluator if scorer.evaluator.matrix is scorer.matrix else None
    return cross_fit_routers(scorer.matrix, config, trainable_mask, evaluator, router_names)


def count_costed_groups(scorer: PolicyScorer) -> int:
    """Return the number of groups that a router could learn costs from."""
    costed_mask = scorer.config.objective.mask_costed_requests(scorer.matrix)
    return int(np.count_nonzero(np.bincount(scorer.matrix.groups[costed_mask])))


def _list_static_policies(scorer: PolicyScorer) -> dict[str, Policy]:
    get_policy = scorer.static_policies.get_policy
    return {STATIC_PREFIX + mode: get_policy(mode_index) for mode_index, mode in enumerate(scorer.matrix.modes)}


def _complete_evaluation(
    scorer: PolicyScorer,
    policies: dict[str, Policy],
    cross_fit: CrossFit | None,
    teacher_names: Sequence[str] = (),
) -> EvaluationResult:
    """Add the routers of `cross_fit`, the export and the oracle to `policies`, and score them all."""
    compared_names = set(policies)
    trained: dict[str, TrainedRouter] = {}
    if cross_fit:
        trained = cross_fit.routers
        compared_names.update(trained, teacher_names)
        for name, result in trained.items():
            decision_cost = measure_decision_cost(result.router, scorer.matrix)
            policies[name] = Policy(cross_fit.choices[name], result.quality, decision_cost)
    # A gain may be claimed for any of these policies but the baseline, so their intervals hold simultaneously.
    comparison_count = len(compared_names) - 1
    export = select_export(scorer, _get_learned_candidate(trained, policies), comparison_count)
    policies.setdefault(export.name, export.policy)
    policies[ORACLE_POLICY] = _create_oracle_policy(scorer)
    metrics: dict[str, PolicyMetrics] = {}
    for name in policies:
        report_progress(f"Scoring policies: {len(metrics)}/{len(policies)}")
        metrics[name] = _score_policy(scorer, name, policies, comparison_count)
    return EvaluationResult(scorer, policies, metrics, trained, export, comparison_count)


def _get_learned_candidate(trained: dict[str, TrainedRouter], policies: dict[str, Policy]) -> ExportCandidate | None:
    if not trained:
        return None
    learned = trained[TABLE_ROUTER]
    assert isinstance(learned.router, RuleTable)
    return ExportCandidate(TABLE_ROUTER, learned.router, policies[TABLE_ROUTER], learned.held_out_mask)


def _create_oracle_policy(scorer: PolicyScorer) -> Policy:
    """Choose each request's cheapest mode in hindsight. That ignores quality, so no lossy choice is certified."""
    evaluator = scorer.evaluator
    is_unmeasured = np.isnan(scorer.costs)
    choices = np.where(is_unmeasured, np.inf, scorer.costs).argmin(axis=1).astype(np.int16)
    choices[is_unmeasured.all(axis=1)] = scorer.matrix.baseline
    quality = evaluator.compute_verdict(choices)
    if quality.is_certified and not evaluator.uses_only_safe_modes(choices):
        quality = replace(quality, quality=QualityStatus.UNPROVEN)
    return Policy(choices, quality)


def _score_policy(scorer: PolicyScorer, name: str, policies: dict[str, Policy], comparison_count: int) -> PolicyMetrics:
    """Score the policy `name`, and compare it with the hand-written rule if there is one."""
    matrix = scorer.matrix
    metrics = scorer.score_policy(policies[name], comparison_count)
    if RULE_POLICY not in policies or name == RULE_POLICY:
        return metrics
    rule_ms = policies[RULE_POLICY].compute_latency_ms(matrix)
    gain = compute_ratio(rule_ms, policies[name].compute_latency_ms(matrix), matrix, comparison_count)
    return replace(metrics, gain_vs_rule=gain)
