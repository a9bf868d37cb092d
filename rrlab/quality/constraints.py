"""One limit on the mean loss of some of the requests that a policy serves, and the tests of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rrlab.quality.budget import QualityLimit, QualityMetric
from rrlab.quality.loss_tables import LossTable
from rrlab.stats.loss_test import LossSample
from rrlab.stats.score_test import is_clearly_above
from rrlab.traces.matrix import Matrix, compute_mean_by_index, gather_cells

CHECK_ALPHA = 0.01
# These are low, because failing a check only withholds a certificate.
MAX_SUBSET_Z_SCORE = 1.28
MAX_CHECK_Z_SCORE = 1.64  # three defects that the baseline never shows exceed it
# A few long, equal outputs pass the test of disagreement, but could not show a defect of one request in 20.
MIN_COMPARED_GROUPS = 50
CHECKS_PER_TASK = 10  # Bonferroni correction of a task's screen, for the checks for degenerate output
LOSS_TOLERANCE = 1e-12  # absorbs rounding in a mean that equals its limit


@dataclass(frozen=True)
class Constraint:
    """A limit on the mean of `table` over some requests. The arrays have one entry per request.

    Attributes:
        matrix: All requests.
        table: The losses.
        loss_limit: The mean loss below which the constraint is certified.
        attainable_limit: The highest value that further evidence can give `loss_limit`. The constraint is refuted, or
            over the budget, only above this one.
        rows: The requests' indices in `matrix`.
        modes: The mode that serves each.
        distribution_ids: The distribution of that mode; negative for a safe one.
    """

    matrix: Matrix
    table: LossTable
    loss_limit: float
    attainable_limit: float
    rows: np.ndarray
    modes: np.ndarray
    distribution_ids: np.ndarray

    @property
    def metric(self) -> QualityMetric:
        return QualityMetric.SCORE if self.table.limit == QualityLimit.DROP else QualityMetric.OUTPUT

    @property
    def is_check(self) -> bool:
        """Return whether this is a check, which passes unless the outputs appear to be worse than it allows."""
        return self.table.check is not None

    @property
    def is_subset_check(self) -> bool:
        """Return whether this check applies a limit of the budget to a part of its evidence."""
        return self.is_check and self.table.limit != QualityLimit.DEGENERATE_OUTPUT

    def select_task(self, task_index: int) -> Self:
        """Return the same constraint on the requests of one task."""
        return self._select_rows(self.matrix.tasks[self.rows] == task_index)

    def select_known_losses(self) -> Self:
        """Return the same constraint on the requests whose loss is known."""
        return self._select_rows(~np.isnan(gather_cells(self.table.losses, self.rows, self.modes)))

    def split_by_task(self) -> list[Self]:
        """Return the constraint on each task on which a lossy mode serves a request."""
        lossy_tasks = np.unique(self.matrix.tasks[self.rows[self.distribution_ids >= 0]])
        return [self.select_task(task_index) for task_index in lossy_tasks]

    def create_sample(self, test_mask: np.ndarray | None = None, missing_loss: float = 0.0) -> LossSample | None:
        """Return the losses of the requests in `test_mask`, or None if there are no such requests.

        A request counts once, however many loads it was measured under: its losses there are not independent, and a
        larger group would weaken the test of every other.

        Among the requests with one task and distribution, those with a known loss are weighted to represent the rest.
        If none is known, each counts as `missing_loss`.
        """
        is_tested = slice(None) if test_mask is None else test_mask[self.rows]
        rows = self.rows[is_tested]
        if not len(rows):
            return None
        modes = self.modes[is_tested]
        distribution_ids = self.distribution_ids[is_tested]
        losses = gather_cells(self.table.losses, rows, modes)
        has_loss = ~np.isnan(losses)
        has_groups = self.matrix.group_count < len(self.matrix)
        load_weights, largest_group_size = self._weigh_requests(has_groups)
        weights = self._compute_sampling_weights(rows, distribution_ids, has_loss, load_weights[is_tested])
        sample = LossSample.from_losses(
            weights * np.where(has_loss, losses, missing_loss),
            self.matrix.groups[rows] if has_groups else None,
            max_losses=np.where(distribution_ids >= 0, weights, 0.0),
            sizes=weights * np.where(has_loss, gather_cells(self.table.sizes, rows, modes), 1.0),
        )
        return replace(
            sample,
            max_group_loss=max(sample.max_group_loss, largest_group_size),
            request_count=float(load_weights[is_tested][weights > 0].sum()),
            allows_gain=self.table.allows_gain,
        )

    def passes_test(self, alpha: float, test_mask: np.ndarray | None = None) -> bool:
        """Return whether the requests in `test_mask` certify the constraint at level `alpha`."""
        if self.is_check:
            return self._passes_check(test_mask)
        sample = self.create_sample(test_mask, missing_loss=1.0)
        if sample is None or self.count_missing_groups(sample):
            return False
        return sample.is_significantly_below(self.loss_limit, alpha)

    def count_missing_groups(self, sample: LossSample) -> float:
        """Return how many groups `sample` lacks for the smallest sample that may certify this constraint."""
        if self.table.limit != QualityLimit.DISAGREEMENT:
            return 0
        return max(MIN_COMPARED_GROUPS - sample.counts.sum(), 0)

    def is_over_limit(self, test_mask: np.ndarray | None = None) -> bool:
        """Return whether the observed mean is over the limit. For a check, that must also be clear."""
        sample = self.create_sample(test_mask)
        if sample is None or sample.mean <= self.attainable_limit + LOSS_TOLERANCE:
            return False
        return not self.is_check or is_clearly_above(sample, self._check_null_mean, CHECK_ALPHA)

    def find_tasks_over_limit(self) -> list[int]:
        """List the tasks on which `is_over_limit` holds."""
        return [task for task in self._list_suspect_tasks() if self.select_task(task).is_over_limit()]

    def find_violating_tasks(self, alpha: float) -> list[int]:
        """List the tasks whose mean is clearly over the limit, by a fixed-sample test of each at level `alpha`."""
        if self.is_check:
            alpha /= CHECKS_PER_TASK
        samples = {task: self.select_task(task).create_sample() for task in self._list_suspect_tasks()}
        return [
            task
            for task, sample in samples.items()
            if sample is not None and is_clearly_above(sample, self.attainable_limit, alpha)
        ]

    def _select_rows(self, mask: np.ndarray) -> Self:
        indices = np.flatnonzero(mask)
        return replace(
            self, rows=self.rows[indices], modes=self.modes[indices], distribution_ids=self.distribution_ids[indices]
        )

    def _weigh_requests(self, has_groups: bool) -> tuple[np.ndarray, float]:
        """Return each row's share of its request, and the most requests that lossy modes serve in one group."""
        is_lossy = self.distribution_ids >= 0
        if not has_groups:  # The rows of one request would be one group.
            return np.ones(len(self.rows)), float(is_lossy.any())
        request_codes = self.matrix.request_codes[self.rows]
        load_weights = 1 / np.bincount(request_codes)[request_codes]
        return load_weights, float(np.bincount(self.matrix.groups[self.rows], load_weights * is_lossy).max())

    @property
    def _check_null_mean(self) -> float:
        """Return the mean loss that a check must clearly exceed: that of the baseline, or for a subset, the limit."""
        return self.attainable_limit if self.is_subset_check else 0.0

    def _passes_check(self, test_mask: np.ndarray | None) -> bool:
        """Return whether the check passes. A sample too small for `is_over_limit` to be clear may still fail it."""
        sample = self.create_sample(test_mask)
        if sample is None or sample.mean <= self.attainable_limit + LOSS_TOLERANCE:
            return True
        excess = sample.totals - self._check_null_mean * sample.sizes
        z_score = sample.counts @ excess / np.sqrt(sample.counts @ excess**2)
        return bool(z_score <= (MAX_SUBSET_Z_SCORE if self.is_subset_check else MAX_CHECK_Z_SCORE))

    def _list_suspect_tasks(self) -> list[int]:
        """List the tasks on which the mean of the known losses is over the limit."""
        losses, sizes = (gather_cells(cells, self.rows, self.modes) for cells in (self.table.losses, self.table.sizes))
        excess = losses - self.attainable_limit * sizes
        return np.flatnonzero(compute_mean_by_index(self.matrix.tasks[self.rows], excess, 0) > 0).tolist()

    def _compute_sampling_weights(
        self, rows: np.ndarray, distribution_ids: np.ndarray, has_loss: np.ndarray, load_weights: np.ndarray
    ) -> np.ndarray:
        """Return how many requests each of `rows` represents."""
        if has_loss.all():
            return load_weights
        cell_ids = self.matrix.tasks[rows] * (len(self.matrix.modes) + 1) + distribution_ids + 1
        routed_counts = np.bincount(cell_ids, load_weights)[cell_ids]
        observed_counts = np.bincount(cell_ids, load_weights * has_loss)[cell_ids]
        scale_factors = has_loss * routed_counts / np.where(observed_counts > 0, observed_counts, 1)
        return load_weights * np.where(observed_counts > 0, scale_factors, 1.0)
