"""Derive the conclusions about the exported policy's energy and memory."""

from dataclasses import dataclass

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.memory_tradeoff import MemoryCurvePoint, MemoryTradeoff, SwitchingEstimate
from rrlab.evaluate.ratios import MIN_REPORTED_GAIN, Ratio


@dataclass(frozen=True)
class ObjectiveGainFinding:
    """The exported table's gain over the best single mode, on an objective that includes energy."""

    best_static: str
    gain: Ratio


@dataclass(frozen=True)
class MemoryFinding:
    """The exported policy's memory against the limit, and the alternatives to it."""

    used_mb: float
    budget_mb: float
    unlimited: MemoryCurvePoint
    faster_point: MemoryCurvePoint | None  # a table from another limit that also fits this one, and is faster
    switching: SwitchingEstimate


@dataclass(frozen=True)
class ResourceFindings:
    """What the exported policy consumes. None means nothing to report."""

    energy_ratio: float | None
    objective_gain: ObjectiveGainFinding | None
    memory: MemoryFinding | None


def compute_resource_findings(evaluation: EvaluationResult, tradeoff: MemoryTradeoff | None) -> ResourceFindings:
    """Derive the resource findings of `evaluation`. `tradeoff` is None without a memory limit."""
    return ResourceFindings(
        energy_ratio=None if evaluation.exports_only_baseline else evaluation.exported_metrics.energy_ratio,
        objective_gain=_assess_objective_gain(evaluation),
        memory=None if tradeoff is None else _assess_memory(evaluation, tradeoff),
    )


def _assess_objective_gain(evaluation: EvaluationResult) -> ObjectiveGainFinding | None:
    if not (evaluation.config.objective.energy_weight and evaluation.exports_learned_table):
        return None
    scorer = evaluation.scorer
    best_static = evaluation.exported_metrics.best_static
    static_choices = scorer.static_policies.create_choices(scorer.matrix.modes.index(best_static))
    table_policy = evaluation.policies[evaluation.exported_name]
    gain = scorer.compute_objective_gain(static_choices, table_policy.choices, evaluation.comparison_count)
    return ObjectiveGainFinding(best_static, gain)


def _assess_memory(evaluation: EvaluationResult, tradeoff: MemoryTradeoff) -> MemoryFinding:
    budget_point = next(point for point in tradeoff.curve if point.budget_mb == tradeoff.budget_mb)
    fitting_points = [point for point in tradeoff.curve if point.used_mb <= tradeoff.budget_mb]
    fastest_point = max(fitting_points, key=_get_speedup)
    is_faster = _get_speedup(fastest_point) > MIN_REPORTED_GAIN * _get_speedup(budget_point)
    return MemoryFinding(
        used_mb=evaluation.matrix.compute_memory_mb(
            map(evaluation.matrix.modes.index, evaluation.exported_table.modes)
        ),
        budget_mb=tradeoff.budget_mb,
        unlimited=tradeoff.curve[-1],
        faster_point=fastest_point if is_faster else None,
        switching=tradeoff.switching,
    )


def _get_speedup(point: MemoryCurvePoint) -> float:
    return point.speedup.value or 0
