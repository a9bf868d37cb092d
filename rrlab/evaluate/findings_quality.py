"""Derive the conclusions about the exported policy's quality, and about faster policies that are not certified."""

from dataclasses import dataclass

import numpy as np

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.metrics import PolicyMetrics, list_task_labels
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.ratios import MIN_REPORTED_GAIN, ComparisonOutcome
from rrlab.learn.trainers.registry import UNCERTIFIED_TABLE_ROUTER
from rrlab.quality.budget import QualityBudget
from rrlab.quality.result import QualityStatus

# A mode that is measured on a smaller share of the requests counts as partially measured.
MIN_FULL_COVERAGE = 0.9
MAX_REJECTED_MODES = 3


@dataclass(frozen=True)
class AlternativePolicy:
    """A policy that is not exported. `mode` names a single mode, and is None for the uncertified table."""

    mode: str | None
    metrics: PolicyMetrics


@dataclass(frozen=True)
class TaskViolation:
    """A mode that is certified on the mean, but is no candidate because it is clearly over a limit on `tasks`."""

    mode: str
    metrics: PolicyMetrics
    tasks: list[str]


@dataclass(frozen=True)
class QualityFindings:
    """The exported policy's quality, and the speed that more evidence could make available."""

    metrics: PolicyMetrics
    budget: QualityBudget
    uses_lossy_mode: bool
    allows_unproven: bool
    score_delta_pp: float | None  # None if unmeasured, or if only the baseline is used
    flagged_tasks: list[str]  # over the budget as observed, but not significantly
    task_violation: TaskViolation | None  # the fastest such mode, if it beats the best single mode
    uncertified_alternatives: list[AlternativePolicy]
    rejected_modes: list[AlternativePolicy]  # the other faster modes that were tested and not certified
    fastest_partial_mode: AlternativePolicy | None  # only if nothing was trained
    lacks_quality_evidence: bool  # one of those alternatives has unmeasured quality


def compute_quality_findings(evaluation: EvaluationResult) -> QualityFindings:
    """Derive the quality findings of `evaluation`."""
    metrics = evaluation.exported_metrics
    uses_lossy_mode = evaluation.exports_lossy_mode
    allow_unproven = evaluation.config.allow_unproven
    alternatives = [] if allow_unproven else _find_uncertified_alternatives(evaluation)
    partial_mode = None if evaluation.trained else _find_fastest_partial_mode(evaluation)
    qualities = [policy.metrics.quality for policy in (*alternatives, partial_mode) if policy is not None]
    has_unmeasured_alternative = any(result.quality is QualityStatus.UNMEASURED for result in qualities)
    return QualityFindings(
        metrics=metrics,
        budget=evaluation.config.budget,
        uses_lossy_mode=uses_lossy_mode,
        allows_unproven=allow_unproven,
        score_delta_pp=None if evaluation.exports_only_baseline else metrics.score_delta_pp,
        flagged_tasks=metrics.flagged_tasks if uses_lossy_mode else [],
        task_violation=_find_task_violation(evaluation),
        uncertified_alternatives=alternatives,
        rejected_modes=_find_rejected_modes(evaluation, alternatives),
        fastest_partial_mode=partial_mode,
        lacks_quality_evidence=has_unmeasured_alternative and not allow_unproven,
    )


def _find_task_violation(evaluation: EvaluationResult) -> TaskViolation | None:
    evaluator = evaluation.scorer.evaluator
    matrix = evaluation.matrix
    best_mode = matrix.modes[evaluation.scorer.static_policies.best_certified_mode]
    best_speedup = _get_speedup(evaluation.metrics[STATIC_PREFIX + best_mode])
    # The export's own test of harm needs stronger evidence, so omit a task on which it keeps the mode.
    violation_mask = evaluator.task_violation_mask.copy()
    violation_mask[matrix.tasks, evaluation.export.policy.choices] = False
    task_names = np.array(list_task_labels(matrix))
    violations = []
    for mode, task_mask in zip(matrix.modes, violation_mask.T, strict=True):
        metrics = evaluation.metrics[STATIC_PREFIX + mode]
        if metrics.quality.is_certified and task_mask.any() and _get_speedup(metrics) > best_speedup:
            violations.append(TaskViolation(mode, metrics, sorted(task_names[task_mask].tolist())))
    return max(violations, key=lambda violation: _get_speedup(violation.metrics), default=None)


def _find_uncertified_alternatives(evaluation: EvaluationResult) -> list[AlternativePolicy]:
    """List what is faster than the exported policy: a single mode, and the table if it significantly adds to that."""
    static_policies = evaluation.scorer.static_policies
    mode = evaluation.matrix.modes[static_policies.best_within_budget_mode]
    mode_metrics = evaluation.metrics[STATIC_PREFIX + mode]
    alternatives = []
    if not mode_metrics.quality.is_certified:
        alternatives.append(AlternativePolicy(mode, mode_metrics))
    table_metrics = evaluation.metrics.get(UNCERTIFIED_TABLE_ROUTER)
    if table_metrics and (not alternatives or table_metrics.gain_vs_static.outcome is ComparisonOutcome.WIN):
        alternatives.append(AlternativePolicy(None, table_metrics))
    min_speedup = MIN_REPORTED_GAIN * _get_speedup(evaluation.exported_metrics)
    return [alternative for alternative in alternatives if _get_speedup(alternative.metrics) > min_speedup]


def _find_rejected_modes(
    evaluation: EvaluationResult, alternatives: list[AlternativePolicy]
) -> list[AlternativePolicy]:
    """List the cheapest mode of each distribution that beats the export, is not certified, and is not yet reported."""
    reported_modes = {alternative.mode for alternative in alternatives}
    min_speedup = MIN_REPORTED_GAIN * _get_speedup(evaluation.exported_metrics)
    rejected_modes = []
    for mode_indices in evaluation.scorer.static_policies.lossy_distributions:
        modes = [evaluation.matrix.modes[mode_index] for mode_index in mode_indices]
        metrics = evaluation.metrics[STATIC_PREFIX + modes[0]]
        is_rejected = metrics.quality.quality in (QualityStatus.UNPROVEN, QualityStatus.VIOLATED)
        if is_rejected and reported_modes.isdisjoint(modes) and _get_speedup(metrics) > min_speedup:
            rejected_modes.append(AlternativePolicy(modes[0], metrics))
    return rejected_modes[:MAX_REJECTED_MODES]


def _find_fastest_partial_mode(evaluation: EvaluationResult) -> AlternativePolicy | None:
    partial_modes = []
    for mode in evaluation.matrix.modes:
        metrics = evaluation.metrics[STATIC_PREFIX + mode]
        if metrics.coverage and metrics.coverage < MIN_FULL_COVERAGE:
            partial_modes.append(AlternativePolicy(mode, metrics))
    return max(partial_modes, key=lambda policy: _get_speedup(policy.metrics), default=None)


def _get_speedup(metrics: PolicyMetrics) -> float:
    return metrics.speedup.value or 0
