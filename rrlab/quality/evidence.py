"""Select the evidence on which each lossy mode is judged on each request."""

from dataclasses import dataclass, replace

import numpy as np

from rrlab.quality.budget import QualityLimit
from rrlab.quality.distributions import pool_losses
from rrlab.quality.loss_tables import LossTable, LossTables
from rrlab.quality.output_checks import DEFECT_TOLERANCE, OutputCheck
from rrlab.traces.constant_arrays import compact_array
from rrlab.traces.matrix import Matrix


@dataclass(frozen=True)
class QualityEvidence:
    """The losses that count, and the cells to which each measure applies. The masks are requests x modes.

    Attributes:
        tables: The losses, pooled over each distribution, with each mode's own failures as total losses. Except
            in the checks, a loss is unknown outside the cells to which its measure applies.
        scored_mask: The cells that are judged by score. A safe mode's are those with an informative baseline score.
        disagreement_mask: The unscored cells that are judged by token disagreement.
        similarity_mask: The unscored cells that are judged by similarity.
        known_mask: The cells in which a score drop, a disagreement or a similarity is known.
    """

    tables: LossTables
    scored_mask: np.ndarray
    disagreement_mask: np.ndarray
    similarity_mask: np.ndarray
    known_mask: np.ndarray


def select_evidence(
    matrix: Matrix, tables: LossTables, distribution_ids: np.ndarray, requires_similarity: bool
) -> QualityEvidence:
    """Pool `tables` over each distribution, and choose the measures of each cell.

    Args:
        matrix: The requests.
        tables: Each mode's own losses on its successful outputs.
        distribution_ids: The result of `assign_distributions`.
        requires_similarity: Whether similarity applies even to a task on which disagreement is known.
    """
    is_lossy = distribution_ids >= 0
    drop = pool_losses(tables.drop, distribution_ids)
    disagreement = pool_losses(tables.disagreement, distribution_ids)
    dissimilarity = pool_losses(tables.dissimilarity, distribution_ids)
    scored_mask = _find_scored_cells(matrix, drop, disagreement, is_lossy)
    unscored_mask = ~scored_mask & is_lossy & ~matrix.baseline_failed[:, None]

    has_disagreement = _extend_to_tasks(matrix, unscored_mask & ~np.isnan(disagreement.losses))
    has_similarity = _extend_to_tasks(matrix, unscored_mask & ~np.isnan(dissimilarity.losses))
    disagreement_mask = unscored_mask & has_disagreement
    similarity_mask = unscored_mask & (~has_disagreement | (has_similarity & requires_similarity))

    checks = [pool_losses(check, distribution_ids) for check in tables.checks]
    if (matrix.failure_rate > 0).any():
        failures = LossTable.from_request_losses(
            QualityLimit.DEGENERATE_OUTPUT, matrix.failure_rate, OutputCheck.FAILED, DEFECT_TOLERANCE
        )
        checks.insert(0, failures)
    drop = _add_failures(matrix, drop, matrix.score[:, [matrix.baseline]])
    selected = LossTables(
        drop=replace(drop, losses=np.where(is_lossy, drop.losses, 0.0)).restrict(scored_mask),
        disagreement=_add_failures(matrix, disagreement, 1.0).restrict(disagreement_mask),
        dissimilarity=_add_failures(matrix, dissimilarity, 1.0).restrict(similarity_mask & has_similarity),
        checks=tuple(checks),
    )
    measures = (selected.drop, selected.disagreement, selected.dissimilarity)
    known_mask = np.any([~np.isnan(table.losses) for table in measures], axis=0)
    masks = (scored_mask, disagreement_mask, similarity_mask, known_mask)
    return QualityEvidence(selected, *map(compact_array, masks))


def _find_scored_cells(matrix: Matrix, drop: LossTable, disagreement: LossTable, is_lossy: np.ndarray) -> np.ndarray:
    """Return the cells with an informative baseline score, except those of a mode that was only compared by tokens.

    Such a cell arises when a person labels the outputs of the baseline and of one other mode.
    """
    has_baseline_score = ~np.isnan(matrix.score[:, matrix.baseline]) & ~matrix.is_at_chance
    has_drop = ~np.isnan(drop.losses)
    is_only_compared = ~np.isnan(disagreement.losses) & ~has_drop
    is_task_only_compared = _extend_to_tasks(matrix, is_only_compared) & ~_extend_to_tasks(matrix, has_drop)
    return has_baseline_score[:, None] & ~(is_lossy & (is_only_compared | is_task_only_compared))


def _extend_to_tasks(matrix: Matrix, cell_mask: np.ndarray) -> np.ndarray:
    """Return requests x modes: whether any request of the same task is in the mode's column of `cell_mask`."""
    return (matrix.count_by_task(cell_mask) > 0).take(matrix.tasks, axis=0)


def _add_failures(matrix: Matrix, table: LossTable, failure_loss: np.ndarray | float) -> LossTable:
    """Average each mode's failed runs into `table`, each with a loss of `failure_loss` and a size of 1."""
    if not (matrix.failure_rate > 0).any():
        return table
    failure_rate = np.nan_to_num(matrix.failure_rate)

    def average_with_failures(values: np.ndarray, failure_value: np.ndarray | float) -> np.ndarray:
        return failure_rate * failure_value + (1 - failure_rate) * np.where(failure_rate == 1, 0, values)

    losses = average_with_failures(table.losses, failure_loss)
    return replace(table, losses=losses, sizes=average_with_failures(table.sizes, 1.0))
