"""Gather the arrays from which the tuning report recomputes a rule table's metrics in the browser.

They reduce to the figures of evaluate/metrics.py, which tests/report/test_tuning_explorer.py checks.
"""

from dataclasses import dataclass

import numpy as np

from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.coordinate_descent import Threshold, list_candidate_values, list_thresholds
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable
from rrlab.stats.splits import assign_split_positions
from rrlab.traces.matrix import Matrix
from rrlab.tuning.constraints import list_fixed_conditions

MAX_DATASET_CELLS = 500_000  # requests x modes; it keeps the report under about 20 MB
UNMEASURED_QUALITY_METRIC = "unmeasured_quality"  # the share of requests in a lossy mode without evidence on their task


@dataclass(frozen=True)
class MeanMetric:
    """The sum of the chosen `values` that are not NaN, over the sum of their `weights`. Both are requests x modes."""

    values: np.ndarray
    weights: np.ndarray | None = None  # None counts each request once


@dataclass(frozen=True)
class ExplorerDataset:
    """One set of requests.

    Attributes:
        is_held_out: The search saw none of them.
        population_count: The number of requests of which these are a sample, or `request_count`.
        features: The values of each feature that has a threshold.
        rule_masks: For each rule, the requests that meet its conditions apart from the thresholds.
        means: The metrics that are means, by their name in `PolicyMetrics`.
        row_counts: Requests x modes: the number of measurements, which `percentiles` lists in that order.
        percentiles: The measurements behind each metric that is a 95th percentile.
    """

    is_held_out: bool
    request_count: int
    population_count: int
    features: dict[str, np.ndarray]
    rule_masks: list[np.ndarray]
    means: dict[str, MeanMetric]
    row_counts: np.ndarray
    percentiles: dict[str, np.ndarray]


@dataclass(frozen=True)
class ExplorerData:
    """Everything that the browser needs to score any table with the tuned table's structure."""

    modes: tuple[str, ...]
    safe_mask: np.ndarray  # per mode
    candidate_values: dict[Threshold, list[float]]
    datasets: list[ExplorerDataset]  # the held-out requests, then all requests unless they are too many


def build_explorer_data(table: RuleTable, test_scorer: PolicyScorer, full_scorer: PolicyScorer) -> ExplorerData:
    """Gather the held-out requests of `test_scorer`, sampled by group if they are too many, and all if they fit."""
    test_matrix = test_scorer.matrix
    full_matrix = full_scorer.matrix
    test_evaluator = test_scorer.evaluator
    sample_share = MAX_DATASET_CELLS / test_matrix.latency_ms.size
    if sample_share < 1:
        positions = assign_split_positions(test_matrix.groups, test_matrix.tasks, test_scorer.config.seed)
        test_evaluator = test_evaluator.select_requests(positions < sample_share)
    datasets = [_build_dataset(table, test_evaluator, len(test_matrix), is_held_out=True)]
    if full_matrix.latency_ms.size <= MAX_DATASET_CELLS:
        datasets.append(_build_dataset(table, full_scorer.evaluator, len(full_matrix), is_held_out=False))
    batch = FeatureBatch(full_matrix.features)
    candidate_values = {threshold: list_candidate_values(threshold, batch) for threshold in list_thresholds(table)}
    return ExplorerData(full_matrix.modes, full_scorer.evaluator.safe_mask, candidate_values, datasets)


def _build_dataset(
    table: RuleTable, evaluator: QualityEvaluator, population_count: int, is_held_out: bool
) -> ExplorerDataset:
    matrix = evaluator.matrix
    batch = FeatureBatch(matrix.features)
    rows = matrix.rows
    cell_indices = rows.request_index * len(matrix.modes) + rows.mode_index
    row_order = np.argsort(cell_indices, kind="stable")
    row_counts = _sum_by_cell(matrix, cell_indices, None)
    means = _list_mean_metrics(evaluator)
    if rows.failed.any():
        means["failure_rate"] = MeanMetric(_sum_by_cell(matrix, cell_indices, rows.failed), row_counts)
    percentiles = {"p95_ms": rows.latency_ms, "ttft_p95_ms": rows.ttft_ms, "tpot_p95_ms": rows.tpot_ms}
    return ExplorerDataset(
        is_held_out=is_held_out,
        request_count=len(matrix),
        population_count=population_count,
        features={entry.feature: batch.get_numbers(entry.feature) for entry in list_thresholds(table)},
        rule_masks=[batch.match_conditions(conditions) for conditions in list_fixed_conditions(table)[:-1]],
        means={name: metric for name, metric in means.items() if not np.isnan(metric.values).all()},
        row_counts=row_counts,
        percentiles={name: values[row_order] for name, values in percentiles.items() if not np.isnan(values).all()},
    )


def _sum_by_cell(matrix: Matrix, cell_indices: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    return np.bincount(cell_indices, values, matrix.latency_ms.size).reshape(matrix.latency_ms.shape)


def _list_mean_metrics(evaluator: QualityEvaluator) -> dict[str, MeanMetric]:
    matrix = evaluator.matrix
    evidence = evaluator.evidence
    is_unscored = ~evidence.scored_mask & ~evaluator.safe_mask & ~matrix.baseline_failed[:, None]
    means = {
        "latency_ms": MeanMetric(matrix.latency_ms),
        "energy_j": MeanMetric(matrix.energy_j),
        "score_delta_pp": MeanMetric(100 * (matrix.score - matrix.score[:, [matrix.baseline]])),
        "disagreement": MeanMetric(evidence.tables.disagreement.losses, evidence.tables.disagreement.sizes),
        "similarity": MeanMetric(np.where(is_unscored & evidence.known_mask, matrix.similarity, np.nan)),
    }
    is_timed = ~np.isnan(matrix.latency_ms)
    coverage = np.where(is_timed[:, [matrix.baseline]], is_timed, np.nan)
    if (coverage == 0).any():
        means["coverage"] = MeanMetric(coverage)
    is_unmeasured = evaluator.unmeasured_mask[matrix.tasks]
    if is_unmeasured.any():
        means[UNMEASURED_QUALITY_METRIC] = MeanMetric(is_unmeasured.astype(float))
    return means
