"""Detection of requests that lie outside the feature range in which a mode's quality was measured."""

import numpy as np

from rrlab.traces.matrix import Matrix, compute_mean_by_index

GAP_ALPHA = 1e-4  # a gap in coverage is systematic if random sampling would leave it with a lower probability


def find_out_of_support_requests(matrix: Matrix, has_loss: np.ndarray) -> np.ndarray:
    """Return a mask of the requests that one mode's evaluated requests do not represent.

    Evaluated requests represent the rest of their task only if they resemble them. A request is out of support if one
    of its numeric features is beyond that of every evaluated request of its task, and more groups lie on that side
    than random sampling would explain.

    Args:
        matrix: The requests.
        has_loss: Mask of the requests whose quality loss in the mode is known.
    """
    out_of_support = np.zeros(len(matrix), bool)
    if has_loss.all() or not has_loss.any():
        return out_of_support

    task_count = len(matrix.task_names)
    in_evaluated_group = np.isin(matrix.groups, matrix.groups[has_loss])
    unevaluated_shares = 1 - compute_mean_by_index(matrix.tasks, in_evaluated_group.astype(float), task_count)
    for beyond_range in _compare_with_evaluated_ranges(matrix, in_evaluated_group).T:
        _, first_of_group = np.unique(matrix.groups[beyond_range], return_index=True)
        group_counts = np.bincount(matrix.tasks[beyond_range][first_of_group], minlength=task_count)
        has_systematic_gap = unevaluated_shares**group_counts < GAP_ALPHA
        out_of_support |= beyond_range & has_systematic_gap[matrix.tasks]
    return out_of_support


def _compare_with_evaluated_ranges(matrix: Matrix, evaluated_mask: np.ndarray) -> np.ndarray:
    """Return two mask columns per numeric feature: below, and above, every evaluated request of the same task."""
    numeric_features = matrix.features.select_dtypes("number")
    evaluated_by_task = numeric_features[evaluated_mask].groupby(matrix.tasks[evaluated_mask])
    minimums = evaluated_by_task.min().reindex(matrix.tasks).to_numpy()
    maximums = evaluated_by_task.max().reindex(matrix.tasks).to_numpy()
    values = numeric_features.to_numpy()
    return np.hstack([values < minimums, values > maximums])
