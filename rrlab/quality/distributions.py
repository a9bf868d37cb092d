"""Assign the lossy modes to output distributions. The modes of one distribution share their evidence and one test."""

from dataclasses import replace

import numpy as np

from rrlab.quality.budget import QualityLimit
from rrlab.quality.loss_tables import LossTable, LossTables
from rrlab.quality.output_checks import OutputCheck
from rrlab.stats.score_test import is_clearly_above
from rrlab.traces.constant_arrays import is_broadcast_nan
from rrlab.traces.matrix import Matrix, compute_mean_by_index

SAFE_DISTRIBUTION = -1
SPLIT_ALPHA = 0.01  # for all tests of one mode together
# Lossless settings change the rounding, so the outputs of one distribution differ a little in fidelity.
MAX_FIDELITY_LOSS_RATIO = 1.25
FIDELITY_LOSS_MARGINS = {QualityLimit.DISAGREEMENT: 0.003, QualityLimit.SIMILARITY: 0.03}


def find_split_modes(matrix: Matrix, tables: LossTables, safe_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the lossy modes whose outputs are clearly worse than those of the others with their label."""
    labels = np.where(safe_mask, "", matrix.distributions)
    split_mask = np.zeros(len(safe_mask), bool)
    for mode_index in np.flatnonzero(labels != "").tolist():
        split_mask[mode_index] = _contradicts_members(matrix, tables, mode_index, labels == labels[mode_index])
    return split_mask


def assign_distributions(matrix: Matrix, safe_mask: np.ndarray, split_mask: np.ndarray) -> np.ndarray:
    """Return each mode's distribution id: `SAFE_DISTRIBUTION`, or the index of the distribution's first mode.

    A lossy mode stands alone if it has no `distribution` label, or if it is in `split_mask`.
    """
    distribution_ids = np.where(safe_mask, SAFE_DISTRIBUTION, np.arange(len(safe_mask)))
    labels = np.array(matrix.distributions)
    for label in set(matrix.distributions) - {""}:
        member_mask = (labels == label) & ~safe_mask & ~split_mask
        distribution_ids[member_mask] = member_mask.argmax()
    return distribution_ids


def pool_losses(table: LossTable, distribution_ids: np.ndarray) -> LossTable:
    """Give every lossy mode the mean loss of its distribution's modes on each request."""
    shared_ids = np.flatnonzero(np.bincount(distribution_ids[distribution_ids != SAFE_DISTRIBUTION]) > 1)
    if not len(shared_ids) or is_broadcast_nan(table.losses):
        return table
    pooled = replace(table, losses=table.losses.copy(), sizes=table.sizes.copy())
    for distribution_id in shared_ids:
        member_mask = distribution_ids == distribution_id
        losses, sizes = table.average_modes(member_mask)
        pooled.losses[:, member_mask] = losses[:, None]
        pooled.sizes[:, member_mask] = sizes[:, None]
    return pooled


def _contradicts_members(matrix: Matrix, tables: LossTables, mode_index: int, member_mask: np.ndarray) -> bool:
    sibling_mask = member_mask & (np.arange(len(member_mask)) != mode_index)
    alpha = SPLIT_ALPHA / len(tables.list_tables())
    return any(
        _is_worse_than_siblings(matrix, table, mode_index, sibling_mask, alpha) for table in tables.list_tables()
    )


def _is_worse_than_siblings(
    matrix: Matrix, table: LossTable, mode_index: int, sibling_mask: np.ndarray, alpha: float
) -> bool:
    sibling_losses, sibling_sizes = table.average_modes(sibling_mask)
    is_comparable = _find_comparable_requests(matrix, ~np.isnan(table.losses[:, mode_index]), ~np.isnan(sibling_losses))
    sibling_losses = _fill_with_task_means(matrix, sibling_losses)
    sibling_sizes = _fill_with_task_means(matrix, sibling_sizes)
    if not is_comparable.any():
        return False
    if table.limit in FIDELITY_LOSS_MARGINS:
        sibling_mean = sibling_losses[is_comparable].sum() / sibling_sizes[is_comparable].sum()
        limit = MAX_FIDELITY_LOSS_RATIO * sibling_mean + FIDELITY_LOSS_MARGINS[table.limit]
    else:
        if table.check is OutputCheck.EARLY_DIVERGENCE:
            # This loss is net of each mode's own allowance. The siblings' unused allowance is no fault of the mode.
            sibling_losses = sibling_losses - min(sibling_losses[is_comparable].mean(), 0)
        table = replace(table, losses=table.losses - sibling_losses[:, None])
        limit = table.tolerance
    sample = table.create_sample(mode_index, is_comparable, matrix.groups)
    return sample is not None and is_clearly_above(sample, limit, alpha)


def _find_comparable_requests(matrix: Matrix, has_loss: np.ndarray, has_sibling_loss: np.ndarray) -> np.ndarray:
    """Return a mask of the mode's requests on which the siblings' loss is known, or their task mean can stand in.

    The comparison treats that mean as exact, so it must rest on at least as many requests as it stands in for.
    """
    is_unpaired = has_loss & ~has_sibling_loss
    unpaired_counts = np.bincount(matrix.tasks, is_unpaired)
    sibling_counts = np.bincount(matrix.tasks, has_sibling_loss)
    return has_loss & (has_sibling_loss | (sibling_counts >= unpaired_counts)[matrix.tasks])


def _fill_with_task_means(matrix: Matrix, values: np.ndarray) -> np.ndarray:
    task_means = compute_mean_by_index(matrix.tasks, values, len(matrix.task_names))
    return np.where(np.isnan(values), task_means[matrix.tasks], values)
