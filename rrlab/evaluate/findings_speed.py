"""Derive the conclusions about the exported policy's speed, and about whether routing contributes to it."""

from dataclasses import dataclass
from enum import Enum, auto

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.export_selection import find_coverage_gap_modes
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.ratios import ComparisonOutcome, Ratio
from rrlab.features.names import TASK
from rrlab.learn.trainers.registry import TABLE_ROUTER


class RoutingConclusion(Enum):
    """How the learned table compares with the best single mode."""

    # The table is exported.
    BASELINE_IS_BEST_STATIC = auto()
    SIGNIFICANT_GAIN = auto()
    NO_SIGNIFICANT_SPEED_GAIN = auto()
    # A single mode is exported.
    NO_SAFE_ALTERNATIVE = auto()
    NO_FEATURES = auto()
    ONE_MODE_WINS_EVERYWHERE = auto()
    ONE_MODE_WINS_WHERE_MEASURED = auto()
    GAIN_NOT_SHOWN = auto()
    GAIN_FROM_COVERAGE_GAP = auto()


@dataclass(frozen=True)
class RoutingFinding:
    """The learned table against the best single mode, and the constraints under which that mode was selected."""

    conclusion: RoutingConclusion
    best_static: str
    gain: Ratio
    has_quality_gate: bool
    has_latency_limits: bool
    load: MeasuredLoad
    gap_modes: list[str]  # the partly timed modes on which the gain rests


@dataclass(frozen=True)
class FailureFinding:
    """The failure rates of the exported policy and of the baseline."""

    failure_rate: float
    baseline_failure_rate: float | None


@dataclass(frozen=True)
class SpeedFindings:
    """The exported policy's speed-up, and the requests that do not get it. None means nothing to report."""

    baseline: str
    speedup: Ratio | None  # None if the baseline is exported
    routing: RoutingFinding | None  # None if there were too few groups to train
    has_task_fallback: bool  # requests with an unseen task, or none, go to a safe mode
    failures: FailureFinding | None
    partial_coverage: float | None


def compute_speed_findings(evaluation: EvaluationResult, routing_evaluation: EvaluationResult) -> SpeedFindings:
    """Derive the speed findings of `evaluation`. If it exports one mode, `routing_evaluation` shows why."""
    metrics = evaluation.exported_metrics
    baseline_policy_name = STATIC_PREFIX + evaluation.baseline_name
    failures = None
    if metrics.failure_rate:
        failures = FailureFinding(metrics.failure_rate, evaluation.metrics[baseline_policy_name].failure_rate)
    return SpeedFindings(
        baseline=evaluation.baseline_name,
        speedup=None if evaluation.exported_name == baseline_policy_name else metrics.speedup,
        routing=_assess_routing(routing_evaluation if evaluation.exports_single_mode else evaluation),
        has_task_fallback=evaluation.exports_lossy_mode and TASK in evaluation.exported_table.features,
        failures=failures,
        partial_coverage=None if metrics.coverage == 1 else metrics.coverage,
    )


def _assess_routing(evaluation: EvaluationResult) -> RoutingFinding | None:
    gap_modes = []
    if not evaluation.exports_single_mode:
        table_metrics = evaluation.exported_metrics
        conclusion = _classify_exported_table(evaluation, table_metrics)
    elif TABLE_ROUTER in evaluation.metrics:
        table_metrics = evaluation.metrics[TABLE_ROUTER]
        conclusion = _classify_rejected_table(evaluation, table_metrics)
        choices = evaluation.policies[TABLE_ROUTER].choices
        gap_modes = find_coverage_gap_modes(evaluation.scorer, choices, evaluation.comparison_count)
    else:
        return None
    return RoutingFinding(
        conclusion=RoutingConclusion.GAIN_FROM_COVERAGE_GAP if gap_modes else conclusion,
        best_static=table_metrics.best_static,
        gain=table_metrics.gain_vs_static,
        has_quality_gate=not evaluation.scorer.evaluator.safe_mask.all(),
        has_latency_limits=bool(evaluation.config.objective.limits_ms),
        load=evaluation.scorer.loads[-1],
        gap_modes=[evaluation.matrix.modes[mode] for mode in gap_modes],
    )


def _classify_exported_table(evaluation: EvaluationResult, table_metrics: PolicyMetrics) -> RoutingConclusion:
    if table_metrics.best_static == evaluation.baseline_name:
        return RoutingConclusion.BASELINE_IS_BEST_STATIC
    if table_metrics.gain_vs_static.outcome is ComparisonOutcome.WIN:
        return RoutingConclusion.SIGNIFICANT_GAIN
    return RoutingConclusion.NO_SIGNIFICANT_SPEED_GAIN


def _classify_rejected_table(evaluation: EvaluationResult, table_metrics: PolicyMetrics) -> RoutingConclusion:
    evaluator = evaluation.scorer.evaluator
    config = evaluation.config
    only_baseline_is_usable = evaluator.safe_mask.sum() == 1 and not evaluator.has_lossy_evidence
    if table_metrics.best_static == evaluation.baseline_name and only_baseline_is_usable:
        return RoutingConclusion.NO_SAFE_ALTERNATIVE
    if not (config.features or config.derived_features):
        return RoutingConclusion.NO_FEATURES
    if list(table_metrics.mode_share) != [table_metrics.best_static]:
        return RoutingConclusion.GAIN_NOT_SHOWN
    if table_metrics.coverage == 1:
        return RoutingConclusion.ONE_MODE_WINS_EVERYWHERE
    return RoutingConclusion.ONE_MODE_WINS_WHERE_MEASURED
