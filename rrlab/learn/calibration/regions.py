"""Regions of the feature space within which the same modes were measured and have the same quality risk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rrlab.features.names import TASK
from rrlab.learn.binning import MISSING_BIN
from rrlab.learn.failures import FailureRegion, intersect_if_satisfiable
from rrlab.learn.fitting import Fitting
from rrlab.learn.tree_splitting import LeafRule, Split, find_best_split, grow_tree, iterate_leaves
from rrlab.quality.budget import QualityMetric
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.conditions import Conditions, intersect_conditions
from rrlab.routers.feature_batch import FeatureBatch

MIN_SPLIT_CHI_SQUARE = 14
MIN_MEASURED_REQUESTS = 10
MAX_OUT_OF_SUPPORT_SHARE = 0.1
MAX_BAND_DEPTH = 2
MAX_COVERAGE_DEPTH = 6


@dataclass(frozen=True)
class Regions:
    """A partition of the feature space, as first-match rules.

    The last region has no conditions. If the task is a feature, it takes the unseen and the missing tasks.

    Attributes:
        conditions: Each region's conditions.
        tasks: Each region's task, or None.
        bands: Each region's loss band: a set of feature ranges with similar losses, shared by all tasks.
        request_regions: The region index of each fitting request.
        eligible_mask: Regions x modes: the mode was measured there, and does not significantly violate the budget.
        unmeasured_mask: Regions x modes: the mode is lossy, and its quality there is unknown.
        failing_mask: Regions x modes: the mode fails there, and another answers. `split_by_failure` sets it.
    """

    conditions: list[Conditions]
    tasks: list[str | None]
    bands: np.ndarray
    request_regions: np.ndarray
    eligible_mask: np.ndarray
    unmeasured_mask: np.ndarray
    failing_mask: np.ndarray

    def __len__(self) -> int:
        return len(self.conditions)

    @property
    def has_tasks(self) -> bool:
        """Return whether each task has regions of its own."""
        return self.tasks[0] is not None

    def locate_requests(self, batch: FeatureBatch) -> np.ndarray:
        """Return the region index of each request in `batch`."""
        return batch.find_first_match(self.conditions[:-1])

    def select_requests(self, request_mask: np.ndarray) -> Regions:
        """Return the same regions, holding only the fitting requests in `request_mask`."""
        return replace(self, request_regions=self.request_regions[request_mask])

    def sum_by_region(self, values: np.ndarray) -> np.ndarray:
        """Return regions x columns: the sums of `values`, which has one row per fitting request."""
        return np.column_stack([np.bincount(self.request_regions, column, len(self)) for column in values.T])


@dataclass(frozen=True)
class _RegionRows:
    """The intersection of a coverage cell and a loss band."""

    task: str | None
    conditions: Conditions
    band: int
    rows: np.ndarray
    cell_rows: np.ndarray  # the whole coverage cell: the task's requests on which the same modes were measured


def find_regions(fitting: Fitting, evaluator: QualityEvaluator) -> Regions:
    """Partition the feature space by task, by measurement coverage and by quality loss.

    `evaluator` must hold the same requests as `fitting`. Untimed requests count as quality evidence only.
    """
    tasks = evaluator.matrix.tasks
    has_loss = ~np.isnan(evaluator.losses)
    losses = evaluator.losses if has_loss.all() else np.where(has_loss, evaluator.losses, 0.0)
    has_cost = ~np.isnan(fitting.costs)
    is_timed = has_cost.any(axis=1)
    is_violating = evaluator.task_violation_mask[tasks]
    is_unmeasured = evaluator.unmeasured_mask[tasks]
    has_unscored_evidence = (evaluator.metrics == QualityMetric.OUTPUT) & has_loss[:, ~evaluator.safe_mask].any(axis=1)
    coverage = _stack_varying_columns(
        has_cost, is_timed, [has_loss, is_violating, is_unmeasured, has_unscored_evidence]
    )
    partition = _partition_requests(fitting, coverage, losses)

    conditions = [region.conditions for region in partition]
    task_names = [region.task for region in partition]
    bands = [region.band for region in partition]
    has_fallback_region = TASK in fitting.encoding.labels
    if has_fallback_region:
        conditions.append({})
        task_names.append(None)
        bands.append(0)

    last_region = len(conditions) - 1
    request_regions = np.full(len(tasks), last_region)
    eligible_mask = np.ones((len(conditions), len(fitting.modes)), bool)
    unmeasured_mask = np.ones_like(eligible_mask)
    for index, region in enumerate(partition):
        request_regions[region.rows] = index
        # A task's violation does not disallow the mode in this band if the losses lie in another one.
        cell_losses = losses[region.cell_rows].mean(axis=0)
        has_losses_elsewhere = (cell_losses > 0) & (losses[region.rows].mean(axis=0) < cell_losses / 3)
        is_acceptable = ~is_violating[region.rows].any(axis=0) | has_losses_elsewhere
        timed_rows = region.cell_rows[is_timed[region.cell_rows]]
        if not timed_rows.size:
            timed_rows = np.flatnonzero(is_timed)
        eligible_mask[index] = _find_covered_modes(has_cost[timed_rows], tasks[timed_rows]) & is_acceptable
        unmeasured_mask[index] = is_unmeasured[region.cell_rows].any(axis=0) | ~has_loss[region.cell_rows].any(axis=0)
        # A cell's bounds are bin edges, so one cell may extend beyond the range in which a mode was evaluated.
        unmeasured_mask[index] |= (
            evaluator.out_of_support_mask[region.cell_rows].mean(axis=0) > MAX_OUT_OF_SUPPORT_SHARE
        )
    if has_fallback_region:
        in_fallback = is_timed & (request_regions == last_region)
        is_covered = _find_covered_modes(has_cost[in_fallback], tasks[in_fallback])
        eligible_mask[last_region] = eligible_mask[:last_region].all(axis=0) & is_covered & evaluator.safe_mask
    unmeasured_mask &= ~evaluator.safe_mask
    failing_mask = np.zeros_like(eligible_mask)
    return Regions(
        conditions, task_names, np.array(bands), request_regions, eligible_mask, unmeasured_mask, failing_mask
    )


def split_by_failure(regions: Regions, failure_regions: Sequence[FailureRegion], batch: FeatureBatch) -> Regions:
    """Intersect `regions` with `failure_regions`. `batch` holds the fitting requests."""
    if not failure_regions:
        return regions
    conditions = []
    parent_indices = []
    failing_rows = []
    for parent_index, parent_conditions in enumerate(regions.conditions):
        for failure_region in failure_regions:
            intersection = intersect_if_satisfiable(parent_conditions, failure_region.conditions)
            if intersection is not None:
                conditions.append(intersection)
                parent_indices.append(parent_index)
                failing_rows.append(failure_region.failing_mask)
    return Regions(
        conditions=conditions,
        tasks=[regions.tasks[index] for index in parent_indices],
        bands=regions.bands[parent_indices],
        request_regions=batch.find_first_match(conditions[:-1]),
        eligible_mask=regions.eligible_mask[parent_indices],
        unmeasured_mask=regions.unmeasured_mask[parent_indices],
        failing_mask=np.array(failing_rows),
    )


def _stack_varying_columns(has_cost: np.ndarray, is_timed: np.ndarray, other_masks: list[np.ndarray]) -> np.ndarray:
    """Return the columns of the masks that are not constant, as floats. `has_cost` is NaN for an untimed request."""

    def select_varying_columns(mask: np.ndarray, known_rows: np.ndarray) -> np.ndarray:
        return mask[:, known_rows.any(axis=0) & ~known_rows.all(axis=0)]

    cost_coverage = np.where(is_timed[:, None], select_varying_columns(has_cost, has_cost[is_timed]), np.nan)
    other_coverage = np.column_stack(other_masks)
    coverage = np.column_stack([cost_coverage, select_varying_columns(other_coverage, other_coverage)])
    return np.ascontiguousarray(coverage)


def _partition_requests(fitting: Fitting, coverage: np.ndarray, losses: np.ndarray) -> list[_RegionRows]:
    """Split each task into cells in which the columns of `coverage` are uniform, and each cell into loss bands."""
    split_by_coverage = partial(
        _find_significant_split, fitting, coverage, min_leaf_size=3, min_leaf_share=0, min_gain=MIN_SPLIT_CHI_SQUARE
    )
    min_loss_gain = MIN_SPLIT_CHI_SQUARE * _compute_design_effect(losses, fitting.groups)
    split_by_loss = partial(
        _find_significant_split, fitting, losses, min_leaf_size=40, min_leaf_share=0.15, min_gain=min_loss_gain
    )
    # Losses are rare, so their dependence on the other features is learned from all tasks together.
    bands = list(iterate_leaves(grow_tree(np.arange(len(losses)), split_by_loss, MAX_BAND_DEPTH)))
    partition = []
    for task, task_rule in _split_by_task(fitting).items():
        coverage_tree = grow_tree(task_rule.rows, split_by_coverage, MAX_COVERAGE_DEPTH)
        for cell in iterate_leaves(coverage_tree, task_rule.conditions):
            partition += _split_cell_by_band(task, cell, bands)
    return partition


def _compute_design_effect(losses: np.ndarray, groups: np.ndarray) -> float:
    """Return the factor, at least 1, by which correlation within groups inflates the variance of a total loss."""
    centered_losses = losses - losses.mean(axis=0)
    clustered_variance = sum((np.bincount(groups, column) ** 2).sum() for column in centered_losses.T)
    return max(clustered_variance / max((centered_losses**2).sum(), 1e-12), 1.0)


def _split_by_task(fitting: Fitting) -> dict[str | None, LeafRule]:
    """Return each task's condition and rows, or all rows under None if the task is not a feature."""
    if TASK not in fitting.encoding.labels:
        return {None: LeafRule({}, np.arange(len(fitting.costs)))}
    label_indices = fitting.x[:, fitting.encoding.names.index(TASK)]
    return {
        task: LeafRule({TASK: frozenset([task])}, np.flatnonzero(label_indices == index))
        for index, task in enumerate(fitting.encoding.labels[TASK])
    }


def _split_cell_by_band(task: str | None, cell: LeafRule, bands: list[LeafRule]) -> list[_RegionRows]:
    rows_by_band = [cell.rows[np.isin(cell.rows, band.rows, kind="table")] for band in bands]
    occupied_bands = [band for band, rows in enumerate(rows_by_band) if len(rows)]
    regions = []
    for band in occupied_bands:
        if band == occupied_bands[-1]:  # the last band takes the rest of the cell
            conditions = cell.conditions
        else:
            conditions = intersect_conditions(cell.conditions, bands[band].conditions)
        regions.append(_RegionRows(task, conditions, band, rows_by_band[band], cell.rows))
    return regions


def _score_chi_square(standardized_sums: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    return (standardized_sums**2).max(axis=1) / row_counts


def _find_significant_split(
    fitting: Fitting,
    targets: np.ndarray,
    rows: np.ndarray,
    *,
    min_leaf_size: int,
    min_leaf_share: float,
    min_gain: float,
) -> Split | None:
    """Find a split of `rows` on which some column of `targets` significantly depends. NaN favours neither side."""
    centered_targets = targets.take(rows, axis=0)
    is_unknown = np.isnan(centered_targets)
    centered_targets[is_unknown] = 0
    centered_targets -= centered_targets.sum(axis=0) / np.maximum(len(rows) - is_unknown.sum(axis=0), 1)
    centered_targets[is_unknown] = 0
    deviations = centered_targets.std(axis=0)
    is_varying = deviations > 1e-9
    if not is_varying.any():
        return None
    standardized_targets = centered_targets[:, is_varying]
    standardized_targets /= deviations[is_varying]
    bins = fitting.bins[rows]
    if TASK in fitting.encoding.names:  # each task has regions of its own, so the task is excluded from splitting
        bins[:, fitting.encoding.names.index(TASK)] = MISSING_BIN
    min_leaf_size = max(min_leaf_size, int(min_leaf_share * len(rows)))
    split = find_best_split(fitting.binning, bins, standardized_targets, _score_chi_square, min_leaf_size)
    if split is not None and split.gain > min_gain:
        return split
    return None


def _find_covered_modes(has_cost: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Return a mask of the modes that were measured on enough of these requests, and on each large task among them.

    The second condition keeps a mode off a task that it never ran on, even if the task is not a feature.
    """
    large_tasks = np.flatnonzero(np.bincount(tasks) >= MIN_MEASURED_REQUESTS)
    covers_large_tasks = np.array([np.bincount(tasks, column)[large_tasks].all() for column in has_cost.T])
    min_request_count = min(MIN_MEASURED_REQUESTS, len(has_cost) / 2)
    return covers_large_tasks & (has_cost.sum(axis=0) >= min_request_count)
