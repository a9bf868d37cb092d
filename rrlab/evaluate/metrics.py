"""Compute a policy's metrics from its choices and the traces."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rrlab.evaluate.overhead import DecisionCost
from rrlab.evaluate.policy import Policy
from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.traces.constant_arrays import is_broadcast, take_rows
from rrlab.traces.matrix import Matrix, MeasurementRows, compute_mean_by_index, compute_nanmean, gather_chosen

NO_TASK = "(no task)"


@dataclass(frozen=True)
class PolicyMetrics:
    """The figures of one policy. docs/results.md defines each under "A policy's record"; None means unmeasured."""

    latency_ms: float | None
    p95_ms: float | None
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None
    speedup: Ratio
    best_static: str
    gain_vs_static: Ratio
    mean_speedup: float | None
    energy_j: float | None
    energy_ratio: float | None
    score_delta_pp: float | None
    score_delta_by_task_pp: dict[str, float] | None
    similarity: float | None
    disagreement: float | None
    uses_lossy_mode: bool
    flagged_tasks: list[str]
    quality: QualityResult
    decision_cost: DecisionCost
    failure_rate: float | None
    mode_share: dict[str, float]
    coverage: float | None
    gain_vs_rule: Ratio | None = None  # None without a hand-written rule table
    meets_limits: bool | None = None  # None without a latency limit
    by_load: dict[str, PolicyMetrics] = field(default_factory=dict)  # empty in the metrics of one load

    def to_dict(self) -> dict[str, Any]:
        """Return the documented policy record, in JSON types."""
        record: dict[str, Any] = {
            "latency_ms": self.latency_ms,
            "p95_ms": self.p95_ms,
            "ttft_p95_ms": self.ttft_p95_ms,
            "tpot_p95_ms": self.tpot_p95_ms,
            "speedup": self.speedup.value,
            "speedup_ci": self.speedup.interval_list,
            "best_static": self.best_static,
            "gain_vs_static": self.gain_vs_static.value,
            "gain_vs_static_ci": self.gain_vs_static.interval_list,
            "mean_speedup": self.mean_speedup,
            "energy_j": self.energy_j,
            "energy_ratio": self.energy_ratio,
            "score_delta_pp": self.score_delta_pp,
            "score_delta_by_task_pp": self.score_delta_by_task_pp,
            "similarity": self.similarity,
            "flagged_tasks": self.flagged_tasks,
            **self.quality.to_dict(),
            "disagreement": self.disagreement,  # over all requests, where the test's may be over the held-out ones
            "overhead_us": self.decision_cost.overhead_us,
            "route_us": self.decision_cost.route_us,
            "features_us": self.decision_cost.features_us,
            "failure_rate": self.failure_rate,
            "mode_share": self.mode_share,
            "coverage": self.coverage,
        }
        if self.gain_vs_rule is not None:
            record["gain_vs_rule"] = self.gain_vs_rule.value
            record["gain_vs_rule_ci"] = self.gain_vs_rule.interval_list
        if self.meets_limits is not None:
            record["meets_limits"] = self.meets_limits
        if self.by_load:
            record["by_load"] = {name: metrics.to_dict() for name, metrics in self.by_load.items()}
        return record


def compute_policy_metrics(
    matrix: Matrix, evaluator: QualityEvaluator, policy: Policy, reference_mode: int, comparison_count: int
) -> PolicyMetrics:
    """Compute the metrics of `policy` on `matrix`. `PolicyScorer.score_policy` supplies the arguments.

    Args:
        matrix: The timings.
        evaluator: The quality evidence of the same requests.
        policy: The choices to score.
        reference_mode: The index of the best single mode.
        comparison_count: The number of policies whose intervals must hold simultaneously.
    """
    choices = policy.choices
    latency_ms = policy.compute_latency_ms(matrix)
    baseline_ms = matrix.latency_ms[:, matrix.baseline]
    speedup = compute_ratio(baseline_ms, latency_ms, matrix, comparison_count)
    energy_ratio = compute_ratio(gather_chosen(matrix.energy_j, choices), matrix.energy_j[:, matrix.baseline], matrix)
    score_deltas_pp = 100 * (gather_chosen(matrix.score, choices) - matrix.score[:, matrix.baseline])
    score_delta_pp = compute_nanmean(score_deltas_pp)
    score_delta_by_task_pp = _compute_task_means(matrix, score_deltas_pp)
    is_measured = ~np.isnan(latency_ms[~np.isnan(baseline_ms)])
    rows = _select_chosen_rows(matrix, choices)
    row_weights = take_rows(matrix.weights, rows.request_index)
    return PolicyMetrics(
        latency_ms=matrix.compute_mean(latency_ms),
        p95_ms=_compute_p95(rows.latency_ms, row_weights, policy.overhead_ms),
        ttft_p95_ms=_compute_p95(rows.ttft_ms, row_weights, policy.overhead_ms),
        tpot_p95_ms=_compute_p95(rows.tpot_ms, row_weights),
        speedup=speedup,
        best_static=matrix.modes[reference_mode],
        gain_vs_static=compute_ratio(matrix.latency_ms[:, reference_mode], latency_ms, matrix, comparison_count),
        mean_speedup=matrix.compute_mean(baseline_ms / latency_ms),
        energy_j=matrix.compute_mean(gather_chosen(matrix.energy_j, choices)),
        energy_ratio=energy_ratio.value,
        score_delta_pp=score_delta_pp,
        score_delta_by_task_pp=None if score_delta_pp is None else score_delta_by_task_pp,
        similarity=evaluator.compute_similarity(choices),
        disagreement=evaluator.compute_disagreement(choices),
        uses_lossy_mode=not evaluator.uses_only_safe_modes(choices),
        flagged_tasks=_find_tasks_over_budget(evaluator, choices),
        quality=QualityResult(QualityStatus.UNMEASURED) if speedup.value is None else policy.quality,
        decision_cost=policy.decision_cost,
        failure_rate=compute_nanmean(rows.failed.astype(float)),
        mode_share=_compute_mode_shares(matrix, choices),
        coverage=compute_nanmean(is_measured.astype(float)),
    )


def compute_p95(matrix: Matrix, choices: np.ndarray, column: str, overhead_ms: float = 0.0) -> float | None:
    """Return the 95th percentile of `column` of `MeasurementRows` over the chosen rows, plus `overhead_ms`."""
    rows = _select_chosen_rows(matrix, choices)
    return _compute_p95(getattr(rows, column), take_rows(matrix.weights, rows.request_index), overhead_ms)


def _compute_p95(values_ms: np.ndarray, weights: np.ndarray, overhead_ms: float = 0.0) -> float | None:
    if np.isnan(values_ms).all():
        return None
    if is_broadcast(weights):
        return float(np.nanpercentile(values_ms, 95)) + overhead_ms
    return float(np.nanpercentile(values_ms, 95, weights=weights, method="inverted_cdf")) + overhead_ms


def _select_chosen_rows(matrix: Matrix, choices: np.ndarray) -> MeasurementRows:
    """Return the measurement rows whose mode is the one chosen for their request."""
    rows = matrix.rows
    return rows.select_rows(rows.mode_index == choices.astype(rows.mode_index.dtype)[rows.request_index])


def _compute_mode_shares(matrix: Matrix, choices: np.ndarray) -> dict[str, float]:
    shares = np.bincount(choices, minlength=len(matrix.modes)) / len(choices)
    return {mode: float(share) for mode, share in zip(matrix.modes, shares, strict=True) if share}


def list_task_labels(matrix: Matrix) -> list[str]:
    """List the name of each task index as results show it. Index 0 is for requests without a task."""
    return [NO_TASK, *matrix.task_names[1:]]


def _compute_task_means(matrix: Matrix, values: np.ndarray) -> dict[str, float]:
    """Return the mean of `values` for each task that has any. Traces without task labels give an empty dict."""
    if len(matrix.task_names) == 1:
        return {}
    task_names = list_task_labels(matrix)
    means = compute_mean_by_index(matrix.tasks, values, len(task_names))
    return {task: float(mean) for task, mean in zip(task_names, means, strict=True) if not np.isnan(mean)}


def _find_tasks_over_budget(evaluator: QualityEvaluator, choices: np.ndarray) -> list[str]:
    """List the tasks that are over a limit as observed, significantly or not. Traces without labels have none."""
    task_names = list_task_labels(evaluator.matrix)
    if len(task_names) == 1:
        return []
    return sorted(task_names[task_index] for task_index in evaluator.find_tasks_over_budget(choices))
