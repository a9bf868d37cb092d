"""Each mode's losses against the baseline, in every measure that the traces hold."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rrlab.quality.budget import QualityLimit
from rrlab.quality.output_checks import OutputCheck, find_empty_pairs, list_check_losses
from rrlab.stats.loss_test import LossSample
from rrlab.traces.constant_arrays import compact_array, is_broadcast_nan
from rrlab.traces.matrix import Matrix


@dataclass(frozen=True)
class LossTable:
    """The losses in one measure. A mean loss is a sum of `losses` over the sum of the same cells' `sizes`.

    Attributes:
        limit: The limit that applies to the measure.
        losses: Requests x modes, NaN where unknown: the score drop, the disagreeing tokens, one minus the similarity,
            or the loss of `check`.
        sizes: Requests x modes: the compared tokens for disagreement, and otherwise 1.
        check: The check for degenerate output, if the measure is one.
        tolerance: The mean loss that `check` allows.
    """

    limit: QualityLimit
    losses: np.ndarray
    sizes: np.ndarray
    check: OutputCheck | None = None
    tolerance: float = 0.0

    @classmethod
    def from_request_losses(
        cls, limit: QualityLimit, losses: np.ndarray, check: OutputCheck | None = None, tolerance: float = 0.0
    ) -> Self:
        """Build a table in which every request has a size of 1."""
        return cls(limit, compact_array(losses), np.broadcast_to(1.0, losses.shape), check, tolerance)

    @property
    def allows_gain(self) -> bool:
        """Return whether a loss may be negative."""
        return self.limit in (QualityLimit.DROP, QualityLimit.DEGENERATE_OUTPUT)

    def restrict(self, cell_mask: np.ndarray) -> Self:
        """Return a copy whose losses are unknown outside `cell_mask`."""
        if is_broadcast_nan(self.losses) or cell_mask.all():
            return self
        return replace(self, losses=compact_array(np.where(cell_mask, self.losses, np.nan)))

    def average_modes(self, mode_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each request's mean loss and mean size over the modes in `mode_mask` that have a loss, or NaN."""
        losses = self.losses[:, mode_mask]
        has_loss = ~np.isnan(losses)
        mode_counts = np.where(has_loss.any(axis=1), has_loss.sum(axis=1), np.nan)
        size_totals = np.where(has_loss, self.sizes[:, mode_mask], 0).sum(axis=1)
        return np.nansum(losses, axis=1) / mode_counts, size_totals / mode_counts

    def create_sample(self, mode_index: int, request_mask: np.ndarray, groups: np.ndarray) -> LossSample | None:
        """Return the mode's known losses on the requests in `request_mask`, or None if there are none."""
        rows = np.flatnonzero(request_mask & ~np.isnan(self.losses[:, mode_index]))
        if not len(rows):
            return None
        sample = LossSample.from_losses(self.losses[rows, mode_index], groups[rows], sizes=self.sizes[rows, mode_index])
        return replace(sample, allows_gain=self.allows_gain)


@dataclass(frozen=True)
class LossTables:
    """The loss tables of a matrix."""

    drop: LossTable
    disagreement: LossTable
    dissimilarity: LossTable
    checks: tuple[LossTable, ...]

    def list_tables(self) -> list[LossTable]:
        return [self.drop, self.disagreement, self.dissimilarity, *self.checks]


def compute_loss_tables(matrix: Matrix) -> LossTables:
    """Compare each mode's successful outputs with the baseline's.

    A loss is unknown where no harm could have shown: if the baseline failed, if both outputs are empty, or for a score,
    if the baseline is at chance.
    """
    # The matrix averages a mode's failed runs in as zeros.
    success_rate = compact_array(np.where(matrix.failure_rate < 1, 1 - matrix.failure_rate, np.nan))
    score_drops = matrix.score[:, [matrix.baseline]] - np.minimum(matrix.score / success_rate, 1)
    score_drops[matrix.is_at_chance] = np.nan
    dissimilarities = matrix.similarity
    if not (is_broadcast_nan(matrix.similarity) and np.isnan(matrix.repeat_similarity).all()):
        dissimilarities = 1 - np.minimum(matrix.similarity / success_rate, 1)
        dissimilarities[:, matrix.baseline] = 1 - matrix.repeat_similarity
    disagreement = LossTable(QualityLimit.DISAGREEMENT, matrix.disagreeing_tokens, matrix.compared_tokens)
    is_informative = ~find_empty_pairs(matrix) & ~matrix.baseline_failed[:, None]
    return LossTables(
        drop=LossTable.from_request_losses(QualityLimit.DROP, score_drops).restrict(is_informative),
        disagreement=disagreement.restrict(is_informative & (matrix.compared_tokens > 0)),
        dissimilarity=LossTable.from_request_losses(QualityLimit.SIMILARITY, dissimilarities).restrict(is_informative),
        checks=tuple(
            LossTable.from_request_losses(QualityLimit.DEGENERATE_OUTPUT, losses, check, tolerance)
            for check, tolerance, losses in list_check_losses(matrix)
        ),
    )
